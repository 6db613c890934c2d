//! A transport made of others.

mod backlog;
mod names;
mod paths;
mod polling;
mod rma;
mod route;
mod routed;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use std::{fmt, io};

use ferrow_core::support::{Connections, Timers, after};
use ferrow_core::{
    Address, ConnectOptions, ConnectionId, Counters, Error, Event, Message, MessageRef, PeerInfo,
    Rma, SendError, Token, Transport, Wait,
};
use ferrow_os::WaitSet;

pub use self::paths::{Path, Paths};
use self::polling::WARM_POLLS;
use self::route::Lane;
pub use self::route::Route;
use self::routed::{Leg, Routed};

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
    lanes: Vec<Lane>,
    name: Option<Address>,
    backlog_limit_bytes: usize,
    connections: Connections<Routed>,
    by_name: BTreeMap<Address, ConnectionId>,
    /// The peers that accepted a shared dial, and have made no request since.
    outrun: BTreeSet<Address>,
    aliases: BTreeMap<ConnectionId, ConnectionId>,
    paths: Paths,
    pending: Vec<Event>,
    timers: Timers<Timer>,
    descriptors: WaitSet,
    polls_until_cold: u32,
    was_hurried: bool,
    tick: Duration,
}

/// What a connection that has no leg to keep its time waits for.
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
        let mut lanes: Vec<_> = routes.into_iter().map(Lane::new).collect();
        lanes.sort_by_key(|lane| std::cmp::Reverse(lane.route.priority));
        let excuse = |lane: &Lane| {
            Some((lane.route.name.clone(), lane.route.transport.as_ref().err()?.clone()))
        };
        if let Some(excuses) = lanes.iter().map(excuse).collect::<Option<Vec<_>>>() {
            let why = format!("no route is available ({})", paths::list(&excuses));
            return Err(Error::io("make a router", io::Error::other(why)));
        }
        Ok(Self {
            lanes,
            name: None,
            backlog_limit_bytes: 8 << 20,
            connections: Connections::default(),
            by_name: BTreeMap::new(),
            outrun: BTreeSet::new(),
            aliases: BTreeMap::new(),
            paths: Paths::default(),
            pending: Vec::new(),
            timers: Timers::default(),
            descriptors: WaitSet::new().map_err(|cause| Error::io("make a router", cause))?,
            polls_until_cold: 0,
            was_hurried: false,
            tick: Duration::ZERO,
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

    fn get(&mut self, id: ConnectionId) -> Option<&mut Routed> {
        self.connections.get_mut(id)
    }

    fn find(&self, id: ConnectionId) -> Result<&Routed, Error> {
        self.connections.get(self.resolve(id)).ok_or(Error::UnknownConnection(id))
    }

    #[cold]
    fn find_merged(&self, id: ConnectionId) -> Option<&Routed> {
        self.find(id).ok()
    }

    fn insert(&mut self, routed: Routed) -> ConnectionId {
        self.connections.insert(|_| routed)
    }

    fn remove(&mut self, id: ConnectionId) -> Option<Routed> {
        let routed = self.connections.remove(id)?;
        if let Some(leg) = routed.leg {
            self.lanes[leg.lane].unlink(leg.id);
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

    fn on_leg(
        &mut self,
        leg: Leg,
        call: impl FnOnce(&mut dyn Transport) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.wake_lanes();
        call(self.lanes[leg.lane].transport().ok_or(Error::UnknownConnection(leg.id))?)
    }

    /// Answers a request, as `answer` does on its leg.
    fn answer(
        &mut self,
        id: ConnectionId,
        answer: impl FnOnce(&mut dyn Transport, ConnectionId) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let leg = self.find(id)?.leg.ok_or(Error::NotRequested(id))?;
        self.on_leg(leg, |transport| answer(transport, leg.id)).map_err(|error| match error {
            Error::UnknownConnection(_) => Error::UnknownConnection(id),
            Error::NotRequested(_) => Error::NotRequested(id),
            error => error,
        })
    }

    /// The transport that takes the connection's sends now, and its id there.
    #[inline(always)]
    fn direct(
        &mut self,
        id: ConnectionId,
    ) -> Option<(&mut (dyn Transport + 'static), ConnectionId)> {
        let leg = self.connections.get(id).or_else(|| self.find_merged(id))?.direct?;
        let lane = &mut self.lanes[leg.lane];
        lane.warmth = WARM_POLLS;
        Some((lane.transport()?, leg.id))
    }

    fn leg_of(&self, routed: &Routed) -> Option<(&dyn Transport, ConnectionId)> {
        let leg = routed.leg.filter(|_| routed.search.is_none())?;
        Some((self.lanes[leg.lane].route.transport.as_deref().ok()?, leg.id))
    }
}

impl Transport for Router {
    /// Listens on the best route that serves the address's scheme.
    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        let mut all_served = Vec::new();
        for transport in self.lanes.iter_mut().filter_map(Lane::transport) {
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

    fn flush(&mut self) {
        self.lanes.iter_mut().filter_map(Lane::transport).for_each(|transport| transport.flush());
    }

    fn set_paused(&mut self, connection: ConnectionId, paused: bool) -> Result<(), Error> {
        let routed =
            self.get(self.resolve(connection)).ok_or(Error::UnknownConnection(connection))?;
        routed.paused = paused;
        if let Some(leg) = routed.leg {
            // A leg that has just ended reports that itself.
            _ = self.on_leg(leg, |transport| transport.set_paused(leg.id, paused));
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
        self.poll_lanes(events);
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.pending.is_empty() { self.combine_waits() } else { Wait::PollAgain }
    }

    fn peer_info(&self, connection: ConnectionId) -> Option<PeerInfo> {
        let routed = self.find(connection).ok()?;
        let known = self.leg_of(routed).and_then(|(transport, inner)| transport.peer_info(inner));
        let mut info = known.unwrap_or_else(|| PeerInfo::new(routed.peer.clone()));
        (info.address, info.shared) = (routed.peer.clone(), routed.shared);
        Some(info)
    }

    fn counters(&self, connection: ConnectionId) -> Option<Counters> {
        let routed = self.find(connection).ok()?;
        let mut counters = match self.leg_of(routed) {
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
        f.debug_list().entries(self.lanes.iter().map(|lane| &lane.route)).finish()
    }
}
