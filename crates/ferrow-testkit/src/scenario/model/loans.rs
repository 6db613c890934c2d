//! What workers hold, and what may arrive in place.

use super::{Model, Violation, require};
use crate::scenario::text::{Action, Command, Number, WorkerId};

/// A payload that a worker holds.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub(super) bytes: usize,
    /// The end at which it arrived, unless it is a loan of the worker's own.
    end: Option<usize>,
}

impl Model {
    pub(super) fn held(&self, worker: WorkerId, number: Number) -> Option<Held> {
        self.runs.get(&worker)?.held.get(&number).copied()
    }

    /// Records a command about loans. It applies to the reports that come after its `idle`.
    pub(super) fn finish_loans(&mut self, worker: WorkerId, command: &Command<WorkerId>) {
        match *command {
            Command::Loan(fill) => {
                self.loans.insert(fill.number);
                self.run(worker).held.insert(fill.number, Held { bytes: fill.bytes, end: None });
            }
            Command::Drop(number) => _ = self.run(worker).held.remove(&number),
            Command::On(label, action) => {
                let Some(at) = self.end_at(worker, label) else { return };
                match action {
                    Action::InPlace => self.ends[at].in_place = true,
                    Action::Copy => self.ends[at].in_place = false,
                    Action::Hold => self.ends[at].holds = true,
                    Action::Release => {
                        self.ends[at].holds = false;
                        self.run(worker).held.retain(|_, held| held.end != Some(at));
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }

    /// Checks and records the payload of a message that was due at the end `at`.
    pub(super) fn receive_payload(
        &mut self,
        at: usize,
        number: Number,
        in_place: bool,
    ) -> Result<(), Violation> {
        const ON_REQUEST: &str = "only a loan is in place, and only on request";
        let (end, send) = (&self.ends[at], &self.sends[&number]);
        require!(!in_place || end.in_place, ON_REQUEST, "its receiver had not asked");
        require!(!in_place || send.may_be_loan, ON_REQUEST, "it was no loan");
        if end.holds && !send.is_handle {
            let held = Held { bytes: send.bytes, end: Some(at) };
            self.run(end.worker).held.insert(number, held);
        }
        Ok(())
    }
}
