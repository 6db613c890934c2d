//! Data goes to standard output and messages to standard error. Neither can cause a panic.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Error, Result};
use ferrow::text::{self, printable};
use unicode_width::UnicodeWidthStr;

/// Whoever read standard output has had enough, as `head` does. The program ends quietly.
#[derive(Debug)]
pub(crate) struct OutputClosed;

impl Display for OutputClosed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output was closed")
    }
}

/// What a failure to write to standard output means.
pub(crate) fn failed(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::BrokenPipe => Error::msg(OutputClosed),
        _ => Error::new(cause).context("cannot write to standard output"),
    }
}

/// Writes a line to standard output.
pub(crate) fn print(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(failed)
}

/// Writes a line to standard error.
pub(crate) fn note(line: impl Display) {
    _ = io::stderr().write_all((printable(&line.to_string()) + "\n").as_bytes());
}

/// Writes `rows` to standard output, in columns.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [_; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    rows.into_iter().try_for_each(|row| {
        let pad =
            |(cell, width): (&String, _)| cell.clone() + &" ".repeat(width + 2 - cell.width());
        print(row.iter().zip(widths).map(pad).collect::<String>().trim_end())
    })
}

/// As in "1 row" and "60,000 rows".
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", text::count(number), if number == 1 { "" } else { "s" })
}
