//! A hash table with one writer, whose readers never write.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crate::mapping::{Format, HEADER_BYTES, Mapping, Writers, invalid, page_bytes};
use crate::prefetch::prefetch;

const FORMAT: Format =
    Format { name: c"ferrow-index", signature: *b"\x01\x00FRWIDX", writers: Writers::Creator };
/// The header's word that holds the state, and its values.
const STATE_WORD: usize = 1;
const LIVE: u64 = 0;
const SUPERSEDED: u64 = 1;
const DROPPED: u64 = 2;
const FEWEST_SLOTS: usize = 128;
/// 2^64 divided by the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// A key, and a value that is zero while the slot is free.
type Slot = [AtomicU64; 2];

/// Whether a table is still the one to read. A sealed table cannot grow, so it is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IndexState {
    /// New entries appear here.
    Live,
    /// Its entries still hold, but new ones go to a larger table.
    Superseded,
    /// Its writer has marked it as dropped.
    Dropped,
}

/// A reader's view of a table from any 64-bit key to a value. Clones share one mapping.
///
/// ```
/// use ferrow_shm::{Index, IndexWriter};
/// use std::num::NonZeroU64;
///
/// let mut writer = IndexWriter::create(1000)?;
/// let index = Index::open(writer.descriptor())?;
/// writer.insert(7, NonZeroU64::MAX);
/// assert_eq!((index.get(7), index.get(8)), (Some(NonZeroU64::MAX), None));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Index {
    mapping: Arc<Mapping>,
    /// The table has `1 << bits` slots.
    bits: u32,
}

impl Index {
    /// Maps the table behind [`IndexWriter::descriptor`], which may then be closed.
    ///
    /// # Errors
    /// When it is not a sealed table of this version, or address space has run out.
    pub fn open(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        Self::from_mapping(Mapping::open(&FORMAT, descriptor)?)
    }

    fn from_mapping(mapping: Mapping) -> io::Result<Self> {
        let slots = (mapping.bytes() - HEADER_BYTES) / size_of::<Slot>();
        if slots < FEWEST_SLOTS || !slots.is_power_of_two() {
            return Err(invalid("the shared memory is not the size of an index"));
        }
        Ok(Self { mapping: Arc::new(mapping), bits: slots.ilog2() })
    }

    /// Whether this is still the table to read.
    #[inline]
    pub fn state(&self) -> IndexState {
        match self.mapping.words()[STATE_WORD].load(Relaxed) {
            LIVE => IndexState::Live,
            SUPERSEDED => IndexState::Superseded,
            _ => IndexState::Dropped,
        }
    }

    /// The value of `key`. Whatever the writer did before it inserted that value is visible.
    #[inline]
    pub fn get(&self, key: u64) -> Option<NonZeroU64> {
        NonZeroU64::new(self.probe(key)?.1)
    }

    /// Every key with its value, in no order.
    pub fn entries(&self) -> impl Iterator<Item = (u64, NonZeroU64)> {
        self.slots().iter().filter_map(|[key, value]| {
            let value = NonZeroU64::new(value.load(Relaxed))?;
            fence(Acquire);
            Some((key.load(Relaxed), value))
        })
    }

    /// Starts to load the slot of `key` into the processor's cache.
    #[inline]
    pub fn prefetch(&self, key: u64) {
        prefetch(self.slot(self.first_position(key)).as_ptr().cast());
    }

    /// The slot that holds `key`, or else the free one where it would go, with its value.
    #[inline]
    fn probe(&self, key: u64) -> Option<(&Slot, u64)> {
        let mut position = self.first_position(key);
        for _ in 0..1u64 << self.bits {
            let slot @ [slot_key, value] = self.slot(position);
            let value = value.load(Relaxed);
            fence(Acquire);
            if value == 0 || slot_key.load(Relaxed) == key {
                return Some((slot, value));
            }
            position = position.wrapping_add(stride(key));
        }
        None
    }

    #[inline]
    fn first_position(&self, key: u64) -> u64 {
        first_position(key, self.bits)
    }

    #[inline]
    fn slot(&self, position: u64) -> &Slot {
        &self.slots()[(position & ((1 << self.bits) - 1)) as usize]
    }

    #[inline]
    fn slots(&self) -> &[Slot] {
        self.mapping.words()[HEADER_BYTES / size_of::<u64>()..].as_chunks().0
    }
}

/// The order in which an index looks for `key` among `slots`, which are a power of two.
pub fn slot_order(key: u64, slots: usize) -> impl Iterator<Item = usize> {
    let first = first_position(key, slots.trailing_zeros());
    let position = move |step: u64| first.wrapping_add(step.wrapping_mul(stride(key)));
    (0..slots as u64).map(move |step| position(step) as usize & (slots - 1))
}

/// Consecutive keys get consecutive slots, so row numbers never collide and fill whole cache
/// lines. Each table's worth of keys starts at a place of its own.
#[inline]
fn first_position(key: u64, bits: u32) -> u64 {
    key.wrapping_add(mix(key >> bits))
}

/// A key that collides takes long steps, since steps of one would walk the whole of a run of
/// consecutive keys. An odd stride reaches every slot.
#[inline]
fn stride(key: u64) -> u64 {
    mix(key) | 1
}

#[inline]
fn mix(key: u64) -> u64 {
    let fold = |word: u64| word ^ (word >> 32);
    fold(fold(fold(key).wrapping_mul(GOLDEN)).wrapping_mul(GOLDEN))
}

