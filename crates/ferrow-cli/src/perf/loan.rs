//! An endpoint owns its transport, but the listener learns which API to use only from a request,
//! and needs the transport again for the next. So it lends it.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use ferrow::{
    Address, ConnectOptions, ConnectionId, Counters, Error, Event, Message, MessageRef, PeerInfo,
    SendError, Token, Transport, Wait,
};

use super::channel::BUSY;
use crate::sides::turn_away;

/// A transport that reports one request, rejects all others, and goes back when it is dropped.
pub(super) struct Loan {
    transport: Option<Box<dyn Transport>>,
    request: Option<Event>,
    lender: Sender<Box<dyn Transport>>,
}

impl Loan {
    pub(super) fn new(
        transport: Box<dyn Transport>,
        connection: ConnectionId,
    ) -> (Self, Receiver<Box<dyn Transport>>) {
        let (lender, returned) = mpsc::channel();
        let request = Some(Event::Requested { connection, payload: Default::default() });
        (Self { transport: Some(transport), request, lender }, returned)
    }

    fn lent(&mut self) -> &mut dyn Transport {
        self.transport.as_deref_mut().expect("it is here until the drop")
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        _ = self.transport.take().map(|transport| self.lender.send(transport));
    }
}

impl Transport for Loan {
    fn poll(&mut self, events: &mut Vec<Event>) {
        events.extend(self.request.take());
        let (start, transport) = (events.len(), self.lent());
        transport.poll(events);
        events[start..].iter().for_each(|event| turn_away(transport, event, BUSY));
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.request.is_some() { Wait::PollAgain } else { self.lent().prepare_wait() }
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        self.lent().listen(address)
    }

    fn connect(&mut self, to: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error> {
        self.lent().connect(to, options)
    }

    fn peer(&mut self, to: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error> {
        self.lent().peer(to, options)
    }

    fn accept(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.lent().accept(id)
    }

    fn reject(&mut self, id: ConnectionId, reason: &str) -> Result<(), Error> {
        self.lent().reject(id, reason)
    }

    fn send(
        &mut self,
        id: ConnectionId,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        self.lent().send(id, message, token)
    }

    fn send_owned(
        &mut self,
        id: ConnectionId,
        message: &Message,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        self.lent().send_owned(id, message, token)
    }

    fn flush(&mut self) {
        self.lent().flush();
    }

    fn set_paused(&mut self, id: ConnectionId, paused: bool) -> Result<(), Error> {
        self.lent().set_paused(id, paused)
    }

    fn close(&mut self, id: ConnectionId, timeout: Duration) -> Result<(), Error> {
        self.lent().close(id, timeout)
    }

    fn peer_info(&self, id: ConnectionId) -> Option<PeerInfo> {
        self.transport.as_ref()?.peer_info(id)
    }

    fn counters(&self, id: ConnectionId) -> Option<Counters> {
        self.transport.as_ref()?.counters(id)
    }
}
