//! A cache's index from ids to places, which grows within the budget.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferrow_shm::{IndexState, IndexWriter};

use super::budget::{Account, Need, Resource, no_memory};
use super::directory::Directory;
use crate::format::disk_index::DiskIndexWriter;
use crate::format::index::RowIndex;
use crate::format::view::Place;
use crate::model::Decline;

/// An index in memory. When that runs out, a cache that spills keeps its index on disk as well,
/// since rows in memory cannot be given back to make room for it.
pub(super) enum CacheIndex {
    Memory(IndexWriter),
    Disk(DiskIndexWriter),
}

impl CacheIndex {
    pub(super) fn new(
        entries: usize,
        account: &Account,
        directory: Option<&Arc<Directory>>,
        need: Need,
    ) -> Result<Self, Decline> {
        let in_memory = |need| {
            let bytes = IndexWriter::memory_bytes(entries) as u64;
            let create = || IndexWriter::create(entries).map(Self::Memory).map_err(no_memory);
            account.charge_for(Resource::Descriptors, 1, need, || {
                account.charge_for(Resource::Memory, bytes, need, create)
            })
        };
        let on_disk = |directory: &Directory| {
            let bytes = DiskIndexWriter::bytes(entries);
            let create = || directory.track(DiskIndexWriter::create(&directory.path, entries));
            let writer = account.charge_for(Resource::Descriptors, 2, need, || match need {
                Need::Required => account.charge_for(Resource::Disk, bytes, need, create),
                // Rows that are on disk already stay readable under any budget.
                Need::Optional => create().inspect(|_| account.force_charge(Resource::Disk, bytes)),
            });
            writer.map(Self::Disk)
        };
        match directory {
            Some(directory) => in_memory(Need::Optional)
                .or_else(|_| on_disk(directory))
                .or_else(|reason: Decline| in_memory(need).map_err(|_| reason)),
            None => in_memory(need),
        }
    }

    pub(super) fn reader(&self) -> RowIndex {
        match self {
            Self::Memory(writer) => RowIndex::Memory(writer.reader().clone()),
            Self::Disk(writer) => RowIndex::Disk(writer.index.clone()),
        }
    }

    pub(super) fn descriptor(&self) -> Arc<OwnedFd> {
        match self {
            Self::Memory(writer) => writer.shared_descriptor(),
            Self::Disk(writer) => writer.descriptor.clone(),
        }
    }

    /// How many more ids fit.
    pub(super) fn room(&self) -> usize {
        match self {
            Self::Memory(writer) => writer.room(),
            Self::Disk(writer) => writer.room(),
        }
    }

    /// Sets the place of each id, and says how many had one. There must be room for the others.
    #[inline]
    pub(super) fn insert(&mut self, rows: impl Iterator<Item = (u64, Place)>) -> io::Result<usize> {
        match self {
            Self::Memory(writer) => Ok(rows.filter_map(|(id, it)| writer.insert(id, it.0)).count()),
            Self::Disk(writer) => writer.insert(rows.map(|(id, place)| (id, place.0))),
        }
    }

    /// Moves to a table of twice the capacity.
    pub(super) fn grow(
        &mut self,
        account: &Account,
        directory: Option<&Arc<Directory>>,
    ) -> Result<(), Decline> {
        let mut other = Self::new(2 * self.capacity(), account, directory, Need::Required)?;
        let copied = self.reader().scan(|entries| {
            other.insert(entries.iter().map(|&(id, place)| (id, Place(place)))).map(drop)
        });
        if copied.is_ok() {
            std::mem::swap(self, &mut other);
        }
        let (resource, bytes, descriptors) = match other {
            Self::Memory(_) => {
                (Resource::Memory, IndexWriter::memory_bytes(other.capacity()) as u64, 1)
            }
            Self::Disk(_) => (Resource::Disk, DiskIndexWriter::bytes(other.capacity()), 2),
        };
        account.refund(resource, bytes);
        account.refund(Resource::Descriptors, descriptors);
        match other {
            Self::Memory(writer) => writer.mark_superseded(),
            Self::Disk(writer) => writer.end(IndexState::Superseded),
        }
        copied.map_err(index_failed)
    }

    pub(super) fn mark_dropped(self) {
        match self {
            Self::Memory(writer) => writer.mark_dropped(),
            Self::Disk(writer) => writer.end(IndexState::Dropped),
        }
    }

    fn capacity(&self) -> usize {
        match self {
            Self::Memory(writer) => writer.capacity(),
            Self::Disk(writer) => writer.capacity(),
        }
    }
}

pub(super) fn index_failed(cause: io::Error) -> Decline {
    Decline::DiskFailed(cause.to_string())
}
