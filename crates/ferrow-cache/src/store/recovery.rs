//! Restoring what an earlier run left on disk: each index at once, and the rows in the background.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use super::Store;
use super::budget::{Need, Resource};
use super::counts::RowCounts;
use super::directory::{Directory, SESSIONS, TOMBSTONES, USAGE, file_name};
use super::entry::Entry;
use super::index::CacheIndex;
use super::log::{Extent, Log};
use super::manifest::Manifest;
use super::writer::{Origin, Workspace, Writer};
use crate::format::spilled::CHECKSUM_BYTES;
use crate::model::{Layout, Usage};

/// About how much one step of warming reads, before others get their turn.
const STEP_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct WarmUp {
    position: u64,
    /// Extents that have been read and not dealt with, the next one last.
    waiting: Vec<Extent>,
}

impl Store {
    /// Makes `directory` the store's, with its caches. One that cannot be restored is left out, and
    /// its files are kept for another try.
    pub(super) fn restore(&self, directory: &Arc<Directory>) -> io::Result<()> {
        let sessions: Vec<String> =
            directory.load_or_default(SESSIONS, "the sessions that have no cache are lost")?;
        let tombstones =
            directory.load_or_default(TOMBSTONES, "what the pool has dropped is forgotten here")?;
        let (mut entries, mut unrestored_bytes) = (Vec::new(), 0);
        // No row depends on the usage, so no failure to read it stops the server.
        let usage = directory.load(USAGE).inspect_err(|cause| {
            tracing::warn!(%cause, "the programs, totals and times of the caches are forgotten");
        });
        let mut usage: HashMap<u64, Usage> = usage.ok().flatten().unwrap_or_default();
        // A cache whose last use is unknown must not look old enough to prune.
        let (mut keys, mut unknown) = (BTreeSet::new(), Usage::default());
        unknown.touch();
        for generation in directory.generations()?.into_iter().rev() {
            let restored = directory.manifest(generation).and_then(|manifest| match manifest {
                Some(manifest) if keys.insert(manifest.key.clone()) => {
                    let entry = Entry::new(manifest, directory.creator(generation)?, Some(directory));
                    let named = |cause| io::Error::other(format!("{}: {cause}", entry.key));
                    entry.restore(&self.budget, directory).map_err(named)?;
                    tracing::info!(cache = %entry.key, rows = entry.info().rows, "restored a cache");
                    entry.status().usage = usage.remove(&generation).unwrap_or(unknown.clone());
                    entries.push(entry);
                    Ok(())
                }
                // It was dropped or never finished, or a later cache has taken its key.
                _ => directory.remove(generation),
            });
            if let Err(cause) = restored {
                let files = directory.path.join(file_name(generation, "*"));
                tracing::error!(%cause, ?files, "cannot restore a cache; its files are kept");
                unrestored_bytes += directory.bytes_of(generation);
            }
        }
        let mut catalog = self.catalog.lock();
        if let Some(entry) = entries.iter().find(|entry| catalog.get(&entry.key).is_some()) {
            let key = entry.key.owner();
            let problem =
                format!("it holds a cache {key}, and so does the server; drop that first");
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, problem));
        }
        catalog.sessions.extend(sessions);
        catalog.tombstones.merge(tombstones);
        entries.iter().for_each(|entry| catalog.insert(entry));
        self.unrestored.force_charge(Resource::Disk, unrestored_bytes);
        _ = self.directory.set(directory.clone());
        Ok(())
    }
}

