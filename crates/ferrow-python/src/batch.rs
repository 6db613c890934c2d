//! Many rows in one call. Rows that are one array each never become Python objects.

use ferrow::cache::{ElementType, Error, Layout, Rejection, Row, Stored};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::array::Dense;
use crate::capture::{capture, plain};
use crate::errors::{Failure, UnsupportedRow};
use crate::format::{Flavour, only_column};
use crate::gil::call_client;
use crate::handles::Handle;
use crate::imports;
use crate::stack::{Batch, stack};

/// Rows that had to be copied are put once they take this much.
const PUT_BYTES: usize = 16 << 20;
/// Between such amounts of reading, Ctrl-C gets its turn.
const READ_BYTES: usize = 256 << 20;

pub(crate) fn get<'py>(
    py: Python<'py>,
    handle: &mut Handle,
    ids: &[u64],
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    if ids.is_empty() && handle.expected.is_none() {
        handle.expected = call_client(py, || handle.cache.stat())?.layout;
    }
    if let Some(batch) = get_as_expected(py, handle, ids, out)? {
        return Ok(batch);
    }
    let rows = call_client(py, || handle.cache.get_many(ids))?.into_iter().zip(ids);
    let rows = rows.map(|(row, &id)| row.ok_or_else(|| PyKeyError::new_err(id)));
    let rows: Vec<Row> = rows.collect::<PyResult<_>>()?;
    let Some(first) = rows.first() else {
        return Ok(Dense::empty(py, ElementType::F64, &[0])?.into_array());
    };
    handle.expected = Some(first.layout().clone());
    stack(py, (ids, &rows), out)
}

/// Copies each row straight to its place, on the guess that they are arrays like the last ones.
fn get_as_expected<'py>(
    py: Python<'py>,
    Handle { cache, expected }: &mut Handle,
    ids: &[u64],
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let Some(layout) = expected else { return Ok(None) };
    let Some(column) = only_column(layout) else { return Ok(None) };
    let (flavour, row_bytes) = (Flavour::of(column), layout.row_bytes());
    let batch = (flavour != Flavour::Bytes)
        .then(|| Batch::new(py, ids.len(), (column.element(), column.shape()), out));
    let Some(Ok(mut batch)) = batch else { return Ok(None) };

    let mut space = batch.dense.bytes_mut();
    for ids in ids.chunks((READ_BYTES / row_bytes.max(1)).max(1)) {
        let part = space.split_off_mut(..ids.len() * row_bytes).expect("it was made for them");
        match call_client(py, || cache.gather_rows(ids, layout, part)) {
            Err(Failure::Cache(Error::Rejected { reason: Rejection::Layout(..), .. })) => {
                return Ok(None);
            }
            copied => copied?,
        }
        py.check_signals()?;
    }
    batch.finish(flavour).map(Some)
}

/// Returns at the first put of which a row is declined.
pub(crate) fn put(handle: &mut Handle, ids: &[u64], rows: &Bound<'_, PyAny>) -> PyResult<Stored> {
    let (py, cache) = (rows.py(), &mut handle.cache);
    let rows = &imports::rows_of(py)?.call1((rows, ids.len()))?;
    if let Some((flavour @ (Flavour::Array | Flavour::Tensor), dense)) = plain(rows)? {
        let layout = Layout::new([flavour.column(dense.element(), &dense.shape()[1..])])
            .map_err(|error| UnsupportedRow::new_err(error.to_string()))?;
        let bytes = dense.bytes();
        return Ok(call_client(py, || cache.put_rows(ids, &layout, bytes))?);
    }

    let (mut pending, mut pending_bytes, mut stored) = (Vec::new(), 0, Stored::default());
    for (position, &id) in ids.iter().enumerate() {
        let row = capture(&rows.get_item(position)?)?;
        pending_bytes += size_of::<Row>() + row.bytes().len();
        pending.push((id, row));
        if pending_bytes >= PUT_BYTES || position + 1 == ids.len() {
            let borrowed: Vec<_> = pending.iter().map(|(id, row)| (*id, row.borrowed())).collect();
            stored = call_client(py, || cache.put_batch(&borrowed))?;
            if stored.declined > 0 {
                break;
            }
            (pending, pending_bytes) = (Vec::new(), 0);
            py.check_signals()?;
        }
    }
    Ok(stored)
}
