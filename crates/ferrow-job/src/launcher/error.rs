//! Why a job failed.

use std::{fmt, io};

pub(super) type Result<T> = std::result::Result<T, LaunchError>;

/// Why a job could not start, or what ended it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct LaunchError {
    message: String,
    /// What the user can do about it.
    pub help: Option<&'static str>,
    /// The exit status that a shell would give.
    pub status: u8,
}

impl LaunchError {
    pub(super) fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), help: None, status: 1 }
    }

    /// Makes "cannot `action`: cause" of an error.
    pub(super) fn cannot<E: fmt::Display>(action: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::new(format!("cannot {action}: {cause}"))
    }

    pub(super) fn with_help(self, help: &'static str) -> Self {
        Self { help: Some(help), ..self }
    }

    pub(super) fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }
}

impl From<io::Error> for LaunchError {
    fn from(error: io::Error) -> Self {
        Self::new(error)
    }
}
