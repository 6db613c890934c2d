//! One turn of a program that has the command line of `c/loops.c`.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::job::Job;
use super::scratch::Scratch;
use crate::{Child, Sample};

/// Runs `program` on both sides. It may keep files in `PEER_FOLDER`, and shared memory under
/// names that start with `PEER_NAME`.
pub(crate) fn turn(program: &Path, job: Job, spins: bool) -> Result<Sample> {
    let scratch = Scratch::new()?;
    let start = |more: &[String]| {
        let mut command = Command::new(program);
        command.env("PEER_FOLDER", scratch.folder()).env("PEER_NAME", scratch.name());
        command.arg(job.test.name()).arg(job.size.to_string());
        command.arg(if spins { "spin" } else { "sleep" }).args(more);
        Child::program(&mut command, "cargo xtask bench")
    };
    let mut listener = start(&[])?;
    let connector = start(&[listener.line()?, job.duration.as_secs_f64().to_string()])?;
    Ok(job.sample(connector.result()?, spins))
}
