//! From a row to a Python object.

use ferrow::cache::{ElementType, Row, RowRef};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyMemoryView, PyTuple};

use crate::array::{Dense, Owner};
use crate::format::{ENCLOSING, Elements, Flavour, OBJECT, Reader, Token, malformed};
use crate::{array_pool, gil, imports};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Copy,
    /// A copy of a row that is freed next, so `malloc` has the pages of the one before at hand.
    Move,
    /// Arrays, tensors and `bytes` are read-only, and stay where they are.
    View,
    /// Only NumPy's arrays stay where they are, so that every value keeps its type.
    Receive,
}

pub(crate) fn restore<'py>(py: Python<'py>, row: &Row, mode: Mode) -> PyResult<Bound<'py, PyAny>> {
    match mode {
        Mode::View => restore_from(py, row.borrowed(), &Owner::Row(row.clone()), mode),
        _ => next_value(py, &mut Reader::new(row.borrowed())?, mode, 0),
    }
}

/// Likewise for a row that lies in `owner`.
pub(crate) fn restore_from<'py>(
    py: Python<'py>,
    row: RowRef<'_>,
    owner: &Owner,
    mode: Mode,
) -> PyResult<Bound<'py, PyAny>> {
    let reader = &mut Reader::new(row)?;
    Decoder { py, reader, row: Some(owner), enclosing: Vec::new() }.next(mode, 0)
}

pub(crate) fn next_value<'py>(
    py: Python<'py>,
    reader: &mut Reader<'_>,
    mode: Mode,
    depth: usize,
) -> PyResult<Bound<'py, PyAny>> {
    Decoder { py, reader, row: None, enclosing: Vec::new() }.next(mode, depth)
}

/// The value that starts with `token`, and goes on in `reader`.
pub(crate) fn value_from<'py>(
    py: Python<'py>,
    (token, reader): (Token<'_>, &mut Reader<'_>),
    mode: Mode,
    depth: usize,
) -> PyResult<Bound<'py, PyAny>> {
    Decoder { py, reader, row: None, enclosing: Vec::new() }.value(token, mode, depth)
}

struct Decoder<'a, 'row, 'py> {
    py: Python<'py>,
    reader: &'a mut Reader<'row>,
    /// What a view keeps alive.
    row: Option<&'a Owner>,
    /// The objects that are being read, outermost first. Each is made before its attributes.
    enclosing: Vec<Option<Bound<'py, PyAny>>>,
}

impl<'py> Decoder<'_, '_, 'py> {
    fn next(&mut self, mode: Mode, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let token = self.reader.next(depth)?;
        self.value(token, mode, depth)
    }

    fn value(&mut self, token: Token<'_>, mode: Mode, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, row) = (self.py, self.row);
        let mut next = |mode| self.next(mode, depth + 1);
        let mut items = |length| (0..length).map(|_| next(mode)).collect::<PyResult<Vec<_>>>();
        match token {
            Token::None => Ok(py.None().into_bound(py)),
            Token::Bool(value) => value.into_bound_py_any(py),
            Token::Int(value) => value.into_bound_py_any(py),
            Token::Float(value) => value.into_bound_py_any(py),
            Token::Text(text) => text.into_bound_py_any(py),
            Token::Elements(elements) => match row.filter(|_| {
                mode == Mode::View || (mode, elements.flavour) == (Mode::Receive, Flavour::Array)
            }) {
                Some(row) => view(py, row, &elements),
                None => copy(py, &elements, mode),
            },
            Token::Tuple(length) => Ok(PyTuple::new(py, items(length)?)?.into_any()),
            Token::List(length) => Ok(PyList::new(py, items(length)?)?.into_any()),
            Token::Dict(length) => {
                let dict = PyDict::new(py);
                (0..length).try_for_each(|_| dict.set_item(next(Mode::Copy)?, next(mode)?))?;
                Ok(dict.into_any())
            }
            Token::Adapted => self.adapted(mode, depth + 1),
        }
    }

    fn adapted(&mut self, mode: Mode, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        let Token::Text(kind) = self.reader.next(depth)? else { return Err(malformed()) };
        let is_copied = mode == Mode::Receive
            || mode == Mode::View && !imports::viewable_kinds(py)?.contains(kind)?;
        let mode = if is_copied { Mode::Copy } else { mode };
        if kind == OBJECT {
            return self.object(mode, depth);
        }
        let (details, contents) = (self.next(Mode::Copy, depth)?, self.next(mode, depth)?);
        if kind == ENCLOSING {
            let found = contents.extract().ok().and_then(|at| self.enclosing.iter().nth_back(at));
            return found.cloned().flatten().ok_or_else(malformed);
        }
        imports::put_together(py)?.call1((kind, details, contents))
    }

    fn object(&mut self, mode: Mode, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let position = self.enclosing.len();
        self.enclosing.push(None);
        let details = self.next(mode, depth)?.cast_into::<PyTuple>().map_err(|_| malformed())?;
        let object = imports::make_object(self.py)?.call1(details)?;
        self.enclosing[position] = Some(object.clone());
        imports::fill_object(self.py)?.call1((&object, self.next(mode, depth)?))?;
        self.enclosing.pop();
        Ok(object)
    }
}

/// An array or a tensor, as `flavour` says.
pub(crate) fn array_or_tensor(dense: Dense<'_>, flavour: Flavour) -> PyResult<Bound<'_, PyAny>> {
    if flavour == Flavour::Tensor { dense.into_tensor() } else { Ok(dense.into_array()) }
}

fn copy<'py>(py: Python<'py>, elements: &Elements<'_>, mode: Mode) -> PyResult<Bound<'py, PyAny>> {
    let Elements { flavour, element, ref shape, bytes } = *elements;
    let fill =
        |out: &mut [u8]| gil::detach_if_large(py, bytes.len(), || out.copy_from_slice(bytes));
    if flavour == Flavour::Bytes {
        let fill = |out: &mut [u8]| {
            fill(out);
            Ok(())
        };
        return Ok(PyBytes::new_with(py, bytes.len(), fill)?.into_any());
    }
    let new = if mode == Mode::Move { Dense::empty } else { array_pool::array };
    let mut dense = new(py, element, shape)?;
    fill(dense.bytes_mut());
    match flavour {
        Flavour::Scalar => dense.into_array().get_item(()),
        _ => array_or_tensor(dense, flavour),
    }
}

/// PyTorch has no read-only tensors, so a tensor is shown as an array.
fn view<'py>(py: Python<'py>, row: &Owner, elements: &Elements<'_>) -> PyResult<Bound<'py, PyAny>> {
    let Elements { flavour, element, ref shape, bytes } = *elements;
    if element == ElementType::BF16 {
        return Err(PyTypeError::new_err("NumPy has no bfloat16 to view this row with; use get"));
    }
    let array = || Dense::view(py, (element, shape), (row, bytes)).map(Dense::into_array);
    match flavour {
        Flavour::Array | Flavour::Tensor => array(),
        Flavour::Bytes => Ok(PyMemoryView::from(&array()?)?.into_any()),
        Flavour::Scalar => copy(py, elements, Mode::Copy),
    }
}
