//! What a cache should hold.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, ensure};
use ferrow::cache::{Cache, Column, ElementType, Error, Layout, Row, RowRef, Stored};
use ferrow_testkit::pattern;

pub(crate) const IDS: Range<u64> = 0..200;

/// Decides the row of every id. No two caches have the same, even under one name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Contents(pub(crate) u64);

impl Contents {
    /// Most rows are alike. Others are empty, travel in place, or are put in pieces.
    pub(crate) fn row(self, id: u64) -> Row {
        let seed = self.0.wrapping_add(id);
        let bytes = match seed % 100 {
            0 => 1_100_000,
            1..5 => 40_000,
            5..15 => id * 7 % 300,
            15..17 => 0,
            _ => 784,
        };
        let layout =
            Layout::new([Column::new("x", ElementType::U8, [bytes])]).expect("it is small");
        Row::new(&layout, &[&pattern(seed, bytes as usize)]).expect("it has that size")
    }

    pub(crate) fn check(self, id: u64, found: RowRef<'_>) -> Result<()> {
        ensure!(found == self.row(id).borrowed(), "row {id} has wrong bytes");
        Ok(())
    }

    pub(crate) fn put(self, cache: &Cache, ids: &[u64]) -> Result<Stored, Error> {
        let rows = Vec::from_iter(ids.iter().map(|&id| self.row(id)));
        cache.put_batch(&Vec::from_iter(ids.iter().copied().zip(rows.iter().map(Row::borrowed))))
    }
}

pub(super) struct Model {
    pub(super) contents: Contents,
    pub(super) is_loaded: bool,
    pub(super) spills: bool,
    /// The rows that must be there, and those that a fault may have left either way.
    pub(super) present: BTreeSet<u64>,
    pub(super) unsure: BTreeSet<u64>,
    /// The rows that must outlive a power cut, and the files' lengths when they were flushed.
    pub(super) flushed: (BTreeSet<u64>, [u64; 2]),
    /// Which client has claimed each row.
    pub(super) claims: BTreeMap<u64, usize>,
    /// Each client's.
    pub(super) handles: Vec<Cache>,
}

impl Model {
    pub(super) fn put(&mut self, client: usize, ids: &[u64]) -> Result<()> {
        let stored = self.contents.put(&self.handles[client], ids)?;
        let added = self.add(ids);
        let due = (added, ids.len() as u64 - added, 0);
        ensure!((stored.added, stored.present, stored.declined) == due, "{stored:?}, not {due:?}");
        Ok(())
    }

    /// Says how many were new.
    pub(super) fn add(&mut self, ids: &[u64]) -> u64 {
        self.claims.retain(|id, _| !ids.contains(id));
        ids.iter().filter(|&&id| self.present.insert(id)).count() as u64
    }

    /// Settles those of `ids` that were unsure.
    pub(super) fn fetch(&mut self, client: usize, ids: &[u64]) -> Result<Vec<Option<Row>>> {
        let rows = self.handles[client].get_many(ids)?;
        ensure!(rows.len() == ids.len(), "{} rows came for {} ids", rows.len(), ids.len());
        for (&id, row) in ids.iter().zip(&rows) {
            row.iter().try_for_each(|row| self.contents.check(id, row.borrowed()))?;
            if self.unsure.remove(&id) && row.is_some() {
                self.present.insert(id);
            }
            let state = if row.is_some() { "there, and was never put" } else { "missing" };
            ensure!(row.is_some() == self.present.contains(&id), "row {id} is {state}");
        }
        Ok(rows)
    }

    pub(super) fn gather(&mut self, client: usize, ids: &[u64]) -> Result<()> {
        let ids = Vec::from_iter(ids.iter().copied().filter(|id| self.present.contains(id)));
        let due =
            Vec::from_iter(ids.iter().map(|&id| self.contents.row(id).bytes().to_vec())).concat();
        let mut found = vec![0; due.len()];
        self.handles[client].gather(&ids, &mut found)?;
        ensure!(found == due, "a gather has wrong bytes");
        Ok(())
    }

    pub(super) fn claim(&mut self, client: usize, ids: &[u64]) -> Result<()> {
        let ids = BTreeSet::from_iter(
            ids.iter().filter(|id| self.claims.get(id) != Some(&client)).copied(),
        );
        let claim = self.handles[client].claim(&Vec::from_iter(ids.clone()))?;
        let (present, missing): (Vec<_>, Vec<_>) =
            ids.iter().partition(|id| self.present.contains(id));
        let (taken, mine): (Vec<_>, Vec<_>) =
            missing.iter().partition(|id| self.claims.contains_key(id));
        ensure!(
            [&claim.mine, &claim.taken, &claim.present] == [&mine, &taken, &present],
            "{claim:?}, where {mine:?} are free and {taken:?} taken"
        );
        self.claims.extend(mine.into_iter().map(|id| (id, client)));
        Ok(())
    }

    pub(super) fn release(&mut self, client: usize, ids: &[u64]) -> Result<()> {
        self.claims.retain(|id, holder| *holder != client || !ids.contains(id));
        Ok(self.handles[client].release(ids)?)
    }

    /// Offers other bytes for a row that is there.
    pub(super) fn contradict(&mut self, client: usize, id: u64) -> Result<()> {
        let other = Contents(self.contents.0.wrapping_add(1));
        let outcome = other.put(&self.handles[client], &[id]);
        let is_refused = matches!(outcome, Err(Error::Conflict { .. }));
        let is_same = self.contents.row(id) == other.row(id);
        ensure!(is_refused != is_same, "other bytes for row {id} met with {outcome:?}");
        Ok(())
    }
}
