//! What all clients and threads share, and the life of a cache from its creation to its removal.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ferrow_core::internal::Timers;
use parking_lot::Mutex;

use super::budget::{Account, Budget, Resource};
use super::catalog::Catalog;
use super::disk::{Directory, Manifest};
use super::entry::Entry;
use super::topology::Placement;
use crate::container::Container;
use crate::model::usage::Usage;
use crate::protocol::{Refusal, Share};
use crate::{CacheOptions, CacheState, Decline, DiskInfo, Key, ServerInfo};

/// A cache that rows are put into is not started with less room than this, or than a sixteenth
/// of the budget.
const USEFUL_BYTES: u64 = 16 << 20;

pub(super) struct Service {
    /// Never held across a copy or a disk write.
    pub(super) catalog: Mutex<Catalog>,
    pub(super) budget: Arc<Budget>,
    pub(super) directory: Option<Arc<Directory>>,
    pub(super) placement: Placement,
    pub(super) claim_patience: Duration,
    pub(super) join_patience: Duration,
    /// When each load that every loader has left is given up, by its generation.
    pub(super) handovers: Mutex<Timers<u64>>,
    /// Pays for the files of caches that could not be restored.
    pub(super) left_out: Arc<Account>,
    pub(super) run: u64,
    identity: u64,
    pub(super) clients: AtomicU64,
    pub(super) evictions: AtomicU64,
    started: Instant,
    /// Orders the writes of the sessions and of the retirements.
    saving: Mutex<()>,
    /// The usage that was last written, by generation. It is held across the next write.
    pub(super) saved_usage: Mutex<Vec<(u64, Usage)>>,
}

impl Service {
    pub(super) fn new(
        limits: [u64; 3],
        container: Container,
        directory: Option<Directory>,
        identity: u64,
        placement: Placement,
        claim_patience: Duration,
        join_patience: Duration,
    ) -> Arc<Self> {
        Arc::new_cyclic(|service: &Weak<Self>| {
            let service = service.clone();
            let reclaim = move |resource, lacking| {
                service.upgrade().is_some_and(|it| it.evict(resource, lacking))
            };
            let budget = Budget::new(limits, container, Box::new(reclaim));
            Self {
                catalog: Mutex::new(Catalog::new()),
                handovers: Mutex::default(),
                left_out: Account::new(&budget, None),
                budget,
                directory: directory.map(Arc::new),
                placement,
                claim_patience,
                join_patience,
                identity,
                run: fastrand::u64(1..),
                clients: AtomicU64::new(0),
                evictions: AtomicU64::new(0),
                started: Instant::now(),
                saving: Mutex::new(()),
                saved_usage: Mutex::default(),
            }
        })
    }

    /// Adds a cache under a key that is free. A worker is still to [`prepare`](Self::prepare) it.
    pub(super) fn create(
        &self,
        catalog: &mut Catalog,
        key: Key,
        options: CacheOptions,
        assigns_ids: bool,
        share: Option<Share>,
    ) -> Result<Arc<Entry>, Refusal> {
        let spills_like_owner = || catalog.get(&key.owner()).is_none_or(|owner| owner.spills());
        let spills = options.spill.unwrap_or_else(spills_like_owner);
        let directory = self.directory.as_ref().filter(|_| spills);
        if options.spill == Some(true) && directory.is_none() {
            return Err(Refusal::NoSpillDirectory);
        }
        if directory.is_none() {
            let limit = self.budget.limit(Resource::Memory);
            let expendable: u64 = catalog.expendable().map(|it| it.held(Resource::Memory)).sum();
            let free =
                limit.saturating_add(expendable).saturating_sub(self.budget.used(Resource::Memory));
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
        let entry = Entry::new(manifest, directory);
        tracing::info!(cache = %entry.key, generation = entry.generation, "created a cache");
        catalog.insert(&entry);
        Ok(entry)
    }

    /// On a worker: gives a new cache its index and files, or else removes it.
    pub(super) fn prepare(&self, entry: &Entry) -> Result<(), Refusal> {
        if let Err(reason) = entry.prepare(&self.budget) {
            let refusal = no_room(&self.catalog.lock(), reason);
            self.fail(entry, refusal);
        }
        entry.check()
    }

    /// On a worker: removes a cache that cannot go on. Its clients get `refusal` from now on.
    pub(super) fn fail(&self, entry: &Entry, refusal: Refusal) {
        if entry.check().is_ok() {
            tracing::warn!(cause = %refusal.clone().about(&entry.key), "gave up a cache");
            self.catalog.lock().remove(entry, refusal);
            _ = self.discard(entry);
        }
    }

    /// On a worker: as [`fail`](Self::fail), but a load that has finished is left be.
    pub(super) fn fail_load(&self, entry: &Entry, refusal: &Refusal) {
        if entry.state() == CacheState::Loading {
            self.fail(entry, refusal.clone());
        }
    }

    /// On a worker: frees a cache that has left the catalog. Its tombstone stays until that works.
    pub(super) fn discard(&self, entry: &Entry) -> Result<(), Refusal> {
        entry.discard().inspect_err(|refusal| {
            let cause = refusal.clone().about(&entry.key);
            tracing::error!(cache = %entry.key, %cause, "cannot remove a dropped cache's files");
        })?;
        self.catalog.lock().tombstones.remove(&entry.generation);
        Ok(())
    }

    /// On a worker: returns once the sessions are durable as they are now.
    pub(super) fn save_sessions(&self) -> Result<(), Refusal> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let _turn = self.saving.lock();
        let sessions = self.catalog.lock().sessions.iter().cloned().collect();
        directory.save_sessions(sessions).map_err(Refusal::disk)
    }

