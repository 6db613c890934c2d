use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use bytes::{Buf, Bytes, BytesMut};
use ferrow_core::support::{BufferPool, append};
use ferrow_core::{ConnectionId, Event, Message};

use super::Context;
use super::buffer::{LARGE_BUFFER_BYTES, PooledBuffer};
use super::overhead::Overhead;
use crate::frame::{LinkError, MESSAGE_HEADER_BYTES, MessageHeader, MessageKind, PartialHeader};

/// Cuts the incoming sequence into messages.
///
/// A message that lies within one read becomes a view of it. Any other is assembled in a buffer
/// of its own, which grows with the bytes that arrive and not with what the header claims.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    connection: ConnectionId,
    max_payload_bytes: usize,
    header: PartialHeader<MESSAGE_HEADER_BYTES>,
    assembling: Option<MessageHeader>,
    pub(super) assembly: PooledBuffer,
    /// The payload so far, while all of it has come as adjacent parts of one buffer.
    adopted: BytesMut,
    /// Descriptors that arrived ahead of the messages that announce them.
    pub(super) descriptors: Vec<OwnedFd>,
    pub(super) overhead: Overhead,
    /// How many messages have been completed, and how many of those were for RMA.
    pub(super) delivered: u64,
    pub(super) controls_delivered: u64,
    pub(super) expects_controls: bool,
    pub(super) controls: VecDeque<(MessageKind, Message)>,
}

impl Inbox {
    pub(super) fn new(connection: ConnectionId, max_payload_bytes: usize) -> Self {
        Self { connection, max_payload_bytes, ..Self::default() }
    }

    pub(super) fn is_between_messages(&self) -> bool {
        self.header.is_empty() && self.assembling.is_none()
    }

    /// The size of the message being assembled, or zero.
    pub(super) fn assembling_bytes(&self) -> usize {
        self.assembling.map_or(0, |header| header.body_bytes())
    }

    /// Takes `input`, the next bytes of the sequence, which lie within `read`.
    pub(super) fn handle(
        &mut self,
        context: &mut Context,
        read: &Bytes,
        mut input: &[u8],
    ) -> Result<(), LinkError> {
        if self.is_adopting() {
            let adopted = std::mem::take(&mut self.adopted).freeze();
            self.handle(context, &adopted, &adopted)?;
        }
        while !input.is_empty() {
            if self.is_between_messages() && !self.overhead.is_excessive() {
                input = self.take_plain(&mut context.events, read, input);
            }
            if input.is_empty() {
                break;
            } else if self.assembling.is_some() {
                let taken = self.make_room()?.min(input.len());
                append(&mut self.assembly.buffer, &input[..taken]);
                input.advance(taken);
                self.finish_assembly(context)?;
            } else if let Some(bytes) = self.header.fill(&mut input) {
                let header = MessageHeader::decode(bytes, self.max_payload_bytes)?;
                if self.overhead.is_excessive() && header.kind() != MessageKind::Record {
                    self.begin_assembly(&mut context.pool, header);
                    self.finish_assembly(context)?;
                    continue;
                }
                match input.split_off(..header.body_bytes()) {
                    Some(body) => self.deliver(context, header, read.slice_ref(body))?,
                    None => self.begin_assembly(&mut context.pool, header),
                }
            }
        }
        Ok(())
    }

