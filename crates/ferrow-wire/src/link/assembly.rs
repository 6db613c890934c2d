use bytes::{Buf, Bytes};
use ferrow_core::Message;
use ferrow_core::support::BufferPool;

use super::buffer::{LARGE_BUFFER_BYTES, MAX_SHIFT, PooledBuffer};
use crate::frame::{LinkError, MessageHeader};

/// A buffer that held more than this when its payload was taken is freed, and not filled again.
const MAX_KEPT_BYTES: usize = 16 << 20;

/// The body of a message that is put together in a buffer of its own, with its payload aligned.
/// The buffer grows with the bytes that arrive, and not with what the header claims.
#[derive(Debug, Default)]
pub(super) struct Assembly {
    pub(super) header: Option<MessageHeader>,
    pub(super) pooled: PooledBuffer,
    /// The bytes before the body, which align the payload.
    shift: usize,
}

impl Assembly {
    pub(super) fn begin(&mut self, pool: &mut BufferPool, header: MessageHeader) {
        let size = header.body_bytes() + MAX_SHIFT;
        if self.pooled.room() < size {
            self.pooled.release(pool);
            match pool.reuse(size) {
                Some(buffer) => self.pooled = PooledBuffer::new(buffer, size),
                None => self.pooled.renew(pool, size.min(LARGE_BUFFER_BYTES)),
            }
        }
        self.start(header);
    }

    fn start(&mut self, header: MessageHeader) {
        self.header = Some(header);
        self.align(header);
        self.pooled.buffer.resize(self.shift, 0);
    }

    fn align(&mut self, header: MessageHeader) {
        let payload = self.pooled.buffer.as_ptr().addr() + header.payload_offset();
        self.shift = payload.wrapping_neg() % Message::alignment(header.payload_bytes());
        self.pooled.unused = MAX_SHIFT - self.shift;
    }

    /// What has arrived of the body.
    #[inline]
    pub(super) fn body(&self) -> &[u8] {
        &self.pooled.buffer[self.shift..]
    }

    /// How many bytes may be appended to the buffer now. That is at least one.
    #[inline]
    pub(super) fn make_room(&mut self) -> Result<usize, LinkError> {
        let Some(header) = self.header else { return Ok(0) };
        if self.pooled.room() == 0 {
            self.grow(header)?;
        }
        Ok(self.pooled.room().min(header.body_bytes() - self.body().len()))
    }

    fn grow(&mut self, header: MessageHeader) -> Result<(), LinkError> {
        let (size, filled) = (header.body_bytes(), self.body().len());
        self.pooled.size = size.min(4 * filled) + MAX_SHIFT;
        // A failure leaves the buffer empty.
        let old = std::mem::take(&mut self.shift);
        self.pooled.unused = 0;
        BufferPool::grow(&mut self.pooled.buffer, self.pooled.size)
            .map_err(|_| LinkError::OutOfMemory(size))?;
        self.align(header);
        let (buffer, shift) = (&mut self.pooled.buffer, self.shift);
        if shift != old {
            buffer.resize(shift.max(old) + filled, 0);
            buffer.copy_within(old..old + filled, shift);
            buffer.truncate(shift + filled);
        }
        Ok(())
    }

    /// What has arrived of the payload.
    pub(super) fn payload(&self) -> &[u8] {
        self.header.and_then(|it| self.body().get(it.payload_offset()..)).unwrap_or_default()
    }

    /// Goes on as if the payload began behind its first `bytes`, which include all that is here.
    pub(super) fn skip_payload(&mut self, pool: &mut BufferPool, bytes: usize) {
        let Some(header) = self.header.map(|header| header.without_payload(bytes)) else { return };
        let (held, filled) = (self.payload().len(), self.pooled.buffer.len());
        self.pooled.buffer.truncate(filled - held);
        self.header = Some(header);
        if held > MAX_KEPT_BYTES {
            let old = std::mem::take(self);
            self.pooled.renew(pool, LARGE_BUFFER_BYTES);
            self.start(header);
            self.pooled.buffer.extend_from_slice(old.body());
        }
    }

    /// The header and the body, once that is whole.
    #[inline]
    pub(super) fn finish(&mut self, pool: &mut BufferPool) -> Option<(MessageHeader, Bytes)> {
        let filled = self.body().len();
        let header = self.header.take_if(|header| header.body_bytes() == filled)?;
        let mut body = self.pooled.buffer.split().freeze();
        body.advance(std::mem::take(&mut self.shift));
        self.pooled.shrink(pool);
        Some((header, body))
    }

    /// Forgets the message, and gives the buffer back.
    pub(super) fn discard(&mut self, pool: &mut BufferPool) {
        (self.header, self.shift) = (None, 0);
        self.pooled.release(pool);
    }
}
