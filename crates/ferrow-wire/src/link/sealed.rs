//! The frames of an encrypted stream on their way into records, and out of them.

use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::OwnedFd;

use bytes::{Buf, BytesMut};
use ferrow_core::support::{BufferPool, append};

use super::buffer::{LARGE_BUFFER_BYTES, PooledBuffer, SMALL_BUFFER_BYTES};
use super::{Context, Link};
use crate::crypto::{Altered, Cipher, MAX_RECORD_BYTES, sealed_bytes};
use crate::frame::LinkError;
use crate::network::ReadBuffers;

/// Only a whole record is progress. So a stream starts with records of this size, and no later one
/// is longer than all before it. A path that is slow, or breaks often, then still carries some.
const FIRST_RECORD_BYTES: usize = 256;
/// A write has at most this many full records, which are still in the processor's cache then.
const RECORDS_PER_WRITE: usize = 5;
/// Up to this size, copying parts together costs less than a record for each.
const GATHERED_BYTES: usize = 2 << 10;

#[derive(Debug)]
pub(super) struct Sealer {
    cipher: Cipher,
    gathered: Vec<u8>,
    /// The records that the stream has not wholly taken, and how much of them it has.
    pending: Vec<u8>,
    written: usize,
    sealed_bytes: usize,
}

impl Sealer {
    pub(super) fn new(cipher: Cipher) -> Self {
        Self { cipher, gathered: Vec::new(), pending: Vec::new(), written: 0, sealed_bytes: 0 }
    }

    #[inline]
    pub(super) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Seals the start of `parts`, when nothing is pending. Returns how many bytes it took. All
    /// links take turns with one `spare` buffer.
    pub(super) fn seal(&mut self, spare: &mut Vec<u8>, parts: &[IoSlice<'_>]) -> usize {
        let record_bytes = self.sealed_bytes.clamp(FIRST_RECORD_BYTES, MAX_RECORD_BYTES);
        let offered: usize = parts.iter().map(|part| part.len()).sum();
        let taken = offered.div_ceil(offered.div_ceil(RECORDS_PER_WRITE * record_bytes).max(1));
        self.pending = mem::take(spare);
        let mut left = taken;
        for part in parts {
            let part = &part[..part.len().min(left)];
            left -= part.len();
            if self.gathered.len() + part.len() <= GATHERED_BYTES.min(record_bytes) {
                self.gathered.extend_from_slice(part);
            } else {
                self.seal_gathered();
                part.chunks(record_bytes).for_each(|it| self.cipher.seal(it, &mut self.pending));
            }
        }
        self.seal_gathered();
        self.sealed_bytes = self.sealed_bytes.saturating_add(taken);
        taken
    }

    fn seal_gathered(&mut self) {
        if !self.gathered.is_empty() {
            self.cipher.seal(&self.gathered, &mut self.pending);
            self.gathered.clear();
        }
    }

    /// Offers what is pending to `write`, which says how much it took.
    pub(super) fn write(
        &mut self,
        spare: &mut Vec<u8>,
        write: impl FnOnce(&[u8]) -> io::Result<usize>,
    ) -> io::Result<()> {
        self.written += write(&self.pending[self.written..])?;
        if self.written == self.pending.len() {
            self.pending.clear();
            (*spare, self.written) = (mem::take(&mut self.pending), 0);
        }
        Ok(())
    }

    /// What is pending, and then a last record with `bytes`.
    pub(super) fn finish(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.cipher.seal(bytes, &mut self.pending);
        mem::take(&mut self.pending).split_off(mem::take(&mut self.written))
    }
}

#[derive(Debug)]
pub(super) struct Opener {
    cipher: Cipher,
    /// What has been read and not opened. Between reads that is a part of one record.
    pooled: PooledBuffer,
}

impl Opener {
    pub(super) fn new(cipher: Cipher) -> Self {
        Self { cipher, pooled: PooledBuffer::default() }
    }

    /// Makes room for a read of `usual` bytes, or of the rest of a record, and says which.
    fn make_room(&mut self, pool: &mut BufferPool, usual: usize) -> usize {
        let begun = self.pooled.buffer.len();
        let whole = sealed_bytes(&self.pooled.buffer).ok().flatten().unwrap_or(0);
        let wanted = usual.max(whole.saturating_sub(begun));
        if self.pooled.room() < wanted && !self.pooled.buffer.try_reclaim(wanted) {
            let mut old = mem::take(&mut self.pooled);
            self.pooled.renew(pool, SMALL_BUFFER_BYTES.max(begun + wanted));
            append(&mut self.pooled.buffer, &old.buffer);
            old.release(pool);
        }
        wanted
    }

    /// Opens the whole records, and hands what each holds to `take`.
    fn open_each(
        &mut self,
        mut take: impl FnMut(&[u8]) -> Result<(), LinkError>,
    ) -> Result<Result<(), Altered>, LinkError> {
        let buffer = &mut self.pooled.buffer;
        loop {
            let whole = match sealed_bytes(buffer) {
                Ok(Some(whole)) if whole <= buffer.len() => whole,
                unfinished => return Ok(unfinished.map(drop)),
            };
            match self.cipher.open(&mut buffer[..whole]) {
                Ok(opened) => take(opened)?,
                Err(altered) => return Ok(Err(altered)),
            }
            buffer.advance(whole);
        }
    }
}

impl Link {
    /// As [`receive`](Self::receive), on an encrypted stream. Only a record that opens is a sign of
    /// life. One that does not is an error of the stream, since the peer may not be to blame.
    pub(super) fn receive_sealed(
        &mut self,
        context: &mut Context,
        opener: &mut Opener,
        usual_bytes: usize,
        read: impl FnOnce(ReadBuffers<'_>, &mut Vec<OwnedFd>) -> io::Result<usize>,
    ) -> Result<io::Result<usize>, LinkError> {
        let usual_bytes = usual_bytes.max(self.inbox.assembling_bytes().min(LARGE_BUFFER_BYTES));
        let offered = opener.make_room(&mut context.pool, usual_bytes);
        let buffers = [(&mut BytesMut::new(), 0), (&mut opener.pooled.buffer, offered)];
        let count = read(buffers, &mut Vec::new());
        let opened = opener.open_each(|mut frames| {
            while !frames.is_empty() {
                _ =
                    self.receive_frames(context, |buffers, _| Ok(copy_out(&mut frames, buffers)))?;
            }
            Ok(())
        })?;
        // All links then read into the same few large buffers.
        opener.pooled.shrink(&mut context.pool);
        Ok(opened.map_err(io::Error::other).and(count))
    }
}

/// Reads from the front of `bytes` as from a stream.
fn copy_out(bytes: &mut &[u8], buffers: ReadBuffers<'_>) -> usize {
    let before = bytes.len();
    for (buffer, most) in buffers {
        let (taken, rest) = bytes.split_at(most.min(bytes.len()));
        append(buffer, taken);
        *bytes = rest;
    }
    before - bytes.len()
}
