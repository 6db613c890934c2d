//! A link on a [`PacketChannel`]. The sequence of messages is the same as on a stream, but a send
//! goes straight into the channel, and the outbox holds only what has to wait.

use std::io;

use ferrow_core::{Message, MessageRef, SendError, Token};

use super::outbox::ZERO_COPY_BYTES;
use super::{Context, Link, Stream};
use crate::frame::{Abort, Head, LinkError, MessageKind};
use crate::network::{Packet, PacketChannel, Receipt};

/// A longer message is cut into packets of this size, so that both sides copy at once.
const PACKET_BYTES: usize = 8 << 10;
/// Behind the first of a burst, shorter messages share packets.
const SHARED_BELOW_BYTES: usize = 1 << 10;
/// A turn ends after this many packets or messages, or this many bytes.
const TURN_MESSAGES: u64 = 256;
const TURN_BYTES: u64 = 512 << 10;
/// An acknowledgement that nobody waits for is looked for after this many polls without a send.
/// A reply comes sooner than that, so a round trip never touches the peer's receipt.
const RECEIPT_AFTER_POLLS: u8 = 64;

const HEARTBEAT: u16 = 0;
const END: u16 = 1;
/// The cause is in the low byte.
const ABORT: u16 = 0x100;

/// What a link remembers between its turns on a channel.
#[derive(Debug, Default)]
pub(super) struct Pace {
    /// Whether a message was sent since the last flush.
    in_burst: bool,
    polls_since_send: u8,
    /// Whether something waits for room or credit.
    is_stalled: bool,
    /// Whether a part of the oldest packet, which is lent, has been read.
    is_copying_loan: bool,
    shown: Receipt,
}

impl Link {
    /// As [`send`](Self::send).
    #[inline]
    pub(crate) fn send_on(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        if !self.admit(context, message, token)? {
            return Ok(());
        }
        let head = Head::new(MessageKind::Send, message, 0, self.outbox.bytes.end());
        let bytes = head.bytes() + message.payload.len();
        let in_burst = std::mem::replace(&mut self.pace.in_burst, true);
        if in_burst && bytes < SHARED_BELOW_BYTES {
            self.outbox.push(&mut context.pool, message, token);
            return Ok(());
        }
        let parts = [&head.header(), head.metadata, head.padding(), message.payload];
        if bytes > PACKET_BYTES || !self.write_through(channel, &parts, bytes) {
            self.send_in_pieces(context, channel, head, message.payload);
        }
        self.outbox.finish_message(token);
        Ok(())
    }

    /// As [`send_owned`](Self::send_owned). A large payload is held, and so can be lent.
    #[inline]
    pub(crate) fn send_owned_on(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        message: &Message,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        if message.payload().len() < ZERO_COPY_BYTES {
            return self.send_on(context, channel, message.borrowed(), token);
        }
        self.send_owned(context, message, token)?;
        self.pace.is_stalled = self.write_queued(channel).is_err();
        Ok(())
    }

    /// Writes the next `bytes` of the sequence past the outbox, if nothing stands in their way.
    #[inline]
    fn write_through(
        &mut self,
        channel: &mut dyn PacketChannel,
        parts: &[&[u8]],
        bytes: usize,
    ) -> bool {
        let is_written = self.written == self.outbox.bytes.end()
            && bytes as u64 <= self.credit_left()
            && channel.write(parts).is_ok();
        if is_written {
            self.outbox.bytes.skip(bytes);
            self.count_written(bytes);
        }
        is_written
    }

    /// The head goes in a packet of its own, so the peer can copy the payload straight to its place.
    fn send_in_pieces(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        head: Head<'_>,
        payload: &[u8],
    ) {
        self.outbox.push_head(&mut context.pool, head);
        self.pace.is_stalled = self.write_queued(channel).is_err();
        let pieces = payload.chunks(PACKET_BYTES);
        let written = pieces.take_while(|piece| self.write_through(channel, &[piece], piece.len()));
        let rest = &payload[written.map(<[u8]>::len).sum()..];
        self.outbox.bytes.copy(&mut context.pool, rest);
    }

