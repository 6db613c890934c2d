use std::time::{Duration, Instant};

/// Times one message at a time, from its last byte written to its acknowledgement.
#[derive(Debug, Default)]
pub(super) struct RoundTrip {
    pub(super) timing: Option<(u64, Instant)>,
    pub(super) smoothed: Option<Duration>,
}

impl RoundTrip {
    pub(super) fn handle_acknowledged(&mut self, now: Instant, offset: u64) {
        if let Some((_, written_at)) = self.timing.take_if(|(end, _)| *end <= offset) {
            let sample = now.duration_since(written_at);
            self.smoothed = Some(self.smoothed.map_or(sample, |old| (old * 7 + sample) / 8));
        }
    }
}
