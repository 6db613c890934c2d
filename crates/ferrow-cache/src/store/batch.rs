//! The one route by which rows are stored: reserve, write, publish.
//!
//! A put is cut into batches of rows that go to the same place. A row that arrives in pieces is a
//! batch of one, which waits between its writes while other clients' rows come and go. Bytes are
//! copied once, from where they arrived to where they stay, and only the log takes their checksum.

use std::borrow::Cow;
use std::collections::HashSet;

use ferrow_shm::VolatileSlice;

use super::arena::Space;
use super::budget::Need;
use super::index::index_failed;
use super::log::{Log, Reservation};
use super::writer::{Workspace, Writer, schema_mismatch};
use crate::format::checksum::RowDigest;
use crate::format::spilled::Scratch;
use crate::format::view::preamble;
use crate::model::{CacheState, Decline, Layout, Stored};
use crate::protocol::Refusal;

/// The most bytes that the preambles of one batch take.
const PREAMBLES_BYTES: usize = 1 << 20;
/// The most bytes of rows and ids in a quick put, as in one part of a fetch.
const QUICK_BYTES: usize = 256 << 10;

/// Rows of one layout that lie end to end, or a piece of one row.
pub(crate) struct Rows<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) count: usize,
    /// Without ids, rows get the load's next ones as they become whole.
    pub(crate) ids: Option<&'a [u64]>,
    pub(crate) bytes: VolatileSlice<'a>,
}

/// Rows that have a destination, and that no reader can find yet.
pub(crate) struct Batch {
    pub(crate) layout: Layout,
    pub(crate) received_bytes: usize,
    rows: usize,
    destination: Destination,
}

enum Destination {
    /// The rows go to memory, to the log, or to both.
    New {
        preamble: Vec<u8>,
        space: Option<Space>,
        records: Option<Reservation>,
    },
    /// The id has a row with the digest `stored`, so this one is only compared with it.
    Duplicate {
        stored: u64,
        received: RowDigest,
    },
    Declined(Decline),
}

impl Writer {
    /// Stores `rows`, which continue `partial` if there is one. Returns the batch of a row that
    /// still lacks pieces.
    pub(crate) fn put(
        &mut self,
        Rows { layout, count, ids, mut bytes }: Rows<'_>,
        mut partial: Option<Batch>,
        workspace: &mut Workspace,
        stored: &mut Stored,
    ) -> Result<Option<Batch>, Refusal> {
        self.check_layout(layout)?;
        let all = ids.map_or_else(|| (self.next_id..).take(count).collect(), Cow::Borrowed);
        let mut left = &all[..];
        while !left.is_empty() {
            let mut batch = match partial.take() {
                Some(batch) => batch,
                None => self.reserve(layout, left, workspace)?,
            };
            let (ids, rest) = left.split_at(batch.rows);
            let missing = batch.rows * layout.row_bytes() - batch.received_bytes;
            let received = bytes.split_off(missing.min(bytes.bytes()));
            self.write(&mut batch, ids, received, &mut workspace.buffer);
            if received.bytes() < missing {
                return Ok(Some(batch));
            }
            self.publish(batch, ids, &mut workspace.scratch, stored)?;
            left = rest;
        }
        Ok(None)
    }

    /// Whether a put of `rows` rows would be a short copy that waits for nothing.
    pub(crate) fn is_quick(&self, layout: &[u8], rows: usize, node: usize) -> bool {
        let common = self.manifest.common.as_ref().filter(|it| it.encoded() == layout);
        common.is_some_and(|layout| {
            self.log.is_none()
                && rows.saturating_mul(layout.row_bytes() + size_of::<u64>()) <= QUICK_BYTES
                && rows <= self.index.room()
                && self.arena.has_committed(layout, rows, node)
        })
    }

    fn check_layout(&self, layout: &Layout) -> Result<(), Refusal> {
        match (self.manifest.state, &self.manifest.schema) {
            (CacheState::Ready, _) => Err(Refusal::WrongKind { assigns_ids: true }),
            (_, Some(schema)) if !schema.admits(layout) => {
                Err(schema_mismatch(format!("a row of {layout} does not fit {schema}")))
            }
            _ => Ok(()),
        }
    }

