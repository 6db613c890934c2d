use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;

use bytes::{Buf, Bytes, BytesMut};
use ferrow_core::support::{BufferPool, append, copy};
use ferrow_core::{ConnectionId, Error, Event, Message};

use super::Context;
use super::assembly::Assembly;
use super::overhead::Overhead;
use super::urgent::UrgentArrivals;
use crate::frame::{LinkError, MESSAGE_HEADER_BYTES, MessageHeader, MessageKind, PartialHeader};

/// Cuts the incoming sequence into messages.
///
/// A message that lies within one read, with its payload aligned, becomes a view of it. Any other
/// is assembled in a buffer of its own.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    connection: ConnectionId,
    max_payload_bytes: usize,
    header: PartialHeader<MESSAGE_HEADER_BYTES>,
    assembly: Assembly,
    /// The payload so far, while all of it has come as adjacent parts of one buffer.
    adopted: BytesMut,
    /// How much of the payload has gone to the owner's buffer. The assembly knows only the rest.
    moved_bytes: u32,
    /// Whether the owner takes lent payloads where they lie.
    pub(super) in_place: bool,
    /// Descriptors that arrived ahead of the messages that announce them.
    pub(super) descriptors: Vec<OwnedFd>,
    pub(super) overhead: Overhead,
    /// How many messages have been completed, and how many of those were for RMA.
    pub(super) delivered: u64,
    pub(super) controls_delivered: u64,
    pub(super) urgent: UrgentArrivals,
    pub(super) expects_controls: bool,
    pub(super) controls: VecDeque<(MessageKind, Message)>,
}

#[inline]
fn is_aligned(payload: &[u8], whole_bytes: usize) -> bool {
    payload.as_ptr().addr() & (Message::alignment(whole_bytes) - 1) == 0
}

impl Inbox {
    pub(super) fn new(connection: ConnectionId, max_payload_bytes: usize) -> Self {
        Self { connection, max_payload_bytes, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_between_messages(&self) -> bool {
        self.header.is_empty() && !self.is_assembling()
    }

    #[inline]
    pub(super) fn is_assembling(&self) -> bool {
        self.assembly.header.is_some()
    }

    /// Whether a part of the next payload has gone to the owner's buffer.
    pub(super) fn has_moved_bytes(&self) -> bool {
        self.moved_bytes > 0
    }

    /// The size of the message being assembled, or zero.
    pub(super) fn assembling_bytes(&self) -> usize {
        self.assembly.header.map_or(0, |header| header.body_bytes())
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
            } else if self.is_assembling() {
                let taken = self.make_room()?.min(input.len());
                append(self.assembly_buffer(), &input[..taken]);
                input.advance(taken);
                self.finish_assembly(context)?;
            } else if let Some(bytes) = self.header.fill(&mut input) {
                let header = MessageHeader::decode(bytes, self.max_payload_bytes)?;
                let may_pin = !self.overhead.is_excessive() || header.kind() == MessageKind::Record;
                let is_in_place = |body: &&[u8]| {
                    is_aligned(&body[header.payload_offset()..], header.payload_bytes())
                };
                if let Some(body) = input.get(..header.body_bytes()).filter(is_in_place)
                    && may_pin
                {
                    input.advance(body.len());
                    self.deliver_body(context, header, view(read, body))?;
                } else {
                    self.assembly.begin(&mut context.pool, header);
                    self.finish_assembly(context)?;
                }
            }
        }
        Ok(())
    }

