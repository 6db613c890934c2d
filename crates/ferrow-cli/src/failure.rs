//! How an error reaches the user: the thing and the cause on one line, the way out on the next.

use std::fmt;

use anyhow::{Error, Result};

use crate::output::{self, ReaderLeft};

/// An error that knows its way out. Context can be added above it as above any other.
#[derive(Debug)]
struct Helped {
    error: Error,
    help: String,
}

impl fmt::Display for Helped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.error)
    }
}

impl std::error::Error for Helped {}

/// A new error, with its way out.
pub(crate) fn with_help(problem: impl Into<String>, help: impl Into<String>) -> Error {
    Helped { error: Error::msg(problem.into()), help: help.into() }.into()
}

pub(crate) trait Help<T> {
    /// Gives the error its way out, in place of any that it had.
    fn help(self, help: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<Error>> Help<T> for Result<T, E> {
    fn help(self, help: impl Into<String>) -> Result<T> {
        self.map_err(|error| Helped { error: error.into(), help: help.into() }.into())
    }
}

/// Prints `error`, and returns the exit status.
pub(crate) fn report(error: Error) -> u8 {
    if error.is::<ReaderLeft>() {
        return 0;
    }
    output::note(format_args!("error: {error:#}"));
    let own = error.downcast_ref::<Helped>().map(|helped| helped.help.as_str());
    if let Some(help) = own.or_else(|| crate::cache::help(error.downcast_ref()?)) {
        output::note(format_args!("  help: {help}"));
    }
    1
}
