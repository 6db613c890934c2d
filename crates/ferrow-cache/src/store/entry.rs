//! One cache: its writer behind a lock, and what others may know of it without waiting.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use ferrow_shm::Counters;
use parking_lot::{Mutex, MutexGuard};

use super::User;
use super::budget::{Account, Budget, Need, Resource, no_memory};
use super::claims::Claims;
use super::counts::RowCounts;
use super::directory::Directory;
use super::manifest::Manifest;
use super::writer::{LatestSnapshot, Origin, ReadHandles, Writer, disk_refusal};
use crate::format::spilled::Scratch;
use crate::model::{CacheInfo, CacheOptions, CacheState, Cookie, Decline, Key, Usage};
use crate::protocol::Refusal;

pub(crate) struct Entry {
    pub(crate) key: Key,
    pub(crate) generation: u64,
    pub(crate) options: CacheOptions,
    pub(crate) creator: User,
    pub(crate) cookie: Cookie,
    pub(crate) claims: Mutex<Claims>,
    /// It is set while the writer is held.
    directory: OnceLock<Arc<Directory>>,
    manifest: Mutex<Arc<Manifest>>,
    status: Mutex<Status>,
    latest: LatestSnapshot,
    /// Where local readers count their hits and misses, from when the first of them asks.
    counters: Mutex<Option<(Counters, OwnedFd)>>,
    /// Held across copies and disk writes, so the network thread never waits for it. It is
    /// empty until a worker has made the writer, and again once the cache is gone.
    writer: Mutex<Option<Writer>>,
}

/// The counts and flags of a cache. Their lock is never held for long.
#[derive(Default)]
pub(crate) struct Status {
    pub(crate) counts: RowCounts,
    /// Whether its writer has been made.
    pub(crate) is_prepared: bool,
    /// Why the cache is gone, once it is.
    pub(crate) end: Option<Refusal>,
    pub(crate) handles: u64,
    /// How many of the handles are filling it with its cookie.
    pub(crate) loaders: u64,
    /// Whether its last loader has asked to finish it, so that no other may join.
    pub(crate) is_finishing: bool,
    /// Its last use is when a handle last closed.
    pub(crate) usage: Usage,
    /// Those that are not in the shared counters.
    hits: u64,
    misses: u64,
    pub(crate) declined_rows: u64,
    /// Whether the latest put had a row declined.
    pub(crate) is_declining: bool,
    /// Whether it comes from an earlier run, and nobody has opened it yet.
    pub(crate) is_cold: bool,
}

