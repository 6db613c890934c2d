//! The work that a connection's [slack](ferrow_core::ConnectOptions::slack) lets it put off.

use std::time::{Duration, Instant};

use ferrow_core::support::after;

/// This much is acknowledged at once all the same, so that the peer's queue never fills for it.
const MAX_UNACKNOWLEDGED_BYTES: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(crate) struct Slack {
    length: Duration,
    /// The offset that the peer was last told, and when it must be told a later one.
    acknowledged: u64,
    acknowledge_by: Option<Instant>,
    /// Until when the owner is expected to bring a buffer for the next payload.
    expects_buffer_until: Option<Instant>,
    /// Whether the stream is left unread for that, and whether it may have bytes meanwhile.
    is_reading_put_off: bool,
    pub(crate) awaits_buffer: bool,
}

impl Slack {
    /// It is cut to a third of the `keepalive`, since heartbeats wait behind an unread payload.
    pub(crate) fn new(length: Duration, keepalive: Option<Duration>) -> Self {
        let length = keepalive.map_or(length, |it| length.min(it / 3));
        Self { length, ..Self::default() }
    }

    /// Notes that messages up to `received` have come. Says whether that must be acknowledged now.
    #[inline]
    pub(super) fn handle_delivery(&mut self, now: Instant, received: u64) -> bool {
        let is_due = self.length.is_zero()
            || received.saturating_sub(self.acknowledged) >= MAX_UNACKNOWLEDGED_BYTES;
        if !is_due {
            self.acknowledge_by.get_or_insert_with(|| after(now, self.length));
        }
        is_due
    }

    #[inline]
    pub(super) fn handle_acknowledgement(&mut self, received: u64) {
        (self.acknowledged, self.acknowledge_by) = (received, None);
    }

    /// Says whether an acknowledgement has become due.
    pub(super) fn take_acknowledgement(&mut self, now: Instant) -> bool {
        self.acknowledge_by.take_if(|at| *at <= now).is_some()
    }

    pub(super) fn handle_buffer(&mut self, now: Instant, is_long: bool) {
        self.expects_buffer_until =
            (is_long && !self.length.is_zero()).then(|| after(now, self.length));
    }

    pub(crate) fn expect_no_buffer(&mut self) {
        self.expects_buffer_until = None;
    }

    #[inline]
    pub(super) fn expects_buffer(&self, now: Instant) -> bool {
        self.expects_buffer_until.is_some_and(|until| now < until)
    }

    pub(crate) fn put_off_reading(&mut self) {
        (self.is_reading_put_off, self.awaits_buffer) = (true, true);
    }

    /// Says whether reading was put off, and must go on now.
    pub(crate) fn take_reading(&mut self, now: Instant) -> bool {
        let is_due = self.is_reading_put_off && !self.expects_buffer(now);
        if is_due {
            (self.is_reading_put_off, self.awaits_buffer) = (false, false);
        }
        is_due
    }

    /// When something that was put off is due.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let reading = self.expects_buffer_until.filter(|_| self.is_reading_put_off);
        ferrow_core::support::earliest(self.acknowledge_by, reading)
    }
}
