//! The checks that one worker's reports decide.

use ferrow_core::{Class, Outcome, Outcomes};

use super::{End, Model, Termination, Transfer, Violation, require};
use crate::scenario::text::{Answer, EndKind, Label, Number, Report, WorkerId, outcome_word};

const NO_ERROR: &str = "a worker finds nothing wrong";
const ONE_OUTCOME: &str = "every send and transfer has one outcome";
const IN_TURN: &str = "a connection's events come in their order";
const HAS_CAUSE: &str = "nothing fails without a cause";
pub(super) const ONLY_SENT: &str = "what arrives was sent there";

impl Model {
    pub(crate) fn check(&mut self, worker: WorkerId, report: &Report) -> Result<(), Violation> {
        let label = match (report, report.label()) {
            (Report::Error(why), _) => {
                return Err(Violation::new(NO_ERROR, format!("{worker}: {why}")));
            }
            (Report::Requested(label, _), _) => return self.request(worker, *label),
            (_, Some(label)) => label,
            (_, None) => return Ok(()),
        };
        let output = match self.end_at(worker, label) {
            Some(end) => self.check_report(end, report),
            None => Err(Violation::new(IN_TURN, "the connection never began")),
        };
        output.map_err(|it| {
            Violation::new(it.claim, format!("at \"{worker}> {report}\", {}", it.detail))
        })
    }

    fn request(&mut self, worker: WorkerId, label: Label) -> Result<(), Violation> {
        let link = self.dials.get(&label.dial).map(|(link, _)| *link);
        let Some(at) = link.filter(|link| self.links[*link].workers.contains(&worker)) else {
            return Err(Violation::new(ONLY_SENT, format!("{label} is not for {worker}")));
        };
        let link = &self.links[at];
        // An answer that a cut swallows has to be asked for again, unless it opened something.
        let may_repeat = self.is_lossy(link) || link.rejected && self.streams_may_break(link);
        let is_allowed = label.repeat == 0 || may_repeat;
        require!(is_allowed, "a dial makes one request", "{worker} got {label}");
        self.add_end(worker, label, at, false);
        Ok(())
    }

    fn check_report(&mut self, at: usize, report: &Report) -> Result<(), Violation> {
        let end = &self.ends[at];
        let link = &self.links[end.link];
        let has_trouble = self.is_lossy(link) || link.rejected || !link.closed_by.is_empty();
        require!(end.is_live() || matches!(report, Report::Shut(..)), IN_TURN, "it is over");
        match *report {
            Report::Connected(_) => return self.open(at),
            Report::Merged(_, into) => return self.merge(at, into),
            Report::Received { number, bytes, in_place, .. } => {
                self.receive(at, number, bytes)?;
                return self.receive_payload(at, number, in_place);
            }
            Report::Misaligned(..) => require!(false, "payloads are aligned", "this one was not"),
            Report::Ended(_, end_kind, outcomes, _) => {
                return self.conclude(at, end_kind, outcomes);
            }
            Report::Queued(_, number) => {
                require!(end.close_within.is_none(), IN_TURN, "it had been closed");
                self.sends.entry(number).and_modify(|send| send.is_taken = true);
                self.ends[at].sends.push(number);
            }
            Report::Started(_, number) => {
                self.transfers.entry(number).and_modify(|it| it.follows = Some(end.sends.len()));
            }
            Report::Full(_, number) => _ = self.transfers.remove(&number),
            Report::Shut(_, number) => {
                require!(has_trouble, HAS_CAUSE, "nothing had closed it");
                self.transfers.remove(&number);
            }
            Report::Completed(_, number, outcome) => {
                let send = self.sends.get_mut(&number).filter(|_| end.sends.contains(&number));
                let is_first =
                    send.is_some_and(|it| it.has_token && it.outcome.replace(outcome).is_none());
                require!(is_first, ONE_OUTCOME, "no such send was waiting for one");
            }
            Report::Transferred(_, number) | Report::Interrupted(_, number) => {
                let succeeded = matches!(report, Report::Transferred(..));
                let has_cause = succeeded || has_trouble || self.streams_may_break(link);
                require!(has_cause, HAS_CAUSE, "all was well");
                let transfer =
                    self.transfers.get_mut(&number).filter(|it| it.initiator == Some(at));
                let is_first = transfer.is_some_and(|it| it.succeeded.replace(succeeded).is_none());
                require!(is_first, ONE_OUTCOME, "no such transfer was waiting for one");
            }
            Report::Noticed(_, number) => {
                let transfer = self.transfers.get_mut(&number).filter(|it| it.target == at);
                let after = end.arrivals.len();
                let is_first = transfer.is_some_and(|it| it.noticed_after.replace(after).is_none());
                require!(is_first, "nothing arrives twice", "no such notice was outstanding");
            }
            _ => {}
        }
        Ok(())
    }

