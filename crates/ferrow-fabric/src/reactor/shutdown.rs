//! Dropping a reactor, whose channels' memory may have to outlive it.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ferrow_os::ForkDelay;

use super::{Reactor, Resource};
use crate::channel::Channel;

/// How long a drop waits for what has been sent to leave, and for the peers to hang up.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(100);
const HANG_UP_TIMEOUT: Duration = Duration::from_millis(10);
const POLL_EVERY: Duration = Duration::from_micros(200);

/// Channels of dropped reactors whose peers could still touch their memory.
#[expect(clippy::vec_box, reason = "they come boxed")]
static PENDING_CLOSE: Mutex<Vec<Box<Channel>>> = Mutex::new(Vec::new());

/// Drops the channels whose peers have let go since.
pub(super) fn sweep() {
    let _delay = ForkDelay::begin();
    if let Ok(mut pending) = PENDING_CLOSE.try_lock() {
        pending.retain_mut(|channel| !channel.may_be_dropped());
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        let start = Instant::now();
        self.entries.keys().collect::<Vec<_>>().into_iter().for_each(|id| self.end(id, start));
        let is_closing = |resource: &Resource| match resource {
            Resource::Channel(channel) if !channel.is_stopped() => {
                start.elapsed() < if channel.is_flushed() { HANG_UP_TIMEOUT } else { FLUSH_TIMEOUT }
            }
            _ => false,
        };
        while self.turn(Instant::now(), drop).is_ok()
            && self.entries.values().any(|entry| is_closing(&entry.resource))
        {
            thread::sleep(POLL_EVERY);
        }
        for (_, entry) in mem::take(&mut self.entries) {
            if let Resource::Channel(mut channel) = entry.resource {
                channel.stop();
                if !channel.may_be_dropped() {
                    let _delay = ForkDelay::begin();
                    PENDING_CLOSE.lock().unwrap_or_else(PoisonError::into_inner).push(channel);
                }
            }
        }
        sweep();
    }
}
