//! Scripts from seeds. Each connection and each fault is a sequence of steps, and the sequences
//! are interleaved. A seed uses only some kinds of fault, so that one does not hide another.

mod loans;
mod rma;

use std::collections::VecDeque;
use std::time::Duration;

use ferrow_core::{Class, Message};

use super::model::LONG_TIMEOUT;
use super::text::{
    Action, Burst, Command, Condition, Dial, Label, NetworkFaults, Number, Script, Step, Tuning,
    WorkerId,
};

/// One end of a connection.
type Side = (WorkerId, Label);

struct Generator {
    random: fastrand::Rng,
    workers: usize,
    /// The largest message. Queues, windows and cuts are sized by it, so that all get their turn.
    scale: usize,
    labels: u32,
    numbers: Number,
    sequence: VecDeque<Step>,
}

impl Script {
    /// The scenario of `seed`, which is the same for every transport.
    pub fn generate(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let scale = match random.u8(..40) {
            0 => 1_200_000,
            1..6 => 100_000,
            6..18 => 5000,
            18..32 => 100,
            _ => loans::SCALE,
        };
        let workers = random.usize(2..=3);
        let sequence = VecDeque::new();
        let mut generator = Generator { random, workers, scale, labels: 0, numbers: 0, sequence };
        let (tuning, network) = (generator.tuning(), generator.network());
        Self { seed, tuning, network, steps: generator.steps() }
    }
}

impl Generator {
    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn near_scale(&mut self) -> usize {
        self.random.usize(self.scale / 8..2 * self.scale)
    }

    fn tuning(&mut self) -> Tuning {
        let usual = Tuning::default();
        Tuning {
            queue_bytes: if self.one_in(2) { self.near_scale() } else { usual.queue_bytes },
            window_bytes: if self.one_in(2) { self.near_scale() } else { usual.window_bytes },
            short_timeouts: self.one_in(8),
        }
    }

    fn network(&mut self) -> NetworkFaults {
        // A stream must outlast its handshake, and an encrypted one its first record too.
        let encrypted = self.one_in(2);
        let least = if encrypted { 750 } else { 250 } + self.scale as u64 / 4;
        let delay = self.pick(&[0, 50, 1000, 5000]);
        NetworkFaults {
            delay: Duration::from_micros(delay),
            partial_io: self.one_in(2),
            direct_rma: self.one_in(3),
            encrypted,
            shared_memory: self.one_in(if self.scale == loans::SCALE { 2 } else { 6 }),
            buffer_bytes: self.one_in(3).then(|| self.near_scale()),
            cut_every: self.one_in(3).then(|| least / 8..least * self.random.u64(2..10)),
            hold_every: self.one_in(8).then_some(4 * least..20 * least),
        }
    }

    fn steps(&mut self) -> Vec<Step> {
        let (connections, lenders) = match self.scale {
            loans::SCALE => (self.random.usize(0..=1), self.pick(&[1, 1, 2])),
            _ => (self.random.usize(1..=4), usize::from(self.one_in(10))),
        };
        let mut builders: Vec<fn(&mut Self)> = vec![Self::connection; connections];
        builders.resize(connections + lenders, Self::loans);
        let faults: [fn(&mut Self); 5] =
            [Self::stall, Self::cuts, Self::partition, Self::death, Self::sleeps];
        for fault in faults {
            let times = self.pick(&[0, 0, 0, 1, 2]);
            builders.extend(std::iter::repeat_n(fault, times));
        }
        let mut sequences = Vec::new();
        for build in builders {
            build(self);
            sequences.push(std::mem::take(&mut self.sequence));
        }
        // Each sequence goes on in proportion to what is left of it, so faults fall anywhere.
        let turns = sequences.iter().enumerate().flat_map(|(at, steps)| vec![at; steps.len()]);
        let mut turns = Vec::from_iter(turns);
        self.random.shuffle(&mut turns);
        turns.into_iter().filter_map(|at| sequences[at].pop_front()).collect()
    }

    fn worker(&mut self) -> WorkerId {
        WorkerId(self.random.usize(..self.workers))
    }

    fn other_worker(&mut self, than: WorkerId) -> WorkerId {
        WorkerId((than.0 + self.random.usize(1..self.workers)) % self.workers)
    }

