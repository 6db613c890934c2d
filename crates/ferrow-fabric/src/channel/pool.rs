//! Buffers for what is read from a peer's memory.

use std::io;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use ferrow_core::Message;
use ferrow_core::support::BufferPool;
use zerocopy::FromZeros;

const KEPT_FOR: Duration = Duration::from_secs(2);

/// One channel's pool, which lets go of its buffers once it has not been used for a while.
///
/// A software provider takes the peer's word for how much a read brought. So a buffer only ever
/// holds zeroes, or what has passed on this channel before.
#[derive(Default)]
pub(crate) struct ZeroedPool {
    pool: BufferPool,
    was_used: bool,
    pub(crate) clear_at: Option<Instant>,
}

impl ZeroedPool {
    /// An empty buffer whose capacity is exactly `bytes`, aligned as a large payload is.
    pub(crate) fn take(&mut self, bytes: usize) -> io::Result<BytesMut> {
        self.was_used = true;
        let size = bytes + Message::LARGE_ALIGNMENT;
        let mut buffer = self.pool.reuse(size).map_or_else(|| zeroed(size), Ok)?;
        buffer = buffer.split_off(buffer.as_ptr().addr().wrapping_neg() % Message::LARGE_ALIGNMENT);
        self.pool.give_back(buffer.split_off(bytes), size);
        Ok(buffer)
    }

    pub(crate) fn shrink(&mut self, now: Instant) {
        if std::mem::take(&mut self.was_used) {
            self.clear_at = Some(now + KEPT_FOR);
        } else if self.clear_at.take_if(|due| *due <= now).is_some() {
            self.pool.clear();
        }
    }
}

fn zeroed(bytes: usize) -> io::Result<BytesMut> {
    let zeroes = u8::new_vec_zeroed(BufferPool::capacity_for(bytes)).map_err(|_| {
        io::Error::new(io::ErrorKind::OutOfMemory, format!("no memory for {bytes} bytes"))
    })?;
    let mut buffer = BytesMut::from(Bytes::from(zeroes));
    buffer.clear();
    Ok(buffer)
}

/// Takes the first `bytes` of an empty buffer's capacity off it.
pub(crate) fn cut(buffer: &mut BytesMut, bytes: usize) -> BytesMut {
    let rest = buffer.split_off(bytes);
    std::mem::replace(buffer, rest)
}
