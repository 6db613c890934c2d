//! Making progress, and deciding when the owner may sleep.

use std::time::{Duration, Instant};
use std::{io, mem};

use ferrow_core::support::earliest;
use ferrow_core::{Error, Wait};

use super::{Entry, Reactor, Timer};
use crate::group::{Attention, Group, Readiness, Reports};
use crate::watch::{EntryId, GroupId, Signal};

/// While there are active groups, the rest go unseen for this long at most.
pub(super) const WATCH_EVERY: Duration = Duration::from_micros(100);
/// With more groups than this, those that are idle and have no descriptor are polled in turn, for
/// this long each time that the descriptors are.
const FEW_GROUPS: usize = 4;
const DORMANT_TURN: Duration = Duration::from_micros(3);

/// Makes progress, and says whether the group could be left alone after that.
fn settle(group: &mut Group, now: Instant, reports: &mut Reports) -> Readiness {
    let before = reports.len();
    group.progress(now, reports);
    if reports.len() > before { Readiness::Busy } else { group.prepare_wait(now, reports) }
}

impl Reactor {
    /// Whether the owner has polled since it last asked to sleep, with channels in use.
    #[inline]
    pub(crate) fn is_spinning(&self) -> bool {
        self.schedule.has_polled() && !self.active.is_empty()
    }

    /// Does a bounded amount of work. What has happened is then in `reports`.
    #[inline]
    pub(crate) fn turn(&mut self, now: Instant) -> io::Result<()> {
        if !self.process.is_current() {
            return Err(io::Error::other(Error::Forked));
        }
        self.reports.readable.clear();
        if self.schedule.is_due(now, !self.active.is_empty()) {
            self.unwatch_hot(now);
            self.poll_descriptors(now)?;
            self.poll_dormant();
        }
        // This keeps an owner that never sleeps from polling every group that it has ever used.
        let (has_others, has_many) = (self.active.len() > 1, self.groups.len() > FEW_GROUPS);
        self.visit_active(|group, reports| {
            if !has_others || group.is_hot(now) {
                group.progress(now, reports);
                return Attention::Always;
            }
            match settle(group, now, reports) {
                Readiness::Waitable => Attention::OnSignal,
                Readiness::MustPoll if has_many && !group.queue().has_exposures() => {
                    Attention::InTurn
                }
                Readiness::MustPoll | Readiness::Busy => Attention::Always,
            }
        });
        if !self.readable_gates.is_empty() {
            self.reports.readable.extend(&self.readable_gates);
        }
        Ok(())
    }

    /// Calls `visit` for each active group, which then gets the attention that it returns.
    #[inline]
    fn visit_active(&mut self, mut visit: impl FnMut(&mut Group, &mut Reports) -> Attention) {
        self.active.retain(|&id| {
            let Some(group) = self.groups.get_mut(id) else { return false };
            group.attention = visit(group, &mut self.reports);
            if group.attention == Attention::Always {
                return true;
            }
            match group.deadline() {
                Some(due) => self.timers.set(Timer::Group(id), due),
                None => _ = self.timers.cancel(Timer::Group(id)),
            }
            if group.attention == Attention::InTurn && !mem::replace(&mut group.has_turn, true) {
                self.dormant.push_back(id);
            }
            false
        });
        while let Some(id) = self.reports.ended.pop() {
            self.unseat(id);
        }
    }

    fn poll_dormant(&mut self) {
        let until = (!self.dormant.is_empty()).then(|| Instant::now() + DORMANT_TURN);
        for _ in 0..self.dormant.len() {
            let Some(id) = self.dormant.pop_front() else { break };
            let Some(group) = self.groups.get_mut(id) else { continue };
            group.has_turn = group.attention == Attention::InTurn;
            if group.has_turn {
                self.dormant.push_back(id);
                if group.look() {
                    self.activate(id);
                }
            }
            if Some(Instant::now()) >= until {
                break;
            }
        }
    }

    fn unwatch_hot(&mut self, now: Instant) {
        for id in self.active.iter().filter(|_| self.schedule.has_polled()) {
            if let Some(group) = self.groups.get_mut(*id).filter(|group| group.is_hot(now)) {
                group.unwatch_completions();
            }
        }
    }

