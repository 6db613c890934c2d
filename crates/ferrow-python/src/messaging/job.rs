//! `ferrow.Job`.

use std::sync::{Arc, mpsc};
use std::thread;

use ferrow::{Error, JobError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::content::Content;
use super::endpoint::Shared;
use super::task::coroutine;
use super::waiting::{Handle, wait};
use super::{Connection, Endpoint, Message};

/// This process's place in a job that `ferrow run` or `mpiexec` started.
#[pyclass(frozen, module = "ferrow")]
pub(crate) struct Job {
    endpoint: Shared,
    inner: Handle<ferrow::Job>,
}

#[pymethods]
impl Job {
    /// Joins, and waits until all ranks have.
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        // Joining cannot be interrupted, so another thread does that.
        let (sender, joined) = mpsc::channel();
        thread::Builder::new()
            .name("ferrow-join".into())
            .spawn(move || _ = sender.send(ferrow::Job::join()))?;
        let job = wait(py, None, move |slice| {
            joined.recv_timeout(slice).unwrap_or(Err(Error::TimedOut.into()))
        })?;
        Ok(Self { endpoint: Arc::new(job.endpoint().clone().into()), inner: job.into() })
    }

    #[getter]
    fn rank(&self) -> u32 {
        self.inner.rank()
    }

    #[getter]
    fn size(&self) -> u32 {
        self.inner.size()
    }

    /// The endpoint of the job's connections, to register regions and to serve calls.
    #[getter]
    fn endpoint(&self) -> Endpoint {
        Endpoint(self.endpoint.clone())
    }

    /// The one connection to `rank`.
    fn peer(&self, py: Python<'_>, rank: u32) -> PyResult<Connection> {
        wait(py, None, |_| self.inner.peer(rank)).map(|it| Connection::new(&self.endpoint, it))
    }

    #[pyo3(signature = (rank, value, tag=0))]
    fn send(&self, rank: u32, value: &Bound<'_, PyAny>, tag: u64) -> PyResult<()> {
        let content = Content::of(value, tag, false)?;
        let message = content.outgoing();
        wait(value.py(), None, |slice| self.inner.send_timeout(rank, message, slice))
    }

    /// The next message from any rank, and that rank.
    #[pyo3(signature = (timeout=None))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<(u32, Message)> {
        wait(py, timeout, |slice| self.inner.recv_timeout(slice))
            .map(|(rank, it)| (rank, it.into()))
    }

    fn recv_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let job = ferrow::Job::clone(&self.inner);
        coroutine(py, async move { job.recv_async().await }, |(rank, it)| (rank, Message::from(it)))
    }

    /// The ranks that have died and are not being restarted.
    fn lost_ranks(&self, py: Python<'_>) -> PyResult<Vec<u32>> {
        wait(py, None, |_| self.inner.lost_ranks())
    }

    /// The rank at the other end of `connection`, if that is one.
    fn rank_of(&self, py: Python<'_>, connection: &Connection) -> Option<u32> {
        py.detach(|| self.inner.rank_of(&connection.inner))
    }

    /// Waits until every rank has called this.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, None, |slice| self.inner.channel().fence_timeout(slice).map_err(JobError::from))
    }

    /// Publishes `value`, for all ranks to `get` after the next barrier.
    fn put(&self, py: Python<'_>, key: &str, value: &[u8]) -> PyResult<()> {
        wait(py, None, |_| self.inner.put(key, value))
    }

    fn get<'py>(&self, py: Python<'py>, rank: u32, key: &str) -> Option<Bound<'py, PyBytes>> {
        py.detach(|| self.inner.get(rank, key)).map(|it| PyBytes::new(py, &it))
    }
}
