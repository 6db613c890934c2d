//! What must hold of a scenario, stated without the protocol: the model knows only commands and
//! reports.
//!
//! Each worker's reports come in order, but those of two workers may cross. So what concerns one
//! end of a connection is checked as it is reported, and what concerns both in the final audit.

mod audit;
mod loans;
mod permits;
mod reports;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferrow_core::{Class, Outcome, Outcomes};

use self::loans::Held;
pub(super) use self::permits::Permit;
use super::text::{Action, Answer, Command, Dial, Label, Number, Span, WorkerId};

/// A timeout of this length never runs out. A shorter one may, on a busy machine.
pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
/// A connection that is kept from working for this long in all may be given up.
const TOLERATED_DELAY: Duration = Duration::from_secs(10);

/// A promise that was broken.
#[derive(Debug)]
pub(super) struct Violation {
    /// The same for all breaches of one kind.
    pub(super) claim: &'static str,
    pub(super) detail: String,
}

impl Violation {
    pub(super) fn new(claim: &'static str, detail: impl Into<String>) -> Self {
        Self { claim, detail: detail.into() }
    }
}

/// Fails with a [`Violation`] of the claim, unless the condition holds.
macro_rules! require {
    ($holds:expr, $claim:expr, $($detail:tt)+) => {
        if !$holds {
            return Err($crate::scenario::model::Violation::new($claim, format!($($detail)+)));
        }
    };
}
pub(super) use require;

/// What the transports and their network are like.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Conditions {
    pub(super) has_rma: bool,
    pub(super) short_timeouts: bool,
    /// Whether streams may break under a connection.
    pub(super) streams_may_break: bool,
    /// Whether a connection whose other end has gone ends well within the driver's deadline.
    pub(super) notices_loss: bool,
}

#[derive(Default)]
pub(super) struct Model {
    conditions: Conditions,
    /// The workers that run now.
    runs: BTreeMap<WorkerId, Run>,
    pub(super) is_partitioned: bool,
    links: Vec<Link>,
    /// Each dial's link, and what it asked for.
    dials: BTreeMap<u32, (usize, Dial)>,
    ends: Vec<End>,
    sends: BTreeMap<Number, Send>,
    transfers: BTreeMap<Number, Transfer>,
    /// The numbers that `loan` commands have taken.
    loans: BTreeSet<Number>,
}

/// One life of a worker.
#[derive(Default)]
struct Run {
    ends: BTreeMap<Label, usize>,
    answers: BTreeMap<u32, Answer>,
    held: BTreeMap<Number, Held>,
    is_stalled: bool,
}

/// A private connection, or all the shared connections of two workers. It records each cause that
/// they have been given to end.
#[derive(Default)]
struct Link {
    /// The first dialler, and its target.
    workers: Vec<WorkerId>,
    shared: bool,
    class: Class,
    dials: Vec<u32>,
    ends: Vec<usize>,
    closed_by: BTreeSet<WorkerId>,
    rejected: bool,
    /// Whether a dial or a close had a timeout that may run out.
    may_time_out: bool,
    killed: bool,
    silence: Duration,
    has_regions: bool,
}

/// One worker's end of a connection.
#[derive(Default)]
struct End {
    worker: WorkerId,
    label: Label,
    link: usize,
    dialled: bool,
    opened: bool,
    termination: Option<Termination>,
    close_within: Option<Duration>,
    paused: bool,
    in_place: bool,
    holds: bool,
    /// The sends that the transport took, and the messages that it delivered, in order.
    sends: Vec<Number>,
    arrivals: Vec<Number>,
    /// The messages that carry its region's handle, and that brought the peer's.
    handle: Option<Number>,
    peers_handle: Option<Number>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Termination {
    Merged,
    Ended(Outcomes),
    Killed,
}

#[derive(Default)]
struct Send {
    /// The end at which it was offered.
    from: usize,
    bytes: usize,
    has_token: bool,
    is_handle: bool,
    may_be_loan: bool,
    is_urgent: bool,
    is_taken: bool,
    outcome: Option<Outcome>,
    arrived_at: Option<usize>,
}

#[derive(Default)]
struct Transfer {
    span: Span,
    /// The end whose region it covers.
    target: usize,
    /// `None` while a read has only been prepared.
    initiator: Option<usize>,
    /// How many sends the initiator had made when it started.
    follows: Option<usize>,
    succeeded: Option<bool>,
    /// How many messages the target had when the notice came.
    noticed_after: Option<usize>,
}

impl Link {
    fn other(&self, worker: WorkerId) -> WorkerId {
        self.workers[usize::from(self.workers[0] == worker)]
    }
}

impl End {
    fn is_live(&self) -> bool {
        self.termination.is_none()
    }