    fn label(&mut self) -> Label {
        self.labels += 1;
        Label::of(self.labels)
    }

    fn take_numbers(&mut self, count: u32) -> Number {
        self.numbers += count;
        self.numbers - count + 1
    }

    fn size(&mut self, most: usize) -> usize {
        let most = self.pick(&[0, 40.min(most), most / 16, most, most]);
        self.random.usize(..=most)
    }

    fn brief_time(&mut self) -> Duration {
        let most = self.pick(&[0, 200, 3000, 20_000]);
        Duration::from_micros(self.random.u64(..=most))
    }

    fn tell(&mut self, worker: WorkerId, command: Command<WorkerId>) {
        self.sequence.push_back(Step::Tell(worker, command));
    }

    fn act(&mut self, (worker, label): Side, action: Action) {
        self.tell(worker, Command::On(label, action));
    }

    fn wait(&mut self, side: Side, condition: Condition) {
        self.act(side, Action::Wait(condition, None));
    }

    fn maybe_wait(&mut self, side: Side, condition: Condition) {
        if self.one_in(2) {
            self.wait(side, condition);
        }
    }

    fn maybe_sleep(&mut self) {
        if self.one_in(2) {
            let time = self.brief_time();
            self.sequence.push_back(Step::Sleep(time));
        }
    }

    /// A sleep that may outlast a keepalive, or even a connection.
    fn outage(&mut self) {
        let most = self.pick(&[5, 100, 4000, 4000, 80_000]);
        self.sequence.push_back(Step::Sleep(Duration::from_millis(self.random.u64(..most))));
    }

    fn sleeps(&mut self) {
        (0..8).for_each(|_| self.maybe_sleep());
    }

    fn stall(&mut self) {
        let worker = self.worker();
        self.tell(worker, Command::Stall);
        self.outage();
        self.tell(worker, Command::Resume);
    }

    fn cuts(&mut self) {
        self.sequence.extend([Step::Cut, Step::Cut]);
    }

    fn partition(&mut self) {
        self.sequence.push_back(Step::Partition);
        self.outage();
        self.sequence.push_back(Step::Heal);
    }

    fn death(&mut self) {
        let worker = self.worker();
        let end =
            if self.one_in(3) { Step::Tell(worker, Command::Quit) } else { Step::Kill(worker) };
        self.sequence.push_back(end);
        if !self.one_in(4) {
            self.sequence.push_back(Step::Restart(worker));
        }
    }

    fn dial(&mut self, (worker, label): Side, target: WorkerId, shared: bool, may_time_out: bool) {
        let classes = [Class::ReliableUnordered, Class::Unreliable];
        let dial = Dial {
            shared,
            timeout: if may_time_out { self.brief_time() } else { LONG_TIMEOUT },
            class: if !shared && self.one_in(4) { self.pick(&classes) } else { Class::default() },
            waits_for_listener: self.one_in(4),
        };
        self.tell(worker, Command::Dial(label, dial, target));
        if self.one_in(4) {
            self.switch((worker, label));
        }
    }

    fn connection(&mut self) {
        let (a, label) = (self.worker(), self.label());
        let b = self.other_worker(a);
        let mut sides = [(a, label), (b, label)];
        match self.random.u8(..16) {
            0..3 => return self.failed_dial(sides),
            3..7 => {
                sides[1].1 = self.label();
                self.crossed_dials(sides);
            }
            7 if self.one_in(2) => return self.early_close(sides),
            7 => {
                sides[1] = sides[0];
                self.dial(sides[0], a, true, false);
            }
            kind => {
                let (is_late, may_time_out) = (self.one_in(4), self.one_in(12));
                if !is_late {
                    self.act(sides[1], Action::Accept);
                }
                self.dial(sides[0], b, kind < 10, may_time_out);
                self.maybe_send(sides[0]);
                if is_late {
                    self.maybe_sleep();
                    self.act(sides[1], Action::Accept);
                }
            }
        }
        if !self.one_in(8) {
            sides.into_iter().for_each(|side| self.wait(side, Condition::Connection));
            for _ in 0..self.random.u8(1..=5) {
                self.random.shuffle(&mut sides);
                match self.random.u8(..8) {
                    0 => self.back_pressure(sides),
                    1 | 2 => self.transfers(sides),
                    _ => self.traffic(sides),
                }
            }
        }
        if !self.one_in(3) {
            self.random.shuffle(&mut sides);
            self.close(sides);
        }
    }

