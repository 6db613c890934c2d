//! A one-way queue of packets between two processes that do not trust each other.
//!
//! Both can write the whole file at any time. So each keeps its own position privately, checks
//! what the other wrote on every use, and reaches the bytes only by copying them. The worst that a
//! peer can do is to send wrong bytes, or none.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(test)]
mod model;
mod protocol;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use self::protocol::{Consumer, LINE_BYTES, Producer, SLOTS_OFFSET, Slot};
use crate::mapping::{Format, Mapping, Writers, copy, invalid};
use crate::prefetch::prefetch;
use crate::volatile::VolatileSlice;

const FORMAT: Format =
    Format { name: c"ferrow-ring", signature: *b"\x02\x00FRWRNG", writers: Writers::Both };
const CAPACITIES: std::ops::RangeInclusive<usize> = 256..=8 << 20;
/// The words before the slots that the ring leaves to the tickets of loans.
pub(crate) const TICKET_WORDS: std::ops::Range<usize> = 64..96;

fn capacity_of(mapping: &Mapping) -> io::Result<usize> {
    Some(mapping.bytes().saturating_sub(SLOTS_OFFSET))
        .filter(|capacity| capacity.is_power_of_two() && CAPACITIES.contains(capacity))
        .ok_or_else(|| invalid("a ring's capacity must be a power of two from 256 bytes to 8 MiB"))
}

/// The writing end of a ring. It makes no system call; its owner wakes the reader when asked to.
#[derive(Debug)]
pub struct RingWriter {
    pub(crate) mapping: Arc<Mapping>,
    producer: Producer,
}

impl RingWriter {
    /// An empty ring of `capacity` bytes, and the descriptor for [`RingReader::open`].
    ///
    /// # Errors
    /// When `capacity` is not a power of two from 256 bytes to 8 MiB, or descriptors or memory have
    /// run out.
    pub fn create(capacity: usize) -> io::Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create(&FORMAT, SLOTS_OFFSET.saturating_add(capacity))?;
        let producer = Producer::new(capacity_of(&mapping)?);
        Ok((Self { mapping: mapping.into(), producer }, file))
    }

    /// Writes `head` and `body` as one packet of a `kind` that means nothing to the ring. Returns false if
    /// there is no room.
    ///
    /// # Errors
    /// `InvalidData` when the reader has corrupted the ring.
    ///
    /// # Panics
    /// When the packet is longer than half the capacity less 72 bytes.
    #[inline(always)]
    pub fn write<const N: usize>(
        &mut self,
        kind: u8,
        head: [u8; N],
        body: &[u8],
    ) -> io::Result<bool> {
        let (words, base) = (self.mapping.words(), self.mapping.base());
        let bytes = N + body.len();
        assert!(bytes <= self.producer.max_packet_bytes(), "the packet is too long for the ring");
        let Some(slot) = self.producer.reserve(words, kind, bytes)? else { return Ok(false) };
        let place = base.wrapping_add(slot.offset());
        // SAFETY: the slot is inside the writable mapping, and no reference to bytes covers it. A
        // peer that writes there too only garbles what it will read.
        unsafe {
            copy(place.add(N), body.as_ptr(), body.len());
            place.cast::<[u8; N]>().write(head);
        }
        self.producer.publish(words, slot);
        // The next packet is likely of the same size, and publishing it reads the line behind it.
        prefetch(base.wrapping_add(self.producer.next_offset() + bytes + LINE_BYTES));
        Ok(true)
    }

    /// The two numbers that the reader last [published](RingReader::publish).
    ///
    /// # Errors
    /// `InvalidData` when the reader has corrupted the ring.
    pub fn receipt(&mut self) -> io::Result<[u64; 2]> {
        self.producer.load_receipt(self.mapping.words())
    }

    /// After writing: whether the reader sleeps and has to be woken. That is true once a sleep.
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        self.producer.take_sleeper(self.mapping.words())
    }

    /// Asks the reader for a wake-up when it next publishes, and says whether it is safe to sleep
    /// until then. It is not if there is news since the last [`receipt`](Self::receipt).
    pub fn may_sleep(&self) -> bool {
        self.producer.may_sleep(self.mapping.words())
    }

    /// Withdraws the request of [`may_sleep`](Self::may_sleep).
    pub fn stay_awake(&self) {
        self.producer.stay_awake(self.mapping.words());
    }
}

