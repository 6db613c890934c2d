//! What has been posted, and the contexts by which completions name it.

use std::ffi::c_void;
use std::{io, mem};

use libfabric_sys::fi_context2;
use memmap2::{MmapMut, MmapRaw};

use super::Seat;
use super::buffers::Buffer;
use super::transfers::Loan;

const CONTEXT_BYTES: usize = size_of::<fi_context2>();

pub(super) enum Operation<T> {
    None,
    Receive(Buffer),
    Outgoing(Outgoing<T>),
}

/// A send, which has a buffer, or a transfer.
pub(super) struct Outgoing<T> {
    /// `None` once its peer has left an endpoint that lives on.
    pub(super) seat: Option<Seat>,
    pub(super) buffer: Option<Buffer>,
    /// What comes back when it completes.
    pub(super) loans: Vec<Loan<T>>,
    pub(super) has_failed: bool,
}

pub(super) struct Operations<T> {
    pub(super) all: Vec<Operation<T>>,
    free: Vec<usize>,
    /// Those of an endpoint that has closed, whose completions may still be in the queue.
    stale: Vec<usize>,
    /// The room that `FI_CONTEXT2` lets the provider use until an operation completes.
    contexts: MmapRaw,
}

impl<T> Operations<T> {
    pub(super) fn new(capacity: usize) -> io::Result<Self> {
        let contexts = MmapMut::map_anon(capacity * CONTEXT_BYTES)?.into();
        Ok(Self { all: Vec::new(), free: Vec::new(), stale: Vec::new(), contexts })
    }

    /// The context of the operation that is [started](Self::start) next, if there is room for one.
    #[inline]
    pub(super) fn next_context(&self) -> Option<*mut c_void> {
        let offset = self.free.last().copied().unwrap_or(self.all.len()) * CONTEXT_BYTES;
        (offset < self.contexts.len())
            .then(|| self.contexts.as_mut_ptr().wrapping_add(offset).cast())
    }

    #[inline]
    pub(super) fn start(&mut self, operation: Operation<T>) {
        match self.free.pop() {
            Some(index) => self.all[index] = operation,
            None => self.all.push(operation),
        }
    }

    /// The number of the operation that has `context`, if one is under way.
    #[inline]
    pub(super) fn find(&self, context: *mut c_void) -> Option<usize> {
        let index = context.addr().wrapping_sub(self.contexts.as_ptr().addr()) / CONTEXT_BYTES;
        (!matches!(self.all.get(index)?, Operation::None)).then_some(index)
    }

    /// Whether a transfer of `seat` has neither completed nor failed.
    pub(super) fn awaits_transfer(&self, seat: Seat) -> bool {
        self.all.iter().any(|operation| {
            matches!(operation, Operation::Outgoing(it) if it.seat == Some(seat) && it.buffer.is_none() && !it.has_failed)
        })
    }

    /// Ends one that has completed.
    #[inline]
    pub(super) fn finish(&mut self, index: usize) -> Operation<T> {
        self.free.push(index);
        mem::replace(&mut self.all[index], Operation::None)
    }

    /// Ends one whose completion may come or not.
    pub(super) fn discard(&mut self, index: usize) -> Operation<T> {
        self.stale.push(index);
        mem::replace(&mut self.all[index], Operation::None)
    }

    /// Says that the completion queue has been found empty.
    #[inline]
    pub(super) fn reuse_discarded(&mut self) {
        if !self.stale.is_empty() {
            self.free.append(&mut self.stale);
        }
    }
}
