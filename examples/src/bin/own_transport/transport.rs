//! The `Transport` itself: its connections, and how they come about.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use ferrow_core::{
    Address, ConnectOptions, ConnectionId, Counters, EndReason, Error, Event, Message, MessageRef,
    PeerInfo, SendError, Token, Transport, Wait,
};

use crate::channel::{Duplex, Notifier, Packet};
use crate::connection::{Connection, Phase};
use crate::hub::{Hub, Listener, Listeners, Request};

/// How often a dial that waits for its listener looks for it.
const RETRY: Duration = Duration::from_millis(10);

/// Serves addresses such as `channel:///NAME`.
pub(crate) struct ChannelTransport {
    hub: Hub,
    listener: Listener,
    requests: Receiver<Request>,
    connections: BTreeMap<ConnectionId, Connection>,
    /// What the id of each merged connection now stands for.
    aliases: BTreeMap<ConnectionId, ConnectionId>,
    last_id: u64,
    events: Vec<Event>,
    has_work: bool,
}

impl ChannelTransport {
    pub(crate) fn new(hub: Hub, notifier: Notifier) -> Self {
        let (sender, requests) = channel();
        Self {
            hub,
            listener: Listener { requests: sender, notifier },
            requests,
            connections: BTreeMap::new(),
            aliases: BTreeMap::new(),
            last_id: 0,
            events: Vec::new(),
            has_work: false,
        }
    }

    fn create(&mut self, address: Address, options: ConnectOptions, shared: bool) -> Connection {
        self.last_id += 1;
        let mut new = Connection::new(ConnectionId::from_raw(self.last_id), address, options);
        new.info.shared = shared;
        new
    }

    fn resolve(&self, id: ConnectionId) -> ConnectionId {
        self.aliases.get(&id).copied().unwrap_or(id)
    }

    /// A connection that is about to change, and where its events go.
    fn change(&mut self, id: ConnectionId) -> Result<(&mut Connection, &mut Vec<Event>), Error> {
        self.has_work = true;
        let found = self.connections.get_mut(&self.resolve(id));
        Ok((found.ok_or(Error::UnknownConnection(id))?, &mut self.events))
    }

    fn end(&mut self, connection: Connection, reason: EndReason) {
        self.aliases.retain(|_, into| *into != connection.id);
        connection.end(reason, &mut self.events);
    }

    /// Takes the requests that have come, and has every connection do what is due.
    fn advance(&mut self) {
        while let Ok(Request { duplex, address, options, is_shared }) = self.requests.try_recv() {
            let payload = options.payload.clone();
            let mut new = self.create(address, options, is_shared);
            (new.phase, new.duplex) = (Phase::Requested, Some(duplex));
            self.events.push(Event::Requested { connection: new.id, payload });
            self.connections.insert(new.id, new);
        }
        let mut ended = Vec::new();
        for (id, connection) in &mut self.connections {
            match connection.poll(&mut self.events) {
                Ok(has_more) => self.has_work |= has_more,
                Err(reason) => ended.push((*id, reason)),
            }
        }
        for (id, reason) in ended {
            let connection = self.connections.remove(&id).expect("it was just polled");
            self.end(connection, reason);
        }
    }

    /// The shared connection to the transport behind `target`. Asking for it accepts it.
    fn shared_with(&mut self, target: &Listener) -> Option<&mut Connection> {
        let leads_there = |duplex: &Duplex| duplex.leads_to(&target.notifier);
        let mut all = self.connections.values_mut();
        let found =
            all.find(|it| it.can_be_shared() && it.duplex.as_ref().is_some_and(leads_there))?;
        found.accept(&mut self.events);
        Some(found)
    }

    /// Dials the listener of a connection that has no duplex yet, if there is one.
    fn dial(&mut self, mut new: Connection, listeners: &Listeners) {
        let (id, address, is_shared) = (new.id, new.info.address.clone(), new.can_be_shared());
        match listeners.get(&address) {
            None if new.options.wait_for_listener => {}
            None => return self.end(new, EndReason::Refused(format!("nobody is at {address}"))),
            Some(target) => {
                if is_shared && let Some(existing) = self.shared_with(target) {
                    let into = existing.id;
                    existing.absorb(new);
                    self.aliases.insert(id, into);
                    self.has_work = true;
                    return self.events.push(Event::Merged { connection: id, into });
                } else if is_shared
                    && target.notifier.descriptor() == self.listener.notifier.descriptor()
                {
                    new.duplex = Some(Duplex::looped(&target.notifier));
                    new.open(&mut self.events);
                } else {
                    let (near, duplex) = Duplex::pair(&self.listener.notifier, &target.notifier);
                    (new.phase, new.duplex) = (Phase::Dialling, Some(near));
                    _ = target.requests.send(Request {
                        duplex,
                        address,
                        options: new.options.clone(),
                        is_shared,
                    });
                    target.notifier.notify();
                }
            }
        }
        self.has_work |= new.phase == Phase::Open;
        self.connections.insert(id, new);
    }

