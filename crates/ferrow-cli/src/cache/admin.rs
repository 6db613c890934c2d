//! `ferrow cache missing`, `schema`, `wait`, `writing` and `flush`.

use std::time::Duration;

use anyhow::Result;
use ferrow::cache::Cache;

use super::location::{KeyFlags, ServerFlags};
use super::selection::Selection;
use crate::{duration, output};

/// The cache that a command is about.
#[derive(clap::Args)]
pub(crate) struct CacheArgs {
    #[command(flatten)]
    key: KeyFlags,
    #[command(flatten)]
    server: ServerFlags,
}

impl CacheArgs {
    pub(super) fn print_schema(self) -> Result<()> {
        let cache = self.watch()?;
        match cache.schema()? {
            Some(schema) => output::print(schema)?,
            None => output::note(format_args!("{} has no schema", cache.info().key)),
        }
        Ok(())
    }

    fn watch(&self) -> Result<Cache> {
        Ok(self.server.connect()?.watch(self.key.key())?)
    }
}

#[derive(clap::Args)]
pub(crate) struct Missing {
    #[command(flatten)]
    cache: CacheArgs,
    /// Where to look; A..B excludes B [default: from 0 to the highest id]
    #[arg(value_name = "ID or A..B", allow_negative_numbers = true)]
    rows: Vec<Selection>,
    /// Print JSON: the first and the last id of each run
    #[arg(long)]
    json: bool,
}

impl Missing {
    pub(super) fn run(self) -> Result<()> {
        let (cache, mut gaps) = (self.cache.watch()?, Vec::new());
        for ids in Selection::resolve(&self.rows, cache.info()) {
            gaps.extend(cache.missing(ids)?.into_iter().map(|gap| gap.into_inner()));
        }
        if self.json {
            return output::print(serde_json::to_string(&gaps)?);
        }
        gaps.into_iter().try_for_each(|(first, last)| match first == last {
            true => output::print(first),
            false => output::print(format_args!("{first}..{}", u128::from(last) + 1)),
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct Wait {
    #[command(flatten)]
    cache: CacheArgs,
    /// Give up after this long [default: when the load fails]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    timeout: Option<Duration>,
}

impl Wait {
    pub(super) fn run(self) -> Result<()> {
        let info = self.cache.watch()?.wait_ready(self.timeout.unwrap_or(Duration::MAX))?;
        output::note(format_args!("{} is {}", info.key, info.state));
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(clap::Args)]
pub(crate) struct Writing {
    #[command(flatten)]
    cache: CacheArgs,
    /// While it is off, new rows are declined
    #[arg(ignore_case = true)]
    switch: Switch,
}

impl Writing {
    pub(super) fn run(self) -> Result<()> {
        let mut cache = self.cache.watch()?;
        cache.set_writable(self.switch == Switch::On)?;
        let info = cache.stat()?;
        output::note(format_args!("{} is {}", info.key, info.state));
        Ok(())
    }
}

#[derive(clap::Args)]
pub(crate) struct Flush {
    #[command(flatten)]
    server: ServerFlags,
}

impl Flush {
    pub(super) fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        client.flush()?;
        output::note(match client.server_info()?.disk {
            Some(_) => "flushed",
            None => "the server has no spill directory, so nothing outlives it",
        });
        Ok(())
    }
}
