//! What a link writes: when a frame is due, and what goes into it.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use bytes::{Buf, Bytes, BytesMut};
use ferrow_core::Message;

use super::sealed::Sealer;
use super::{Context, Link, Stream};
use crate::frame::{Abort, FRAME_HEADER_BYTES, FrameHeader, FrameKind, MAX_FRAME_BYTES};

/// The most slices in one write.
const MAX_PARTS: usize = 16;

/// The sending state of one stream.
#[derive(Debug, Default)]
pub(super) struct Writer {
    /// The offset of the next byte to write.
    pub(super) cursor: u64,
    /// The offset up to which the peer allows writing. On a resumed stream it starts at zero.
    pub(super) credit: u64,
    /// Whether to send a frame even if there are no bytes for it.
    pub(super) owes_frame: bool,
    /// An empty frame, which is written only to align what follows, and the frame's header.
    headers: [[u8; FRAME_HEADER_BYTES]; 2],
    /// Whether the stream has had an odd number of headers.
    is_shifted: bool,
    header_left: usize,
    body_left: usize,
    /// What is left of a frame that holds the copy of an urgent message.
    copy: Bytes,
    pub(super) end_started: bool,
    /// On an encrypted stream, frames are written to this, and its records to the stream.
    sealer: Option<Box<Sealer>>,
}

impl Writer {
    pub(super) fn new(credit: u64, sealer: Option<Box<Sealer>>) -> Self {
        Self { credit, sealer, owes_frame: true, ..Self::default() }
    }

    fn is_between_frames(&self) -> bool {
        self.header_left == 0 && self.body_left == 0 && self.copy.is_empty()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end_started
            && self.is_between_frames()
            && !self.sealer.as_ref().is_some_and(|sealer| sealer.has_pending())
    }
}

impl Link {
    /// The next bytes to write to the stream, if there are any. All of them must be written
    /// before those of a later call.
    pub fn poll_output(&mut self, context: &mut Context) -> Option<Bytes> {
        let mut output = BytesMut::new();
        _ = self.transmit(context, |parts, _| {
            output.reserve(parts.iter().map(|part| part.len()).sum());
            parts.iter().for_each(|part| output.extend_from_slice(part));
            Ok(output.len())
        });
        (!output.is_empty()).then(|| output.freeze())
    }

    /// The offset after the last byte queued.
    #[inline]
    pub(crate) fn queue_end(&self) -> u64 {
        self.outbox.bytes.end()
    }

    /// How many queued bytes the peer has given credit for, and the stream has yet to take.
    #[inline]
    fn sendable_bytes(&self) -> u64 {
        self.stream.as_ref().map_or(0, |stream| {
            self.outbox.bytes.end().min(stream.writer.credit).saturating_sub(stream.writer.cursor)
        })
    }