    #[inline]
    fn credit_left(&self) -> u64 {
        self.stream.as_ref().map_or(0, |stream| stream.writer.credit.saturating_sub(self.written))
    }

    #[inline]
    fn count_written(&mut self, bytes: usize) {
        self.written += bytes as u64;
        self.bytes_sent += bytes as u64;
        self.pace.polls_since_send = 0;
    }

    /// Writes what the outbox holds. An error says that some of it is left.
    #[inline]
    fn write_queued(&mut self, channel: &mut dyn PacketChannel) -> io::Result<()> {
        while self.written < self.outbox.bytes.end() {
            // The peer takes an answer of RMA only once the request is acknowledged.
            self.acknowledge(channel);
            let (bytes, whole) = self.outbox.bytes.piece_at(self.written);
            let allowed = bytes.len().min(PACKET_BYTES).min(self.credit_left() as usize);
            if allowed == 0 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            // What is lent cannot be cut, so it may pass the credit.
            let written = match whole.filter(|whole| whole.len() >= ZERO_COPY_BYTES) {
                Some(whole) if channel.lend(whole)? => whole.len(),
                _ => channel.write(&[&bytes[..allowed]]).map(|()| allowed)?,
            };
            self.count_written(written);
            self.outbox.bytes.release(self.written);
        }
        Ok(())
    }

    #[inline]
    fn acknowledge(&mut self, channel: &mut dyn PacketChannel) {
        self.granted = self.credit_to_grant();
        let receipt = Receipt { acknowledged: self.received, credit: self.granted };
        if std::mem::replace(&mut self.pace.shown, receipt) != receipt {
            channel.acknowledge(receipt);
        }
    }

    /// Sends all that is due, as far as there is room, and wakes the peer.
    #[inline]
    pub(crate) fn transmit_on(&mut self, context: &Context, channel: &mut dyn PacketChannel) {
        self.acknowledge(channel);
        let sent = self.write_queued(channel).and_then(|()| self.write_signals(context, channel));
        (self.pace.is_stalled, self.pace.in_burst) = (sent.is_err(), false);
        channel.flush();
    }

    #[inline]
    fn write_signals(
        &mut self,
        context: &Context,
        channel: &mut dyn PacketChannel,
    ) -> io::Result<()> {
        let is_flushed = self.is_flushed();
        let Some(Stream { writer, heartbeat, .. }) = &mut self.stream else { return Ok(()) };
        if is_flushed && !writer.end_started {
            channel.signal(END)?;
            writer.end_started = true;
        } else if writer.owes_frame {
            channel.signal(HEARTBEAT)?;
            (writer.owes_frame, heartbeat.last_sent) = (false, context.now);
        }
        Ok(())
    }

    /// Tells the peer that the link is given up, if there is room.
    pub(crate) fn abort_on(&mut self, channel: &mut dyn PacketChannel, why: Abort) {
        self.acknowledge(channel);
        _ = channel.signal(ABORT | why as u16);
        channel.flush();
    }

    /// Whether the peer's next receipt would change anything.
    #[inline]
    pub(crate) fn awaits_receipt(&self) -> bool {
        self.pace.is_stalled || !self.outbox.is_settled()
    }

    /// Counts one poll, and says whether it should look at the peer's receipt.
    #[inline]
    pub(crate) fn is_receipt_due(&mut self) -> bool {
        self.pace.polls_since_send = self.pace.polls_since_send.saturating_add(1);
        self.awaits_receipt()
            && (self.pace.polls_since_send >= RECEIPT_AFTER_POLLS
                || self.pace.is_stalled
                || self.owes_writable
                || self.closing
                || self.outbox.has_tokens())
    }

    /// Acts on the peer's receipt. Returns whether there may be more to send.
    pub(crate) fn take_receipt(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
    ) -> Result<bool, LinkError> {
        let receipt = channel.receipt().map_err(|_| LinkError::AcknowledgedUnsent)?;
        let Some(stream) = &mut self.stream else { return Ok(false) };
        stream.writer.cursor = self.written;
        if receipt.acknowledged > self.outbox.settled {
            stream.heartbeat.last_heard = context.now;
        }
        self.handle_receipt(context, receipt)?;
        Ok(self.pace.is_stalled || self.closing)
    }

