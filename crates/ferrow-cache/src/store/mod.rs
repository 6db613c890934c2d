//! Where rows are kept: shared memory and the spill directory, within a budget. Nothing here knows
//! of a network.
//!
//! ```text
//! Store ─▶ Catalog ─▶ Entry ─▶ Writer ─▶ Log ───────────────▶ spill directory ─┐ local
//!   └────▶ Budget       └────▶ Claims └▶ Arena, CacheIndex ─▶ shared memory ───┘ readers
//! ```
//!
//! A method whose comment starts with "Blocks" may wait for the disk or for a writer, so the
//! server calls it only on a worker.

mod access;
mod arena;
mod attach;
mod batch;
mod budget;
mod catalog;
mod claims;
mod configure;
mod counts;
mod directory;
mod entry;
mod index;
mod log;
mod manifest;
mod recovery;
mod tombstones;
mod writer;

use std::cmp::Reverse;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use ferrow_os::MemoryLimits;
use parking_lot::Mutex;

pub(crate) use self::access::User;
pub(crate) use self::attach::Found;
use self::attach::NewCache;
pub(crate) use self::batch::{Batch, Rows};
use self::budget::Budget;
pub(crate) use self::budget::{Account, Resource};
use self::catalog::Catalog;
pub(crate) use self::claims::Claimant;
pub(crate) use self::directory::Directory;
use self::directory::{SESSIONS, TOMBSTONES, USAGE};
pub(crate) use self::entry::Entry;
use self::manifest::Manifest;
pub(crate) use self::writer::{Workspace, Writer};
use crate::model::{CacheState, Decline, Share, Usage};
use crate::protocol::Refusal;

/// A cache that rows are put into is not started with less room than this, or than a sixteenth
/// of the budget.
const USEFUL_BYTES: u64 = 16 << 20;
/// The usage of this many caches is saved, which keeps the file short enough to be read whole.
const MAX_SAVED_USAGE: usize = 8192;

/// All of a server's caches, from their creation to their removal.
pub(crate) struct Store {
    /// Never held across a copy or a disk write.
    pub(crate) catalog: Mutex<Catalog>,
    pub(crate) budget: Arc<Budget>,
    /// It is set while the catalog is held.
    pub(crate) directory: OnceLock<Arc<Directory>>,
    pub(crate) evictions: AtomicU64,
    /// Is charged for the files of caches that could not be restored.
    unrestored: Arc<Account>,
    /// Held while it takes its first directory.
    configuring: Mutex<()>,
    /// Orders the writes of the sessions and of the tombstones.
    saving: Mutex<()>,
    /// The usage that was last written, by generation. It is held across the next write.
    saved_usage: Mutex<Vec<(u64, Usage)>>,
}

impl Store {
    /// Restores the caches in `directory`. `limits` are in the order of [`Resource`].
    pub(crate) fn open(
        limits: [u64; 3],
        system: MemoryLimits,
        directory: Option<Directory>,
    ) -> io::Result<Arc<Self>> {
        let store = Arc::new_cyclic(|store: &Weak<Self>| {
            let store = store.clone();
            let evict =
                move |kind, lacking| store.upgrade().is_some_and(|it| it.evict(kind, lacking));
            let budget = Budget::new(limits, system, Box::new(evict));
            Self {
                catalog: Mutex::new(Catalog::new()),
                unrestored: Account::new(&budget, None),
                budget,
                directory: OnceLock::new(),
                configuring: Mutex::new(()),
                evictions: AtomicU64::new(0),
                saving: Mutex::new(()),
                saved_usage: Mutex::default(),
            }
        });
        directory.into_iter().try_for_each(|directory| store.restore(&directory.into()))?;
        Ok(store)
    }

    /// Adds a cache under a key that is free. A worker is still to [`prepare`](Self::prepare) it.
    fn create(
        &self,
        catalog: &mut Catalog,
        NewCache { key, options, assigns_ids, creator }: NewCache,
        share: Option<Share>,
    ) -> Result<Found, Refusal> {
        let counterpart = if key.is_companion() { key.owner() } else { key.companion() };
        catalog.get(&counterpart).map_or(Ok(()), |entry| creator.check_created(entry))?;
        let spills_like_owner = || catalog.get(&key.owner()).is_none_or(|owner| owner.spills());
        let spills = options.spill.unwrap_or_else(spills_like_owner);
        let directory = self.directory.get().filter(|_| spills);
        if options.spill == Some(true) && directory.is_none() {
            return Err(Refusal::NoSpillDirectory);
        }
        if directory.is_none() {
            let limit = self.budget.limit(Resource::Memory);
            let evictable: u64 = catalog.evictable().map(|it| it.held(Resource::Memory)).sum();
            let free =
                limit.saturating_add(evictable).saturating_sub(self.budget.used(Resource::Memory));
            let useful =
                if assigns_ids || key.is_companion() { 0 } else { USEFUL_BYTES.min(limit / 16) };
            if free < options.memory_limit.map_or(useful, |own| own.min(limit - limit / 16)) {
                return Err(no_room(catalog, self.budget.shortage(Resource::Memory)));
            }
        }
        let manifest = Manifest {
            generation: catalog.next_generation(&key),
            key,
            options,
            state: if assigns_ids { CacheState::Loading } else { CacheState::Writable },
            common: None,
            schema: None,
            loaded_rows: 0,
            share,
        };
        let entry = Entry::new(manifest, creator, directory);
        tracing::info!(cache = %entry.key, generation = entry.generation, "created a cache");
        catalog.insert(&entry);
        Ok(Found { entry, created: true, is_loader: assigns_ids })
    }

