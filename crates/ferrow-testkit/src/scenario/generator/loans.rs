//! One lender, and readers that hold what it sends while either side is stalled or killed.

use std::time::Duration;

use super::{Generator, Side};
use crate::scenario::model::LONG_TIMEOUT;
use crate::scenario::text::{Action, Burst, Command, Condition, Fill, Number, Step, WorkerId};

/// The scale of a seed that is about loans. Most of its loans are large enough to be shared.
pub(super) const SCALE: usize = 40_000;
/// More loans than one reader may hold in place.
const MANY: u32 = 40;

/// The two ends of a connection.
#[derive(Clone, Copy)]
struct Pair {
    lender: Side,
    reader: Side,
}

impl Generator {
    pub(super) fn loans(&mut self) {
        let lender = self.worker();
        let mut pairs = Vec::from_iter((0..self.random.u8(1..=3)).map(|_| self.reader(lender)));
        // What readers were sent, and may hold.
        let mut sent = Vec::new();
        for _ in 0..self.random.u8(3..=12) {
            let at = self.random.usize(..pairs.len());
            let pair = pairs[at];
            match self.random.u8(..16) {
                0..3 => sent.extend(self.fan_out(&pairs)),
                3..6 => sent.push((pair, self.stream(pair))),
                6 | 7 => self.switch(pair.reader),
                8 => self.act(pair.reader, Action::Release),
                9 | 10 if !sent.is_empty() => {
                    let (pair, number) = sent.swap_remove(self.random.usize(..sent.len()));
                    self.pass_on(pair.reader, number, &pairs);
                }
                11 | 12 => self.stall_one_side(pair),
                _ => {
                    self.end_one_side(pair);
                    pairs[at] = self.reader(lender);
                    // Enough to need whatever memory the lender takes to be free again.
                    (0..3).for_each(|_| _ = self.stream(pairs[at]));
                }
            }
        }
    }

    /// Switches reading in place or holding, mostly on.
    pub(super) fn switch(&mut self, side: Side) {
        let action = self.pick(&[Action::InPlace, Action::InPlace, Action::Copy, Action::Hold]);
        self.act(side, action);
    }

    /// Connects a reader, with either side as the dialler.
    fn reader(&mut self, lender: WorkerId) -> Pair {
        let (reader, label) = (self.other_worker(lender), self.label());
        let pair = Pair { lender: (lender, label), reader: (reader, label) };
        let mut sides = [pair.lender, pair.reader];
        self.random.shuffle(&mut sides);
        self.act(sides[1], Action::Accept);
        self.dial(sides[0], sides[1].0, false, false);
        sides.into_iter().for_each(|side| self.wait(side, Condition::Connection));
        for action in [Action::InPlace, Action::Hold] {
            if !self.one_in(4) {
                self.act(pair.reader, action);
            }
        }
        pair
    }

    /// Few sizes, so that one loan's memory fits the next.
    fn loan_size(&mut self) -> usize {
        let any = self.size(self.scale);
        self.pick(&[any, self.scale / 2, self.scale / 2, self.scale])
    }

    /// Sends one loan, or a slice of it, to most readers.
    fn fan_out(&mut self, pairs: &[Pair]) -> Vec<(Pair, Number)> {
        let offset = self.pick(&[0, 0, 0, 3, 8, 64, 4096]);
        let fill = Fill { number: self.take_numbers(1), offset, bytes: self.loan_size() };
        let lender = pairs[0].lender.0;
        self.tell(lender, Command::Loan(fill));
        let mut sent = Vec::new();
        for pair in pairs {
            for _ in 0..self.pick(&[0, 1, 1, 1, 1, 2]) {
                sent.push((*pair, self.forward(pair.lender, fill.number)));
            }
        }
        if !self.one_in(6) {
            self.tell(lender, Command::Drop(fill.number));
        }
        for (pair, number) in &sent {
            self.maybe_wait(pair.reader, Condition::Message(*number));
        }
        sent
    }

    fn forward(&mut self, side: Side, of: Number) -> Number {
        let number = self.take_numbers(1);
        self.act(side, Action::Forward { number, of });
        number
    }

    /// Sends fresh loans, and returns the number of the last.
    fn stream(&mut self, Pair { lender, reader }: Pair) -> Number {
        let most = if self.scale == SCALE && self.one_in(4) { MANY } else { 4 };
        let (count, bytes) = (self.random.u32(most / 2..=most), self.loan_size());
        let (first, silent) = (self.take_numbers(count), self.one_in(4));
        self.maybe_wait(lender, Condition::Room);
        let burst = Burst { first, count, bytes, owned: false, lent: true, silent, urgent: false };
        self.act(lender, Action::Send(burst));
        self.maybe_send_urgent(lender);
        self.maybe_wait(reader, Condition::Message(first + count - 1));
        self.maybe_wait(lender, Condition::Flush);
        first + count - 1
    }

    /// A reader lets go of one payload, and may first send it back on any of its connections.
    fn pass_on(&mut self, reader: Side, number: Number, pairs: &[Pair]) {
        self.wait(reader, Condition::Message(number));
        let back = self.pick(pairs);
        if back.reader.0 == reader.0 {
            self.switch(back.lender);
            self.forward(back.reader, number);
        }
        self.tell(reader.0, Command::Drop(number));
    }

    fn stall_one_side(&mut self, pair: Pair) {
        let (worker, _) = self.pick(&[pair.reader, pair.reader, pair.lender]);
        self.tell(worker, Command::Stall);
        self.stream(pair);
        self.maybe_sleep();
        if self.one_in(2) {
            self.tell(worker, Command::Resume);
        }
    }

    /// Ends a connection or a worker, often with loans on their way.
    fn end_one_side(&mut self, pair: Pair) {
        self.stream(pair);
        let side @ (worker, _) = self.pick(&[pair.reader, pair.reader, pair.lender]);
        match self.random.u8(..8) {
            0 | 3 => self.act(side, Action::Disconnect(Duration::ZERO)),
            1 | 4 => self.act(side, Action::Disconnect(LONG_TIMEOUT)),
            2 => self.sequence.extend([Step::Tell(worker, Command::Quit), Step::Restart(worker)]),
            _ => self.sequence.extend([Step::Kill(worker), Step::Restart(worker)]),
        }
        if !self.one_in(4) {
            self.wait(pair.lender, Condition::End);
        }
    }
}
