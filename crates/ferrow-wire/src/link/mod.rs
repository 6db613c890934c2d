//! The reliable link.
//!
//! A byte's sequence number is its offset. Every frame says how many bytes its sender has
//! received, so a later stream starts with one frame each way and then goes on from the exact byte
//! at which the old one broke. Nothing is received twice, so there are no duplicates to filter.
//!
//! On a path that has packets of its own, `packets` carries the same sequence with no frames.

mod assembly;
mod buffer;
mod control;
mod heartbeat;
mod inbox;
mod input;
mod outbox;
mod output;
mod overhead;
mod packets;
mod replay;
mod round_trip;
mod sealed;
mod slack;
mod unacknowledged;
mod urgent;

use std::time::{Duration, Instant};

use ferrow_core::support::BufferPool;
use ferrow_core::{
    Class, ConnectionId, Counters, Event, Message, MessageRef, Outcome, Outcomes, SendError, Token,
};

use self::heartbeat::Heartbeat;
use self::inbox::Inbox;
use self::input::Reader;
use self::outbox::Outbox;
pub(crate) use self::outbox::ZERO_COPY_BYTES;
use self::output::Writer;
use self::packets::Pace;
use self::round_trip::RoundTrip;
use self::sealed::{Opener, Sealer};
pub(crate) use self::slack::Slack;
pub(crate) use self::unacknowledged::Unacknowledged;
use crate::crypto::Ciphers;
use crate::handshake::Parameters;
use crate::settings::Settings;

/// What the links of one owner share.
#[derive(Debug)]
pub struct Context {
    /// The time, which the owner keeps current.
    pub now: Instant,
    /// Where links put [`Event::Message`], [`Event::Completed`] and [`Event::Writable`].
    pub events: Vec<Event>,
    pub(crate) pool: BufferPool,
    /// Where the next link to write seals its records.
    sealing: Vec<u8>,
    epoch: Instant,
}

impl Context {
    /// A context with no events, at the time `now`.
    pub fn new(now: Instant) -> Self {
        Self {
            now,
            events: Vec::new(),
            pool: BufferPool::default(),
            sealing: Vec::new(),
            epoch: now,
        }
    }
}

/// One side of a connection: it delivers messages once and in order over a succession of byte
/// streams, each of which may break at any byte. See the [crate's example](crate).
#[derive(Debug)]
pub struct Link {
    connection: ConnectionId,
    class: Class,
    own: Parameters,
    peers: Parameters,
    /// Whether written bytes are kept until they are acknowledged.
    replays: bool,
    outbox: Outbox,
    send_queue_bytes: u64,
    /// The most of the sequence that any stream has carried.
    written: u64,
    owes_writable: bool,
    inbox: Inbox,
    received: u64,
    window_bytes: u64,
    /// Whether the peer is on this machine.
    pub(crate) is_near: bool,
    /// The offset up to which the peer has been allowed to send.
    granted: u64,
    paused: bool,
    pub(crate) slack: Slack,
    closing: bool,
    transferring: bool,
    peer_ended: bool,
    stream: Option<Stream>,
    had_stream: bool,
    pace: Pace,
    round_trip: RoundTrip,
    /// Whether the peer has shown that the connection works, since this was last taken.
    progressed: bool,
    bytes_sent: u64,
    bytes_received: u64,
}

/// The state that is lost with the stream.
#[derive(Debug)]
struct Stream {
    reader: Reader,
    writer: Writer,
    heartbeat: Heartbeat,
}

impl Link {
    /// A link without a stream, whose events name `connection`. It takes the peer to have the
    /// same `settings`.
    pub fn new(connection: ConnectionId, class: Class, settings: &Settings) -> Self {
        let parameters = Parameters::new(settings, settings.keepalive);
        Self {
            connection,
            class,
            own: parameters,
            peers: parameters,
            replays: class != Class::Unreliable,
            outbox: Outbox::default(),
            send_queue_bytes: settings.send_queue_bytes.max(1) as u64,
            written: 0,
            owes_writable: false,
            inbox: Inbox::new(connection, parameters.max_payload_bytes),
            received: 0,
            is_near: false,
            window_bytes: settings.receive_window_bytes.max(1) as u64,
            granted: parameters.first_credit.into(),
            paused: false,
            slack: Slack::default(),
            closing: false,
            transferring: false,
            peer_ended: false,
            stream: None,
            had_stream: false,
            pace: Pace::default(),
            round_trip: RoundTrip::default(),
            progressed: true,
            bytes_sent: 0,
            bytes_received: 0,
        }
    }

    /// Records what a handshake settled. A link that will never resume needs no replay.
    pub(crate) fn set_parameters(&mut self, own: Parameters, peers: Parameters, resumes: bool) {
        self.own = own;
        self.peers = Parameters {
            max_payload_bytes: peers.max_payload_bytes.min(own.max_payload_bytes),
            ..peers
        };
        self.replays &= resumes;
        self.inbox.expects_controls = self.class != Class::Unreliable;
    }