    /// Blocks to give a new cache its index and files, or else to remove it.
    pub(crate) fn prepare(&self, entry: &Entry) -> Result<(), Refusal> {
        if let Err(reason) = entry.prepare(&self.budget) {
            let refusal = no_room(&self.catalog.lock(), reason);
            self.fail(entry, refusal);
        }
        entry.check()
    }

    /// Blocks to remove a cache that cannot go on. Its clients get `refusal` from now on.
    pub(crate) fn fail(&self, entry: &Entry, refusal: Refusal) {
        if entry.check().is_ok() {
            tracing::warn!(cause = %refusal.clone().about(&entry.key), "gave up a cache");
            self.catalog.lock().remove(entry, refusal);
            _ = self.discard(entry);
        }
    }

    /// Blocks to [`fail`](Self::fail) a load, unless it has finished.
    pub(crate) fn fail_load(&self, entry: &Entry, refusal: &Refusal) {
        if entry.state() == CacheState::Loading {
            self.fail(entry, refusal.clone());
        }
    }

    /// Blocks to free a cache that has left the catalog. It counts as undeleted until that works.
    pub(crate) fn discard(&self, entry: &Entry) -> Result<(), Refusal> {
        entry.discard().inspect_err(|refusal| {
            let cause = refusal.clone().about(&entry.key);
            tracing::error!(cache = %entry.key, %cause, "cannot remove a dropped cache's files");
        })?;
        self.catalog.lock().undeleted.remove(&entry.generation);
        Ok(())
    }

    /// Blocks until the sessions are durable as they are now.
    pub(crate) fn save_sessions(&self) -> Result<(), Refusal> {
        self.save(SESSIONS, |catalog| catalog.sessions.clone())
    }

    /// Blocks until the tombstones are durable as they are now.
    pub(crate) fn save_tombstones(&self) -> Result<(), Refusal> {
        self.save(TOMBSTONES, |catalog| catalog.tombstones.clone())
    }

    fn save<T: bincode::Encode>(&self, name: &str, part: fn(&Catalog) -> T) -> Result<(), Refusal> {
        let Some(directory) = self.directory.get() else { return Ok(()) };
        let _turn = self.saving.lock();
        let value = part(&self.catalog.lock());
        directory.save(name, &value).map_err(Refusal::disk)
    }

    /// Blocks to write the usage of the caches that spill, if it has changed. No row depends on it,
    /// so it is not synced, and a failure is only logged.
    pub(crate) fn save_usage(&self) {
        let Some(directory) = self.directory.get() else { return };
        let mut saved = self.saved_usage.lock();
        let catalog = self.catalog.lock();
        let spilling = catalog.entries().filter(|entry| entry.spills());
        let mut all = Vec::from_iter(spilling.map(|it| (it.generation, it.status().usage())));
        drop(catalog);
        all.sort_by_key(|(_, usage)| Reverse(usage.last_used_micros));
        all.truncate(MAX_SAVED_USAGE);
        if all != *saved {
            match directory.save_unsynced(USAGE, &all) {
                Ok(()) => *saved = all,
                Err(cause) => tracing::debug!(%cause, "cannot save the usage of caches"),
            }
        }
    }

    /// Blocks to flush every cache and to discard the undeleted. It tries them all, even if one fails.
    pub(crate) fn flush_all(&self) -> Result<(), Refusal> {
        self.save_usage();
        let entries: Vec<_> = self.catalog.lock().entries().cloned().collect();
        let dropped: Vec<_> = self.catalog.lock().undeleted.values().cloned().collect();
        let failures = entries.iter().filter_map(|entry| entry.flush().err());
        let failures = failures.chain(dropped.iter().filter_map(|it| self.discard(it).err()));
        failures.rfold(Ok(()), |outcome, failure| match failure {
            Refusal::Disk(_) => Err(failure),
            _ => outcome,
        })
    }

    /// Whether it holds rows that could be neither recomputed nor restored if it stopped.
    pub(crate) fn has_only_copies(&self) -> bool {
        self.catalog.lock().entries().any(|entry| {
            let counts = &entry.status().counts;
            let unsaved = if entry.spills() { counts.unsaved_rows } else { counts.rows };
            unsaved > 0 && !entry.options.recomputable
        })
    }

    /// Evicts the cache that was used longest ago. The caller holds its own writer, and
    /// waits for the other's. That cannot deadlock: only a cache that is open asks
    /// for room, and only one that is not is dropped.
    fn evict(&self, resource: Resource, lacking: u64) -> bool {
        let mut catalog = self.catalog.lock();
        if catalog.evictable().map(|entry| entry.held(resource)).sum::<u64>() < lacking {
            return false;
        }
        let holders = catalog.evictable().filter(|entry| entry.held(resource) > 0);
        let oldest = holders.min_by_key(|it| (it.status().usage.last_used_micros, it.generation));
        let Some(entry) = oldest.cloned() else { return false };
        let removed = catalog.remove_with_companion(&entry.key);
        drop(catalog);
        tracing::info!(cache = %entry.key, short_of = ?resource, "dropped a cache to make room");
        self.evictions.fetch_add(u64::from(!entry.key.is_companion()), Relaxed);
        removed.iter().for_each(|entry| _ = self.discard(entry));
        true
    }
}

fn no_room(catalog: &Catalog, reason: Decline) -> Refusal {
    let largest = match reason {
        Decline::CacheLimit(_) => Vec::new(),
        Decline::DiskBudget(_) | Decline::DiskFailed(_) => catalog.largest(Resource::Disk),
        _ => catalog.largest(Resource::Memory),
    };
    Refusal::NoRoom { reason, largest }
}
