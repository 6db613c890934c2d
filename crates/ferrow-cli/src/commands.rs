//! The top-level commands, and what becomes of their errors.

use std::ffi::OsString;

use clap::{CommandFactory, Parser};

use crate::output::{self, OutputClosed};
use crate::{cache, demo, doctor, failure, launch, perf, pipe, secret};

/// Ferries rows: one copy of a data set, read by many processes at memory speed.
#[derive(Parser)]
#[command(name = "ferrow", version)]
enum Command {
    /// Load a data set into a private server, and read it from several processes
    Demo(demo::Demo),
    /// Serve, load, read and manage caches
    #[command(subcommand)]
    Cache(cache::Command),
    /// Carry standard input to another process's standard output, across broken connections
    #[command(subcommand)]
    Pipe(pipe::Command),
    /// Measure round trips and streams between two processes
    #[command(subcommand)]
    Perf(perf::Command),
    /// Start a job: a daemon, and N processes that reach each other by rank
    Run(launch::Run),
    /// Show which transports work here, the limits on memory, and what to do about each gap
    Doctor(doctor::Doctor),
    /// Print a new secret that nobody can guess, for --secret-file or FERROW_SECRET
    Secret,
    /// Print a script that makes a shell complete these commands
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Runs the command in `arguments`, and returns its exit status. It may take over signals.
///
/// `program` is the command line that would start this program again, without any arguments.
pub fn run(program: &[OsString], arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments: Vec<_> = arguments.into_iter().collect();
    let outcome = match Command::try_parse_from([&"ferrow".into()].into_iter().chain(&arguments)) {
        Ok(Command::Demo(demo)) => demo.run(program),
        Ok(Command::Cache(command)) => command.run(&[program, &arguments].concat()),
        Ok(Command::Pipe(command)) => command.run(),
        Ok(Command::Perf(command)) => command.run(),
        Ok(Command::Run(job)) => return job.run(program).unwrap_or_else(report),
        Ok(Command::Doctor(doctor)) => doctor.run(),
        Ok(Command::Secret) => secret::random_text().and_then(output::print),
        Ok(Command::Completions { shell }) => print_completions(shell),
        Err(usage) => {
            _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    outcome.map_or_else(report, |()| 0)
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "ferrow", &mut script);
    output::print(String::from_utf8_lossy(&script).trim_end())
}

/// Prints `error`, and returns the exit status.
fn report(error: anyhow::Error) -> u8 {
    if error.is::<OutputClosed>() {
        return 0;
    }
    let help = failure::help_of(&error).or_else(|| cache::help(error.downcast_ref()?));
    failure::print(&failure::describe(&error), help);
    1
}
