//! Giving a running store more room: larger budgets, and its first spill directory.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::Store;
use super::budget::{Need, Resource};
use super::directory::Directory;
use super::log::Log;
use super::writer::Writer;
use crate::format::view::{Place, Record, View, preamble};
use crate::model::Decline;
use crate::protocol::{MAX_IDS, PUT_BYTES, Refusal};

impl Store {
    /// Blocks to restore the caches in the directory at `path`, and to write there those that the
    /// store has. It does nothing if the store has a directory.
    pub(crate) fn start_spilling(
        &self,
        path: &Path,
        disk_bytes: Option<u64>,
        identity: u64,
    ) -> io::Result<()> {
        let _turn = self.configuring.lock();
        if self.directory.get().is_some() {
            return Ok(());
        }
        let mut directory = Directory::open(path)?;
        directory.take_identity(identity)?;
        let directory = Arc::new(directory);
        let disk_bytes = disk_bytes.map_or_else(|| directory.default_budget(), Ok)?;
        self.restore(&directory)?;
        self.budget.raise(Resource::Disk, disk_bytes);
        tracing::info!(directory = ?directory.path, "took a spill directory");

        let catalog = self.catalog.lock();
        let wanted = catalog.entries().filter(|it| !it.spills() && it.options.spill != Some(false));
        // Only a cache that is open may ask for room.
        let entries = Vec::from_iter(wanted.inspect(|it| it.status().handles += 1).cloned());
        drop(catalog);
        for entry in entries {
            if let Err(reason) = entry.start_spilling(&directory) {
                tracing::warn!(cache = %entry.key, %reason, "a cache stays in memory alone");
            }
            entry.status().handles -= 1;
        }
        let saved = self.save_sessions().and(self.save_tombstones());
        saved.map_err(|refusal| match refusal {
            Refusal::Disk(cause) => io::Error::other(cause),
            _ => io::ErrorKind::Other.into(),
        })
    }
}

impl Writer {
    /// Writes every row to `directory`, and later ones as they come. After an error, its files
    /// there are still to be removed.
    pub(super) fn start_spilling(&mut self, directory: &Arc<Directory>) -> Result<(), Decline> {
        let snapshot = self.snapshot.clone();
        let generation = self.manifest.generation;
        let mut log = Log::open(directory, generation, &snapshot.account, Need::Required)?;
        self.directory = Some(directory.clone());
        let saved = copy_rows(&snapshot.view, &mut log)
            .and_then(|()| directory.track(log.files.sync()))
            .and_then(|()| self.update_manifest(|_| {}));
        if saved.is_ok() {
            self.log = Some(log);
            self.publish_snapshot();
        } else {
            self.directory = None;
            log.give_up();
        }
        saved
    }

    /// Writes a row to the log that had begun to arrive before there was one. Says whether it did.
    pub(super) fn save_late(&mut self, id: u64) -> bool {
        let view = &self.snapshot.view;
        let row = view.place(id).and_then(|place| view.read(place)).zip(self.log.as_mut());
        row.is_some_and(|(row, log)| append(view, log, &[(id, row)], &mut Vec::new()).is_ok())
    }
}

fn copy_rows(view: &View, log: &mut Log) -> Result<(), Decline> {
    let (mut buffer, mut outcome) = (Vec::new(), Ok(()));
    let scanned = view.index.scan(|entries| {
        let rows = entries.iter().filter_map(|&(id, it)| Some((id, view.read(Place(it))?)));
        let rows = Vec::from_iter(rows);
        let mut alike = rows.chunk_by(|(_, a), (_, b)| a.encoded_layout == b.encoded_layout);
        outcome = alike.try_for_each(|rows| append(view, log, rows, &mut buffer));
        outcome.clone().map_err(io::Error::other)
    });
    outcome.and(scanned.map_err(super::index::index_failed))
}

/// Appends rows of one layout.
fn append(
    view: &View,
    log: &mut Log,
    mut rows: &[(u64, Record<'_>)],
    buffer: &mut Vec<u8>,
) -> Result<(), Decline> {
    let layout = view.layout_of(&rows[0].1).map_err(|it| Decline::System(it.to_string()))?;
    let is_common = view.common.as_ref() == Some(&*layout);
    let (preamble, row_bytes) =
        (if is_common { Vec::new() } else { preamble(&layout) }, layout.row_bytes());
    let at_once = (PUT_BYTES / (preamble.len() + row_bytes).max(1)).clamp(1, MAX_IDS);
    while !rows.is_empty() {
        let ids = Vec::from_iter(rows.iter().take(at_once).map(|(id, _)| *id));
        let mut records = log.reserve(&ids, preamble.len(), row_bytes)?;
        let ids = &ids[..records.rows()];
        for start in (0..row_bytes.max(1)).step_by(PUT_BYTES) {
            let range = start..row_bytes.min(start + PUT_BYTES);
            let piece = |row: usize| rows[row].1.bytes[range.clone()].into();
            log.write(&mut records, ids, &preamble, range.clone(), piece, buffer)?;
        }
        log.commit(&records, ids)?;
        rows = &rows[ids.len()..];
    }
    Ok(())
}
