//! The workspace's own tasks: `cargo xtask --help`.

#![forbid(unsafe_code)]

mod bindings;
mod fuzz;
mod rules;
mod workspace;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// The workspace's own tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the benchmarks in release mode and run them
    #[command(disable_help_flag = true)]
    Bench(Forwarded),
    /// Regenerate the bindings to libfabric from its headers
    Bindings,
    /// Hold the cache to a model, through kills, power cuts and damage
    #[command(disable_help_flag = true)]
    CacheModel(Forwarded),
    /// Check which crate uses which, and where `unsafe` may live
    Check,
    /// Fuzz the parsers
    Fuzz(fuzz::Fuzz),
    /// Run generated scenarios, and hold the transport to its delivery promise
    #[command(disable_help_flag = true)]
    Scenarios(Forwarded),
    /// Run mixed load and faults, and fail if memory, descriptors or threads keep growing
    #[command(disable_help_flag = true)]
    Soak(Forwarded),
}

/// Arguments that another program reads.
#[derive(clap::Args)]
struct Forwarded {
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Bench(Forwarded { arguments }) => {
            let run = ["run", "--release", "--package=ferrow-benches", "--bin=ferrow-bench", "--"];
            Err(cargo().args(run).args(arguments).exec()).context("cannot run cargo")
        }
        Task::Bindings => bindings::regenerate(),
        Task::CacheModel(Forwarded { arguments }) => trial("cache-model", arguments),
        Task::Fuzz(fuzz) => fuzz.run(),
        Task::Scenarios(Forwarded { arguments }) => trial("scenarios", arguments),
        Task::Soak(Forwarded { arguments }) => trial("soak", arguments),
        Task::Check => {
            let workspace = workspace::Workspace::read()?;
            let breaches = rules::breaches(&workspace);
            ensure!(breaches.is_empty(), "rules are broken:\n  {}", breaches.join("\n  "));
            println!("{} crates keep the rules on edges and `unsafe`", workspace.members.len());
            Ok(())
        }
    }
}

/// Builds the trials in release mode, and becomes the one of this name.
fn trial(name: &str, arguments: Vec<OsString>) -> Result<()> {
    let run = ["run", "--release", "--package=ferrow-trials", "--bin=ferrow-trials", "--", name];
    Err(cargo().args(run).args(arguments).exec()).context("cannot run cargo")
}

fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}
