//! Regions, and transfers between them.

use super::{Generator, Side};
use crate::scenario::text::{Action, Condition, Span};

impl Generator {
    pub(super) fn transfers(&mut self, mut sides: [Side; 2]) {
        for side in sides {
            if self.one_in(2) {
                self.act(side, Action::Reuse);
            }
            let number = self.take_numbers(1);
            self.wait(side, Condition::Room);
            self.act(side, Action::Exchange(number));
        }
        sides.into_iter().for_each(|side| self.wait(side, Condition::Exchange));
        let (mut offset, mut started) = (self.random.usize(..100), Vec::new());
        for _ in 0..self.random.u8(1..=4) {
            self.random.shuffle(&mut sides);
            let [initiator, target] = sides;
            let bytes = self.size(self.scale).min(Span::REGION_BYTES - offset);
            // Spans in flight never overlap, so no check here depends on a fence. The conformance
            // suite checks fences, as do the runtime's RMA tests and the soak.
            let span = Span { number: self.take_numbers(1), offset, bytes, fenced: self.one_in(4) };
            offset += bytes;
            if self.one_in(4) {
                self.send_some(initiator);
            }
            if self.one_in(2) {
                self.act(initiator, Action::Write(span));
            } else {
                self.act(target, Action::Prepare(Span { fenced: false, ..span }));
                self.act(initiator, Action::Read(span));
            }
            started.extend(sides.map(|side| (side, Condition::Transfer(span.number))));
        }
        if !self.one_in(4) {
            started.into_iter().for_each(|(side, condition)| self.wait(side, condition));
            sides.into_iter().for_each(|side| self.act(side, Action::Free));
        }
    }
}