    /// Handles `first`, and the packets behind it for one turn. The inner error is the channel's.
    #[inline]
    pub(crate) fn receive_on(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        first: Packet,
    ) -> Result<io::Result<()>, LinkError> {
        let ends_at = (self.inbox.delivered + TURN_MESSAGES, self.received + TURN_BYTES);
        let mut packet = first;
        if let Some(stream) = &mut self.stream {
            stream.heartbeat.last_heard = context.now;
        }
        for packets in 1.. {
            match packet {
                Packet::Written(bytes) => {
                    self.check_data(bytes)?;
                    self.read_packet(context, channel, bytes)?
                }
                Packet::Lent(bytes) => self.read_lent(context, channel, bytes)?,
                Packet::Signal(signal) => self.handle_signal(channel, signal)?,
            }
            if packets == TURN_MESSAGES
                || self.inbox.delivered >= ends_at.0
                || self.received >= ends_at.1
            {
                break;
            }
            packet = match channel.peek() {
                Ok(Some(packet)) => packet,
                nothing => return Ok(nothing.map(drop)),
            };
        }
        Ok(Ok(()))
    }

    #[inline]
    fn check_data(&self, credit_needed: usize) -> Result<(), LinkError> {
        if self.peer_ended {
            return Err(LinkError::MisplacedEnd);
        }
        let has_credit = self.received + credit_needed as u64 <= self.granted;
        has_credit.then_some(()).ok_or(LinkError::CreditExceeded)
    }

    #[inline]
    fn read_packet(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        mut left: usize,
    ) -> Result<(), LinkError> {
        let Some(Stream { reader, .. }) = &mut self.stream else { return Ok(()) };
        while left > 0 {
            let bytes;
            if self.inbox.is_assembling() {
                bytes = self.inbox.make_room()?.min(left);
                channel.read(self.inbox.assembly_buffer(), bytes);
                self.inbox.finish_assembly(context)?;
            } else {
                bytes = left.min(PACKET_BYTES);
                // A buffer takes several packets, since going to the pool costs more than a copy.
                reader.pooled.prepare(&mut context.pool, bytes, 4 * bytes, self.received);
                channel.read(&mut reader.pooled.buffer, bytes);
                self.inbox.handle_read(context, reader.pooled.buffer.split().freeze())?;
            }
            self.inbox.overhead.credit_payload(bytes);
            self.received += bytes as u64;
            self.bytes_received += bytes as u64;
            left -= bytes;
        }
        Ok(())
    }

    fn read_lent(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        bytes: usize,
    ) -> Result<(), LinkError> {
        if !std::mem::take(&mut self.pace.is_copying_loan) {
            self.check_data(1)?;
            if !self.inbox.lacks_only_payload(bytes) {
                return Err(LinkError::Malformed);
            }
            if let Some(view) =
                self.inbox.reads_in_place().then(|| channel.read_in_place()).flatten()
            {
                self.received += bytes as u64;
                self.bytes_received += bytes as u64;
                return self.inbox.finish_with(context, Message::in_place(view));
            }
        }
        // A long copy takes several turns, so that it holds nothing up and needs no long buffer.
        let part = bytes.min(TURN_BYTES as usize);
        self.pace.is_copying_loan = part < bytes;
        self.read_packet(context, channel, part)
    }

    #[cold]
    fn handle_signal(
        &mut self,
        channel: &mut dyn PacketChannel,
        signal: u16,
    ) -> Result<(), LinkError> {
        // Its room goes back although the receipt has not changed.
        channel.acknowledge(self.pace.shown);
        match signal {
            HEARTBEAT => Ok(()),
            END => self.handle_end(),
            _ if signal & 0xff00 == ABORT => {
                Err(LinkError::PeerAborted(Abort::explain(signal as u8)))
            }
            _ => Err(LinkError::Malformed),
        }
    }
}
