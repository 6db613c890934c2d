//! `ferrow cache cat`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::str::FromStr;

use anyhow::Result;

use super::location::ServerFlags;
use crate::failure::with_help;
use crate::output;
use crate::source::DATA;

const IDS_AT_ONCE: usize = 4096;
const BUFFER_BYTES: usize = 128 << 10;

#[derive(clap::Args)]
pub(crate) struct Cat {
    /// The cache
    name: String,
    /// Which rows, counted from 0; A..B excludes B, and either end may be left out [default: all]
    #[arg(value_name = "ID or A..B", allow_negative_numbers = true)]
    rows: Vec<Selection>,
    #[command(flatten)]
    server: ServerFlags,
}

impl Cat {
    pub(super) fn run(mut self) -> Result<()> {
        let mut cache = self.server.connect()?.open(&self.name)?;
        let rows = cache.info().rows;
        if self.rows.is_empty() {
            self.rows.push(Selection { start: 0, end: None });
        }
        // Checked first, so that a mistake writes nothing.
        let ranges = self.rows.iter().map(|selection| selection.within(rows));
        let ranges = ranges.collect::<Result<Vec<_>, _>>().map_err(|id| {
            let help = format!("it has {}, and ids start at 0", output::count(rows, "row"));
            with_help(format!("cache {:?} has no row {id}", self.name), help)
        })?;

        // `Stdout` would search every row for line ends.
        let stdout = io::stdout().as_fd().try_clone_to_owned().map_err(output::failed)?;
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, File::from(stdout));
        let mut ids = ranges.into_iter().flatten().peekable();
        while ids.peek().is_some() {
            let batch: Vec<u64> = ids.by_ref().take(IDS_AT_ONCE).collect();
            cache.for_each(&batch, |_, row| {
                match row.column(DATA) {
                    Some(data) => out.write_all(data),
                    None => row.columns().try_for_each(|(_, bytes)| out.write_all(bytes)),
                }
                .map_err(output::failed)
            })?;
        }
        out.flush().map_err(output::failed)
    }
}

#[derive(Clone)]
struct Selection {
    start: u64,
    end: Option<u64>,
}

impl Selection {
    /// Its ids, or the first of them that a cache of `rows` lacks.
    fn within(&self, rows: u64) -> Result<Range<u64>, u64> {
        let end = self.end.unwrap_or(rows);
        if self.start.max(end) > rows { Err(self.start.max(rows)) } else { Ok(self.start..end) }
    }
}

impl FromStr for Selection {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = |text: &str| {
            text.trim()
                .parse::<u64>()
                .map_err(|_| "write an id such as 7, or a range such as 0..10")
        };
        let Some((start, end)) = text.split_once("..") else {
            return id(text).map(|start| Self { start, end: Some(start.saturating_add(1)) });
        };
        let bound = |text: &str| (!text.trim().is_empty()).then(|| id(text)).transpose();
        match (bound(start)?.unwrap_or(0), bound(end)?) {
            (start, Some(end)) if end < start => Err("the range ends before it starts"),
            (start, end) => Ok(Self { start, end }),
        }
    }
}
