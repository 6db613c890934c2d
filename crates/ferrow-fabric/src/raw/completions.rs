//! The completion queue, which serves both directions.
//!
//! A second one would double what a poll costs. On tcp it would also take a third of a megabyte,
//! and be notified of every packet.

use std::ffi::{c_int, c_void};
use std::{io, ptr};

use libfabric_sys::*;

use super::object::{Fabric, Object, TRY_AGAIN, check, explain, text};

/// The most completions in one read.
const BATCH: usize = 32;

pub(super) enum CompletionError {
    /// The cause is `None` when the operation was only cancelled.
    Operation {
        context: *mut c_void,
        cause: Option<io::Error>,
    },
    Queue(io::Error),
}

pub(super) struct CompletionQueue {
    pub(super) object: Object<fid_cq>,
    batch: Box<Batch>,
}

/// fi_cq(3) lets a provider leave fields of an entry unwritten, so they all start with a value.
#[derive(Default)]
struct Batch([fi_cq_data_entry; BATCH]);

// SAFETY: the entries' pointers are only compared, never followed.
unsafe impl Send for Batch {}

impl CompletionQueue {
    /// It has a descriptor if one is `wanted` and the provider has any.
    ///
    /// # Safety
    /// `domain` must outlive the queue.
    pub(super) unsafe fn open(
        domain: &Object<fid_domain>,
        size: usize,
        wanted: bool,
    ) -> io::Result<Self> {
        let open = |wait_obj| {
            let format = FI_CQ_FORMAT_DATA;
            let mut attributes = fi_cq_attr { size, format, wait_obj, ..Default::default() };
            // SAFETY: as the caller says.
            unsafe {
                Object::open("fi_cq_open", |queue| {
                    call!(domain.get(), ops.cq_open(&mut attributes, queue, ptr::null_mut()))
                })
            }
        };
        // SAFETY: it was just opened with `FI_WAIT_FD`.
        let with_descriptor = || unsafe { open(FI_WAIT_FD)?.with_descriptor() };
        let is_unsupported = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput)
        };
        let object = match wanted.then(with_descriptor) {
            Some(result) if !result.as_ref().is_err_and(is_unsupported) => result?,
            _ => open(FI_WAIT_NONE)?,
        };
        Ok(Self { object, batch: Box::default() })
    }

    /// Makes the provider work, and returns how many completions that gave.
    #[inline]
    pub(super) fn read(&mut self) -> Result<usize, CompletionError> {
        let batch = self.batch.0.as_mut_ptr().cast();
        // SAFETY: the queue is open, and `batch` holds that many entries of its format.
        match unsafe { call!(self.object.get(), ops.read(batch, BATCH)) } {
            TRY_AGAIN => Ok(0),
            code @ ..0 => self.read_error(code),
            count => Ok(count as usize),
        }
    }

    /// The context of a completion that was just read, and the length of what it received.
    #[inline]
    pub(super) fn entry(&self, position: usize) -> (*mut c_void, usize) {
        (self.batch.0[position].op_context, self.batch.0[position].len)
    }

    /// An operation's error blocks the queue until it is read.
    #[cold]
    fn read_error(&mut self, code: isize) -> Result<usize, CompletionError> {
        if code != -(FI_EAVAIL as isize) {
            return check("fi_cq_read", code).map_err(CompletionError::Queue);
        }
        let (queue, mut entry) = (self.object.get(), fi_cq_err_entry::default());
        // SAFETY: the queue is open. With no buffer given, `err_data` comes back pointing to the
        // provider's own, which lasts until the next read.
        let code = unsafe { call!(queue, ops.readerr(&mut entry, 0)) };
        check("fi_cq_readerr", code).map_err(CompletionError::Queue)?;
        let fi_cq_err_entry { op_context: context, flags, err, prov_errno, err_data, .. } = entry;
        if err.saturating_abs() == FI_ECANCELED as c_int {
            return Err(CompletionError::Operation { context, cause: None });
        }
        let mut room = [0; 256];
        // SAFETY: the arguments are from the entry just read. The text is in `room`, whose last
        // byte stays zero, or is the provider's own.
        let detail = unsafe {
            let describe = (*(*queue).ops).strerror.filter(|_| prov_errno != 0);
            describe.map(|say| text(say(queue, prov_errno, err_data, room.as_mut_ptr(), 255)))
        };
        let subject =
            if flags & u64::from(FI_RECV) != 0 { "a receive" } else { "a send or a transfer" };
        let cause = explain(subject, err.saturating_abs(), &detail.unwrap_or_default());
        Err(CompletionError::Operation { context, cause: Some(cause) })
    }

    /// Whether the descriptor will signal the next completion.
    ///
    /// # Safety
    /// The queue must be of `fabric`.
    pub(super) unsafe fn may_wait(&self, fabric: &Fabric) -> io::Result<bool> {
        // SAFETY: as the caller says, and only a queue with `FI_WAIT_FD` has a descriptor.
        self.object.descriptor().map_or(Ok(false), |_| unsafe { fabric.may_wait(&self.object) })
    }
}
