//! The thread that polls when no caller does.

use std::mem;
use std::time::{Duration, Instant};

use ferrow_core::Wait;

use super::threads::{Leader, NetworkThread};
use super::{Drive, Driver, Locked};

/// While handles are in use, the longest that a held send or an acknowledgement waits.
const TICK: Duration = Duration::from_millis(1);
/// How many ticks in a row the thread gives way to callers that hold the lock.
const MAX_SKIPPED_TICKS: u32 = 10;

impl<S: Drive> Driver<S> {
    pub(super) fn run_network_thread(&self) {
        let next_tick = || Some(Instant::now() + TICK);
        let (mut needed, mut skipped_ticks) = (true, 0);
        loop {
            // After a tick, a lock that is held shows that a caller is at work. It is not held up.
            let Some(mut locked) = (if needed { Some(self.acquire()) } else { self.try_acquire() })
            else {
                skipped_ticks += 1;
                needed = self.network.park(next_tick()) || skipped_ticks >= MAX_SKIPPED_TICKS;
                continue;
            };
            skipped_ticks = 0;
            if locked.threads().network != NetworkThread::Stopped && serve(&mut locked) {
                // Those who are woken get going while this thread prepares to sleep.
                drop(locked);
                locked = self.acquire();
            }
            if locked.threads().network == NetworkThread::Stopped {
                return;
            }
            let (state, wait) = plan(&mut locked);
            locked.threads().network = state;
            drop(locked);
            let deadline = matches!(state, NetworkThread::Ticking { .. }).then(next_tick).flatten();
            needed = match wait {
                Some(wait) => {
                    self.network.sleep(wait, deadline);
                    true
                }
                None => self.network.park(deadline) || deadline.is_none(),
            };
        }
    }
}

/// Does what callers have left undone. Returns whether any of them is to be woken.
fn serve<S: Drive>(locked: &mut Locked<'_, S>) -> bool {
    locked.threads().network = NetworkThread::Awake;
    let has_leader = locked.threads().leader != Leader::None;
    let keeps_up = locked.threads().called && locked.waiters().polled;
    let mut wakes = false;
    if keeps_up && !has_leader && locked.waiters().is_empty() {
        // Reading ahead of a caller that keeps up only piles messages up, outside the cache.
        locked.flush();
    } else if !has_leader || locked.waiters().unflushed {
        wakes = locked.turn_for_waiters();
        locked.wakes_leader = true;
    }
    locked.waiters().polled = false;
    wakes
}

/// The thread's next state, and what it waits for on the transport in it.
fn plan<S: Drive>(locked: &mut Locked<'_, S>) -> (NetworkThread, Option<Wait>) {
    let (called, parked) =
        (mem::take(&mut locked.threads().called), NetworkThread::Ticking { watches: false });
    if locked.threads().leader != Leader::None {
        let ticks = called || locked.waiters().unflushed;
        return (if ticks { parked } else { NetworkThread::Asleep(None) }, None);
    }
    if called && locked.waiters().is_empty() {
        return (parked, None);
    }
    match locked.arm() {
        _ if called && locked.threads().task_watches() => (parked, None),
        Wait::PollAgain => {
            locked.threads().called = called;
            (NetworkThread::Awake, Some(Wait::PollAgain))
        }
        wait if called => (NetworkThread::Ticking { watches: true }, Some(wait)),
        wait => (NetworkThread::Asleep(Some(wait)), Some(wait)),
    }
}
