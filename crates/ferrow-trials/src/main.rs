//! Tries to break Ferrow. `cargo xtask` builds this program, and runs one of its trials.

#![forbid(unsafe_code)]

use clap::Parser;

/// Tries to break Ferrow.
#[derive(Parser)]
enum Trial {}

fn main() -> anyhow::Result<()> {
    match Trial::try_parse() {
        Ok(trial) => match trial {},
        Err(error) => error.exit(),
    }
}
