use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// A monotonic time that moves in steps of a few milliseconds, and is far cheaper to read than
/// [`Instant::now`](std::time::Instant::now).
#[inline]
pub fn coarse_tick() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(Duration::ZERO, Duration::from)
}
