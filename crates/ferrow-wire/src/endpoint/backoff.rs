use std::time::Duration;

const FIRST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_secs(1);

/// The pauses between dials: they double from 1 ms to 1 s.
#[derive(Debug, Default)]
pub(super) struct Backoff {
    failures: u32,
}

impl Backoff {
    /// The next pause. `jitter` takes up to half off it, so that the many peers of one listener
    /// do not all return at once.
    pub(super) fn next(&mut self, jitter: u8) -> Duration {
        let pause = LONGEST.min(FIRST * (1 << self.failures));
        self.failures = (self.failures + 1).min(16);
        pause - pause * u32::from(jitter) / 510
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_second_and_jitter_takes_off_at_most_half() {
        let mut backoff = Backoff::default();
        let pauses: Vec<_> = (0..40).map(|_| backoff.next(0).as_millis()).collect();
        assert_eq!(pauses[..4], [1, 2, 4, 8]);
        assert_eq!(pauses[39], 1000);
        assert_eq!(backoff.next(u8::MAX), LONGEST / 2);
    }
}
