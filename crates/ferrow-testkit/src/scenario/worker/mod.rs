//! The worker: commands in, reports out, and a transport in between. It never blocks, so the same
//! code runs in a process and in the simulator.

mod content;
mod events;
mod loans;
mod rma;
mod serve;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ferrow_core::{
    Address, ConnectOptions, ConnectionId, Error, Message, Region, RegionHandle, SendError, Token,
    Transport, Wait,
};

use self::loans::Held;
pub use self::serve::serve;
use super::text::{Action, Answer, Burst, Command, Condition, Dial, Fill, Label, Number, Report};

pub(super) struct Worker {
    transport: Box<dyn Transport>,
    pub(super) reports: Vec<Report>,
    /// What to do with the requests of each dial.
    answers: BTreeMap<u32, Answer>,
    /// The id that each label was given. Calls go on using it after a merge or the end.
    ids: BTreeMap<Label, ConnectionId>,
    connections: BTreeMap<ConnectionId, Connection>,
    received: BTreeSet<Number>,
    /// The sends that have their outcome, and the transfers that are over or have been noticed.
    completed: BTreeSet<Number>,
    held: Held,
    spare_region: Option<Region>,
    reusers: BTreeSet<Label>,
    waiting: Option<(Label, Condition, Option<Instant>)>,
    is_stalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Default)]
enum State {
    #[default]
    Dialling,
    Requested,
    Open,
    Merged(ConnectionId),
    Over,
}

#[derive(Default)]
struct Connection {
    label: Label,
    state: State,
    is_full: bool,
    /// Whether what arrives is held until it is released.
    holds: bool,
    reconnects: u64,
    region: Option<Region>,
    /// The number of the message that carried the region's handle.
    handle_sent: Option<Number>,
    peers_handle: Option<RegionHandle>,
}