    /// Starts a batch with at least the first of `ids`.
    fn reserve(
        &mut self,
        layout: &Layout,
        ids: &[u64],
        workspace: &mut Workspace,
    ) -> Result<Batch, Refusal> {
        let (rows, destination) = match self.digest(ids[0], layout, &mut workspace.scratch)? {
            Some(stored) => (1, Destination::Duplicate { stored, received: RowDigest::default() }),
            None => match self.allocate(layout, ids, workspace) {
                Ok(allocated) => allocated,
                Err(reason) => (self.count_new(ids), Destination::Declined(self.decline(reason)?)),
            },
        };
        Ok(Batch { layout: layout.clone(), received_bytes: 0, rows, destination })
    }

    /// Finds room for some of `ids`, whose first has no row, and says for how many.
    fn allocate(
        &mut self,
        layout: &Layout,
        ids: &[u64],
        workspace: &mut Workspace,
    ) -> Result<(usize, Destination), Decline> {
        self.prepare_index()?;
        if !self.snapshot.view.lacks(ids[0]) {
            return Err(Decline::DiskFailed("the cache's index cannot be read".into()));
        }
        if self.manifest.common.is_none() {
            self.update_manifest_or_leave_disk(|manifest| manifest.common = Some(layout.clone()))?;
            self.publish_snapshot();
        }
        let is_common = self.manifest.common.as_ref() == Some(layout);
        let preamble = if is_common { Vec::new() } else { preamble(layout) };
        let most = self.index.room().min(PREAMBLES_BYTES / preamble.len().max(1));
        let ids = &ids[..self.count_new(&ids[..ids.len().min(most)])];
        let reserve = |log: &mut Log| log.reserve(ids, preamble.len(), layout.row_bytes());
        let log = self.log.as_mut().filter(|_| self.directory.is_some());
        let mut records = match log.map(reserve).transpose() {
            Err(_) if self.manifest.options.can_do_without_disk() => None,
            records => records?,
        };
        let wanted = records.as_ref().map_or(ids.len(), Reservation::rows);
        // A row that is in the log can do without memory, so no other cache is dropped for it.
        let need = if records.is_some() { Need::Optional } else { Need::Required };
        let space = self.allocate_memory(layout, &preamble, wanted, need, workspace);
        let space = if records.is_some() { space.ok() } else { Some(space?) };
        let rows = space.as_ref().map_or(wanted, |space| space.rows);
        self.log.iter_mut().zip(&mut records).for_each(|(log, it)| log.shorten(it, &ids[..rows]));
        Ok((rows, Destination::New { preamble, space, records }))
    }

    /// Copies the whole of a batch, or the next piece of its one row, to its destination.
    fn write(
        &mut self,
        batch: &mut Batch,
        ids: &[u64],
        bytes: VolatileSlice,
        buffer: &mut Vec<u8>,
    ) {
        let (start, piece_bytes) = (batch.received_bytes, bytes.bytes() / batch.rows);
        batch.received_bytes += bytes.bytes();
        match &mut batch.destination {
            Destination::New { preamble, space, records } => {
                // The client may still change its bytes, so the log takes those that are in memory.
                let (copy, stride) = match space {
                    Some(space) => (self.arena.write(space, start, bytes).into(), space.stride),
                    None => (bytes, piece_bytes),
                };
                let Some((log, room)) = self.log.as_mut().zip(records.as_mut()) else { return };
                let piece = |row| copy.slice(row * stride, piece_bytes);
                let range = start..start + piece_bytes;
                if let Err(reason) = log.write(room, ids, preamble, range, piece, buffer) {
                    log.cancel(room);
                    *records = None;
                    if space.is_none() || !self.manifest.options.can_do_without_disk() {
                        batch.destination = Destination::Declined(reason);
                    }
                }
            }
            Destination::Duplicate { received, .. } => {
                buffer.resize(piece_bytes, 0);
                bytes.copy_to(buffer);
                received.update(buffer, batch.layout.row_bytes());
            }
            Destination::Declined(_) => {}
        }
    }

