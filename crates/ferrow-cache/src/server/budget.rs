//! The count of shared memory in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug)]
pub(super) struct Budget {
    pub(super) limit_bytes: u64,
    used_bytes: AtomicU64,
}

impl Budget {
    pub(super) fn new(limit_bytes: u64) -> Arc<Self> {
        Arc::new(Self { limit_bytes, used_bytes: AtomicU64::new(0) })
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Relaxed)
    }
}

/// One cache's share of the budget. The cache and every client that maps it hold the charge, so
/// the share comes back when the memory does.
#[derive(Debug)]
pub(super) struct Charge {
    pub(super) budget: Arc<Budget>,
    bytes: AtomicU64,
}

impl Charge {
    pub(super) fn new(budget: &Arc<Budget>) -> Arc<Self> {
        Arc::new(Self { budget: budget.clone(), bytes: AtomicU64::new(0) })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Adds `bytes` if the budget has room for them, and says whether it had.
    #[must_use]
    pub(super) fn add(&self, bytes: usize) -> bool {
        let Budget { limit_bytes, used_bytes } = &*self.budget;
        let within = |used: u64| used.checked_add(bytes as u64).filter(|sum| sum <= limit_bytes);
        let fits = used_bytes.fetch_update(Relaxed, Relaxed, within).is_ok();
        if fits {
            self.bytes.fetch_add(bytes as u64, Relaxed);
        }
        fits
    }

    pub(super) fn refund(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes as u64, Relaxed);
        self.budget.used_bytes.fetch_sub(bytes as u64, Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used_bytes.fetch_sub(self.bytes(), Relaxed);
    }
}
