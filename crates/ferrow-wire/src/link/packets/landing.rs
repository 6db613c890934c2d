use bytes::{Bytes, BytesMut};
use ferrow_core::support::BufferPool;

use crate::link::buffer::PooledBuffer;

const MIN_BYTES: usize = 128;

/// Where the messages that are a packet each land. The buffer for the next one is cut off ahead of
/// time, since that takes an atomic instruction, which is a tenth of a hop.
#[derive(Debug, Default)]
pub(super) struct Landing {
    pooled: PooledBuffer,
    pub(super) next: BytesMut,
    /// The next message may go into `next` if it is shorter than this.
    pub(super) takes_below: usize,
    /// About the size of the latest payloads.
    usual_bytes: usize,
}

impl Landing {
    /// The most that is cut off ahead of time.
    pub(super) const MAX_BYTES: usize = 8 << 10;

    #[inline]
    pub(super) fn prepare_next(&mut self, pool: &mut BufferPool) {
        if self.next.capacity() == 0 && self.usual_bytes > 0 {
            let bytes = self.usual_bytes.next_power_of_two().clamp(MIN_BYTES, Self::MAX_BYTES);
            let buffer = self.aligned_buffer(pool, bytes);
            let rest = buffer.split_off(bytes);
            self.next = std::mem::replace(buffer, rest);
        }
        self.takes_below = self.next.capacity() + usize::from(self.next.capacity() > 0);
    }

    /// The payload that was put into `next`.
    #[inline(always)]
    pub(super) fn take_next(&mut self) -> Bytes {
        let payload = std::mem::take(&mut self.next).freeze();
        (self.takes_below, self.usual_bytes) = (0, payload.len().max(self.usual_bytes.div_ceil(2)));
        payload
    }

    /// An empty buffer for a payload of `bytes` that did not go into `next`.
    pub(super) fn buffer_for(&mut self, pool: &mut BufferPool, bytes: usize) -> &mut BytesMut {
        // It would keep the old buffer from being reused.
        (self.next, self.usual_bytes) = (BytesMut::new(), bytes.max(1));
        self.aligned_buffer(pool, bytes)
    }

    /// A buffer takes several payloads, since going to the pool costs more than a copy.
    #[inline]
    fn aligned_buffer(&mut self, pool: &mut BufferPool, bytes: usize) -> &mut BytesMut {
        self.pooled.prepare(pool, bytes, 4 * bytes, 0);
        &mut self.pooled.buffer
    }

    /// Gives back what an idle link should not hold.
    pub(super) fn shrink(&mut self, pool: &mut BufferPool) {
        if self.pooled.shrink(pool) {
            *self = Self::default();
        }
    }
}
