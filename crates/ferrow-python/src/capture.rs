//! From a Python object to a row.

use std::cell::RefCell;
use std::collections::HashSet;
use std::mem;

use ferrow::cache::{Column, ElementType, Layout, Row};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::array::Dense;
use crate::errors::{UnsupportedRow, exception};
use crate::format::{ENCLOSING, Elements, Flavour, MAX_DEPTH, OBJECT, Token, Writer};
use crate::{gil, imports};

/// A row whose arrays are still Python's.
pub(crate) struct Captured<'py> {
    py: Python<'py>,
    pub(crate) columns: Vec<Column>,
    held: Vec<ColumnData<'py>>,
    outline: Option<Vec<u8>>,
}

/// What a column's bytes belong to.
enum ColumnData<'py> {
    Dense(Dense<'py>),
    Bytes(Bound<'py, PyBytes>),
}

impl ColumnData<'_> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Dense(dense) => dense.bytes(),
            Self::Bytes(bytes) => bytes.as_bytes(),
        }
    }
}

impl<'py> Captured<'py> {
    /// Refuses `row` as soon as it takes more than `max_bytes`.
    pub(crate) fn new(row: &Bound<'py, PyAny>, max_bytes: usize) -> PyResult<Self> {
        let mut walk = Walk { max_bytes, ..Walk::default() };
        walk.value(row, 0)?;
        let (columns, outline) = walk.writer.finish();
        Ok(Self { py: row.py(), columns, held: walk.held, outline })
    }

    /// The bytes of each column.
    pub(crate) fn bytes(&self) -> Vec<&[u8]> {
        self.held.iter().map(ColumnData::bytes).chain(self.outline.as_deref()).collect()
    }

    /// Runs `work` on the bytes of each column, without the GIL if they are many.
    pub(crate) fn with_bytes<T: Send>(&self, work: impl FnOnce(&[&[u8]]) -> T + Send) -> T {
        let bytes = self.bytes();
        gil::detach_if_large(self.py, bytes.iter().map(|it| it.len()).sum(), || work(&bytes))
    }

    pub(crate) fn layout(&self) -> PyResult<Layout> {
        thread_local! {
            /// Most rows are like the one before, and share its layout.
            static LAST: RefCell<Option<Layout>> = const { RefCell::new(None) };
        }
        LAST.with_borrow_mut(|last| match last {
            Some(layout) if layout.columns() == self.columns => Ok(layout.clone()),
            _ => match Layout::new(self.columns.iter().cloned()) {
                Ok(layout) => Ok(last.insert(layout).clone()),
                Err(error) => Err(UnsupportedRow::new_err(error.to_string())),
            },
        })
    }
}

/// A copy of `row`, as the cache stores it.
pub(crate) fn capture(row: &Bound<'_, PyAny>) -> PyResult<Row> {
    let captured = Captured::new(row, Layout::MAX_ROW_BYTES)?;
    let layout = captured.layout()?;
    captured.with_bytes(|columns| Row::new(&layout, columns)).map_err(|error| exception(&error))
}

/// The elements of `value`, if it is a plain array, NumPy scalar or tensor.
pub(crate) fn plain<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<(Flavour, Dense<'py>)>> {
    let py = value.py();
    let (flavour, dense) = if value.get_type().is(imports::ndarray(py)?) {
        (Flavour::Array, Dense::of_array(value)?)
    } else if imports::is_tensor(value)? {
        (Flavour::Tensor, Dense::of_tensor(value)?)
    } else if is_numpy_scalar(value)? {
        (Flavour::Scalar, Dense::of_array(value)?)
    } else {
        return Ok(None);
    };
    Ok(dense.map(|dense| (flavour, dense)))
}

/// Whether `value` is a NumPy scalar, and of no subclass.
fn is_numpy_scalar(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = value.py();
    Ok(value.is_instance(imports::numpy_scalar(py)?)?
        && value.getattr(intern!(py, "dtype"))?.getattr(intern!(py, "type"))?.is(value.get_type()))
}

