//! The limits on memory, disk and descriptors, and how much of them each cache holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferrow_os::MemoryLimits;
use parking_lot::Mutex;

use crate::model::Decline;

/// Free memory is read again after this much growth, or this long.
const RECHECK_BYTES: u64 = 64 << 20;
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Memory,
    Disk,
    Descriptors,
}

/// Other caches may be evicted for what is required, and not for what is optional.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Required,
    Optional,
}

/// Drops one cache that holds some of a resource, unless all that may be dropped hold less than
/// the amount that is lacking. Says whether it did.
pub(crate) type Evict = Box<dyn Fn(Resource, u64) -> bool + Send + Sync>;

pub(crate) struct Budget {
    limits: [AtomicU64; 3],
    used: [AtomicU64; 3],
    system: MemoryLimits,
    /// What may be taken before free memory is read again, and when it last was.
    allowance: Mutex<(u64, Instant)>,
    evict: Evict,
}

impl Budget {
    /// `limits` are in the order of [`Resource`].
    pub(crate) fn new(limits: [u64; 3], system: MemoryLimits, evict: Evict) -> Arc<Self> {
        let allowance = Mutex::new((0, Instant::now()));
        let limits = limits.map(AtomicU64::new);
        Arc::new(Self { limits, used: Default::default(), system, allowance, evict })
    }

    pub(crate) fn limit(&self, resource: Resource) -> u64 {
        self.limits[resource as usize].load(Relaxed)
    }

    /// No limit is lowered, since what has been taken cannot be taken back.
    pub(crate) fn raise(&self, resource: Resource, limit: u64) {
        self.limits[resource as usize].fetch_max(limit, Relaxed);
    }

    pub(crate) fn used(&self, resource: Resource) -> u64 {
        self.used[resource as usize].load(Relaxed)
    }

    pub(crate) fn shortage(&self, resource: Resource) -> Decline {
        let reason = match resource {
            Resource::Memory => Decline::MemoryBudget,
            Resource::Disk => Decline::DiskBudget,
            Resource::Descriptors => Decline::Descriptors,
        };
        reason(self.limit(resource))
    }

    fn take(&self, resource: Resource, amount: u64) -> Result<(), Decline> {
        let used = &self.used[resource as usize];
        let within = |used: u64| used.checked_add(amount).filter(|&it| it <= self.limit(resource));
        used.fetch_update(Relaxed, Relaxed, within).map_err(|_| self.shortage(resource))?;
        if resource == Resource::Memory && !self.has_headroom(amount) {
            used.fetch_sub(amount, Relaxed);
            return Err(Decline::LowHeadroom);
        }
        Ok(())
    }

    /// How much must come free before `amount` can be taken, which was refused for `reason`.
    fn lacking(&self, resource: Resource, amount: u64, reason: &Decline) -> u64 {
        amount.saturating_sub(match reason {
            Decline::LowHeadroom => self.allowance.lock().0,
            _ => self.limit(resource).saturating_sub(self.used(resource)),
        })
    }

    fn has_headroom(&self, bytes: u64) -> bool {
        let (allowance, checked) = &mut *self.allowance.lock();
        if bytes > *allowance || checked.elapsed() > RECHECK_INTERVAL {
            *allowance = self.system.headroom().unwrap_or(u64::MAX).min(RECHECK_BYTES.max(bytes));
            *checked = Instant::now();
        }
        allowance.checked_sub(bytes).map(|left| *allowance = left).is_some()
    }
}

/// One cache's share of the budget. The cache and every client that maps it hold the account, so
/// the share comes back when the memory does.
pub(crate) struct Account {
    budget: Arc<Budget>,
    memory_limit: u64,
    held: [AtomicU64; 3],
}

impl Account {
    pub(crate) fn new(budget: &Arc<Budget>, memory_limit: Option<u64>) -> Arc<Self> {
        let memory_limit = memory_limit.unwrap_or(u64::MAX);
        Arc::new(Self { budget: budget.clone(), memory_limit, held: Default::default() })
    }

    pub(crate) fn held(&self, resource: Resource) -> u64 {
        self.held[resource as usize].load(Relaxed)
    }

    pub(crate) fn charge(
        &self,
        resource: Resource,
        amount: u64,
        need: Need,
    ) -> Result<(), Decline> {
        if resource == Resource::Memory && self.held(resource) + amount > self.memory_limit {
            return Err(Decline::CacheLimit(self.memory_limit));
        }
        let could_fit = self.held(resource) + amount <= self.budget.limit(resource);
        while let Err(reason) = self.budget.take(resource, amount) {
            let lacking = || self.budget.lacking(resource, amount, &reason);
            if need == Need::Optional || !could_fit || !(self.budget.evict)(resource, lacking()) {
                return Err(reason);
            }
        }
        self.held[resource as usize].fetch_add(amount, Relaxed);
        Ok(())
    }

    /// Counts what exists already, even if that passes the budget.
    pub(crate) fn force_charge(&self, resource: Resource, amount: u64) {
        self.held[resource as usize].fetch_add(amount, Relaxed);
        self.budget.used[resource as usize].fetch_add(amount, Relaxed);
    }

    pub(crate) fn refund(&self, resource: Resource, amount: u64) {
        self.held[resource as usize].fetch_sub(amount, Relaxed);
        self.budget.used[resource as usize].fetch_sub(amount, Relaxed);
    }

    /// Runs `allocate` if there is room for what it takes.
    pub(crate) fn charge_for<T>(
        &self,
        resource: Resource,
        amount: u64,
        need: Need,
        allocate: impl FnOnce() -> Result<T, Decline>,
    ) -> Result<T, Decline> {
        self.charge(resource, amount, need)?;
        allocate().inspect_err(|_| self.refund(resource, amount))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        for resource in [Resource::Memory, Resource::Disk, Resource::Descriptors] {
            self.refund(resource, self.held(resource));
        }
    }
}

/// Tries `wanted` rows, and then half as many, until some number fits, and returns that.
pub(crate) fn as_many_as_fit(
    mut wanted: usize,
    mut attempt: impl FnMut(usize) -> Result<(), Decline>,
) -> Result<usize, Decline> {
    loop {
        match attempt(wanted) {
            Err(_) if wanted > 1 => wanted /= 2,
            outcome => return outcome.map(|()| wanted),
        }
    }
}

pub(crate) fn no_memory(cause: std::io::Error) -> Decline {
    Decline::System(cause.to_string())
}
