//! Sizes and hashes of rows, for telling whether a data set fits or has changed.

use ferrow::cache::Layout;
use pyo3::prelude::*;

use crate::capture::Captured;

/// The most that the index takes for a row.
const INDEX_BYTES: usize = 43;

/// About what a row costs in a cache, with its share of the index.
#[pyfunction]
pub(crate) fn row_bytes(row: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(Captured::new(row, Layout::MAX_ROW_BYTES)?.layout()?.row_bytes() + INDEX_BYTES)
}

/// A hash of a row's types, shapes and bytes. Rows that are stored alike have the same.
#[pyfunction]
pub(crate) fn row_digest(row: &Bound<'_, PyAny>) -> PyResult<[u8; 32]> {
    let captured = Captured::new(row, usize::MAX)?;
    let mut hasher = blake3::Hasher::new();
    captured.columns.iter().for_each(|column| _ = hasher.update(column.to_string().as_bytes()));
    captured.with_bytes(|columns| columns.iter().for_each(|bytes| _ = hasher.update(bytes)));
    Ok(hasher.finalize().into())
}
