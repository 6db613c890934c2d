//! From a Python value to a message, and back. `docs/formats/python-rows.md` gives the bytes.

use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use ferrow::cache::{Column, ElementType, Layout, Row, RowRef};
use ferrow::{Bytes, MessageRef, Outgoing};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyMemoryView, PyString};

use super::errors::Raise;
use crate::array::{Dense, Owner};
use crate::capture::{capture, plain};
use crate::format::Flavour;
use crate::imports;
use crate::restore::{Mode, restore_from};

/// The metadata of text, and the start of a row's.
const TEXT: &[u8] = b"ferrow-python\x01t";
const ROW: &[u8] = b"ferrow-python\x01r";
/// Below this, copying through the ring costs less than a loan does.
const LOAN_BYTES: usize = 256 << 10;
const ENCODING: Configuration<LittleEndian, Varint, Limit<{ 1 << 20 }>> =
    bincode::config::standard().with_limit();

/// What is to be sent. Its bytes may still be Python's.
pub(super) struct Content<'py> {
    payload: Payload<'py>,
    metadata: Vec<u8>,
    tag: u64,
    is_urgent: bool,
}

enum Payload<'py> {
    Bytes(Bound<'py, PyBytes>),
    Dense(Dense<'py>),
    Own(ferrow::Message),
}

struct RowBytes(Row);

impl AsRef<[u8]> for RowBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl<'py> Content<'py> {
    pub(super) fn of(value: &Bound<'py, PyAny>, tag: u64, is_urgent: bool) -> PyResult<Self> {
        let (payload, metadata) = if let Ok(bytes) = value.cast::<PyBytes>() {
            (Payload::Bytes(bytes.clone()), Vec::new())
        } else if let Ok(text) = value.cast_exact::<PyString>()
            && let Ok(bytes) = text.encode_utf8()
        {
            (Payload::Bytes(bytes), TEXT.to_vec())
        } else if let Ok(message) = value.cast::<Message>() {
            let message = &message.get().inner;
            (Payload::Own(message.clone()), message.metadata().to_vec())
        } else if let Some((flavour @ (Flavour::Array | Flavour::Tensor), dense)) = plain(value)?
            && let column = flavour.column(dense.element(), &dense.shape())
            && Flavour::of(&column) == flavour
        {
            (Payload::Dense(dense), describe(&[column]))
        } else if let Some(buffer) = buffer(value)? {
            (Payload::Dense(buffer), Vec::new())
        } else {
            let row = capture(value)?;
            let metadata = describe(row.layout().columns());
            (Payload::Own(ferrow::Message::new(Bytes::from_owner(RowBytes(row)))), metadata)
        };
        let mut content = Self { payload, metadata, tag, is_urgent };
        if matches!(content.payload, Payload::Own(_)) {
            content.payload = Payload::Own(content.to_message());
        }
        Ok(content)
    }

    /// Likewise, for a value that is nothing but bytes.
    pub(super) fn of_bytes(value: &Bound<'py, PyAny>) -> PyResult<Self> {
        let content = Self::of(value, 0, false)?;
        match content.payload {
            Payload::Own(_) => {
                Err(PyTypeError::new_err("the data must be a buffer, or a plain array or tensor"))
            }
            _ => Ok(content),
        }
    }

    /// Moves a large payload of Python's into a loan, which is then its only copy on shared memory.
    pub(super) fn lent(mut self, py: Python<'_>, to: &ferrow::Connection) -> PyResult<Self> {
        let bytes = self.bytes();
        if bytes.len() >= LOAN_BYTES && !matches!(self.payload, Payload::Own(_)) {
            let loan = py.detach(|| {
                to.loan(bytes.len()).map(|mut loan| {
                    loan.copy_from_slice(bytes);
                    loan
                })
            });
            self.payload = Payload::Own(self.around(loan.map_err(|it| it.raise(py))?.into()));
        }
        Ok(self)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match &self.payload {
            Payload::Bytes(bytes) => bytes.as_bytes(),
            Payload::Dense(dense) => dense.bytes(),
            Payload::Own(message) => message.payload(),
        }
    }

    /// For a send that is over, and has copied Python's memory, when it returns.
    pub(super) fn outgoing(&self) -> Outgoing<'_> {
        if let Payload::Own(message) = &self.payload {
            return message.into();
        }
        let message =
            MessageRef::new(self.bytes()).with_tag(self.tag).with_metadata(&self.metadata);
        if self.is_urgent { message.urgent() } else { message }.into()
    }

    /// The value as it is now, for a send that comes later.
    pub(super) fn to_message(&self) -> ferrow::Message {
        self.around(match &self.payload {
            Payload::Own(message) => message.payload().clone(),
            _ => Bytes::copy_from_slice(self.bytes()),
        })
    }

    fn around(&self, payload: Bytes) -> ferrow::Message {
        let message =
            ferrow::Message::new(payload).with_tag(self.tag).with_metadata(self.metadata.clone());
        if self.is_urgent { message.urgent() } else { message }
    }
}

