//! The network thread's loop: poll the transport, collect the workers' output, give clients turns.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, io, mem, thread};

use ferrow_core::{Address, ConnectionId, Event, Transport};
use ferrow_runtime::Sleeper;
use nix::unistd::geteuid;

use super::builder::ServerBuilder;
use super::http::MetricsListener;
use super::net::{self, CLOSE_TIMEOUT, Listeners, StopHandle};
use super::ops::{Dispatcher, ServerState, Workers, abandon, background};
use super::peer::{Context, Peer};
use crate::model::{Error, Key, ServerInfo};
use crate::store::{Store, User};

/// How often the caches' usage is saved, and so the most that a server which is killed forgets.
const USAGE_INTERVAL: Duration = Duration::from_secs(5);
/// How long the thread polls for the next put after it has stored one. While a cache is being
/// filled the next comes sooner than a sleeping thread would wake.
const SPIN: Duration = Duration::from_micros(50);

/// Holds caches for the clients that its transport has authenticated, and turns others away.
pub struct Server {
    state: Arc<ServerState>,
    context: Context,
    sleeper: Sleeper,
    metrics: Option<MetricsListener>,
    peers: HashMap<ConnectionId, Peer>,
    admitted: usize,
    /// The clients for which there may be work.
    runnable: BTreeSet<ConnectionId>,
    /// The clients that wait for a worker, a row or a load. They try again after any event.
    blocked: BTreeSet<ConnectionId>,
    idle_timeout: Option<Duration>,
    /// When usage is saved next. Only clients change it, so a server without any is not woken.
    usage_due: Option<Instant>,
}

impl Server {
    /// Starts to describe a server on `transport`.
    pub fn builder(transport: Box<dyn Transport>) -> ServerBuilder {
        ServerBuilder::new(transport)
    }

    pub(super) fn start(
        transport: Box<dyn Transport>,
        state: Arc<ServerState>,
        sleeper: Sleeper,
        listeners: Listeners,
        idle_timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let workers = Workers::start(&state, &sleeper.waker())?;
        let (packer, workspace, has_stored) = Default::default();
        Ok(Self {
            state,
            context: Context { transport, workers, listeners, packer, workspace, has_stored },
            sleeper,
            metrics: None,
            peers: HashMap::new(),
            admitted: 0,
            runnable: BTreeSet::new(),
            blocked: BTreeSet::new(),
            idle_timeout,
            usage_due: None,
        })
    }

