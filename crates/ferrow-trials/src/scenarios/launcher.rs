//! Starting workers on each transport.

use std::process::Command;
use std::str::FromStr;
use std::thread::{self, JoinHandle};
use std::{env, fmt, io};

use anyhow::{Context, Result};
use ferrow::oob::{Daemon, DaemonHandle, JobId, Session};
use ferrow_testkit::scenario::{Driver, Launch, Processes};
use tempfile::TempDir;

use crate::role::own_loopback;

/// A rank that has failed stays failed, so each restart takes another.
const RANKS: u32 = 64;

/// What scenarios run on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Simulator,
    Tcp,
    Unix,
    Shm,
    OutOfBand,
    Router,
    Fabric(String),
}

const NAMES: [(&str, Target); 6] = [
    ("sim", Target::Simulator),
    ("tcp", Target::Tcp),
    ("unix", Target::Unix),
    ("shm", Target::Shm),
    ("oob", Target::OutOfBand),
    ("router", Target::Router),
];

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_end_matches("://").to_lowercase();
        let provider = text.strip_prefix("ofi+").filter(|provider| !provider.is_empty());
        let named = NAMES.into_iter().find(|(name, _)| *name == text).map(|(_, target)| target);
        named
            .or(provider.map(|provider| Self::Fabric(provider.into())))
            .ok_or("the transports are sim, tcp, unix, shm, oob, router and ofi+PROVIDER")
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fabric(provider) => write!(f, "ofi+{provider}"),
            _ => f.write_str(NAMES.iter().find(|(_, it)| it == self).map_or("", |(name, _)| name)),
        }
    }
}

impl Target {
    pub(super) fn driver(&self) -> Result<Driver> {
        if *self == Self::Simulator {
            return Ok(Driver::simulated());
        }
        let directory = TempDir::new().context("cannot make a directory for the sockets")?;
        let mut launcher = Launcher { target: self.clone(), job: None, directory };
        let processes = Processes::new(move |launch| launcher.command(launch));
        let driver = Driver::processes(match self {
            Self::Tcp => processes.cutting(),
            Self::Unix | Self::Shm | Self::OutOfBand => processes.noticing_loss(),
            _ => processes,
        });
        Ok(driver.requiring_alignment())
    }
}

struct Launcher {
    target: Target,
    job: Option<Job>,
    directory: TempDir,
}

impl Launcher {
    fn command(&mut self, launch: Launch<'_>) -> io::Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["worker", "--tuning", &launch.tuning.to_string()]);
        let (target, host) = (&self.target, own_loopback());
        let path = self.directory.path().join(launch.worker.to_string());
        let address = match (target, launch.previous) {
            (Target::OutOfBand, _) => return self.join_job(command, launch.number as u32),
            (Target::Router, _) => {
                command.args(["--router", &launch.worker.to_string(), "--host", &host.to_string()]);
                format!("unix://{}", path.display())
            }
            (_, Some(previous)) => previous.to_string(),
            (Target::Unix | Target::Shm, None) => format!("{target}://{}", path.display()),
            (_, None) => format!("{target}://{host}:0"),
        };
        command.arg(address);
        Ok(command)
    }

    fn join_job(&mut self, mut command: Command, rank: u32) -> io::Result<Command> {
        let id: JobId = "scenario".parse().map_err(io::Error::other)?;
        let job = match self.job.take().filter(|_| rank > 0) {
            Some(job) => job,
            None => Job::start(&id, &self.directory).map_err(io::Error::other)?,
        };
        command.arg("--sessions").arg(self.directory.path());
        command.arg(id.address(rank).map_err(io::Error::other)?.to_string());
        self.job = Some(job);
        Ok(command)
    }
}

/// The daemon of one scenario.
struct Job {
    daemon: DaemonHandle,
    thread: Option<JoinHandle<()>>,
}

impl Job {
    fn start(id: &JobId, directory: &TempDir) -> Result<Self, ferrow::oob::Error> {
        let session = Session::new(directory.path(), id);
        let daemon = Daemon::builder(id.clone(), RANKS).bind(&session)?;
        let handle = daemon.handle();
        // If it fails, the workers report that.
        let thread = Some(thread::spawn(move || _ = daemon.run(|_| {})));
        Ok(Self { daemon: handle, thread })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.daemon.abort();
        _ = self.thread.take().map(JoinHandle::join);
    }
}
