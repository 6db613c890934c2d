//! What a link puts into its channel.

use std::io;

use ferrow_core::{Message, MessageRef, SendError, Token};

use super::{ABORT, COPY, END, HEARTBEAT, PACKET_BYTES};
use crate::frame::{Abort, Head, MESSAGE_HEADER_BYTES, MessageKind};
use crate::link::{Context, Link, Stream, ZERO_COPY_BYTES};
use crate::network::PacketChannel;

/// Behind the first of a burst, shorter messages share packets.
const SHARED_BELOW_BYTES: usize = 1 << 10;

impl Link {
    /// Whether a plain message of `bytes` should be a packet of its own, and not wait for others.
    #[inline]
    pub(crate) fn sends_at_once(&self, bytes: usize) -> bool {
        !(self.pace.in_burst && self.shares_packets(bytes))
    }

    #[inline]
    fn shares_packets(&self, bytes: usize) -> bool {
        bytes < SHARED_BELOW_BYTES || self.pace.is_remote
    }

    /// Says that the last transmission was no flush, but fell into a burst.
    pub(crate) fn continue_burst(&mut self) {
        self.pace.in_burst |= self.pace.is_remote;
    }

    /// Sends a message that it [would take](Self::would_take) as one packet, if nothing is in its way.
    #[inline(always)]
    pub(crate) fn send_whole(
        &mut self,
        channel: &mut dyn PacketChannel,
        tag: u64,
        payload: &[u8],
    ) -> bool {
        let bytes = MESSAGE_HEADER_BYTES + payload.len();
        let is_sent = payload.len() <= PACKET_BYTES
            && self.may_pass_outbox(bytes)
            && (!self.replays || bytes <= self.outbox.bytes.room())
            && channel.send(tag, payload);
        if is_sent {
            match self.replays {
                true => self.outbox.push_sent(tag, payload),
                false => self.outbox.bytes.skip(bytes),
            }
            self.count_written(bytes);
            self.outbox.finish_message(None);
            self.pace.in_burst = true;
        }
        is_sent
    }

    /// As [`send`](Self::send).
    pub(crate) fn send_on(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        let MessageRef { payload, .. } = message;
        if self.shares_packets(payload.len()) || message.is_urgent {
            self.send(context, message, token)?;
            if !std::mem::replace(&mut self.pace.in_burst, true) || message.is_urgent {
                self.pace.is_stalled = self.write_queued(channel).is_err();
            }
        } else if self.admit(context, message, token)? {
            // The head has a packet of its own, so the peer copies the payload straight to its place.
            let head = Head::new(MessageKind::Send, message, 0, self.outbox.bytes.end());
            self.outbox.push_head(&mut context.pool, head);
            self.pace.is_stalled = self.write_queued(channel).is_err();
            let mut rest = payload;
            while let Some(piece) = rest.chunks(PACKET_BYTES).next()
                && self.may_pass_outbox(piece.len())
                && channel.write(piece).is_ok()
            {
                self.outbox.bytes.skip(piece.len());
                self.count_written(piece.len());
                rest = &rest[piece.len()..];
            }
            self.outbox.bytes.copy(&mut context.pool, rest);
            self.outbox.finish_message(token);
        }
        Ok(())
    }

    /// As [`send_owned`](Self::send_owned). A large payload is held, and so can be lent.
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

    /// Whether the next `bytes` of the sequence may be written without being queued.
    #[inline]
    fn may_pass_outbox(&self, bytes: usize) -> bool {
        self.cursor() == self.outbox.bytes.end() && bytes as u64 <= self.credit_left()
    }

    /// The offset of the next byte to write.
    #[inline]
    fn cursor(&self) -> u64 {
        self.written - self.pace.behind
    }

    #[inline]
    fn credit_left(&self) -> u64 {
        self.stream.as_ref().map_or(0, |stream| stream.writer.credit.saturating_sub(self.cursor()))
    }

    #[inline]
    fn count_written(&mut self, bytes: usize) {
        let new = (bytes as u64).saturating_sub(self.pace.behind);
        self.pace.behind -= bytes as u64 - new;
        self.written += new;
        self.bytes_sent += new;
        self.pace.polls_since_send = 0;
    }

    /// Writes what the outbox holds. An error says that some of it is left.
    #[inline(never)]
    fn write_queued(&mut self, channel: &mut dyn PacketChannel) -> io::Result<()> {
        while self.cursor() < self.outbox.bytes.end() {
            // The peer takes an answer of RMA only once the request is acknowledged.
            self.acknowledge(channel);
            if self.outbox.urgent.has_new() {
                self.write_copies(channel)?;
            }
            let credit = self.credit_left() as usize;
            if credit == 0 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let (rest, payload) = self.outbox.bytes.piece_at(self.cursor());
            let allowed = &rest[..rest.len().min(credit)];
            let mut written = match payload.map(|it| (it, it.len() - rest.len())) {
                // What is lent cannot be cut, so it may pass the credit.
                Some((payload, 0)) if channel.lend(payload)? => payload.len(),
                Some((payload, start)) => channel.offer(payload, start..start + allowed.len())?,
                None => 0,
            };
            if written == 0 {
                written = allowed.len().min(PACKET_BYTES);
                channel.write(&allowed[..written])?;
            }
            self.count_written(written);
            if !self.replays {
                self.outbox.bytes.release(self.written);
            }
        }
        Ok(())
    }

    #[cold]
    fn write_copies(&mut self, channel: &mut dyn PacketChannel) -> io::Result<()> {
        // Until the peer has said where to resume, nobody knows which originals it has.
        if self.stream.as_ref().is_some_and(|it| it.reader.awaits_resume) {
            return Ok(());
        }
        // One that has been announced must follow, whatever credit has come since.
        let credit =
            |link: &Self| if link.pace.owes_copy { 0 } else { link.cursor() + link.credit_left() };
        while let (cursor, credit) = (self.cursor(), credit(self))
            && let Some(copy) = self.outbox.urgent.next_copy(cursor, credit)
        {
            if !self.pace.owes_copy {
                channel.signal(COPY)?;
            }
            self.pace.owes_copy = !channel.send(0, copy);
            if self.pace.owes_copy {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            self.outbox.urgent.count_copy();
        }
        Ok(())
    }

    /// Sends all that is due, as far as there is room, and wakes the peer.
    #[inline]
    pub(crate) fn transmit_on(&mut self, context: &mut Context, channel: &mut dyn PacketChannel) {
        self.acknowledge(channel);
        let has_more = self.cursor() < self.outbox.bytes.end()
            || self.closing
            || self.stream.as_ref().is_some_and(|stream| stream.writer.owes_frame);
        // Heartbeats need no credit, and go on while the data waits for it.
        self.pace.is_stalled = has_more
            && self.write_queued(channel).and(self.write_signals(context, channel)).is_err();
        self.pace.in_burst = false;
        channel.flush();
        self.prepare_landing(&mut context.pool);
        if self.pace.is_remote && self.round_trip.wants_sample(context.now) {
            let sent = self.outbox.last_end_before(self.written);
            self.round_trip.timing = sent.map(|end| (end, context.now));
        }
    }

    #[inline(never)]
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
}
