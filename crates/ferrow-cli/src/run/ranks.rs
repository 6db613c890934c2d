//! Starting the ranks, and telling which of them failed first.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Error, Result};
use ferrow::oob::Daemon;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Pid, getpgid, getppid};

use super::Run;
use super::forward::Forwarder;
use crate::failure::with_help;

#[derive(Default)]
pub(super) struct Ranks {
    running: HashMap<Pid, u32>,
    /// For each rank that has gone, or has left the job, how many had before it.
    departures: HashMap<u32, usize>,
    failures: Vec<(u32, ExitStatus)>,
}

/// Why not every rank was started, and the exit status for that.
pub(super) struct NotStarted(pub(super) Error, pub(super) u8);

/// Raises the soft limit if it is too low. The ranks inherit that, and need it to reach each other.
pub(super) fn make_room_for(ranks: u32) -> Result<()> {
    let needed = 3 * u64::from(ranks) + 64;
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if hard < needed {
        let problem = format!("{ranks} ranks take {needed} open files, and the limit is {hard}");
        return Err(with_help(problem, "start fewer, or raise the hard limit, `ulimit -Hn`"));
    }
    Ok(setrlimit(Resource::RLIMIT_NOFILE, soft.max(needed), hard)?)
}

impl Ranks {
    /// Call it on a thread that lasts as long as the process: the ranks die with it.
    pub(super) fn start(
        &mut self,
        flags: &Run,
        daemon: &Daemon,
        input: OwnedFd,
        forwarders: &mut [Forwarder],
    ) -> Result<(), NotStarted> {
        let mut input = Some(input);
        let group = getpgid(Some(getppid())).map_or(0, Pid::as_raw);
        for rank in 0..flags.ranks {
            let mut spawn = || {
                let output = forwarders[0].pipe()?;
                let errors =
                    forwarders.get_mut(1).map_or_else(|| output.try_clone(), Forwarder::pipe)?;
                let mut command = Command::new(&flags.command[0]);
                command.args(&flags.command[1..]).envs(daemon.environment(rank));
                command.stdin(input.take().map_or_else(Stdio::null, Stdio::from));
                command.stdout(output).stderr(errors).process_group(group);
                ferrow_os::die_with_parent(&mut command).spawn()
            };
            let child = spawn().map_err(|cause| not_started(flags, rank, &cause))?;
            self.running.insert(Pid::from_raw(child.id() as i32), rank);
        }
        Ok(())
    }

    pub(super) fn running(&self) -> Vec<Pid> {
        self.running.keys().copied().collect()
    }

    pub(super) fn are_all_gone(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn note_departure(&mut self, rank: u32) {
        let earlier = self.departures.len();
        self.departures.entry(rank).or_insert(earlier);
    }

    /// The rank that `process` was, unless it was an orphan.
    pub(super) fn note_exit(&mut self, process: u32) -> Option<u32> {
        let rank = self.running.remove(&Pid::from_raw(process as i32))?;
        self.note_departure(rank);
        Some(rank)
    }

    pub(super) fn note_failure(&mut self, rank: u32, status: ExitStatus) {
        self.failures.push((rank, status));
    }

    /// Of the ranks that failed, the first to go. Those that fail because of it may well exit
    /// sooner than it does, but they leave the job later.
    pub(super) fn culprit(&self) -> Option<(u32, ExitStatus)> {
        self.failures.iter().min_by_key(|(rank, _)| self.departures[rank]).copied()
    }
}

/// The statuses are a shell's.
fn not_started(flags: &Run, rank: u32, cause: &io::Error) -> NotStarted {
    let program = &flags.command[0];
    let (help, status) = match cause.kind() {
        io::ErrorKind::NotFound => {
            ("check the name and any #! line; a program in this directory is ./NAME", 127)
        }
        io::ErrorKind::PermissionDenied => ("it must be a file that you may execute", 126),
        _ if rank > 0 => ("start fewer ranks, or raise the limits that `ulimit -a` shows", 1),
        _ => ("check that it runs on its own", 126),
    };
    NotStarted(with_help(format!("cannot start {program:?} as rank {rank}: {cause}"), help), status)
}
