//! The server. One thread owns the transport and gives clients turns. Whatever takes more than a
//! short copy, or may wait, is a job for a worker.
//!
//! ```text
//! network thread   transport ─▶ Peer ─▶ Conversation ─▶ Catalog, Claims, Fetch from memory, a short put
//!                                ▲           │
//!                                └─ replies  ▼ jobs, on bounded queues
//! workers                        Delivery ─▶ Store ─▶ Log ───────────▶ spill directory ─┐ local
//!                                              └────▶ Arena, Table ──▶ shared memory ───┘ readers
//! metrics thread   HTTP ─▶ Catalog
//! ```

mod answer;
mod attaching;
mod budget;
mod builder;
mod catalog;
mod claims;
mod conversation;
mod disk;
mod entrances;
mod entry;
mod fetch;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handle;
mod identity;
mod jobs;
mod landing;
mod metrics;
mod peer;
mod put;
mod restart;
mod retirements;
mod scrape;
mod service;
mod store;
mod topology;
mod usage;
mod workers;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use ferrow_core::{Address, Class, ConnectionId, Event, Transport};
use ferrow_runtime::Sleeper;

pub use self::builder::ServerBuilder;
use self::conversation::Conversation;
use self::entrances::Entrances;
use self::peer::{Peer, Turn};
use self::scrape::MetricsListener;
use self::service::Service;
use self::usage::UsageTimer;
use self::workers::{Job, Workers};
use crate::protocol::GREETING;
use crate::protocol::row_stream::Packer;
use crate::{Error, Key, ServerInfo};

/// How long replies have to reach a client whose connection is being closed.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// Stops a [`Server`] from another thread.
#[derive(Clone, Debug)]
pub struct StopHandle {
    stopped: Arc<AtomicBool>,
    waker: Waker,
}

impl StopHandle {
    /// Makes [`Server::run`] return, even if it has not started yet.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }
}

/// Holds caches for the clients that its transport has authenticated, and turns others away.
pub struct Server {
    transport: Box<dyn Transport>,
    sleeper: Sleeper,
    stop: StopHandle,
    service: Arc<Service>,
    workers: Workers,
    /// Jobs that no client waits for, each with its node.
    chores: VecDeque<(usize, Job)>,
    metrics: Option<MetricsListener>,
    packer: Packer,
    entrances: Entrances,
    peers: HashMap<ConnectionId, Peer>,
    admitted: usize,
    /// The clients for which there may be work.
    runnable: BTreeSet<ConnectionId>,
    /// The clients that wait for a worker, a row or a load. They try again after any news.
    stalled: BTreeSet<ConnectionId>,
    idle_timeout: Option<Duration>,
    usage_timer: UsageTimer,
}

impl Server {
    /// Starts to describe a server on `transport`.
    pub fn builder(transport: Box<dyn Transport>) -> ServerBuilder {
        ServerBuilder::new(transport)
    }

    fn start(
        transport: Box<dyn Transport>,
        service: Arc<Service>,
        entrances: Entrances,
        idle_timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let sleeper = Sleeper::new()?;
        Ok(Self {
            transport,
            stop: StopHandle { stopped: Arc::default(), waker: sleeper.waker() },
            workers: Workers::start(&service, &sleeper.waker())?,
            sleeper,
            service,
            chores: VecDeque::new(),
            metrics: None,
            packer: Packer::default(),
            entrances,
            peers: HashMap::new(),
            admitted: 0,
            runnable: BTreeSet::new(),
            stalled: BTreeSet::new(),
            idle_timeout,
            usage_timer: UsageTimer::default(),
        })
    }