    fn close(&mut self, timeout: Option<Duration>) {
        self.close_within = self.close_within.into_iter().chain(timeout).min();
    }
}

impl Model {
    pub(super) fn new(conditions: Conditions) -> Self {
        Self { conditions, ..Self::default() }
    }

    pub(super) fn is_running(&self, worker: WorkerId) -> bool {
        self.runs.contains_key(&worker)
    }

    pub(super) fn is_stalled(&self, worker: WorkerId) -> bool {
        self.runs.get(&worker).is_some_and(|run| run.is_stalled)
    }

    pub(super) fn start(&mut self, worker: WorkerId) {
        self.runs.insert(worker, Run::default());
    }

    /// The worker is about to go. Its last reports are still to be heard.
    pub(super) fn mark_dying(&mut self, worker: WorkerId) {
        for link in &mut self.links {
            link.killed |= link.workers.contains(&worker);
        }
    }

    pub(super) fn mark_dead(&mut self, worker: WorkerId) {
        for end in self.runs.remove(&worker).unwrap_or_default().ends.into_values() {
            self.ends[end].termination.get_or_insert(Termination::Killed);
        }
    }

    pub(super) fn pass(&mut self, time: Duration) {
        for at in 0..self.links.len() {
            let link = &self.links[at];
            // A pause also holds up the return of a region, for which there is a deadline.
            if self.is_partitioned
                || link.workers.iter().any(|worker| self.is_stalled(*worker))
                || link.has_regions && self.is_paused(link)
            {
                self.links[at].silence += time;
            }
        }
    }

    /// Whether the link has had cause to lose what was sent on it.
    fn is_lossy(&self, link: &Link) -> bool {
        link.killed
            || link.may_time_out
            || link.silence >= TOLERATED_DELAY
            || self.conditions.short_timeouts
    }

    fn streams_may_break(&self, link: &Link) -> bool {
        self.conditions.streams_may_break || link.silence >= TOLERATED_DELAY / 20
    }

    /// Whether both of its workers have dialled, as one that dials itself has.
    fn is_mutual(&self, link: &Link) -> bool {
        let diallers = || link.ends.iter().map(|end| &self.ends[*end]).filter(|end| end.dialled);
        link.workers.iter().all(|worker| diallers().any(|end| end.worker == *worker))
    }

    fn is_paused(&self, link: &Link) -> bool {
        link.ends.iter().any(|end| self.ends[*end].paused && self.ends[*end].is_live())
    }

    fn end_at(&self, worker: WorkerId, label: Label) -> Option<usize> {
        self.runs.get(&worker)?.ends.get(&label).copied()
    }

    fn run(&mut self, worker: WorkerId) -> &mut Run {
        self.runs.get_mut(&worker).expect("only a worker that runs is told or heard")
    }

    fn add_end(&mut self, worker: WorkerId, label: Label, link: usize, dialled: bool) {
        let at = self.ends.len();
        self.run(worker).ends.insert(label, at);
        self.links[link].ends.push(at);
        self.ends.push(End { worker, label, link, dialled, ..End::default() });
    }

    /// Records a command that has its [`Permit`], before the worker gets it.
    pub(super) fn tell(&mut self, worker: WorkerId, command: &Command<WorkerId>) {
        match *command {
            Command::Dial(label, dial, target) => self.dial(worker, label, dial, target),
            Command::On(label, Action::Accept) => {
                self.run(worker).answers.insert(label.dial, Answer::Accepted);
            }
            Command::On(label, Action::Reject) => {
                self.run(worker).answers.insert(label.dial, Answer::Rejected);
                if let Some(&(link, _)) = self.dials.get(&label.dial) {
                    self.links[link].rejected = true;
                }
            }
            Command::On(label, action) => {
                self.end_at(worker, label).into_iter().for_each(|end| self.act(end, action));
            }
            Command::Stall => self.run(worker).is_stalled = true,
            Command::Resume => self.run(worker).is_stalled = false,
            Command::Quit => self.mark_dying(worker),
            Command::Loan(_) | Command::Drop(_) | Command::Sync => {}
        }
    }