impl Worker {
    pub(super) fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            transport,
            reports: Vec::new(),
            answers: BTreeMap::new(),
            ids: BTreeMap::new(),
            connections: BTreeMap::new(),
            received: BTreeSet::new(),
            completed: BTreeSet::new(),
            held: Held::default(),
            spare_region: None,
            reusers: BTreeSet::new(),
            waiting: None,
            is_stalled: false,
        }
    }

    /// Whether the last command has yet to be answered with `idle`.
    pub(super) fn is_busy(&self) -> bool {
        self.waiting.is_some()
    }

    /// Carries out a command, or says why it is none. Quitting is left to the caller.
    pub(super) fn execute(&mut self, command: Result<Command<Address>, String>, now: Instant) {
        let result = command.and_then(|command| match command {
            Command::Dial(label, dial, address) => self.dial(label, dial, &address),
            Command::On(label, action) => self.act(label, action, now),
            Command::Stall | Command::Resume => {
                self.is_stalled = command == Command::Stall;
                Ok(())
            }
            Command::Loan(fill) => self.hold_loan(fill),
            Command::Drop(number) => self.held.drop_one(number),
            Command::Sync => Ok(()),
            Command::Quit => self.held.release_all(),
        });
        self.reports.extend(result.err().map(Report::Error));
        if self.is_busy() { self.review_wait(now) } else { self.reports.push(Report::Idle) }
    }

    /// Polls once.
    pub(super) fn turn(&mut self, now: Instant) {
        if !self.is_stalled {
            let mut events = Vec::new();
            self.transport.poll(&mut events);
            for event in events {
                let handled = self.handle(event);
                self.reports.extend(handled.err().map(Report::Error));
            }
            self.review_wait(now);
        }
    }

    /// When the next turn is due, or `None` if none is until the next command.
    pub(super) fn prepare_wait(&mut self) -> Option<Wait> {
        let deadline = self.waiting.and_then(|(.., deadline)| deadline);
        (!self.is_stalled).then(|| self.transport.prepare_wait().until(deadline))
    }

    fn id(&self, label: Label) -> Result<ConnectionId, String> {
        self.ids.get(&label).copied().ok_or_else(|| format!("connection {label} is unknown"))
    }

    /// The connection that `label` stands for by now.
    fn find(&mut self, label: Label) -> Result<&mut Connection, String> {
        let mut id = self.id(label)?;
        while let State::Merged(into) = self.connections[&id].state {
            id = into;
        }
        Ok(self.connections.get_mut(&id).expect("every id has its connection"))
    }

    fn add(&mut self, label: Label, id: ConnectionId, state: State) -> Result<(), String> {
        if let Some(earlier) = self.connections.get(&id) {
            return Err(format!("connection {label} has the id of connection {}", earlier.label));
        }
        self.ids.insert(label, id);
        self.connections.insert(id, Connection { label, state, ..Connection::default() });
        Ok(())
    }

    fn dial(&mut self, label: Label, dial: Dial, address: &Address) -> Result<(), String> {
        if self.ids.contains_key(&label) {
            return Err(format!("connection {label} exists already"));
        }
        let mut options = ConnectOptions::default()
            .with_payload(label.to_string())
            .with_timeout(dial.timeout)
            .with_class(dial.class);
        options.slack = Duration::from_millis((label.dial % 2).into());
        options.wait_for_listener = dial.waits_for_listener;
        let call = if dial.shared { <dyn Transport>::peer } else { <dyn Transport>::connect };
        let id = call(&mut *self.transport, address, &options).map_err(|it| it.to_string())?;
        match self.connections.get(&id).filter(|_| dial.shared) {
            None => self.add(label, id, State::Dialling),
            Some(known) => {
                self.reports.push(Report::Merged(label, known.label));
                self.ids.insert(label, id);
                Ok(())
            }
        }
    }

    fn act(&mut self, label: Label, action: Action, now: Instant) -> Result<(), String> {
        let id = self.id(label);
        match action {
            Action::Accept => self.decide(label, Answer::Accepted),
            Action::Reject => self.decide(label, Answer::Rejected),
            Action::Disconnect(timeout) => unless_ended(self.transport.close(id?, timeout)),
            Action::Pause => unless_ended(self.transport.set_paused(id?, true)),
            Action::Unpause => unless_ended(self.transport.set_paused(id?, false)),
            Action::Send(burst) => self.send_burst(label, burst),
            Action::Forward { number, of } => self.forward(label, number, of),
            Action::InPlace => unless_ended(self.transport.set_in_place(id?, true)),
            Action::Copy => unless_ended(self.transport.set_in_place(id?, false)),
            Action::Hold => self.find(label).map(|connection| connection.holds = true),
            Action::Release => {
                let connection = self.find(label)?;
                connection.holds = false;
                let label = connection.label;
                self.held.release(label)
            }
            Action::Exchange(number) => self.exchange(label, number),
            Action::Reuse => id.map(|_| _ = self.reusers.insert(label)),
            Action::Free => self.free(label),
            Action::Prepare(span) => self.prepare(label, span),
            Action::Read(span) => self.transfer(label, span, false),
            Action::Write(span) => self.transfer(label, span, true),
            Action::Wait(condition, timeout) => {
                if !(condition == Condition::Connection && self.answers.contains_key(&label.dial)) {
                    id?;
                }
                let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
                (self.waiting, self.is_stalled) = (Some((label, condition, deadline)), false);
                Ok(())
            }
        }
    }

    /// Settles the answer to a request that is still to come, or that has been ignored so far.
    fn decide(&mut self, label: Label, answer: Answer) -> Result<(), String> {
        self.answers.insert(label.dial, answer);
        let is_waiting = |(_, it): &(_, &Connection)| {
            it.label.dial == label.dial && it.state == State::Requested
        };
        let waiting: Vec<_> = self.connections.iter().filter(is_waiting).map(|it| *it.0).collect();
        waiting.into_iter().try_for_each(|id| self.answer(id, answer))
    }

    fn answer(&mut self, id: ConnectionId, answer: Answer) -> Result<(), String> {
        unless_ended(match answer {
            Answer::Accepted => self.transport.accept(id),
            Answer::Rejected => self.transport.reject(id, "the script says so"),
            Answer::Ignored => Ok(()),
        })
    }

    fn send_burst(&mut self, label: Label, burst: Burst) -> Result<(), String> {
        for number in burst.numbers() {
            let token = (!burst.silent).then_some(Token(number.into()));
            let message = match burst.lent {
                true => self.lend(Fill { number, offset: 0, bytes: burst.bytes })?,
                false => content::patterned(number, burst.bytes),
            };
            let message = if burst.urgent { message.urgent() } else { message };
            if !self.send(label, &message, burst.owned || burst.lent, token)? {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether the transport took it.
    fn send(
        &mut self,
        label: Label,
        message: &Message,
        owned: bool,
        token: Option<Token>,
    ) -> Result<bool, String> {
        let (id, number) = (self.id(label)?, message.tag() as Number);
        let result = match owned {
            true => self.transport.send_owned(id, message, token),
            false => self.transport.send(id, message.borrowed(), token),
        };
        self.find(label)?.is_full |= result == Err(SendError::Full);
        self.reports.push(match result {
            Ok(()) => Report::Queued(label, number),
            Err(SendError::Full) => Report::Full(label, number),
            Err(SendError::Closed) => Report::Shut(label, number),
            Err(error) => return Err(format!("cannot send {number}: {error}")),
        });
        Ok(result.is_ok())
    }

    fn review_wait(&mut self, now: Instant) {
        let Some((label, condition, deadline)) = self.waiting else { return };
        if self.holds(label, condition) || deadline.is_some_and(|deadline| deadline <= now) {
            self.waiting = None;
            self.reports.push(Report::Idle);
        }
    }

    fn holds(&mut self, label: Label, condition: Condition) -> bool {
        let Ok(&mut Connection { state, is_full, handle_sent, peers_handle, .. }) =
            self.find(label)
        else {
            return false;
        };
        let is_completed = |number| self.completed.contains(&number);
        state == State::Over
            || match condition {
                Condition::Connection => state == State::Open,
                Condition::Room => !is_full,
                Condition::Flush => (self.transport.counters(self.ids[&label]))
                    .is_some_and(|counters| counters.queued_messages == 0),
                Condition::End => false,
                Condition::Exchange => {
                    peers_handle.is_some() && handle_sent.is_none_or(is_completed)
                }
                Condition::Message(number) => self.received.contains(&number),
                Condition::Completion(number) | Condition::Transfer(number) => is_completed(number),
            }
    }
}

/// Nobody can know that a connection is still there when a command arrives.
fn unless_ended(result: Result<(), Error>) -> Result<(), String> {
    match result {
        Ok(()) | Err(Error::UnknownConnection(_)) => Ok(()),
        Err(error) => Err(error.to_string()),
    }
}
