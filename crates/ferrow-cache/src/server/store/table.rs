//! A cache's index, and what it costs.

use std::sync::Arc;

use ferrow_shm::IndexWriter;

use crate::Decline;
use crate::server::budget::{Account, Need, Resource, no_memory};
use crate::server::disk::Directory;

/// An index in memory. When that runs out, a cache that spills keeps its index on disk as well,
/// since rows in memory cannot be given back to make room for it.
pub(super) struct Table {
    pub(super) writer: IndexWriter,
    pub(super) paid_from: Resource,
}

impl Table {
    pub(super) fn new(
        entries: usize,
        account: &Account,
        directory: Option<&Arc<Directory>>,
        need: Need,
    ) -> Result<Self, Decline> {
        let bytes = IndexWriter::memory_bytes(entries) as u64;
        let in_memory = |need| {
            let create = || IndexWriter::create(entries).map_err(no_memory);
            let writer = account.paying(Resource::Memory, bytes, need, create)?;
            Ok(Self { writer, paid_from: Resource::Memory })
        };
        let on_disk = |directory: &Directory| {
            let create = || directory.watch(IndexWriter::create_on_disk(&directory.path, entries));
            let writer = if need == Need::Pressing {
                account.paying(Resource::Disk, bytes, need, create)?
            } else {
                // Rows that are on disk already stay readable under any budget.
                create().inspect(|_| account.inherit(Resource::Disk, bytes))?
            };
            Ok(Self { writer, paid_from: Resource::Disk })
        };
        account.paying(Resource::Descriptors, 1, need, || match directory {
            Some(directory) => in_memory(Need::Optional)
                .or_else(|_| on_disk(directory))
                .or_else(|reason: Decline| in_memory(need).map_err(|_| reason)),
            None => in_memory(need),
        })
    }

    /// Moves to a table of twice the capacity.
    pub(super) fn grow(
        &mut self,
        account: &Account,
        directory: Option<&Arc<Directory>>,
    ) -> Result<(), Decline> {
        let capacity = self.writer.capacity();
        let larger = Self::new(2 * capacity, account, directory, Need::Pressing)?;
        self.writer.move_to(larger.writer);
        let paid_from = std::mem::replace(&mut self.paid_from, larger.paid_from);
        account.refund(paid_from, IndexWriter::memory_bytes(capacity) as u64);
        account.refund(Resource::Descriptors, 1);
        Ok(())
    }
}