/// One step from a container to what it holds.
pub(crate) enum Step<'py> {
    Index(usize),
    Key(Bound<'py, PyAny>),
    Attribute(Bound<'py, PyAny>),
}

/// The way to a field, as Python would write it: `row[1]['boxes']`.
pub(crate) fn field_name(path: &[Step<'_>]) -> String {
    let step = |step: &Step<'_>| match step {
        Step::Index(index) => format!("[{index}]"),
        Step::Key(key) => format!("[{key:?}]"),
        Step::Attribute(name) => format!(".{name}"),
    };
    format!("row{}", path.iter().map(step).collect::<String>())
}

#[derive(Default)]
struct Walk<'py> {
    writer: Writer,
    held: Vec<ColumnData<'py>>,
    path: Vec<Step<'py>>,
    max_bytes: usize,
    /// The objects that the walk is inside, outermost first.
    enclosing: Vec<Enclosing<'py>>,
    /// How many of them lie outside a key that is being walked. They cannot be hashed in time.
    outside_key: usize,
    /// The class of each name that the row has so far.
    classes: Option<Bound<'py, PyDict>>,
}

struct Enclosing<'py> {
    object: Bound<'py, PyAny>,
    /// Whether a reader has made it by this point, as it has among the attributes.
    is_made: bool,
    /// The addresses of the objects through which it refers to itself.
    cycle: HashSet<usize>,
}

impl<'py> Walk<'py> {
    /// Types are matched exactly, since a subclass would not come back as itself.
    fn value(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> PyResult<()> {
        self.check_depth(depth)?;
        if value.is_none() {
            self.push(&Token::None)
        } else if let Ok(value) = value.cast_exact::<PyBool>() {
            self.push(&Token::Bool(value.is_true()))
        } else if let Some(value) =
            value.cast_exact::<PyInt>().ok().and_then(|it| it.extract().ok())
        {
            self.push(&Token::Int(value))
        } else if let Ok(value) = value.cast_exact::<PyFloat>() {
            self.push(&Token::Float(value.value()))
        } else if let Some(text) =
            value.cast_exact::<PyString>().ok().and_then(|it| it.to_str().ok())
        {
            self.push(&Token::Text(text))
        } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            self.elements(Flavour::Bytes, ColumnData::Bytes(bytes.clone()))
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            self.sequence(Token::Tuple, tuple, depth)
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            self.sequence(Token::List, &list.to_tuple(), depth)
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            self.dict(Step::Key, &dict.copy()?, depth)
        } else if let Some((flavour, dense)) = plain(value)? {
            self.elements(flavour, ColumnData::Dense(dense))
        } else {
            self.adapted(value, depth)
        }
    }

    fn sequence(
        &mut self,
        token: fn(usize) -> Token<'static>,
        items: &Bound<'py, PyTuple>,
        depth: usize,
    ) -> PyResult<()> {
        self.push(&token(items.len()))?;
        (items.iter().enumerate())
            .try_for_each(|(index, item)| self.inside(Step::Index(index), &item, depth))
    }

