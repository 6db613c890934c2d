//! Working without the GIL, and still answering Ctrl-C.

use std::cell::Cell;

use ferrow::cache::{Error, interruptible};
use pyo3::prelude::*;

use crate::errors::Failure;

/// A smaller copy is over before another thread could make use of the GIL.
const LARGE_COPY_BYTES: usize = 1 << 20;

thread_local! {
    /// What a signal's handler raised, on its way past the cache's client.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `calls` without the GIL. A signal's handler that raises ends their wait for a server.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    calls: impl FnOnce() -> Result<T, Failure> + Send,
) -> Result<T, Failure> {
    let outcome = py.detach(|| interruptible(has_raised, calls));
    // Where the client can do without the reply, it swallows the interruption.
    RAISED.take().map_or(outcome, |raised| Err(raised.into()))
}

/// Like [`detached`], for calls that can only fail as the client does.
pub(crate) fn call_client<T: Send>(
    py: Python<'_>,
    calls: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Failure> {
    detached(py, || Ok(calls()?))
}

/// Runs `work` on `bytes` bytes, without the GIL if they are many.
pub(crate) fn detach_if_large<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> T + Send,
) -> T {
    if bytes < LARGE_COPY_BYTES { work() } else { py.detach(work) }
}

fn has_raised() -> bool {
    let raised = RAISED.take().or_else(|| Python::attach(|py| py.check_signals().err()));
    let has_raised = raised.is_some();
    RAISED.set(raised);
    has_raised
}
