use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use ferrow_core::{Address, ConnectOptions, ConnectionId, Error, Message, Transport};

use super::state::{Attempt, FOREVER, State};
use super::{Connection, Request};
use crate::driver::Driver;

/// A handle to a transport, from which connections are made. Clones share it, on any thread.
///
/// Dropping the last handle, its connections' included, closes every connection. That blocks
/// while messages or transfers are under way, for at most the [linger](EndpointBuilder::linger).
/// An endpoint that has served a future blocks for at most 10 ms, and goes on in a thread, for
/// which the process waits when it exits.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<EndpointInner>);

/// Configures an [`Endpoint`].
#[derive(Clone, Debug)]
pub struct EndpointBuilder {
    spin: Duration,
    linger: Duration,
    starts_thread: bool,
}

/// What handles hold. The network thread does not, so this goes with the last of them.
pub(super) struct EndpointInner {
    pub(super) driver: Arc<Driver<State>>,
    pub(super) linger: Duration,
}

impl Default for EndpointBuilder {
    fn default() -> Self {
        Self {
            spin: Duration::from_micros(50),
            linger: Duration::from_secs(10),
            starts_thread: true,
        }
    }
}

impl EndpointBuilder {
    /// How long a blocking call polls before it sleeps: 50 µs by default. A call does not spin if
    /// the last one slept for four times this. While spins keep ending in a sleep, as they do when
    /// the peer needs this core to answer, ever fewer calls try it, down to one in 256.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// How long a dropped connection has to deliver what is queued: 10 s by default.
    pub fn linger(self, linger: Duration) -> Self {
        Self { linger, ..self }
    }

    /// Starts no network thread until one is needed: for an async call, or for a second caller
    /// that waits. Until then nothing moves between calls, heartbeats included, so this suits
    /// connections within the machine.
    pub fn caller_driven(self) -> Self {
        Self { starts_thread: false, ..self }
    }

    /// Makes an endpoint that owns `transport`.
    ///
    /// # Errors
    /// When the process is out of descriptors or threads.
    pub fn build(&self, transport: Box<dyn Transport>) -> Result<Endpoint, Error> {
        let driver = Driver::new(State::new(transport), self.spin)?;
        if self.starts_thread {
            driver.start_thread(&mut driver.lock()?)?;
        }
        Ok(Endpoint(Arc::new(EndpointInner { driver, linger: self.linger })))
    }
}

impl Endpoint {
    /// An endpoint with a network thread and the default settings.
    ///
    /// # Errors
    /// When the process is out of descriptors or threads.
    pub fn new(transport: Box<dyn Transport>) -> Result<Self, Error> {
        Self::builder().build(transport)
    }

    /// Starts from the default settings.
    pub fn builder() -> EndpointBuilder {
        EndpointBuilder::default()
    }

    /// Starts to take requests at `address`, and returns the address as bound.
    ///
    /// # Errors
    /// As [`Transport::listen`].
    pub fn listen(&self, address: &Address) -> Result<Address, Error> {
        let mut state = self.0.driver.lock()?;
        state.transport.listen(address).inspect(|_| state.listens = true)
    }

    /// Makes a new connection, and waits until it is accepted.
    ///
    /// # Errors
    /// [`Error::Ended`] when it is refused or rejected, or the timeout in `options` passes.
    pub fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Connection, Error> {
        self.dial(|transport| transport.connect(address, options))?.opened()
    }

