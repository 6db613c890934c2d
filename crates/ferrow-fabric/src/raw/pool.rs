//! Large buffers that are reused, and so are registered once.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use ferrow_core::Message;
use ferrow_core::support::BufferPool;
use libfabric_sys::iovec;
use zerocopy::FromZeros;

use super::domain::Registration;

/// The most that a pool tracks. It forgets the oldest, which is freed with its last view.
const MAX_BLOCKS: usize = 256;
const MAX_BYTES: usize = 512 << 20;
/// A block is let go after this many calls of [`Pool::age`] without a use.
const MAX_AGE: u8 = 20;

pub(super) struct Block {
    pub(super) registration: Option<Arc<Registration>>,
    /// The empty end of the allocation, which keeps it alive and can reclaim it.
    end: BytesMut,
    place: Range<usize>,
    age: u8,
}

impl Block {
    pub(super) fn span(&mut self) -> iovec {
        let iov_base = self.end.as_mut_ptr().with_addr(self.place.start).cast();
        iovec { iov_base, iov_len: self.place.len() }
    }
}

/// Its buffers only ever hold zeroes, or what they held when they were last used.
#[derive(Default)]
pub(super) struct Pool(VecDeque<Block>);

impl Pool {
    /// An empty buffer whose capacity is exactly `bytes`, aligned as a large payload is.
    pub(super) fn take(&mut self, bytes: usize) -> io::Result<BytesMut> {
        let size = BufferPool::capacity_for(bytes + Message::LARGE_ALIGNMENT);
        // The newest free block is the likeliest to be in the processor's cache.
        let is_free = |block: &mut Block| block.place.len() == size && block.end.try_reclaim(size);
        let found = self.0.iter_mut().rposition(is_free).and_then(|index| self.0.remove(index));
        let mut block = found.map_or_else(|| self.allocate(size), Ok)?;
        let padding = block.end.as_ptr().addr().wrapping_neg() % Message::LARGE_ALIGNMENT;
        cut(&mut block.end, padding);
        let buffer = cut(&mut block.end, bytes);
        self.0.push_back(Block { age: 0, ..block });
        Ok(buffer)
    }

    fn allocate(&mut self, size: usize) -> io::Result<Block> {
        let mut total = size + self.0.iter().map(|block| block.place.len()).sum::<usize>();
        while (total > MAX_BYTES || self.0.len() >= MAX_BLOCKS)
            && let Some(oldest) = self.0.pop_front()
        {
            total -= oldest.place.len();
        }
        let zeroes = u8::new_vec_zeroed(size).map_err(|_| {
            io::Error::new(io::ErrorKind::OutOfMemory, format!("no memory for {size} bytes"))
        })?;
        let mut end = BytesMut::from(Bytes::from(zeroes));
        end.clear();
        let start = end.as_ptr().addr();
        Ok(Block { registration: None, end, place: start..start + size, age: 0 })
    }

    /// The block that `span` lies in.
    pub(super) fn find(&mut self, span: iovec) -> Option<&mut Block> {
        let (start, end) = (span.iov_base.addr(), span.iov_base.addr() + span.iov_len);
        self.0.iter_mut().rfind(|block| block.place.start <= start && end <= block.place.end)
    }

    /// Returns whether any block is left.
    pub(super) fn age(&mut self) -> bool {
        self.0.retain_mut(|block| {
            block.age += 1;
            block.age <= MAX_AGE
        });
        !self.0.is_empty()
    }
}

/// Takes the first `bytes` of an empty buffer's capacity off it.
pub(crate) fn cut(buffer: &mut BytesMut, bytes: usize) -> BytesMut {
    let rest = buffer.split_off(bytes);
    std::mem::replace(buffer, rest)
}
