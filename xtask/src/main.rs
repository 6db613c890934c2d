//! The workspace's own tasks: `cargo xtask --help`.

#![forbid(unsafe_code)]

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
    Bench {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Check which crate uses which, and where `unsafe` may live
    Check,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Bench { arguments } => {
            let run = ["run", "--release", "--package=ferrow-benches", "--bin=ferrow-bench", "--"];
            Err(cargo().args(run).args(arguments).exec()).context("cannot run cargo")
        }
        Task::Check => {
            let workspace = workspace::Workspace::read()?;
            let breaches = rules::breaches(&workspace);
            ensure!(breaches.is_empty(), "rules are broken:\n  {}", breaches.join("\n  "));
            println!("{} crates keep the rules on edges and `unsafe`", workspace.members.len());
            Ok(())
        }
    }
}

fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}
