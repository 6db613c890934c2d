//! Which exception each of the transports' errors becomes.

use ferrow::{CallError, Error, JobError, Outcomes, RmaError, SendError};
use pyo3::create_exception;
use pyo3::exceptions::{
    PyConnectionError, PyException, PyOSError, PyRuntimeError, PyTimeoutError, PyValueError,
};
use pyo3::prelude::*;

create_exception!(
    ferrow,
    ConnectionEnded,
    PyConnectionError,
    "The connection is over, or never opened."
);
create_exception!(ferrow, CallFailed, PyException, "A call has no reply.");
create_exception!(ferrow, JobFailed, PyRuntimeError, "The job cannot be joined, or cannot go on.");

/// An error that the calls here can end with.
pub(super) trait Raise: Send + 'static {
    fn is_timeout(&self) -> bool;

    fn raise(self, py: Python<'_>) -> PyErr;
}

impl Raise for Error {
    fn is_timeout(&self) -> bool {
        matches!(self, Self::TimedOut)
    }

    fn raise(self, py: Python<'_>) -> PyErr {
        exception(py, &self)
    }
}

impl Raise for CallError {
    fn is_timeout(&self) -> bool {
        self.cause().is_timeout() && !self.may_have_run()
    }

    fn raise(self, py: Python<'_>) -> PyErr {
        let raised = CallFailed::new_err(self.to_string());
        _ = raised.value(py).setattr("may_have_run", self.may_have_run());
        raised.set_cause(
            py,
            (!matches!(self.cause(), Error::Failed(_))).then(|| exception(py, self.cause())),
        );
        raised
    }
}

impl Raise for JobError {
    fn is_timeout(&self) -> bool {
        matches!(
            self,
            Self::Endpoint(Error::TimedOut) | Self::Channel(ferrow::oob::Error::TimedOut)
        )
    }

    fn raise(self, py: Python<'_>) -> PyErr {
        match self {
            _ if self.is_timeout() => Error::TimedOut.raise(py),
            Self::Endpoint(error) => error.raise(py),
            other => JobFailed::new_err(other.to_string()),
        }
    }
}

fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let text = error.to_string();
    match *error {
        Error::Ended { outcomes, .. } => ended(py, text, error.is_closed(), Some(outcomes)),
        Error::Send(SendError::Closed) => ended(py, text, true, None),
        Error::Rma(RmaError::Interrupted(_)) => ended(py, text, false, None),
        Error::TimedOut => PyTimeoutError::new_err(text),
        Error::Send(_) | Error::Rma(_) | Error::Limit(_) => PyValueError::new_err(text),
        Error::UnsupportedScheme { .. } | Error::SecretRequired(_) => PyValueError::new_err(text),
        _ => PyOSError::new_err(text),
    }
}

fn ended(py: Python<'_>, text: String, is_closed: bool, outcomes: Option<Outcomes>) -> PyErr {
    let raised = ConnectionEnded::new_err(text);
    let outcomes = outcomes.map(|it| (it.acknowledged, it.unknown, it.not_sent));
    _ = raised.value(py).setattr("is_closed", is_closed);
    _ = raised.value(py).setattr("outcomes", outcomes);
    raised
}