    /// Offers the next bytes to `write`, which says how many it took. Returns false if there
    /// was nothing to offer.
    pub(crate) fn transmit(
        &mut self,
        context: &mut Context,
        write: impl FnOnce(&[IoSlice<'_>], &[OwnedFd]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        let sealer = self.stream.as_mut().and_then(|stream| stream.writer.sealer.as_mut());
        if let Some(sealer) = sealer.filter(|sealer| sealer.has_pending()) {
            let write = |records: &[u8]| write(&[IoSlice::new(records)], &[]);
            return sealer.write(&mut context.sealing, write).map(|()| true);
        }
        if self.outbox.urgent.has_new() {
            self.begin_copy();
        }
        if let Some(kind) = self.next_frame() {
            self.begin_frame(kind);
        }
        let Some(stream) = self.stream.as_mut().filter(|stream| !stream.writer.is_between_frames())
        else {
            return Ok(false);
        };
        let writer = &mut stream.writer;

        let headers = writer.headers.as_flattened();
        let header = IoSlice::new(&headers[headers.len() - writer.header_left..]);
        let body = writer.cursor..writer.cursor + writer.body_left as u64;
        let attached = self.outbox.with_descriptors.front().filter(|(at, _)| body.contains(at));
        let descriptors = attached.map_or(&[][..], |(_, message)| message.descriptors());
        let (few, mut many);
        let copy = Some(&writer.copy[..]).filter(|copy| !copy.is_empty());
        let parts = match copy.or_else(|| self.outbox.bytes.in_tail(body.clone())) {
            Some(bytes) => {
                few = [header, IoSlice::new(bytes)];
                &few[..]
            }
            None => {
                many = [header; MAX_PARTS];
                let used = self.outbox.bytes.gather(body, &mut many[1..]);
                &many[..1 + used]
            }
        };
        let taken = match &mut writer.sealer {
            Some(sealer) => sealer.seal(&mut context.sealing, parts),
            None => write(parts, descriptors)?,
        };

        let mut of_body = taken.saturating_sub(writer.header_left);
        writer.header_left -= taken - of_body;
        if !writer.copy.is_empty() {
            writer.copy.advance(std::mem::take(&mut of_body));
        }
        writer.body_left -= of_body;
        writer.cursor += of_body as u64;
        stream.heartbeat.last_sent = context.now;
        let cursor = writer.cursor;
        if attached.is_some() {
            self.outbox.with_descriptors.pop_front();
            self.report_room(context);
        }
        if cursor > self.written {
            self.record_written(context, cursor);
        }
        Ok(true)
    }

    #[inline]
    fn record_written(&mut self, context: &Context, cursor: u64) {
        if self.round_trip.wants_sample(context.now) {
            let finished = self.outbox.last_end_before(cursor).filter(|end| *end > self.written);
            self.round_trip.timing = finished.map(|end| (end, context.now));
        }
        self.bytes_sent += cursor - self.written;
        self.written = cursor;
        if !self.replays {
            self.outbox.bytes.release(cursor);
        }
    }

    #[cold]
    fn begin_copy(&mut self) {
        // Until a stream has resumed, it is not known what the peer has.
        let is_ready = |it: &&mut Stream| it.writer.is_between_frames() && !it.reader.awaits_resume;
        let Some(Stream { writer, .. }) = self.stream.as_mut().filter(is_ready) else { return };
        if let Some(copy) = self.outbox.urgent.next_copy(writer.cursor, writer.credit) {
            let kind = FrameKind::Copy(copy.len());
            writer.copy = Bytes::copy_from_slice(copy);
            self.outbox.urgent.count_copy();
            self.begin_frame(kind);
        }
    }

    /// The frame to begin now, if the last is done and another is due.
    #[inline]
    fn next_frame(&self) -> Option<FrameKind> {
        let writer =
            &self.stream.as_ref().filter(|stream| stream.writer.is_between_frames())?.writer;
        // Descriptors travel with the first byte of a frame, so their message starts one.
        let mut starts = self.outbox.with_descriptors.iter().map(|(at, _)| *at);
        let room = starts.find(|at| *at > writer.cursor).map_or(u64::MAX, |at| at - writer.cursor);
        let mut length = self.sendable_bytes().min(room) as usize;
        length = length.min(self.write_turn_bytes().unwrap_or(length));
        if length > MAX_FRAME_BYTES {
            length = self.long_frame_bytes(writer.cursor);
        }
        if self.is_flushed() && !writer.end_started {
            Some(FrameKind::End)
        } else {
            (length > 0 || writer.owes_frame || self.owes_credit())
                .then_some(FrameKind::Data(length))
        }
    }

    /// The length of a frame at `start` that cannot take all there is. It ends with a message if
    /// it can, which the peer then reads in one piece.
    fn long_frame_bytes(&self, start: u64) -> usize {
        let end = self.outbox.last_end_before(start + MAX_FRAME_BYTES as u64);
        let bytes = end.map_or(0, |end| end.saturating_sub(start) as usize);
        if bytes >= MAX_FRAME_BYTES / 2 { bytes } else { MAX_FRAME_BYTES }
    }

    #[inline]
    pub(super) fn credit_to_grant(&self) -> u64 {
        let wanted = if self.paused { 0 } else { self.received.saturating_add(self.window()) };
        wanted.max(self.granted)
    }

    /// Whether the peer should get more credit even if nothing else goes to it.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        self.credit_to_grant() - self.granted > self.window() / 4
    }

    fn begin_frame(&mut self, kind: FrameKind) {
        self.granted = self.credit_to_grant();
        let Some(stream) = &mut self.stream else { return };
        let writer = &mut stream.writer;
        let header = FrameHeader { kind, acknowledged: self.received, credit: self.granted };
        writer.headers[1] = header.encode();
        (writer.header_left, writer.is_shifted) = (FRAME_HEADER_BYTES, !writer.is_shifted);
        // With an even number of headers, what is aligned in the sequence is so in the peer's read.
        if writer.is_shifted
            && matches!(kind, FrameKind::Data(length) if Message::alignment(length) > FRAME_HEADER_BYTES)
        {
            writer.headers[0] = FrameHeader { kind: FrameKind::Data(0), ..header }.encode();
            (writer.header_left, writer.is_shifted) = (2 * FRAME_HEADER_BYTES, false);
        }
        writer.owes_frame = false;
        self.slack.handle_acknowledgement(self.received);
        match kind {
            FrameKind::Data(length) => writer.body_left = length,
            FrameKind::End => writer.end_started = true,
            FrameKind::Copy(_) | FrameKind::Abort(_) => {}
        }
    }

    /// The last frame of a link that is given up. There is none in the middle of another.
    /// Nothing more may be written after this call.
    pub(crate) fn abort_frame(&mut self, why: Abort) -> Option<Vec<u8>> {
        let writer = &mut self.stream.as_mut().filter(|it| it.writer.is_between_frames())?.writer;
        let kind = FrameKind::Abort(why as u8);
        let frame =
            FrameHeader { kind, acknowledged: self.received, credit: self.granted }.encode();
        Some(writer.sealer.as_mut().map_or_else(|| frame[..].into(), |it| it.finish(&frame)))
    }
}
