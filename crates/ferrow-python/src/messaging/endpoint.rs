//! `ferrow.Endpoint`.

use std::ffi::OsString;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrow::{ConnectOptions, Incoming, Subscription};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::errors::Raise;
use super::task::{block_on, coroutine, nothing};
use super::waiting::{Handle, duration, wait};
use super::{Call, Connection, Message, Publisher, Region, Subscriber};
use crate::location::{address, transports};

/// How long the end of the program waits for what each endpoint has queued.
const LINGER: Duration = Duration::from_secs(10);

/// Every object of an endpoint holds this, so that the end of the program can find the endpoint.
pub(super) type Shared = Arc<Handle<ferrow::Endpoint>>;

/// Locked only under the GIL, which a fork holds too.
static OPEN: Mutex<Vec<Weak<Handle<ferrow::Endpoint>>>> = Mutex::new(Vec::new());

/// Delivers what is still queued. Python need not free objects that are alive at its end.
#[pyfunction]
pub(crate) fn close_endpoints(py: Python<'_>) {
    super::topics::close_publishers(py);
    let open = std::mem::take(&mut *OPEN.lock());
    for endpoint in open.iter().filter_map(Weak::upgrade) {
        py.detach(|| endpoint.linger(LINGER));
    }
}

/// Listens, and makes connections. Any thread may use it, but no forked child.
#[pyclass(frozen, module = "ferrow")]
pub(crate) struct Endpoint(pub(super) Shared);

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (*, secret=None, plaintext=None))]
    fn new(py: Python<'_>, secret: Option<OsString>, plaintext: Option<bool>) -> PyResult<Self> {
        let transports = py.detach(|| transports(secret.as_ref(), plaintext))?;
        let endpoint = py.detach(|| transports.endpoint()).map_err(|it| it.raise(py))?;
        let shared = Arc::new(Handle::from(endpoint));
        let mut open = OPEN.lock();
        open.retain(|it| it.strong_count() > 0);
        open.push(Arc::downgrade(&shared));
        Ok(Self(shared))
    }

    /// Accepts whoever is admitted at `address`, and returns that as it was bound.
    fn listen(&self, py: Python<'_>, address: &str) -> PyResult<String> {
        let address = self::address(address)?;
        let bound = py.detach(|| self.0.accept_all().and_then(|()| self.0.listen(&address)));
        Ok(bound.map_err(|it| it.raise(py))?.to_string())
    }

    #[pyo3(signature = (address, *, timeout=Some(10.0), wait_for_listener=false))]
    fn connect(
        &self,
        py: Python<'_>,
        address: &str,
        timeout: Option<f64>,
        wait_for_listener: bool,
    ) -> PyResult<Connection> {
        block_on(py, self.dial(address, timeout, wait_for_listener)?)
    }

    #[pyo3(signature = (address, *, timeout=Some(10.0), wait_for_listener=false))]
    fn connect_async<'py>(
        &self,
        py: Python<'py>,
        address: &str,
        timeout: Option<f64>,
        wait_for_listener: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(py, self.dial(address, timeout, wait_for_listener)?, |it| it)
    }

    /// The next message from any client, with that client's connection.
    #[pyo3(signature = (timeout=None))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<(Connection, Message)> {
        let (from, message) = wait(py, timeout, |slice| self.0.recv_in_place_timeout(slice))?;
        Ok((Connection::new(&self.0, from), message.into()))
    }

    fn recv_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (endpoint, shared) = (ferrow::Endpoint::clone(&self.0), self.0.clone());
        coroutine(
            py,
            async move { endpoint.recv_in_place_async().await },
            move |(from, message)| (Connection::new(&shared, from), Message::from(message)),
        )
    }

    #[pyo3(signature = (timeout=None))]
    fn recv_call(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Call> {
        wait(py, timeout, |slice| self.0.recv_call_timeout(slice)).map(|it| Call::new(&self.0, it))
    }

    fn recv_call_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (endpoint, shared) = (ferrow::Endpoint::clone(&self.0), self.0.clone());
        coroutine(py, async move { endpoint.recv_call_async().await }, move |it| {
            Call::new(&shared, it)
        })
    }

    /// Whatever happens next: its kind, the client's connection, and the message, call or error.
    #[pyo3(signature = (timeout=None))]
    fn incoming(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Event> {
        wait(py, timeout, |slice| self.0.incoming_timeout(slice))
            .map(|it| Event(self.0.clone(), it))
    }

    fn incoming_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (endpoint, shared) = (ferrow::Endpoint::clone(&self.0), self.0.clone());
        coroutine(py, async move { endpoint.incoming_async().await }, move |it| Event(shared, it))
    }

    /// Starts to accept subscribers, wherever the endpoint listens.
    fn publisher(&self, py: Python<'_>) -> PyResult<Publisher> {
        wait(py, None, |_| self.0.publisher()).map(|it| Publisher::new(&self.0, it))
    }

    #[pyo3(signature = (address, *prefixes, queue, keep_newest=false, timeout=Some(10.0)))]
    fn subscribe(
        &self,
        py: Python<'_>,
        address: &str,
        prefixes: Vec<String>,
        queue: u32,
        keep_newest: bool,
        timeout: Option<f64>,
    ) -> PyResult<Subscriber> {
        block_on(py, self.dial_publisher(address, &prefixes, (queue, keep_newest), timeout)?)
    }

    #[pyo3(signature = (address, *prefixes, queue, keep_newest=false, timeout=Some(10.0)))]
    fn subscribe_async<'py>(
        &self,
        py: Python<'py>,
        address: &str,
        prefixes: Vec<String>,
        queue: u32,
        keep_newest: bool,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutine(
            py,
            self.dial_publisher(address, &prefixes, (queue, keep_newest), timeout)?,
            |it| it,
        )
    }

    /// New memory of `size` zeros, which peers that get its handle may read, and perhaps write.
    #[pyo3(signature = (size, *, writable=false))]
    fn register(&self, py: Python<'_>, size: usize, writable: bool) -> PyResult<Region> {
        Region::register(py, &self.0, size, writable)
    }

    /// Closes every connection, and raises unless all that was sent has arrived.
    #[pyo3(signature = (timeout=Some(10.0)))]
    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        block_on(py, self.0.shutdown_async(duration(timeout)?))
    }

    #[pyo3(signature = (timeout=Some(10.0)))]
    fn close_async<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (endpoint, timeout) = (ferrow::Endpoint::clone(&self.0), duration(timeout)?);
        coroutine(py, async move { endpoint.shutdown_async(timeout).await }, nothing)
    }
}

