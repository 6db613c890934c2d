use std::collections::BTreeMap;
use std::fmt;

use ferrow_core::{
    Bytes, ConnectionId, EndReason, Event, Message, Outcome, Outcomes, RegionHandle, RmaError,
    Token, Transport,
};

/// A transport on a [`Stage`](crate::Stage), with a record of all that it has reported.
#[non_exhaustive]
pub struct Node {
    /// The transport. Call anything but `poll` on it.
    pub transport: Box<dyn Transport>,
    /// Whether requests are accepted as they come. On at first.
    pub accepts: bool,
    /// Whether the stage leaves it unpolled, like a stopped process. Off at first.
    pub frozen: bool,
    /// Every event but the messages, oldest first.
    pub events: Vec<Event>,
    messages: BTreeMap<ConnectionId, Vec<Message>>,
    states: BTreeMap<ConnectionId, State>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Open,
    Over,
}

impl Node {
    pub(crate) fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            transport,
            accepts: true,
            frozen: false,
            events: Vec::new(),
            messages: BTreeMap::new(),
            states: BTreeMap::new(),
        }
    }

    pub(crate) fn poll(&mut self) {
        let mut events = Vec::new();
        self.transport.poll(&mut events);
        for event in events {
            self.check_order(&event);
            match event {
                Event::Message { connection, message } => {
                    self.messages.entry(connection).or_default().push(message)
                }
                Event::Requested { connection, .. } if self.accepts => {
                    // It may have been withdrawn later in the same batch.
                    _ = self.transport.accept(connection);
                    self.events.push(event);
                }
                event => self.events.push(event),
            }
        }
    }

    fn check_order(&mut self, event: &Event) {
        let (connection, allowed, next): (_, &[_], _) = match event {
            Event::Requested { connection, .. } => (connection, &[None], None),
            Event::Connected { connection } => (connection, &[None], Some(State::Open)),
            Event::Message { connection, .. } | Event::Transferred { connection, .. } => {
                (connection, &[Some(State::Open)], None)
            }
            Event::Completed { connection, .. } | Event::Writable { connection } => {
                (connection, &[None, Some(State::Open)], None)
            }
            Event::Ended { connection, .. } | Event::Merged { connection, .. } => {
                (connection, &[None, Some(State::Open)], Some(State::Over))
            }
            _ => return,
        };
        let state = self.states.get(connection).copied();
        assert!(allowed.contains(&state), "{event:?} came while the connection was {state:?}");
        self.states.extend(next.map(|next| (*connection, next)));
    }

    /// The messages that have arrived on `connection`.
    pub fn received(&self, connection: ConnectionId) -> &[Message] {
        self.messages.get(&connection).map_or(&[], Vec::as_slice)
    }

    /// Hands over the messages that have arrived on `connection`, and forgets them.
    pub(crate) fn take_received(&mut self, connection: ConnectionId) -> Vec<Message> {
        self.messages.remove(&connection).unwrap_or_default()
    }

    /// The connections that peers have asked for, oldest first.
    pub fn requests(&self) -> Vec<ConnectionId> {
        let requested = |event: &Event| match event {
            Event::Requested { connection, .. } => Some(*connection),
            _ => None,
        };
        self.events.iter().filter_map(requested).collect()
    }

    /// The connections that are open now.
    pub fn open(&self) -> Vec<ConnectionId> {
        self.states.iter().filter(|(_, state)| **state == State::Open).map(|(id, _)| *id).collect()
    }

    /// How `connection` ended, if it has.
    pub fn end_of(&self, connection: ConnectionId) -> Option<(&EndReason, Outcomes)> {
        self.events.iter().rev().find_map(|event| match event {
            Event::Ended { connection: ended, reason, outcomes } if *ended == connection => {
                Some((reason, *outcomes))
            }
            _ => None,
        })
    }

    /// The tokens that have come back, in the order in which they did.
    pub fn completions(&self) -> Vec<(Token, Outcome)> {
        let completed = |event: &Event| match event {
            Event::Completed { token, outcome, .. } => Some((*token, *outcome)),
            _ => None,
        };
        self.events.iter().filter_map(completed).collect()
    }

    /// How the transfer under `token` went, if it is over.
    pub fn result_of(&self, token: Token) -> Option<&Result<Bytes, RmaError>> {
        self.events.iter().rev().find_map(|event| match event {
            Event::Transferred { token: over, result, .. } if *over == token => Some(result),
            _ => None,
        })
    }

    /// Whether the transport has let go of the region with `handle`.
    pub fn has_deregistered(&self, handle: RegionHandle) -> bool {
        let is_it =
            |event: &Event| matches!(event, Event::Deregistered { region } if *region == handle);
        self.events.iter().any(is_it)
    }

    /// Why callers were shut out, oldest first.
    pub fn turned_away(&self) -> Vec<&EndReason> {
        let reasons = self.events.iter().filter_map(|event| match event {
            Event::TurnedAway { reason, .. } => Some(reason),
            _ => None,
        });
        reasons.collect()
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("events", &self.events).finish_non_exhaustive()
    }
}
