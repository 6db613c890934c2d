//! Starting a job, against starting the same processes with nothing to join.

use std::env;
use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ferrow::Job;

use crate::{Effort, Metric, Sample, Suite, Target, Work};

pub(crate) const SUITE: Suite =
    Suite { name: "oob", works, roles: &[("ferrow", ferrow), ("rank", rank), ("bare", || Ok(()))] };

const RANKS: usize = 256;
const WALL: Metric = Metric::new("ms");

fn works(_: Effort) -> Vec<Work> {
    vec![
        Work::new(format!("Start {RANKS} ranks, exchange addresses, pass a barrier, exit"))
            .contender("ferrow run", || timed(|| launch("rank")))
            .contender("bare processes", || timed(start_bare))
            .contender("ferrow run, no join", || timed(|| launch("bare")))
            .note(
                "A rank listens on shared memory and TCP, joins, reads its neighbour's addresses \
                 and passes a barrier. A bare process is the same program, which exits at once; \
                 all are started with posix_spawn and then waited for, with no pipes.",
            )
            .target(Target::at_most(WALL, "ferrow run", 2.0).times("bare processes")),
    ]
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Sample> {
    let started = Instant::now();
    work()?;
    Ok(Sample::new().with(WALL, started.elapsed().as_secs_f64() * 1e3))
}

/// The command line of one of this suite's roles. What follows it is the role's.
fn command_line(role: &str) -> Result<Vec<OsString>> {
    let arguments = [SUITE.name, "--role", role, "--"].map(OsString::from);
    Ok([env::current_exe()?.into()].into_iter().chain(arguments).collect())
}

fn command(role: &str) -> Result<Command> {
    let line = command_line(role)?;
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]).stdin(Stdio::null());
    Ok(command)
}

fn launch(role: &str) -> Result<()> {
    let mut launcher = command("ferrow")?;
    launcher.args(["run", "-n", &RANKS.to_string(), "--"]).args(command_line(role)?);
    let status = launcher.status()?;
    ensure!(status.success(), "`ferrow run` ended with {status}");
    Ok(())
}

fn start_bare() -> Result<()> {
    let mut bare = command("bare")?;
    let children: Vec<_> = (0..RANKS).map(|_| bare.spawn()).collect::<Result<_, _>>()?;
    for mut child in children {
        ensure!(child.wait()?.success(), "a bare process failed");
    }
    Ok(())
}

/// Stands in for the `ferrow` program, with the same code.
fn ferrow() -> Result<()> {
    let arguments = env::args_os().skip_while(|argument| argument != "--").skip(1);
    std::process::exit(ferrow_cli::run(&command_line("ferrow")?, arguments).into())
}

fn rank() -> Result<()> {
    let job = Job::join()?;
    for route in ["ferrow.shm", "ferrow.tcp"] {
        job.get((job.rank() + 1) % job.size(), route).context("an address is missing")?;
    }
    Ok(job.barrier()?)
}