    /// Takes clients at `address` too, and returns it as bound: port 0 becomes the port chosen.
    ///
    /// # Errors
    /// [`Error::Transport`], as when the address is in use.
    pub fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        Ok(self.context.transport.listen(address)?)
    }

    /// Serves Prometheus metrics at `/metrics` on `address`, and returns it as bound. This is
    /// plain HTTP: whoever can reach it sees the names of the caches.
    ///
    /// # Errors
    /// [`Error::Io`], as when the address is in use.
    pub fn serve_metrics(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        let listener = MetricsListener::start(address, &self.state);
        Ok(self.metrics.insert(listener.map_err(Error::io("serve metrics"))?).address)
    }

    /// Describes the server, as [`Client::server_info`](crate::Client::server_info) does.
    pub fn info(&self) -> ServerInfo {
        self.state.info(0, User::OWNER)
    }

    /// What stops [`run`](Self::run).
    pub fn stop_handle(&self) -> StopHandle {
        self.state.stop.clone()
    }

    /// Serves until it is stopped, and then makes every row of the spill directory durable. Local
    /// clients can go on reading what they have open.
    ///
    /// # Errors
    /// When the whole transport fails, which no client can cause, or the last flush does.
    pub fn run(mut self) -> Result<(), Error> {
        let served = self.serve();
        self.metrics = None;
        self.context.workers.finish();
        self.collect();
        let flushed = self.state.store.flush_all().map_err(|refusal| refusal.about(&Key::new("")));
        self.state.store.directory.get().inspect(|directory| directory.unlock());
        self.close_connections();
        served.and(flushed)
    }

    fn serve(&mut self) -> Result<(), Error> {
        let (mut events, mut last_busy, mut spin_end) =
            (Vec::new(), Instant::now(), Instant::now());
        while !self.state.stop.is_stopped() {
            let had_clients = !self.peers.is_empty();
            self.context.transport.poll(&mut events);
            events.drain(..).try_for_each(|event| self.handle(event))?;
            self.collect();
            self.run_timers(had_clients);
            self.give_turns();
            self.context.transport.flush();
            self.context.workers.submit_backlog();

            let now = Instant::now();
            if mem::take(&mut self.context.has_stored) {
                self.runnable.extend(&self.blocked);
                spin_end = now + SPIN;
            }
            if had_clients {
                last_busy = now;
            }
            let idle_timeout = self.idle_timeout.filter(|_| self.peers.is_empty());
            let idle_timeout = idle_timeout.filter(|_| !self.state.store.has_only_copies());
            let idle_end = idle_timeout.and_then(|timeout| last_busy.checked_add(timeout));
            if idle_end.is_some_and(|end| end <= now) {
                tracing::info!("stopping, since no client has come");
                break;
            }
            if self.runnable.is_empty() && now < spin_end {
                thread::yield_now();
            } else if self.runnable.is_empty() {
                let waits = self.blocked.iter().filter_map(|it| self.peers.get(it)?.waits_until);
                let timers = [idle_end, self.state.join_deadlines.lock().next(), self.usage_due];
                let deadline = waits.chain(timers.into_iter().flatten()).min();
                self.sleeper.sleep(self.context.transport.prepare_wait(), deadline);
            }
        }
        Ok(())
    }

    /// Abandons the loads that nobody has joined in time, and saves usage when that is due.
    fn run_timers(&mut self, had_clients: bool) {
        let (now, store, jobs) =
            (Instant::now(), &self.state.store, &mut self.context.workers.backlog);
        for generation in std::iter::from_fn(|| self.state.join_deadlines.lock().pop_due(now)) {
            let entry = store.catalog.lock().generation(generation).cloned();
            jobs.extend(entry.map(|entry| (0, abandon(store, entry))));
        }
        if self.usage_due.take_if(|due| *due <= now).is_some() {
            jobs.push_back((0, background(Store::save_usage)));
        }
        if had_clients && store.directory.get().is_some() {
            self.usage_due.get_or_insert(now + USAGE_INTERVAL);
        }
    }

    /// Those who are blocked go last, and so see what the others have done.
    fn give_turns(&mut self) {
        let (runnable, blocked) = (mem::take(&mut self.runnable), mem::take(&mut self.blocked));
        for &connection in runnable.difference(&blocked).chain(&blocked) {
            let Some(peer) = self.peers.get_mut(&connection) else { continue };
            if peer.take_turn(&mut self.context) {
                self.runnable.insert(connection);
            } else if peer.is_blocked() {
                self.blocked.insert(connection);
            }
        }
    }

    fn collect(&mut self) {
        while let Some((client, output)) = self.context.workers.collect() {
            if let Some(peer) = client.and_then(|client| self.peers.get_mut(&client)) {
                peer.complete(output);
                self.runnable.extend(client);
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<(), Error> {
        match event {
            Event::Requested { connection, payload } => self.admit(connection, &payload),
            Event::Message { connection, message } => {
                if let Some(peer) = self.peers.get_mut(&connection) {
                    peer.receive(message);
                    self.runnable.insert(connection);
                }
            }
            Event::Transferred { connection, result, .. } => {
                if let Some(peer) = self.peers.get_mut(&connection) {
                    peer.outbox.transferred(&mut *self.context.transport, result.err());
                    self.runnable.insert(connection);
                }
            }
            Event::Writable { connection } => _ = self.runnable.insert(connection),
            Event::Ended { connection, reason, .. } => {
                if let Some(peer) = self.peers.remove(&connection) {
                    tracing::debug!(client = %connection, %reason, "a client left");
                    self.context.workers.backlog.extend(peer.end());
                }
            }
            Event::TurnedAway { from, reason } => {
                tracing::warn!(%from, %reason, "turned a caller away");
            }
            Event::EndpointFailed { reason } => {
                return Err(Error::server("the cache server failed", reason));
            }
            _ => {}
        }
        self.state.clients.store(self.peers.len() as u64, Relaxed);
        Ok(())
    }

    /// Clients are spread over the NUMA nodes in turn.
    fn admit(&mut self, connection: ConnectionId, greeting: &[u8]) {
        let transport = &mut self.context.transport;
        let Some(caller) = transport.peer_info(connection) else { return };
        if let Some(reason) = net::rejection(&caller, greeting) {
            tracing::warn!(from = %caller.address, reason, "turned a caller away");
            _ = transport.reject(connection, &reason);
        } else if transport.accept(connection).is_ok() {
            tracing::debug!(client = %connection, from = %caller.address, "a client came");
            let node = self.admitted % self.state.nodes.len();
            self.admitted += 1;
            let user = User(caller.user.filter(|&user| user != geteuid().as_raw()));
            let dispatcher = Dispatcher::new(&self.state, user, caller.passes_descriptors, node);
            self.peers.insert(connection, Peer::new(connection, dispatcher));
        }
    }

    /// Closes in order, so that remote clients do not wait for the connection to resume.
    fn close_connections(mut self) {
        let (transport, deadline) = (&mut *self.context.transport, Instant::now() + CLOSE_TIMEOUT);
        self.peers.values_mut().for_each(|peer| _ = peer.send_replies(transport));
        self.peers.retain(|&connection, _| transport.close(connection, CLOSE_TIMEOUT).is_ok());
        let mut events = Vec::new();
        while !self.peers.is_empty() && Instant::now() < deadline {
            self.sleeper.sleep(transport.prepare_wait(), Some(deadline));
            transport.poll(&mut events);
            for event in events.drain(..) {
                if let Event::Ended { connection, .. } = event {
                    self.peers.remove(&connection);
                }
            }
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.info()).finish()
    }
}