/// The reading end of a ring. It makes no system call; its owner wakes the writer when asked to.
#[derive(Debug)]
pub struct RingReader {
    pub(crate) mapping: Arc<Mapping>,
    consumer: Consumer,
    /// The slot that was peeked at. Its header is read once, since the peer could change it.
    current: Option<Slot>,
}

impl RingReader {
    /// Maps the ring behind a descriptor from [`RingWriter::create`], which may then be closed.
    ///
    /// # Errors
    /// When it is not a sealed ring of this version, or address space has run out.
    pub fn open(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        let mapping = Mapping::open(&FORMAT, descriptor)?;
        let consumer = Consumer::new(capacity_of(&mapping)?);
        Ok(Self { mapping: mapping.into(), consumer, current: None })
    }

    /// Whether [`peek`](Self::peek) would find anything. This is the call to spin on.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        // A packet's second line then travels between the cores beside the first.
        let next = self.mapping.base().wrapping_add(self.consumer.next_offset());
        prefetch(next.wrapping_add(LINE_BYTES));
        prefetch(next.wrapping_add(2 * LINE_BYTES));
        self.consumer.is_ready(self.mapping.words())
    }

    /// The kind and the bytes of the oldest packet, until it is [consumed](Self::consume).
    ///
    /// # Errors
    /// `InvalidData` when the writer has corrupted the ring.
    #[inline(always)]
    pub fn peek(&mut self) -> io::Result<Option<(u8, VolatileSlice<'_>)>> {
        if self.current.is_none() {
            self.current = self.consumer.peek(self.mapping.words())?;
        }
        Ok(self.current.map(|slot| (slot.kind, self.bytes_of(slot))))
    }

    /// Shows `take` the kind and the bytes of the oldest packet, and moves past it if that has a
    /// result. It is quicker than [`peek`](Self::peek), to which it leaves any error.
    #[inline(always)]
    pub fn take_if<T>(
        &mut self,
        take: impl FnOnce(u8, VolatileSlice<'_>) -> Option<T>,
    ) -> Option<T> {
        let slot = self.consumer.peek(self.mapping.words()).ok()??;
        let taken = take(slot.kind, self.bytes_of(slot))?;
        self.consumer.consume(slot);
        self.current = None;
        Some(taken)
    }

    #[inline(always)]
    fn bytes_of(&self, slot: Slot) -> VolatileSlice<'_> {
        // SAFETY: a slot lies inside the mapping, which lives as long as `self` is borrowed.
        unsafe { VolatileSlice::new(self.mapping.base().add(slot.offset()), slot.bytes) }
    }

    /// Moves past the packet that [`peek`](Self::peek) gave. The writer learns of it later.
    #[inline]
    pub fn consume(&mut self) {
        if let Some(slot) = self.current.take() {
            self.consumer.consume(slot);
        }
    }

    /// Gives the writer the room of the packets that were consumed, and a `receipt` that means
    /// nothing to the ring.
    #[inline]
    pub fn publish(&self, receipt: [u64; 2]) {
        self.consumer.publish_receipt(self.mapping.words(), receipt);
    }

    /// After publishing: whether the writer sleeps and has to be woken. That is true once a sleep.
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        self.consumer.take_sleeper(self.mapping.words())
    }

    /// Asks the writer for a wake-up, and says whether it is safe to sleep until then.
    pub fn may_sleep(&self) -> bool {
        self.consumer.may_sleep(self.mapping.words())
    }

    /// Withdraws the request of [`may_sleep`](Self::may_sleep).
    pub fn stay_awake(&self) {
        self.consumer.stay_awake(self.mapping.words());
    }
}
