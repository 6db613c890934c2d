//! The transport's pool of loans, which all its `shm://` streams share.

use std::time::{Duration, Instant};

use ferrow_core::Loan;

use super::{Entry, Sockets, slot};
use crate::poller::WAKE_UP;
use crate::shm::Rings;

/// A buffer is freed once it has gone unused for between one and two of these.
const SHRINK_EVERY: Duration = Duration::from_secs(5);

impl Sockets {
    pub(super) fn take_loan(&mut self, bytes: usize) -> Option<Loan> {
        self.check_process().ok()?;
        self.for_each_rings(Rings::reclaim_loans);
        let loan = self.loans.take(bytes)?;
        if self.timers.get(WAKE_UP).is_none() {
            self.timers.set(WAKE_UP, Instant::now() + SHRINK_EVERY);
        }
        Some(loan)
    }

    pub(super) fn shrink_loans(&mut self, now: Instant) {
        self.for_each_rings(Rings::reclaim_loans);
        let mut any_left = self.loans.shrink();
        self.for_each_rings(|rings| any_left |= rings.shrink_loans());
        if any_left {
            self.timers.set(WAKE_UP, now + SHRINK_EVERY);
        }
    }

    fn for_each_rings(&mut self, mut work: impl FnMut(&mut Rings)) {
        for id in &self.with_rings {
            if let Some(Entry::Stream(stream)) = self.entries.get_mut(slot(*id)) {
                stream.rings.as_deref_mut().map(&mut work);
            }
        }
    }
}