/// The bytes of `value`, if it is a buffer and not NumPy's.
fn buffer<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Dense<'py>>> {
    let py = value.py();
    if value.is_instance(imports::ndarray(py)?)? || value.is_instance(imports::numpy_scalar(py)?)? {
        return Ok(None);
    }
    let Ok(view) = PyMemoryView::from(value) else { return Ok(None) };
    let whole = if view.getattr("c_contiguous")?.is_truthy()? {
        view.into_any()
    } else {
        view.call_method0("tobytes")?
    };
    Dense::of_array(&imports::from_buffer(py)?.call1((whole, "u1"))?)
}

fn describe(columns: &[Column]) -> Vec<u8> {
    let columns =
        Vec::from_iter(columns.iter().map(|it| (it.name(), it.element().to_string(), it.shape())));
    [ROW, &bincode::encode_to_vec(columns, ENCODING).expect("a vector has room")].concat()
}

fn layout(description: &[u8]) -> Option<Layout> {
    let (columns, _): (Vec<(String, String, Vec<u64>)>, _) =
        bincode::decode_from_slice(description, ENCODING).ok()?;
    let columns = columns
        .into_iter()
        .map(|(name, element, shape)| Some(Column::new(name, element.parse().ok()?, shape)));
    Layout::new(columns.collect::<Option<Vec<_>>>()?).ok()
}

/// `bytes` as a read-only `memoryview`.
pub(super) fn memory<'py>(py: Python<'py>, bytes: &Bytes) -> PyResult<Bound<'py, PyMemoryView>> {
    let array = Dense::view(
        py,
        (ElementType::U8, &[bytes.len() as u64]),
        (&Owner::Bytes(bytes.clone()), bytes),
    )?;
    PyMemoryView::from(&array.into_array())
}

/// A message that has arrived.
#[pyclass(frozen, module = "ferrow")]
pub(crate) struct Message {
    inner: ferrow::Message,
    /// The topic under which it was published, or else `None`.
    #[pyo3(get)]
    topic: Option<String>,
    value: PyOnceLock<Py<PyAny>>,
}

impl From<ferrow::Message> for Message {
    fn from(inner: ferrow::Message) -> Self {
        Self { inner, topic: None, value: PyOnceLock::new() }
    }
}

impl From<ferrow::Sample> for Message {
    fn from(sample: ferrow::Sample) -> Self {
        Self { topic: Some(sample.topic().into()), ..sample.message().clone().into() }
    }
}

#[pymethods]
impl Message {
    #[getter]
    fn tag(&self) -> u64 {
        self.inner.tag()
    }

    #[getter]
    fn is_urgent(&self) -> bool {
        self.inner.is_urgent()
    }

    #[getter]
    fn metadata(&self) -> &[u8] {
        self.inner.metadata()
    }

    /// Its bytes, read-only and without a copy.
    #[getter]
    fn payload<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        memory(py, self.inner.payload())
    }

    /// What was sent. A buffer comes as `bytes`, and arrays are read-only views of the payload.
    #[getter]
    fn value(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        self.value.get_or_try_init(py, || {
            let (metadata, payload) = (&self.inner.metadata()[..], self.inner.payload());
            let malformed =
                || PyValueError::new_err("the message does not hold the value that it describes");
            let value = if metadata == TEXT {
                PyString::new(py, str::from_utf8(payload).map_err(|_| malformed())?).into_any()
            } else if let Some(description) = metadata.strip_prefix(ROW) {
                let layout = layout(description).ok_or_else(malformed)?;
                let row = RowRef::new(&layout, payload).map_err(|_| malformed())?;
                restore_from(py, row, &Owner::Bytes(payload.clone()), Mode::Receive)?
            } else {
                PyBytes::new(py, payload).into_any()
            };
            Ok(value.unbind())
        })
    }

    fn __repr__(&self) -> String {
        format!(
            "<ferrow.Message with tag {} and {} bytes>",
            self.inner.tag(),
            self.inner.payload().len()
        )
    }
}
