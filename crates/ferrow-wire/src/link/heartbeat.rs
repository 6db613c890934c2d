use std::time::{Duration, Instant};

use ferrow_core::support::after;

use crate::settings::SHORTEST_KEEPALIVE;

/// When to show life, and when to give up on the peer's.
#[derive(Debug)]
pub(super) struct Heartbeat {
    /// The silence that this side puts up with.
    pub(super) keepalive: Option<Duration>,
    interval: Option<Duration>,
    pub(super) last_heard: Instant,
    pub(super) last_sent: Instant,
}

impl Heartbeat {
    pub(super) fn new(now: Instant, keepalive: Option<Duration>, peers: Option<Duration>) -> Self {
        let interval = peers.map(|keepalive| keepalive.max(SHORTEST_KEEPALIVE) / 3);
        Self { keepalive, interval, last_heard: now, last_sent: now }
    }

    /// The next multiple of the interval since `epoch`. Links that share an epoch beat together,
    /// so a thousand idle ones cost one wake-up.
    pub(super) fn next_beat(&self, epoch: Instant) -> Option<Instant> {
        let interval = self.interval?;
        let phase = self.last_sent.duration_since(epoch).as_nanos() % interval.as_nanos();
        Some(after(self.last_sent, interval - Duration::from_nanos_u128(phase)))
    }

    pub(super) fn lapses_at(&self) -> Option<Instant> {
        Some(after(self.last_heard, self.keepalive?))
    }
}
