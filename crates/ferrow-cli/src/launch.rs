//! `ferrow run`: the flags of a [`Launcher`].

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use ferrow::job::Launcher;
use ferrow::oob::{JobId, MAX_RANKS};

use crate::failure;

#[derive(clap::Args)]
pub(crate) struct Run {
    /// How many processes to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    #[arg(allow_negative_numbers = true)]
    ranks: u32,
    /// Start each line of output with its rank
    #[arg(long)]
    tag_output: bool,
    /// How long processes that are asked to end have, before they are killed [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = crate::duration::parse)]
    grace: Option<Duration>,
    /// Go on when a rank fails, and start each rank again up to N times
    #[arg(long, value_name = "N")]
    restart: Option<u32>,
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
        let directory = ferrow::cache::local_directory()?;
        let launcher = Launcher::new(self.ranks, self.command.clone(), directory);
        let launcher = self.grace.into_iter().fold(launcher, Launcher::grace);
        let launcher = self.restart.into_iter().fold(launcher, Launcher::restart);
        let launcher = launcher.tag_output(self.tag_output);
        let outcome = match &self.daemon_of {
            Some(job) => launcher.run_daemon(job),
            None => launcher.run(|job| self.daemon_command(program, job)),
        };
        Ok(outcome.unwrap_or_else(|error| {
            failure::print(&error.to_string(), error.help);
            error.status
        }))
    }

    /// Starts `program` again with the same flags, as the daemon of `job`.
    fn daemon_command(&self, program: &[OsString], job: &JobId) -> Command {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).arg("run").arg(format!("--daemon-of={job}"));
        command.arg(format!("--ranks={}", self.ranks));
        command.args(self.grace.map(|grace| format!("--grace={}s", grace.as_secs_f64())));
        command.args(self.restart.map(|restarts| format!("--restart={restarts}")));
        command.args(self.tag_output.then_some("--tag-output")).arg("--").args(&self.command);
        command
    }
}
