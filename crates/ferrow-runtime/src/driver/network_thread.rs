//! The thread that polls when no caller does.

use std::mem;
use std::time::{Duration, Instant};

use super::lock::{Leader, NetworkThread};
use super::{Drive, Driver, Locked};

/// While handles are in use, the longest that a held send or an acknowledgement waits.
const TICK: Duration = Duration::from_millis(1);
/// How many ticks in a row the thread gives way to callers that hold the lock.
const MAX_SKIPPED_TICKS: u32 = 10;

impl<S: Drive> Driver<S> {
    pub(super) fn run_network_thread(&self) {
        let tick = || self.network.park(Some(Instant::now() + TICK));
        let (mut needed, mut skipped_ticks) = (true, 0);
        loop {
            // After a tick, a lock that is held shows that a caller is at work. It is not held up.
            let guard = if needed { Some(self.mutex.lock()) } else { self.mutex.try_lock() };
            let Some(guard) = guard else {
                skipped_ticks += 1;
                needed = tick() || skipped_ticks >= MAX_SKIPPED_TICKS;
                continue;
            };
            skipped_ticks = 0;
            let mut locked = Locked::new(self, guard);
            if locked.threads().network == NetworkThread::Stopped {
                return;
            }
            let called = mem::take(&mut locked.threads().called);
            let has_leader = locked.threads().leader != Leader::None;
            if called && !has_leader && locked.waiters().polled && locked.waiters().is_empty() {
                // Reading ahead of a caller that keeps up only piles messages up, outside the
                // cache.
                locked.flush();
            } else if !has_leader || locked.waiters().unflushed {
                locked.turn();
                locked.wakes_leader = true;
            }
            locked.waiters().polled = false;
            if called && (has_leader || locked.waiters().is_empty()) {
                locked.threads().network = NetworkThread::Ticking;
                drop(locked);
                needed = tick();
                continue;
            }
            locked.threads().network = NetworkThread::Asleep;
            let wait = (!has_leader).then(|| locked.prepare_wait());
            drop(locked);
            match wait {
                Some(wait) => self.network.sleep(wait, None),
                None => self.network.park(None),
            };
            needed = true;
        }
    }
}
