//! From gathered fields to the batches that PyTorch's `default_collate` would make.

use std::ops::Range;

use ferrow::cache::ElementType;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::array::{Block, Dense};
use crate::array_pool::Pool;
use crate::imports;

/// A loop holds fewer batches than this at once, with those that are under way.
const BLOCKS_PER_OUTPUT: usize = 12;

/// The memory of a loader's batches. A block is used again once nothing refers to it any more.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct Buffers {
    allocate: Py<PyAny>,
    /// Locked only under the GIL, and never while Python's code may run.
    pool: Mutex<Pool>,
}

#[pymethods]
impl Buffers {
    /// `allocate` gives a new NumPy array of so many bytes.
    #[new]
    fn new(allocate: Py<PyAny>) -> Self {
        Self { allocate, pool: Mutex::default() }
    }
}

impl Buffers {
    /// A block that nobody else has, for one of a batch's `outputs`.
    pub(super) fn take(&self, py: Python<'_>, bytes: u64, outputs: usize) -> PyResult<Block> {
        let spare = self.pool.lock().take(py, bytes);
        let (size, block) = match spare {
            Some(spare) => spare,
            None => (bytes, Block::of(&self.allocate.bind(py).call1((bytes,))?, bytes)?),
        };
        let limits = (outputs * BLOCKS_PER_OUTPUT, u64::MAX);
        let _oldest = self.pool.lock().keep((size, block.clone_ref(py)), limits);
        Ok(block)
    }
}

/// One array of a batch.
pub(super) struct Output {
    pub(super) element: ElementType,
    /// That of one row, as it lies in memory.
    pub(super) shape: Vec<u64>,
    pub(super) is_image: bool,
    pub(super) channels_last: bool,
}

impl Output {
    pub(super) fn row_bytes(&self) -> usize {
        self.shape.iter().product::<u64>() as usize * self.element.bytes()
    }
}

/// The structure of a batch.
pub(super) enum Node {
    Array(usize),
    /// They are a tuple in a sequence, and a list anywhere else.
    Texts {
        field: usize,
        is_bytes: bool,
        in_sequence: bool,
    },
    List(Vec<Node>),
    Dict(Vec<(Py<PyAny>, Node)>),
    /// A kind of `_rows/kinds.py`, with its details and its contents.
    Adapted(Py<PyAny>, Py<PyAny>, Box<Node>),
}

/// The fields of some rows.
pub(super) struct Fields<'a> {
    pub(super) outputs: &'a [Output],
    pub(super) blocks: &'a [Block],
    /// Row after row, with `texts_per_row` each.
    pub(super) texts: &'a [Vec<u8>],
    pub(super) texts_per_row: usize,
    pub(super) as_tensors: bool,
}

impl Fields<'_> {
    pub(super) fn batch<'py>(
        &self,
        py: Python<'py>,
        node: &Node,
        rows: &Range<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let inside = |node| self.batch(py, node, rows);
        match *node {
            Node::Array(index) => self.array(py, index, rows),
            Node::Texts { field, is_bytes, in_sequence } => {
                let texts = rows.clone().map(|row| &self.texts[row * self.texts_per_row + field]);
                let texts = texts.map(|text| match is_bytes {
                    true => PyBytes::new(py, text).into_any(),
                    false => PyString::new(py, &String::from_utf8_lossy(text)).into_any(),
                });
                Ok(match in_sequence {
                    true => PyTuple::new(py, texts)?.into_any(),
                    false => PyList::new(py, texts)?.into_any(),
                })
            }
            Node::List(ref items) => {
                let items: Vec<_> = items.iter().map(inside).collect::<PyResult<_>>()?;
                Ok(PyList::new(py, items)?.into_any())
            }
            Node::Dict(ref entries) => {
                let dict = PyDict::new(py);
                entries.iter().try_for_each(|(key, node)| dict.set_item(key, inside(node)?))?;
                Ok(dict.into_any())
            }
            Node::Adapted(ref kind, ref details, ref contents) => {
                imports::put_together(py)?.call1((kind, details, inside(contents)?))
            }
        }
    }

    fn array<'py>(
        &self,
        py: Python<'py>,
        index: usize,
        rows: &Range<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let output = &self.outputs[index];
        let shape = [&[rows.len() as u64], &output.shape[..]].concat();
        let place = (&self.blocks[index], rows.start * output.row_bytes());
        let dense = Dense::within(py, place, output.element, &shape)?;
        match (self.as_tensors, output.channels_last) {
            (false, _) => Ok(dense.into_array()),
            (true, false) => dense.into_tensor(),
            (true, true) => dense.into_tensor()?.call_method1(intern!(py, "permute"), (0, 3, 1, 2)),
        }
    }
}
