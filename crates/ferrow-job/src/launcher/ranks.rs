//! Starting the ranks, and telling which of them failed first.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

use ferrow_oob::Daemon;
use ferrow_os::Spawner;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Pid, getpgid, getppid};

use super::Launcher;
use super::error::{LaunchError, Result};
use super::forwarder::Forwarder;

const UNBUFFERED: &str = "PYTHONUNBUFFERED";

#[derive(Default)]
pub(super) struct Ranks {
    running: HashMap<Pid, u32>,
    /// For each rank that has gone, or has left the job, how many had before it.
    departures: HashMap<u32, usize>,
    failures: Vec<(u32, ExitStatus)>,
    /// Those that failed only after they were told to end.
    ended: Vec<u32>,
    /// Whether the job was asked to end before all were started.
    pub(super) start_interrupted: bool,
}

/// Raises the soft limit if it is too low. The ranks inherit that, and need it to reach each other.
pub(super) fn raise_file_limit(ranks: u32) -> Result<()> {
    let needed = 3 * u64::from(ranks) + 64;
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).map_err(io::Error::from)?;
    if hard < needed {
        let problem = format!("{ranks} ranks take {needed} open files, and the limit is {hard}");
        let help = "start fewer, or raise the hard limit, `ulimit -Hn`";
        return Err(LaunchError::new(problem).with_help(help));
    }
    Ok(setrlimit(Resource::RLIMIT_NOFILE, soft.max(needed), hard).map_err(io::Error::from)?)
}

impl Ranks {
    /// Call it on a thread that lasts as long as the process: the ranks die with it. Once `ending`
    /// is set, no more are started.
    pub(super) fn start(
        &mut self,
        launcher: &Launcher,
        daemon: &Daemon,
        input: OwnedFd,
        forwarders: &mut [Forwarder],
        ending: &AtomicBool,
    ) -> Result<()> {
        let group = getpgid(Some(getppid())).map_or(0, Pid::as_raw);
        let prepare = || Ok((Spawner::new(&launcher.command, group)?, File::open("/dev/null")?));
        let (mut spawner, nothing) = prepare().map_err(|cause| start_error(launcher, 0, &cause))?;
        // What Python holds in its buffer is lost when a rank is ended for another's failure.
        let unbuffered = env::var_os(UNBUFFERED).is_none().then(|| (UNBUFFERED, "1".into()));
        for rank in 0..launcher.ranks {
            if ending.load(Ordering::Relaxed) {
                self.start_interrupted = true;
                break;
            }
            let mut spawn = || {
                let output = forwarders[0].pipe()?;
                let errors = forwarders.get_mut(1).map(Forwarder::pipe).transpose()?;
                let input = if rank == 0 { input.as_fd() } else { nothing.as_fd() };
                let standard = [input, output.as_fd(), errors.as_ref().unwrap_or(&output).as_fd()];
                let mut environment = daemon.environment(rank);
                environment.extend(unbuffered.clone());
                spawner.spawn(&environment, standard)
            };
            let process = spawn().map_err(|cause| start_error(launcher, rank, &cause))?;
            self.running.insert(Pid::from_raw(process as i32), rank);
        }
        Ok(())
    }

    pub(super) fn running(&self) -> Vec<Pid> {
        self.running.keys().copied().collect()
    }

    pub(super) fn are_all_gone(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn record_departure(&mut self, rank: u32) {
        let earlier = self.departures.len();
        self.departures.entry(rank).or_insert(earlier);
    }

    /// The rank that `process` was, unless it was an orphan.
    pub(super) fn record_exit(&mut self, process: u32) -> Option<u32> {
        let rank = self.running.remove(&Pid::from_raw(process as i32))?;
        self.record_departure(rank);
        Some(rank)
    }

    pub(super) fn record_failure(&mut self, rank: u32, status: ExitStatus) {
        self.failures.push((rank, status));
    }

    pub(super) fn record_terminated(&mut self, rank: u32) {
        self.ended.push(rank);
    }

    /// A rank that left before `first_failure` and was slow to exit. It may have been the real cause.
    pub(super) fn ended_before(&self, first_failure: u32) -> Option<u32> {
        let first = self.ended.iter().copied().min_by_key(|rank| self.departures[rank])?;
        (self.departures[&first] < self.departures[&first_failure]).then_some(first)
    }

    /// Of the ranks that failed, the first to go. Those that fail because of it may well exit
    /// sooner than it does, but they leave the job later.
    pub(super) fn first_failure(&self) -> Option<(u32, ExitStatus)> {
        self.failures.iter().min_by_key(|(rank, _)| self.departures[rank]).copied()
    }
}

/// The error for a rank that could not be started, with the status that a shell would give.
fn start_error(launcher: &Launcher, rank: u32, cause: &io::Error) -> LaunchError {
    let program = launcher.command.first().cloned().unwrap_or_default();
    let (help, status) = match cause.kind() {
        io::ErrorKind::NotFound => {
            ("check the name and any #! line; a program in this directory is ./NAME", 127)
        }
        io::ErrorKind::PermissionDenied => ("it must be a file that you may execute", 126),
        _ if rank > 0 => ("start fewer ranks, or raise the limits that `ulimit -a` shows", 1),
        _ => ("check that it runs on its own", 126),
    };
    let error = LaunchError::new(format!("cannot start {program:?} as rank {rank}: {cause}"));
    error.with_help(help).with_status(status)
}
