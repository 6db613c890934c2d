//! A cache's index from ids to places, which grows within the budget.

use std::sync::Arc;

use ferrow_shm::IndexWriter;

use super::budget::{Account, Need, Resource, no_memory};
use super::directory::Directory;
use crate::model::Decline;

/// An index in memory. When that runs out, a cache that spills keeps its index on disk as well,
/// since rows in memory cannot be given back to make room for it.
pub(super) struct CacheIndex {
    pub(super) writer: IndexWriter,
    pub(super) charged_to: Resource,
}

impl CacheIndex {
    pub(super) fn new(
        entries: usize,
        account: &Account,
        directory: Option<&Arc<Directory>>,
        need: Need,
    ) -> Result<Self, Decline> {
        let bytes = IndexWriter::memory_bytes(entries) as u64;
        let in_memory = |need| {
            let create = || IndexWriter::create(entries).map_err(no_memory);
            let writer = account.charge_for(Resource::Memory, bytes, need, create)?;
            Ok(Self { writer, charged_to: Resource::Memory })
        };
        let on_disk = |directory: &Directory| {
            let create = || directory.track(IndexWriter::create_on_disk(&directory.path, entries));
            let writer = if need == Need::Required {
                account.charge_for(Resource::Disk, bytes, need, create)?
            } else {
                // Rows that are on disk already stay readable under any budget.
                create().inspect(|_| account.force_charge(Resource::Disk, bytes))?
            };
            Ok(Self { writer, charged_to: Resource::Disk })
        };
        account.charge_for(Resource::Descriptors, 1, need, || match directory {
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
        let larger = Self::new(2 * capacity, account, directory, Need::Required)?;
        self.writer.move_to(larger.writer);
        let charged_to = std::mem::replace(&mut self.charged_to, larger.charged_to);
        account.refund(charged_to, IndexWriter::memory_bytes(capacity) as u64);
        account.refund(Resource::Descriptors, 1);
        Ok(())
    }
}
