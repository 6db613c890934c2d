//! Dropping a reactor, whose channels' memory may have to outlive it.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ferrow_os::ForkDelay;

use super::Reactor;
use crate::channel::{Channel, Queue};
use crate::group::Group;

/// How long a drop waits for what has been sent to leave, and for the peers to hang up.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(100);
const HANG_UP_TIMEOUT: Duration = Duration::from_millis(10);
const POLL_EVERY: Duration = Duration::from_micros(200);

/// Groups of dropped reactors whose peers could still touch their memory.
#[expect(clippy::vec_box, reason = "they come boxed")]
static PENDING_CLOSE: Mutex<Vec<Box<Group>>> = Mutex::new(Vec::new());

fn may_be_dropped(group: &mut Group) -> bool {
    group.channels().all(|(channel, _)| channel.may_leave())
}

/// Drops the groups whose peers have let go since.
pub(super) fn sweep() {
    let _delay = ForkDelay::begin();
    if let Ok(mut pending) = PENDING_CLOSE.try_lock() {
        pending.retain_mut(|group| !may_be_dropped(group));
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        let start = Instant::now();
        self.entries.keys().collect::<Vec<_>>().into_iter().for_each(|id| self.end(id, start));
        let is_closing = |(channel, queue): (&mut Channel, &Queue)| {
            let timeout = if channel.is_flushed(queue) { HANG_UP_TIMEOUT } else { FLUSH_TIMEOUT };
            !channel.is_stopped() && start.elapsed() < timeout
        };
        while self.turn(Instant::now()).is_ok()
            && self.groups.values_mut().any(|group| group.channels().any(is_closing))
        {
            thread::sleep(POLL_EVERY);
        }
        for (_, mut group) in mem::take(&mut self.groups) {
            group.channels().for_each(|(channel, _)| channel.stop());
            if !may_be_dropped(&mut group) {
                let _delay = ForkDelay::begin();
                PENDING_CLOSE.lock().unwrap_or_else(PoisonError::into_inner).push(group);
            }
        }
        sweep();
    }
}
