//! Contenders that are programs of their own.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};

use super::job::Job;
use super::scratch::Scratch;
use crate::cores::Side;
use crate::{Child, Sample};

/// Runs `program`, which has the command line of `c/loops.c`, on both sides. It may keep files in
/// `PEER_FOLDER`, and shared memory under names that start with `PEER_NAME`.
pub(crate) fn turn(program: &Path, job: Job, spins: bool) -> Result<Sample> {
    turn_with(program, &[], job, spins)
}

/// The same, with `settings` in its environment.
pub(super) fn turn_with(
    program: &Path,
    settings: &[(&str, String)],
    job: Job,
    spins: bool,
) -> Result<Sample> {
    let scratch = Scratch::new()?;
    let start = |side: Side, more: &[String]| {
        let mut command = Command::new(program);
        command.envs(settings.iter().cloned());
        command.env("PEER_FOLDER", scratch.folder()).env("PEER_NAME", scratch.name());
        command.arg(job.test.name()).arg(job.size.to_string());
        command.arg(if spins { "spin" } else { "sleep" }).args(more);
        side.start(|| Child::program(&mut command, "cargo xtask bench"))
    };
    let mut listener = start(Side::Listener, &[])?;
    let connector =
        start(Side::Connector, &[listener.line()?, job.duration.as_secs_f64().to_string()])?;
    Ok(job.sample(connector.result()?, spins))
}

/// For a server that says nothing in time, and would take a probing connection for its client.
pub(crate) fn wait_for_listener(program: &str, port: u16) -> Result<()> {
    let (entry, start) = (format!(":{port:04X} 00000000:0000 0A"), Instant::now());
    while !fs::read_to_string("/proc/net/tcp")?.contains(&entry) {
        ensure!(start.elapsed().as_secs() < 30, "{program} does not listen on port {port}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