    /// Delivers the whole sends with only a payload that `input` starts with, and returns the rest.
    /// Most messages are such, and a loop that knows no others has less to check.
    #[inline]
    fn take_plain<'a>(
        &mut self,
        events: &mut Vec<Event>,
        read: &Bytes,
        input: &'a [u8],
    ) -> &'a [u8] {
        let (connection, limit, before) = (self.connection, self.max_payload_bytes, events.len());
        let mut rest = input;
        while let Some((header, body)) = rest.split_first_chunk()
            && let Some((tag, bytes)) = MessageHeader::decode_plain(*header, limit)
            && let Some((payload, after)) = body.split_at_checked(bytes)
        {
            let start = payload.as_ptr().addr() - read.as_ptr().addr();
            let message = Message::new(read.slice(start..start + bytes)).with_tag(tag);
            events.push(Event::Message { connection, message });
            rest = after;
        }
        self.delivered += (events.len() - before) as u64;
        rest
    }

    #[inline]
    pub(super) fn is_adopting(&self) -> bool {
        !self.adopted.is_empty()
    }

    /// Whether `held` can become the next part of a payload where it lies.
    pub(super) fn can_adopt(&self, held: &BytesMut) -> bool {
        let metadata = self.assembly.buffer.len();
        self.assembling.is_some_and(|header| {
            header.metadata_bytes() == metadata
                && metadata + self.adopted.len() + held.len() <= header.body_bytes()
                && (!self.is_adopting() || self.adopted.as_ptr_range().end == held.as_ptr())
        })
    }

    pub(super) fn adopt(&mut self, context: &mut Context, held: BytesMut) -> Result<(), LinkError> {
        self.adopted.unsplit(held);
        let filled = self.assembly.buffer.len() + self.adopted.len();
        let Some(header) = self.assembling.take_if(|header| header.body_bytes() == filled) else {
            return Ok(());
        };
        // A view would pin a buffer that was taken for the whole message.
        let metadata = Bytes::copy_from_slice(&self.assembly.buffer);
        self.assembly.release(&mut context.pool);
        let payload = std::mem::take(&mut self.adopted).freeze();
        self.deliver_parts(context, header, metadata, payload)
    }

    fn begin_assembly(&mut self, pool: &mut BufferPool, header: MessageHeader) {
        let size = header.body_bytes();
        self.assembling = Some(header);
        if self.assembly.room() < size {
            self.assembly.release(pool);
            match pool.reuse(size) {
                Some(buffer) => self.assembly = PooledBuffer { buffer, size },
                None => self.assembly.renew(pool, size.min(LARGE_BUFFER_BYTES)),
            }
        }
    }

    /// How many bytes of the message being assembled may be appended now. That is at least one.
    pub(super) fn make_room(&mut self) -> Result<usize, LinkError> {
        let (size, filled) = (self.assembling_bytes(), self.assembly.buffer.len());
        if self.assembly.room() == 0 {
            self.assembly.size = size.min(4 * filled);
            BufferPool::grow(&mut self.assembly.buffer, self.assembly.size)
                .map_err(|_| LinkError::OutOfMemory(size))?;
        }
        Ok(self.assembly.room().min(size - filled))
    }

    /// Delivers the message being assembled, if it is whole.
    pub(super) fn finish_assembly(&mut self, context: &mut Context) -> Result<(), LinkError> {
        let filled = self.assembly.buffer.len();
        let Some(header) = self.assembling.take_if(|header| header.body_bytes() == filled) else {
            return Ok(());
        };
        let body = self.assembly.buffer.split().freeze();
        self.assembly.shrink(&mut context.pool);
        self.deliver(context, header, body)
    }

    fn deliver(
        &mut self,
        context: &mut Context,
        header: MessageHeader,
        mut body: Bytes,
    ) -> Result<(), LinkError> {
        let metadata = body.split_to(header.metadata_bytes());
        self.deliver_parts(context, header, metadata, body)
    }

    fn deliver_parts(
        &mut self,
        context: &mut Context,
        header: MessageHeader,
        metadata: Bytes,
        body: Bytes,
    ) -> Result<(), LinkError> {
        if header.descriptors() > self.descriptors.len() {
            return Err(LinkError::DescriptorMismatch);
        }
        let descriptors = self.descriptors.drain(..header.descriptors()).collect();
        let message = Message::new(body)
            .with_tag(header.tag())
            .with_metadata(metadata)
            .with_descriptors(descriptors);
        match header.kind() {
            MessageKind::Send => {
                context.events.push(Event::Message { connection: self.connection, message })
            }
            _ if !self.expects_controls => return Err(LinkError::Malformed),
            kind => {
                self.controls_delivered += 1;
                if kind == MessageKind::Record {
                    self.overhead.add_record(MESSAGE_HEADER_BYTES + header.body_bytes());
                }
                self.controls.push_back((kind, message));
            }
        }
        self.delivered += 1;
        Ok(())
    }

    /// Forgets a message of which only a part has arrived.
    pub(super) fn discard_partial(&mut self, pool: &mut BufferPool) {
        self.header = PartialHeader::default();
        self.assembling = None;
        self.adopted = BytesMut::new();
        self.assembly.release(pool);
    }
}
