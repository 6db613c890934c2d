use std::time::{Duration, Instant};

/// A sample costs a twentieth of a hop through shared memory, so most messages are not timed.
const SAMPLE_EVERY: Duration = Duration::from_millis(1);

/// Times one message at a time, from its last byte written to its acknowledgement.
#[derive(Debug, Default)]
pub(super) struct RoundTrip {
    pub(super) timing: Option<(u64, Instant)>,
    pub(super) smoothed: Option<Duration>,
    next_sample: Option<Instant>,
}

impl RoundTrip {
    #[inline]
    pub(super) fn wants_sample(&self, now: Instant) -> bool {
        self.timing.is_none() && self.next_sample.is_none_or(|due| due <= now)
    }

    #[inline]
    pub(super) fn handle_acknowledged(&mut self, now: Instant, offset: u64) {
        if let Some((_, written_at)) = self.timing.take_if(|(end, _)| *end <= offset) {
            let sample = now.duration_since(written_at);
            self.smoothed = Some(self.smoothed.map_or(sample, |old| (old * 7 + sample) / 8));
            self.next_sample = Some(written_at + SAMPLE_EVERY);
        }
    }
}
