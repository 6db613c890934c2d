//! From several rows to one batch, field by field.

use ferrow::cache::{ElementType, Row};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::array::Dense;
use crate::capture::{Step, field_name};
use crate::format::{Elements, Flavour, Reader, Token};
use crate::restore::{Mode, array_or_tensor, next_value, value_from};
use crate::{array_pool, gil, imports};

/// Stacks `rows`, of which there is at least one, and whose ids are `ids`.
///
/// Arrays, tensors and numbers become one array, and tuples and dicts are stacked field by field.
/// Anything else becomes a list.
pub(crate) fn stack<'py>(
    py: Python<'py>,
    (ids, rows): (&[u64], &[Row]),
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let readers = rows.iter().map(|row| Reader::new(row.borrowed())).collect::<PyResult<_>>()?;
    Stack { py, ids, readers, path: Vec::new() }.field(out, 0)
}

/// Reads all the rows in step.
struct Stack<'a, 'py> {
    py: Python<'py>,
    ids: &'a [u64],
    readers: Vec<Reader<'a>>,
    path: Vec<Step<'py>>,
}

impl<'a, 'py> Stack<'a, 'py> {
    fn field(
        &mut self,
        out: Option<&Bound<'py, PyAny>>,
        depth: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let tokens = self.readers.iter_mut().map(|reader| reader.next(depth));
        let tokens: Vec<Token<'a>> = tokens.collect::<PyResult<_>>()?;
        match tokens[0] {
            Token::Elements(ref first) if first.flavour != Flavour::Bytes => {
                self.check_same_type(&tokens)?;
                self.elements(first, &tokens, out)
            }
            _ if out.is_some() => {
                Err(PyTypeError::new_err("out is only for rows that are one array or tensor each"))
            }
            Token::Tuple(length) => {
                self.check_same_type(&tokens)?;
                let fields = (0..length).map(|index| self.inside(Step::Index(index), depth));
                let fields: Vec<_> = fields.collect::<PyResult<_>>()?;
                Ok(PyTuple::new(self.py, fields)?.into_any())
            }
            Token::Dict(length) => {
                self.check_same_type(&tokens)?;
                let dict = PyDict::new(self.py);
                for _ in 0..length {
                    let key = self.common(depth)?;
                    dict.set_item(&key, self.inside(Step::Key(key.clone()), depth)?)?;
                }
                Ok(dict.into_any())
            }
            Token::Adapted if tokens.iter().all(|it| matches!(it, Token::Adapted)) => {
                self.adapted(depth)
            }
            _ => self.list(tokens, depth),
        }
    }

    fn inside(&mut self, step: Step<'py>, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        self.path.push(step);
        self.field(None, depth + 1).inspect(|_| _ = self.path.pop())
    }

    fn elements(
        &self,
        first: &Elements<'_>,
        tokens: &[Token<'_>],
        out: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut batch = Batch::new(self.py, tokens.len(), (first.element, &first.shape), out)?;
        let mut space = batch.dense.bytes_mut();
        gil::detach_if_large(self.py, space.len(), || {
            for token in tokens {
                if let Token::Elements(Elements { bytes, .. }) = token {
                    let row = space.split_off_mut(..bytes.len()).expect("the rows are alike");
                    row.copy_from_slice(bytes);
                }
            }
        });
        batch.finish(first.flavour)
    }

    fn adapted(&mut self, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let start = self.readers.clone();
        let kind = next_value(self.py, &mut self.readers[0].clone(), Mode::Copy, depth + 1)?;
        if !imports::stackable_kinds(self.py)?.contains(kind)? {
            return self.list(start.iter().map(|_| Token::Adapted).collect(), depth);
        }
        let parts = (self.common(depth)?, self.common(depth)?, self.field(None, depth + 1)?);
        imports::put_together(self.py)?.call1(parts)
    }

    fn list(&mut self, tokens: Vec<Token<'_>>, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let has_floats = tokens.iter().any(|token| matches!(token, Token::Float(_)));
        let are_numbers = tokens.iter().all(|token| match token {
            Token::Int(value) if has_floats => value.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS,
            _ => matches!(token, Token::Bool(_) | Token::Int(_) | Token::Float(_)),
        });
        let values = tokens.into_iter().zip(&mut self.readers);
        let values = values.map(|start| value_from(self.py, start, Mode::Copy, depth));
        let list = PyList::new(self.py, values.collect::<PyResult<Vec<_>>>()?)?.into_any();
        if are_numbers { imports::as_array(self.py)?.call1((list,)) } else { Ok(list) }
    }

    /// The next value, which must be the same in every row.
    fn common(&mut self, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let first = next_value(self.py, &mut self.readers[0], Mode::Copy, depth + 1)?;
        for position in 1..self.readers.len() {
            let other = next_value(self.py, &mut self.readers[position], Mode::Copy, depth + 1)?;
            if !other.eq(&first)? {
                return Err(self.mismatch(position, [first, other].map(|it| format!("has {it:?}"))));
            }
        }
        Ok(first)
    }

    fn check_same_type(&self, tokens: &[Token<'_>]) -> PyResult<()> {
        let is_like_first = |token: &Token<'_>| match (&tokens[0], token) {
            (Token::Elements(a), Token::Elements(b)) => {
                (a.flavour, a.element, &a.shape) == (b.flavour, b.element, &b.shape)
            }
            (Token::Tuple(a), Token::Tuple(b)) | (Token::Dict(a), Token::Dict(b)) => a == b,
            _ => false,
        };
        match tokens.iter().position(|token| !is_like_first(token)) {
            Some(at) => Err(self.mismatch(at, [&tokens[0], &tokens[at]].map(describe))),
            None => Ok(()),
        }
    }

    fn mismatch(&self, position: usize, [first, other]: [String; 2]) -> PyErr {
        let (field, first_id, other_id) = (field_name(&self.path), self.ids[0], self.ids[position]);
        PyValueError::new_err(format!(
            "cannot stack {field}: it {first} for id {first_id}, and {other} for id {other_id}; \
             use get for each"
        ))
    }
}

fn describe(token: &Token<'_>) -> String {
    match token {
        Token::Elements(Elements { flavour: Flavour::Bytes, .. }) => "is bytes".into(),
        Token::Elements(Elements { flavour, element, shape, .. }) => {
            let tensor = if *flavour == Flavour::Tensor { "a tensor of " } else { "" };
            format!("is {tensor}{element}{shape:?}")
        }
        Token::Tuple(length) => format!("is a tuple of {length}"),
        Token::Dict(length) => format!("is a dict of {length}"),
        Token::None => "is None".into(),
        _ => "is of another type".into(),
    }
}

/// The array that rows are copied into: the caller's, or a new one.
pub(crate) struct Batch<'a, 'py> {
    pub(crate) dense: Dense<'py>,
    out: Option<&'a Bound<'py, PyAny>>,
}

impl<'a, 'py> Batch<'a, 'py> {
    pub(crate) fn new(
        py: Python<'py>,
        rows: usize,
        (element, row_shape): (ElementType, &[u64]),
        out: Option<&'a Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        let shape = [&[rows as u64], row_shape].concat();
        let dense = match out {
            Some(out) => Dense::of_destination(out, element, &shape),
            None => array_pool::array(py, element, &shape),
        };
        dense.map(|dense| Self { dense, out })
    }

    pub(crate) fn finish(self, flavour: Flavour) -> PyResult<Bound<'py, PyAny>> {
        self.out.map_or_else(|| array_or_tensor(self.dense, flavour), |out| Ok(out.clone()))
    }
}