impl Writer {
    /// Makes every row readable from disk. No row is read.
    pub(super) fn restore(origin: Origin<'_>, directory: &Arc<Directory>) -> io::Result<Self> {
        let (manifest, account) = (origin.manifest.clone(), origin.account);
        let mut log = Log::open(directory, manifest.generation, account, Need::Optional)
            .map_err(io::Error::other)?;
        let file_bytes = log.end();
        let (mut entries, mut end, mut damaged_at_end) = (0, 0, 0);
        each_extent(&log, &manifest, |extent| {
            entries += extent.map_or(0, |extent| within(extent, file_bytes).rows as usize);
            end = end.max(extent.map_or(0, Extent::end));
            damaged_at_end = if extent.is_some() { 0 } else { damaged_at_end + 1 };
            Ok(())
        })?;
        log.skip_to(end);
        let mut index = CacheIndex::new(entries, account, Some(directory), Need::Optional)
            .map_err(io::Error::other)?;

        let (mut counts, mut lost) = (RowCounts::default(), 0);
        each_extent(&log, &manifest, |extent| {
            let Some(extent) = extent else {
                lost += 1;
                return Ok(());
            };
            let whole = within(extent, file_bytes);
            lost += u64::from(extent.rows - whole.rows);
            counts.include(extent.first_id);
            counts.include(extent.first_id + u64::from(extent.rows - 1));
            counts.add(whole.rows as usize, whole.row_bytes as usize, whole.preamble_bytes > 0);
            // A later record of an id was written because the earlier one was damaged.
            index.insert(whole.places()).map(|replaced| (0..replaced).for_each(|_| counts.remove()))
        })?;
        if file_bytes > end || log.was_cut {
            let (cache, bytes) = (&manifest.key, file_bytes.saturating_sub(end));
            tracing::warn!(%cache, bytes, "the last rows on disk have no extent, and are misses");
            let record_bytes =
                manifest.common.as_ref().map_or(0, Layout::row_bytes) + CHECKSUM_BYTES;
            lost += (bytes / record_bytes as u64).max(1).saturating_sub(damaged_at_end);
        }
        if let Some(last) = manifest.loaded_rows.checked_sub(1) {
            (counts.id_bounds, lost) =
                (Some((0, last)), manifest.loaded_rows.saturating_sub(counts.rows));
        }
        let mut writer = Self::new(origin, index, Some(log));
        (writer.counts, writer.warm_up) = (counts, Some(WarmUp::default()));
        writer.count_damage(lost);
        Ok(writer)
    }

    /// Brings some rows back to memory, and says whether there are more, and room for them.
    pub(crate) fn warm(&mut self, workspace: &mut Workspace) -> bool {
        let Some(mut progress) = self.warm_up.take() else { return false };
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
        self.warm_up = Some(progress);
        true
    }

    fn warm_extent(&mut self, extent: Extent, workspace: &mut Workspace) -> bool {
        let snapshot = self.snapshot.clone();
        let view = &snapshot.view;
        let Some(spilled) = &view.spilled else { return false };
        for (id, place) in extent.places().filter(|&(id, place)| view.place(id) == Some(place)) {
            let head = spilled.head(place, view.common.as_ref());
            let Some(head) = head.filter(|it| it.layout.row_bytes() == extent.row_bytes as usize)
            else {
                self.verify(id, &mut workspace.scratch);
                continue;
            };
            let space =
                self.allocate_memory(&head.layout, &head.preamble, 1, Need::Optional, workspace);
            let Ok(space) = space else { return false };
            let mut start = 0;
            let copy = |piece: &[u8]| {
                self.arena.write(&space, start, piece.into());
                start += piece.len();
            };
            match spilled.scan(id, &head, &mut workspace.scratch, copy) {
                Some(()) if self.publish_memory(&[id], &space).is_err() => return false,
                Some(()) => {}
                None => self.verify(id, &mut workspace.scratch),
            }
        }
        true
    }
}

/// An extent that the manifest contradicts counts as damaged, since reads go by the manifest.
fn each_extent(
    log: &Log,
    manifest: &Manifest,
    mut visit: impl FnMut(Option<Extent>) -> io::Result<()>,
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
        extents.into_iter().try_for_each(|extent| visit(extent.filter(fits)))?;
    }
}

/// The part of `extent` that a file of `file_bytes` holds.
fn within(extent: Extent, file_bytes: u64) -> Extent {
    let rows = file_bytes.saturating_sub(extent.offset) / extent.record_bytes();
    Extent { rows: rows.min(extent.rows.into()) as u32, ..extent }
}
