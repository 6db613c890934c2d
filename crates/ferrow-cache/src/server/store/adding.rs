//! Storing rows that have arrived whole.

use std::borrow::Cow;
use std::collections::HashSet;

use super::arena::Space;
use super::{Store, Workspace, mismatch};
use crate::format::spilled::Scratch;
use crate::format::view::preamble;
use crate::protocol::Refusal;
use crate::server::budget::Need;
use crate::server::disk::Extent;
use crate::{CacheState, Decline, Layout, Stored};

/// The most that the preambles of rows which are written together take.
const PREAMBLES_BYTES: usize = 1 << 20;

impl Store {
    /// Stores rows of one layout that lie end to end in `bytes`. Without ids they get the next ones.
    pub(crate) fn put(
        &mut self,
        layout: &Layout,
        (rows, ids): (usize, Option<&[u64]>),
        bytes: &[u8],
        workspace: &mut Workspace,
        stored: &mut Stored,
    ) -> Result<(), Refusal> {
        self.admit(layout)?;
        let all = self.or_next_ids(ids, rows);
        let (mut left, mut bytes) = (&all[..], bytes);
        while let Some(&id) = left.first() {
            let fresh = if ids.is_some() { self.count_fresh(left) } else { left.len() };
            let done = if fresh == 0 {
                let mut rest = Some(&bytes[..layout.row_bytes()]);
                let compare = |piece: &[u8]| rest = rest.and_then(|it| it.strip_prefix(piece));
                let is_present = self.has_row(id, layout, &mut workspace.scratch, compare)?;
                if is_present && rest.is_none() {
                    return Err(Refusal::Conflict { id });
                }
                stored.present += u64::from(is_present);
                usize::from(is_present)
            } else {
                self.add_or_decline(layout, &left[..fresh], bytes, workspace, stored)?
            };
            (left, bytes) = (&left[done..], &bytes[done * layout.row_bytes()..]);
        }
        Ok(())
    }

