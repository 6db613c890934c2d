//! What one peer holds of a pool.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use bytes::Bytes;
use ferrow_core::Message;

use super::pool::Buffer;
use super::{HELD, LentRange, LoanPool, Notice, RELEASED, TICKETS, ticket};
use crate::mapping::Mapping;
use crate::ring::RingWriter;

/// A peer that pins this much is lent nothing more.
const MAX_PINNED_BYTES: usize = 256 << 20;

/// Lends a pool's buffers to the reader of one ring: at most 32 ranges, and 256 MiB, at a time.
#[derive(Debug)]
pub struct Lender {
    pool: LoanPool,
    ring: Arc<Mapping>,
    /// The tickets that are out, each with its buffer.
    held: Vec<(usize, Arc<Buffer>)>,
    /// The number and the id of each buffer that the peer has mapped.
    mapped: Vec<(u8, u64)>,
    maps: u64,
}

impl Lender {
    /// A lender to the reader of `ring`, who must be of this process's user.
    pub fn new(pool: LoanPool, ring: &RingWriter) -> Self {
        Self { pool, ring: ring.mapping.clone(), held: Vec::new(), mapped: Vec::new(), maps: 0 }
    }

    /// Lends `payload`, and returns whether it did. It does not if the bytes are no aligned part of
    /// the pool, if the peer pins too much, or if `tell` fails. `write` puts a [`LentRange`] into
    /// the ring.
    ///
    /// # Errors
    /// Those of `write`. Nothing is lent then.
    pub fn lend(
        &mut self,
        payload: &Bytes,
        tell: impl FnOnce(Notice<'_>) -> io::Result<()>,
        write: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<bool> {
        let Some(buffer) = self.pool.find(payload) else { return Ok(false) };
        let offset = payload.as_ptr().addr() - buffer.mapping.base().addr();
        let number = self.free_ticket().filter(|_| offset.is_multiple_of(Message::LARGE_ALIGNMENT));
        let Some(number) = number.filter(|_| self.share(&buffer, tell)) else { return Ok(false) };
        // Publishing the packet orders this before whatever the peer does to the ticket.
        ticket(&self.ring, number).store(HELD, Relaxed);
        let range = LentRange {
            maps: self.maps,
            buffer: buffer.number.into(),
            ticket: number as u64,
            offset: offset as u64,
            bytes: payload.len() as u64,
        };
        write(range.to_bytes().as_flattened())?;
        self.held.push((number, buffer));
        Ok(true)
    }

    fn free_ticket(&mut self) -> Option<usize> {
        self.reclaim();
        let pinned: usize = self.held.iter().map(|(_, buffer)| buffer.mapping.bytes()).sum();
        let is_free = |number: &usize| self.held.iter().all(|(out, _)| out != number);
        (0..TICKETS).find(is_free).filter(|_| pinned < MAX_PINNED_BYTES)
    }

    /// Makes sure that the peer has been given `buffer`, and returns whether it has.
    fn share(&mut self, buffer: &Buffer, tell: impl FnOnce(Notice<'_>) -> io::Result<()>) -> bool {
        let named = (buffer.number, buffer.id);
        if !self.mapped.contains(&named) {
            if tell(Notice::Map(buffer.number, buffer.file.as_fd())).is_err() {
                return false;
            }
            self.mapped.retain(|(number, _)| *number != buffer.number);
            self.mapped.push(named);
            self.maps += 1;
        }
        true
    }

    /// Lets go of the buffers that the peer is done with.
    pub fn reclaim(&mut self) {
        self.held.retain(|(number, buffer)| {
            let state = ticket(&self.ring, *number).load(Acquire);
            if !matches!(state, HELD | RELEASED) {
                buffer.retire();
            }
            state == HELD
        });
    }

    /// Has the peer unmap the buffers that the pool has freed. Returns whether it still maps any.
    pub fn shrink(&mut self, mut tell: impl FnMut(Notice<'_>) -> io::Result<()>) -> bool {
        let pool = &self.pool;
        self.mapped
            .retain(|(number, id)| pool.contains(*id) || tell(Notice::Unmap(*number)).is_err());
        !self.mapped.is_empty()
    }
}

impl Drop for Lender {
    /// The peer may outlive its connection, and go on reading what it holds.
    fn drop(&mut self) {
        self.reclaim();
        self.held.iter().for_each(|(_, buffer)| buffer.retire());
    }
}