    fn start(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
        is_shared: bool,
    ) -> Result<ConnectionId, Error> {
        check_scheme(address)?;
        if options.payload.len() > ConnectOptions::MAX_PAYLOAD_BYTES {
            return Err(Error::Limit("the payload of the request is too large".into()));
        }
        let hub = self.hub.clone();
        let listeners = hub.lock();
        if is_shared {
            // The peer may have called first.
            self.advance();
            if let Some(found) = listeners.get(address).and_then(|target| self.shared_with(target))
            {
                return Ok(found.id);
            }
            let mut shared = self.connections.values().filter(|it| it.can_be_shared());
            if let Some(found) =
                shared.find(|it| it.duplex.is_none() && it.info.address == *address)
            {
                return Ok(found.id);
            }
        }
        let new = self.create(address.clone(), options.clone(), is_shared);
        let id = new.id;
        self.dial(new, &listeners);
        Ok(id)
    }

    fn is_seeking(&self) -> bool {
        self.connections.values().any(|it| it.phase == Phase::Seeking)
    }
}

impl Transport for ChannelTransport {
    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        check_scheme(address)?;
        let mut listeners = self.hub.lock();
        if listeners.contains_key(address) {
            return Err(Error::AddressInUse(address.clone()));
        }
        listeners.insert(address.clone(), self.listener.clone());
        Ok(address.clone())
    }

    fn connect(&mut self, to: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error> {
        self.start(to, options, false)
    }

    fn peer(&mut self, to: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error> {
        self.start(to, options, true)
    }

    fn accept(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.change(id).map(|(connection, events)| connection.accept(events))
    }

    fn reject(&mut self, id: ConnectionId, reason: &str) -> Result<(), Error> {
        if self.change(id)?.0.phase != Phase::Requested {
            return Err(Error::NotRequested(id));
        }
        let connection = self.connections.remove(&id).ok_or(Error::NotRequested(id))?;
        connection.tell(Packet::Reject(reason.into()));
        self.end(connection, EndReason::Closed);
        Ok(())
    }

    fn send(
        &mut self,
        id: ConnectionId,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        let copy = Message::new(message.payload.to_vec()).with_metadata(message.metadata.to_vec());
        self.send_owned(id, &copy.with_tag(message.tag), token)
    }

    fn send_owned(
        &mut self,
        id: ConnectionId,
        message: &Message,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        let (connection, events) = self.change(id).map_err(|_| SendError::Closed)?;
        connection.send(message.clone(), token, events)
    }

    fn flush(&mut self) {
        self.connections.values_mut().for_each(Connection::flush);
    }

    fn set_paused(&mut self, id: ConnectionId, paused: bool) -> Result<(), Error> {
        self.change(id).map(|(connection, _)| connection.set_paused(paused))
    }

    fn close(&mut self, id: ConnectionId, timeout: Duration) -> Result<(), Error> {
        self.change(id).map(|(connection, _)| connection.close(timeout))
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        // First, so that whatever comes after this look rings again.
        self.listener.notifier.clear();
        self.has_work = false;
        let hub = self.is_seeking().then(|| self.hub.clone());
        let listeners = hub.as_ref().map(Hub::lock);
        self.advance();
        if let Some(listeners) = listeners {
            let seeking = self.connections.extract_if(.., |_, it| it.phase == Phase::Seeking);
            for (_, connection) in seeking.collect::<Vec<_>>() {
                self.dial(connection, &listeners);
            }
        }
        events.append(&mut self.events);
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.has_work || !self.events.is_empty() {
            return Wait::PollAgain;
        }
        let retry = self.is_seeking().then(|| Instant::now() + RETRY);
        let deadline =
            self.connections.values().filter_map(Connection::deadline).chain(retry).min();
        Wait::Sleep { descriptor: self.listener.notifier.descriptor(), deadline }
    }

    fn peer_info(&self, id: ConnectionId) -> Option<PeerInfo> {
        self.connections.get(&self.resolve(id)).map(|it| it.info.clone())
    }

    fn counters(&self, id: ConnectionId) -> Option<Counters> {
        self.connections.get(&self.resolve(id)).map(Connection::counters)
    }
}

impl Drop for ChannelTransport {
    fn drop(&mut self) {
        self.hub.lock().retain(|_, target| {
            target.notifier.descriptor() != self.listener.notifier.descriptor()
        });
    }
}

fn check_scheme(address: &Address) -> Result<(), Error> {
    match address.scheme() {
        "channel" => Ok(()),
        _ => Err(Error::UnsupportedScheme { address: address.clone(), served: "channel".into() }),
    }
}