    /// Records what a command does to the reports that come after its `idle`.
    pub(super) fn finish(&mut self, worker: WorkerId, command: &Command<WorkerId>) {
        self.finish_loans(worker, command);
        if let Command::On(label, Action::Free) = *command
            && let Some(end) = self.end_at(worker, label)
        {
            (self.ends[end].handle, self.ends[end].peers_handle) = (None, None);
            self.transfers.retain(|_, it| it.target != end || it.initiator.is_some());
        }
    }

    fn dial(&mut self, worker: WorkerId, label: Label, dial: Dial, target: WorkerId) {
        let joins =
            |link: &Link| link.workers == [worker, target] || link.workers == [target, worker];
        let known = self.links.iter().position(|link| dial.shared && link.shared && joins(link));
        let at = known.unwrap_or_else(|| {
            let class = if dial.shared { Class::ReliableOrdered } else { dial.class };
            let workers = vec![worker, target];
            self.links.push(Link { workers, shared: dial.shared, class, ..Link::default() });
            self.links.len() - 1
        });
        let (answer, is_there) = (self.answer(target, label.dial), self.is_running(target));
        let link = &mut self.links[at];
        link.dials.push(label.dial);
        link.may_time_out |= dial.timeout < LONG_TIMEOUT;
        link.killed |= !is_there;
        link.rejected |= answer == Answer::Rejected;
        self.dials.insert(label.dial, (at, dial));
        self.add_end(worker, label, at, true);
    }

    fn answer(&self, worker: WorkerId, dial: u32) -> Answer {
        let answer = self.runs.get(&worker).and_then(|run| run.answers.get(&dial));
        answer.copied().unwrap_or(Answer::Ignored)
    }

    fn act(&mut self, at: usize, action: Action) {
        let end = &mut self.ends[at];
        let link = &mut self.links[end.link];
        let offer = |bytes, has_token, is_handle| Send {
            from: at,
            bytes,
            has_token,
            is_handle,
            ..Send::default()
        };
        let plan =
            |span, target, initiator| Transfer { span, target, initiator, ..Transfer::default() };
        match action {
            Action::Disconnect(timeout) => {
                end.close(Some(timeout));
                link.closed_by.insert(end.worker);
                link.may_time_out |= timeout < LONG_TIMEOUT;
                link.rejected |= !end.dialled && !end.opened;
            }
            Action::Pause | Action::Unpause => end.paused = action == Action::Pause,
            Action::Send(burst) => {
                let offered = |number| {
                    (
                        number,
                        Send {
                            may_be_loan: burst.lent,
                            is_urgent: burst.urgent,
                            ..offer(burst.bytes, !burst.silent, false)
                        },
                    )
                };
                self.sends.extend(burst.numbers().map(offered));
            }
            Action::Forward { number, of } => {
                let bytes = self.runs[&end.worker].held[&of].bytes;
                self.sends.insert(number, Send { may_be_loan: true, ..offer(bytes, true, false) });
            }
            Action::Exchange(number) => {
                (end.handle, link.has_regions) = (Some(number), true);
                self.sends.insert(number, offer(ferrow_core::RegionHandle::BYTES, true, true));
            }
            Action::Prepare(span) => _ = self.transfers.insert(span.number, plan(span, at, None)),
            Action::Read(span) | Action::Write(span) => {
                if let Some(target) = self.target_of(at) {
                    self.transfers.insert(span.number, plan(span, target, Some(at)));
                }
            }
            Action::Accept | Action::Reject | Action::Reuse | Action::Free | Action::Wait(..) => {}
            Action::InPlace | Action::Copy | Action::Hold | Action::Release => {}
        }
    }

    /// The end whose region `end` has the current handle of.
    fn target_of(&self, end: usize) -> Option<usize> {
        let handle = self.ends[end].peers_handle?;
        Some(self.sends[&handle].from).filter(|target| self.ends[*target].handle == Some(handle))
    }
}
