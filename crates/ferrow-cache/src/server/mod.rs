//! The server. One thread owns the transport and every cache, and gives clients turns:
//!
//! ```text
//! transport ─ events ─▶ Peer ─ requests ─▶ Conversation ─▶ Load ──▶ Store ─▶ shared memory
//!     ▲                  │                      │                    │            │
//!     └──── replies ─────┴──────────────────── Fetch ◀──── View ─────┘      local readers
//! ```

mod budget;
mod catalog;
mod conversation;
mod fetch;
mod load;
mod peer;
mod store;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Class, ConnectionId, Event, Transport};
use ferrow_runtime::Sleeper;

use self::catalog::Catalog;
use self::peer::Peer;
use crate::protocol::GREETING;
use crate::row_stream::Packer;
use crate::{Error, memory_limit};

/// How long replies have to reach a client whose connection is being closed.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// The settings of a [`Server`].
#[must_use]
pub struct ServerBuilder {
    transport: Box<dyn Transport>,
    budget_bytes: Option<u64>,
}

impl ServerBuilder {
    /// Sets the most shared memory that rows and indexes take together. The default is half of
    /// [`memory_limit`].
    pub fn memory_budget(self, bytes: u64) -> Self {
        Self { budget_bytes: Some(bytes), ..self }
    }

    /// Makes the server. It listens wherever its transport already does.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn build(self) -> Result<Server, Error> {
        let catalog = Catalog::new(self.budget_bytes.unwrap_or_else(|| memory_limit() / 2));
        let sleeper = Sleeper::new().map_err(Error::io("make an event descriptor"))?;
        Ok(Server {
            transport: self.transport,
            stop: StopHandle { stopped: Arc::default(), waker: sleeper.waker() },
            sleeper,
            service: Service { catalog, packer: Packer::default(), clients: 0 },
            peers: HashMap::new(),
            runnable: BTreeSet::new(),
        })
    }
}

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

/// What all clients share.
#[derive(Debug)]
struct Service {
    catalog: Catalog,
    packer: Packer,
    clients: usize,
}

/// Holds caches for the clients that its transport has authenticated, and turns others away.
pub struct Server {
    transport: Box<dyn Transport>,
    sleeper: Sleeper,
    stop: StopHandle,
    service: Service,
    peers: HashMap<ConnectionId, Peer>,
    /// The clients for which there may be work.
    runnable: BTreeSet<ConnectionId>,
}

impl Server {
    /// Starts to describe a server on `transport`.
    pub fn builder(transport: Box<dyn Transport>) -> ServerBuilder {
        ServerBuilder { transport, budget_bytes: None }
    }

    /// Takes clients at `address` too, and returns it as bound: port 0 becomes the port chosen.
    ///
    /// # Errors
    /// [`Error::Transport`], as when the address is in use.
    pub fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        Ok(self.transport.listen(address)?)
    }

    /// The most shared memory that the server will hold, in bytes.
    pub fn memory_budget(&self) -> u64 {
        self.service.catalog.budget.limit_bytes
    }

    /// What stops [`run`](Self::run).
    pub fn stop_handle(&self) -> StopHandle {
        self.stop.clone()
    }

    /// Serves until it is stopped. Local clients can go on reading what they have open.
    ///
    /// # Errors
    /// When the whole transport fails. No client can cause that.
    pub fn run(mut self) -> Result<(), Error> {
        let mut events = Vec::new();
        while !self.stop.stopped.load(Ordering::Acquire) {
            self.transport.poll(&mut events);
            events.drain(..).try_for_each(|event| self.handle(event))?;
            self.runnable.retain(|connection| {
                let peer = self.peers.get_mut(connection);
                peer.is_some_and(|peer| peer.take_turn(&mut self.service, &mut *self.transport))
            });
            self.transport.flush();
            if self.runnable.is_empty() {
                self.sleeper.sleep(self.transport.prepare_wait(), None);
            }
        }
        self.say_goodbye();
        Ok(())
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
            Event::Writable { connection } => _ = self.runnable.insert(connection),
            Event::Ended { connection, reason, .. } => {
                if let Some(peer) = self.peers.remove(&connection) {
                    tracing::debug!(client = %connection, %reason, "a client left");
                    peer.conversation.end(&mut self.service.catalog);
                }
            }
            Event::TurnedAway { from, reason } => {
                tracing::warn!(%from, %reason, "turned a caller away");
            }
            Event::EndpointFailed { reason } => return Err(Error::Server(reason)),
            _ => {}
        }
        self.service.clients = self.peers.len();
        Ok(())
    }

    fn admit(&mut self, connection: ConnectionId, greeting: &[u8]) {
        let Some(caller) = self.transport.peer_info(connection) else { return };
        let reason = if !caller.authenticated {
            "a cache needs a shared secret over a network; give the same one to server and client"
        } else if greeting != GREETING {
            "this is a cache server, and speaks version 1 of the cache protocol"
        } else if caller.class != Class::ReliableOrdered {
            "a cache needs a reliable, ordered connection"
        } else {
            if self.transport.accept(connection).is_ok() {
                tracing::debug!(client = %connection, from = %caller.address, "a client came");
                self.peers.insert(connection, Peer::new(connection, caller.passes_descriptors));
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
        f.debug_struct("Server")
            .field("budget", &self.service.catalog.budget)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder").field("budget", &self.budget_bytes).finish_non_exhaustive()
    }
}
