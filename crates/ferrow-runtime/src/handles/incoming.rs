//! All that happens to a server, in one loop: its clients' coming and going, messages and calls.

use std::collections::VecDeque;
use std::time::Duration;

use ferrow_core::{ConnectionId, Error, Message};

use super::state::{Attempt, FOREVER, State};
use super::{Call, Connection, Endpoint};

/// What [`Endpoint::incoming`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub enum Incoming {
    /// [`accept_all`](Endpoint::accept_all) has accepted a client, or the connection to a
    /// [`peer`](Endpoint::peer) has opened. It comes before that connection's messages.
    Connected(Connection),
    /// As from [`Endpoint::recv`].
    Message(Connection, Message),
    /// As from [`Endpoint::recv_call`].
    Call(Call),
    /// Such a client has gone, and all of its messages have been received. The error
    /// [is closed](Error::is_closed) if it left in good order.
    Ended(Connection, Error),
}

/// The clients that have come or gone, and that the owner has yet to hear of. Each entry counts as
/// a handle.
#[derive(Default)]
pub(super) struct News {
    is_wanted: bool,
    arrivals: VecDeque<ConnectionId>,
    departures: VecDeque<ConnectionId>,
    calls_first: bool,
}

impl Endpoint {
    /// Waits for whatever happens next. Clients are reported from the first call on, which starts
    /// with those that are connected or have left messages.
    ///
    /// # Errors
    /// As [`recv`](Self::recv).
    pub fn incoming(&self) -> Result<Incoming, Error> {
        self.incoming_timeout(FOREVER)
    }

    /// [`incoming`](Self::incoming), or [`Error::TimedOut`].
    pub fn incoming_timeout(&self, timeout: Duration) -> Result<Incoming, Error> {
        private(self.0.driver.block(None, timeout, self.try_incoming())?)
    }

    /// [`incoming`](Self::incoming), as a future. It is cancel-safe.
    pub async fn incoming_async(&self) -> Result<Incoming, Error> {
        private(self.0.driver.block_async(None, self.try_incoming()).await?)
    }

    fn try_incoming(&self) -> impl Attempt<Incoming> {
        |state: &mut State| {
            if !std::mem::replace(&mut state.news.is_wanted, true) {
                let clients = state.mailboxes.iter().filter(|(_, it)| it.is_client);
                for (id, is_over) in Vec::from_iter(clients.map(|(id, it)| (*id, it.is_over()))) {
                    state.note_client(id, true);
                    is_over.then(|| state.note_client(id, false));
                }
            }
            let connection = |id| Connection { owner: self.0.clone(), id };
            if let Some(id) = state.news.arrivals.pop_front() {
                return Some(Ok(Incoming::Connected(connection(id))));
            }
            let is_read = |id: &_| state.mailboxes.get(id).is_some_and(|it| it.is_empty());
            if let Some(at) = state.news.departures.iter().position(is_read)
                && let Some(id) = state.news.departures.remove(at)
            {
                return state.end(id).map(|end| Ok(Incoming::Ended(connection(id), end)));
            }
            let call = |state: &mut State| self.try_recv_call()(state)?.ok().map(Incoming::Call);
            let message = |state: &mut State| {
                state
                    .take_any_message()
                    .map(|(id, message)| Incoming::Message(connection(id), message))
            };
            state.news.calls_first ^= true;
            let next = match state.news.calls_first {
                true => call(state).or_else(|| message(state)),
                false => message(state).or_else(|| call(state)),
            };
            next.map(Ok).or_else(|| state.failure())
        }
    }
}

fn private(incoming: Incoming) -> Result<Incoming, Error> {
    match incoming {
        Incoming::Message(connection, mut message) if message.is_in_place() => {
            connection.make_private(&mut message).map(|()| Incoming::Message(connection, message))
        }
        Incoming::Call(call) => call.private().map(Incoming::Call),
        other => Ok(other),
    }
}

impl State {
    pub(super) fn add_client(&mut self, id: ConnectionId) {
        if self.mailboxes.get_mut(&id).is_some_and(|it| !std::mem::replace(&mut it.is_client, true))
        {
            self.note_client(id, true);
        }
    }

    /// Notes that a connection has come or gone, if it is a client's and the owner asks for that.
    pub(super) fn note_client(&mut self, id: ConnectionId, has_come: bool) {
        let wanted = self.mailboxes.get_mut(&id).filter(|it| it.is_client && self.news.is_wanted);
        let Some(mailbox) = wanted else { return };
        mailbox.handles += 1;
        if has_come { &mut self.news.arrivals } else { &mut self.news.departures }.push_back(id);
        self.waiters.wake(None);
    }
}
