//! A transport made of others.

mod backlog;
mod connection;
mod dial;
mod events;
mod names;
mod paths;
mod rma;
mod route;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{fmt, io};

use ferrow_core::support::{Connections, PollSchedule, Timers, after};
use ferrow_core::{
    Address, ConnectOptions, ConnectionId, Counters, Error, Event, Loan, Message, MessageRef,
    PeerInfo, Rma, SendError, Token, Transport, Wait,
};
use ferrow_os::Clock;

use self::connection::{Connection, Subflow};
pub use self::paths::{Path, Paths};
pub use self::route::Route;

/// A [`Transport`] that takes the best of several routes to each peer.
///
/// A connect tries the routes that reach the peer, by priority, until one opens or the peer
/// rejects it. Messages sent meanwhile wait in the router, and go by the route that wins. If that
/// route dies later, the connection ends, and the next one to that peer tries it last.
///
/// ```
/// use ferrow_core::{ConnectOptions, Transport};
/// use ferrow_runtime::{Endpoint, Route, Router};
/// use ferrow_socket::SocketTransport;
///
/// let server = Endpoint::new(Box::new(SocketTransport::new()?))?;
/// let address = server.listen(&"tcp://127.0.0.1:0".parse()?)?;
/// server.accept_all()?;
///
/// let router = Router::new([
///     Route::unavailable("fabric", 2, "no network card was found"),
///     Route::new("tcp", 1, Box::new(SocketTransport::new()?)),
/// ])?;
/// let paths = router.paths();
/// Endpoint::new(Box::new(router))?.connect(&address, &ConnectOptions::default())?;
/// assert_eq!(paths.of(&address).unwrap().to_string(), "tcp (fabric: no network card was found)");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Router {
    /// Best first.
    routes: Vec<Route>,
    name: Option<Address>,
    backlog_limit_bytes: usize,
    connections: Connections<Connection>,
    by_name: BTreeMap<Address, ConnectionId>,
    /// The peers that accepted a shared dial, and have made no request since.
    stale_requesters: BTreeSet<Address>,
    aliases: BTreeMap<ConnectionId, ConnectionId>,
    paths: Paths,
    pending: Vec<Event>,
    timers: Timers<Timer>,
    /// Readable when the descriptor of any route is. It is never polled itself.
    descriptors: mio::Poll,
    idle_routes: PollSchedule,
    clock: Clock,
    /// Whether the last poll returned a lone message without reading the clock.
    skipped_clock: bool,
}

/// While some routes are in use, the others are polled this often. Polling a socket costs as much
/// as a hop through shared memory.
const IDLE_POLL_EVERY: Duration = Duration::from_micros(100);

/// What a connection that has no subflow to keep its time waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Close(ConnectionId),
    Retry(ConnectionId),
}

impl Router {
    /// A router over `routes`, whose transports may already listen. Of equal priorities the first
    /// goes first.
    ///
    /// # Errors
    /// When no route is available, with each one's reason, or the process is out of descriptors.
    pub fn new(routes: impl IntoIterator<Item = Route>) -> Result<Self, Error> {
        let mut routes: Vec<_> = routes.into_iter().collect();
        routes.sort_by_key(|route| std::cmp::Reverse(route.priority));
        let why_unavailable =
            |route: &Route| Some((route.name.clone(), route.transport.as_ref().err()?.clone()));
        if let Some(reasons) = routes.iter().map(why_unavailable).collect::<Option<Vec<_>>>() {
            let why = format!("no route is available ({})", paths::list(&reasons));
            return Err(Error::io("make a router", io::Error::other(why)));
        }
        Ok(Self {
            routes,
            name: None,
            backlog_limit_bytes: 8 << 20,
            connections: Connections::default(),
            by_name: BTreeMap::new(),
            stale_requesters: BTreeSet::new(),
            aliases: BTreeMap::new(),
            paths: Paths::default(),
            pending: Vec::new(),
            timers: Timers::default(),
            descriptors: mio::Poll::new().map_err(|cause| Error::io("make a router", cause))?,
            idle_routes: PollSchedule::new(IDLE_POLL_EVERY),
            clock: Clock::default(),
            skipped_clock: false,
        })
    }

