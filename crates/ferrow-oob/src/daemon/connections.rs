//! A daemon's connections to processes and to other daemons. Sending on them never waits.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use ferrow_core::{Address, Bytes, ConnectOptions, ConnectionId, Event, Message, Transport, Wait};

use crate::protocol::{Control, Error, Hello, Outbox};

const LINK_TIMEOUT: Duration = Duration::from_secs(60);

/// Which of the daemon's transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    Processes,
    Links,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ConnectionKey(pub(super) Side, pub(super) ConnectionId);

/// One end of a relayed stream: who is there, and their number for it.
pub(super) type StreamEnd = (ConnectionKey, u64);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// It holds these ranks, and goes by the first.
    Application(Vec<u32>),
    /// It speaks for this daemon.
    Daemon,
    /// Another daemon, with its ranks once it has named them.
    Link(Option<Range<u32>>),
}

#[derive(Debug)]
pub(super) enum OtherEnd {
    /// The stream waits for this rank to connect.
    Waiting(u32),
    Joined(StreamEnd),
}

#[derive(Debug)]
pub(super) struct Stream {
    pub(super) other_end: OtherEnd,
    /// What waits in the outbox of this end's connection.
    pub(super) held_bytes: usize,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) kind: Kind,
    pub(super) streams: BTreeMap<u64, Stream>,
    pub(super) outbox: Outbox,
    /// The last number that this daemon gave a stream. The connection's own have the other parity.
    pub(super) last_number: u64,
}

pub(super) struct Connections {
    transports: [Option<Box<dyn Transport>>; 2],
    pub(super) all: BTreeMap<ConnectionKey, Connection>,
}

impl Connections {
    pub(super) fn new(sockets: Box<dyn Transport>, links: Option<Box<dyn Transport>>) -> Self {
        Self { transports: [Some(sockets), links], all: BTreeMap::new() }
    }

    pub(super) fn transport(&mut self, side: Side) -> Option<&mut (dyn Transport + 'static)> {
        self.transports[side as usize].as_deref_mut()
    }

    pub(super) fn poll(&mut self, side: Side, events: &mut Vec<Event>) {
        if let Some(transport) = self.transport(side) {
            transport.poll(events);
        }
    }

    pub(super) fn prepare_wait(&mut self) -> [Option<Wait>; 2] {
        self.transports.each_mut().map(|transport| Some(transport.as_mut()?.prepare_wait()))
    }

    pub(super) fn drop_transports(&mut self) {
        self.transports = [None, None];
    }

    pub(super) fn dial_link(&mut self, address: &Address) -> Result<(), Error> {
        let none = || Error::Invalid(format!("cannot link to {address}: no transport for links"));
        let options = ConnectOptions::default()
            .with_payload(Hello::Link.encode())
            .with_timeout(LINK_TIMEOUT)
            .waiting_for_listener();
        self.transport(Side::Links).ok_or_else(none)?.peer(address, &options)?;
        Ok(())
    }

    pub(super) fn add(&mut self, id: ConnectionKey, kind: Kind) {
        let (streams, outbox) = Default::default();
        self.all.insert(id, Connection { kind, streams, outbox, last_number: 1 });
    }

    pub(super) fn on(&self, side: Side) -> Vec<ConnectionKey> {
        self.all.keys().filter(|id| id.0 == side).copied().collect()
    }

    pub(super) fn close(&mut self, id: ConnectionKey, timeout: Duration) {
        if let Some(transport) = self.transport(id.0) {
            _ = transport.close(id.1, timeout);
        }
    }

    pub(super) fn send_control(&mut self, to: ConnectionKey, number: u64, control: &Control) {
        self.send(to, &control.message(number));
    }

    pub(super) fn send_to_all(&mut self, side: Side, message: &Message) {
        self.on(side).into_iter().for_each(|id| self.send(id, message));
    }

    pub(super) fn send(&mut self, to: ConnectionKey, message: &Message) {
        self.send_or_hold(to, message, Message::clone);
    }

    /// Sends a stream's bytes. Any that wait are copied, so that they pin no receive buffer.
    pub(super) fn send_data(&mut self, (to, number): StreamEnd, bytes: &Bytes) {
        let copy = |_: &_| Control::Data.with_payload(number, bytes.to_vec());
        self.send_or_hold(to, &Control::Data.with_payload(number, bytes.clone()), copy);
    }

    fn send_or_hold(
        &mut self,
        to: ConnectionKey,
        message: &Message,
        keep: impl FnOnce(&Message) -> Message,
    ) {
        let Some((connection, transport)) = self.with_transport(to) else { return };
        if connection.outbox.try_send(transport, to.1, message) {
            return;
        }
        // A process that does not read gets no credit for more requests. Two daemons that did
        // this to each other could both be right, and wait for ever.
        if connection.outbox.is_empty() && to.0 == Side::Processes {
            _ = transport.set_paused(to.1, true);
        }
        if let Some(stream) = connection.streams.get_mut(&message.tag()) {
            stream.held_bytes += message.footprint();
        }
        connection.outbox.push(keep(message));
    }

    pub(super) fn handle_writable(&mut self, id: ConnectionKey) {
        let Some((connection, transport)) = self.with_transport(id) else { return };
        while let Some(sent) = connection.outbox.send_next(transport, id.1) {
            if let Some(stream) = connection.streams.get_mut(&sent.tag()) {
                stream.held_bytes = stream.held_bytes.saturating_sub(sent.footprint());
            }
        }
        if connection.outbox.is_empty() {
            _ = transport.set_paused(id.1, false);
        }
    }

    fn with_transport(
        &mut self,
        id: ConnectionKey,
    ) -> Option<(&mut Connection, &mut dyn Transport)> {
        Some((self.all.get_mut(&id)?, self.transports[id.0 as usize].as_deref_mut()?))
    }
}
