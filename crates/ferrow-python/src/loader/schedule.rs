//! The order of an epoch, for the batches that Python makes.

use pyo3::prelude::*;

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
        Self(ferrow_loader::Schedule { rows, shuffle, seed, epoch, start, rank, ranks })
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
