//! The writing side of one cache, which one thread uses at a time.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;

use super::User;
use super::arena::{Arena, Prefault, Space};
use super::budget::{Account, Need};
use super::counts::RowCounts;
use super::directory::Directory;
use super::index::{CacheIndex, index_failed};
use super::log::{Log, LogFiles};
use super::manifest::Manifest;
use super::recovery::WarmUp;
use crate::format::spilled::Scratch;
use crate::format::view::{Place, View};
use crate::model::{CacheState, Decline, Layout, Schema};
use crate::protocol::Refusal;

/// What it takes to read a cache or to hand it to a local client, without waiting for its writer.
pub(crate) struct ReadHandles {
    pub(crate) view: View,
    pub(crate) index: Arc<OwnedFd>,
    pub(crate) segments: Vec<Arc<OwnedFd>>,
    pub(crate) account: Arc<Account>,
}

/// Holds a writer's latest snapshot. The writer replaces it before it indexes a row that needs it.
pub(super) type LatestSnapshot = Arc<Mutex<Option<Arc<ReadHandles>>>>;

/// A thread's NUMA node and its reusable memory.
#[derive(Default)]
pub(crate) struct Workspace {
    pub(crate) node: usize,
    pub(crate) scratch: Scratch,
    /// What the latest put left for another thread to do.
    pub(crate) prefault: Option<Prefault>,
    /// Holds records on their way to the log, or a row that is being compared.
    pub(crate) buffer: Vec<u8>,
}

/// What a writer gets from its cache.
pub(super) struct Origin<'a> {
    pub(super) manifest: Arc<Manifest>,
    pub(super) creator: User,
    pub(super) account: &'a Arc<Account>,
    pub(super) latest: &'a LatestSnapshot,
}

pub(crate) struct Writer {
    pub(super) manifest: Arc<Manifest>,
    creator: User,
    pub(super) counts: RowCounts,
    /// The id that a load gives its next row.
    pub(super) next_id: u64,
    pub(super) snapshot: Arc<ReadHandles>,
    latest: LatestSnapshot,
    pub(super) index: CacheIndex,
    pub(super) arena: Arena,
    /// Where it writes. A cache that has left the disk has none, and only reads its log.
    pub(super) directory: Option<Arc<Directory>>,
    pub(super) log: Option<Log>,
    /// How far the rows of an earlier run have been brought back to memory.
    pub(super) warm_up: Option<WarmUp>,
}

impl Writer {
    /// An empty cache, which spills if it is given a directory.
    pub(super) fn create(
        origin: Origin<'_>,
        directory: Option<&Arc<Directory>>,
    ) -> Result<Self, Decline> {
        let Origin { ref manifest, account, .. } = origin;
        let open = |directory| Log::open(directory, manifest.generation, account, Need::Required);
        let log = match directory.map(open).transpose() {
            Err(_) if manifest.options.can_do_without_disk() => None,
            log => log?,
        };
        let index = CacheIndex::new(0, account, directory, Need::Required)?;
        let mut writer = Self::new(origin, index, log);
        writer.update_manifest_or_leave_disk(|_| {}).map(|()| writer)
    }

    pub(super) fn new(origin: Origin<'_>, index: CacheIndex, log: Option<Log>) -> Self {
        let Origin { manifest, creator, account, latest } = origin;
        let (arena, latest) = (Arena::new(account), latest.clone());
        let snapshot = ReadHandles::of(&manifest, &index, &arena, log.as_ref(), account);
        *latest.lock() = Some(snapshot.clone());
        let directory = log.as_ref().map(|log| log.directory.clone());
        let (counts, next_id, warm_up) = Default::default();
        Self {
            manifest,
            creator,
            counts,
            next_id,
            snapshot,
            latest,
            index,
            arena,
            directory,
            log,
            warm_up,
        }
    }

    /// Decodes a layout, unless it is the common one.
    pub(crate) fn layout(&self, encoded: &[u8]) -> Result<Layout, Refusal> {
        let common = self.manifest.common.clone().filter(|it| it.encoded() == encoded);
        Ok(common.map_or_else(|| Layout::decode(encoded), Ok)?)
    }

    pub(super) fn log_files(&self) -> Option<Arc<LogFiles>> {
        self.log.as_ref().map(|log| log.files.clone())
    }

    /// Ends the load, once its rows are durable.
    pub(crate) fn finish(&mut self, pool_rows: u64) -> Result<(), Refusal> {
        self.log_files().map_or(Ok(()), |files| files.sync()).map_err(Refusal::disk)?;
        if self.counts.unsaved_rows > 0 {
            if !self.manifest.options.can_do_without_disk() {
                return Err(Refusal::Disk("it had no room for a row of the load".into()));
            }
            // A restart finds a load whole, or not at all.
            self.directory = None;
        }
        let rows = self.next_id;
        let finished = self.update_manifest_or_leave_disk(|manifest| {
            (manifest.state, manifest.loaded_rows) = (CacheState::Ready, rows);
            manifest.share.iter_mut().for_each(|share| share.rows = pool_rows);
        });
        finished.map_err(disk_refusal)
    }

    pub(crate) fn set_writable(&mut self, is_writable: bool) -> Result<(), Refusal> {
        if self.manifest.state.assigns_ids() {
            return Err(Refusal::WrongKind { assigns_ids: true });
        }
        let state = if is_writable { CacheState::Writable } else { CacheState::ReadOnly };
        self.update_manifest(|manifest| manifest.state = state).map_err(disk_refusal)
    }