    /// On a worker: returns once the retirements are durable as they are now.
    pub(super) fn save_retirements(&self) -> Result<(), Refusal> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let _turn = self.saving.lock();
        let retirements = self.catalog.lock().retirements.clone();
        directory.save_retirements(&retirements).map_err(Refusal::disk)
    }

    /// On a worker: tries every cache and tombstone, and returns the last failure.
    pub(super) fn flush_all(&self) -> Result<(), Refusal> {
        self.save_usage();
        let entries: Vec<_> = self.catalog.lock().entries().cloned().collect();
        let dropped: Vec<_> = self.catalog.lock().tombstones.values().cloned().collect();
        let failures = entries.iter().filter_map(|entry| entry.flush().err());
        let failures = failures.chain(dropped.iter().filter_map(|it| self.discard(it).err()));
        failures.rfold(Ok(()), |outcome, failure| match failure {
            Refusal::Disk(_) => Err(failure),
            _ => outcome,
        })
    }

    /// For a client whose rows go to `node`.
    pub(super) fn info(&self, node: usize) -> ServerInfo {
        let disk = self.directory.as_ref().map(|directory| DiskInfo {
            directory: directory.path.to_string_lossy().into_owned(),
            budget_bytes: self.budget.limit(Resource::Disk),
            used_bytes: self.budget.used(Resource::Disk),
            failures: directory.failures(),
        });
        ServerInfo {
            identity: self.identity,
            run: self.run,
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            uptime: self.started.elapsed(),
            memory_budget_bytes: self.budget.limit(Resource::Memory),
            memory_used_bytes: self.budget.used(Resource::Memory),
            disk,
            caches: self.catalog.lock().visible().count() as u64,
            clients: self.clients.load(Relaxed),
            workers: self.placement.workers as u32,
            numa_nodes: self.placement.nodes.len() as u32,
            preferred_cpus: self.placement.nodes[node].clone(),
        }
    }

    /// Drops the expendable cache that was used longest ago. The caller holds its own store, and
    /// waits for the other's. That cannot go round in a circle: only a cache that is open asks
    /// for room, and only one that is not is dropped.
    fn evict(&self, resource: Resource, lacking: u64) -> bool {
        let mut catalog = self.catalog.lock();
        if catalog.expendable().map(|entry| entry.held(resource)).sum::<u64>() < lacking {
            return false;
        }
        let holders = catalog.expendable().filter(|entry| entry.held(resource) > 0);
        let oldest = holders.min_by_key(|it| (it.status().usage.last_used_micros, it.generation));
        let Some(entry) = oldest.cloned() else {
            return false;
        };
        let doomed = catalog.remove_with_companion(&entry.key);
        drop(catalog);
        tracing::info!(cache = %entry.key, short_of = ?resource, "dropped a cache to make room");
        self.evictions.fetch_add(u64::from(!entry.key.is_companion()), Relaxed);
        doomed.iter().for_each(|entry| _ = self.discard(entry));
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
