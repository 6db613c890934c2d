//! An endpoint owns its transport, but the listener learns which API to use only from a request,
//! and needs the transport again for the next. So it lends it.

use std::ops::{Deref, DerefMut};
use std::sync::mpsc::{self, Receiver, Sender};

use ferrow::{ConnectionId, Event, Transport, Wait, forward_transport};

use super::channel::BUSY;
use crate::sides::turn_away;

/// A transport that reports one request, rejects all others, and goes back when it is dropped.
pub(super) struct Loan {
    lent: Lent,
    request: Option<Event>,
}

impl Loan {
    pub(super) fn new(
        transport: Box<dyn Transport>,
        connection: ConnectionId,
    ) -> (Self, Receiver<Box<dyn Transport>>) {
        let (lender, returned) = mpsc::channel();
        let request = Some(Event::Requested { connection, payload: Default::default() });
        (Self { lent: Lent { transport: Some(transport), lender }, request }, returned)
    }
}

impl Transport for Loan {
    forward_transport!(lent: listen, connect, peer, accept, reject, send, send_owned, flush,
        set_paused, close, peer_info, counters);

    fn poll(&mut self, events: &mut Vec<Event>) {
        events.extend(self.request.take());
        let start = events.len();
        self.lent.poll(events);
        events[start..].iter().for_each(|event| turn_away(&mut *self.lent, event, BUSY));
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.request.is_some() { Wait::PollAgain } else { self.lent.prepare_wait() }
    }
}

struct Lent {
    transport: Option<Box<dyn Transport>>,
    lender: Sender<Box<dyn Transport>>,
}

impl Deref for Lent {
    type Target = dyn Transport;

    fn deref(&self) -> &Self::Target {
        self.transport.as_deref().expect("it is here until the drop")
    }
}

impl DerefMut for Lent {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.transport.as_deref_mut().expect("it is here until the drop")
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        _ = self.transport.take().map(|transport| self.lender.send(transport));
    }
}
