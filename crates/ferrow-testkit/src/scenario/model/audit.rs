//! The checks that hold one end's reports against the other's.

use std::collections::VecDeque;

use ferrow_core::{Class, Outcome};

use super::reports::ONLY_SENT;
use super::{End, Model, Termination, Violation, require};

const NO_LIE: &str = "no outcome lies";
const IN_ORDER: &str = "messages keep their order";

impl End {
    fn name(&self) -> String {
        format!("{}'s connection {}", self.worker, self.label)
    }

    /// Whether it has reported all that its transport ever had.
    fn has_reported_all(&self) -> bool {
        matches!(self.termination, Some(Termination::Ended(_)))
    }
}

impl Model {
    /// With `is_over`, every connection has ended and every worker has been heard out.
    pub(crate) fn audit(&self, is_over: bool) -> Result<(), Violation> {
        for (number, send) in &self.sends {
            let is_owed = send.is_taken || send.arrived_at.is_none() || !is_over;
            require!(is_owed, NO_LIE, "message {number} was turned down, and arrived");
        }
        self.ends.iter().try_for_each(|end| self.audit_sends(end, is_over))?;
        self.audit_transfers()
    }

    fn audit_sends(&self, end: &End, is_over: bool) -> Result<(), Violation> {
        let link = &self.links[end.link];
        let sends =
            || end.sends.iter().filter_map(|number| Some((number, self.sends.get(number)?)));
        let arrived_at = || sends().filter_map(|(_, send)| send.arrived_at);
        let first = arrived_at().next();
        let (name, is_one) = (end.name(), arrived_at().all(|at| Some(at) == first));
        require!(is_one, ONLY_SENT, "the sends of {name} went to two connections");
        let receiver = first.map(|at| &self.ends[at]);
        if let Some(receiver) = receiver.filter(|_| link.class == Class::ReliableOrdered) {
            // An urgent message may pass any but another urgent one.
            let mut waiting = VecDeque::from_iter(sends());
            for got in &receiver.arrivals {
                let is_urgent = self.sends[got].is_urgent;
                let next = waiting.iter().position(|(_, send)| send.is_urgent || !is_urgent);
                if let Some((due, _)) = next.and_then(|at| waiting.remove(at)) {
                    require!(
                        got == due,
                        IN_ORDER,
                        "{} got {got} in place of {due}",
                        receiver.name()
                    );
                }
            }
        }

        // A worker that is killed may not have said what its transport had acknowledged.
        let is_known = receiver.map_or(is_over && !link.killed, End::has_reported_all);
        for (number, send) in sends() {
            match (send.outcome, send.arrived_at) {
                (Some(Outcome::Acknowledged), None) => {
                    require!(!is_known, NO_LIE, "{number} was acknowledged, and never arrived");
                }
                (Some(Outcome::NotSent), at) => {
                    require!(at.is_none(), NO_LIE, "{number} was not sent, and arrived");
                }
                _ => {}
            }
        }
        if let Some(Termination::Ended(counts)) = end.termination {
            let arrived = arrived_at().count() as u64;
            let least = if is_known { counts.acknowledged } else { 0 };
            let is_possible = (least..=counts.acknowledged + counts.unknown).contains(&arrived);
            require!(is_possible, NO_LIE, "{name} ended with {counts}; {arrived} arrived");
        }
        Ok(())
    }

    fn audit_transfers(&self) -> Result<(), Violation> {
        for (number, transfer) in &self.transfers {
            let target = &self.ends[transfer.target];
            let is_owed = transfer.succeeded == Some(true) && target.has_reported_all();
            let Some(after) = transfer.noticed_after else {
                require!(!is_owed, NO_LIE, "transfer {number} succeeded without its notice");
                continue;
            };
            let is_behind = transfer.follows.is_none_or(|sends| after >= sends);
            require!(is_behind, IN_ORDER, "the notice of transfer {number} overtook a message");
        }
        Ok(())
    }
}