    /// The first schema stays, and must admit the rows that came before it.
    pub(crate) fn set_schema(&mut self, schema: Schema) -> Result<(), Refusal> {
        schema.check()?;
        let problem = match (&self.manifest.schema, &self.manifest.common) {
            (Some(first), _) if *first == schema => return Ok(()),
            (Some(first), _) => format!("it is already {first}"),
            (None, Some(common)) if !schema.admits(common) => format!("it has a row of {common}"),
            _ if self.counts.is_mixed => "it already has rows of several layouts".into(),
            _ => return self.update_manifest(|it| it.schema = Some(schema)).map_err(disk_refusal),
        };
        Err(schema_mismatch(problem))
    }

    /// Makes `id` a miss if its row is on disk and cannot be read.
    pub(super) fn verify(&mut self, id: u64, scratch: &mut Scratch) {
        let view = &self.snapshot.view;
        if let Some(place) = view.place(id).filter(|place| place.disk_offset().is_some())
            && view.scan_spilled(id, place, scratch, |_| {}).is_none()
        {
            self.mark_lost(id);
        }
    }

    /// Makes a miss of `id`, whose row is damaged.
    pub(super) fn mark_lost(&mut self, id: u64) {
        // If the index cannot take it, the next read finds the damage again.
        if self.index.insert([(id, Place::LOST)].into_iter()).is_err() {
            return;
        }
        self.counts.remove();
        self.count_damage(1);
    }

    /// Logs less often as the damage grows.
    pub(super) fn count_damage(&mut self, rows: u64) {
        let before = self.counts.damaged_rows;
        self.counts.damaged_rows += rows;
        if self.counts.damaged_rows.checked_ilog10() > before.checked_ilog10() {
            let (cache, rows) = (&self.manifest.key, self.counts.damaged_rows);
            tracing::error!(%cache, rows, "rows on disk are damaged, and are now misses");
        }
    }

    /// Finds memory for at least one of `wanted` rows, and shows readers any new segment.
    pub(super) fn allocate_memory(
        &mut self,
        layout: &Layout,
        preamble: &[u8],
        wanted: usize,
        need: Need,
        workspace: &mut Workspace,
    ) -> Result<Space, Decline> {
        let space = self.arena.reserve(layout, preamble, wanted, workspace.node, need);
        if self.arena.segments().len() > self.snapshot.segments.len() {
            self.publish_snapshot();
        }
        if let Some(prefault) = space.as_ref().ok().and_then(|space| self.arena.prefault(space)) {
            workspace.prefault = Some(prefault);
        }
        space
    }

    /// Lets readers find the rows that fill `space`.
    pub(super) fn publish_memory(&mut self, ids: &[u64], space: &Space) -> Result<(), Decline> {
        let first = self.arena.publish(space);
        let places = ids.iter().enumerate().map(|(row, &id)| (id, first.after(row * space.stride)));
        self.index.insert(places).map_err(index_failed)?;
        self.counts.add_in_memory(space.node, ids.len());
        if !first.has_preamble() {
            self.counts.sequence.extend(ids, first, space.stride);
        }
        Ok(())
    }

    /// Changes the manifest, on disk first.
    pub(super) fn update_manifest(
        &mut self,
        change: impl FnOnce(&mut Manifest),
    ) -> Result<(), Decline> {
        let mut manifest = Manifest::clone(&self.manifest);
        change(&mut manifest);
        if let Some(directory) = &self.directory
            && manifest.state != CacheState::Loading
        {
            directory.track(directory.save_manifest(&manifest, self.creator))?;
        }
        self.manifest = manifest.into();
        Ok(())
    }

    /// The same. If the disk fails a cache that can do without it, nothing more is written there,
    /// since the manifest would not describe it.
    pub(super) fn update_manifest_or_leave_disk(
        &mut self,
        change: impl Fn(&mut Manifest),
    ) -> Result<(), Decline> {
        match self.update_manifest(&change) {
            Err(_) if self.manifest.options.can_do_without_disk() => {
                self.directory = None;
                self.update_manifest(change)
            }
            outcome => outcome,
        }
    }

    pub(super) fn publish_snapshot(&mut self) {
        let (log, account) = (self.log.as_ref(), &self.snapshot.account);
        self.snapshot = ReadHandles::of(&self.manifest, &self.index, &self.arena, log, account);
        *self.latest.lock() = Some(self.snapshot.clone());
    }
}

impl ReadHandles {
    fn of(
        manifest: &Manifest,
        index: &CacheIndex,
        arena: &Arena,
        log: Option<&Log>,
        account: &Arc<Account>,
    ) -> Arc<Self> {
        let view = View {
            index: index.reader(),
            segments: arena.segments().map(|segment| segment.reader().clone()).collect(),
            common: manifest.common.clone(),
            spilled: log.map(|log| log.reader.clone()),
        };
        Arc::new(Self {
            view,
            index: index.descriptor(),
            segments: arena.segments().map(|segment| segment.shared_descriptor()).collect(),
            account: account.clone(),
        })
    }
}

pub(super) fn disk_refusal(reason: Decline) -> Refusal {
    Refusal::Disk(reason.to_string())
}

/// Shortens the text, since two layouts in words can be longer than a message holds.
pub(super) fn schema_mismatch(mut problem: String) -> Refusal {
    problem.truncate(problem.floor_char_boundary(4096));
    Refusal::SchemaMismatch(problem)
}
