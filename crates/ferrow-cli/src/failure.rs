//! How an error reaches the user: the thing and the cause on one line, the help on the next.

use std::fmt;

use anyhow::{Error, Result};

use crate::output;

/// An error that knows its help text. Context can be added above it as above any other.
#[derive(Debug)]
struct WithHelp {
    error: Error,
    help: String,
}

impl fmt::Display for WithHelp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(&self.error))
    }
}

impl std::error::Error for WithHelp {}

/// A new error, with its help text.
pub(crate) fn with_help(problem: impl Into<String>, help: impl Into<String>) -> Error {
    WithHelp { error: Error::msg(problem.into()), help: help.into() }.into()
}

pub(crate) trait Help<T> {
    /// Gives the error its help text, in place of any that it had.
    fn help(self, help: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<Error>> Help<T> for Result<T, E> {
    fn help(self, help: impl Into<String>) -> Result<T> {
        self.map_err(|error| WithHelp { error: error.into(), help: help.into() }.into())
    }
}

/// The help text that `error` was given, if any.
pub(crate) fn help_of(error: &Error) -> Option<&str> {
    error.downcast_ref::<WithHelp>().map(|error| error.help.as_str())
}

pub(crate) fn print(problem: &str, help: Option<&str>) {
    output::note(format_args!("error: {problem}"));
    if let Some(help) = help {
        output::note(format_args!("  help: {help}"));
    }
}

/// `error` and its causes on one line. A cause that the error above it quotes is not repeated.
pub(crate) fn describe(error: &Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |line, cause| {
        if line.ends_with(&cause) { line } else { format!("{line}: {cause}") }
    })
}