    /// Returns whether every descriptor that was ready has been seen to.
    fn poll_descriptors(&mut self, now: Instant) -> io::Result<bool> {
        self.schedule.polled(now);
        let mut signals = mem::take(&mut self.signals);
        let was_all = self.watcher.collect(&mut signals)?;
        for signal in signals.drain(..) {
            match signal {
                Signal::Notifier => self.handle_notification()?,
                Signal::Socket(id) => self.handle_socket(id, now),
                Signal::Completions(id) => self.wake(id),
                Signal::Events(id) => self.activate(id).into_iter().for_each(Group::handle_events),
            }
        }
        self.signals = signals;
        // A listener with more calls waiting is due again at once, which is for the next poll.
        for timer in Vec::from_iter(std::iter::from_fn(|| self.timers.pop_due(now))) {
            match timer {
                Timer::Group(id) => _ = self.activate(id),
                Timer::Entry(id) if matches!(self.entries.get(id), Some(Entry::Pending(_))) => {
                    self.fail_greeting(id, io::ErrorKind::TimedOut.into())
                }
                Timer::Entry(id) => self.handle_listener(id, now),
            }
        }
        Ok(was_all)
    }

    /// A signal counts as a use, since a peer's RMA shows in no other way.
    fn wake(&mut self, id: GroupId) {
        if let Some(group) = self.activate(id) {
            group.was_used = true;
        }
    }

    fn handle_socket(&mut self, id: EntryId, now: Instant) {
        match self.entries.get(id) {
            Some(Entry::Listener { .. }) => self.handle_listener(id, now),
            Some(Entry::Pending(_)) => {
                self.handle_pending(id).unwrap_or_else(|cause| self.fail_greeting(id, cause))
            }
            Some(&Entry::Seated(group, seat)) => {
                self.activate(group).into_iter().for_each(|group| group.handle_control(seat))
            }
            None => {}
        }
    }

    /// A name has been looked up, or a message that was kept has been let go.
    fn handle_notification(&mut self) -> io::Result<()> {
        self.notifier.wait(None, Some(Instant::now()))?;
        while let Some((dials, answer)) = self.resolver.next_answer() {
            dials.into_iter().for_each(|id| self.begin_dial(id, answer.clone()));
        }
        let keepers = self.windows.iter().filter(|(_, window)| window.has_unshown());
        Vec::from_iter(keepers.map(|(id, _)| id)).into_iter().for_each(|id| self.settle_window(id));
        Ok(())
    }

    /// Says whether the owner may sleep, which is only once `fi_trywait` has agreed for every
    /// queue. The answer holds until the next call that takes `&mut self`.
    pub fn prepare_wait(&mut self) -> Wait {
        let now = Instant::now();
        if !self.process.is_current()
            || !self.reports.events.is_empty()
            || !self.poll_descriptors(now).unwrap_or(false)
        {
            return Wait::PollAgain;
        }
        for id in mem::take(&mut self.dormant) {
            self.activate(id).into_iter().for_each(|group| group.has_turn = false);
        }
        let (mut is_busy, mut soonest) = (!self.readable_gates.is_empty(), None);
        self.visit_active(|group, reports| {
            let readiness = settle(group, now, reports);
            is_busy |= readiness == Readiness::Busy;
            soonest = earliest(soonest, group.deadline());
            if readiness == Readiness::Waitable { Attention::OnSignal } else { Attention::Always }
        });
        self.schedule.reset();
        let deadline = earliest(self.timers.next(), soonest);
        // `fi_trywait` may leave a descriptor readable, as tcp does between two RMA writes, and an
        // owner with an edge-triggered loop is not woken for that. What is found stays for the poll.
        if is_busy
            || !self.reports.events.is_empty()
            || self.watcher.collect(&mut self.signals).is_err()
            || !self.signals.is_empty()
        {
            Wait::PollAgain
        } else if self.active.is_empty() {
            Wait::Sleep { descriptor: self.watcher.descriptor(), deadline }
        } else {
            Wait::NoDescriptor { deadline }
        }
    }
}
