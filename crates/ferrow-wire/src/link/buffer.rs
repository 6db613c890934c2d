use bytes::{Buf, BytesMut};
use ferrow_core::Message;
use ferrow_core::support::BufferPool;

/// A link keeps a buffer of this size even while it is idle.
pub(super) const SMALL_BUFFER_BYTES: usize = 4 << 10;
/// Buffers that hold many messages grow to this size under load.
pub(super) const LARGE_BUFFER_BYTES: usize = 256 << 10;
/// The most bytes that are left out to align a payload.
pub(super) const MAX_SHIFT: usize = Message::LARGE_ALIGNMENT - 1;

/// A buffer on loan from the pool. Each belongs to one link, so a message that its receiver holds
/// on to pins only bytes of its own connection.
#[derive(Debug, Default)]
pub(super) struct PooledBuffer {
    pub(super) buffer: BytesMut,
    /// What the buffer was taken for, or zero without a buffer.
    pub(super) size: usize,
    /// What is left unused at its end. With the bytes that align its start that makes
    /// [`MAX_SHIFT`], so no read's size depends on an address, and a simulation repeats exactly.
    pub(super) unused: usize,
}

impl PooledBuffer {
    pub(super) fn new(buffer: BytesMut, size: usize) -> Self {
        Self { buffer, size, unused: 0 }
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        self.buffer.capacity() - self.buffer.len() - self.unused
    }

    /// Swaps the buffer for an empty one of `size`.
    pub(super) fn renew(&mut self, pool: &mut BufferPool, size: usize) {
        self.release(pool);
        *self = Self::new(pool.take(size), size);
    }

    /// Gives the empty buffer room for `bytes`, by swapping it for one of `size` if need be, and moves
    /// its start to an address that is aligned as `offset` is. Payloads, which their sender has
    /// aligned within the sequence, are then aligned in the buffer.
    #[inline]
    pub(super) fn prepare(
        &mut self,
        pool: &mut BufferPool,
        bytes: usize,
        size: usize,
        offset: u64,
    ) {
        if self.room() < bytes + MAX_SHIFT {
            self.renew(pool, size.max(SMALL_BUFFER_BYTES));
            self.unused = MAX_SHIFT - self.align_as(offset);
        }
        self.align_as(offset);
    }

    /// Returns how far it moved the start.
    #[inline]
    fn align_as(&mut self, offset: u64) -> usize {
        let shift = (offset as usize).wrapping_sub(self.buffer.as_ptr().addr()) & MAX_SHIFT;
        if shift > 0 {
            self.buffer.resize(shift, 0);
            self.buffer.advance(shift);
        }
        shift
    }

    pub(super) fn release(&mut self, pool: &mut BufferPool) {
        let Self { buffer, size, .. } = std::mem::take(self);
        if size > 0 {
            pool.give_back(buffer, size);
        }
    }

    /// Gives back a buffer that is empty, and more than an idle link should hold. Says if it did.
    pub(super) fn shrink(&mut self, pool: &mut BufferPool) -> bool {
        let is_spare = self.size > SMALL_BUFFER_BYTES && self.buffer.is_empty();
        if is_spare {
            self.release(pool);
        }
        is_spare
    }
}