    /// Lets readers find a batch that is whole.
    fn publish(
        &mut self,
        batch: Batch,
        ids: &[u64],
        scratch: &mut Scratch,
        stored: &mut Stored,
    ) -> Result<(), Refusal> {
        let is_same = match batch.destination {
            Destination::Declined(reason) => {
                return self.decline(reason).map(|reason| stored.decline(ids.len(), reason));
            }
            Destination::Duplicate { stored, received } => stored == received.value,
            Destination::New { preamble, space, records } => {
                // While a row arrived in pieces, another client may have stored the same id.
                let Some(other) = self.digest(ids[0], &batch.layout, scratch)? else {
                    if let Err(reason) = self.insert(ids, space, records) {
                        return self.decline(reason).map(|it| stored.decline(ids.len(), it));
                    }
                    self.counts.add(ids.len(), batch.layout.row_bytes(), !preamble.is_empty());
                    ids.iter().for_each(|&id| self.counts.include(id));
                    self.next_id += ids.len() as u64;
                    stored.added += ids.len() as u64;
                    return Ok(());
                };
                self.log.iter_mut().zip(&records).for_each(|(log, records)| log.cancel(records));
                let in_memory = space.map(|space| self.arena.digest(&space));
                in_memory.or(records.map(|it| it.digest.value)) == Some(other)
            }
        };
        stored.present += u64::from(is_same);
        is_same.then_some(()).ok_or(Refusal::Conflict { id: ids[0] })
    }

    /// Records the rows in the log's extents, and only then in the index.
    fn insert(
        &mut self,
        ids: &[u64],
        space: Option<Space>,
        mut records: Option<Reservation>,
    ) -> Result<(), Decline> {
        let prepared = self.prepare_index();
        if let Some((log, room)) = self.log.as_mut().zip(records.as_ref())
            && let Err(reason) = prepared.clone().and_then(|()| log.commit(room, ids))
        {
            log.cancel(room);
            records = None;
            if space.is_none() || !self.manifest.options.can_do_without_disk() {
                return Err(reason);
            }
        }
        prepared?;
        let Some(space) = space else {
            let places = records.iter().flat_map(Reservation::places);
            return self
                .index
                .insert(ids.iter().copied().zip(places))
                .map(drop)
                .map_err(index_failed);
        };
        self.publish_memory(ids, &space)?;
        if self.log.is_some() && records.is_none() {
            let is_promised = !self.manifest.options.can_do_without_disk();
            let unsaved = ids.iter().filter(|&&id| !(is_promised && self.save_late(id))).count();
            self.counts.unsaved_rows += unsaved as u64;
        }
        Ok(())
    }

    /// Makes sure that the cache takes at least one more id.
    fn prepare_index(&mut self) -> Result<(), Decline> {
        if self.manifest.state == CacheState::ReadOnly {
            return Err(Decline::WritingOff);
        }
        if self.index.room() == 0 {
            self.index.grow(&self.snapshot.account, self.directory.as_ref())?;
            self.publish_snapshot();
        }
        Ok(())
    }

    /// The digest of the row `id`, if it has one that can be read. Another layout is a conflict.
    fn digest(
        &mut self,
        id: u64,
        layout: &Layout,
        scratch: &mut Scratch,
    ) -> Result<Option<u64>, Refusal> {
        let view = &self.snapshot.view;
        let Some(place) = view.place(id) else { return Ok(None) };
        let mut digest = RowDigest::default();
        let mut add = |piece: &[u8]| digest.update(piece, layout.row_bytes());
        let found = match view.read(place) {
            // It may be long, and the network thread may be the one that asks.
            Some(record) if record.encoded_layout != layout.encoded() => {
                return Err(Refusal::Conflict { id });
            }
            Some(record) => Some(layout.clone()).inspect(|_| add(record.bytes)),
            None => view.scan_spilled(id, place, scratch, add),
        };
        match found {
            Some(found) if found == *layout => Ok(Some(digest.value)),
            Some(_) => Err(Refusal::Conflict { id }),
            None => {
                self.mark_lost(id);
                Ok(None)
            }
        }
    }

    /// Passes `reason` on, unless the cache is loading: a load cannot go on without a row.
    fn decline(&self, reason: Decline) -> Result<Decline, Refusal> {
        match self.manifest.state {
            CacheState::Loading => Err(Refusal::Declined { reason, rows: self.counts.rows }),
            _ => Ok(reason),
        }
    }

    /// How many of `ids`, from the first on, have no row and do not repeat. The first has none.
    fn count_new(&self, ids: &[u64]) -> usize {
        let others = ids[1..].iter().take_while(|&&id| self.snapshot.view.lacks(id));
        let absent = ids[..1].iter().chain(others);
        let (mut seen, mut count) = (HashSet::new(), 0);
        for &id in absent {
            // Ids that only rise cannot repeat, and need no set.
            if !seen.is_empty() || count > 0 && id <= ids[count - 1] {
                seen.extend(&ids[seen.len()..count]);
                if !seen.insert(id) {
                    break;
                }
            }
            count += 1;
        }
        count
    }
}
