//! A transport that an endpoint has only for one test.
//!
//! An endpoint owns its transport, but the listener learns which API to use only from a request,
//! and needs the transport again for the next.

use std::ops::{Deref, DerefMut};
use std::sync::mpsc::{self, Receiver, Sender};

use ferrow::{ConnectionId, Event, Transport, Wait, forward_transport};

use super::channel::BUSY;
use crate::peers::reject;

/// A transport that reports one request, rejects all others, and goes back when it is dropped.
pub(super) struct BorrowedTransport {
    inner: ReturnOnDrop,
    request: Option<Event>,
}

impl BorrowedTransport {
    pub(super) fn new(
        transport: Box<dyn Transport>,
        connection: ConnectionId,
    ) -> (Self, Receiver<Box<dyn Transport>>) {
        let (owner, returned) = mpsc::channel();
        let request = Some(Event::Requested { connection, payload: Default::default() });
        (Self { inner: ReturnOnDrop { transport: Some(transport), owner }, request }, returned)
    }
}

impl Transport for BorrowedTransport {
    forward_transport!(inner: listen, connect, peer, accept, reject, send, send_owned, loan,
        set_in_place, flush, set_paused, close, peer_info, counters);

    fn poll(&mut self, events: &mut Vec<Event>) {
        events.extend(self.request.take());
        let start = events.len();
        self.inner.poll(events);
        events[start..].iter().for_each(|event| reject(&mut *self.inner, event, BUSY));
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.request.is_some() { Wait::PollAgain } else { self.inner.prepare_wait() }
    }
}

struct ReturnOnDrop {
    transport: Option<Box<dyn Transport>>,
    owner: Sender<Box<dyn Transport>>,
}

impl Deref for ReturnOnDrop {
    type Target = dyn Transport;

    fn deref(&self) -> &Self::Target {
        self.transport.as_deref().expect("it is here until the drop")
    }
}

impl DerefMut for ReturnOnDrop {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.transport.as_deref_mut().expect("it is here until the drop")
    }
}

impl Drop for ReturnOnDrop {
    fn drop(&mut self) {
        _ = self.transport.take().map(|transport| self.owner.send(transport));
    }
}
