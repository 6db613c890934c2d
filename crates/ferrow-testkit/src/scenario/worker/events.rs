//! Turning the transport's events into reports.

use ferrow_core::{ConnectionId, Event, Message};

use super::content::{self, Content};
use super::{Connection, State, Worker};
use crate::alignment::is_aligned;
use crate::scenario::text::{Answer, EndKind, Label, Number, Report};

impl Worker {
    pub(super) fn handle(&mut self, event: Event) -> Result<(), String> {
        let report = match event {
            Event::Requested { connection, payload } => return self.request(connection, &payload),
            Event::Connected { connection } => {
                Report::Connected(self.advance(connection, State::Open)?)
            }
            Event::Merged { connection, into } => {
                let &mut Connection { is_full, holds, .. } = self.live(connection)?;
                let label = self.advance(connection, State::Over)?;
                let survivor = self.live(into)?;
                survivor.is_full |= is_full;
                survivor.holds |= holds;
                let report = Report::Merged(label, survivor.label);
                self.connections.entry(connection).and_modify(|it| it.state = State::Merged(into));
                report
            }
            Event::Message { connection, message } => self.receive(connection, message)?,
            Event::Completed { connection, token, outcome } => {
                self.completed.insert(token.0 as Number);
                Report::Completed(self.live(connection)?.label, token.0 as Number, outcome)
            }
            Event::Transferred { connection, token, result } => {
                let label = self.live(connection)?.label;
                self.finish_transfer(label, token, result)?
            }
            Event::Writable { connection } => {
                let connection = self.live(connection)?;
                connection.is_full = false;
                Report::Writable(connection.label)
            }
            Event::Ended { connection, reason, outcomes } => {
                let label = self.advance(connection, State::Over)?;
                Report::Ended(label, EndKind::of(&reason), outcomes, reason.to_string())
            }
            Event::Deregistered { .. } => Report::Deregistered,
            Event::TurnedAway { from, reason } => Report::TurnedAway(format!("{from}: {reason}")),
            event => return Err(format!("the transport reported {event:?}")),
        };
        self.reports.push(report);
        Ok(())
    }

    fn live(&mut self, id: ConnectionId) -> Result<&mut Connection, String> {
        match self.connections.get_mut(&id) {
            Some(Connection { label, state: State::Merged(_) | State::Over, .. }) => {
                Err(format!("connection {label} had an event after its last"))
            }
            found => found.ok_or_else(|| format!("an event names the id {id}, which is unknown")),
        }
    }

    fn advance(&mut self, id: ConnectionId, state: State) -> Result<Label, String> {
        let connection = self.live(id)?;
        connection.state = state;
        Ok(connection.label)
    }

    fn request(&mut self, id: ConnectionId, payload: &[u8]) -> Result<(), String> {
        let dial = str::from_utf8(payload).ok().and_then(|text| text.parse().ok());
        let mut label = Label::of(dial.ok_or("a request's payload is not a connection's number")?);
        while self.ids.contains_key(&label) {
            label.repeat += 1;
        }
        self.add(label, id, State::Requested)?;
        let answer = self.answers.get(&label.dial).copied().unwrap_or(Answer::Ignored);
        self.reports.push(Report::Requested(label, answer));
        self.answer(id, answer)
    }

    fn receive(&mut self, id: ConnectionId, message: Message) -> Result<Report, String> {
        let reconnects = self.transport.counters(id).map_or(0, |counters| counters.reconnects);
        let connection = self.live(id)?;
        let (label, holds) = (connection.label, connection.holds);
        if reconnects > connection.reconnects {
            connection.reconnects = reconnects;
            self.reports.push(Report::Resumed(label));
        }
        let (number, content) = content::open(&message)?;
        if !is_aligned(message.payload()) {
            self.reports.push(Report::Misaligned(label, number));
        }
        let holds = holds && matches!(content, Content::Pattern);
        match content {
            Content::Pattern => {}
            Content::Handle(handle) => self.live(id)?.peers_handle = Some(handle),
            Content::Written(span) => return self.handle_notice(label, span, true),
            Content::Read(span) => return self.handle_notice(label, span, false),
        }
        let (bytes, in_place) = (message.payload().len(), message.is_in_place());
        self.received.insert(number);
        self.held.add(holds.then_some(label), message)?;
        Ok(Report::Received { label, number, bytes, in_place })
    }
}
