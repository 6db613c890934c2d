//! Which commands make sense now, and which waits must come to an end.
//!
//! A script is written before its answers are known, and shrinking takes out any step. Both are
//! safe because every step is judged here when its turn comes.

use std::time::Duration;

use ferrow_core::Class;

use super::{LONG_TIMEOUT, Link, Model, TOLERATED_DELAY};
use crate::scenario::text::{Action, Answer, Command, Condition, Label, Number, Span, WorkerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permit {
    /// It refers to something that does not exist, or would race with an earlier command.
    Skip,
    Go,
    /// A wait that must end, provided that this peer runs and the network is whole.
    Sure(WorkerId),
    /// A wait that may never end.
    Unsure,
}

impl Model {
    pub(crate) fn permit(&self, worker: WorkerId, command: &Command<WorkerId>) -> Permit {
        let may = match *command {
            _ if !self.is_running(worker) => false,
            Command::Dial(label, dial, target) => {
                !self.dials.contains_key(&label.dial) && (dial.shared || target != worker)
            }
            Command::On(label, Action::Accept | Action::Reject) => {
                self.answer(worker, label.dial) == Answer::Ignored
                    && !self.end_at(worker, label).is_some_and(|end| self.ends[end].dialled)
            }
            Command::On(label, Action::Wait(condition, _)) => {
                return self.permit_wait(worker, label, condition);
            }
            Command::On(label, action) => {
                self.end_at(worker, label).is_some_and(|end| self.allows(end, action))
            }
            Command::Stall | Command::Resume => {
                self.is_stalled(worker) == (*command == Command::Resume)
            }
            Command::Loan(fill) => self.is_new(fill.number),
            Command::Drop(number) => self.held(worker, number).is_some(),
            Command::Sync | Command::Quit => true,
        };
        if may { Permit::Go } else { Permit::Skip }
    }

    fn is_new(&self, number: Number) -> bool {
        !self.sends.contains_key(&number)
            && !self.transfers.contains_key(&number)
            && !self.loans.contains(&number)
    }

    fn allows(&self, at: usize, action: Action) -> bool {
        let end = &self.ends[at];
        let has_rma = self.conditions.has_rma && self.links[end.link].class != Class::Unreliable;
        let is_new = |number| self.is_new(number);
        // A range belongs to its transfer until the notice has come.
        let in_use = |target: usize| {
            let all = self.transfers.values();
            all.filter(move |it| it.target == target && it.noticed_after.is_none())
        };
        let is_free = |target, span: Span| {
            is_new(span.number) && !in_use(target).any(|it| it.span.overlaps(span))
        };
        match action {
            Action::Send(burst) => (end.dialled || end.opened) && burst.numbers().all(is_new),
            Action::Forward { number, of } => {
                (end.dialled || end.opened) && is_new(number) && self.held(end.worker, of).is_some()
            }
            Action::Exchange(number) => has_rma && end.opened && is_new(number),
            Action::Free => end.handle.is_some() && in_use(at).all(|it| it.initiator.is_none()),
            Action::Prepare(span) => end.handle.is_some() && is_free(at, span),
            Action::Write(span) => self.target_of(at).is_some_and(|target| is_free(target, span)),
            Action::Read(span) => self.transfers.get(&span.number).is_some_and(|prepared| {
                (prepared.span.offset, prepared.span.bytes) == (span.offset, span.bytes)
                    && prepared.initiator.is_none()
                    && self.target_of(at) == Some(prepared.target)
            }),
            _ => true,
        }
    }

    /// Whether every dial of the link will be accepted, and nothing gives it cause to fail.
    fn is_healthy(&self, link: &Link) -> bool {
        let mut diallers = link.ends.iter().map(|end| &self.ends[*end]).filter(|end| end.dialled);
        // Asking for a peer accepts its request.
        let is_mutual = link.closed_by.is_empty() && self.is_mutual(link);
        let is_answered = diallers.all(|end| {
            end.opened
                || !end.is_live()
                || self.answer(link.other(end.worker), end.label.dial) == Answer::Accepted
        });
        !self.is_lossy(link) && !link.rejected && (is_mutual || is_answered)
    }

    fn is_flowing(&self, link: &Link) -> bool {
        self.is_healthy(link) && !self.is_paused(link)
    }

    /// Whether a close in good order would end both sides soon. A cut can take the last word of a
    /// side that then forgets the connection, and leave the other to its timeouts.
    fn closes_promptly(&self, link: &Link) -> bool {
        self.is_flowing(link) && (self.conditions.notices_loss || !self.streams_may_break(link))
    }

    fn permit_wait(&self, worker: WorkerId, label: Label, condition: Condition) -> Permit {
        let Some(&(link, _)) = self.dials.get(&label.dial) else { return Permit::Skip };
        let link = &self.links[link];
        let is_sure = match self.end_at(worker, label) {
            Some(end) => self.will_hold(end, condition),
            // The request has yet to come. That of a shared dial may never be needed.
            None if condition == Condition::Connection
                && link.workers.contains(&worker)
                && self.answer(worker, label.dial) == Answer::Accepted =>
            {
                Some(self.is_healthy(link) && link.dials.len() == 1 && label.repeat == 0)
            }
            None => None,
        };
        match is_sure {
            Some(true) => Permit::Sure(link.other(worker)),
            Some(false) => Permit::Unsure,
            None => Permit::Skip,
        }
    }

    /// `None` if the condition is about something that never began.
    fn will_hold(&self, at: usize, condition: Condition) -> Option<bool> {
        let end = &self.ends[at];
        let link = &self.links[end.link];
        let (is_flowing, is_closed) = (self.is_flowing(link), !link.closed_by.is_empty());
        let sent_by = |number, worker| {
            self.sends.get(&number).filter(|send| {
                let from = &self.ends[send.from];
                send.is_taken && from.link == end.link && from.worker == worker
            })
        };
        let is_sure = match condition {
            Condition::Connection => {
                let answer = self.answer(link.other(end.worker), end.label.dial);
                // A shared dial waits for the close of the last, which a pause holds up.
                let has_way = !link.shared || end.dialled && (is_flowing || !is_closed);
                end.opened
                    || self.is_healthy(link) && has_way
                    || end.dialled && !link.shared && {
                        self.dials[&end.label.dial].1.timeout <= TOLERATED_DELAY
                            || answer == Answer::Rejected && !self.is_lossy(link)
                    }
            }
            Condition::Room => is_flowing && !is_closed,
            Condition::Flush => is_flowing,
            Condition::End => {
                let is_closing = if link.shared { end.close_within.is_some() } else { is_closed };
                is_closing && self.closes_promptly(link) || self.is_orphan(at)
            }
            Condition::Exchange => {
                let is_coming = |other: &usize| {
                    let handle = self.ends[*other].handle;
                    let send = handle.and_then(|handle| sent_by(handle, link.other(end.worker)));
                    send.is_some_and(|send| send.arrived_at.is_none())
                };
                let has_peers = end.peers_handle.is_some() || link.ends.iter().any(is_coming);
                is_flowing && !is_closed && has_peers
            }
            Condition::Message(number) => {
                sent_by(number, link.other(end.worker))?;
                is_flowing && link.class != Class::Unreliable
            }
            Condition::Completion(number) => {
                sent_by(number, end.worker).filter(|send| send.has_token).map(|_| is_flowing)?
            }
            Condition::Transfer(number) => {
                let transfer = self.transfers.get(&number).filter(|it| it.follows.is_some())?;
                let will_succeed = is_flowing && !is_closed && !self.streams_may_break(link);
                transfer.initiator == Some(at) && is_flowing
                    || transfer.target == at && transfer.succeeded.unwrap_or(will_succeed)
            }
        };
        let ends_soon = end.close_within.is_some_and(|time| time <= TOLERATED_DELAY);
        Some(is_sure || !end.is_live() || ends_soon)
    }

    /// Whether the end is open, and must find out that the other has gone.
    fn is_orphan(&self, at: usize) -> bool {
        let end = &self.ends[at];
        let link = &self.links[end.link];
        let others =
            || link.ends.iter().map(|it| &self.ends[*it]).filter(|it| it.dialled != end.dialled);
        self.conditions.notices_loss
            && end.opened
            && !link.shared
            && others().any(|other| other.opened || other.dialled)
            && others().all(|other| !other.is_live())
    }

    /// Whether `command` is a shared dial, made while the peer's own is unanswered.
    pub(crate) fn has_crossed_dials(&self, worker: WorkerId, command: &Command<WorkerId>) -> bool {
        let Command::Dial(label, ..) = command else { return false };
        let mut ends = self.links[self.dials[&label.dial].0].ends.iter().map(|it| &self.ends[*it]);
        ends.any(|end| end.worker != worker && end.dialled && end.is_live() && !end.opened)
    }

    /// The commands that see everything through that is under way.
    pub(crate) fn unfinished_work(&self) -> Vec<(WorkerId, Command<WorkerId>)> {
        let live = || self.ends.iter().filter(|end| end.is_live());
        let unpause = live().filter(|end| end.paused).map(|end| (end, Action::Unpause));
        let waits = live().flat_map(|end| {
            [Condition::Connection, Condition::Flush].map(|it| (end, Action::Wait(it, None)))
        });
        let transfers = self.transfers.iter().filter(|(_, it)| it.succeeded.is_none());
        let transfers = transfers.filter_map(|(number, it)| {
            Some((&self.ends[it.initiator?], Action::Wait(Condition::Transfer(*number), None)))
        });
        let all = unpause.chain(waits).chain(transfers);
        all.map(|(end, action)| (end.worker, Command::On(end.label, action))).collect()
    }

    /// The next command towards the end of every connection, by the gentlest means that is sure.
    pub(crate) fn next_to_close(&self) -> Option<(WorkerId, Command<WorkerId>)> {
        let at = self.ends.iter().position(|end| end.is_live())?;
        let end = &self.ends[at];
        let action = if self.will_hold(at, Condition::End) == Some(true) {
            Action::Wait(Condition::End, None)
        } else if end.close_within.is_none() && self.closes_promptly(&self.links[end.link]) {
            Action::Disconnect(LONG_TIMEOUT)
        } else {
            Action::Disconnect(Duration::ZERO)
        };
        Some((end.worker, Command::On(end.label, action)))
    }
}
