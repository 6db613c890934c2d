//! One cache: its store behind the workers' lock, and what others may know without waiting.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use ferrow_shm::Counters;
use parking_lot::{Mutex, MutexGuard};

use super::budget::{Account, Budget, Need, Resource, no_memory};
use super::claims::Claims;
use super::disk::{Directory, Manifest};
use super::store::{Snapshot, Store, Tally, Window};
use crate::format::spilled::Scratch;
use crate::model::usage::Usage;
use crate::protocol::Refusal;
use crate::{CacheInfo, CacheOptions, CacheState, Cookie, Decline, Key};

pub(super) struct Entry {
    pub(super) key: Key,
    pub(super) generation: u64,
    pub(super) options: CacheOptions,
    pub(super) cookie: Cookie,
    pub(super) claims: Mutex<Claims>,
    directory: Option<Arc<Directory>>,
    status: Mutex<Status>,
    window: Window,
    /// Where local readers count their hits and misses, from when the first of them asks.
    counters: Mutex<Option<(Counters, OwnedFd)>>,
    /// Held across copies and disk writes, so the network thread never waits for it. It is
    /// empty until a worker has made the store, and again once the cache is gone.
    store: Mutex<Option<Store>>,
}

/// Never held for long.
pub(super) struct Status {
    pub(super) manifest: Manifest,
    pub(super) tally: Tally,
    is_prepared: bool,
    /// Why the cache is gone, once it is.
    pub(super) end: Option<Refusal>,
    pub(super) handles: u64,
    /// How many of the handles are filling it with its cookie.
    pub(super) loaders: u64,
    /// Whether its last loader has asked to finish it, so that no other may join.
    pub(super) is_finishing: bool,
    /// Its last use is when a handle last closed.
    pub(super) usage: Usage,
    /// Those that are not in the shared counters.
    hits: u64,
    misses: u64,
    pub(super) declined_rows: u64,
    /// Whether the latest put had a row declined.
    pub(super) is_declining: bool,
    /// Whether it comes from an earlier run, and nobody has opened it yet.
    pub(super) is_cold: bool,
}

impl Entry {
    /// A cache that has no store yet. It spills if it is given a directory.
    pub(super) fn new(manifest: Manifest, directory: Option<&Arc<Directory>>) -> Arc<Self> {
        Arc::new(Self {
            key: manifest.key.clone(),
            generation: manifest.generation,
            options: manifest.options,
            cookie: Cookie(fastrand::u64(..)),
            claims: Mutex::default(),
            directory: directory.cloned(),
            status: Mutex::new(Status {
                manifest,
                tally: Tally::default(),
                is_prepared: false,
                end: None,
                handles: 0,
                loaders: 0,
                is_finishing: false,
                usage: Usage::default(),
                hits: 0,
                misses: 0,
                declined_rows: 0,
                is_declining: false,
                is_cold: false,
            }),
            window: Window::default(),
            counters: Mutex::default(),
            store: Mutex::default(),
        })
    }

    pub(super) fn restore(
        manifest: Manifest,
        budget: &Arc<Budget>,
        directory: &Arc<Directory>,
    ) -> std::io::Result<Arc<Self>> {
        let entry = Self::new(manifest.clone(), Some(directory));
        let account = Account::new(budget, entry.options.memory_limit);
        let store = Store::restore(manifest, &account, directory, &entry.window)?;
        entry.note(&store).is_cold = true;
        *entry.store.lock() = Some(store);
        Ok(entry)
    }

    /// Makes the store, unless that has been done.
    pub(super) fn prepare(&self, budget: &Arc<Budget>) -> Result<(), Decline> {
        let mut store = self.store.lock();
        if store.is_none() && self.check().is_ok() {
            let account = Account::new(budget, self.options.memory_limit);
            let manifest = self.status().manifest.clone();
            let created = Store::create(manifest, &account, self.directory.as_ref(), &self.window)?;
            drop(self.note(store.insert(created)));
        }
        Ok(())
    }

    pub(super) fn spills(&self) -> bool {
        self.directory.is_some()
    }

    pub(super) fn is_prepared(&self) -> bool {
        self.status().is_prepared
    }

