//! Waiting without the GIL, in slices between which Ctrl-C gets its turn.

use std::ops::Deref;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::errors::Raise;

pub(super) const SLICE: Duration = Duration::from_millis(100);

/// `None` is for ever.
pub(super) fn duration(seconds: Option<f64>) -> PyResult<Duration> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => Err(PyValueError::new_err(format!(
            "a timeout is seconds from 0, or None, and not {seconds}"
        ))),
        _ => {
            Ok(seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).unwrap_or(Duration::MAX))
        }
    }
}

/// Makes `call`, which has no effect if it times out, again and again for `timeout` seconds.
pub(super) fn wait<T: Send, E: Raise>(
    py: Python<'_>,
    timeout: Option<f64>,
    mut call: impl FnMut(Duration) -> Result<T, E> + Send,
) -> PyResult<T> {
    let mut left = duration(timeout)?;
    let deadline = timeout.and_then(|_| Instant::now().checked_add(left));
    loop {
        match py.detach(|| call(left.min(SLICE))) {
            Err(error) if error.is_timeout() && left > SLICE => py.check_signals()?,
            outcome => return outcome.map_err(|error| error.raise(py)),
        }
        left = deadline.map_or(left, |it| it.saturating_duration_since(Instant::now()));
    }
}

/// A handle that is dropped without the GIL, since the last one waits for what is queued.
pub(super) struct Handle<T: Send>(Option<T>);

impl<T: Send> From<T> for Handle<T> {
    fn from(handle: T) -> Self {
        Self(Some(handle))
    }
}

impl<T: Send> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

impl<T: Send> Drop for Handle<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| py.detach(|| drop(self.0.take())));
    }
}