    /// [`connect`](Self::connect), as a future.
    pub async fn connect_async(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Connection, Error> {
        self.dial(|transport| transport.connect(address, options))?.opened_async().await
    }

    /// The one shared connection to the peer at `address`, as [`Transport::peer`] has it. A new
    /// one opens once the peer accepts it or asks for this endpoint in turn. The endpoint keeps
    /// it open without a handle.
    ///
    /// # Errors
    /// As [`connect`](Self::connect).
    pub fn peer(&self, address: &Address, options: &ConnectOptions) -> Result<Connection, Error> {
        self.dial(|transport| transport.peer(address, options))?.opened()
    }

    /// [`peer`](Self::peer), as a future.
    pub async fn peer_async(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Connection, Error> {
        self.dial(|transport| transport.peer(address, options))?.opened_async().await
    }

    /// The shared connection to the peer at `address`, without dialling. Unlike
    /// [`peer`](Self::peer), it also finds one that has ended with messages unread.
    pub fn known_peer(&self, address: &Address) -> Option<Connection> {
        let mut locked = self.0.driver.lock().ok()?;
        let (&id, _) = locked.mailboxes.iter().find(|(_, mailbox)| {
            let is_of_use = mailbox.opened && !(mailbox.is_over() && mailbox.is_empty());
            is_of_use && mailbox.info.shared && mailbox.info.address == *address
        })?;
        Some(Connection::new(&self.0, &mut locked, id))
    }

    /// Waits for a request to connect.
    ///
    /// # Errors
    /// When the transport has failed.
    pub fn request(&self) -> Result<Request, Error> {
        self.request_timeout(FOREVER)
    }

    /// [`request`](Self::request), or [`Error::TimedOut`].
    pub fn request_timeout(&self, timeout: Duration) -> Result<Request, Error> {
        self.0.driver.block(None, timeout, self.try_request())
    }

    /// [`request`](Self::request), as a future. It is cancel-safe.
    pub async fn request_async(&self) -> Result<Request, Error> {
        self.0.driver.block_async(None, self.try_request()).await
    }

    /// Waits for a request, and accepts it.
    ///
    /// # Errors
    /// When the transport has failed.
    pub fn accept(&self) -> Result<Connection, Error> {
        loop {
            // A request that was withdrawn just now is as if it had never been made.
            if let Ok(connection) = self.request()?.accept() {
                return Ok(connection);
            }
        }
    }

    /// [`accept`](Self::accept), as a future. It is cancel-safe.
    pub async fn accept_async(&self) -> Result<Connection, Error> {
        loop {
            if let Ok(connection) = self.request_async().await?.accept() {
                return Ok(connection);
            }
        }
    }

    /// Accepts every request from now on, and keeps those connections open without a handle.
    /// Their messages come from [`recv`](Self::recv), and [`incoming`](Self::incoming) also tells
    /// who comes and goes.
    ///
    /// # Errors
    /// [`Error::Forked`].
    pub fn accept_all(&self) -> Result<(), Error> {
        let mut state = self.0.driver.lock()?;
        state.accepts_all = true;
        state.accept_queued();
        Ok(())
    }

    /// Waits for a message on any connection. Connections with messages take turns.
    ///
    /// It leaves a connection alone while one of that connection's own receives waits. An endpoint
    /// that listens also leaves alone those that it made by [`connect`](Self::connect), since a reply
    /// can come before its caller waits: see [`Connection::deliver_to_endpoint`].
    ///
    /// # Errors
    /// When the transport has failed, and [`Error::Limit`] as for [`Connection::recv`]. The end of
    /// one connection is no error here.
    pub fn recv(&self) -> Result<(Connection, Message), Error> {
        self.recv_timeout(FOREVER)
    }

    /// [`recv`](Self::recv), or [`Error::TimedOut`].
    pub fn recv_timeout(&self, timeout: Duration) -> Result<(Connection, Message), Error> {
        private(self.0.driver.block(None, timeout, self.try_recv()))
    }

    /// [`recv`](Self::recv), as a future. It is cancel-safe.
    pub async fn recv_async(&self) -> Result<(Connection, Message), Error> {
        private(self.0.driver.block_async(None, self.try_recv()).await)
    }

    /// A task for your executor, whose reactor then wakes this endpoint's futures. Without it they
    /// work too, and each wake-up takes a hop through the network thread.
    ///
    /// `register` gives a descriptor to the reactor. `poll_readable` returns `Ready` once for each
    /// time that it becomes readable, and otherwise has the context woken when it does.
    ///
    /// ```
    /// # let endpoint = ferrow_runtime::Endpoint::new(Box::new(ferrow_socket::SocketTransport::new()?))?;
    /// use async_io::Async; // Or smol's, which is the same.
    ///
    /// let task = endpoint.drive(Async::new, Async::poll_readable);
    /// # drop(endpoint);
    /// # async_io::block_on(task)?;
    /// # Ok::<(), ferrow_runtime::Error>(())
    /// ```
    ///
    /// The task is no handle, and ends when the last handle is dropped. If it is dropped, fails
    /// or is kept from running, the network thread takes over.
    ///
    /// # Errors
    /// Those of the two functions, and [`Error::Limit`] if the endpoint has such a task already.
    pub fn drive<R, F, P>(
        &self,
        register: F,
        poll_readable: P,
    ) -> impl Future<Output = Result<(), Error>> + use<R, F, P>
    where
        F: FnOnce(OwnedFd) -> io::Result<R>,
        P: FnMut(&R, &mut Context<'_>) -> Poll<io::Result<()>>,
    {
        self.0.driver.task(register, poll_readable)
    }

    fn dial(
        &self,
        start: impl FnOnce(&mut dyn Transport) -> Result<ConnectionId, Error>,
    ) -> Result<Connection, Error> {
        let mut locked = self.0.driver.lock()?;
        let id = locked.dial(start)?;
        Ok(Connection::new(&self.0, &mut locked, id))
    }

    fn try_request(&self) -> impl Attempt<Request> {
        |state: &mut State| {
            let Some((_, (id, payload))) = state.requests.pop_first() else {
                return state.failure();
            };
            let info = state.mailboxes.get(&id)?.info.clone();
            Some(Ok(Request { connection: Connection::new(&self.0, state, id), payload, info }))
        }
    }

    pub(super) fn try_recv(&self) -> impl Attempt<(Connection, Message)> {
        |state: &mut State| {
            let Some((id, message)) = state.take_any_message() else {
                return state.failure();
            };
            Some(Ok((Connection { owner: self.0.clone(), id }, message)))
        }
    }
}

#[inline(always)]
fn private(
    mut received: Result<(Connection, Message), Error>,
) -> Result<(Connection, Message), Error> {
    if let Ok((connection, message)) = &mut received
        && message.is_in_place()
    {
        connection.make_private(message)?;
    }
    received
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}