    fn open(&mut self, at: usize) -> Result<(), Violation> {
        let end = &self.ends[at];
        let link = &self.links[end.link];
        require!(!end.opened, IN_TURN, "it was open already");
        // Asking for a peer accepts its request, and shared dials all open the same connection.
        let is_accepted = |dial: &u32| self.answer(link.workers[1], *dial) == Answer::Accepted;
        let is_wanted = link.killed || self.is_mutual(link) || link.dials.iter().any(is_accepted);
        require!(is_wanted, "only what is accepted opens", "the request was not");
        let is_rival = |other: &&End| other.worker == end.worker && other.opened;
        let rival = link.ends.iter().map(|other| &self.ends[*other]).find(is_rival);
        if let Some(rival) = rival.filter(|_| link.closed_by.is_empty() && !self.is_lossy(link)) {
            require!(false, "two peers share one connection", "{} is open too", rival.label);
        }
        self.ends[at].opened = true;
        Ok(())
    }

    fn merge(&mut self, at: usize, into: Label) -> Result<(), Violation> {
        let End { worker, link, opened, .. } = self.ends[at];
        let fits = |other: &usize| *other != at && self.ends[*other].link == link;
        let Some(into) = self.end_at(worker, into).filter(fits).filter(|_| !opened) else {
            return Err(Violation::new(IN_TURN, "these two cannot merge"));
        };
        self.ends[at].termination = Some(Termination::Merged);
        let End { close_within, paused, in_place, holds, ref mut sends, .. } = self.ends[at];
        let moved = std::mem::take(sends);
        let survivor = &mut self.ends[into];
        survivor.sends.extend(moved);
        survivor.close(close_within);
        survivor.paused |= paused;
        survivor.in_place |= in_place;
        survivor.holds |= holds;
        for end in self.run(worker).ends.values_mut().filter(|end| **end == at) {
            *end = into;
        }
        Ok(())
    }

    fn receive(&mut self, at: usize, number: Number, bytes: usize) -> Result<(), Violation> {
        let End { worker, link, opened, .. } = self.ends[at];
        require!(opened, IN_TURN, "it is not open");
        let sender = self.links[link].other(worker);
        let is_meant = |from: &End| from.link == link && from.worker == sender;
        let send = self.sends.get_mut(&number).filter(|send| is_meant(&self.ends[send.from]));
        let Some(send) = send.filter(|send| send.bytes == bytes) else {
            return Err(Violation::new(ONLY_SENT, "no such message was"));
        };
        require!(send.arrived_at.replace(at).is_none(), "nothing arrives twice", "this did");
        let end = &mut self.ends[at];
        end.arrivals.push(number);
        if send.is_handle {
            end.peers_handle = Some(number);
        }
        Ok(())
    }