impl Entry {
    /// A cache that has no writer yet. It spills if it is given a directory.
    pub(crate) fn new(
        manifest: Manifest,
        creator: User,
        directory: Option<&Arc<Directory>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            key: manifest.key.clone(),
            generation: manifest.generation,
            options: manifest.options,
            creator,
            cookie: Cookie(fastrand::u64(..)),
            claims: Mutex::default(),
            directory: directory.cloned().map(OnceLock::from).unwrap_or_default(),
            manifest: Mutex::new(manifest.into()),
            status: Mutex::default(),
            latest: LatestSnapshot::default(),
            counters: Mutex::default(),
            writer: Mutex::default(),
        })
    }

    /// Blocks to open what an earlier run left of the cache in `directory`.
    pub(crate) fn restore(
        &self,
        budget: &Arc<Budget>,
        directory: &Arc<Directory>,
    ) -> std::io::Result<()> {
        let account = Account::new(budget, self.options.memory_limit);
        let writer = Writer::restore(self.origin(&account), directory)?;
        self.refresh(self.writer.lock().insert(writer));
        self.status().is_cold = true;
        Ok(())
    }

    /// Blocks to make the writer, unless that has been done.
    pub(crate) fn prepare(&self, budget: &Arc<Budget>) -> Result<(), Decline> {
        let mut writer = self.writer.lock();
        if writer.is_none() && self.check().is_ok() {
            let account = Account::new(budget, self.options.memory_limit);
            let created = Writer::create(self.origin(&account), self.directory.get())?;
            self.refresh(writer.insert(created));
        }
        Ok(())
    }

    fn origin<'a>(&'a self, account: &'a Arc<Account>) -> Origin<'a> {
        Origin { manifest: self.manifest(), creator: self.creator, account, latest: &self.latest }
    }

    /// Blocks to write its rows to `directory`, from which on it spills.
    pub(super) fn start_spilling(&self, directory: &Arc<Directory>) -> Result<(), Decline> {
        if let Some(writer) = self.writer.lock().as_mut().filter(|_| self.check().is_ok()) {
            writer
                .start_spilling(directory)
                .inspect_err(|_| _ = directory.remove(self.generation))?;
            _ = self.directory.set(directory.clone());
        }
        Ok(())
    }

    pub(crate) fn spills(&self) -> bool {
        self.directory.get().is_some()
    }

    pub(crate) fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock()
    }

    pub(crate) fn manifest(&self) -> Arc<Manifest> {
        self.manifest.lock().clone()
    }

    pub(crate) fn state(&self) -> CacheState {
        self.manifest.lock().state
    }

    pub(crate) fn is_share(&self) -> bool {
        self.manifest.lock().share.is_some()
    }

    pub(crate) fn pool_generation(&self) -> u64 {
        self.manifest.lock().share.as_ref().map_or(self.generation, |share| share.generation)
    }

    /// Fails once the cache is gone.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        self.status().end.clone().map_or(Ok(()), Err)
    }

    /// The rows as they are now, if they may be read.
    pub(crate) fn snapshot(&self) -> Result<Arc<ReadHandles>, Refusal> {
        self.check()?;
        if self.state() == CacheState::Loading {
            return Err(Refusal::StillLoading);
        }
        self.latest.lock().clone().ok_or(Refusal::Dropped)
    }

    pub(crate) fn held(&self, resource: Resource) -> u64 {
        self.latest.lock().as_ref().map_or(0, |snapshot| snapshot.account.held(resource))
    }

    /// The descriptor of the shared counters, unless there is none to spare. Nobody sees the
    /// counts of a companion, so it has none.
    pub(crate) fn share_counters(&self) -> Option<OwnedFd> {
        let mut counters = self.counters.lock();
        if counters.is_none() && !self.key.is_companion() {
            let (account, create) =
                (&self.snapshot().ok()?.account, || Counters::create().map_err(no_memory));
            *counters = account.charge_for(Resource::Descriptors, 1, Need::Optional, create).ok();
        }
        counters.as_ref()?.1.try_clone().ok()
    }

    /// Blocks until it has the writer to itself for `work`.
    pub(crate) fn with_writer<T>(
        &self,
        work: impl FnOnce(&mut Writer) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut writer = self.writer.lock();
        self.check()?;
        let writer = writer.as_mut().ok_or(Refusal::Dropped)?;
        let outcome = work(writer);
        self.refresh(writer);
        outcome
    }

    /// Like [`with_writer`](Self::with_writer), unless that would mean waiting.
    pub(crate) fn try_with_writer<T>(
        &self,
        work: impl FnOnce(&mut Writer) -> Option<T>,
    ) -> Option<T> {
        let mut writer = self.writer.try_lock()?;
        let writer = writer.as_mut().filter(|_| self.check().is_ok())?;
        work(writer).inspect(|_| self.refresh(writer))
    }

    /// Blocks to make `id` a miss if its row is on disk and cannot be read.
    pub(crate) fn verify(&self, id: u64, scratch: &mut Scratch) -> Result<(), Refusal> {
        self.with_writer(|writer| {
            writer.verify(id, scratch);
            Ok(())
        })
    }

    /// Blocks until every row in its files is durable. Puts go on meanwhile.
    pub(crate) fn flush(&self) -> Result<(), Refusal> {
        let files = self.with_writer(|writer| Ok(writer.log_files()))?;
        let Some((files, directory)) = files.zip(self.directory.get()) else { return Ok(()) };
        directory.track(files.sync()).map_err(disk_refusal)
    }

    /// Blocks to free the memory and remove the files of a cache that has left the catalog.
    pub(crate) fn discard(&self) -> Result<(), Refusal> {
        let mut writer = self.writer.lock();
        writer.take().into_iter().for_each(|writer| writer.index.mark_dropped());
        self.latest.lock().take();
        self.counters.lock().take();
        let removed = self.directory.get().map_or(Ok(()), |it| it.remove(self.generation));
        removed.map_err(Refusal::disk)
    }

    pub(crate) fn info(&self) -> CacheInfo {
        let [memory_bytes, disk_bytes] = [Resource::Memory, Resource::Disk].map(|it| self.held(it));
        let [hits, misses] = self.counters.lock().as_ref().map_or([0; 2], |(it, _)| it.sums());
        let (manifest, status) = (self.manifest(), self.status());
        let share = manifest.share.clone();
        let last_loaded = share.as_ref().and_then(|share| share.rows.checked_sub(1));
        CacheInfo {
            key: self.key.clone(),
            generation: self.generation,
            state: manifest.state,
            spills: self.spills(),
            recomputable: self.options.recomputable,
            memory_limit_bytes: self.options.memory_limit,
            rows: status.counts.rows,
            rows_by_numa_node: status.counts.rows_by_numa_node.clone(),
            data_bytes: status.counts.data_bytes,
            memory_bytes,
            disk_bytes,
            id_bounds: last_loaded.map(|last| (0, last)).or(status.counts.id_bounds),
            layout: manifest.common.clone(),
            uniform: !status.counts.is_mixed,
            clients: status.handles,
            hits: status.hits.saturating_add(hits),
            misses: status.misses.saturating_add(misses),
            declined_rows: status.declined_rows,
            damaged_rows: status.counts.damaged_rows,
            last_used: UNIX_EPOCH,
            program: String::new(),
            total_rows: None,
            time_saved: Duration::ZERO,
            creator: self.creator.0,
            usage: status.usage(),
            options: self.options,
            share,
            has_schema: manifest.schema.is_some(),
        }
        .with_usage_shown()
    }

    /// Copies from the writer what others may know without waiting for it.
    fn refresh(&self, writer: &Writer) {
        let mut status = self.status();
        status.counts.clone_from(&writer.counts);
        status.is_prepared = true;
        self.manifest.lock().clone_from(&writer.manifest);
    }
}

impl Status {
    /// A cache that is open is being used now.
    pub(crate) fn usage(&self) -> Usage {
        let mut usage = self.usage.clone();
        if self.handles > 0 {
            usage.touch();
        }
        usage
    }

    pub(crate) fn count_reads(&mut self, hits: u64, misses: u64) {
        self.hits = self.hits.saturating_add(hits);
        self.misses = self.misses.saturating_add(misses);
    }
}
