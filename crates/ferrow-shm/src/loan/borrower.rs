//! The buffers of a peer that this process has mapped, and the ranges of them that it holds.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use bytes::Bytes;
use ferrow_core::Message;
use ferrow_os::{ForkWatch, Process};

use super::{FORMAT, HELD_FOR_GOOD, LentRange, MAX_BUFFERS, Notice, RELEASED, TICKETS, ticket};
use crate::mapping::{Mapping, invalid};
use crate::ring::RingReader;
use crate::volatile::VolatileSlice;

/// Reads what the [`Lender`](super::Lender) at the other end of one ring lends.
#[derive(Debug)]
pub struct Borrower {
    ring: Arc<Mapping>,
    buffers: BTreeMap<u64, Arc<Mapping>>,
    maps: u64,
}

impl Borrower {
    /// A borrower from the writer of `ring`, who must be of this process's user.
    pub fn new(ring: &RingReader) -> Self {
        Self { ring: ring.mapping.clone(), buffers: BTreeMap::new(), maps: 0 }
    }

    /// Does what the lender says.
    ///
    /// # Errors
    /// When the notice is impossible, or address space has run out.
    pub fn handle(&mut self, notice: Notice<'_>) -> io::Result<()> {
        match notice {
            Notice::Map(number, file) if usize::from(number) < MAX_BUFFERS => {
                self.buffers.insert(number.into(), Mapping::open(&FORMAT, file)?.into());
                self.maps += 1;
            }
            Notice::Map(..) => return Err(invalid("the peer lent too many buffers")),
            Notice::Unmap(number) => drop(self.buffers.remove(&number.into())),
        }
        Ok(())
    }

    /// Whether a notice that was sent before `range` has yet to be handled.
    pub fn awaits_notice(&self, range: LentRange) -> bool {
        self.maps < range.maps
    }

    /// Holds `range` until the result is dropped.
    ///
    /// # Errors
    /// `InvalidData` when it is no aligned part of a buffer.
    pub fn borrow(&self, range: LentRange) -> io::Result<Borrowed> {
        let is_possible = |buffer: &&Arc<Mapping>| {
            range.offset.checked_add(range.bytes).is_some_and(|end| end <= buffer.bytes() as u64)
                && range.offset.is_multiple_of(Message::LARGE_ALIGNMENT as u64)
                && range.ticket < TICKETS as u64
                && !self.awaits_notice(range)
        };
        let buffer = self.buffers.get(&range.buffer).filter(is_possible);
        let buffer = buffer.ok_or_else(|| invalid("the peer lent bytes that it does not have"))?;
        Ok(Borrowed {
            buffer: buffer.clone(),
            ring: self.ring.clone(),
            range,
            process: Process::current(),
            forks: ForkWatch::start(),
        })
    }
}

/// A range of a peer's buffer. Dropping it lets the peer write there again.
#[derive(Debug)]
pub struct Borrowed {
    buffer: Arc<Mapping>,
    ring: Arc<Mapping>,
    range: LentRange,
    process: Process,
    forks: ForkWatch,
}

impl Borrowed {
    fn start(&self) -> *const u8 {
        self.buffer.base().wrapping_add(self.range.offset as usize)
    }

    /// The bytes, to copy.
    pub fn bytes(&self) -> VolatileSlice<'_> {
        // SAFETY: the range was checked against the mapping, which the seals keep from shrinking.
        unsafe { VolatileSlice::new(self.start(), self.range.bytes as usize) }
    }

    /// The bytes where they lie. This trusts the lender not to change them, as
    /// [`Segment::open`](crate::Segment::open) trusts a segment's creator.
    pub fn into_view(self) -> Bytes {
        Bytes::from_owner(View(self))
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // A forked child leaves the ticket to its parent, which gives up the buffer for good.
        if self.process.is_current() {
            let state = if self.forks.has_forked() { HELD_FOR_GOOD } else { RELEASED };
            ticket(&self.ring, self.range.ticket as usize).store(state, Release);
        }
    }
}

struct View(Borrowed);

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, and does not change while its ticket is held.
        // The module's documentation gives the argument.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.0.range.bytes as usize) }
    }
}
