//! Counts that any process adds to, and that outlive it however it ends.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::mapping::{Format, HEADER_BYTES, Mapping, Writers, invalid};

const FORMAT: Format =
    Format { name: c"ferrow-counters", signature: *b"\x01\x00FRWCNT", writers: Writers::Both };
const FILE_BYTES: usize = 4096;
/// Each slot has a cache line, so that writers do not slow each other.
const SLOT_BYTES: usize = 64;
const SLOTS: usize = (FILE_BYTES - HEADER_BYTES) / SLOT_BYTES;
/// The header's word that says how many slots have been handed out.
const NEXT_SLOT_WORD: usize = 1;

/// Two counts, each the sum of many slots. Whoever has the descriptor can change them at will.
///
/// ```
/// use std::os::fd::AsFd;
///
/// let (reader, descriptor) = ferrow_shm::Counters::create()?;
/// let writer = ferrow_shm::Counters::open(descriptor.as_fd())?;
/// (0..100).for_each(|_| writer.add(writer.next_slot(), [2, 1]));
/// assert_eq!(reader.sums(), [200, 100]);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Counters(Mapping);

impl Counters {
    /// Counts of zero, and what another process gives to [`open`](Self::open).
    ///
    /// # Errors
    /// When descriptors, address space or memory have run out.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        Mapping::create(&FORMAT, FILE_BYTES).map(|(mapping, file)| (Self(mapping), file))
    }

    /// Maps the counts behind `descriptor`, which may then be closed.
    ///
    /// # Errors
    /// When they are not counts of this version, or address space has run out.
    pub fn open(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        match Mapping::open(&FORMAT, descriptor)? {
            mapping if mapping.bytes() == FILE_BYTES => Ok(Self(mapping)),
            _ => Err(invalid("the shared counters have the wrong size")),
        }
    }

    /// A slot for one thread. Slots are handed out in turn, and sharing one costs only time.
    pub fn next_slot(&self) -> usize {
        (self.0.words()[NEXT_SLOT_WORD].fetch_add(1, Relaxed) % SLOTS as u64) as usize
    }

    /// Adds to the counts.
    ///
    /// # Panics
    /// When `slot` is not from [`next_slot`](Self::next_slot).
    #[inline]
    pub fn add(&self, slot: usize, amounts: [u64; 2]) {
        for (word, amount) in self.slot(slot).iter().zip(amounts) {
            if amount > 0 {
                word.fetch_add(amount, Relaxed);
            }
        }
    }

    /// All that has been added to each count.
    pub fn sums(&self) -> [u64; 2] {
        [0, 1].map(|count| {
            (0..SLOTS).map(|slot| self.slot(slot)[count].load(Relaxed)).fold(0, u64::saturating_add)
        })
    }

    #[inline]
    fn slot(&self, slot: usize) -> &[AtomicU64] {
        &self.0.words()[(HEADER_BYTES + slot * SLOT_BYTES) / size_of::<u64>()..][..2]
    }
}
