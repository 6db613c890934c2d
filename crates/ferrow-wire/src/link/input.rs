//! What a link reads: where the bytes land, and what each frame changes.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Instant;

use bytes::{Buf, Bytes, BytesMut};
use ferrow_core::support::BufferPool;
use ferrow_core::{Error, Message, Outcome};

use super::buffer::{LARGE_BUFFER_BYTES, PooledBuffer, SMALL_BUFFER_BYTES};
use super::sealed::Opener;
use super::{Context, Link, Stream};
use crate::frame::{Abort, FRAME_HEADER_BYTES, FrameHeader, FrameKind, LinkError, PartialHeader};
use crate::network::{ReadBuffers, Receipt};

/// From this size on, a message is read straight into its own buffer.
const DIRECT_READ_BYTES: usize = 64 << 10;
/// With this much of a payload to come, it is worth waiting for its owner's buffer.
const PUT_OFF_BYTES: usize = 16 << 10;
/// Reads are sized for about this many messages, whose events then stay in the processor's cache.
const MESSAGES_PER_READ: u64 = 512;

/// The receiving state of one stream.
#[derive(Debug, Default)]
pub(super) struct Reader {
    header: PartialHeader<FRAME_HEADER_BYTES>,
    body_left: usize,
    /// What has come of an urgent message's copy, and how much of it is left.
    copy: (Vec<u8>, usize),
    /// The bytes of all the whole headers and copies so far.
    header_bytes: u64,
    /// Whether the next frame says from where to go on writing.
    pub(super) awaits_resume: bool,
    /// Where reads land, unless they go straight into a large message.
    pub(super) pooled: PooledBuffer,
    /// The size of the next read buffer. It grows while reads fill what they are offered.
    buffer_bytes: usize,
    /// On an encrypted stream, reads go through this.
    opener: Option<Box<Opener>>,
}

impl Reader {
    pub(super) fn new(awaits_resume: bool, opener: Option<Box<Opener>>) -> Self {
        Self { awaits_resume, opener, buffer_bytes: SMALL_BUFFER_BYTES, ..Self::default() }
    }

    /// After a read that filled its buffer with `messages`, in `bytes` that were not headers.
    fn fit_buffer(&mut self, bytes: u64, messages: u64) {
        let fitting = bytes.saturating_mul(MESSAGES_PER_READ) / messages.max(1);
        let wanted = (fitting.min(4 * bytes) as usize).next_power_of_two();
        self.buffer_bytes = wanted.clamp(SMALL_BUFFER_BYTES, LARGE_BUFFER_BYTES);
    }

    pub(super) fn shrink(&mut self, pool: &mut BufferPool) {
        self.pooled.shrink(pool);
        self.buffer_bytes = SMALL_BUFFER_BYTES;
    }
}

impl Link {
    /// Takes the next bytes of the stream, cut anywhere. Without a stream they are ignored.
    ///
    /// # Errors
    /// When the peer gave up or broke the protocol. Call [`end`](Self::end) next.
    pub fn handle_input(&mut self, context: &mut Context, read: Bytes) -> Result<(), LinkError> {
        let mut input = &read[..];
        while !input.is_empty()
            && let Some(stream) = &mut self.stream
        {
            stream.heartbeat.last_heard = context.now;
            if stream.reader.body_left > 0 {
                let body = &input[..input.len().min(stream.reader.body_left)];
                input.advance(body.len());
                self.take_body(context.now, body.len(), |link| {
                    link.inbox.handle(context, &read, body)
                })?;
            } else if let (copy, left @ 1..) = &mut stream.reader.copy {
                let taken = input.len().min(*left);
                copy.extend_from_slice(&input[..taken]);
                input.advance(taken);
                *left -= taken;
                stream.reader.header_bytes += taken as u64;
                self.inbox.overhead.add(taken);
                if *left == 0 {
                    let copy = std::mem::take(copy);
                    self.handle_copy(context, &copy)?;
                }
            } else if let Some(header) = stream.reader.header.fill(&mut input) {
                stream.reader.header_bytes += FRAME_HEADER_BYTES as u64;
                self.handle_frame(context, FrameHeader::decode(header)?)?;
            }
        }
        Ok(())
    }

