//! Tries to break Ferrow. `cargo xtask` builds this program, and runs one of its trials.

#![forbid(unsafe_code)]

mod cache;
mod role;
mod scenarios;
mod soak;
mod streamer;

use std::process::ExitCode;

use clap::Parser;

/// Tries to break Ferrow.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Trial {
    /// Hold the cache to a model, through kills, power cuts and damage
    CacheModel(cache::Trial),
    /// Run generated scenarios, and hold the transport to its delivery promise
    Scenarios(scenarios::Scenarios),
    /// Print an address, and obey a scenario's commands on standard input
    Worker(scenarios::Worker),
    /// Run mixed load and faults, and fail if memory, descriptors or threads keep growing
    Soak(soak::Soak),
    // The parts that other processes play in those, and in the tests.
    #[command(hide = true)]
    CacheServer(cache::Serve),
    #[command(hide = true)]
    Echo(soak::Echo),
    #[command(hide = true)]
    Streamer(streamer::Streamer),
    #[command(hide = true)]
    Victim(soak::Victim),
}

fn main() -> ExitCode {
    let result = match Trial::parse() {
        Trial::CacheModel(trial) => trial.run(),
        Trial::Scenarios(scenarios) => scenarios.run(),
        Trial::Worker(worker) => worker.run(),
        Trial::Soak(soak) => soak.run(),
        Trial::CacheServer(server) => server.run(),
        Trial::Echo(echo) => echo.run(),
        Trial::Streamer(streamer) => streamer.run(),
        Trial::Victim(victim) => victim.run(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
