//! The workspace's own tasks: `cargo xtask --help`.

#![forbid(unsafe_code)]

mod api;
mod bindings;
mod folders;
mod fuzz;
mod notices;
mod outside;
mod portability;
mod rules;
mod toolchain;
mod wheels;
mod workspace;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use xshell::Shell;

/// The workspace's own tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the workspace for aarch64, with a cross compiler from conda-forge
    Aarch64,
    /// Compare each published crate's public API with its listing in api/
    Api(api::Api),
    /// Build the benchmarks in release mode and run them
    #[command(disable_help_flag = true)]
    Bench(Forwarded),
    /// Regenerate the bindings to libfabric from its headers
    Bindings,
    /// Hold the cache to a model, through kills, power cuts and damage
    #[command(disable_help_flag = true)]
    CacheModel(Forwarded),
    /// Check which crate and which folder uses which, and where `unsafe` may live
    Check,
    /// Fuzz the parsers
    Fuzz(fuzz::Fuzz),
    /// Check that the workspace compiles with its `rust-version`, from conda-forge
    OldestRust,
    /// Use the last commit as a new user would, from empty directories outside the checkout
    Outside(outside::Outside),
    /// Run generated scenarios, and hold the transport to its delivery promise
    #[command(disable_help_flag = true)]
    Scenarios(Forwarded),
    /// Run mixed load and faults, and fail if memory, descriptors or threads keep growing
    #[command(disable_help_flag = true)]
    Soak(Forwarded),
    /// Test verbs on a software RoCE card, in an emulated machine
    Verbs {
        /// Run only the command and a few scenarios
        #[arg(long)]
        short: bool,
    },
    /// Build the Python package's manylinux wheels and source distribution in dist/, and test them
    Wheels(wheels::Wheels),
}

/// Arguments that another program reads.
#[derive(clap::Args)]
struct Forwarded {
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Aarch64 => portability::build_for_aarch64(),
        Task::Api(api) => api.run(),
        Task::Bench(Forwarded { arguments }) => {
            let run = ["run", "--release", "--package=ferrow-benches", "--bin=ferrow-bench", "--"];
            Err(cargo().args(run).args(arguments).exec()).context("cannot run cargo")
        }
        Task::Bindings => bindings::regenerate(),
        Task::CacheModel(Forwarded { arguments }) => trial("cache-model", arguments),
        Task::Fuzz(fuzz) => fuzz.run(),
        Task::OldestRust => portability::check_with_oldest_rust(),
        Task::Outside(outside) => outside.run(),
        Task::Scenarios(Forwarded { arguments }) => trial("scenarios", arguments),
        Task::Soak(Forwarded { arguments }) => trial("soak", arguments),
        Task::Verbs { short } => {
            let script = shell()?.current_dir().join("ci/verbs.sh");
            Err(Command::new(script).args(short.then_some("--short")).exec())
                .context("cannot run ci/verbs.sh")
        }
        Task::Wheels(wheels) => wheels.run(),
        Task::Check => {
            let workspace = workspace::Workspace::read()?;
            let mut breaches = rules::breaches(&workspace);
            for member in workspace.members.iter().map(|id| &workspace.crates[id]) {
                for (root, _) in member.roots.iter().filter(|(root, _)| root.ends_with("lib.rs")) {
                    breaches.extend(folders::cycles(root)?);
                }
            }
            ensure!(breaches.is_empty(), "rules are broken:\n  {}", breaches.join("\n  "));
            println!(
                "{} crates keep the rules on edges, folders and `unsafe`",
                workspace.members.len()
            );
            Ok(())
        }
    }
}

/// Builds the trials in release mode, and becomes the one of this name.
fn trial(name: &str, arguments: Vec<OsString>) -> Result<()> {
    let run = ["run", "--release", "--package=ferrow-trials", "--bin=ferrow-trials", "--", name];
    Err(cargo().args(run).args(arguments).exec()).context("cannot run cargo")
}

/// A shell at the top of the checkout.
fn shell() -> Result<Shell> {
    let shell = Shell::new()?;
    shell.change_dir(std::fs::canonicalize(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?);
    Ok(shell)
}

fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}
