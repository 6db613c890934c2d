//! Starting the ranks, and telling which of them failed first.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitStatus;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

use ferrow_oob::Daemon;
use ferrow_os::Spawner;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Pid, getpgid, getppid};

use super::Launcher;
use super::error::{LaunchError, Result};
use super::forwarder::Forwarder;
use super::process_tree;

const UNBUFFERED: &str = "PYTHONUNBUFFERED";
const RESTARTS: &str = "FERROW_RESTARTS";

#[derive(Default)]
pub(super) struct Ranks {
    running: HashMap<Pid, u32>,
    /// For each rank that has gone, or has left the job, how many had before it.
    departures: HashMap<u32, usize>,
    failures: Vec<(u32, ExitStatus)>,
    /// Those that failed only after they were told to end.
    ended: Vec<u32>,
    /// What it takes to start ranks again, if the job outlives them.
    restarting: Option<(Spawner, Vec<Start>)>,
    /// Whether the job was asked to end before all were started.
    pub(super) start_interrupted: bool,
}

/// What one rank is started with. A restart has the same files, and so the same forwarders.
struct Start {
    environment: Vec<(&'static str, OsString)>,
    input: Rc<OwnedFd>,
    output: OwnedFd,
    errors: Option<OwnedFd>,
    restarts: u32,
}

impl Start {
    fn spawn(&self, spawner: &mut Spawner) -> io::Result<Pid> {
        let errors = self.errors.as_ref().unwrap_or(&self.output);
        let count = (self.restarts > 0).then(|| (RESTARTS, self.restarts.to_string().into()));
        let environment = Vec::from_iter(self.environment.iter().cloned().chain(count));
        let process = spawner
            .spawn(&environment, [self.input.as_fd(), self.output.as_fd(), errors.as_fd()])?;
        Ok(Pid::from_raw(process as i32))
    }
}

/// Raises the soft limit if it is too low. The ranks inherit that, and need it to reach each other.
pub(super) fn raise_file_limit(launcher: &Launcher) -> Result<()> {
    let (ranks, each) = (launcher.ranks, if launcher.restarts.is_some() { 5 } else { 3 });
    let needed = each * u64::from(ranks) + 64;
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
        let (input, nothing, mut kept) =
            (Rc::new(input), Rc::new(OwnedFd::from(nothing)), Vec::new());
        for rank in 0..launcher.ranks {
            if ending.load(Ordering::Relaxed) {
                self.start_interrupted = true;
                break;
            }
            let mut spawn = || {
                let output = forwarders[0].pipe()?;
                let errors = forwarders.get_mut(1).map(Forwarder::pipe).transpose()?;
                let input = if rank == 0 { &input } else { &nothing }.clone();
                let mut environment = daemon.environment(rank);
                environment.extend(unbuffered.clone());
                let start = Start { environment, input, output, errors, restarts: 0 };
                start.spawn(&mut spawner).map(|process| (process, start))
            };
            let (process, start) = spawn().map_err(|cause| start_error(launcher, rank, &cause))?;
            self.running.insert(process, rank);
            kept.extend(launcher.restarts.map(|_| start));
        }
        self.restarting = launcher.restarts.map(|_| (spawner, kept));
        Ok(())
    }

    /// Whether the job goes on when a rank fails.
    pub(super) fn are_outlived(&self) -> bool {
        self.restarting.is_some()
    }

    /// Starts `rank` again, and says so among its own errors.
    pub(super) fn restart(&mut self, rank: u32, status: ExitStatus) -> io::Result<()> {
        let Some((spawner, starts)) = &mut self.restarting else { return Ok(()) };
        let start = &mut starts[rank as usize];
        start.restarts += 1;
        let how = process_tree::describe(status);
        let mut errors = File::from(start.errors.as_ref().unwrap_or(&start.output).try_clone()?);
        // A pipe that is full, or that nobody reads any more, must not hold up the supervisor.
        let line = format!("ferrow: rank {rank} {how}, and is started again\n");
        std::thread::Builder::new().spawn(move || _ = errors.write_all(line.as_bytes()))?;
        self.running.insert(start.spawn(spawner)?, rank);
        self.departures.remove(&rank);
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
