//! `--api polled`: spinning on the transport.

use std::{mem, thread};

use anyhow::{Result, bail};
use ferrow::{ConnectionId, Error, Event, Loan, Message, PeerInfo, SendError, Transport};

use super::channel::{BUSY, Channel, Watchdog};
use crate::peers::{CLOSE_TIMEOUT, close, reject};

/// How many polls in a row may bring nothing before the [`Watchdog`] is checked.
const POLLS_PER_CHECK: u16 = 4096;

pub(super) struct Polled<'a> {
    transport: &'a mut dyn Transport,
    id: ConnectionId,
    watchdog: Watchdog<'a>,
    /// They are read where the transport put them, and dropped together before the next poll.
    events: Vec<Event>,
    /// How many of `events` have been read.
    read: usize,
    paused: bool,
    in_place: bool,
}

impl<'a> Polled<'a> {
    /// With `in_place`, the peer's loans are read where they lie.
    pub(super) fn new(
        transport: &'a mut dyn Transport,
        id: ConnectionId,
        in_place: bool,
        watchdog: Watchdog<'a>,
    ) -> Result<Self> {
        transport.set_in_place(id, in_place)?;
        Ok(Self { transport, id, watchdog, events: Vec::new(), read: 0, paused: false, in_place })
    }

    /// Sleeps until the listener has accepted the connection.
    pub(super) fn wait_until_open(&mut self) -> Result<()> {
        loop {
            while let Some(event) = self.events.get(self.read) {
                if let Event::Connected { .. } = event {
                    self.read += 1;
                    return Ok(());
                }
                self.pass_over()?;
            }
            (self.events, self.read) = (self.watchdog.interrupt.poll(self.transport)?, 0);
        }
    }

    pub(super) fn close(self) {
        close(self.transport, self.id, CLOSE_TIMEOUT, self.watchdog.interrupt);
    }

    /// Spins until there are more events.
    #[inline]
    fn poll(&mut self) -> Result<()> {
        self.watchdog.interrupt.check()?;
        let before = self.events.len();
        loop {
            for _ in 0..POLLS_PER_CHECK {
                self.transport.poll(&mut self.events);
                if self.events.len() != before {
                    return Ok(());
                }
            }
            self.watchdog.check_progress(self.transport.counters(self.id))?;
            // On a busy machine the peer may be waiting for this very core.
            thread::yield_now();
        }
    }

    /// Handles the next event, which is not a message.
    #[cold]
    fn pass_over(&mut self) -> Result<()> {
        self.read += 1;
        match &self.events[self.read - 1] {
            Event::Ended { connection, reason, outcomes } if *connection == self.id => {
                bail!(Error::Ended { reason: reason.clone(), outcomes: *outcomes })
            }
            other => reject(self.transport, other, BUSY),
        }
        Ok(())
    }

    #[cold]
    fn send_again(&mut self, message: &Message, mut refusal: SendError) -> Result<()> {
        loop {
            match refusal {
                SendError::Full => self.wait_until_writable()?,
                // The reason comes behind the last messages.
                SendError::Closed => _ = self.recv()?,
                error => return Err(error.into()),
            }
            match self.transport.send_owned(self.id, message, None) {
                Ok(()) => return Ok(()),
                Err(error) => refusal = error,
            }
        }
    }

    fn wait_until_writable(&mut self) -> Result<()> {
        // Otherwise a peer that sends and never reads would fill `events` without end.
        if !mem::replace(&mut self.paused, true) {
            _ = self.transport.set_paused(self.id, true);
        }
        let (id, kept) = (self.id, self.events.len());
        self.poll()?;
        let is_for_recv = |event: &Event| match event {
            Event::Message { connection, .. } | Event::Ended { connection, .. } => {
                *connection == id
            }
            _ => false,
        };
        for event in self.events.extract_if(kept.., |event| !is_for_recv(event)) {
            reject(self.transport, &event, BUSY);
        }
        Ok(())
    }
}

impl Drop for Polled<'_> {
    fn drop(&mut self) {
        self.events[self.read..].iter().for_each(|event| reject(self.transport, event, BUSY));
    }
}

/// The message that [`Channel::recv`] found last.
#[inline]
fn last(read: &mut [Event]) -> &mut Message {
    match read.last_mut() {
        Some(Event::Message { message, .. }) => message,
        _ => unreachable!("`recv` stops behind a message"),
    }
}

impl Channel for Polled<'_> {
    fn peer_info(&self) -> Option<PeerInfo> {
        self.transport.peer_info(self.id)
    }

    #[inline]
    fn loan(&mut self, bytes: usize) -> Result<Loan> {
        Ok(self.transport.loan(bytes)?)
    }

    #[inline]
    fn send(&mut self, message: &Message) -> Result<()> {
        if let Err(refusal) = self.transport.send_owned(self.id, message, None) {
            self.send_again(message, refusal)?;
        }
        // A loan must not wait in the queue while the next is filled.
        if self.in_place {
            self.transport.flush();
        }
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<&Message> {
        loop {
            match self.events.get(self.read) {
                Some(Event::Message { .. }) => break,
                Some(_) => self.pass_over()?,
                None => {
                    if mem::take(&mut self.paused) {
                        _ = self.transport.set_paused(self.id, false);
                    }
                    self.events.clear();
                    self.read = 0;
                    self.poll()?;
                }
            }
        }
        self.read += 1;
        Ok(last(&mut self.events[..self.read]))
    }

    #[inline]
    fn echo(&mut self) -> Result<()> {
        let message = last(&mut self.events[..self.read]);
        match self.transport.send_owned(self.id, message, None) {
            Ok(()) => Ok(()),
            Err(refusal) => {
                let message = mem::take(message);
                self.send_again(&message, refusal)
            }
        }
    }

    #[inline]
    fn release(&mut self) {
        *last(&mut self.events[..self.read]) = Message::default();
    }
}
