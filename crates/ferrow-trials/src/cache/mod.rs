//! The cache against a model: generated calls, kills, power cuts and damage, on real processes.

mod episode;
mod faults;
mod model;
mod server;

use std::collections::BTreeMap;

use anyhow::{Context, Result};

pub(crate) use self::episode::Episode;
pub(crate) use self::model::{Contents, IDS};
pub(crate) use self::server::Serve;

/// How often each kind of step was taken, and how often the faults that may miss did not.
pub(crate) type Tally = BTreeMap<&'static str, u64>;

#[derive(clap::Args)]
pub(crate) struct Trial {
    /// How many seeds to run
    #[arg(long, value_name = "N", default_value_t = 100)]
    seeds: u64,
    /// The first seed
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
}

impl Trial {
    pub(crate) fn run(self) -> Result<()> {
        let mut tally = Tally::new();
        for seed in (0..self.seeds).map(|n| self.seed.wrapping_add(n)) {
            Episode::run(seed, &mut tally).with_context(|| {
                format!("seed {seed} failed: cargo xtask cache-model --seeds 1 --seed {seed}")
            })?;
        }
        tally.iter().for_each(|(kind, count)| println!("{count:>9}  {kind}"));
        println!("{} seeds passed", self.seeds);
        Ok(())
    }
}
