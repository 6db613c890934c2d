use bytes::BytesMut;
use ferrow_core::support::BufferPool;

/// A link keeps a buffer of this size even while it is idle.
pub(super) const SMALL_BUFFER_BYTES: usize = 4 << 10;
/// Buffers that hold many messages grow to this size under load.
pub(super) const LARGE_BUFFER_BYTES: usize = 256 << 10;

/// A buffer on loan from the pool. Each belongs to one link, so a message that its receiver holds
/// on to pins only bytes of its own connection.
#[derive(Debug, Default)]
pub(super) struct PooledBuffer {
    pub(super) buffer: BytesMut,
    /// What the buffer was taken for, or zero without a buffer.
    pub(super) size: usize,
}

impl PooledBuffer {
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.buffer.capacity() - self.buffer.len()
    }

    /// Swaps the buffer for an empty one of `size`.
    pub(super) fn renew(&mut self, pool: &mut BufferPool, size: usize) {
        self.release(pool);
        *self = Self { buffer: pool.take(size), size };
    }

    pub(super) fn release(&mut self, pool: &mut BufferPool) {
        let Self { buffer, size } = std::mem::take(self);
        if size > 0 {
            pool.give_back(buffer, size);
        }
    }

    /// Gives back a buffer that is empty, and more than an idle link should hold.
    pub(super) fn shrink(&mut self, pool: &mut BufferPool) {
        if self.size > SMALL_BUFFER_BYTES && self.buffer.is_empty() {
            self.release(pool);
        }
    }
}
