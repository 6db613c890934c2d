//! `ferrow.Call`.

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::content::Content;
use super::endpoint::Shared;
use super::task::{block_on, coroutine, nothing};
use super::{Connection, Message};

/// A peer's request, which waits for a reply. Letting go of it fails the call.
#[pyclass(frozen, module = "ferrow")]
pub(crate) struct Call {
    /// Locked only under the GIL.
    unanswered: Mutex<Option<ferrow::Call>>,
    request: ferrow::Message,
    caller: ferrow::Connection,
    endpoint: Shared,
}

impl Call {
    pub(super) fn new(endpoint: &Shared, call: ferrow::Call) -> Self {
        let (request, caller) = (call.request().clone(), call.connection().clone());
        Self { unanswered: Some(call).into(), request, caller, endpoint: endpoint.clone() }
    }

    fn take(&self) -> PyResult<ferrow::Call> {
        self.unanswered
            .lock()
            .take()
            .ok_or_else(|| PyValueError::new_err("the call has been answered"))
    }
}

#[pymethods]
impl Call {
    #[getter]
    fn request(&self) -> Message {
        self.request.clone().into()
    }

    #[getter]
    fn connection(&self) -> Connection {
        Connection::new(&self.endpoint, self.caller.clone())
    }

    /// Whether the caller no longer waits for an answer.
    #[getter]
    fn is_cancelled(&self) -> bool {
        self.unanswered.lock().as_ref().is_none_or(ferrow::Call::is_cancelled)
    }

    /// About how many seconds the caller will still wait.
    #[getter]
    fn time_left(&self) -> f64 {
        self.unanswered.lock().as_ref().map_or(0.0, |it| it.time_left().as_secs_f64())
    }

    #[pyo3(signature = (value, tag=0))]
    fn reply(&self, value: &Bound<'_, PyAny>, tag: u64) -> PyResult<()> {
        let content = Content::of(value, tag, false)?;
        block_on(value.py(), self.take()?.reply_async(content.outgoing()))
    }

    #[pyo3(signature = (value, tag=0))]
    fn reply_async<'py>(&self, value: &Bound<'py, PyAny>, tag: u64) -> PyResult<Bound<'py, PyAny>> {
        let (reply, call) = (Content::of(value, tag, false)?.to_message(), self.take()?);
        coroutine(value.py(), async move { call.reply_async(&reply).await }, nothing)
    }

    /// Has the caller's `call` raise `CallFailed` with `reason`.
    fn fail(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.take().map(|call| py.detach(|| call.fail(reason)))
    }
}
