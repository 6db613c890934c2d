use std::cell::Cell;
use std::time::{Duration, Instant};

/// How many times in a row one reading may be used again.
const REUSES: u32 = 16;

/// The time. Reading it takes as long as all the rest of an idle poll of a ring.
pub(super) struct Clock(Cell<Reading>);

#[derive(Clone, Copy)]
struct Reading {
    now: Instant,
    tick: Duration,
    reuses_left: u32,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self(Cell::new(Reading { now: Instant::now(), tick: Duration::ZERO, reuses_left: 0 }))
    }

    /// With `roughly`, the time may be late by a few polls, and by a few milliseconds at most.
    #[inline]
    pub(super) fn read(&self, roughly: bool) -> Instant {
        let last = self.0.get();
        let tick = if roughly { ferrow_os::coarse_tick() } else { Duration::ZERO };
        self.0.set(if roughly && tick == last.tick && last.reuses_left > 0 {
            Reading { reuses_left: last.reuses_left - 1, ..last }
        } else {
            Reading { now: Instant::now(), tick, reuses_left: REUSES }
        });
        self.0.get().now
    }
}
