//! Rust's futures under asyncio, with no thread that takes the GIL.
//!
//! A waker only notes its task's number and signals a descriptor. `_tasks.py` has the event loop
//! watch that, and polls the tasks again.

use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use ferrow_os::Notifier;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::errors::Raise;
use super::waiting::SLICE;
use crate::imports;

type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// The tasks of one event loop that are due to be polled.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct Wakeups(Arc<Due>);

struct Due {
    numbers: Mutex<Vec<u64>>,
    notifier: Notifier,
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Due { numbers: Mutex::default(), notifier: Notifier::new()? }.into()))
    }

    fn fileno(&self) -> i32 {
        self.0.notifier.as_fd().as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        self.0.notifier.clear();
        std::mem::take(&mut self.0.numbers.lock())
    }
}

struct TaskWaker(Arc<Due>, u64);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.0.numbers.lock().push(self.1);
        self.0.notifier.notify();
    }
}

/// A call that is under way.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct Task(Mutex<Option<Pin<Box<dyn Future<Output = Finish> + Send>>>>);

#[pymethods]
impl Task {
    /// Its result in a tuple, or `None` if `number` will come from `wakeups` when to ask again.
    fn poll(
        &self,
        py: Python<'_>,
        wakeups: &Wakeups,
        number: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker = Waker::from(Arc::new(TaskWaker(wakeups.0.clone(), number)));
        let polled = py.detach(|| {
            Some(self.0.lock().as_mut()?.as_mut().poll(&mut Context::from_waker(&waker)))
        });
        let Some(Poll::Ready(finish)) = polled else { return Ok(None) };
        self.close(py);
        Ok(Some((finish(py)?,)))
    }

    /// Gives the call up, unless it is over.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().take()));
    }
}

/// A coroutine that runs `future`, and gives what `convert` makes of its result.
pub(super) fn coroutine<'py, T: Send + 'static, E: Raise, R: for<'a> IntoPyObject<'a>>(
    py: Python<'py>,
    future: impl Future<Output = Result<T, E>> + Send + 'static,
    convert: impl FnOnce(T) -> R + Send + 'static,
) -> PyResult<Bound<'py, PyAny>> {
    let finishing = async move {
        let outcome = future.await;
        Box::new(|py: Python<'_>| convert(outcome.map_err(|it| it.raise(py))?).into_py_any(py))
            as Finish
    };
    imports::run_task(py)?.call1((Task(Mutex::new(Some(Box::pin(finishing)))),))
}

/// For a coroutine without a result.
pub(super) fn nothing((): ()) -> Option<bool> {
    None
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Runs `future` on this thread. It is for calls that cannot be made in slices.
pub(super) fn block_on<T: Send, E: Raise>(
    py: Python<'_>,
    future: impl Future<Output = Result<T, E>> + Send,
) -> PyResult<T> {
    let (mut future, waker) =
        (std::pin::pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        if let Poll::Ready(outcome) =
            py.detach(|| future.as_mut().poll(&mut Context::from_waker(&waker)))
        {
            return outcome.map_err(|error| error.raise(py));
        }
        py.detach(|| thread::park_timeout(SLICE));
        py.check_signals()?;
    }
}