    fn failed_dial(&mut self, [from, to]: [Side; 2]) {
        let rejects = self.one_in(2);
        if rejects {
            self.act(to, Action::Reject);
        }
        self.dial(from, to.0, false, !rejects);
        self.maybe_send(from);
        self.maybe_wait(from, Condition::Connection);
    }

    /// The listener closes at once, while the dialler has more queued than fits.
    fn early_close(&mut self, [from, to]: [Side; 2]) {
        self.dial(from, to.0, false, false);
        self.send(from, 6, self.scale / 2);
        self.act(to, Action::Accept);
        self.wait(to, Condition::Connection);
        self.act(to, Action::Disconnect(LONG_TIMEOUT));
    }

    fn crossed_dials(&mut self, [one, other]: [Side; 2]) {
        let (stalls, accepts) = (self.one_in(2), self.one_in(2));
        for (side, peer) in [(one, other.0), (other, one.0)] {
            if stalls {
                self.tell(side.0, Command::Stall);
            }
            if accepts {
                self.act((peer, side.1), Action::Accept);
            }
            self.dial(side, peer, true, false);
            self.maybe_send(side);
        }
        if accepts && self.one_in(4) {
            self.act(one, Action::Disconnect(LONG_TIMEOUT));
        }
        if stalls {
            [one, other].into_iter().for_each(|(worker, _)| self.tell(worker, Command::Resume));
        }
    }

    /// Returns the number of the last message.
    fn send(&mut self, side: Side, count: u32, bytes: usize) -> Number {
        let (first, owned, silent) = (self.take_numbers(count), self.one_in(2), self.one_in(4));
        let lent = self.one_in(4);
        self.act(
            side,
            Action::Send(Burst { first, count, bytes, owned, lent, silent, urgent: false }),
        );
        self.maybe_send_urgent(side);
        first + count - 1
    }

    fn maybe_send_urgent(&mut self, side: Side) {
        if self.one_in(4) {
            // Some room is left for the metadata.
            let (count, bytes) = (self.random.u32(1..4), self.size(Message::MAX_URGENT_BYTES - 64));
            let (first, owned, silent) = (self.take_numbers(count), self.one_in(2), self.one_in(4));
            let burst = Burst { first, count, bytes, owned, lent: false, silent, urgent: true };
            self.act(side, Action::Send(burst));
        }
    }

    fn send_some(&mut self, side: Side) -> Number {
        let bytes = self.size(self.scale);
        let most = (3 * self.scale / (bytes + 16)).clamp(2, 12);
        let count = self.random.u32(1..=most as u32);
        self.send(side, count, bytes)
    }

    fn maybe_send(&mut self, side: Side) {
        if self.one_in(2) {
            self.send_some(side);
        }
    }

    fn traffic(&mut self, [from, to]: [Side; 2]) {
        if self.one_in(4) {
            self.switch(to);
        }
        let last = self.send_some(from);
        self.maybe_send(to);
        match self.random.u8(..6) {
            0 => self.wait(to, Condition::Message(last)),
            1 => self.wait(from, Condition::Completion(last)),
            2 => self.wait(from, Condition::Flush),
            3 => self.wait(from, Condition::Room),
            _ => self.maybe_sleep(),
        }
    }

    fn back_pressure(&mut self, [from, to]: [Side; 2]) {
        self.act(to, Action::Pause);
        for _ in 0..2 {
            self.send(from, 4, self.scale / 2);
            self.maybe_sleep();
        }
        if !self.one_in(4) {
            self.act(to, Action::Unpause);
            self.wait(from, Condition::Room);
        }
    }

    fn close(&mut self, [first, second]: [Side; 2]) {
        self.maybe_send(first);
        let timeout = if self.one_in(3) { self.brief_time() } else { LONG_TIMEOUT };
        self.act(first, Action::Disconnect(timeout));
        self.maybe_send(second);
        if self.one_in(4) {
            self.act(second, Action::Disconnect(LONG_TIMEOUT));
        }
        if self.one_in(8) {
            self.send_some(first);
        }
        self.maybe_wait(first, Condition::End);
        self.maybe_wait(second, Condition::End);
    }
}
