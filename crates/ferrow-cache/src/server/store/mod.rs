//! The write path of one cache. One thread enters it at a time.
//!
//! In a cache that spills, a row goes to the log first, and then to memory if there is room. It
//! enters the index last, and until then no reader can find it.

mod adding;
mod arena;
mod long_row;
mod restoring;
mod straight;
mod table;
mod tally;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;

use self::arena::{Arena, Errand};
pub(super) use self::long_row::LongRow;
pub(super) use self::straight::Offer;
use self::table::Table;
pub(super) use self::tally::Tally;
use super::budget::{Account, Need, Resource};
use super::disk::{Directory, Log, LogFiles, Manifest};
use crate::format::spilled::Scratch;
use crate::format::view::{Place, View};
use crate::protocol::Refusal;
use crate::{CacheState, Decline, Schema};

/// What it takes to read a cache or to hand it to a local client, without waiting for its writer.
pub(crate) struct Snapshot {
    pub(super) view: View,
    pub(super) index: Arc<OwnedFd>,
    pub(super) index_is_on_disk: bool,
    pub(super) segments: Vec<Arc<OwnedFd>>,
    pub(super) account: Arc<Account>,
}

/// Where a store shows its latest snapshot. It does so before any row that needs it is found.
pub(super) type Window = Arc<Mutex<Option<Arc<Snapshot>>>>;

/// A worker's node and its reusable memory.
#[derive(Default)]
pub(crate) struct Workspace {
    pub(super) node: usize,
    pub(super) scratch: Scratch,
    /// What the latest job left for another worker.
    pub(super) errand: Option<Errand>,
    records: Vec<u8>,
}

impl Workspace {
    pub(super) fn on(node: usize) -> Self {
        Self { node, ..Self::default() }
    }
}

pub(crate) struct Store {
    pub(super) manifest: Manifest,
    pub(super) tally: Tally,
    snapshot: Arc<Snapshot>,
    window: Window,
    table: Table,
    arena: Arena,
    directory: Option<Arc<Directory>>,
    log: Option<Log>,
    /// How far the extents of an earlier run have been brought back to memory.
    warmed: Option<restoring::Progress>,
}

impl Store {
    /// An empty cache, which spills if it is given a directory.
    pub(super) fn create(
        manifest: Manifest,
        account: &Arc<Account>,
        directory: Option<&Arc<Directory>>,
        window: &Window,
    ) -> Result<Self, Decline> {
        let open = |directory| Log::open(directory, manifest.generation, account, Need::Pressing);
        let log = directory.map(open).transpose()?;
        let table = Table::new(0, account, directory, Need::Pressing)?;
        let mut store = Self::assemble(manifest, account, table, directory.zip(log), window);
        store.amend(|_| {}).map(|()| store)
    }

    fn assemble(
        manifest: Manifest,
        account: &Arc<Account>,
        table: Table,
        disk: Option<(&Arc<Directory>, Log)>,
        window: &Window,
    ) -> Self {
        let (directory, log) = disk.map(|(directory, log)| (directory.clone(), log)).unzip();
        let (arena, tally, window) = (Arena::new(account), Tally::default(), window.clone());
        let snapshot = Snapshot::of(&manifest, &table, &arena, log.as_ref(), account);
        *window.lock() = Some(snapshot.clone());
        Self { manifest, tally, snapshot, window, table, arena, directory, log, warmed: None }
    }

    pub(super) fn log_files(&self) -> Option<Arc<LogFiles>> {
        self.log.as_ref().map(|log| log.files.clone())
    }

    pub(super) fn take_errand(&mut self) -> Option<Errand> {
        self.arena.errand.take()
    }

    /// Ends the load, once its rows are durable.
    pub(super) fn finish(&mut self, pool_rows: u64) -> Result<(), Refusal> {
        self.log_files().map_or(Ok(()), |files| files.sync()).map_err(Refusal::disk)?;
        let finished = self.amend(|manifest| {
            manifest.state = CacheState::Ready;
            manifest.share.iter_mut().for_each(|share| share.rows = pool_rows);
        });
        finished.map_err(disk_refusal)
    }

