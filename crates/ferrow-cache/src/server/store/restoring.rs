//! Taking up a cache that an earlier run left on disk: its index at once, and its rows at leisure.

use std::io;
use std::sync::Arc;

use super::table::Table;
use super::{Store, Window, Workspace};
use crate::Layout;
use crate::format::spilled::SEAL_BYTES;
use crate::server::budget::{Account, Need};
use crate::server::disk::{Directory, Extent, Log, Manifest};

/// About how much one step of warming reads, before others get their turn.
const STEP_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct Progress {
    position: u64,
    /// Extents that have been read and not dealt with, the next one last.
    waiting: Vec<Extent>,
}

impl Store {
    /// Makes every row readable from disk. No row is read.
    pub(crate) fn restore(
        manifest: Manifest,
        account: &Arc<Account>,
        directory: &Arc<Directory>,
        window: &Window,
    ) -> io::Result<Self> {
        let mut log = Log::open(directory, manifest.generation, account, Need::Optional)
            .map_err(io::Error::other)?;
        let file_bytes = log.end();
        let (mut entries, mut end, mut damaged_at_end) = (0, 0, 0);
        each_extent(&log, &manifest, |extent| {
            entries += extent.map_or(0, |extent| within(extent, file_bytes).rows as usize);
            end = end.max(extent.map_or(0, Extent::end));
            damaged_at_end = if extent.is_some() { 0 } else { damaged_at_end + 1 };
        })?;
        log.skip_to(end);
        let mut table = Table::new(entries, account, Some(directory), Need::Optional)
            .map_err(io::Error::other)?;

        let (mut tally, mut lost) = (super::Tally::default(), 0);
        each_extent(&log, &manifest, |extent| {
            let Some(extent) = extent else { return lost += 1 };
            let whole = within(extent, file_bytes);
            lost += u64::from(extent.rows - whole.rows);
            tally.include(extent.first_id);
            tally.include(extent.first_id + u64::from(extent.rows - 1));
            tally.add(whole.rows as usize, whole.row_bytes as usize, whole.preamble_bytes > 0);
            for (id, place) in whole.places() {
                // A later record of an id was written because the earlier one was damaged.
                if table.writer.insert(id, place.0).is_some() {
                    tally.remove();
                }
            }
        })?;
        if file_bytes > end || log.was_cut {
            let (cache, bytes) = (&manifest.key, file_bytes.saturating_sub(end));
            tracing::warn!(%cache, bytes, "the last rows on disk have no extent, and are misses");
            let record_bytes = manifest.common.as_ref().map_or(0, Layout::row_bytes) + SEAL_BYTES;
            lost += (bytes / record_bytes as u64).max(1).saturating_sub(damaged_at_end);
        }
        if let Some(last) = manifest.loaded_rows.checked_sub(1) {
            (tally.id_bounds, lost) =
                (Some((0, last)), manifest.loaded_rows.saturating_sub(tally.rows));
        }
        let mut store = Self::assemble(manifest, account, table, Some((directory, log)), window);
        (store.tally, store.warmed) = (tally, Some(Progress::default()));
        store.count_damage(lost);
        Ok(store)
    }

    /// Brings some rows back to memory, and says whether there are more, and room for them.
    pub(crate) fn warm(&mut self, workspace: &mut Workspace) -> bool {
        let Some(mut progress) = self.warmed.take() else { return false };
        let mut read_bytes = 0;
        while read_bytes < STEP_BYTES {
            let Some(extent) = progress.waiting.pop() else {
                let more =
                    self.log.as_ref().and_then(|log| log.extents(&mut progress.position).ok());
                let Some(more) = more.filter(|more| !more.is_empty()) else { return false };
                progress.waiting = more.into_iter().flatten().rev().collect();
                continue;
            };
            if !self.warm_extent(extent, workspace) {
                return false;
            }
            read_bytes += extent.end() - extent.offset;
        }
        self.warmed = Some(progress);
        true
    }

    fn warm_extent(&mut self, extent: Extent, workspace: &mut Workspace) -> bool {
        let snapshot = self.snapshot.clone();
        let view = &snapshot.view;
        let Some(spilled) = &view.spilled else { return false };
        let Workspace { node, scratch, .. } = workspace;
        for (id, place) in extent.places().filter(|&(id, place)| view.place(id) == Some(place)) {
            let head = spilled.head(place, view.common.as_ref());
            let Some(head) = head.filter(|it| it.layout.row_bytes() == extent.row_bytes as usize)
            else {
                self.verify(id, scratch);
                continue;
            };
            let Ok(space) = self.reserve((&head.layout, &head.preamble), 1, *node, Need::Optional)
            else {
                return false;
            };
            self.arena.write(&space, &head.preamble);
            if spilled.scan(id, &head, scratch, |piece| self.arena.write(&space, piece)).is_some() {
                self.enter(&[id], &space);
            } else {
                self.verify(id, scratch);
            }
        }
        true
    }
}

/// An extent that the manifest contradicts counts as damaged, since reads go by the manifest.
fn each_extent(
    log: &Log,
    manifest: &Manifest,
    mut visit: impl FnMut(Option<Extent>),
) -> io::Result<()> {
    let common = manifest.common.as_ref().map(Layout::row_bytes);
    let fits = |it: &Extent| {
        common.is_some_and(|bytes| it.preamble_bytes > 0 || it.row_bytes as usize == bytes)
    };
    let mut position = 0;
    loop {
        let extents = log.extents(&mut position)?;
        if extents.is_empty() {
            return Ok(());
        }
        extents.into_iter().for_each(|extent| visit(extent.filter(fits)));
    }
}

/// The part of `extent` that a file of `file_bytes` holds.
fn within(extent: Extent, file_bytes: u64) -> Extent {
    let rows = file_bytes.saturating_sub(extent.offset) / extent.record_bytes();
    Extent { rows: rows.min(extent.rows.into()) as u32, ..extent }
}
