//! The completion queue, which serves both directions.
//!
//! A second one would double what a poll costs. On tcp it would also take a third of a megabyte,
//! and be notified of every packet.

use std::ffi::c_int;
use std::{io, ptr};

use libfabric_sys::*;

use super::info::QUEUE_DEPTH;
use super::object::{Fabric, Object, TRY_AGAIN, check, explain, text};
use super::slab::{RECEIVES, Slab};

/// The most completions in one read.
const BATCH: usize = 32;

/// An operation or a queue failed.
#[derive(Debug)]
pub(crate) struct CompletionError {
    /// `None` when the operation was only cancelled, as all are once a connection is down.
    pub(crate) cause: Option<io::Error>,
    /// Whether nothing more will be received.
    pub(crate) on_receive: bool,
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
    pub(super) unsafe fn open(domain: &Object<fid_domain>, wanted: bool) -> io::Result<Self> {
        let open = |wait_obj| {
            // verbs sets an entry aside for every receive, and sends only while others are left.
            let (size, format) = (2 * QUEUE_DEPTH, FI_CQ_FORMAT_DATA);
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

    /// Makes the provider work, and hands one batch of completions to `handle`, each with the
    /// number of its operation in `slab`.
    #[inline]
    pub(super) fn read(
        &mut self,
        slab: &Slab,
        mut handle: impl FnMut(usize, &fi_cq_data_entry),
    ) -> Result<(), CompletionError> {
        let batch = &mut self.batch.0;
        // SAFETY: the queue is open, and `batch` holds that many entries of its format.
        match unsafe { call!(self.object.get(), ops.read(batch.as_mut_ptr().cast(), BATCH)) } {
            TRY_AGAIN => Ok(()),
            code @ ..0 => self.read_error(slab, code),
            count => {
                let _span = tracing::trace_span!("completions", count).entered();
                for entry in &batch[..count as usize] {
                    handle(slab.operation(entry.op_context), entry);
                }
                Ok(())
            }
        }
    }

    /// An operation's error blocks the queue until it is read.
    #[cold]
    fn read_error(&mut self, slab: &Slab, code: isize) -> Result<(), CompletionError> {
        let broken = |cause| CompletionError { cause: Some(cause), on_receive: true };
        if code != -(FI_EAVAIL as isize) {
            return check("fi_cq_read", code).map(drop).map_err(broken);
        }
        let (queue, mut entry) = (self.object.get(), fi_cq_err_entry::default());
        // SAFETY: the queue is open. With no buffer given, `err_data` comes back pointing to the
        // provider's own, which lasts until the next read.
        let code = unsafe { call!(queue, ops.readerr(&mut entry, 0)) };
        check("fi_cq_readerr", code).map_err(broken)?;
        let fi_cq_err_entry { op_context, err, prov_errno, err_data, .. } = entry;
        let on_receive = slab.operation(op_context) < RECEIVES;
        if err.saturating_abs() == FI_ECANCELED as c_int {
            return Err(CompletionError { cause: None, on_receive });
        }
        let mut room = [0; 256];
        // SAFETY: the arguments are from the entry just read. The text is in `room`, whose last
        // byte stays zero, or is the provider's own.
        let detail = unsafe {
            let describe = (*(*queue).ops).strerror.filter(|_| prov_errno != 0);
            describe.map(|say| text(say(queue, prov_errno, err_data, room.as_mut_ptr(), 255)))
        };
        let subject = if on_receive { "a receive" } else { "a send or a transfer" };
        let cause = explain(subject, err.saturating_abs(), &detail.unwrap_or_default());
        Err(CompletionError { cause: Some(cause), on_receive })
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::providers::Provider;
    use crate::raw::{BUFFER_BYTES, Endpoint};

    #[test]
    fn a_receive_error_is_known_as_one_and_has_the_providers_text() {
        let provider = Provider::of(&"ofi+sockets+rdm://127.0.0.1:0".parse().unwrap()).unwrap();
        let too_long = vec![0u8; BUFFER_BYTES + 1];
        let [mut sender, mut receiver] = [(); 2].map(|()| {
            let info = provider.info(([127, 0, 0, 1], 0).into(), None).unwrap();
            let domain = provider.domain(Fabric::open(&info).unwrap(), &info).unwrap();
            let notifier = Arc::new(ferrow_os::Notifier::new().unwrap());
            Endpoint::<()>::open(domain, info, notifier, drop).unwrap()
        });
        sender.insert_peer(&receiver.name().unwrap()).unwrap();
        let (start, length, none) = (too_long.as_ptr().cast(), too_long.len(), ptr::null_mut());
        // SAFETY: the message outlives the endpoint, and this provider needs no registration.
        let code =
            unsafe { call!(sender.object.get(), msg.send(start, length, none, sender.peer, none)) };
        assert_eq!(code, 0);

        let deadline = Instant::now() + Duration::from_secs(60);
        let fault = loop {
            assert!(Instant::now() < deadline, "no error came");
            _ = sender.progress();
            if let Err(fault) = receiver.progress() {
                break fault;
            }
        };
        let text = fault.cause.unwrap().to_string();
        assert!(fault.on_receive && text.starts_with("a receive: Truncation error"), "{text}");
        assert!(receiver.progress().is_ok(), "the error still blocks its queue");
    }
}
