//! `ferrow.Connection`.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow::{Bytes, Error, RegionHandle, Transfer};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::Message;
use super::content::{Content, memory};
use super::endpoint::Shared;
use super::errors::Raise;
use super::task::{block_on, coroutine, nothing};
use super::waiting::{SLICE, duration, wait};

/// An open connection. Two objects for the same one are equal.
#[pyclass(frozen, eq, hash, module = "ferrow")]
pub(crate) struct Connection {
    pub(super) inner: ferrow::Connection,
    /// Last, since dropping it may wait.
    endpoint: Shared,
}

impl Connection {
    pub(super) fn new(endpoint: &Shared, inner: ferrow::Connection) -> Self {
        Self { inner, endpoint: endpoint.clone() }
    }

    fn transfer(
        &self,
        transfer: Transfer,
    ) -> impl Future<Output = Result<Bytes, Error>> + Send + use<> {
        let connection = self.inner.clone();
        async move { connection.transfer_async(&transfer).await?.wait_async().await }
    }

    fn run_transfer(&self, py: Python<'_>, transfer: &Transfer) -> PyResult<Bytes> {
        let completion = wait(py, None, |slice| self.inner.transfer_timeout(transfer, slice))?;
        wait(py, None, |slice| completion.wait_timeout(slice))
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        self.inner.id() == other.inner.id() && Arc::ptr_eq(&self.endpoint, &other.endpoint)
    }
}

impl Hash for Connection {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.inner.id().hash(state);
    }
}

#[pymethods]
impl Connection {
    /// The address that was dialled, or the one that the peer came from.
    #[getter]
    fn address(&self, py: Python<'_>) -> PyResult<String> {
        wait(py, None, |_| self.inner.peer_info()).map(|it| it.address.to_string())
    }

    /// Queues a copy of `value`, and waits only if the queue is full.
    #[pyo3(signature = (value, tag=0, *, urgent=false, timeout=None))]
    fn send(
        &self,
        value: &Bound<'_, PyAny>,
        tag: u64,
        urgent: bool,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let content = Content::of(value, tag, urgent)?.lent(value.py(), &self.inner)?;
        let message = content.outgoing();
        wait(value.py(), timeout, |slice| self.inner.send_timeout(message, slice))
    }

    #[pyo3(signature = (value, tag=0, *, urgent=false))]
    fn send_async<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        tag: u64,
        urgent: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let connection = self.inner.clone();
        let message = Content::of(value, tag, urgent)?.lent(value.py(), &connection)?.to_message();
        coroutine(value.py(), async move { connection.send_async(&message).await }, nothing)
    }

    /// The next message, or the next that has `tag`.
    #[pyo3(signature = (timeout=None, *, tag=None))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>, tag: Option<u64>) -> PyResult<Message> {
        let received = wait(py, timeout, |slice| match tag {
            Some(tag) => self.inner.recv_tagged(tag, slice),
            None => self.inner.recv_in_place_timeout(slice),
        });
        received.map(Message::from)
    }

    #[pyo3(signature = (*, tag=None))]
    fn recv_async<'py>(&self, py: Python<'py>, tag: Option<u64>) -> PyResult<Bound<'py, PyAny>> {
        let connection = self.inner.clone();
        let receiving = async move {
            match tag {
                Some(tag) => connection.recv_tagged_async(tag).await,
                None => connection.recv_in_place_async().await,
            }
        };
        coroutine(py, receiving, Message::from)
    }

    /// Sends `value` to the peer's `recv_call`, and returns the reply.
    #[pyo3(signature = (value, tag=0, *, timeout))]
    fn call(&self, value: &Bound<'_, PyAny>, tag: u64, timeout: Option<f64>) -> PyResult<Message> {
        let (py, content, limit) =
            (value.py(), Content::of(value, tag, false)?, duration(timeout)?);
        let (request, started) = (content.outgoing(), Instant::now());
        let call = wait(py, timeout, |slice| {
            self.inner.start_call_within(request, limit.saturating_sub(started.elapsed()), slice)
        })?;
        while !py.detach(|| call.is_done_within(SLICE)) {
            py.check_signals()?;
        }
        py.detach(|| call.wait()).map(Message::from).map_err(|error| error.raise(py))
    }

    #[pyo3(signature = (value, tag=0, *, timeout))]
    fn call_async<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        tag: u64,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (connection, request) =
            (self.inner.clone(), Content::of(value, tag, false)?.to_message());
        let timeout = duration(timeout)?;
        coroutine(
            value.py(),
            async move { connection.call_async(&request, timeout).await },
            Message::from,
        )
    }

    /// `size` bytes of the peer's region whose handle is `region`.
    fn read<'py>(
        &self,
        py: Python<'py>,
        region: &[u8],
        offset: u64,
        size: usize,
    ) -> PyResult<Bound<'py, PyMemoryView>> {
        memory(py, &self.run_transfer(py, &Transfer::read(handle(py, region)?, offset, size))?)
    }

    fn read_async<'py>(
        &self,
        py: Python<'py>,
        region: &[u8],
        offset: u64,
        size: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.transfer(Transfer::read(handle(py, region)?, offset, size)), Memory)
    }

    /// Writes the bytes of `data`, a buffer or an array, and waits until they are there.
    fn write(&self, region: &[u8], offset: u64, data: &Bound<'_, PyAny>) -> PyResult<()> {
        self.run_transfer(data.py(), &write(region, offset, data)?).map(drop)
    }

    fn write_async<'py>(
        &self,
        region: &[u8],
        offset: u64,
        data: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(data.py(), self.transfer(write(region, offset, data)?), |_| nothing(()))
    }

    /// Waits until the peer's transport has all that was sent.
    #[pyo3(signature = (timeout=None))]
    fn flush(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        wait(py, timeout, |slice| self.inner.flush_timeout(slice))
    }

    fn flush_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let connection = self.inner.clone();
        coroutine(py, async move { connection.flush_async().await }, nothing)
    }

    /// Ends the connection, and raises unless all that was sent has arrived.
    #[pyo3(signature = (timeout=Some(10.0)))]
    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        block_on(py, self.inner.close_async(duration(timeout)?))
    }

    #[pyo3(signature = (timeout=Some(10.0)))]
    fn close_async<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (connection, timeout): (_, Duration) = (self.inner.clone(), duration(timeout)?);
        coroutine(py, async move { connection.close_async(timeout).await }, nothing)
    }
}

fn handle(py: Python<'_>, bytes: &[u8]) -> PyResult<RegionHandle> {
    RegionHandle::from_bytes(bytes).map_err(|error| Error::from(error).raise(py))
}

fn write(region: &[u8], offset: u64, data: &Bound<'_, PyAny>) -> PyResult<Transfer> {
    let bytes = Bytes::copy_from_slice(Content::of_bytes(data)?.bytes());
    Ok(Transfer::write(handle(data.py(), region)?, offset, bytes))
}

struct Memory(Bytes);

impl<'py> IntoPyObject<'py> for Memory {
    type Target = PyMemoryView;
    type Output = Bound<'py, PyMemoryView>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        memory(py, &self.0)
    }
}