    pub(super) fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock()
    }

    pub(super) fn state(&self) -> CacheState {
        self.status().manifest.state
    }

    pub(super) fn is_share(&self) -> bool {
        self.status().manifest.share.is_some()
    }

    pub(super) fn pool_generation(&self) -> u64 {
        self.status().manifest.share.as_ref().map_or(self.generation, |share| share.generation)
    }

    /// Fails once the cache is gone.
    pub(super) fn check(&self) -> Result<(), Refusal> {
        self.status().end.clone().map_or(Ok(()), Err)
    }

    /// The rows as they are now, if they may be read.
    pub(super) fn snapshot(&self) -> Result<Arc<Snapshot>, Refusal> {
        self.check()?;
        if self.state() == CacheState::Loading {
            return Err(Refusal::StillLoading);
        }
        self.window.lock().clone().ok_or(Refusal::Dropped)
    }

    pub(super) fn held(&self, resource: Resource) -> u64 {
        self.window.lock().as_ref().map_or(0, |snapshot| snapshot.account.held(resource))
    }

    /// The descriptor of the shared counters, unless there is none to spare. Nobody sees the
    /// counts of a companion, so it has none.
    pub(super) fn share_counters(&self) -> Option<OwnedFd> {
        let mut counters = self.counters.lock();
        if counters.is_none() && !self.key.is_companion() {
            let (account, create) =
                (&self.snapshot().ok()?.account, || Counters::create().map_err(no_memory));
            *counters = account.paying(Resource::Descriptors, 1, Need::Optional, create).ok();
        }
        counters.as_ref()?.1.try_clone().ok()
    }

    /// On a worker: has the store to itself for `work`.
    pub(super) fn with_store<T>(
        &self,
        work: impl FnOnce(&mut Store) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut store = self.store.lock();
        self.check()?;
        let store = store.as_mut().ok_or(Refusal::Dropped)?;
        let outcome = work(store);
        drop(self.note(store));
        outcome
    }

    /// Like [`with_store`](Self::with_store), unless that would mean waiting.
    pub(super) fn try_store<T>(&self, work: impl FnOnce(&mut Store) -> Option<T>) -> Option<T> {
        let mut store = self.store.try_lock()?;
        let store = store.as_mut().filter(|_| self.check().is_ok())?;
        work(store).inspect(|_| drop(self.note(store)))
    }

    /// On a worker: makes `id` a miss if its row is on disk and cannot be read.
    pub(super) fn verify(&self, id: u64, scratch: &mut Scratch) -> Result<(), Refusal> {
        self.with_store(|store| {
            store.verify(id, scratch);
            Ok(())
        })
    }

    /// On a worker: returns once every row is durable. Puts go on meanwhile.
    pub(super) fn flush(&self) -> Result<(), Refusal> {
        let files = self.with_store(|store| Ok(store.log_files()))?;
        let Some((files, directory)) = files.zip(self.directory.as_ref()) else { return Ok(()) };
        directory.watch(files.sync()).map_err(|reason| Refusal::Disk(reason.to_string()))
    }

    /// On a worker: frees the memory and removes the files of a cache that has left the catalog.
    pub(super) fn discard(&self) -> Result<(), Refusal> {
        let mut store = self.store.lock();
        store.take().into_iter().for_each(Store::withdraw);
        self.window.lock().take();
        self.counters.lock().take();
        let removed = self.directory.as_ref().map_or(Ok(()), |it| it.remove(self.generation));
        removed.map_err(Refusal::disk)
    }

    pub(super) fn info(&self) -> CacheInfo {
        let [memory_bytes, disk_bytes] = [Resource::Memory, Resource::Disk].map(|it| self.held(it));
        let [hits, misses] = self.counters.lock().as_ref().map_or([0; 2], |(it, _)| it.sums());
        let status = self.status();
        let share = status.manifest.share.clone();
        let last_loaded = share.as_ref().and_then(|share| share.rows.checked_sub(1));
        CacheInfo {
            key: self.key.clone(),
            generation: self.generation,
            state: status.manifest.state,
            spills: self.spills(),
            recomputable: self.options.recomputable,
            memory_limit_bytes: self.options.memory_limit,
            rows: status.tally.rows,
            rows_by_numa_node: status.tally.rows_by_numa_node.clone(),
            data_bytes: status.tally.data_bytes,
            memory_bytes,
            disk_bytes,
            id_bounds: last_loaded.map(|last| (0, last)).or(status.tally.id_bounds),
            layout: status.manifest.common.clone(),
            uniform: !status.tally.is_mixed,
            clients: status.handles,
            hits: status.hits.saturating_add(hits),
            misses: status.misses.saturating_add(misses),
            declined_rows: status.declined_rows,
            damaged_rows: status.tally.damaged_rows,
            last_used: UNIX_EPOCH,
            program: String::new(),
            total_rows: None,
            time_saved: Duration::ZERO,
            usage: status.usage(),
            options: self.options,
            share,
            has_schema: status.manifest.schema.is_some(),
        }
        .with_usage_shown()
    }

    fn note(&self, store: &Store) -> MutexGuard<'_, Status> {
        let mut status = self.status();
        status.manifest.clone_from(&store.manifest);
        status.tally.clone_from(&store.tally);
        status.is_prepared = true;
        status
    }
}

impl Status {
    /// A cache that is open is being used now.
    pub(super) fn usage(&self) -> Usage {
        let mut usage = self.usage.clone();
        if self.handles > 0 {
            usage.touch();
        }
        usage
    }

    pub(super) fn count_reads(&mut self, hits: u64, misses: u64) {
        self.hits = self.hits.saturating_add(hits);
        self.misses = self.misses.saturating_add(misses);
    }
}
