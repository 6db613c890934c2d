//! Seeing a job to its end: first a notice, then SIGTERM, then SIGKILL.

use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use ferrow::oob::{DaemonHandle, News, PeerState};
use ferrow_os::Reaped;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, *};
use nix::unistd::Pid;

use super::family;
use super::orders::{ENDING, Order};
use super::ranks::Ranks;
use crate::failure;

/// How long processes have to end by themselves: ranks that have been told of a failure, and what
/// the last rank leaves behind.
const NOTICE: Duration = Duration::from_millis(500);

pub(super) enum Notice {
    /// From the launcher.
    Order(Order),
    /// To this process itself.
    Signal(Signal),
    LauncherGone,
    News(News),
    /// One of the threads that the job's end waits for is done.
    Done(Result<()>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// SIGTERM comes at this time.
    Warned(Instant),
    /// SIGKILL comes at this time.
    Asked(Instant),
    /// SIGKILL is repeated until this time.
    Killing(Instant),
}

pub(super) struct Supervisor {
    notices: Receiver<Notice>,
    daemon: DaemonHandle,
    ranks: Ranks,
    stage: Stage,
    grace: Duration,
    threads: usize,
    any_joined: bool,
    /// Who has been sent SIGTERM on this process's own account. Their deaths are no news.
    terminated: HashSet<Pid>,
    /// The signal with which the user asked the job to end.
    asked_by: Option<Signal>,
    /// What went wrong other than in a rank, and the exit status for it.
    trouble: Option<(Error, u8)>,
}

impl Supervisor {
    /// `threads` is how many will give a [`Notice::Done`].
    pub(super) fn new(
        notices: Receiver<Notice>,
        daemon: DaemonHandle,
        ranks: Ranks,
        grace: Duration,
        threads: usize,
    ) -> Self {
        Self {
            notices,
            daemon,
            ranks,
            grace,
            threads,
            stage: Stage::Running,
            any_joined: false,
            terminated: HashSet::new(),
            asked_by: None,
            trouble: None,
        }
    }

    /// Returns once no process is left below this one.
    pub(super) fn outlive_everyone(&mut self) {
        let mut outlived_ranks = false;
        while self.reap() {
            if self.ranks.are_all_gone() && !std::mem::replace(&mut outlived_ranks, true) {
                // The ranks may have been signalled without their children, or have forked since.
                match self.stage {
                    Stage::Asked(_) => self.terminate(),
                    _ => self.warn(NOTICE),
                }
            }
            let now = Instant::now();
            let patience = match self.stage {
                Stage::Running => Duration::MAX,
                Stage::Warned(due) | Stage::Asked(due) if now < due => due - now,
                Stage::Warned(_) => {
                    self.terminate();
                    continue;
                }
                Stage::Asked(_) => {
                    if let Some(signal) = self.asked_by.filter(|_| !self.ranks.are_all_gone()) {
                        let problem = format!("ranks that still ran after {signal} were killed");
                        let error = failure::with_help(problem, "--grace gives them longer");
                        self.trouble.get_or_insert((error, 128 + SIGKILL as u8));
                    }
                    self.stage = Stage::Killing(now + family::KILL_FOR);
                    continue;
                }
                Stage::Killing(until) if now < until => {
                    family::signal(&family::descendants(&[]), SIGKILL);
                    // Not on every notice: each death would cost a look at all processes.
                    thread::sleep(family::KILL_EVERY);
                    Duration::ZERO
                }
                Stage::Killing(_) => {
                    let left =
                        Vec::from_iter(family::descendants(&[]).iter().map(|it| it.as_raw()));
                    return self.give_up(anyhow!("these processes cannot be killed: {left:?}"), 1);
                }
            };
            self.listen(patience);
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
            self.listen(Duration::ZERO);
            let Some(rank) = self.ranks.note_exit(process) else { continue };
            if status.success() {
                self.daemon.rank_exited(rank);
                continue;
            }
            self.daemon.rank_failed(rank, &family::describe(status));
            if self.terminated.contains(&Pid::from_raw(process as i32)) {
                self.ranks.note_ended(rank);
            } else {
                self.ranks.note_failure(rank, status);
            }
            self.warn(if self.any_joined { NOTICE } else { Duration::ZERO });
        }
    }

    /// Waits for a notice, and handles all that have come. Returns false if none did.
    fn listen(&mut self, patience: Duration) -> bool {
        let Ok(first) = self.notices.recv_timeout(patience) else { return false };
        self.handle(first);
        while let Ok(notice) = self.notices.try_recv() {
            self.handle(notice);
        }
        true
    }

