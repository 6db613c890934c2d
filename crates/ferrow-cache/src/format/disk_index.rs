//! An index in a nameless file, for a cache whose index no longer fits in memory.
//!
//! Only the kernel touches the file's pages, so that a failing disk makes misses and no signal. It is a
//! byte of state, and then slots of a key, a value and a checksum. A free slot is all zeros.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use ferrow_shm::{IndexState, ScatterReader, slot_order};
use nix::fcntl::posix_fallocate;
use nix::libc::{O_EXCL, O_TMPFILE};
use zerocopy::IntoBytes;

use super::checksum::digest;

type Slot = [u64; 3];

const HEADER_BYTES: u64 = 64;
const STATES: [IndexState; 3] = [IndexState::Live, IndexState::Superseded, IndexState::Dropped];
/// How many slots are read or written together. Consecutive ids have consecutive slots.
const BLOCK_SLOTS: usize = 128;
/// Fewer keys are looked up one at a time.
const SCATTERED_KEYS: usize = 12;
/// A read can see half of a write, so a slot is damaged only if it looks so this often.
const READS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct DiskIndex {
    file: Arc<File>,
    scatter: Arc<ScatterReader>,
    slots: usize,
}

impl DiskIndex {
    pub(crate) fn open(descriptor: OwnedFd) -> io::Result<Self> {
        let file = File::from(descriptor);
        let slots =
            file.metadata()?.len().saturating_sub(HEADER_BYTES) as usize / size_of::<Slot>();
        match slots.is_power_of_two() {
            true => {
                Ok(Self { scatter: ScatterReader::new(&file)?.into(), file: file.into(), slots })
            }
            false => Err(damaged()),
        }
    }

    /// One that cannot be read counts as superseded, so that its reader asks the server.
    pub(crate) fn state(&self) -> IndexState {
        let mut code = [0];
        let read = self.file.read_exact_at(&mut code, 0).ok();
        read.and(STATES.get(usize::from(code[0])).copied()).unwrap_or(IndexState::Superseded)
    }

    #[inline(never)]
    pub(crate) fn get(&self, key: u64) -> io::Result<Option<NonZeroU64>> {
        let mut slot = [Slot::default()];
        for position in slot_order(key, self.slots) {
            self.read(position, &mut slot)?;
            if ends_search(&slot[0], key) {
                return Ok(NonZeroU64::new(slot[0][1]));
            }
        }
        Ok(None)
    }

    /// The value of each key that has one and can be read. Their first slots are read together.
    pub(crate) fn get_many(&self, keys: &[u64]) -> impl Iterator<Item = Option<NonZeroU64>> {
        let mut firsts = vec![Slot::default(); keys.len()];
        let positions = keys.iter().flat_map(|&key| slot_order(key, self.slots).next());
        let offsets = positions.map(|position| offset(position) as usize);
        let read = match keys.len() {
            ..SCATTERED_KEYS => 0,
            _ => self.scatter.read(offsets, size_of::<Slot>(), firsts.as_mut_bytes()).unwrap_or(0),
        };
        keys.iter().zip(firsts).enumerate().map(move |(at, (&key, first))| {
            match at < read && is_intact(&first) && ends_search(&first, key) {
                true => NonZeroU64::new(first[1]),
                false => self.get(key).ok()?,
            }
        })
    }

    /// Shows `visit` every key with its value, some at a time.
    pub(crate) fn scan(
        &self,
        mut visit: impl FnMut(&[(u64, NonZeroU64)]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut block = [Slot::default(); BLOCK_SLOTS];
        (0..self.slots).step_by(BLOCK_SLOTS).try_for_each(|first| {
            self.read(first, &mut block)?;
            let entries = block.iter().filter_map(|it| Some((it[0], NonZeroU64::new(it[1])?)));
            visit(&Vec::from_iter(entries))
        })
    }

    fn read(&self, first: usize, slots: &mut [Slot]) -> io::Result<()> {
        for _ in 0..READS {
            self.file.read_exact_at(slots.as_mut_bytes(), offset(first))?;
            if slots.iter().all(is_intact) {
                return Ok(());
            }
            std::thread::yield_now();
        }
        Err(damaged())
    }
}

pub(crate) struct DiskIndexWriter {
    pub(crate) index: DiskIndex,
    /// It can only read the file.
    pub(crate) descriptor: Arc<OwnedFd>,
    entries: usize,
}

impl DiskIndexWriter {
    /// What a table with room for `entries` takes.
    pub(crate) fn bytes(entries: usize) -> u64 {
        offset(slots_for(entries))
    }

