//! One connection, through either API, so that both run the same loops.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ferrow::{
    Connection, ConnectionId, Counters, Endpoint, Error, Event, Message, SendError, Transport,
};

use super::protocol::Plan;
use crate::interrupt::Interrupt;
use crate::peers::{CLOSE_TIMEOUT, close, reject};

/// What a caller is told during a test.
pub(super) const BUSY: &str = "this listener is busy with another test";

/// How often a call that waits checks its [`Watchdog`]: a blocking one, and a spinning one.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
const POLLS_PER_CHECK: u16 = 512;

/// The end of the connection is an [`Error::Ended`].
pub(super) trait Channel {
    fn send(&mut self, message: &Message) -> Result<()>;
    fn recv(&mut self) -> Result<Message>;

    /// Drops the messages at hand while `is_expected`, and returns how many that was. It serves an
    /// API that hands over a batch at a time, which a program reads in place.
    fn discard_while(&mut self, _is_expected: impl Fn(&Message) -> bool) -> usize {
        0
    }
}

/// Ends a test at a signal, or when the peer is alive but does nothing.
pub(super) struct Watchdog<'a> {
    interrupt: &'a Interrupt,
    timeout: Duration,
    /// The bytes that have moved, and the first check that found so many.
    moved: Option<(u64, Instant)>,
}

impl<'a> Watchdog<'a> {
    pub(super) fn new(interrupt: &'a Interrupt, timeout: Duration) -> Self {
        Self { interrupt, timeout, moved: None }
    }

    fn check_progress(&mut self, counters: Option<Counters>) -> Result<()> {
        let bytes = counters.map_or(0, |it| it.bytes_sent + it.bytes_received);
        self.moved.take_if(|(before, _)| *before != bytes);
        let (_, since) = self.moved.get_or_insert_with(|| (bytes, Instant::now()));
        ensure!(since.elapsed() < self.timeout, "nothing moved for {:?}", self.timeout);
        Ok(())
    }
}

pub(super) struct Polled<'a> {
    transport: &'a mut dyn Transport,
    id: ConnectionId,
    watchdog: Watchdog<'a>,
    events: VecDeque<Event>,
    idle_polls: u16,
    paused: bool,
}

impl<'a> Polled<'a> {
    pub(super) fn new(
        transport: &'a mut dyn Transport,
        id: ConnectionId,
        watchdog: Watchdog<'a>,
    ) -> Self {
        Self { transport, id, watchdog, events: VecDeque::new(), idle_polls: 0, paused: false }
    }

    /// Sleeps until the listener has accepted the connection.
    pub(super) fn wait_until_open(&mut self) -> Result<()> {
        loop {
            match self.events.pop_front() {
                Some(Event::Connected { .. }) => return Ok(()),
                Some(Event::Ended { reason, outcomes, .. }) => {
                    bail!(Error::Ended { reason, outcomes })
                }
                Some(_) => {}
                None => self.events = self.watchdog.interrupt.poll(self.transport)?.into(),
            }
        }
    }

    pub(super) fn close(self) {
        close(self.transport, self.id, CLOSE_TIMEOUT, self.watchdog.interrupt);
    }

    fn poll(&mut self) -> Result<()> {
        self.watchdog.interrupt.check()?;
        let mut events = Vec::from(std::mem::take(&mut self.events));
        let before = events.len();
        self.transport.poll(&mut events);
        self.events = events.into();
        self.idle_polls = if self.events.len() == before { self.idle_polls + 1 } else { 0 };
        if self.idle_polls == POLLS_PER_CHECK {
            self.idle_polls = 0;
            self.watchdog.check_progress(self.transport.counters(self.id))?;
            // On a busy machine the peer may be waiting for this very core.
            thread::yield_now();
        }
        Ok(())
    }

    #[cold]
    fn wait_until_writable(&mut self) -> Result<()> {
        // Otherwise a peer that sends and never reads would fill `events` without end.
        self.paused = true;
        _ = self.transport.set_paused(self.id, true);
        let mut kept = self.events.len();
        while self.events.len() == kept {
            self.poll()?;
        }
        while let Some(event) = self.events.get(kept) {
            if let Event::Message { connection, .. } | Event::Ended { connection, .. } = event
                && *connection == self.id
            {
                kept += 1;
            } else {
                reject(self.transport, event, BUSY);
                self.events.remove(kept);
            }
        }
        Ok(())
    }
}

impl Drop for Polled<'_> {
    fn drop(&mut self) {
        self.events.iter().for_each(|event| reject(self.transport, event, BUSY));
    }
}

impl Channel for Polled<'_> {
    #[inline]
    fn discard_while(&mut self, is_expected: impl Fn(&Message) -> bool) -> usize {
        let expected = |event: &&Event| matches!(event, Event::Message { message, .. } if is_expected(message));
        let count = self.events.iter().take_while(expected).count();
        self.events.drain(..count);
        count
    }

    #[inline]
    fn send(&mut self, message: &Message) -> Result<()> {
        loop {
            match self.transport.send_owned(self.id, message, None) {
                Ok(()) => return Ok(()),
                Err(SendError::Full) => self.wait_until_writable()?,
                // The reason comes behind the last messages.
                Err(SendError::Closed) => _ = self.recv()?,
                Err(error) => return Err(error.into()),
            }
        }
    }

    #[inline]
    fn recv(&mut self) -> Result<Message> {
        loop {
            match self.events.pop_front() {
                Some(Event::Message { message, .. }) => return Ok(message),
                Some(Event::Ended { connection, reason, outcomes }) if connection == self.id => {
                    bail!(Error::Ended { reason, outcomes })
                }
                Some(other) => reject(self.transport, &other, BUSY),
                None if std::mem::take(&mut self.paused) => {
                    _ = self.transport.set_paused(self.id, false);
                }
                None => self.poll()?,
            }
        }
    }
}

pub(super) struct Blocking<'a> {
    pub(super) connection: Connection,
    pub(super) watchdog: Watchdog<'a>,
}

/// An endpoint that spins as `plan` says, and gives up its connections at once when dropped.
pub(super) fn endpoint(transport: Box<dyn Transport>, plan: &Plan) -> Result<Endpoint> {
    let mut builder = Endpoint::builder().linger(Duration::ZERO);
    if let Some(spin) = plan.spin_us {
        builder = builder.spin(Duration::from_micros(spin));
    }
    Ok(builder.build(transport)?)
}

impl Blocking<'_> {
    #[inline]
    fn with_watchdog<T>(&mut self, call: impl Fn(&Connection) -> Result<T, Error>) -> Result<T> {
        loop {
            self.watchdog.interrupt.check()?;
            match call(&self.connection) {
                Err(Error::TimedOut) => {
                    self.watchdog.check_progress(self.connection.counters().ok())?
                }
                result => return Ok(result?),
            }
        }
    }
}

impl Channel for Blocking<'_> {
    #[inline]
    fn send(&mut self, message: &Message) -> Result<()> {
        self.with_watchdog(|connection| connection.send_owned_timeout(message, CHECK_INTERVAL))
    }

    #[inline]
    fn recv(&mut self) -> Result<Message> {
        self.with_watchdog(|connection| connection.recv_timeout(CHECK_INTERVAL))
    }
}