impl Endpoint {
    fn dial(
        &self,
        to: &str,
        timeout: Option<f64>,
        waits: bool,
    ) -> PyResult<impl Future<Output = Result<Connection, ferrow::Error>> + Send + use<>> {
        let (to, shared) = (address(to)?, self.0.clone());
        let mut options = ConnectOptions::default().with_timeout(duration(timeout)?);
        options.wait_for_listener = waits;
        Ok(async move { Ok(Connection::new(&shared, shared.connect_async(&to, &options).await?)) })
    }

    fn dial_publisher(
        &self,
        to: &str,
        prefixes: &[String],
        (queue, keeps_newest): (u32, bool),
        timeout: Option<f64>,
    ) -> PyResult<impl Future<Output = Result<Subscriber, ferrow::Error>> + Send + use<>> {
        let (to, shared) = (address(to)?, self.0.clone());
        let all =
            if keeps_newest { Subscription::newest(queue) } else { Subscription::holding(queue) };
        let wish = prefixes
            .iter()
            .fold(all.in_place().timeout(duration(timeout)?), |it, prefix| it.prefix(prefix));
        Ok(async move { Ok(Subscriber::new(&shared, shared.subscribe_async(&to, &wish).await?)) })
    }
}

/// What `incoming` gives.
struct Event(Shared, Incoming);

impl<'py> IntoPyObject<'py> for Event {
    type Target = pyo3::types::PyTuple;
    type Output = Bound<'py, Self::Target>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let client = |connection| Connection::new(&self.0, connection);
        match self.1 {
            Incoming::Connected(from) => ("connected", client(from), py.None()).into_pyobject(py),
            Incoming::Message(from, it) => {
                ("message", client(from), Message::from(it)).into_pyobject(py)
            }
            Incoming::Call(it) => {
                ("call", client(it.connection().clone()), Call::new(&self.0, it)).into_pyobject(py)
            }
            Incoming::Ended(from, why) => {
                ("ended", client(from), why.raise(py).into_value(py)).into_pyobject(py)
            }
            other => Err(PyValueError::new_err(format!("an unknown event: {other:?}"))),
        }
    }
}
