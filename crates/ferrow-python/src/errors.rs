//! The package's exceptions, and which of the client's errors becomes which.

use ferrow::EndReason;
use ferrow::cache::{Decline, Error, Key, Missing};
use pyo3::exceptions::{PyException, PyKeyError, PyTypeError, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(ferrow, CacheError, PyException, "The cache or its server refused.");
create_exception!(ferrow, ServerGone, CacheError, "The server cannot be reached, or is silent.");
create_exception!(ferrow, CacheFull, CacheError, "There is no room for a row or a new cache.");
create_exception!(ferrow, CacheDropped, CacheError, "The cache is no longer there.");
create_exception!(ferrow, RowConflict, CacheError, "The id already has a row, which differs.");
create_exception!(ferrow, UnsupportedRow, PyTypeError, "A row holds what cannot be stored.");

/// What gives a cache more room, when `reason` is why it has none.
fn more_room(reason: &Decline) -> String {
    let way = match reason {
        Decline::DiskBudget(_) => "set a larger FERROW_DISK",
        Decline::DiskFailed(_) => "free space on the disk of FERROW_SPILL_DIR",
        Decline::Descriptors(_) => "start the server under a larger `ulimit -n`",
        Decline::LowHeadroom | Decline::System(_) => "free some memory, or set a FERROW_SPILL_DIR",
        _ => "set a larger FERROW_MEMORY or a FERROW_SPILL_DIR",
    };
    format!("drop a cache that `ferrow cache list` shows, or {way}")
}

/// What can go wrong while the GIL is released.
pub(crate) enum Failure {
    Cache(Error),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Cache(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Cache(error) => exception(&error),
            Failure::Python(error) => error,
        }
    }
}

pub(crate) fn exception(error: &Error) -> PyErr {
    let with = |help: Option<&str>| match help {
        Some(help) => format!("{error}; {help}"),
        None => error.to_string(),
    };
    match error {
        Error::NotFound(Missing::Row(_, id)) => PyKeyError::new_err(*id),
        Error::Invalid(_) => PyValueError::new_err(with(None)),
        _ if error.is_other_version() => CacheError::new_err(with(error.help())),
        Error::Connect { reason: EndReason::Unauthorized(_) | EndReason::Rejected(_), .. } => {
            CacheError::new_err(with(error.help()))
        }
        Error::Connect { .. } | Error::Disconnected { .. } | Error::TimedOut { .. } => {
            ServerGone::new_err(with(None))
        }
        Error::NotFound(Missing::Share(..)) => ServerGone::new_err(with(error.help())),
        Error::NotFound(Missing::Member(_)) => ServerGone::new_err(with(Some(
            "bring that member back. If it is gone for good, take it off the list, and drop with \
             give_up_lost_members=True",
        ))),
        Error::Full { reason, .. } => CacheFull::new_err(with(Some(&more_room(reason)))),
        Error::Dropped(_) | Error::NotFound(_) => CacheDropped::new_err(with(None)),
        Error::Conflict { .. } => RowConflict::new_err(with(Some("a row never changes"))),
        _ => CacheError::new_err(with(error.help())),
    }
}

/// The exception for rows that the cache `key` did not take.
pub(crate) fn declined(key: &Key, reason: &Decline) -> PyErr {
    let problem = format!("the cache {key} did not take a row: {reason}");
    match reason {
        Decline::WritingOff => CacheError::new_err(problem),
        Decline::OwnerAway => ServerGone::new_err(problem),
        _ => CacheFull::new_err(format!("{problem}; {}", more_room(reason))),
    }
}