    /// Takes clients at `address` too, and returns it as bound: port 0 becomes the port chosen.
    ///
    /// # Errors
    /// [`Error::Transport`], as when the address is in use.
    pub fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        Ok(self.transport.listen(address)?)
    }

    /// Serves Prometheus metrics at `/metrics` on `address`, and returns it as bound. This is
    /// plain HTTP: whoever can reach it sees the names of the caches.
    ///
    /// # Errors
    /// [`Error::Io`], as when the address is in use.
    pub fn serve_metrics(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        let listener = MetricsListener::start(address, &self.service);
        Ok(self.metrics.insert(listener.map_err(Error::io("serve metrics"))?).address)
    }

    /// Describes the server, as [`Client::server_info`](crate::Client::server_info) does.
    pub fn info(&self) -> ServerInfo {
        self.service.info(0)
    }

    /// What stops [`run`](Self::run).
    pub fn stop_handle(&self) -> StopHandle {
        self.stop.clone()
    }

    /// Serves until it is stopped, and then makes every row of the spill directory durable. Local
    /// clients can go on reading what they have open.
    ///
    /// # Errors
    /// When the whole transport fails, which no client can cause, or [`Error::Disk`].
    pub fn run(mut self) -> Result<(), Error> {
        let served = self.serve();
        self.metrics = None;
        self.workers.finish();
        self.collect();
        let flushed = self.service.flush_all().map_err(|refusal| refusal.about(&Key::new("")));
        self.service.directory.iter().for_each(|directory| directory.unlock());
        self.peers.values_mut().for_each(|peer| _ = peer.send_replies(&mut *self.transport));
        self.say_goodbye();
        served.and(flushed)
    }

    fn serve(&mut self) -> Result<(), Error> {
        let (mut events, mut last_busy) = (Vec::new(), Instant::now());
        while !self.stop.stopped.load(Ordering::Acquire) {
            let had_clients = !self.peers.is_empty();
            self.transport.poll(&mut events);
            events.drain(..).try_for_each(|event| self.handle(event))?;
            self.collect();
            self.abandon_overdue_loads();
            self.give_turns();
            let usage_may_change = had_clients && self.service.directory.is_some();
            self.chores.extend(self.usage_timer.poll(usage_may_change).map(|job| (0, job)));
            self.submit_chores();
            self.transport.flush();

            if had_clients {
                last_busy = Instant::now();
            }
            let idle_timeout = self.idle_timeout.filter(|_| self.peers.is_empty());
            let idle_end = idle_timeout.and_then(|timeout| last_busy.checked_add(timeout));
            if idle_end.is_some_and(|end| end <= Instant::now()) {
                tracing::info!("stopping, since no client has come");
                break;
            }
            if self.runnable.is_empty() {
                let waits = self.stalled.iter().filter_map(|it| self.peers.get(it)?.waits_until);
                let handover = self.service.handovers.lock().next();
                let deadline =
                    waits.chain(idle_end).chain(handover).chain(self.usage_timer.due).min();
                self.sleeper.sleep(self.transport.prepare_wait(), deadline);
            }
        }
        Ok(())
    }

    fn abandon_overdue_loads(&mut self) {
        let overdue = || self.service.handovers.lock().pop_due(Instant::now());
        for generation in std::iter::from_fn(overdue) {
            let entry = self.service.catalog.lock().generation(generation).cloned();
            self.chores.extend(entry.map(|entry| (0, jobs::abandon(&self.service, entry))));
        }
    }

    /// Those who are stalled go last, and so see what the others have brought about.
    fn give_turns(&mut self) {
        let turn = &mut Turn {
            transport: &mut *self.transport,
            workers: &mut self.workers,
            packer: &mut self.packer,
            entrances: &mut self.entrances,
            has_stored: false,
        };
        let (runnable, stalled) = (mem::take(&mut self.runnable), mem::take(&mut self.stalled));
        for &connection in runnable.difference(&stalled).chain(&stalled) {
            let Some(peer) = self.peers.get_mut(&connection) else { continue };
            if peer.take_turn(turn) {
                self.runnable.insert(connection);
            } else if peer.is_stalled() {
                self.stalled.insert(connection);
            }
        }
        if turn.has_stored {
            self.runnable.extend(&self.stalled);
        }
    }

    fn collect(&mut self) {
        while let Some((node, client, done)) = self.workers.collect() {
            self.chores.extend(done.sequel.map(|job| (node, job)));
            if let Some(peer) = client.and_then(|client| self.peers.get_mut(&client)) {
                peer.complete(done.reply, done.fetch);
                self.runnable.extend(client);
            }
        }
    }

    fn submit_chores(&mut self) {
        while let Some((node, chore)) = self.chores.pop_front() {
            if let Err(chore) = self.workers.submit(self.workers.least_busy(node), None, chore) {
                return self.chores.push_front((node, chore));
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
                    peer.transferred(&mut *self.transport, result.err());
                    self.runnable.insert(connection);
                }
            }
            Event::Writable { connection } => _ = self.runnable.insert(connection),
            Event::Ended { connection, reason, .. } => {
                if let Some(peer) = self.peers.remove(&connection) {
                    tracing::debug!(client = %connection, %reason, "a client left");
                    self.chores.extend(peer.end());
                }
            }
            Event::TurnedAway { from, reason } => {
                tracing::warn!(%from, %reason, "turned a caller away");
            }
            Event::EndpointFailed { reason } => return Err(Error::Server(reason)),
            _ => {}
        }
        self.service.clients.store(self.peers.len() as u64, Ordering::Relaxed);
        Ok(())
    }

    fn admit(&mut self, connection: ConnectionId, greeting: &[u8]) {
        let Some(caller) = self.transport.peer_info(connection) else { return };
        let reason = if !caller.authenticated {
            "a cache needs a shared secret over a network; give the same one to server and client"
        } else if !greeting.starts_with(GREETING) {
            "this is a cache server, and speaks version 2 of the cache protocol"
        } else if caller.class != Class::ReliableOrdered {
            "a cache needs a reliable, ordered connection"
        } else {
            if self.transport.accept(connection).is_ok() {
                tracing::debug!(client = %connection, from = %caller.address, "a client came");
                let node = self.service.placement.node_of(self.admitted);
                self.admitted += 1;
                let conversation =
                    Conversation::new(&self.service, &self.stop, caller.passes_descriptors, node);
                self.peers.insert(connection, Peer::new(connection, conversation));
            }
            return;
        };
        tracing::warn!(from = %caller.address, reason, "turned a caller away");
        _ = self.transport.reject(connection, reason);
    }

    /// Closes in order, so that remote clients do not wait for the connection to resume.
    fn say_goodbye(mut self) {
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        self.peers.retain(|&connection, _| self.transport.close(connection, CLOSE_TIMEOUT).is_ok());
        let mut events = Vec::new();
        while !self.peers.is_empty() && Instant::now() < deadline {
            self.sleeper.sleep(self.transport.prepare_wait(), Some(deadline));
            self.transport.poll(&mut events);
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