    pub(super) fn set_writable(&mut self, is_writable: bool) -> Result<(), Refusal> {
        if self.manifest.state.assigns_ids() {
            return Err(Refusal::WrongKind { assigns_ids: true });
        }
        let state = if is_writable { CacheState::Writable } else { CacheState::ReadOnly };
        self.amend(|manifest| manifest.state = state).map_err(disk_refusal)
    }

    /// The first schema stays, and must admit the rows that came before it.
    pub(super) fn set_schema(&mut self, schema: Schema) -> Result<(), Refusal> {
        schema.check()?;
        let problem = match (&self.manifest.schema, &self.manifest.common) {
            (Some(first), _) if *first == schema => return Ok(()),
            (Some(first), _) => format!("it is already {first}"),
            (None, Some(common)) if !schema.admits(common) => format!("it has a row of {common}"),
            _ if self.tally.is_mixed => "it already has rows of several layouts".into(),
            _ => return self.amend(|it| it.schema = Some(schema)).map_err(disk_refusal),
        };
        Err(mismatch(problem))
    }

    /// Makes `id` a miss if its row is on disk and cannot be read.
    pub(super) fn verify(&mut self, id: u64, scratch: &mut Scratch) {
        let view = &self.snapshot.view;
        if let Some(place) = view.place(id).filter(|place| place.disk_offset().is_some())
            && view.scan_spilled(id, place, scratch, |_| {}).is_none()
        {
            self.table.writer.insert(id, Place::LOST.0);
            self.tally.remove();
            self.count_damage(1);
        }
    }

    /// Tells local readers that the cache is dropped.
    pub(super) fn withdraw(self) {
        self.window.lock().take();
        self.table.writer.withdraw();
    }

    /// Logs less often as the damage grows.
    fn count_damage(&mut self, rows: u64) {
        let before = self.tally.damaged_rows;
        self.tally.damaged_rows += rows;
        if self.tally.damaged_rows.checked_ilog10() > before.checked_ilog10() {
            let (cache, rows) = (&self.manifest.key, self.tally.damaged_rows);
            tracing::error!(%cache, rows, "rows on disk are damaged, and are now misses");
        }
    }

    /// Changes the manifest, on disk first.
    fn amend(&mut self, change: impl FnOnce(&mut Manifest)) -> Result<(), Decline> {
        let mut manifest = self.manifest.clone();
        change(&mut manifest);
        if let Some(directory) =
            self.directory.as_ref().filter(|_| manifest.state != CacheState::Loading)
        {
            directory.watch(directory.save_manifest(&manifest))?;
        }
        self.manifest = manifest;
        Ok(())
    }

    fn show_snapshot(&mut self) {
        let (log, account) = (self.log.as_ref(), &self.snapshot.account);
        self.snapshot = Snapshot::of(&self.manifest, &self.table, &self.arena, log, account);
        *self.window.lock() = Some(self.snapshot.clone());
    }
}

impl Snapshot {
    fn of(
        manifest: &Manifest,
        table: &Table,
        arena: &Arena,
        log: Option<&Log>,
        account: &Arc<Account>,
    ) -> Arc<Self> {
        let view = View {
            index: table.writer.reader().clone(),
            segments: arena.segments().map(|segment| segment.reader().clone()).collect(),
            common: manifest.common.clone(),
            spilled: log.map(|log| log.reader.clone()),
        };
        Arc::new(Self {
            view,
            index: table.writer.shared_descriptor(),
            index_is_on_disk: table.paid_from == Resource::Disk,
            segments: arena.segments().map(|segment| segment.shared_descriptor()).collect(),
            account: account.clone(),
        })
    }
}

fn disk_refusal(reason: Decline) -> Refusal {
    Refusal::Disk(reason.to_string())
}

/// Two layouts in words can be longer than a message holds.
fn mismatch(mut problem: String) -> Refusal {
    problem.truncate(problem.floor_char_boundary(4096));
    Refusal::SchemaMismatch(problem)
}
