use std::cell::Cell;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

/// How many times in a row one reading may be used again.
const REUSES: u32 = 16;

/// The time. Reading it takes as long as all the rest of an idle poll of shared memory.
#[derive(Debug)]
pub struct Clock(Cell<Reading>);

#[derive(Clone, Copy, Debug)]
struct Reading {
    now: Instant,
    tick: Duration,
    reuses_left: u32,
}

impl Default for Clock {
    fn default() -> Self {
        Self(Cell::new(Reading { now: Instant::now(), tick: Duration::ZERO, reuses_left: 0 }))
    }
}

impl Clock {
    /// With `roughly`, the time may be late by a few polls, and by a few milliseconds at most.
    #[inline]
    pub fn read(&self, roughly: bool) -> Instant {
        let last = self.0.get();
        let tick = if roughly { coarse_tick() } else { Duration::ZERO };
        self.0.set(if roughly && tick == last.tick && last.reuses_left > 0 {
            Reading { reuses_left: last.reuses_left - 1, ..last }
        } else {
            Reading { now: Instant::now(), tick, reuses_left: REUSES }
        });
        self.0.get().now
    }
}

/// A monotonic time that moves in steps of a few milliseconds, and is far cheaper to read than
/// [`Instant::now`].
#[inline]
pub fn coarse_tick() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(Duration::ZERO, Duration::from)
}