    fn dict(
        &mut self,
        step: fn(Bound<'py, PyAny>) -> Step<'py>,
        dict: &Bound<'py, PyDict>,
        depth: usize,
    ) -> PyResult<()> {
        self.push(&Token::Dict(dict.len()))?;
        dict.iter().try_for_each(|(key, value)| {
            let outside_key = mem::replace(&mut self.outside_key, self.enclosing.len());
            self.inside(step(key.clone()), &key, depth)?;
            self.outside_key = outside_key;
            self.inside(step(key), &value, depth)
        })
    }

    fn inside(&mut self, step: Step<'py>, value: &Bound<'py, PyAny>, depth: usize) -> PyResult<()> {
        self.path.push(step);
        self.value(value, depth + 1).map(|()| _ = self.path.pop())
    }

    fn adapted(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> PyResult<()> {
        let py = value.py();
        if let Some(position) = self.position_of(value) {
            return self.reference(position, depth);
        }
        let parts = imports::take_apart(py)?.call1((value,)).map_err(|error| {
            let is_refusal = error.is_instance_of::<PyTypeError>(py);
            if is_refusal { self.refuse(&error.value(py).to_string()) } else { error }
        })?;
        let [kind, details, contents]: [Bound<'py, PyAny>; 3] = parts.extract()?;
        if let Some(kind) = kind.extract::<Option<&str>>()? {
            if kind == "weakref" && self.position_of(&contents).is_none() {
                return Err(
                    self.refuse("it is a weak reference to an object that does not hold it")
                );
            }
            self.push(&Token::Adapted)?;
            self.push(&Token::Text(kind))?;
            if kind == OBJECT {
                return self.object(value, details.extract()?, contents.cast()?, depth + 1);
            }
            self.value(&details, depth + 1)?;
        }
        self.value(&contents, depth + 1)
    }

    fn object(
        &mut self,
        object: &Bound<'py, PyAny>,
        [name, contents]: [Bound<'py, PyAny>; 2],
        attributes: &Bound<'py, PyDict>,
        depth: usize,
    ) -> PyResult<()> {
        if self.enclosing.iter().any(|outer| outer.cycle.contains(&object.as_ptr().addr())) {
            return Err(self.refuse("it is part of a cycle, and is reached in two ways"));
        }
        let classes = self.classes.get_or_insert_with(|| PyDict::new(object.py()));
        if classes.get_item(&name)?.is_some_and(|class| !class.is(object.get_type())) {
            return Err(self.refuse(&format!("the row holds two classes called {name}")));
        }
        classes.set_item(&name, object.get_type())?;

        let (position, cycle) = (self.enclosing.len(), HashSet::new());
        self.enclosing.push(Enclosing { object: object.clone(), is_made: false, cycle });
        self.push(&Token::Tuple(2))?;
        self.value(&name, depth + 1)?;
        self.value(&contents, depth + 1)?;
        self.enclosing[position].is_made = true;
        self.dict(Step::Attribute, attributes, depth)?;
        self.enclosing.pop();
        Ok(())
    }

    fn position_of(&self, value: &Bound<'py, PyAny>) -> Option<usize> {
        self.enclosing.iter().position(|outer| outer.object.is(value))
    }

    /// Refers back to the enclosing object at `position`.
    fn reference(&mut self, position: usize, depth: usize) -> PyResult<()> {
        let (outer, between) = self.enclosing.split_at_mut(position + 1);
        let (target, distance) = (&mut outer[position], between.len());
        if !target.is_made || position < self.outside_key {
            return Err(self.refuse("it contains itself as an item or a key"));
        }
        target.cycle.extend(between.iter().map(|inner| inner.object.as_ptr().addr()));
        self.check_depth(depth + 1)?;
        [Token::Adapted, Token::Text(ENCLOSING), Token::None, Token::Int(distance as i64)]
            .iter()
            .try_for_each(|token| self.push(token))
    }

    fn elements(&mut self, flavour: Flavour, held: ColumnData<'py>) -> PyResult<()> {
        let bytes = held.bytes();
        let (element, shape) = match &held {
            ColumnData::Dense(dense) => (dense.element(), dense.shape()),
            ColumnData::Bytes(_) => (ElementType::U8, vec![bytes.len() as u64]),
        };
        self.check_room(bytes.len())?;
        let elements = Elements { flavour, element, shape: shape.into(), bytes };
        if self.writer.push(&Token::Elements(elements)) {
            self.held.push(held);
        }
        Ok(())
    }

    fn push(&mut self, token: &Token<'_>) -> PyResult<()> {
        self.writer.push(token);
        self.check_room(0)
    }

    fn check_depth(&mut self, depth: usize) -> PyResult<()> {
        if depth > MAX_DEPTH {
            self.path.truncate(4);
            return Err(self.refuse(&format!("it is over {MAX_DEPTH} deep, or contains itself")));
        }
        Ok(())
    }

    fn check_room(&self, more_bytes: usize) -> PyResult<()> {
        if self.writer.size() + more_bytes > self.max_bytes {
            return Err(self.refuse(&format!("a row holds at most {} bytes", self.max_bytes)));
        }
        Ok(())
    }

    fn refuse(&self, reason: &str) -> PyErr {
        UnsupportedRow::new_err(format!("cannot store {}: {reason}", field_name(&self.path)))
    }
}
