//! Dropping a reactor, whose channels' memory may have to outlive it.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ferrow_os::ForkDelay;

use super::{Reactor, Thing};
use crate::channel::Channel;

/// How long a drop waits for what has been sent to leave, and for the peers to hang up.
const LAST_WORDS: Duration = Duration::from_millis(100);
const LAST_ANSWER: Duration = Duration::from_millis(10);
const NAP: Duration = Duration::from_micros(200);

/// Channels of dropped reactors whose peers could still touch their memory.
#[expect(clippy::vec_box, reason = "they come boxed")]
static GRAVES: Mutex<Vec<Box<Channel>>> = Mutex::new(Vec::new());

/// Drops the channels whose peers have let go since.
pub(super) fn sweep() {
    let _delay = ForkDelay::begin();
    if let Ok(mut graves) = GRAVES.try_lock() {
        graves.retain_mut(|channel| !channel.may_be_dropped());
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        let start = Instant::now();
        self.entries.keys().collect::<Vec<_>>().into_iter().for_each(|id| self.end(id, start));
        let is_closing = |thing: &Thing| match thing {
            Thing::Channel(channel) if !channel.is_quiet() => {
                start.elapsed() < if channel.has_said_all() { LAST_ANSWER } else { LAST_WORDS }
            }
            _ => false,
        };
        while self.turn(Instant::now(), drop).is_ok()
            && self.entries.values().any(|entry| is_closing(&entry.thing))
        {
            thread::sleep(NAP);
        }
        for (_, entry) in mem::take(&mut self.entries) {
            if let Thing::Channel(mut channel) = entry.thing {
                channel.fall_quiet();
                if !channel.may_be_dropped() {
                    let _delay = ForkDelay::begin();
                    GRAVES.lock().unwrap_or_else(PoisonError::into_inner).push(channel);
                }
            }
        }
        sweep();
    }
}
