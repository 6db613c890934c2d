//! `ferrow cache cat`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;

use anyhow::Result;
use ferrow::cache::{Cache, Error, Missing};

use super::location::{KeyFlags, ServerFlags};
use super::selection::Selection;
use crate::output;
use crate::source::DATA;

const IDS_AT_ONCE: usize = 4096;
const BUFFER_BYTES: usize = 128 << 10;

#[derive(clap::Args)]
pub(crate) struct Cat {
    #[command(flatten)]
    cache: KeyFlags,
    /// Which rows, counted from 0; A..B excludes B, and either end may be left out [default: all]
    #[arg(value_name = "ID or A..B", allow_negative_numbers = true)]
    rows: Vec<Selection>,
    #[command(flatten)]
    server: ServerFlags,
}

impl Cat {
    pub(super) fn run(self) -> Result<()> {
        let mut cache = self.server.connect()?.open(self.cache.key())?;
        // Checked first, so that a mistake writes nothing.
        let ranges = Selection::resolve(&self.rows, &cache.stat_whole()?);
        let written = write(&mut cache, ranges);
        match written.as_ref().err().and_then(|error| error.downcast_ref()) {
            // The cause may be a member of a pool that was lost meanwhile.
            Some(Error::NotFound(Missing::Row(..))) => {
                cache.stat_whole().map_err(Into::into).and(written)
            }
            _ => written,
        }
    }
}

fn write(cache: &mut Cache, ranges: Vec<RangeInclusive<u64>>) -> Result<()> {
    for range in &ranges {
        if let Some(gap) = cache.missing(range.clone())?.first() {
            let (key, id) = (cache.info().key.clone(), *gap.start());
            return Err(Error::from(Missing::Row(key, id)).into());
        }
    }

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
