//! The order of an epoch, usual or local.

use ferrow::cache::Owner;
use pyo3::prelude::*;

use crate::cache::Cache;
use crate::ids::{self, Purpose};

/// One rank's rows, from the position `start` of the order that all ranks share.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct Schedule(pub(super) ferrow_loader::Schedule);

#[pymethods]
impl Schedule {
    #[new]
    fn new(
        rows: u64,
        shuffle: bool,
        seed: u64,
        epoch: u64,
        start: u64,
        rank: u64,
        ranks: u64,
    ) -> Self {
        Self(ferrow_loader::Schedule {
            rows,
            shuffle,
            seed,
            epoch,
            start,
            rank,
            ranks,
            chosen: None,
        })
    }

    /// The rows of the turns from `first` to before `end`.
    fn rows(&self, first: u64, end: u64) -> Vec<u64> {
        self.0.rows(first..end)
    }

    /// The seeds of their augmentations.
    fn seeds(&self, first: u64, end: u64) -> Vec<u64> {
        (first..end).map(|turn| self.0.seed_at(turn)).collect()
    }
}

/// Has each rank read mostly the rows that its own node holds.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct LocalOrder(ferrow_loader::LocalOrder);

#[pymethods]
impl LocalOrder {
    #[new]
    fn new(
        py: Python<'_>,
        rows: u64,
        ids: Option<&Bound<'_, PyAny>>,
        members: Vec<(u64, u32)>,
        homes: Vec<Option<u64>>,
    ) -> PyResult<Self> {
        let ids = ids.map(|ids| ids::many(ids, Purpose::Reading)).transpose()?;
        let ids = (0..rows).map(|row| ids.as_ref().map_or(row, |ids| ids[row as usize]));
        let members = Vec::from_iter(members.into_iter().map(|it| Owner::new(it.0, it.1)));
        Ok(Self(py.detach(|| ferrow_loader::LocalOrder::new(ids, &members, &homes))))
    }

    fn apply(&self, py: Python<'_>, usual: &Schedule) -> Schedule {
        Schedule(py.detach(|| self.0.apply(&usual.0)))
    }
}

/// The identity and the weight of each server that owns rows of `cache`, and whether it is local.
#[pyfunction]
pub(crate) fn pool_members(py: Python<'_>, cache: &Cache) -> PyResult<Vec<(u64, u32, bool)>> {
    let members = cache.call(py, |it| it.owners())?;
    Ok(members.into_iter().map(|(it, is_local)| (it.identity, it.weight, is_local)).collect())
}