    /// The ids that rows came with, or else the load's next ones.
    pub(super) fn or_next_ids<'a>(&self, ids: Option<&'a [u64]>, rows: usize) -> Cow<'a, [u64]> {
        ids.map_or_else(|| (self.manifest.loaded_rows..).take(rows).collect(), Cow::Borrowed)
    }

    /// Checks that rows of `layout` are of the kind that this cache takes.
    pub(super) fn admit(&self, layout: &Layout) -> Result<(), Refusal> {
        match (self.manifest.state, &self.manifest.schema) {
            (CacheState::Ready, _) => Err(Refusal::WrongKind { assigns_ids: true }),
            (_, Some(schema)) if !schema.admits(layout) => {
                Err(mismatch(format!("a row of {layout} does not fit {schema}")))
            }
            _ => Ok(()),
        }
    }

    /// Whether `id` has a row that can be read, whose bytes `visit` is shown piece by piece. One
    /// of another layout is a conflict.
    pub(super) fn has_row(
        &mut self,
        id: u64,
        layout: &Layout,
        scratch: &mut Scratch,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<bool, Refusal> {
        let view = &self.snapshot.view;
        let Some(place) = view.place(id) else { return Ok(false) };
        let found = match view.read(place) {
            Some(record) => {
                visit(record.bytes);
                Some(view.layout_of(&record)?.into_owned())
            }
            None => view.scan_spilled(id, place, scratch, visit),
        };
        match found {
            Some(found) if found == *layout => Ok(true),
            Some(_) => Err(Refusal::Conflict { id }),
            None => {
                self.verify(id, scratch);
                Ok(false)
            }
        }
    }

    /// Makes room in the index, and returns what is to stand before each row of `layout`.
    pub(super) fn prepare_for(&mut self, layout: &Layout) -> Result<Vec<u8>, Decline> {
        if self.manifest.state == CacheState::ReadOnly {
            return Err(Decline::WritingOff);
        }
        if self.table.writer.is_full() {
            self.table.grow(&self.snapshot.account, self.directory.as_ref())?;
            self.show_snapshot();
        }
        if self.manifest.common.is_none() {
            self.amend(|manifest| manifest.common = Some(layout.clone()))?;
            self.show_snapshot();
        }
        Ok(if self.manifest.common.as_ref() == Some(layout) { vec![] } else { preamble(layout) })
    }

    /// A row that is in the log can do without memory, so no other cache is dropped for it.
    pub(super) fn need_of_memory(&self) -> Need {
        if self.log.is_some() { Need::Optional } else { Need::Pressing }
    }

    /// Finds memory for at least one of `wanted` rows, and shows readers any new segment.
    pub(super) fn reserve(
        &mut self,
        (layout, preamble): (&Layout, &[u8]),
        wanted: usize,
        node: usize,
        need: Need,
    ) -> Result<Space, Decline> {
        let space = self.arena.reserve(layout, preamble, wanted, node, need);
        if self.arena.segments().len() > self.snapshot.segments.len() {
            self.show_snapshot();
        }
        space
    }

    /// Copies some of the rows to memory, makes readers find them there, and says how many.
    fn keep(
        &mut self,
        (layout, preamble): (&Layout, &[u8]),
        ids: &[u64],
        bytes: &[u8],
        node: usize,
        need: Need,
    ) -> Result<usize, Decline> {
        let space = self.reserve((layout, preamble), ids.len(), node, need)?;
        self.arena.fill(&space, preamble, layout.row_bytes(), bytes);
        self.enter(&ids[..space.rows], &space);
        Ok(space.rows)
    }

    /// Makes readers find the rows that fill `space`.
    pub(super) fn enter(&mut self, ids: &[u64], space: &Space) {
        let place = |row: usize| space.place.after(row * space.stride);
        // A reader would seldom come in time to notice.
        debug_assert!(
            self.snapshot.view.read(place(ids.len() - 1)).is_some(),
            "a row is not whole"
        );
        for (row, &id) in ids.iter().enumerate() {
            self.table.writer.insert(id, place(row).0);
        }
        self.tally.keep_on(space.node, ids.len());
        if !space.place.has_preamble() {
            self.tally.sequence.extend(ids, space.place, space.stride);
        }
    }

    /// Counts rows that readers can now find.
    pub(super) fn count(
        &mut self,
        ids: &[u64],
        layout: &Layout,
        preamble: &[u8],
        stored: &mut Stored,
    ) {
        self.tally.add(ids.len(), layout.row_bytes(), !preamble.is_empty());
        ids.iter().for_each(|&id| self.tally.include(id));
        stored.added += ids.len() as u64;
        if self.manifest.state == CacheState::Loading {
            self.manifest.loaded_rows += ids.len() as u64;
        }
    }

    /// A load is whole or absent, so it cannot go on without a row.
    pub(super) fn decline(
        &self,
        rows: usize,
        reason: Decline,
        stored: &mut Stored,
    ) -> Result<(), Refusal> {
        if self.manifest.state == CacheState::Loading {
            return Err(Refusal::Declined { reason, rows: self.tally.rows });
        }
        stored.decline(rows, reason);
        Ok(())
    }

    /// How many of `ids`, from the first on, have no row and do not repeat.
    pub(super) fn count_fresh(&self, ids: &[u64]) -> usize {
        let absent = ids.iter().take_while(|&&id| self.snapshot.view.place(id).is_none());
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

    /// Deals with all of `ids`, which have no rows, and says how many that was.
    fn add_or_decline(
        &mut self,
        layout: &Layout,
        ids: &[u64],
        bytes: &[u8],
        workspace: &mut Workspace,
        stored: &mut Stored,
    ) -> Result<usize, Refusal> {
        let mut done = 0;
        while done < ids.len() {
            match self.add(
                layout,
                &ids[done..],
                &bytes[done * layout.row_bytes()..],
                workspace,
                stored,
            ) {
                Ok(added) => done += added,
                Err(reason) => {
                    return self.decline(ids.len() - done, reason, stored).map(|()| ids.len());
                }
            }
        }
        Ok(done)
    }

    /// Stores at least the first of `ids`, and says how many.
    fn add(
        &mut self,
        layout: &Layout,
        ids: &[u64],
        bytes: &[u8],
        workspace: &mut Workspace,
        stored: &mut Stored,
    ) -> Result<usize, Decline> {
        let preamble = &self.prepare_for(layout)?;
        let most = self.table.writer.room().min(PREAMBLES_BYTES / preamble.len().max(1));
        let (ids, row_bytes) = (&ids[..ids.len().min(most)], layout.row_bytes());
        let need = self.need_of_memory();
        let keep = |store: &mut Self, rows: std::ops::Range<usize>| {
            let bytes = &bytes[rows.start * row_bytes..];
            store.keep((layout, preamble), &ids[rows], bytes, workspace.node, need)
        };
        let added = if let Some(log) = &mut self.log {
            let bytes = &bytes[..ids.len() * row_bytes];
            let extents = log.append(ids, preamble, bytes, &mut workspace.records)?;
            let (written, mut kept) = (extents.iter().map(|it| it.rows as usize).sum(), 0);
            while kept < written
                && let Ok(rows) = keep(self, kept..written)
            {
                kept += rows;
            }
            for (id, place) in extents.into_iter().flat_map(Extent::places).skip(kept) {
                self.table.writer.insert(id, place.0);
            }
            written
        } else {
            keep(self, 0..ids.len())?
        };
        self.count(&ids[..added], layout, preamble, stored);
        Ok(added)
    }
}
