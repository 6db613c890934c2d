//! What a link takes out of its channel.

use std::io;

use bytes::{Bytes, BytesMut};
use ferrow_core::support::BufferPool;
use ferrow_core::{Event, Message};

use super::landing::Landing;
use super::{ABORT, COPY, END, HEARTBEAT, PACKET_BYTES};
use crate::frame::{Abort, LinkError, MAX_COPY_BYTES, MESSAGE_HEADER_BYTES};
use crate::link::inbox::push_message;
use crate::link::{Context, Link, Stream};
use crate::network::{Packet, PacketChannel};

/// The longest payload of a message that is one packet.
const MAX_PACKET_BYTES: usize = 32 << 10;
/// A turn ends after this many packets or messages, or this many bytes.
const TURN_MESSAGES: u64 = 256;
const TURN_BYTES: u64 = 512 << 10;

impl Link {
    /// Delivers the oldest packet if it is a message for which a buffer is ready. Anything else is
    /// left to [`receive_on`](Self::receive_on).
    #[inline(always)]
    pub(crate) fn receive_short(
        &mut self,
        events: &mut Vec<Event>,
        channel: &mut dyn PacketChannel,
    ) -> bool {
        let landing = &mut self.pace.landing;
        let Some(tag) = channel.receive(&mut landing.next, landing.takes_below) else {
            return false;
        };
        let payload = landing.take_next();
        self.deliver_whole(events, tag, payload);
        true
    }

    /// Makes a buffer ready, unless something could be wrong with the next message. That is then
    /// found out the long way.
    #[inline]
    pub(super) fn prepare_landing(&mut self, pool: &mut BufferPool) {
        if self.received + (MESSAGE_HEADER_BYTES + Landing::MAX_BYTES) as u64 <= self.granted
            && self.own.max_payload_bytes >= Landing::MAX_BYTES
            && self.inbox.is_between_messages()
            && !(self.peer_ended || self.pace.expects_copy)
        {
            self.pace.landing.prepare_next(pool);
        }
    }

    #[inline(always)]
    fn deliver_whole(&mut self, events: &mut Vec<Event>, tag: u64, payload: Bytes) {
        let bytes = (MESSAGE_HEADER_BYTES + payload.len()) as u64;
        push_message(events, self.connection, || Message::new(payload).with_tag(tag));
        self.inbox.delivered += 1;
        self.received += bytes;
        self.bytes_received += bytes;
    }

    fn read_message(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        bytes: usize,
    ) -> Result<(), LinkError> {
        self.check_data(MESSAGE_HEADER_BYTES + bytes)?;
        if bytes > self.own.max_payload_bytes {
            return Err(LinkError::PayloadTooLarge(bytes as u32));
        }
        if bytes > MAX_PACKET_BYTES || !self.inbox.is_between_messages() {
            return Err(LinkError::Malformed);
        }
        let buffer = self.pace.landing.buffer_for(&mut context.pool, bytes);
        let tag = channel.receive(buffer, bytes + 1).ok_or(LinkError::Malformed)?;
        let payload = buffer.split().freeze();
        self.deliver_whole(&mut context.events, tag, payload);
        Ok(())
    }

    /// Handles the packets that have come, for one turn, and says whether any had. The inner error
    /// is the channel's.
    pub(crate) fn receive_on(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
    ) -> Result<io::Result<bool>, LinkError> {
        let before = self.received;
        let result = self.read_packets(context, channel);
        self.progressed |= self.received > before;
        if self.pace.is_remote {
            // It rides on the reply, if there is one before the next flush.
            self.acknowledge(channel);
        }
        result
    }

    #[inline]
    fn read_packets(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
    ) -> Result<io::Result<bool>, LinkError> {
        let ends_at = (self.inbox.delivered + TURN_MESSAGES, self.received + TURN_BYTES);
        for packets in 0..TURN_MESSAGES {
            let packet = match channel.peek() {
                Ok(Some(packet)) => packet,
                nothing => return Ok(nothing.map(|_| packets > 0)),
            };
            if let Some(stream) = &mut self.stream {
                stream.heartbeat.last_heard = context.now;
            }
            self.pace.landing.takes_below = 0;
            match packet {
                Packet::Message(_) if self.pace.expects_copy => self.read_copy(context, channel)?,
                Packet::Message(bytes) => self.read_message(context, channel, bytes)?,
                Packet::Written(bytes) => {
                    self.check_data(bytes)?;
                    self.read_packet(context, channel, bytes)?
                }
                Packet::Lent(bytes) => self.read_lent(context, channel, bytes)?,
                Packet::Pulled(bytes) => self.read_pulled(context, channel, bytes)?,
                Packet::Signal(signal) => self.handle_signal(channel, signal)?,
            }
            if self.inbox.delivered >= ends_at.0 || self.received >= ends_at.1 {
                break;
            }
        }
        Ok(Ok(true))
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
            if self.inbox.is_assembling() && !self.inbox.is_adopting() {
                bytes = self.inbox.make_room()?.min(left);
                channel.read(self.inbox.assembly_buffer(), bytes);
                self.inbox.finish_assembly(context)?;
            } else {
                bytes = left.min(PACKET_BYTES);
                reader.pooled.prepare(&mut context.pool, bytes, 4 * bytes, self.received);
                channel.read(&mut reader.pooled.buffer, bytes);
                let read = reader.pooled.buffer.split().freeze();
                self.inbox.handle(context, &read, &read)?;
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

    fn read_pulled(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
        bytes: usize,
    ) -> Result<(), LinkError> {
        self.check_data(bytes)?;
        let pulled = channel.take_pulled().ok_or(LinkError::Malformed)?;
        if self.inbox.can_adopt(&pulled) {
            self.inbox.adopt(context, pulled)?;
        } else {
            let pulled = pulled.freeze();
            self.inbox.handle(context, &pulled, &pulled)?;
        }
        self.inbox.overhead.credit_payload(bytes);
        self.received += bytes as u64;
        self.bytes_received += bytes as u64;
        Ok(())
    }

    #[cold]
    fn read_copy(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
    ) -> Result<(), LinkError> {
        let mut copy = BytesMut::with_capacity(MAX_COPY_BYTES);
        channel.receive(&mut copy, MAX_COPY_BYTES + 1).ok_or(LinkError::Malformed)?;
        channel.acknowledge(self.pace.shown);
        self.pace.expects_copy = false;
        self.handle_copy(context, &copy)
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
            COPY => {
                self.pace.expects_copy = true;
                Ok(())
            }
            END => self.handle_end(),
            _ if signal & 0xff00 == ABORT => {
                Err(LinkError::PeerAborted(Abort::explain(signal as u8)))
            }
            _ => Err(LinkError::Malformed),
        }
    }
}
