//! `ferrow cache load`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use ferrow::cache::CacheOptions;
use indicatif::HumanBytes;

use super::location::{KeyFlags, ServerFlags};
use super::{describe, serve};
use crate::{output, progress, source};

#[derive(clap::Args)]
pub(crate) struct Load {
    #[command(flatten)]
    cache: KeyFlags,
    /// A folder (a row for each file), or a .npy or IDX file, gzipped or not (a row for each
    /// first index); - reads such a file from standard input
    path: PathBuf,
    /// The most memory that this cache may hold
    #[arg(long, value_name = "SIZE", value_parser = serve::parse_size, allow_hyphen_values = true)]
    memory_limit: Option<u64>,
    /// Fail unless the server has a spill directory
    #[arg(long)]
    spill: bool,
    /// Keep the rows in memory only
    #[arg(long, conflicts_with = "spill")]
    no_spill: bool,
    /// Describe the loaded cache as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl Load {
    pub(super) fn run(self) -> Result<()> {
        let start = Instant::now();
        let options =
            self.memory_limit.into_iter().fold(CacheOptions::new(), CacheOptions::memory_limit);
        let options = if self.spill || self.no_spill { options.spill(self.spill) } else { options };
        let mut loader = self.server.connect()?.load_with(self.cache.key(), options)?;
        source::read(&self.path, &progress::bar(), &mut |layout, rows, bytes| {
            Ok(loader.push_from(layout, rows, bytes)?)
        })?;
        let info = loader.finish()?;
        if self.json {
            return output::print(describe::to_json(&info));
        }
        let (rows, size) = (output::count(info.rows, "row"), HumanBytes(info.data_bytes));
        let seconds = start.elapsed().as_secs_f64();
        output::note(format_args!("loaded {}: {rows}, {size}, in {seconds:.2} s", info.key));
        if let rows @ 1.. = info.rows_on_disk() {
            output::note(format_args!(
                "memory is full, so {} will be read from disk",
                output::count(rows, "row")
            ));
        }
        Ok(())
    }
}
