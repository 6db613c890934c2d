//! A local reader's hits and misses, on their way to the server.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ferrow_os::Process;
use ferrow_shm::Counters;

use crate::client::connection::Handle;
use crate::model::Result;
use crate::protocol::Operation;

/// One thread's counts. They go to the cache's shared counters at the end of each read, so the
/// server has them however the process ends. Without such counters they wait for a report.
pub(super) struct ReadCounts {
    pub(super) hits: u64,
    pub(super) misses: u64,
    shared: Option<Arc<Counters>>,
    slot: usize,
    /// The process that `slot` was chosen for.
    process: Process,
}

impl ReadCounts {
    /// Asks for the cache's counters. A server that is short of descriptors gives none.
    pub(super) fn of(handle: &Handle) -> Result<Self> {
        let (_, reply) = handle.call(Operation::Counters)?;
        let shared = reply.descriptors().first().and_then(|it| Counters::open(it.as_fd()).ok());
        Ok(Self::new(shared.map(Arc::new)))
    }

    fn new(shared: Option<Arc<Counters>>) -> Self {
        let slot = shared.as_ref().map_or(0, |shared| shared.next_slot());
        Self { hits: 0, misses: 0, shared, slot, process: Process::current() }
    }

    /// A forked child takes a slot of its own, and leaves what was counted so far to its parent.
    #[inline]
    pub(super) fn notice_fork(&mut self) {
        if !self.process.is_current() {
            *self = self.clone();
        }
    }

    #[inline]
    pub(super) fn publish(&mut self) {
        if let Some(shared) = &self.shared {
            shared.add(self.slot, [self.hits, self.misses]);
            (self.hits, self.misses) = (0, 0);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.hits + self.misses == 0 || !self.process.is_current()
    }

    /// Sends the counts that are left, if the server knows the handle. Says whether it does.
    pub(super) fn report(&mut self, handle: &Handle) -> bool {
        let Self { hits, misses, .. } = *self;
        let is_heard = handle.notify(Operation::Report { hits, misses }, Duration::ZERO);
        if is_heard {
            (self.hits, self.misses) = (0, 0);
        }
        is_heard
    }
}

/// A clone starts from zero, in another slot.
impl Clone for ReadCounts {
    fn clone(&self) -> Self {
        Self::new(self.shared.clone())
    }
}
