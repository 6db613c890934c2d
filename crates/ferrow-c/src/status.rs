//! How a call ends. No panic gets past `guard`.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrow::{AddressError, Error, RmaError, SendError, cache};

/// How a call ended. After any but `FERROW_OK`, `ferrow_last_error` says more.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ferrow_status {
    /// It worked.
    FERROW_OK = 0,
    /// Its timeout passed. It had no effect, and may be made again.
    FERROW_TIMED_OUT = 1,
    /// The connection was closed in good order, and has no more messages.
    FERROW_CLOSED = 2,
    /// The connection is over for another reason, or never opened.
    FERROW_ENDED = 3,
    /// An argument is wrong, or past a limit.
    FERROW_INVALID = 4,
    /// The cache or the row is not there.
    FERROW_NOT_FOUND = 5,
    /// Anything else.
    FERROW_FAILED = 6,
}

use ferrow_status::*;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's last call failed. The text stays until its next call fails.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) struct Failure(ferrow_status, String);

pub(crate) fn invalid(text: impl Into<String>) -> Failure {
    Failure(FERROW_INVALID, text.into())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::TimedOut => FERROW_TIMED_OUT,
            Error::Ended { outcomes, .. } if error.is_closed() && outcomes.all_acknowledged() => {
                FERROW_CLOSED
            }
            Error::Send(SendError::Closed) => FERROW_CLOSED,
            Error::Ended { .. } | Error::Rma(RmaError::Interrupted(_)) => FERROW_ENDED,
            Error::Send(_) | Error::Rma(_) | Error::Limit(_) => FERROW_INVALID,
            Error::UnsupportedScheme { .. } | Error::SecretRequired(_) => FERROW_INVALID,
            _ => FERROW_FAILED,
        };
        Self(status, error.to_string())
    }
}

impl From<RmaError> for Failure {
    fn from(error: RmaError) -> Self {
        Error::from(error).into()
    }
}

impl From<AddressError> for Failure {
    fn from(error: AddressError) -> Self {
        invalid(error.to_string())
    }
}

impl From<cache::Error> for Failure {
    fn from(error: cache::Error) -> Self {
        let status = match error {
            cache::Error::NotFound(_) | cache::Error::Dropped(_) => FERROW_NOT_FOUND,
            cache::Error::Invalid(_) | cache::Error::Rejected { .. } => FERROW_INVALID,
            _ => FERROW_FAILED,
        };
        Self(status, error.to_string())
    }
}

#[inline]
pub(crate) fn guard(call: impl FnOnce() -> Result<(), Failure>) -> ferrow_status {
    let panicked = |_| Err(Failure(FERROW_FAILED, "Ferrow panicked, which is a bug in it".into()));
    let Err(Failure(status, text)) = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(panicked)
    else {
        return FERROW_OK;
    };
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    _ = LAST_ERROR.try_with(|last| last.replace(text));
    status
}

/// Drops `object`. Even that may panic.
pub(crate) fn free<T>(object: Option<Box<T>>) {
    _ = catch_unwind(AssertUnwindSafe(|| drop(object)));
}
