//! `ferrow cache load`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use ferrow::cache::CacheOptions;
use ferrow::text;

use super::location::{KeyFlags, ServerFlags};
use super::{describe, serve};
use crate::{output, progress, source};

#[derive(clap::Args)]
pub(crate) struct Load {
    #[command(flatten)]
    cache: KeyFlags,
    /// A folder or tar file (a row for each file), or a .npy, .npz or IDX file (a row for each
    /// first index); all but .npz may be gzipped, or come from standard input as -
    path: PathBuf,
    /// Load only this array of a .npz file; repeat it for more columns [default: all]
    #[arg(long = "array", value_name = "NAME")]
    arrays: Vec<String>,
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
        source::read_arrays(
            &self.path,
            &self.arrays,
            &progress::bar(),
            &mut |layout, rows, bytes| Ok(loader.push_from(layout, rows, bytes)?),
        )?;
        let info = loader.finish()?;
        if self.json {
            return output::print(describe::to_json(&info));
        }
        let (rows, size) = (output::count(info.rows, "row"), text::size(info.data_bytes));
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
