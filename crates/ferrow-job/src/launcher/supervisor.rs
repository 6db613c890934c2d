//! Supervises the ranks, and ends the job in stages: a short delay, SIGTERM, then SIGKILL.

use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use ferrow_oob::{DaemonEvent, DaemonHandle, PeerState};
use ferrow_os::Reaped;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, *};
use nix::unistd::Pid;

use super::error::{LaunchError, Result};
use super::process_tree;
use super::ranks::Ranks;
use super::signals::{Forwarded, STOP_SIGNALS};

/// How long processes have to end by themselves: ranks that have been told of a failure, and what
/// the last rank leaves behind.
const EXIT_DELAY: Duration = Duration::from_millis(500);

pub(super) enum Event {
    /// From the launcher.
    Forwarded(Forwarded),
    /// To this process itself.
    Signal(Signal),
    LauncherGone,
    Daemon(DaemonEvent),
    /// One of the threads that the job's end waits for is done.
    Done(Result<()>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// SIGTERM comes at this time.
    Delaying(Instant),
    /// SIGKILL comes at this time.
    Terminating(Instant),
    /// SIGKILL is repeated until this time.
    Killing(Instant),
}

pub(super) struct Supervisor {
    events: Receiver<Event>,
    daemon: DaemonHandle,
    ranks: Ranks,
    stage: Stage,
    grace: Duration,
    threads: usize,
    any_joined: bool,
    /// The processes that the supervisor itself sent SIGTERM. Their deaths are not reported.
    terminated: HashSet<Pid>,
    /// The signal with which the user asked the job to end.
    stop_signal: Option<Signal>,
    /// What went wrong other than in a rank.
    error: Option<LaunchError>,
}

impl Supervisor {
    /// `threads` is how many will send an [`Event::Done`].
    pub(super) fn new(
        events: Receiver<Event>,
        daemon: DaemonHandle,
        ranks: Ranks,
        grace: Duration,
        threads: usize,
    ) -> Self {
        Self {
            events,
            daemon,
            ranks,
            grace,
            threads,
            stage: Stage::Running,
            any_joined: false,
            terminated: HashSet::new(),
            stop_signal: None,
            error: None,
        }
    }

    /// Returns once no process of the job is left below this one.
    pub(super) fn wait_for_processes(&mut self) {
        let mut ranks_were_gone = false;
        while self.reap() {
            if self.ranks.are_all_gone() && process_tree::descendants(&[]).is_empty() {
                return;
            }
            if self.ranks.are_all_gone() && !std::mem::replace(&mut ranks_were_gone, true) {
                // The ranks may have been signalled without their children, or have forked since.
                match self.stage {
                    Stage::Terminating(_) => self.terminate(),
                    _ => self.terminate_after(EXIT_DELAY),
                }
            }
            let now = Instant::now();
            let timeout = match self.stage {
                Stage::Running => Duration::MAX,
                Stage::Delaying(due) | Stage::Terminating(due) if now < due => due - now,
                Stage::Delaying(_) => {
                    self.terminate();
                    continue;
                }
                Stage::Terminating(_) => {
                    if let Some(signal) = self.stop_signal.filter(|_| !self.ranks.are_all_gone()) {
                        let problem = format!("ranks that still ran after {signal} were killed");
                        let error =
                            LaunchError::new(problem).with_help("--grace gives them longer");
                        self.error.get_or_insert(error.with_status(128 + SIGKILL as u8));
                    }
                    self.stage = Stage::Killing(now + process_tree::KILL_TIMEOUT);
                    continue;
                }
                Stage::Killing(until) if now < until => {
                    process_tree::signal(&process_tree::descendants(&[]), SIGKILL);
                    // Not on every event: each death would cost a listing of all processes.
                    thread::sleep(process_tree::KILL_INTERVAL);
                    Duration::ZERO
                }
                Stage::Killing(_) => {
                    let left =
                        Vec::from_iter(process_tree::descendants(&[]).iter().map(|it| it.as_raw()));
                    let problem = format!("these processes cannot be killed: {left:?}");
                    return self.fail(LaunchError::new(problem));
                }
            };
            self.handle_events(timeout);
        }
    }

