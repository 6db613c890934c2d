//! The index from ids to places as readers see it, in memory or on disk.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};

use ferrow_shm::{Index, IndexState};

use super::disk_index::DiskIndex;

/// How many entries of an index in memory a scan shows at once.
const SCANNED_ENTRIES: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) enum RowIndex {
    Memory(Index),
    Disk(DiskIndex),
}

impl RowIndex {
    pub(crate) fn open(descriptor: &OwnedFd, is_on_disk: bool) -> io::Result<Self> {
        match is_on_disk {
            true => DiskIndex::open(descriptor.try_clone()?).map(Self::Disk),
            false => Index::open(descriptor.as_fd()).map(Self::Memory),
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> IndexState {
        match self {
            Self::Memory(index) => index.state(),
            Self::Disk(index) => index.state(),
        }
    }

    #[inline]
    pub(crate) fn get(&self, id: u64) -> Option<NonZeroU64> {
        match self {
            Self::Memory(index) => index.get(id),
            Self::Disk(index) => index.get(id).ok()?,
        }
    }

    #[inline]
    pub(crate) fn try_get(&self, id: u64) -> io::Result<Option<NonZeroU64>> {
        match self {
            Self::Memory(index) => Ok(index.get(id)),
            Self::Disk(index) => index.get(id),
        }
    }

    #[inline]
    pub(crate) fn prefetch(&self, id: u64) {
        if let Self::Memory(index) = self {
            index.prefetch(id);
        }
    }

    /// Shows `visit` every id with its place, some at a time and in no order.
    pub(crate) fn scan(
        &self,
        mut visit: impl FnMut(&[(u64, NonZeroU64)]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut entries = match self {
            Self::Memory(index) => index.entries(),
            Self::Disk(index) => return index.scan(visit),
        };
        loop {
            match &Vec::from_iter(entries.by_ref().take(SCANNED_ENTRIES))[..] {
                [] => return Ok(()),
                some => visit(some)?,
            }
        }
    }
}
