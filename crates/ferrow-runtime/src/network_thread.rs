//! The thread that polls when no caller does.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::shared::{Driver, Helper, Locked, Shared};

/// While handles are in use, the longest that a held send or an acknowledgement waits.
const TICK: Duration = Duration::from_millis(1);
/// How many ticks in a row the thread gives way to callers that hold the lock.
const MAX_SKIPPED_TICKS: u32 = 10;

pub(crate) fn spawn(shared: Arc<Shared>) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("ferrow-network".into()).spawn(move || run(&shared))
}

fn run(shared: &Shared) {
    let nap = || shared.helper.park(Some(Instant::now() + TICK));
    let (mut needed, mut skipped_ticks) = (true, 0);
    loop {
        // After a nap, a lock that is held shows that a caller is at work. It is not held up.
        let Some(guard) =
            (if needed { Some(shared.guarded.lock()) } else { shared.guarded.try_lock() })
        else {
            skipped_ticks += 1;
            needed = nap() || skipped_ticks >= MAX_SKIPPED_TICKS;
            continue;
        };
        skipped_ticks = 0;
        let mut locked = Locked::new(shared, guard);
        if locked.helper == Helper::Stopped {
            return;
        }
        let (called, driven) = (std::mem::take(&mut locked.called), locked.driver != Driver::None);
        if called && !driven && locked.state.polled && locked.state.waiting == 0 {
            // Reading ahead of a caller that keeps up only piles messages up, outside the cache.
            locked.state.bursts += 1;
            locked.state.transport.flush();
        } else if !driven || locked.state.unflushed {
            locked.state.turn();
            locked.disturbs = true;
        }
        locked.state.polled = false;
        if called && (driven || locked.state.waiting == 0) {
            locked.helper = Helper::Napping;
            drop(locked);
            needed = nap();
            continue;
        }
        locked.helper = Helper::Asleep;
        let wait = (!driven && locked.state.failure.is_none())
            .then(|| locked.state.transport.prepare_wait());
        drop(locked);
        match wait {
            Some(wait) => shared.helper.sleep(wait, None),
            None => shared.helper.park(None),
        };
        needed = true;
    }
}