    fn conclude(
        &mut self,
        at: usize,
        end_kind: EndKind,
        outcomes: Outcomes,
    ) -> Result<(), Violation> {
        let end = &self.ends[at];
        let link = &self.links[end.link];
        let (is_lossy, is_closed_here) =
            (self.is_lossy(link), link.closed_by.contains(&end.worker));
        // A cut can take the last word of a close, after everything has been delivered.
        let is_unconfirmed =
            !link.closed_by.is_empty() && self.streams_may_break(link) && end.opened;
        let has_cause = match end_kind {
            EndKind::Closed => is_closed_here || link.rejected && !end.opened,
            EndKind::PeerClosed => link.closed_by.contains(&link.other(end.worker)),
            EndKind::Aborted => is_closed_here && link.may_time_out,
            EndKind::Rejected => link.rejected && !end.opened,
            EndKind::PeerRestarted => link.killed,
            EndKind::Refused | EndKind::TimedOut => is_lossy,
            EndKind::PeerAborted | EndKind::Lapsed | EndKind::PeerLost => {
                is_lossy || is_unconfirmed
            }
            EndKind::Broken => false,
        };
        require!(has_cause, HAS_CAUSE, "the script gave none");

        let is_orderly = end.opened && matches!(end_kind, EndKind::Closed | EndKind::PeerClosed);
        let owes_all =
            link.class != Class::Unreliable && (is_orderly || !is_lossy && !link.rejected);
        require!(outcomes.all_acknowledged() || !owes_all, "a close delivers all", "it did not");

        let is_open = |it: &&Transfer| {
            it.initiator == Some(at) && it.follows.is_some() && it.succeeded.is_none()
        };
        if let Some(transfer) = self.transfers.values().find(is_open) {
            require!(false, ONE_OUTCOME, "transfer {} has none", transfer.span.number);
        }
        self.ends[at].termination = Some(Termination::Ended(outcomes));
        self.settle_sends(at, outcomes)
    }

    /// Holds the counts at a connection's end against the tokens that came back, and gives the
    /// sends without one their outcome where the counts fix it.
    fn settle_sends(&mut self, at: usize, counts: Outcomes) -> Result<(), Violation> {
        let end = &self.ends[at];
        let is_ordered = self.links[end.link].class == Class::ReliableOrdered;
        let mut left = [
            (Outcome::Acknowledged, counts.acknowledged),
            (Outcome::Unknown, counts.unknown),
            (Outcome::NotSent, counts.not_sent),
        ];
        let (total, taken) = (left.iter().map(|(_, count)| count).sum::<u64>(), end.sends.len());
        require!(total == taken as u64, ONE_OUTCOME, "{taken} sends were taken");
        for number in &end.sends {
            let Some(send) = self.sends.get_mut(number) else { continue };
            require!(send.outcome.is_some() || !send.has_token, ONE_OUTCOME, "{number} has none");
            let fits = |(outcome, count): &&mut (Outcome, u64)| {
                *count > 0 && (is_ordered || send.outcome == Some(*outcome))
            };
            let counted = left.iter_mut().find(fits).map(|(outcome, count)| {
                *count -= 1;
                *outcome
            });
            if let Some(told) = send.outcome.filter(|told| Some(*told) != counted) {
                require!(false, ONE_OUTCOME, "{number} was {}", outcome_word(told));
            }
            send.outcome = counted;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::model::{Conditions, LONG_TIMEOUT};
    use crate::scenario::text::{Action, Command, Dial};

    #[test]
    fn a_shared_dial_opens_only_if_its_target_accepts_or_dials_too() {
        let (a, b) = (WorkerId(0), WorkerId(1));
        let dial = Dial {
            shared: true,
            timeout: LONG_TIMEOUT,
            class: Class::default(),
            waits_for_listener: false,
        };
        let opens_after = |answer: Command<WorkerId>| {
            let mut model = Model::new(Conditions {
                has_rma: false,
                short_timeouts: false,
                streams_may_break: false,
                notices_loss: true,
            });
            [a, b].into_iter().for_each(|worker| model.start(worker));
            model.tell(a, &Command::Dial(Label::of(1), dial, b));
            model.tell(b, &answer);
            model.check(a, &Report::Connected(Label::of(1))).map_err(|it| it.claim)
        };
        assert_eq!(opens_after(Command::On(Label::of(1), Action::Accept)), Ok(()));
        assert_eq!(opens_after(Command::Dial(Label::of(2), dial, a)), Ok(()));
        assert_eq!(opens_after(Command::Sync), Err("only what is accepted opens"));
    }
}