    /// Starts to use a new stream, if there is none. The peer must do the same.
    pub fn attach(&mut self, context: &Context) {
        self.attach_with(context, None);
    }

    /// The same, for a stream that may be encrypted.
    pub(crate) fn attach_with(&mut self, context: &Context, ciphers: Option<Box<Ciphers>>) {
        let resumed = std::mem::replace(&mut self.had_stream, true);
        let (sealer, opener) = ciphers
            .map(|it| (Sealer::new(it.sending).into(), Opener::new(it.receiving).into()))
            .unzip();
        self.stream.get_or_insert_with(|| Stream {
            reader: Reader::new(resumed, opener),
            writer: Writer::new(if resumed { 0 } else { self.peers.first_credit.into() }, sealer),
            heartbeat: Heartbeat::new(context.now, self.own.keepalive, self.peers.keepalive),
        });
    }

    /// Stops using a stream that has broken. Sends go on being queued.
    pub fn detach(&mut self, context: &mut Context) {
        self.stream = None;
        self.round_trip.timing = None;
        self.outbox.urgent.handle_lost_stream();
        if self.class == Class::Unreliable {
            self.restart_sequences(context);
        }
    }

    /// Without a replay, what was under way is lost, and both sequences start again at zero.
    fn restart_sequences(&mut self, context: &mut Context) {
        self.settle(context, self.written, Outcome::Unknown);
        let torn = self.written > self.outbox.last_settled_end;
        if let Some(end) = self.outbox.first_end().filter(|_| torn) {
            self.settle(context, end, Outcome::NotSent);
        }
        let old = std::mem::take(&mut self.outbox);
        self.outbox.outcomes = old.outcomes;
        self.outbox.append(old);
        self.inbox.discard_partial(&mut context.pool);
        self.granted = self.granted.saturating_sub(self.received);
        (self.written, self.received) = (0, 0);
    }

    /// Queues a copy of `message`, as [`Transport::send`](ferrow_core::Transport::send) does.
    ///
    /// # Errors
    /// [`SendError::Full`] when the peer is behind; try again after [`Event::Writable`].
    #[inline]
    pub fn send(
        &mut self,
        context: &mut Context,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        if message.is_urgent {
            return self.send_urgent(context, message, token);
        }
        if self.admit(context, message, token)? {
            self.outbox.push(&mut context.pool, message, token);
        }
        Ok(())
    }

    /// Whether `message` would simply be put at the end of the queue.
    #[inline]
    pub(crate) fn would_take(&self, message: MessageRef<'_>) -> bool {
        message.payload.len() <= self.peers.max_payload_bytes
            && message.metadata.len() <= Message::MAX_METADATA_BYTES
            && !message.is_urgent
            && !self.closing
            && !self.outbox.is_full(self.send_queue_bytes)
    }

    /// Queues such a send, unless that takes a new buffer. Most sends are such.
    #[inline(always)]
    pub(crate) fn queue_plain(&mut self, message: MessageRef<'_>) -> bool {
        self.outbox.push_plain(message)
    }

    /// Queues `message` without copying a large payload.
    #[inline]
    pub(crate) fn send_owned(
        &mut self,
        context: &mut Context,
        message: &Message,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        match (message.is_urgent(), message.descriptors()) {
            (true, []) => return self.send_urgent(context, message.borrowed(), token),
            (true, _) => return Err(SendError::CannotPassDescriptors),
            _ => {}
        }
        check_size("number of descriptors", message.descriptors().len(), Message::MAX_DESCRIPTORS)?;
        if self.admit(context, message.borrowed(), token)? {
            self.outbox.push_owned(&mut context.pool, message, token);
        }
        Ok(())
    }

    #[inline]
    fn check_sizes(&self, message: MessageRef<'_>) -> Result<(), SendError> {
        check_size("payload in bytes", message.payload.len(), self.peers.max_payload_bytes)?;
        check_size("metadata in bytes", message.metadata.len(), Message::MAX_METADATA_BYTES)
    }