    /// Reads once through `read`, and handles what came. Returns what `read` did.
    pub(crate) fn receive(
        &mut self,
        context: &mut Context,
        read: impl FnOnce(ReadBuffers<'_>, &mut Vec<OwnedFd>) -> io::Result<usize>,
    ) -> Result<io::Result<usize>, LinkError> {
        let Some(stream) = &mut self.stream else { return Ok(Ok(0)) };
        let Some(mut opener) = stream.reader.opener.take() else {
            return self.receive_frames(context, read);
        };
        let usual_bytes = stream.reader.buffer_bytes;
        let received = self.receive_sealed(context, &mut opener, usual_bytes, read);
        if let Some(stream) = &mut self.stream {
            stream.reader.opener = Some(opener);
        }
        received
    }

    /// The same, where `read` gives frames in clear.
    pub(super) fn receive_frames(
        &mut self,
        context: &mut Context,
        read: impl FnOnce(ReadBuffers<'_>, &mut Vec<OwnedFd>) -> io::Result<usize>,
    ) -> Result<io::Result<usize>, LinkError> {
        let Some(stream) = &mut self.stream else { return Ok(Ok(0)) };
        let reader = &mut stream.reader;
        let mut direct = 0;
        if self.inbox.assembling_bytes() >= DIRECT_READ_BYTES && !self.inbox.is_adopting() {
            direct = self.inbox.make_room()?.min(reader.body_left);
            // What follows a large message is likely another, whose start would be copied.
            reader.buffer_bytes = SMALL_BUFFER_BYTES;
        }
        let offset = self.received + reader.header_bytes + (reader.header.len() + direct) as u64;
        let size = reader.buffer_bytes;
        reader.pooled.prepare(&mut context.pool, size / 2, size, offset);
        let offered = reader.pooled.room().min(reader.buffer_bytes);
        let (assembly, descriptors) = self.inbox.buffer_and_descriptors();
        let buffers = [(assembly, direct), (&mut reader.pooled.buffer, offered)];
        let count = match read(buffers, descriptors) {
            Ok(count) if count > 0 => count,
            nothing => return Ok(nothing),
        };

        stream.heartbeat.last_heard = context.now;
        let filled = reader.pooled.buffer.split().freeze();
        let (was_filled, before) =
            (direct == 0 && filled.len() == offered, (self.received, self.inbox.delivered));
        if direct > 0 {
            self.take_body(context.now, count.min(direct), |link| {
                link.inbox.finish_assembly(context)
            })?;
        }
        self.handle_input(context, filled)?;
        if let Some(stream) = self.stream.as_mut().filter(|_| was_filled) {
            stream.reader.fit_buffer(self.received - before.0, self.inbox.delivered - before.1);
        }
        // One message's descriptors may wait for its body, and the next one's for its header.
        if self.inbox.descriptors.len() > 2 * Message::MAX_DESCRIPTORS {
            return Err(LinkError::DescriptorMismatch);
        }
        Ok(Ok(count))
    }

    /// As [`Transport::receive_into`](ferrow_core::Transport::receive_into).
    pub(crate) fn receive_into(
        &mut self,
        context: &mut Context,
        buffer: &mut [u8],
    ) -> Result<Range<usize>, Error> {
        self.slack.handle_buffer(context.now, buffer.len() >= PUT_OFF_BYTES);
        // An earlier message may be among the events that the owner has yet to get.
        if !context.events.is_empty() {
            return Ok(0..0);
        }
        let missing = self.inbox.receive_into(&mut context.pool, buffer);
        missing.inspect_err(|_| self.slack.expect_no_buffer())
    }

    /// Whether the stream's next bytes are of a long payload, for which a buffer is expected.
    #[inline]
    pub(crate) fn expects_buffer(&self, now: Instant) -> bool {
        let is_in_clear_body = |it: &Stream| it.reader.opener.is_none() && it.reader.body_left > 0;
        self.slack.expects_buffer(now)
            && !self.closing
            && self.stream.as_ref().is_some_and(is_in_clear_body)
            && self.inbox.missing_payload_bytes() >= PUT_OFF_BYTES
    }

    /// Reads once through `read`, with the payload going to `missing`, its place in the owner's
    /// buffer. All that came before it must have been [moved](Self::receive_into) there.
    pub(crate) fn receive_directly(
        &mut self,
        context: &mut Context,
        missing: &mut [u8],
        read: impl FnOnce(&mut [u8], (&mut BytesMut, usize)) -> io::Result<usize>,
    ) -> Result<io::Result<usize>, LinkError> {
        let Some(Stream { reader, heartbeat, .. }) = &mut self.stream else { return Ok(Ok(0)) };
        let direct = missing.len().min(reader.body_left);
        let offset = self.received + reader.header_bytes + direct as u64;
        reader.buffer_bytes = SMALL_BUFFER_BYTES;
        reader.pooled.prepare(
            &mut context.pool,
            SMALL_BUFFER_BYTES / 2,
            SMALL_BUFFER_BYTES,
            offset,
        );
        let offered = reader.pooled.room().min(SMALL_BUFFER_BYTES);
        let count = match read(&mut missing[..direct], (&mut reader.pooled.buffer, offered)) {
            Ok(count) if count > 0 => count,
            nothing => return Ok(nothing),
        };
        heartbeat.last_heard = context.now;
        let (rest, direct) = (reader.pooled.buffer.split().freeze(), direct.min(count));
        self.take_body(context.now, direct, |link| {
            link.inbox.count_moved(&mut context.pool, direct);
            link.inbox.finish_assembly(context)
        })?;
        self.handle_input(context, rest).map(|()| Ok(count))
    }

    /// Counts `bytes` of a frame's body as received, if `deliver` can use them.
    fn take_body(
        &mut self,
        now: Instant,
        bytes: usize,
        deliver: impl FnOnce(&mut Self) -> Result<(), LinkError>,
    ) -> Result<(), LinkError> {
        let delivered = self.inbox.delivered;
        deliver(self)?;
        self.inbox.overhead.credit_payload(bytes);
        self.received += bytes as u64;
        self.bytes_received += bytes as u64;
        self.progressed = true;
        if let Some(stream) = &mut self.stream {
            stream.reader.body_left -= bytes;
            // Part of a message is worth no frame of its own: it settles no send.
            stream.writer.owes_frame |= self.inbox.delivered > delivered
                && (self.closing || self.slack.handle_delivery(now, self.received));
        }
        Ok(())
    }

    fn handle_frame(
        &mut self,
        context: &mut Context,
        header: FrameHeader,
    ) -> Result<(), LinkError> {
        self.inbox.overhead.add(FRAME_HEADER_BYTES);
        let FrameHeader { kind, acknowledged, credit } = header;
        self.handle_receipt(context, Receipt { acknowledged, credit })?;
        match kind {
            FrameKind::Data(0) => {}
            FrameKind::Data(_) if self.peer_ended => return Err(LinkError::MisplacedEnd),
            FrameKind::Data(length) if self.received + length as u64 > self.granted => {
                return Err(LinkError::CreditExceeded);
            }
            FrameKind::Data(length) => {
                if let Some(stream) = &mut self.stream {
                    stream.reader.body_left = length;
                }
            }
            FrameKind::Copy(length) => {
                self.stream.iter_mut().for_each(|stream| stream.reader.copy.1 = length)
            }
            FrameKind::End => self.handle_end()?,
            FrameKind::Abort(code) => return Err(LinkError::PeerAborted(Abort::explain(code))),
        }
        Ok(())
    }

    pub(super) fn handle_end(&mut self) -> Result<(), LinkError> {
        if !self.inbox.is_between_messages() {
            return Err(LinkError::MisplacedEnd);
        }
        (self.peer_ended, self.closing) = (true, true);
        Ok(())
    }

    pub(super) fn handle_receipt(
        &mut self,
        context: &mut Context,
        Receipt { acknowledged, credit }: Receipt,
    ) -> Result<(), LinkError> {
        let Some(stream) = &mut self.stream else { return Ok(()) };
        let resumes = std::mem::take(&mut stream.reader.awaits_resume);
        if acknowledged > if resumes { self.written } else { stream.writer.cursor } {
            return Err(LinkError::AcknowledgedUnsent);
        }
        if acknowledged < self.outbox.settled {
            return Err(LinkError::AcknowledgementWithdrawn);
        }
        if resumes {
            stream.writer.cursor = acknowledged;
        }
        stream.writer.credit = stream.writer.credit.max(credit);
        self.progressed |= acknowledged > self.outbox.settled || acknowledged == self.written;
        if acknowledged > self.outbox.settled {
            self.round_trip.handle_acknowledged(context.now, acknowledged);
            self.settle(context, acknowledged, Outcome::Acknowledged);
        }
        Ok(())
    }
}
