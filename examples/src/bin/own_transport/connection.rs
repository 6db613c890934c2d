//! One side of one connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrow_core::{
    Address, Class, ConnectOptions, ConnectionId, Counters, EndReason, Event, Message, Outcome,
    Outcomes, PeerInfo, SendError, Token,
};

use crate::channel::{Duplex, Packet};

/// What sends without an outcome may hold. It bounds the channel too.
const QUEUE_BYTES: usize = 8 << 20;
const PACKETS_A_POLL: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    /// Its listener has not been found yet.
    Seeking,
    Dialling,
    Requested,
    Open,
}

pub(crate) struct Connection {
    pub(crate) id: ConnectionId,
    pub(crate) phase: Phase,
    pub(crate) duplex: Option<Duplex>,
    pub(crate) options: ConnectOptions,
    pub(crate) info: PeerInfo,
    /// Sends without an outcome, of which the first `in_flight` have left.
    queue: VecDeque<(Message, Option<Token>)>,
    in_flight: usize,
    queued_bytes: usize,
    owes_writable: bool,
    is_paused: bool,
    has_told_paused: bool,
    peer_is_paused: bool,
    /// Who began to close it, once a side has.
    closing: Option<EndReason>,
    has_sent_close: bool,
    has_received_close: bool,
    open_by: Option<Instant>,
    close_by: Option<Instant>,
    outcomes: Outcomes,
    counters: Counters,
}

impl Connection {
    pub(crate) fn new(id: ConnectionId, address: Address, options: ConnectOptions) -> Self {
        let mut info = PeerInfo::new(address);
        // The peer is this very process. The cache admits nobody who is not vouched for.
        (info.class, info.authenticated) = (options.class, true);
        Self {
            id,
            phase: Phase::Seeking,
            duplex: None,
            open_by: Instant::now().checked_add(options.timeout),
            options,
            info,
            queue: VecDeque::new(),
            in_flight: 0,
            queued_bytes: 0,
            owes_writable: false,
            is_paused: false,
            has_told_paused: false,
            peer_is_paused: false,
            closing: None,
            has_sent_close: false,
            has_received_close: false,
            close_by: None,
            outcomes: Outcomes::default(),
            counters: Counters::default(),
        }
    }

    /// Whether `peer` may return it.
    pub(crate) fn can_be_shared(&self) -> bool {
        self.info.shared && self.closing.is_none()
    }

    pub(crate) fn tell(&self, packet: Packet) {
        if let Some(duplex) = &self.duplex {
            duplex.send(packet);
        }
    }

    pub(crate) fn open(&mut self, events: &mut Vec<Event>) {
        (self.phase, self.open_by) = (Phase::Open, None);
        events.push(Event::Connected { connection: self.id });
    }

    pub(crate) fn accept(&mut self, events: &mut Vec<Event>) {
        if self.phase == Phase::Requested {
            self.tell(Packet::Accept);
            self.open(events);
        }
    }

    pub(crate) fn send(
        &mut self,
        message: Message,
        token: Option<Token>,
        events: &mut Vec<Event>,
    ) -> Result<(), SendError> {
        let (size, limit) = (message.metadata().len(), Message::MAX_METADATA_BYTES);
        if self.closing.is_some() {
            return Err(SendError::Closed);
        } else if size > limit {
            return Err(SendError::TooLarge { part: "metadata, in bytes,", size, limit });
        } else if !message.descriptors().is_empty() {
            return Err(SendError::CannotPassDescriptors);
        }
        if self.queued_bytes < QUEUE_BYTES {
            self.queued_bytes += message.footprint();
            self.queue.push_back((message, token));
        } else if self.info.class == Class::Unreliable {
            self.complete(token, Outcome::NotSent, events);
        } else {
            self.owes_writable = true;
            return Err(SendError::Full);
        }
        self.counters.messages_sent += 1;
        Ok(())
    }

    /// Takes over the sends of `other`, which never had a duplex.
    pub(crate) fn absorb(&mut self, other: Self) {
        self.queue.extend(other.queue);
        self.queued_bytes += other.queued_bytes;
        self.owes_writable |= other.owes_writable;
        self.counters.messages_sent += other.counters.messages_sent;
        self.outcomes.not_sent += other.outcomes.not_sent;
    }

    pub(crate) fn set_paused(&mut self, paused: bool) {
        self.is_paused = paused;
    }