    /// Whether to queue `message`. If not, it has been dropped and has its outcome.
    #[inline]
    fn admit(
        &mut self,
        context: &mut Context,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<bool, SendError> {
        self.check_sizes(message)?;
        if self.closing {
            return Err(SendError::Closed);
        }
        if !self.outbox.is_full(self.send_queue_bytes) {
            return Ok(true);
        }
        if self.class != Class::Unreliable {
            self.owes_writable = true;
            return Err(SendError::Full);
        }
        self.outbox.outcomes.not_sent += 1;
        let (connection, outcome) = (self.connection, Outcome::NotSent);
        context.events.extend(token.map(|token| Event::Completed { connection, token, outcome }));
        Ok(false)
    }

    fn settle(&mut self, context: &mut Context, offset: u64, outcome: Outcome) {
        let connection = self.connection;
        self.outbox.settle(offset, outcome, |token| {
            context.events.push(Event::Completed { connection, token, outcome });
        });
        self.report_room(context);
    }

    fn report_room(&mut self, context: &mut Context) {
        // Waiting for half the queue lets the sender go on in bursts, not a message at a time.
        if self.owes_writable
            && !self.closing
            && !self.outbox.is_full(self.send_queue_bytes.div_ceil(2))
        {
            self.owes_writable = false;
            context.events.push(Event::Writable { connection: self.connection });
        }
    }

    /// Takes over the sends of `other`, which has never had a stream.
    pub(crate) fn absorb(&mut self, context: &mut Context, other: Self) {
        self.outbox.append(other.outbox);
        self.owes_writable |= other.owes_writable;
        self.paused |= other.paused;
        self.inbox.in_place |= other.inbox.in_place;
        self.report_room(context);
    }

    /// Withholds new credit from the peer, or grants it again.
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    /// Has lent payloads delivered where they lie, or copied.
    pub(crate) fn set_in_place(&mut self, in_place: bool) {
        self.inbox.in_place = in_place;
    }

    /// Takes no more sends. Once those queued are acknowledged, the peer is asked to do the same.
    pub fn close(&mut self) {
        self.closing = true;
    }

    /// Whether either side has closed.
    pub(crate) fn is_closing(&self) -> bool {
        self.closing
    }

    /// Whether this side has closed, and every send and transfer has its outcome.
    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        self.closing && !self.transferring && self.outbox.is_settled()
    }

    /// Whether nothing is left to deliver, in either direction.
    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        self.is_flushed() && self.peer_ended
    }

    /// Whether both sides have closed, and the stream is no longer needed.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.is_complete() && self.stream.as_ref().is_none_or(|stream| stream.writer.has_ended())
    }

    /// Makes [`end`](Self::end) report every remaining send as unknown.
    pub(crate) fn mark_unsent_unknown(&mut self) {
        self.written = self.outbox.bytes.end();
    }

    /// Gives every remaining send its outcome, and returns the totals.
    pub fn end(mut self, context: &mut Context) -> Outcomes {
        self.closing = true;
        self.settle(context, self.written.max(self.outbox.urgent.reach), Outcome::Unknown);
        self.settle(context, self.outbox.bytes.end(), Outcome::NotSent);
        self.outbox.outcomes
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn poll_timeout(&self, context: &Context) -> Option<Instant> {
        let heartbeat = &self.stream.as_ref()?.heartbeat;
        heartbeat
            .next_beat(context.epoch)
            .into_iter()
            .chain(heartbeat.lapses_at())
            .chain(self.slack.deadline())
            .min()
    }

    /// Queues a heartbeat if one is due. Returns false if the peer has been silent for too long,
    /// and the stream should be taken for broken.
    #[must_use]
    pub fn handle_timeout(&mut self, context: &Context) -> bool {
        let Some(Stream { writer, heartbeat, .. }) = &mut self.stream else { return true };
        writer.owes_frame |= self.slack.take_acknowledgement(context.now);
        if heartbeat.next_beat(context.epoch).is_some_and(|at| at <= context.now) {
            writer.owes_frame = true;
            heartbeat.last_sent = context.now;
        }
        heartbeat.lapses_at().is_none_or(|at| at > context.now)
    }

    /// Whether bytes have moved, or the link was idle and healthy, since the last call.
    pub(crate) fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.progressed)
    }

    pub(crate) fn peer_keepalive(&self) -> Option<Duration> {
        self.peers.keepalive
    }

    /// Gives back the memory that a burst left behind.
    pub(crate) fn shrink(&mut self, context: &mut Context) {
        self.outbox.shrink(&mut context.pool);
        self.shrink_landing(context);
        if let Some(stream) = &mut self.stream {
            stream.reader.shrink(&mut context.pool);
        }
    }

    /// The running totals, but for reconnects, which are the owner's to count.
    pub fn counters(&self) -> Counters {
        let Outcomes { acknowledged, unknown, not_sent } = self.outbox.outcomes;
        let mut counters = Counters::default();
        counters.queued_messages = self.outbox.queued_messages();
        counters.queued_bytes = self.outbox.queued_bytes();
        counters.messages_sent = acknowledged + unknown + not_sent + counters.queued_messages;
        counters.messages_acknowledged = acknowledged;
        counters.messages_received =
            self.inbox.delivered - self.inbox.controls_delivered + self.inbox.urgent.ahead();
        counters.bytes_sent = self.bytes_sent;
        counters.bytes_received = self.bytes_received;
        counters.awaits_buffer = self.slack.awaits_buffer;
        counters.round_trip = self.round_trip.smoothed;
        counters
    }
}

#[inline]
fn check_size(part: &'static str, size: usize, limit: usize) -> Result<(), SendError> {
    if size > limit { Err(SendError::TooLarge { part, size, limit }) } else { Ok(()) }
}
