use std::time::{Duration, Instant};

use ferrow_core::Wait;

/// How many transports one sleep can watch. With more, it wakes often enough to poll the rest.
const WATCHED: usize = 8;
const UNWATCHED_POLL_EVERY: Duration = Duration::from_micros(100);

/// The time in which a [`Stage`](crate::Stage) runs.
pub trait Clock {
    /// The time.
    fn now(&self) -> Instant;

    /// Lets time pass until one of `waits` may be over, and at most until `deadline`, which is
    /// no later than any of theirs.
    fn pass(&self, waits: &[Wait], deadline: Instant);
}

/// The machine's time. It really sleeps on the descriptors, so a lost wake-up shows.
#[derive(Clone, Copy, Debug, Default)]
pub struct RealTime;

impl Clock for RealTime {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn pass(&self, waits: &[Wait], mut deadline: Instant) {
        let mut descriptors = [-1; WATCHED];
        for (index, wait) in waits.iter().enumerate() {
            match (wait, descriptors.get_mut(index)) {
                (Wait::Sleep { descriptor, .. }, Some(watched)) => *watched = *descriptor,
                _ => deadline = deadline.min(Instant::now() + UNWATCHED_POLL_EVERY),
            }
        }
        ferrow_os::wait_readable(descriptors, Some(deadline)).expect("waiting on descriptors");
    }
}
