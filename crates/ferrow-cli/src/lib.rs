//! The `ferrow` program: `cargo install ferrow-cli`, and then `ferrow --help`.
//!
//! Its flags and JSON keys are stable. This library is not: it exists so that Ferrow's Python
//! module can bring the program in its one binary.
//!
//! ```
//! let status = ferrow_cli::run(&["ferrow".into()], ["--version".into()]);
//! assert_eq!(status, 0);
//! ```

#![forbid(unsafe_code)]

mod cache;
mod demo;
mod doctor;
mod duration;
mod failure;
mod interrupt;
mod output;
mod peers;
mod perf;
mod pipe;
mod progress;
mod run;
mod secret;
mod signals;
mod size;
mod source;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};
#[cfg(any(test, fuzzing))]
pub use source::fuzz;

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
    Run(run::Run),
    /// Show which transports work here, the limits on memory, and what to do about each gap
    Doctor(doctor::Doctor),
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
        Ok(Command::Run(job)) => return job.run(program).unwrap_or_else(failure::report),
        Ok(Command::Doctor(doctor)) => doctor.run(),
        Ok(Command::Completions { shell }) => print_completions(shell),
        Err(usage) => {
            _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    outcome.map_or_else(failure::report, |()| 0)
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "ferrow", &mut script);
    output::print(String::from_utf8_lossy(&script).trim_end())
}
