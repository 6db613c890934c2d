//! `ferrow cache configure`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ferrow::cache::{Room, ServerInfo};
use ferrow::text;

use super::location::ServerFlags;
use super::serve::{describe_budgets, parse_budget, parse_size};
use crate::failure::with_help;
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Configure {
    /// Raise the memory budget to this: a size such as 8GiB, or a share of what this machine or
    /// container has
    #[arg(long, value_name = "SIZE", value_parser = parse_budget, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// Give a local server its first spill directory, to which its caches are then written
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    /// Raise the disk budget to this
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    disk: Option<u64>,
    /// Say nothing if the server has these settings already
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl Configure {
    pub(super) fn run(self) -> Result<()> {
        let room = self.memory.into_iter().fold(Room::new(), Room::memory_budget);
        let room = self.spill_dir.iter().fold(room, Room::spill_directory);
        let room = self.disk.into_iter().fold(room, Room::disk_budget);
        let members = self.server.connect_quietly()?.members();
        let mut outcome = Ok(());
        for member in members {
            let (address, client) = (member.address, member.client?);
            let before = client.server_info()?;
            let is_needed = self.difference(&before).is_some();
            let after = if is_needed { client.configure(room.clone())? } else { before };
            let budgets = describe_budgets(&after);
            match self.difference(&after) {
                Some(why) => {
                    let problem = format!("the server at {address} goes on with {budgets}: {why}");
                    outcome = Err(with_help(problem, "`ferrow cache stop` lets a new one start"));
                }
                None if self.quiet && !is_needed => {}
                None => output::note(format_args!("the server at {address} now has {budgets}")),
            }
        }
        outcome
    }

    /// Why `server` cannot be made to have these settings, unless it has them.
    fn difference(&self, server: &ServerInfo) -> Option<String> {
        let lower = |flag: &str, asked: Option<u64>, budget: u64| {
            let asked = text::size(asked.filter(|&asked| asked != budget)?);
            Some(format!("{flag} is {asked}, and a budget cannot shrink"))
        };
        let is_same = |a: &Path, b: &str| fs::canonicalize(a).ok() == fs::canonicalize(b).ok();
        let disk = match (&server.disk, &self.spill_dir) {
            (Some(disk), Some(asked)) if !is_same(asked, &disk.directory) => {
                Some(format!("--spill-dir is {asked:?}, and a server keeps its first"))
            }
            (Some(disk), _) => lower("--disk", self.disk, disk.budget_bytes),
            (None, None) if self.disk.is_none() => None,
            (None, _) => Some("--disk needs --spill-dir".into()),
        };
        disk.or_else(|| lower("--memory", self.memory, server.memory_budget_bytes))
    }
}
