//! The steps by which `ferrow.cached` fills a cache, with each row computed by one process.

use std::path::PathBuf;
use std::time::Duration;

use ferrow::cache::{Claim, Column, Error, Layout, Row};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};

use crate::cache::Cache;
use crate::capture::capture;
use crate::errors::{UnsupportedRow, exception};
use crate::restore::{Mode, restore};

/// A copy of a row, as the cache stores it.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct PackedRow(pub(crate) Row);

#[pymethods]
impl PackedRow {
    #[new]
    fn new(row: &Bound<'_, PyAny>) -> PyResult<Self> {
        capture(row).map(Self)
    }

    /// The row as a reader of the cache would get it.
    fn unpack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        restore(py, &self.0, Mode::Move)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let columns = self.0.columns().map(|(it, bytes)| {
            (it.name(), it.element().to_string(), it.shape(), PyBytes::new(py, bytes))
        });
        let unpickle = py.import("ferrow._native")?.getattr("unpickle_row")?;
        (unpickle, (Vec::from_iter(columns),)).into_pyobject(py)
    }
}

/// A packed row, from the name, the type, the shape and the bytes of each column.
#[pyfunction]
pub(crate) fn unpickle_row(
    columns: Vec<(String, String, Vec<u64>, Bound<'_, PyBytes>)>,
) -> PyResult<PackedRow> {
    let make = || -> Result<Row, Error> {
        let layout = columns
            .iter()
            .map(|(name, element, shape, _)| Ok(Column::new(name, element.parse()?, &shape[..])));
        let layout = Layout::new(layout.collect::<Result<Vec<_>, Error>>()?)?;
        Row::new(&layout, &Vec::from_iter(columns.iter().map(|it| it.3.as_bytes())))
    };
    make().map(PackedRow).map_err(|error| exception(&error))
}

/// A private copy of each row, and the positions of those that are missing and left `None`.
#[pyfunction]
#[pyo3(signature = (cache, ids, *, without_server=false))]
pub(crate) fn read_rows<'py>(
    py: Python<'py>,
    cache: &Cache,
    ids: Vec<u64>,
    without_server: bool,
) -> PyResult<(Bound<'py, PyList>, Vec<usize>)> {
    let mut found = Vec::new();
    if !without_server || cache.handles.is_open(py) {
        found = cache.call(py, |cache| match without_server && !cache.is_local() {
            true => Ok(Vec::new()),
            false => cache.get_many(&ids),
        })?;
    }
    found.resize(ids.len(), None);
    let (rows, mut missing) = (PyList::empty(py), Vec::new());
    for (position, row) in found.into_iter().enumerate() {
        let row = match row.map(|row| restore(py, &row, Mode::Copy)).transpose() {
            // It holds a class that this process will know once it has computed such a row.
            Err(error) if error.is_instance_of::<UnsupportedRow>(py) => None,
            row => row?,
        };
        missing.extend(row.is_none().then_some(position));
        rows.append(row)?;
    }
    Ok((rows, missing))
}

/// The ids that are the caller's to compute, those that others compute, and those that are there.
#[pyfunction]
pub(crate) fn claim_rows(py: Python<'_>, cache: &Cache, ids: Vec<u64>) -> PyResult<[Vec<u64>; 3]> {
    let Claim { mine, taken, present, .. } = cache.call(py, |cache| cache.await_claim(&ids))?;
    Ok([mine, taken, present])
}

/// Lets others take over rows that the caller has claimed.
#[pyfunction]
pub(crate) fn release_rows(py: Python<'_>, cache: &Cache, ids: Vec<u64>) -> PyResult<()> {
    cache.call(py, |cache| cache.release(&ids))
}

/// Stores rows that took `seconds` to compute, and returns their ids.
#[pyfunction]
pub(crate) fn store_rows(
    py: Python<'_>,
    cache: &Cache,
    ids: Vec<u64>,
    rows: Vec<Py<PackedRow>>,
    seconds: f64,
) -> PyResult<Vec<u64>> {
    let rows: Vec<_> =
        ids.iter().zip(&rows).map(|(&id, row)| (id, row.get().0.borrowed())).collect();
    let stored = cache.call(py, |cache| {
        let time = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        cache.report_compute_time(rows.len() as u64, time);
        cache.put_batch(&rows)
    })?;
    cache.check(stored).map(|()| ids)
}

/// Tells `ferrow cache list` that this program fills the cache, and how many rows it can get.
#[pyfunction]
pub(crate) fn describe(py: Python<'_>, cache: &Cache, total_rows: u64) -> PyResult<()> {
    // Its arguments may hold secrets, and so may the text after `-c`.
    let arguments: Vec<PathBuf> = py.import("sys")?.getattr("argv")?.extract()?;
    let script = arguments.first().and_then(|it| it.file_name()).map(|it| it.to_string_lossy());
    let program = script.filter(|it| !it.starts_with('-')).unwrap_or("python".into());
    cache.call(py, |cache| cache.describe(&program, Some(total_rows)))
}
