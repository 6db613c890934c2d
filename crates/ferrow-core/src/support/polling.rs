//! The one rule by which a poller shares its time: sources that are in use are polled every time,
//! and the idle ones only once in an interval, since looking at them takes a system call.

use std::time::{Duration, Instant};

/// Says when the idle sources are due for a poll.
#[derive(Debug)]
pub struct PollSchedule {
    interval: Duration,
    due: Option<Instant>,
}

impl PollSchedule {
    /// While some sources are in use, the idle ones wait for at most `interval`.
    pub fn new(interval: Duration) -> Self {
        Self { interval, due: None }
    }

    /// Whether to poll the idle sources now. With nothing in use the answer is always yes.
    #[inline]
    pub fn is_due(&self, now: Instant, any_in_use: bool) -> bool {
        !any_in_use || self.due.is_none_or(|due| due <= now)
    }

    /// Records that the idle sources have been polled.
    #[inline]
    pub fn polled(&mut self, now: Instant) {
        self.due = Some(now + self.interval);
    }

    /// Makes them due at the next poll. Call this before a sleep, which any of them may end.
    #[inline]
    pub fn reset(&mut self) {
        self.due = None;
    }

    /// Whether they have been polled since the last [`reset`](Self::reset).
    #[inline]
    pub fn has_polled(&self) -> bool {
        self.due.is_some()
    }
}

/// Says whether one source is in use: for 16,384 polls after it last had traffic.
#[derive(Debug, Default)]
pub struct Activity(u32);

impl Activity {
    /// Records traffic.
    #[inline]
    pub fn mark(&mut self) {
        self.0 = 1 << 14;
    }

    /// Counts one poll, and returns whether the source is still in use.
    #[inline]
    pub fn tick(&mut self) -> bool {
        self.0 = self.0.saturating_sub(1);
        self.is_in_use()
    }

    /// Whether the source is in use.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.0 > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_sources_wait_one_interval_at_most_and_only_behind_a_busy_one() {
        let (now, interval) = (Instant::now(), Duration::from_micros(100));
        let mut schedule = PollSchedule::new(interval);
        schedule.polled(now);
        assert!(!schedule.is_due(now, true));
        assert!(schedule.is_due(now, false) && schedule.is_due(now + interval, true));
        schedule.reset();
        assert!(schedule.is_due(now, true));
    }
}