    pub(crate) fn create(directory: &Path, entries: usize) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o400).custom_flags(O_TMPFILE | O_EXCL);
        let file = options.open(directory)?;
        posix_fallocate(&file, 0, Self::bytes(entries) as i64)?;
        let descriptor = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let index = DiskIndex::open(file.into())?;
        Ok(Self { index, descriptor: Arc::new(descriptor.into()), entries: 0 })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.index.slots / 4 * 3
    }

    pub(crate) fn room(&self) -> usize {
        self.capacity().saturating_sub(self.entries)
    }

    /// Sets the value of each key, and says how many had one. There must be room for the others.
    pub(crate) fn insert(
        &mut self,
        entries: impl Iterator<Item = (u64, NonZeroU64)>,
    ) -> io::Result<usize> {
        let (mut block, mut replaced) = (Block::default(), 0);
        for (key, value) in entries {
            for position in slot_order(key, self.index.slots) {
                let found = block.slot(&self.index, position)?;
                if ends_search(found, key) {
                    *(if found[1] == 0 { &mut self.entries } else { &mut replaced }) += 1;
                    (*found, block.is_changed) = (slot(key, value.get()), true);
                    break;
                }
            }
        }
        block.write_back(&self.index).map(|()| replaced)
    }

    /// Readers that miss this go on with the entries that they have, until they ask the server.
    pub(crate) fn end(self, state: IndexState) {
        let code = STATES.iter().position(|it| *it == state).unwrap_or_default();
        _ = self.index.file.write_all_at(&[code as u8], 0);
    }
}

/// The slots that the writer has at hand.
#[derive(Default)]
struct Block {
    first: usize,
    slots: Vec<Slot>,
    is_changed: bool,
}

impl Block {
    fn slot(&mut self, index: &DiskIndex, position: usize) -> io::Result<&mut Slot> {
        if !(self.first..self.first + self.slots.len()).contains(&position) {
            self.write_back(index)?;
            self.first = position - position % BLOCK_SLOTS;
            self.slots.resize(BLOCK_SLOTS, Slot::default());
            index.read(self.first, &mut self.slots)?;
        }
        Ok(&mut self.slots[position - self.first])
    }

    fn write_back(&mut self, index: &DiskIndex) -> io::Result<()> {
        match std::mem::take(&mut self.is_changed) {
            true => index.file.write_all_at(self.slots.as_bytes(), offset(self.first)),
            false => Ok(()),
        }
    }
}

fn slot(key: u64, value: u64) -> Slot {
    [key, value, digest([key, value].as_bytes())]
}

fn is_intact(found: &Slot) -> bool {
    *found == Slot::default() || *found == slot(found[0], found[1])
}

/// Whether this slot holds `key`, or is the free one where it would go.
fn ends_search(slot: &Slot, key: u64) -> bool {
    slot[1] == 0 || slot[0] == key
}

fn slots_for(entries: usize) -> usize {
    (entries.div_ceil(3) * 4).next_power_of_two().max(BLOCK_SLOTS)
}

fn offset(position: usize) -> u64 {
    HEADER_BYTES + (position * size_of::<Slot>()) as u64
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a cache's index on disk is damaged")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn entries() -> impl Iterator<Item = (u64, NonZeroU64)> {
        (0..1500).map(|n| (if n % 2 == 0 { n } else { n << 40 }, NonZeroU64::MIN.saturating_add(n)))
    }

    fn filled() -> (DiskIndexWriter, DiskIndex) {
        let mut writer = DiskIndexWriter::create(&std::env::temp_dir(), 1500).unwrap();
        assert_eq!(writer.insert(entries()).unwrap(), 0);
        let reader = DiskIndex::open(writer.descriptor.try_clone().unwrap()).unwrap();
        (writer, reader)
    }

    #[test]
    fn a_reader_finds_every_key_and_cannot_change_the_file() {
        let (mut writer, reader) = filled();
        assert!(entries().all(|(key, value)| reader.get(key).unwrap() == Some(value)));
        assert_eq!((reader.get(1).unwrap(), writer.insert(entries().take(7)).unwrap()), (None, 7));
        let (keys, values): (Vec<_>, Vec<_>) = entries().unzip();
        assert!(reader.get_many(&keys).eq(values.into_iter().map(Some)));
        assert_eq!(writer.room(), 1536 - 1500);
        assert!(reader.file.set_len(0).is_err());
        let metadata = reader.file.metadata().unwrap();
        assert_eq!((metadata.nlink(), metadata.mode() & 0o777), (0, 0o400));
        writer.end(IndexState::Dropped);
        assert_eq!(reader.state(), IndexState::Dropped);
    }

    #[test]
    fn a_damaged_slot_is_an_error_and_never_another_value() {
        let (mut writer, reader) = filled();
        writer.index.file.write_all_at(&[0xff], offset(2) + 8).unwrap();
        assert_eq!([2, 4].map(|key| reader.get(key).ok()), [None, Some(NonZeroU64::new(5))]);
        assert!(reader.get_many(&[2, 4].repeat(9)).eq([None, NonZeroU64::new(5)].repeat(9)));
        assert!(writer.insert(entries().take(1)).is_err() && reader.scan(|_| Ok(())).is_err());
    }
}
