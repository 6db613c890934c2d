//! One connection, through any API, so that all run the same loops.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrow::{Counters, Loan, Message, PeerInfo};

use crate::interrupt::Interrupt;

/// What a caller is told during a test.
pub(super) const BUSY: &str = "this listener is busy with another test";

/// The end of the connection is an [`Error::Ended`](ferrow::Error::Ended).
pub(super) trait Channel {
    fn peer_info(&self) -> Option<PeerInfo>;
    fn loan(&mut self, bytes: usize) -> Result<Loan>;
    fn send(&mut self, message: &Message) -> Result<()>;
    /// Waits for the next message, which stays where the API put it.
    fn recv(&mut self) -> Result<&Message>;
    /// Sends the message that `recv` has just returned.
    fn echo(&mut self) -> Result<()>;
    /// Drops the message that `recv` has just returned, so that its loan can go back.
    fn release(&mut self);
}

/// Ends a test at a signal, or when the peer is alive but does nothing.
pub(super) struct Watchdog<'a> {
    pub(super) interrupt: &'a Interrupt,
    timeout: Duration,
    /// The bytes that have moved, and the first check that found so many.
    moved: Option<(u64, Instant)>,
}

impl<'a> Watchdog<'a> {
    pub(super) fn new(interrupt: &'a Interrupt, timeout: Duration) -> Self {
        Self { interrupt, timeout, moved: None }
    }

    pub(super) fn check_progress(&mut self, counters: Option<Counters>) -> Result<()> {
        self.interrupt.check()?;
        let bytes = counters.map_or(0, |it| it.bytes_sent + it.bytes_received);
        self.moved.take_if(|(before, _)| *before != bytes);
        let (_, since) = self.moved.get_or_insert_with(|| (bytes, Instant::now()));
        ensure!(since.elapsed() < self.timeout, "nothing moved for {:?}", self.timeout);
        Ok(())
    }
}
