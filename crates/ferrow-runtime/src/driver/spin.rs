//! Whether a caller that has to wait polls for a while before it sleeps.
//!
//! Spinning backfires when the peer needs this core in order to answer. The affinity mask cannot
//! tell: two processes that are pinned to a core each gain from spinning, and two that may run
//! anywhere are often put on one. So the outcome of the last waits decides.

use std::time::Duration;

/// A sleep of this many spins shows that the peer is idle or slow, and not held up by the spin.
const LONG_SLEEP_SPINS: u32 = 4;
/// While spinning keeps failing, one wait in this many tries it again.
const MAX_BACKOFF_WAITS: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct Spin {
    limit: Duration,
    slept_long: bool,
    /// How many waits go without spinning after the next spin that fails.
    backoff_waits: u32,
    waits_to_skip: u32,
}

impl Spin {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, ..Self::default() }
    }

    /// How long the wait that begins now may spin.
    #[inline]
    pub(super) fn begin(&mut self) -> Duration {
        let skips = self.slept_long || self.waits_to_skip > 0;
        self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
        if skips { Duration::ZERO } else { self.limit }
    }

    /// Learns from a wait that was allowed `spin`, and then `slept`, if it had to.
    #[inline]
    pub(super) fn end(&mut self, spin: Duration, slept: Option<Duration>) {
        self.slept_long = slept.is_some_and(|it| it >= self.limit.saturating_mul(LONG_SLEEP_SPINS));
        if spin.is_zero() || self.slept_long {
            return;
        }
        if slept.is_some() {
            self.waits_to_skip = self.backoff_waits;
            self.backoff_waits = (self.backoff_waits * 2 + 1).min(MAX_BACKOFF_WAITS - 1);
        } else {
            // Not to zero: on a shared core, a spin that is preempted also looks like a success.
            self.backoff_waits /= 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(50);
    const BRIEF: Option<Duration> = Some(Duration::from_micros(20));

    /// How many of `waits` spin, if those that do then sleep for `after_spin`, and others for `or`.
    fn spins(
        spin: &mut Spin,
        waits: usize,
        after_spin: Option<Duration>,
        or: Option<Duration>,
    ) -> usize {
        let wait = |_: &usize| {
            let allowed = spin.begin();
            spin.end(allowed, if allowed.is_zero() { or } else { after_spin });
            !allowed.is_zero()
        };
        (0..waits).filter(wait).count()
    }

    #[test]
    fn spinning_that_holds_up_the_peer_all_but_stops_and_comes_back_when_it_pays() {
        let spin = &mut Spin::new(LIMIT);
        assert!(spins(spin, 512, BRIEF, BRIEF) <= 10);
        assert_eq!(spins(spin, 2560, BRIEF, BRIEF), 10);
        spins(spin, 256, None, BRIEF);
        assert_eq!(spins(spin, 1000, None, BRIEF), 1000);
    }

    #[test]
    fn one_late_answer_does_not_stop_the_spinning() {
        let spin = &mut Spin::new(LIMIT);
        for _ in 0..100 {
            assert_eq!(spins(spin, 1, BRIEF, BRIEF) + spins(spin, 1, None, BRIEF), 2);
        }
    }

    #[test]
    fn an_idle_endpoint_does_not_spin_and_one_short_wait_ends_that() {
        let (spin, idle) = (&mut Spin::new(LIMIT), Some(Duration::from_secs(1)));
        assert_eq!(spins(spin, 1000, idle, idle), 1);
        assert_eq!(spins(spin, 10, None, BRIEF), 9);
    }
}
