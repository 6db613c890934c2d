//! `ferrow run`: two processes, each of which ends the job if the other is killed.
//!
//! ```text
//! launcher ── daemon ─┬─ rank 0 ── its children
//!                     └─ rank 1
//! ```
//!
//! The launcher is the process that the user started. It only passes on signals. The daemon starts
//! the ranks, serves their channel, forwards their output and adopts their orphans. The ranks are
//! in the launcher's process group, so a terminal treats them as it does any command. The daemon
//! is in one of its own, so that it survives a SIGKILL to that group.

mod daemon;
mod family;
mod forward;
mod launcher;
mod lines;
mod orders;
mod ranks;
mod supervisor;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use ferrow::oob::{JobId, MAX_RANKS};

#[derive(clap::Args)]
pub(crate) struct Run {
    /// How many processes to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    #[arg(allow_negative_numbers = true)]
    ranks: u32,
    /// Start each line of output with its rank
    #[arg(long)]
    tag_output: bool,
    /// How long processes that are asked to end have, before they are killed
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = crate::duration::parse)]
    grace: Duration,
    /// Be the daemon of this job, for the launcher on standard input
    #[arg(long, hide = true)]
    daemon_of: Option<JobId>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_ranks(text: &str) -> Result<u32, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("a job has a whole number of ranks, from 1 to {MAX_RANKS}"))
}

impl Run {
    /// Returns the exit status.
    pub(crate) fn run(self, program: &[OsString]) -> Result<u8> {
        match &self.daemon_of {
            Some(job) => daemon::run(&self, job),
            None => launcher::run(&self, program),
        }
    }

    /// The arguments that make this program the daemon of `job`.
    fn for_daemon(&self, job: &JobId) -> Vec<OsString> {
        let flags = [
            "run".into(),
            format!("--daemon-of={job}"),
            format!("--ranks={}", self.ranks),
            format!("--grace={}s", self.grace.as_secs_f64()),
        ];
        let flags = flags.into_iter().chain(self.tag_output.then(|| "--tag-output".into()));
        flags.chain(["--".into()]).map(OsString::from).chain(self.command.clone()).collect()
    }
}