    pub(crate) fn close(&mut self, timeout: Duration) {
        self.closing.get_or_insert(EndReason::Closed);
        self.close_by = self.close_by.into_iter().chain(Instant::now().checked_add(timeout)).min();
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.open_by.into_iter().chain(self.close_by).min()
    }

    /// Does what is due. Says whether input is left over, or why the connection is to end.
    pub(crate) fn poll(&mut self, events: &mut Vec<Event>) -> Result<bool, EndReason> {
        let mut handled = 0;
        while handled < PACKETS_A_POLL
            && let Some(packet) = self.duplex.as_ref().and_then(Duplex::receive)
        {
            self.handle(packet, events)?;
            handled += 1;
        }
        self.flush();
        if self.owes_writable && self.queued_bytes < QUEUE_BYTES {
            self.owes_writable = false;
            events.push(Event::Writable { connection: self.id });
        }
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|it| it <= Instant::now());
        match self.orderly_end() {
            Some(reason) => Err(reason),
            None if is_due(self.close_by) => Err(EndReason::Aborted),
            None if is_due(self.open_by) => Err(EndReason::TimedOut),
            None => Ok(handled == PACKETS_A_POLL),
        }
    }

    fn handle(&mut self, packet: Packet, events: &mut Vec<Event>) -> Result<(), EndReason> {
        match packet {
            Packet::Accept => self.open(events),
            Packet::Reject(reason) => return Err(EndReason::Rejected(reason)),
            Packet::Message(message) => {
                self.counters.messages_received += 1;
                self.counters.bytes_received += message.footprint() as u64;
                self.tell(Packet::Acknowledge);
                events.push(Event::Message { connection: self.id, message });
            }
            Packet::Acknowledge => self.settle_oldest(Outcome::Acknowledged, events),
            Packet::Pause(paused) => self.peer_is_paused = paused,
            Packet::Close => {
                self.has_received_close = true;
                self.closing.get_or_insert(EndReason::PeerClosed);
            }
            Packet::Gone => {
                let lost = EndReason::PeerLost("its end was dropped".into());
                return Err(self.orderly_end().unwrap_or(lost));
            }
        }
        Ok(())
    }

    pub(crate) fn flush(&mut self) {
        let (Phase::Open, Some(duplex)) = (self.phase, &self.duplex) else { return };
        if self.has_told_paused != self.is_paused {
            self.has_told_paused = self.is_paused;
            duplex.send(Packet::Pause(self.is_paused));
        }
        while !self.peer_is_paused
            && let Some((message, _)) = self.queue.get(self.in_flight)
        {
            self.in_flight += 1;
            self.counters.bytes_sent += message.footprint() as u64;
            duplex.send(Packet::Message(message.clone()));
        }
        if self.closing.is_some() && self.in_flight == self.queue.len() && !self.has_sent_close {
            self.has_sent_close = true;
            duplex.send(Packet::Close);
        }
    }

    fn orderly_end(&self) -> Option<EndReason> {
        let is_over = self.has_sent_close && self.has_received_close && self.queue.is_empty();
        self.closing.clone().filter(|_| is_over)
    }

    pub(crate) fn end(mut self, reason: EndReason, events: &mut Vec<Event>) {
        while !self.queue.is_empty() {
            let outcome = if self.in_flight > 0 { Outcome::Unknown } else { Outcome::NotSent };
            self.settle_oldest(outcome, events);
        }
        events.push(Event::Ended { connection: self.id, reason, outcomes: self.outcomes });
    }

    fn settle_oldest(&mut self, outcome: Outcome, events: &mut Vec<Event>) {
        let Some((message, token)) = self.queue.pop_front() else { return };
        self.in_flight = self.in_flight.saturating_sub(1);
        self.queued_bytes -= message.footprint();
        self.complete(token, outcome, events);
    }

    fn complete(&mut self, token: Option<Token>, outcome: Outcome, events: &mut Vec<Event>) {
        match outcome {
            Outcome::Acknowledged => self.outcomes.acknowledged += 1,
            Outcome::Unknown => self.outcomes.unknown += 1,
            Outcome::NotSent => self.outcomes.not_sent += 1,
        }
        events.extend(token.map(|token| Event::Completed { connection: self.id, token, outcome }));
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters.messages_acknowledged = self.outcomes.acknowledged;
        counters.queued_messages = self.queue.len() as u64;
        counters.queued_bytes = self.queued_bytes as u64;
        counters
    }
}
