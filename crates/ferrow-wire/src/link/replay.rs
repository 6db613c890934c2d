use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use bytes::Bytes;
use ferrow_core::support::{BufferPool, append};

use super::buffer::{LARGE_BUFFER_BYTES, PooledBuffer, SMALL_BUFFER_BYTES};
use crate::frame::{Head, MESSAGE_HEADER_BYTES};

#[derive(Debug)]
struct Piece {
    /// The offset at which it ends.
    end: u64,
    bytes: Bytes,
    /// Whether it is a payload that the sender handed over, and not a buffer of copies.
    is_payload: bool,
}

/// The outgoing bytes that may still have to be written, addressed by their offset in the
/// link's sequence.
#[derive(Debug, Default)]
pub(super) struct ReplayBuffer {
    pieces: VecDeque<Piece>,
    /// The bytes after the last piece, to which copies are appended.
    tail: PooledBuffer,
    end: u64,
}

impl ReplayBuffer {
    /// The offset after the last byte.
    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    #[inline(always)]
    pub(super) fn copy(&mut self, pool: &mut BufferPool, bytes: &[u8]) {
        if bytes.len() <= self.tail.room() {
            append(&mut self.tail.buffer, bytes);
            self.end += bytes.len() as u64;
        } else {
            self.copy_across_buffers(pool, bytes);
        }
    }

    /// Appends a message, if the present buffer has room for it.
    #[inline(always)]
    pub(super) fn copy_plain(&mut self, head: Head<'_>, payload: &[u8]) -> bool {
        let (buffer, bytes) = (&mut self.tail.buffer, head.bytes() + payload.len());
        if bytes > buffer.capacity() - buffer.len() {
            return false;
        }
        // The header goes from registers to its place. A copy would read it back, and stall.
        let start = buffer.len();
        buffer.resize(start + head.bytes(), 0);
        buffer[start..][..MESSAGE_HEADER_BYTES].copy_from_slice(&head.header());
        if !head.metadata.is_empty() {
            buffer[start + MESSAGE_HEADER_BYTES..][..head.metadata.len()]
                .copy_from_slice(head.metadata);
        }
        append(buffer, payload);
        self.end += bytes as u64;
        true
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        self.tail.buffer.capacity() - self.tail.buffer.len()
    }

    /// Counts `bytes` that were written without being queued. All before them must be released.
    #[inline]
    pub(super) fn skip(&mut self, bytes: usize) {
        self.end += bytes as u64;
    }

    /// The bytes from `offset` to the end of its piece, and that piece if it is a payload.
    pub(super) fn piece_at(&self, offset: u64) -> (&[u8], Option<&Bytes>) {
        let piece = self.pieces.get(self.pieces.partition_point(|piece| piece.end <= offset));
        let (end, bytes) =
            piece.map_or((self.end, &self.tail.buffer[..]), |it| (it.end, &it.bytes));
        let rest = &bytes[bytes.len() - (end - offset) as usize..];
        (rest, piece.filter(|piece| piece.is_payload).map(|piece| &piece.bytes))
    }

    #[cold]
    fn copy_across_buffers(&mut self, pool: &mut BufferPool, mut bytes: &[u8]) {
        while bytes.len() > self.tail.room() {
            let (fitting, rest) = bytes.split_at(self.tail.room());
            self.copy(pool, fitting);
            // A buffer that filled before it was acknowledged was too small.
            let wanted = rest.len().max(self.tail.size).max(2 * self.tail.buffer.len());
            self.finish_tail();
            self.tail.renew(pool, wanted.clamp(SMALL_BUFFER_BYTES, LARGE_BUFFER_BYTES));
            bytes = rest;
        }
        self.copy(pool, bytes);
    }

    /// Appends `bytes` without copying them.
    pub(super) fn hold(&mut self, bytes: Bytes) {
        self.finish_tail();
        self.end += bytes.len() as u64;
        self.pieces.push_back(Piece { end: self.end, bytes, is_payload: true });
    }

    fn finish_tail(&mut self) {
        if !self.tail.buffer.is_empty() {
            let bytes = self.tail.buffer.split().freeze();
            self.pieces.push_back(Piece { end: self.end, bytes, is_payload: false });
        }
    }

    /// The bytes of `range`, if they were all copied since the last piece.
    #[inline]
    pub(super) fn in_tail(&self, range: Range<u64>) -> Option<&[u8]> {
        let start = range.start.checked_sub(self.end - self.tail.buffer.len() as u64)? as usize;
        self.tail.buffer.get(start..start + (range.end - range.start) as usize)
    }

    /// Fills `parts` with the start of `range`. Returns how many it used.
    pub(super) fn gather<'a>(&'a self, range: Range<u64>, parts: &mut [IoSlice<'a>]) -> usize {
        let first = self.pieces.partition_point(|piece| piece.end <= range.start);
        let pieces = self.pieces.range(first..).map(|piece| (piece.end, &piece.bytes[..]));
        let (mut used, mut at) = (0, range.start);
        for ((end, bytes), part) in pieces.chain([(self.end, &self.tail.buffer[..])]).zip(parts) {
            if at == range.end {
                break;
            }
            let wanted = (end.min(range.end) - at) as usize;
            *part = IoSlice::new(&bytes[bytes.len() - (end - at) as usize..][..wanted]);
            (used, at) = (used + 1, at + wanted as u64);
        }
        used
    }

    /// Lets go of the pieces that end at or before `offset`.
    #[inline]
    pub(super) fn release(&mut self, offset: u64) {
        while self.pieces.front().is_some_and(|piece| piece.end <= offset) {
            self.pieces.pop_front();
        }
        if offset == self.end {
            self.tail.buffer.clear();
        }
    }

    /// Moves the bytes of `other` from `offset` on to the end of this buffer.
    pub(super) fn append(&mut self, mut other: Self, offset: u64) {
        other.finish_tail();
        other.release(offset);
        for Piece { end, bytes, .. } in other.pieces {
            let kept = bytes.len().min((end - offset) as usize);
            self.hold(bytes.slice(bytes.len() - kept..));
        }
    }

    pub(super) fn shrink(&mut self, pool: &mut BufferPool) {
        self.tail.shrink(pool);
        self.pieces.shrink_to(4);
    }
}