    /// Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            let (process, status) = match ferrow_os::reap() {
                Reaped::Child(process, status) => (process, status),
                left => return left == Reaped::NoneYet,
            };
            // The daemon may have seen other ranks go before this one.
            self.handle_events(Duration::ZERO);
            let Some(rank) = self.ranks.record_exit(process) else { continue };
            if status.success() {
                self.daemon.rank_exited(rank);
                continue;
            }
            self.daemon.rank_failed(rank, &process_tree::describe(status));
            let goes_on = self.ranks.are_outlived() && self.stage == Stage::Running;
            if goes_on && self.daemon.restart(rank) {
                if let Err(cause) = self.ranks.restart(rank, status) {
                    self.fail(LaunchError::new(format!("cannot start rank {rank} again: {cause}")));
                }
                continue;
            }
            if self.terminated.contains(&Pid::from_raw(process as i32)) {
                self.ranks.record_terminated(rank);
            } else {
                self.ranks.record_failure(rank, status);
            }
            if !goes_on {
                self.terminate_after(if self.any_joined { EXIT_DELAY } else { Duration::ZERO });
            }
        }
    }

    /// Waits for an event, and handles all that have come. Returns false if none did.
    fn handle_events(&mut self, timeout: Duration) -> bool {
        let Ok(first) = self.events.recv_timeout(timeout) else { return false };
        self.handle(first);
        while let Ok(event) = self.events.try_recv() {
            self.handle(event);
        }
        true
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Forwarded(forwarded) => self.forward_signal(forwarded),
            Event::Signal(signal)
                if STOP_SIGNALS.contains(&signal) && self.stop_signal.is_none() =>
            {
                self.forward_signal(Forwarded { signal, from_terminal: false })
            }
            Event::LauncherGone => {
                self.daemon.abort();
                self.grace = self.grace.min(EXIT_DELAY);
                if matches!(self.stage, Stage::Terminating(_)) {
                    self.kill_at(Instant::now() + EXIT_DELAY);
                }
                self.stop_signal = Some(SIGKILL);
                let problem = "`ferrow run` was killed; its watchdog ended every rank";
                self.fail(LaunchError::new(problem));
            }
            Event::Daemon(DaemonEvent::Changed { state: PeerState::Connected, .. }) => {
                self.any_joined = true
            }
            Event::Daemon(
                DaemonEvent::Leaving { rank, .. }
                | DaemonEvent::Changed { rank, .. }
                | DaemonEvent::CommunicationFailed { rank, .. },
            ) => self.ranks.record_departure(rank),
            Event::Done(result) => {
                self.threads -= 1;
                result.unwrap_or_else(|error| self.fail(error));
            }
            Event::Signal(_) | Event::Daemon(_) => {}
        }
    }

    fn forward_signal(&mut self, Forwarded { signal, from_terminal }: Forwarded) {
        match signal {
            // A rank that was being started may have missed the terminal's signal.
            _ if from_terminal && !self.ranks.start_interrupted => {}
            SIGTSTP | SIGCONT => process_tree::signal(&process_tree::descendants(&[]), signal),
            _ => process_tree::signal(&self.ranks.running(), signal),
        }
        if STOP_SIGNALS.contains(&signal) {
            // A second Ctrl-C means now. Other signals often come twice without meaning that.
            let is_repeated = self.stop_signal.replace(signal).is_some();
            if is_repeated && from_terminal {
                self.grace = Duration::ZERO;
            }
            self.kill_at(Instant::now() + self.grace);
        }
    }

    fn terminate_after(&mut self, delay: Duration) {
        if self.stage == Stage::Running {
            self.stage = Stage::Delaying(Instant::now() + delay);
        }
    }

    /// Sends SIGTERM to every process that has not had it, and wakes those that are stopped.
    fn terminate(&mut self) {
        let mut processes = process_tree::descendants(&[]);
        processes.retain(|process| self.terminated.insert(*process));
        process_tree::signal(&processes, SIGTERM);
        process_tree::signal(&processes, SIGCONT);
        self.kill_at(Instant::now() + self.grace);
    }

    /// Plans SIGKILL for `due`, unless it is to come sooner.
    fn kill_at(&mut self, due: Instant) {
        self.stage = match self.stage {
            Stage::Running | Stage::Delaying(_) => Stage::Terminating(due),
            Stage::Terminating(earlier) => Stage::Terminating(earlier.min(due)),
            killing @ Stage::Killing(_) => killing,
        };
    }

    pub(super) fn fail(&mut self, error: LaunchError) {
        self.error.get_or_insert(error);
        self.terminate_after(if self.any_joined { EXIT_DELAY / 2 } else { Duration::ZERO });
    }

    /// Stops the daemon, and waits for the last output. Returns false if the user would not wait.
    pub(super) fn wait_for_threads(&mut self) -> bool {
        self.daemon.shut_down();
        let mut deadline: Option<Instant> = None;
        while self.threads > 0 {
            let now = Instant::now();
            if self.stop_signal.is_some() {
                // Even with no grace, a reader that keeps up gets the last output.
                let due = now + self.grace.max(EXIT_DELAY);
                deadline = Some(deadline.map_or(due, |earlier| earlier.min(due)));
            }
            let timeout = deadline.map_or(Duration::MAX, |due| due.saturating_duration_since(now));
            if !self.handle_events(timeout) {
                return false;
            }
        }
        true
    }

    /// What ended the job, or only the exit status if the user need not be told.
    pub(super) fn outcome(self, drained: bool) -> Result<u8> {
        let (status, error) = match (self.error, self.ranks.first_failure()) {
            (Some(error), _) => (error.status, Some(error)),
            (None, Some((rank, status))) => {
                // Whoever sent the signal, or closed the pipe, knows why.
                let expected = [Some(SIGPIPE), self.stop_signal].map(|it| it.map(|it| it as i32));
                let is_unexpected =
                    status.signal().is_none() || !expected.contains(&status.signal());
                let earlier = self.ranks.ended_before(rank).map_or(String::new(), |earlier| {
                    format!("; rank {earlier} had left the job before it, and had yet to exit")
                });
                let (how, status) =
                    (process_tree::describe(status), process_tree::shell_status(status));
                let problem = match self.ranks.are_outlived() {
                    true => format!("rank {rank} {how}, and the job went on without it"),
                    false => format!("rank {rank} {how}, which ended the job{earlier}"),
                };
                (status, is_unexpected.then(|| LaunchError::new(problem).with_status(status)))
            }
            (None, None) if drained && !self.ranks.start_interrupted => (0, None),
            (None, None) => (128 + self.stop_signal.unwrap_or(SIGTERM) as u8, None),
        };
        // The caller prints the error, from outside the terminal's foreground.
        _ = SigSet::from(SIGTTOU).thread_block();
        // If the output was not drained, standard error may be the very file that nobody reads.
        error.filter(|_| drained).map_or(Ok(status), Err)
    }
}