    /// The tag, the metadata and the aligned payload of a whole send without descriptors, and what
    /// follows it.
    #[inline]
    fn split_plain<'a>(&self, input: &'a [u8]) -> Option<(u64, [&'a [u8]; 3])> {
        let (header, body) = input.split_first_chunk()?;
        let header = MessageHeader::decode_plain(*header, self.max_payload_bytes)?;
        let (payload, rest) =
            body.get(header.payload_offset()..)?.split_at_checked(header.payload_bytes())?;
        let metadata = &body[..header.metadata_bytes()];
        is_aligned(payload, payload.len()).then_some((header.tag(), [metadata, payload, rest]))
    }

    /// Delivers the whole sends without descriptors that `input` starts with, and returns the rest.
    /// Most messages are such, and a loop that knows no others has less to check.
    #[inline]
    fn take_plain<'a>(
        &mut self,
        events: &mut Vec<Event>,
        read: &Bytes,
        mut input: &'a [u8],
    ) -> &'a [u8] {
        let (connection, before) = (self.connection, events.len());
        while let Some((tag, [metadata, payload, rest])) = self.split_plain(input) {
            let message = || Message::new(view(read, payload)).with_tag(tag);
            if metadata.is_empty() {
                push_message(events, connection, message);
            } else {
                push_message(events, connection, || message().with_metadata(view(read, metadata)));
            }
            input = rest;
        }
        self.delivered += (events.len() - before) as u64;
        input
    }

    #[inline]
    pub(super) fn is_adopting(&self) -> bool {
        !self.adopted.is_empty()
    }

    /// The header of a message of which all but the payload has been assembled.
    fn awaiting_payload(&self) -> Option<MessageHeader> {
        self.assembly.header.filter(|header| header.payload_offset() == self.assembly.body().len())
    }

    /// Whether the next `bytes` are exactly a payload.
    pub(super) fn lacks_only_payload(&self, bytes: usize) -> bool {
        self.awaiting_payload().is_some_and(|header| header.payload_bytes() == bytes)
    }

    /// Whether the payload that comes next may stay in its sender's memory.
    pub(super) fn reads_in_place(&self) -> bool {
        self.in_place && self.awaiting_payload().is_some_and(|it| it.kind() != MessageKind::Record)
    }

    /// Whether `held` can become the next part of a payload where it lies.
    pub(super) fn can_adopt(&self, held: &BytesMut) -> bool {
        self.awaiting_payload().is_some_and(|header| {
            let is_in_place = match self.is_adopting() {
                true => self.adopted.as_ptr_range().end == held.as_ptr(),
                false => is_aligned(held, header.payload_bytes()),
            };
            is_in_place && self.adopted.len() + held.len() <= header.payload_bytes()
        })
    }

    pub(super) fn adopt(&mut self, context: &mut Context, held: BytesMut) -> Result<(), LinkError> {
        self.adopted.unsplit(held);
        if !self.lacks_only_payload(self.adopted.len()) {
            return Ok(());
        }
        let payload = std::mem::take(&mut self.adopted).freeze();
        self.finish_with(context, Message::new(payload))
    }

    /// Delivers the message that [lacks only](Self::lacks_only_payload) the payload of `message`.
    pub(super) fn finish_with(
        &mut self,
        context: &mut Context,
        message: Message,
    ) -> Result<(), LinkError> {
        let header = self.awaiting_payload().ok_or(LinkError::Malformed)?;
        // A view would pin a buffer that was taken for the whole message.
        let metadata = Bytes::copy_from_slice(&self.assembly.body()[..header.metadata_bytes()]);
        self.assembly.discard(&mut context.pool);
        self.deliver(context, header, message.with_metadata(metadata))
    }

    /// How many bytes may be appended to the [buffer](Self::assembly_buffer) of the message being
    /// assembled. That is at least one.
    #[inline]
    pub(super) fn make_room(&mut self) -> Result<usize, LinkError> {
        self.assembly.make_room()
    }

    #[inline]
    pub(super) fn assembly_buffer(&mut self) -> &mut BytesMut {
        &mut self.assembly.pooled.buffer
    }

    /// Both places that a read from a socket fills.
    pub(super) fn buffer_and_descriptors(&mut self) -> (&mut BytesMut, &mut Vec<OwnedFd>) {
        (&mut self.assembly.pooled.buffer, &mut self.descriptors)
    }

    /// Delivers the message being assembled, if it is whole.
    #[inline]
    pub(super) fn finish_assembly(&mut self, context: &mut Context) -> Result<(), LinkError> {
        match self.assembly.finish(&mut context.pool) {
            Some((header, body)) => self.deliver_body(context, header, body),
            None => Ok(()),
        }
    }

    fn deliver_body(
        &mut self,
        context: &mut Context,
        header: MessageHeader,
        mut body: Bytes,
    ) -> Result<(), LinkError> {
        let metadata = body.slice(..header.metadata_bytes());
        body.advance(header.payload_offset());
        self.deliver(context, header, Message::new(body).with_metadata(metadata))
    }

    fn deliver(
        &mut self,
        context: &mut Context,
        header: MessageHeader,
        message: Message,
    ) -> Result<(), LinkError> {
        if header.descriptors() > self.descriptors.len() {
            return Err(LinkError::DescriptorMismatch);
        }
        let descriptors = self.descriptors.drain(..header.descriptors()).collect();
        let message = message.with_tag(header.tag()).with_descriptors(descriptors);
        match header.kind() {
            MessageKind::Send => {
                let message = message.with_payload_offset(std::mem::take(&mut self.moved_bytes));
                context.events.push(Event::Message { connection: self.connection, message });
                if !self.urgent.held.is_empty() {
                    context.events.append(&mut self.urgent.held);
                }
            }
            MessageKind::Urgent if self.urgent.take_original() => context
                .events
                .push(Event::Message { connection: self.connection, message: message.urgent() }),
            MessageKind::Urgent => {}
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

    /// As [`Transport::receive_into`](ferrow_core::Transport::receive_into).
    pub(super) fn receive_into(
        &mut self,
        pool: &mut BufferPool,
        buffer: &mut [u8],
    ) -> Result<Range<usize>, Error> {
        // A notice among the controls would be the next message.
        let is_next =
            |it: &MessageHeader| it.kind() == MessageKind::Send && self.controls.is_empty();
        let Some(header) = self.assembly.header.filter(is_next) else { return Ok(0..0) };
        let start = self.moved_bytes as usize;
        let (needed, given) = (start + header.payload_bytes(), buffer.len());
        if needed > given {
            return Err(Error::BufferTooSmall { needed, given });
        }
        let adopted = std::mem::take(&mut self.adopted);
        let arrived = if adopted.is_empty() { self.assembly.payload() } else { &adopted };
        let bytes = arrived.len();
        copy(&mut buffer[start..][..bytes], arrived);
        self.count_moved(pool, bytes);
        Ok(start + bytes..needed)
    }

    /// Notes that the next `bytes` of the payload, with all that was here, are in the owner's buffer.
    pub(super) fn count_moved(&mut self, pool: &mut BufferPool, bytes: usize) {
        self.assembly.skip_payload(pool, bytes);
        self.moved_bytes += bytes as u32;
    }

    /// How much has yet to come of the next message, if that is a send and all of it is payload.
    pub(super) fn missing_payload_bytes(&self) -> usize {
        let here = self.assembly.header.map_or(0, |_| self.assembly.body().len());
        let is_in_payload =
            |it: &MessageHeader| it.kind() == MessageKind::Send && here >= it.payload_offset();
        self.assembly.header.filter(is_in_payload).map_or(0, |it| it.body_bytes() - here)
    }

    /// Forgets a message of which only a part has arrived.
    pub(super) fn discard_partial(&mut self, pool: &mut BufferPool) {
        self.header = PartialHeader::default();
        (self.adopted, self.moved_bytes) = (BytesMut::new(), 0);
        self.assembly.discard(pool);
    }
}

/// Builds the event where it will lie. `push` would build it on the stack and copy it in wider
/// pieces than it was written in, which stalls the processor.
#[inline(always)]
pub(super) fn push_message(
    events: &mut Vec<Event>,
    connection: ConnectionId,
    message: impl FnOnce() -> Message,
) {
    events.extend(std::iter::once_with(|| Event::Message { connection, message: message() }));
}

/// As `slice_ref`, which would move an empty `part` to an address that is not aligned.
#[inline]
fn view(read: &Bytes, part: &[u8]) -> Bytes {
    let start = part.as_ptr().addr() - read.as_ptr().addr();
    read.slice(start..start + part.len())
}
