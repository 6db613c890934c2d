//! Keeping the usage of caches in the spill directory.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::service::Service;
use super::workers::{Done, Job};

/// A server that is killed forgets at most this much.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// The usage of this many caches is saved, which keeps the file short enough to be read whole.
const MAX_SAVED: usize = 8192;

/// When usage is saved next. Only clients change it, so a server without any is not woken.
#[derive(Default)]
pub(super) struct UsageTimer {
    pub(super) due: Option<Instant>,
}

impl UsageTimer {
    /// The job that saves usage, if it is time. `may_change` says whether another must follow.
    pub(super) fn poll(&mut self, may_change: bool) -> Option<Job> {
        if self.due.is_none() && !may_change {
            return None;
        }
        let now = Instant::now();
        let is_due = self.due.take_if(|due| *due <= now).is_some();
        if may_change {
            self.due.get_or_insert(now + SAVE_INTERVAL);
        }
        is_due.then(|| -> Job {
            Box::new(|worker| {
                worker.service.save_usage();
                Done::default()
            })
        })
    }
}

impl Service {
    /// On a worker: writes the usage of the caches that spill, if it has changed. No row depends
    /// on it, so a failure is only logged.
    pub(super) fn save_usage(&self) {
        let Some(directory) = &self.directory else { return };
        let mut saved = self.saved_usage.lock();
        let catalog = self.catalog.lock();
        let spilling = catalog.entries().filter(|entry| entry.spills());
        let mut all = Vec::from_iter(spilling.map(|it| (it.generation, it.status().usage())));
        drop(catalog);
        all.sort_by_key(|(_, usage)| Reverse(usage.last_used_micros));
        all.truncate(MAX_SAVED);
        if all != *saved {
            match directory.save_usage(&all) {
                Ok(()) => *saved = all,
                Err(cause) => tracing::debug!(%cause, "cannot save the usage of caches"),
            }
        }
    }
}