    /// Gives the router the address by which its peers ask for it. Two routers that both have one
    /// keep to a single [shared](Transport::peer) connection even if they dial on different
    /// routes, and see each other's names in [`PeerInfo::address`]. The name goes ahead of the
    /// connect payload, so name all the routers of a group, or none.
    pub fn named(mut self, name: Address) -> Self {
        self.name = Some(name);
        self
    }

    /// The queued bytes at which a connection that has no path yet is full: 8 MiB by default. Keep
    /// it within the routes' own send queues. What the winner cannot take at once is not sent if
    /// the peer closes first, and the connection then ends as aborted.
    pub fn backlog_bytes(mut self, bytes: usize) -> Self {
        self.backlog_limit_bytes = bytes.max(1);
        self
    }

    /// A view of which route each peer is on.
    pub fn paths(&self) -> Paths {
        self.paths.clone()
    }

    #[inline]
    fn resolve(&self, id: ConnectionId) -> ConnectionId {
        *self.aliases.get(&id).unwrap_or(&id)
    }

    fn get(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.connections.get_mut(id)
    }

    fn find(&self, id: ConnectionId) -> Result<&Connection, Error> {
        self.connections.get(self.resolve(id)).ok_or(Error::UnknownConnection(id))
    }

    #[cold]
    fn find_merged(&self, id: ConnectionId) -> Option<&Connection> {
        self.find(id).ok()
    }

    fn insert(&mut self, routed: Connection) -> ConnectionId {
        self.connections.insert(|_| routed)
    }

    fn remove(&mut self, id: ConnectionId) -> Option<Connection> {
        let routed = self.connections.remove(id)?;
        if let Some(subflow) = routed.subflow {
            self.routes[subflow.route].unlink(subflow.id);
        }
        self.timers.cancel(Timer::Close(id));
        self.timers.cancel(Timer::Retry(id));
        for (alias, name) in
            routed.merged.iter().map(|(alias, name)| (alias, name)).chain([(&id, &routed.peer)])
        {
            self.aliases.remove(alias);
            if self.by_name.get(name) == Some(&id) {
                self.by_name.remove(name);
            }
        }
        Some(routed)
    }

    fn on_subflow(
        &mut self,
        subflow: Subflow,
        call: impl FnOnce(&mut dyn Transport) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.poll_all_next();
        call(self.routes[subflow.route].transport().ok_or(Error::UnknownConnection(subflow.id))?)
    }

    /// Answers a request, as `answer` does on its subflow.
    fn answer(
        &mut self,
        id: ConnectionId,
        answer: impl FnOnce(&mut dyn Transport, ConnectionId) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let subflow = self.find(id)?.subflow.ok_or(Error::NotRequested(id))?;
        self.on_subflow(subflow, |transport| answer(transport, subflow.id)).map_err(|error| {
            match error {
                Error::UnknownConnection(_) => Error::UnknownConnection(id),
                Error::NotRequested(_) => Error::NotRequested(id),
                error => error,
            }
        })
    }

    /// The transport that takes the connection's sends now, and its id there.
    #[inline(always)]
    fn direct(
        &mut self,
        id: ConnectionId,
    ) -> Option<(&mut (dyn Transport + 'static), ConnectionId)> {
        let subflow = self.connections.get(id).or_else(|| self.find_merged(id))?.direct?;
        let route = &mut self.routes[subflow.route];
        route.activity.mark();
        Some((route.transport()?, subflow.id))
    }

    fn subflow_of(&self, routed: &Connection) -> Option<(&dyn Transport, ConnectionId)> {
        let subflow = routed.subflow.filter(|_| routed.search.is_none())?;
        Some((self.routes[subflow.route].transport.as_deref().ok()?, subflow.id))
    }
}

impl Transport for Router {
    /// Listens on the best route that serves the address's scheme.
    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        let mut all_served = Vec::new();
        for transport in self.routes.iter_mut().filter_map(Route::transport) {
            match transport.listen(address) {
                Err(Error::UnsupportedScheme { served, .. }) => all_served.push(served),
                result => return result,
            }
        }
        all_served.dedup();
        Err(Error::UnsupportedScheme { address: address.clone(), served: all_served.join("; ") })
    }

