//! `ferrow.Publisher` and `ferrow.Subscriber`.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::Message;
use super::content::Content;
use super::endpoint::Shared;
use super::task::{coroutine, nothing};
use super::waiting::{Handle, wait};

/// Locked only under the GIL, as is the list of them all.
type Slot = Mutex<Option<Handle<ferrow::Publisher>>>;

static OPEN: Mutex<Vec<Weak<Slot>>> = Mutex::new(Vec::new());

pub(super) fn close_publishers(_: Python<'_>) {
    let open = std::mem::take(&mut *OPEN.lock());
    open.iter().filter_map(Weak::upgrade).for_each(|slot| close(&slot));
}

fn close(slot: &Slot) {
    let _publisher = slot.lock().take();
}

/// Sends each value to all who have subscribed to its topic.
#[pyclass(frozen, module = "ferrow")]
pub(crate) struct Publisher {
    slot: Arc<Slot>,
    _endpoint: Shared,
}

impl Publisher {
    pub(super) fn new(endpoint: &Shared, inner: ferrow::Publisher) -> Self {
        let (slot, mut open) = (Arc::new(Mutex::new(Some(inner.into()))), OPEN.lock());
        open.retain(|it| it.strong_count() > 0);
        open.push(Arc::downgrade(&slot));
        Self { slot, _endpoint: endpoint.clone() }
    }

    fn inner(&self) -> PyResult<ferrow::Publisher> {
        self.slot
            .lock()
            .as_deref()
            .cloned()
            .ok_or_else(|| PyValueError::new_err("the publisher is closed"))
    }
}

#[pymethods]
impl Publisher {
    /// It waits while a subscriber that holds the publisher has a full queue.
    #[pyo3(signature = (topic, value, tag=0, *, timeout=None))]
    fn publish(
        &self,
        topic: &str,
        value: &Bound<'_, PyAny>,
        tag: u64,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let (content, publisher) = (Content::of(value, tag, false)?, self.inner()?);
        let message = content.outgoing();
        wait(value.py(), timeout, |slice| publisher.publish_timeout(topic, message, slice))
    }

    #[pyo3(signature = (topic, value, tag=0))]
    fn publish_async<'py>(
        &self,
        topic: String,
        value: &Bound<'py, PyAny>,
        tag: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (message, publisher) = (Content::of(value, tag, false)?.to_message(), self.inner()?);
        coroutine(
            value.py(),
            async move { publisher.publish_async(&topic, &message).await },
            nothing,
        )
    }

    /// Waits until there are at least `count` subscribers, and says how many there are.
    #[pyo3(signature = (count, timeout=None))]
    fn wait_for_subscribers(
        &self,
        py: Python<'_>,
        count: usize,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        let publisher = self.inner()?;
        wait(py, timeout, |slice| publisher.wait_for_subscribers(count, slice))
    }

    /// Delivers what is queued, and ends every subscription.
    fn close(&self) {
        close(&self.slot);
    }
}

/// A subscription to one publisher. Iterating over it gives messages until that closes.
#[pyclass(frozen, module = "ferrow")]
pub(crate) struct Subscriber {
    inner: ferrow::Subscriber,
    _endpoint: Shared,
}

impl Subscriber {
    pub(super) fn new(endpoint: &Shared, inner: ferrow::Subscriber) -> Self {
        Self { inner, _endpoint: endpoint.clone() }
    }
}

#[pymethods]
impl Subscriber {
    #[pyo3(signature = (timeout=None))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Message> {
        wait(py, timeout, |slice| self.inner.recv_timeout(slice)).map(Message::from)
    }

    fn recv_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let subscriber = self.inner.clone();
        coroutine(py, async move { subscriber.recv_async().await }, Message::from)
    }

    /// How many messages were dropped because its queue was full.
    #[getter]
    fn dropped(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.inner.dropped())
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Message>> {
        wait(py, None, |slice| match self.inner.recv_timeout(slice) {
            Err(error) if error.is_closed() => Ok(None),
            received => received.map(|sample| Some(sample.into())),
        })
    }
}
