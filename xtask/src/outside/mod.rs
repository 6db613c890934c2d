//! Uses the last commit as a new user would, from empty directories outside the checkout.
//!
//! The checks build without optimisation, and most share one target directory. It stays in the
//! user's cache directory for the next run. Nothing is published.

mod bench;
mod packages;
mod place;
mod program;
mod projects;
mod python;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::place::Place;

#[derive(clap::Args)]
pub(crate) struct Outside {
    /// The checks to run [default: all but bench]
    checks: Vec<Check>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Check {
    /// A program on ferrow-wire, without libfabric, the cache or bincode
    Wire,
    /// The same on ferrow-socket
    Socket,
    /// A transport of one's own passes the conformance suite, and serves the cache
    Transport,
    /// The facade as a git dependency, with its default features and with each alone
    Facade,
    /// Every published crate makes a whole package, and the program installs from those
    Packages,
    /// The program installs from a git URL
    GitInstall,
    /// bash completes the program's commands and flags
    Completions,
    /// The Python package installs from its wheel, its source archive and a git URL
    Python,
    /// The quick benchmarks end in time and name missing peers. It needs an idle machine
    Bench,
}

impl Outside {
    pub(crate) fn run(mut self) -> Result<()> {
        if self.checks.is_empty() {
            self.checks.extend(Check::value_variants().iter().filter(|it| **it != Check::Bench));
        }
        let place = Place::prepare()?;
        let mut failed = Vec::new();
        for check in self.checks {
            let name = check.to_possible_value().expect("none is skipped").get_name().to_owned();
            let start = Instant::now();
            match check.run(&place) {
                Ok(()) => println!("passed: {name}, in {} s", start.elapsed().as_secs()),
                Err(error) => {
                    println!("FAILED: {name}: {error:#}");
                    failed.push(name);
                }
            }
        }
        ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
        Ok(())
    }
}

impl Check {
    fn run(self, place: &Place) -> Result<()> {
        match self {
            Self::Wire => projects::wire(place),
            Self::Socket => projects::socket(place),
            Self::Transport => projects::transport(place),
            Self::Facade => projects::facade(place),
            Self::Packages => packages::check(place),
            Self::GitInstall => program::demo(place),
            Self::Completions => program::completions(place),
            Self::Python => python::check(place),
            Self::Bench => bench::check(place),
        }
    }
}
