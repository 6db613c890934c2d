use std::collections::{TryReserveError, VecDeque};

use bytes::{Bytes, BytesMut};

const SMALLEST_BYTES: usize = 4 << 10;
/// Sizes are powers of two from 4 KiB to 128 MiB. Larger buffers are not kept.
const CLASSES: usize = 16;
/// Each buffer has this much more, so that a power of two fits beside a header and its alignment.
const SPARE_BYTES: usize = 256;
/// The most that the pool tracks of one size, in buffers and in bytes.
const MAX_CLASS_BUFFERS: usize = 256;
const MAX_CLASS_BYTES: usize = 256 << 20;

/// Buffers that are reused once every [`Bytes`] view into them has been dropped.
///
/// ```
/// let mut pool = ferrow_core::support::BufferPool::default();
/// let mut buffer = pool.take(100);
/// buffer.extend_from_slice(b"row");
/// let view = buffer.split().freeze();
/// let place = view.as_ptr();
/// pool.give_back(buffer, 100);
/// drop(view);
/// assert_eq!(pool.take(100).as_ptr(), place);
/// ```
#[derive(Debug, Default)]
pub struct BufferPool {
    size_classes: [VecDeque<BytesMut>; CLASSES],
}

impl BufferPool {
    /// An empty buffer with room for `bytes`.
    pub fn take(&mut self, bytes: usize) -> BytesMut {
        self.reuse(bytes).unwrap_or_else(|| BytesMut::with_capacity(rounded(bytes)))
    }

    /// An empty buffer with room for `bytes`, if that takes no allocation.
    pub fn reuse(&mut self, bytes: usize) -> Option<BytesMut> {
        let size = rounded(bytes);
        let class = self.size_classes.get_mut(class_of(size))?;
        // The newest free buffer is the likeliest to be in the processor's cache.
        let found = class.iter_mut().rposition(|buffer| buffer.try_reclaim(size))?;
        class.remove(found)
    }

    /// Returns what is left of a buffer that was taken for `bytes`. Views into it may live on.
    pub fn give_back(&mut self, mut buffer: BytesMut, bytes: usize) {
        let size = rounded(bytes);
        let Some(class) = self.size_classes.get_mut(class_of(size)) else { return };
        if class.len() >= MAX_CLASS_BUFFERS.min(MAX_CLASS_BYTES / (size - SPARE_BYTES)) {
            class.pop_front();
        }
        buffer.clear();
        class.push_back(buffer);
    }

    /// Enlarges `buffer`, keeping its contents, to what [`take`](Self::take) gives for `bytes`.
    ///
    /// # Errors
    /// When the memory cannot be had. The contents are then lost.
    pub fn grow(buffer: &mut BytesMut, bytes: usize) -> Result<(), TryReserveError> {
        let mut vector = Vec::from(std::mem::take(buffer));
        vector.try_reserve_exact(rounded(bytes).saturating_sub(vector.len()))?;
        *buffer = Bytes::from(vector).into();
        Ok(())
    }

    /// The capacity with which a buffer for `bytes` can be given to the pool.
    pub fn capacity_for(bytes: usize) -> usize {
        rounded(bytes)
    }

    /// Lets go of every buffer. Each is freed with its last view.
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

fn rounded(bytes: usize) -> usize {
    let size = bytes.max(SMALLEST_BYTES + SPARE_BYTES);
    let class = class_of(size);
    if class < CLASSES { (SMALLEST_BYTES << class) + SPARE_BYTES } else { size }
}

fn class_of(size: usize) -> usize {
    (size - SPARE_BYTES - 1).ilog2() as usize + 1 - SMALLEST_BYTES.ilog2() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_not_reused_while_a_view_of_it_lives() {
        let mut pool = BufferPool::default();
        let mut buffer = pool.take(10);
        buffer.extend_from_slice(b"held");
        let view = buffer.split().freeze();
        pool.give_back(buffer, 10);
        assert!(pool.reuse(10).is_none());
        drop(view);
        assert!(pool.reuse(10).is_some());
    }

    #[test]
    fn a_grown_buffer_keeps_its_contents_and_joins_the_pool() {
        let mut pool = BufferPool::default();
        let mut buffer = pool.take(10);
        buffer.extend_from_slice(b"kept");
        BufferPool::grow(&mut buffer, 100_000).unwrap();
        assert_eq!(buffer.split(), b"kept"[..]);
        pool.give_back(buffer, 100_000);
        assert!(pool.reuse(100_000).unwrap().capacity() >= 100_000);
    }

    #[test]
    fn memory_that_cannot_be_had_is_an_error() {
        assert!(BufferPool::grow(&mut BytesMut::new(), usize::MAX / 2).is_err());
    }
}