/// The one writer of an [`Index`]. Entries are never removed.
#[derive(Debug)]
pub struct IndexWriter {
    index: Index,
    file: Arc<OwnedFd>,
    entries: usize,
}

impl IndexWriter {
    /// The memory that a table with room for `entries` takes.
    pub fn memory_bytes(entries: usize) -> usize {
        file_bytes(entries).next_multiple_of(page_bytes())
    }

    /// An empty table with room for at least `entries`. All its memory is taken now.
    ///
    /// # Errors
    /// When descriptors, address space or memory have run out.
    pub fn create(entries: usize) -> io::Result<Self> {
        let (mapping, file) = Mapping::create(&FORMAT, file_bytes(entries))?;
        mapping.commit(0..mapping.bytes())?;
        Ok(Self { index: Index::from_mapping(mapping)?, file: file.into(), entries: 0 })
    }

    /// What another process gives to [`Index::open`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The same descriptor, for a thread that may outlive this writer.
    pub fn shared_descriptor(&self) -> Arc<OwnedFd> {
        self.file.clone()
    }

    /// A reader for this process, which shares the writer's mapping.
    pub fn reader(&self) -> &Index {
        &self.index
    }

    /// How many entries fit: three for every four slots.
    #[inline]
    pub fn capacity(&self) -> usize {
        3 << (self.index.bits - 2)
    }

    /// How many more keys fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.capacity() - self.entries
    }

    /// Whether a new key needs [`grow`](Self::grow) first.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.entries == self.capacity()
    }

    /// Sets the value of `key`, and returns the one that it had.
    ///
    /// # Panics
    /// When the key is new and the table [is full](Self::is_full).
    #[inline]
    pub fn insert(&mut self, key: u64, value: NonZeroU64) -> Option<NonZeroU64> {
        let ([slot_key, slot_value], old) = self.index.probe(key).expect("some slots stay free");
        if old == 0 {
            assert!(!self.is_full(), "the index is full");
            self.entries += 1;
            slot_key.store(key, Relaxed);
        }
        slot_value.store(value.get(), Release);
        NonZeroU64::new(old)
    }

    /// Moves to a table of twice the capacity, with a new descriptor. Readers of the old one find
    /// it [superseded](IndexState::Superseded).
    ///
    /// # Errors
    /// As for [`create`](Self::create). Nothing has changed then.
    pub fn grow(&mut self) -> io::Result<()> {
        let mut larger = Self::create(2 * self.capacity())?;
        self.index.entries().for_each(|(key, value)| _ = larger.insert(key, value));
        std::mem::replace(self, larger).mark_superseded();
        Ok(())
    }

    /// Tells readers that the table is [superseded](IndexState::Superseded), by one that the caller
    /// has made.
    pub fn mark_superseded(self) {
        self.set_state(SUPERSEDED);
    }

    /// Tells readers that the table is [dropped](IndexState::Dropped). A writer that just goes
    /// away leaves it live.
    pub fn mark_dropped(self) {
        self.set_state(DROPPED);
    }

    fn set_state(self, state: u64) {
        self.index.mapping.words()[STATE_WORD].store(state, Release);
    }
}

fn file_bytes(entries: usize) -> usize {
    // The ceiling is beyond any address space, and keeps the arithmetic from overflowing.
    let slots = (entries.min(1 << 56).div_ceil(3) * 4).next_power_of_two().max(FEWEST_SLOTS);
    HEADER_BYTES + slots * size_of::<Slot>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn probes(index: &Index, key: u64) -> u64 {
        let mut slots = slot_order(key, index.slots().len()).map(|at| &index.slots()[at]);
        1 + slots.position(|slot| slot[0].load(Relaxed) == key).unwrap() as u64
    }

    /// In a table that is as full as it gets.
    fn mean_probes(key: impl Fn(u64) -> u64) -> f64 {
        let mut writer = IndexWriter::create(10_000).unwrap();
        let keys: Vec<u64> = (0..writer.capacity() as u64).map(key).collect();
        keys.iter().for_each(|&key| _ = writer.insert(key, NonZeroU64::MIN));
        let total: u64 = keys.iter().map(|&key| probes(writer.reader(), key)).sum();
        total as f64 / keys.len() as f64
    }

    /// A reader of one release looks into the table of another.
    #[test]
    fn keys_keep_their_slots() {
        let mut writer = IndexWriter::create(0).unwrap();
        // The last one finds its first slot taken.
        let keys = [5, 128, u64::MAX, 290];
        keys.iter().for_each(|&key| _ = writer.insert(key, NonZeroU64::MIN));
        let slot = |key| writer.reader().slots().iter().position(|it| it[0].load(Relaxed) == key);
        assert_eq!(keys.map(slot), [5, 36, 58, 54].map(Some));
    }

    #[test]
    fn row_numbers_never_collide() {
        assert_eq!(mean_probes(|n| n), 1.0);
    }

    #[test]
    fn strided_and_sharded_keys_take_few_probes() {
        // Random keys take 1.85 probes at this load.
        for stride in (1..50).map(|shift| 1 << shift).chain([3, 1000, 16_383, 16_385, 1_000_000]) {
            let strided = mean_probes(|n| n * stride);
            assert!(strided < 2.5, "stride {stride}: {strided}");
        }
        // Where two runs overlap, every key of one loses its first probe.
        for shards in [2, 3, 8, 100] {
            let sharded = mean_probes(|n| ((n % shards) << 32) | (n / shards));
            assert!(sharded < 3.5, "{shards} shards: {sharded}");
        }
    }
}