    fn connect(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<ConnectionId, Error> {
        self.dial(address, options.clone(), false)
    }

    fn peer(&mut self, address: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error> {
        self.find_or_dial(address, options)
    }

    fn accept(&mut self, connection: ConnectionId) -> Result<(), Error> {
        self.answer(connection, |transport, inner| transport.accept(inner))
    }

    fn reject(&mut self, connection: ConnectionId, reason: &str) -> Result<(), Error> {
        self.answer(connection, |transport, inner| transport.reject(inner, reason))
    }

    fn send(
        &mut self,
        connection: ConnectionId,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        match self.direct(connection) {
            Some((transport, inner)) => transport.send(inner, message, token),
            None => self.hold_copy(connection, message, token),
        }
    }

    fn send_owned(
        &mut self,
        connection: ConnectionId,
        message: &Message,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        match self.direct(connection) {
            Some((transport, inner)) => transport.send_owned(inner, message, token),
            None => self.hold(connection, message, token),
        }
    }

    /// Borrows from the best route that has had a connection over shared memory, or else from the
    /// best of all.
    fn loan(&mut self, bytes: usize) -> Result<Loan, Error> {
        let available = self.routes.iter_mut().filter(|route| route.transport.is_ok());
        let lender = available.min_by_key(|route| !route.shares_memory).and_then(Route::transport);
        lender.map_or_else(|| Loan::private(bytes), |transport| transport.loan(bytes))
    }

    fn set_in_place(&mut self, connection: ConnectionId, in_place: bool) -> Result<(), Error> {
        let routed =
            self.get(self.resolve(connection)).ok_or(Error::UnknownConnection(connection))?;
        routed.in_place = in_place;
        if let Some(subflow) = routed.subflow {
            // A subflow that has just ended reports that itself.
            _ = self.on_subflow(subflow, |transport| transport.set_in_place(subflow.id, in_place));
        }
        Ok(())
    }

    fn receive_into(
        &mut self,
        connection: ConnectionId,
        buffer: &mut [u8],
    ) -> Result<Range<usize>, Error> {
        let routed = self.find(connection)?;
        // An earlier message may be among the events that wait here.
        let subflow = routed.subflow.filter(|_| routed.search.is_none() && self.pending.is_empty());
        let Some(Subflow { route, id }) = subflow else { return Ok(0..0) };
        match self.routes[route].transport().map(|transport| transport.receive_into(id, buffer)) {
            // A subflow that has just ended reports that itself.
            None | Some(Err(Error::UnknownConnection(_))) => Ok(0..0),
            Some(result) => result,
        }
    }

    fn flush(&mut self) {
        self.routes.iter_mut().filter_map(Route::transport).for_each(|transport| transport.flush());
    }

    fn set_paused(&mut self, connection: ConnectionId, paused: bool) -> Result<(), Error> {
        let routed =
            self.get(self.resolve(connection)).ok_or(Error::UnknownConnection(connection))?;
        routed.paused = paused;
        if let Some(subflow) = routed.subflow {
            // A subflow that has just ended reports that itself.
            _ = self.on_subflow(subflow, |transport| transport.set_paused(subflow.id, paused));
        }
        Ok(())
    }

    fn close(&mut self, connection: ConnectionId, timeout: Duration) -> Result<(), Error> {
        self.find(connection)?;
        self.begin_close(self.resolve(connection), after(Instant::now(), timeout));
        Ok(())
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        if self.timers.next().is_some() || !self.pending.is_empty() {
            self.fire_timers();
            events.append(&mut self.pending);
        }
        self.poll_routes(events);
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.pending.is_empty() { self.combine_waits() } else { Wait::PollAgain }
    }

    fn peer_info(&self, connection: ConnectionId) -> Option<PeerInfo> {
        let routed = self.find(connection).ok()?;
        let known =
            self.subflow_of(routed).and_then(|(transport, inner)| transport.peer_info(inner));
        let mut info = known.unwrap_or_else(|| PeerInfo::new(routed.peer.clone()));
        (info.address, info.shared) = (routed.peer.clone(), routed.shared);
        Some(info)
    }

    fn counters(&self, connection: ConnectionId) -> Option<Counters> {
        let routed = self.find(connection).ok()?;
        let mut counters = match self.subflow_of(routed) {
            Some((transport, inner)) => transport.counters(inner)?,
            None => Counters::default(),
        };
        counters.messages_sent += routed.dropped + routed.backlog.len() as u64;
        counters.queued_messages += routed.backlog.len() as u64;
        counters.queued_bytes += routed.backlog_bytes as u64;
        Some(counters)
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.routes).finish()
    }
}