    fn handle(&mut self, notice: Notice) {
        match notice {
            Notice::Order(order) => self.obey(order),
            Notice::Signal(signal) if ENDING.contains(&signal) && self.asked_by.is_none() => {
                self.obey(Order { signal, from_terminal: false })
            }
            Notice::LauncherGone => {
                self.daemon.abort();
                self.grace = self.grace.min(NOTICE);
                if matches!(self.stage, Stage::Asked(_)) {
                    self.ask_by(Instant::now() + NOTICE);
                }
                self.asked_by = Some(SIGKILL);
                self.give_up(anyhow!("`ferrow run` was killed; its watchdog ended every rank"), 1);
            }
            Notice::News(News::Changed { state: PeerState::Connected, .. }) => {
                self.any_joined = true
            }
            Notice::News(
                News::Leaving { rank, .. }
                | News::Changed { rank, .. }
                | News::CommunicationFailed { rank, .. },
            ) => self.ranks.note_departure(rank),
            Notice::Done(result) => {
                self.threads -= 1;
                result.unwrap_or_else(|error| self.give_up(error, 1));
            }
            Notice::Signal(_) | Notice::News(_) => {}
        }
    }

    fn obey(&mut self, Order { signal, from_terminal }: Order) {
        match signal {
            // A rank that was being started may have missed the terminal's signal.
            _ if from_terminal && !self.ranks.cut_short => {}
            SIGTSTP | SIGCONT => family::signal(&family::descendants(&[]), signal),
            _ => family::signal(&self.ranks.running(), signal),
        }
        if ENDING.contains(&signal) {
            // A second Ctrl-C means now. Other signals often come twice without meaning that.
            let is_repeated = self.asked_by.replace(signal).is_some();
            if is_repeated && from_terminal {
                self.grace = Duration::ZERO;
            }
            self.ask_by(Instant::now() + self.grace);
        }
    }

    fn warn(&mut self, notice: Duration) {
        if self.stage == Stage::Running {
            self.stage = Stage::Warned(Instant::now() + notice);
        }
    }

    /// Sends SIGTERM to every process that has not had it, and wakes those that are stopped.
    fn terminate(&mut self) {
        let mut processes = family::descendants(&[]);
        processes.retain(|process| self.terminated.insert(*process));
        family::signal(&processes, SIGTERM);
        family::signal(&processes, SIGCONT);
        self.ask_by(Instant::now() + self.grace);
    }

    /// Plans SIGKILL for `due`, unless it is to come sooner.
    fn ask_by(&mut self, due: Instant) {
        self.stage = match self.stage {
            Stage::Running | Stage::Warned(_) => Stage::Asked(due),
            Stage::Asked(earlier) => Stage::Asked(earlier.min(due)),
            killing @ Stage::Killing(_) => killing,
        };
    }

    pub(super) fn give_up(&mut self, error: Error, status: u8) {
        self.trouble.get_or_insert((error, status));
        self.warn(if self.any_joined { NOTICE / 2 } else { Duration::ZERO });
    }

    /// Stops the daemon, and waits for the last output. Returns false if the user would not wait.
    pub(super) fn await_threads(&mut self) -> bool {
        self.daemon.shut_down();
        let mut deadline: Option<Instant> = None;
        while self.threads > 0 {
            let now = Instant::now();
            if self.asked_by.is_some() {
                // Even with no grace, a reader that keeps up gets the last output.
                let due = now + self.grace.max(NOTICE);
                deadline = Some(deadline.map_or(due, |earlier| earlier.min(due)));
            }
            let patience = deadline.map_or(Duration::MAX, |due| due.saturating_duration_since(now));
            if !self.listen(patience) {
                return false;
            }
        }
        true
    }

    /// Says what ended the job, and returns the exit status.
    pub(super) fn conclude(self, drained: bool) -> u8 {
        let (error, status) = match (self.trouble, self.ranks.culprit()) {
            (Some((error, status)), _) => (Some(error), status),
            (None, Some((rank, status))) => {
                // Whoever sent the signal, or closed the pipe, knows why.
                let expected = [Some(SIGPIPE), self.asked_by].map(|it| it.map(|it| it as i32));
                let is_news = status.signal().is_none() || !expected.contains(&status.signal());
                let earlier = self.ranks.ended_before(rank).map_or(String::new(), |earlier| {
                    format!("; rank {earlier} had left the job before it, and had yet to exit")
                });
                let error = anyhow!(
                    "rank {rank} {}, which ended the job{earlier}",
                    family::describe(status)
                );
                (is_news.then_some(error), family::shell_status(status))
            }
            (None, None) if drained && !self.ranks.cut_short => (None, 0),
            (None, None) => (None, 128 + self.asked_by.unwrap_or(SIGTERM) as u8),
        };
        // Standard error may be the very file that nobody reads.
        if let Some(error) = error.filter(|_| drained) {
            _ = SigSet::from(SIGTTOU).thread_block();
            failure::report(error);
        }
        status
    }
}
