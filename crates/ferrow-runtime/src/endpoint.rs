use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use ferrow_core::{Address, ConnectOptions, ConnectionId, Message, Transport};

use crate::mailbox::Status;
use crate::shared::{Guarded, Helper, Shared};
use crate::waiting::{Attempt, FOREVER};
use crate::{Connection, Error, Request};

/// How long an endpoint that has delivered everything waits for its peers to say goodbye.
const FAREWELL: Duration = Duration::from_millis(250);

/// A handle to a transport, from which connections are made. Clones share it, on any thread.
///
/// Dropping the last handle, its connections' included, closes every connection. That blocks
/// while messages or transfers are under way, for at most the [linger](EndpointBuilder::linger).
#[derive(Clone)]
pub struct Endpoint(pub(crate) Arc<Owner>);

/// Configures an [`Endpoint`].
#[derive(Clone, Debug)]
pub struct EndpointBuilder {
    spin: Duration,
    linger: Duration,
    starts_thread: bool,
}

/// What handles hold. The network thread does not, so this goes with the last of them.
pub(crate) struct Owner {
    pub(crate) shared: Arc<Shared>,
    pub(crate) linger: Duration,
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
    /// the last wait took more than four times this, or the process has only one CPU.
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
        let shared = Arc::new(Shared::new(transport, self.spin)?);
        if self.starts_thread {
            shared.start_thread(&mut *shared.lock()?)?;
        }
        Ok(Endpoint(Arc::new(Owner { shared, linger: self.linger })))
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
        Ok(self.0.shared.lock()?.state.transport.listen(address)?)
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
    #[doc(hidden)]
    pub fn known_peer(&self, address: &Address) -> Option<Connection> {
        let mut locked = self.0.shared.lock().ok()?;
        let (&id, _) = locked.state.mailboxes.iter().find(|(_, mailbox)| {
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
        self.0.shared.block(None, timeout, self.requesting())
    }

    /// [`request`](Self::request), as a future. It is cancel-safe.
    pub async fn request_async(&self) -> Result<Request, Error> {
        self.0.shared.pend(None, self.requesting()).await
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

    /// Accepts every request from now on, and keeps those connections open without a handle.
    /// Their messages come from [`recv`](Self::recv).
    ///
    /// # Errors
    /// [`Error::Forked`].
    pub fn accept_all(&self) -> Result<(), Error> {
        let state = &mut self.0.shared.lock()?.state;
        state.accepts_all = true;
        state.accept_queued();
        Ok(())
    }

    /// Waits for a message on any connection. Connections with messages take turns.
    ///
    /// # Errors
    /// When the transport has failed. The end of one connection is no error here.
    pub fn recv(&self) -> Result<(Connection, Message), Error> {
        self.recv_timeout(FOREVER)
    }

    /// [`recv`](Self::recv), or [`Error::TimedOut`].
    pub fn recv_timeout(&self, timeout: Duration) -> Result<(Connection, Message), Error> {
        self.0.shared.block(None, timeout, self.receiving())
    }

    /// [`recv`](Self::recv), as a future. It is cancel-safe.
    pub async fn recv_async(&self) -> Result<(Connection, Message), Error> {
        self.0.shared.pend(None, self.receiving()).await
    }

    fn dial(
        &self,
        start: impl FnOnce(&mut dyn Transport) -> Result<ConnectionId, ferrow_core::Error>,
    ) -> Result<Connection, Error> {
        let mut locked = self.0.shared.lock()?;
        let id = start(&mut *locked.state.transport)?;
        locked.state.unflushed = true;
        locked.state.open_mailbox(id, Status::Connecting);
        Ok(Connection::new(&self.0, &mut locked, id))
    }

    fn requesting(&self) -> impl Attempt<Request> {
        |guarded: &mut Guarded| {
            let Some((_, (id, payload))) = guarded.state.requests.pop_first() else {
                return failure(guarded);
            };
            let info = guarded.state.mailboxes.get(&id)?.info.clone();
            Some(Ok(Request { connection: Connection::new(&self.0, guarded, id), payload, info }))
        }
    }

    fn receiving(&self) -> impl Attempt<(Connection, Message)> {
        |guarded: &mut Guarded| {
            let Some((id, message)) = guarded.state.take_any_message() else {
                return failure(guarded);
            };
            Some(Ok((Connection { owner: self.0.clone(), id }, message)))
        }
    }
}

pub(crate) fn failure<T>(guarded: &Guarded) -> Option<Result<T, Error>> {
    let cause = io::Error::other(guarded.state.failure.clone()?);
    Some(Err(ferrow_core::Error::io("use a transport that has failed", cause).into()))
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Ok(mut locked) = self.shared.lock() else {
            // The transport may have been in the middle of a call when the process forked.
            return std::mem::forget(self.shared.clone());
        };
        locked.helper = Helper::Stopped;
        locked.state.accepts_all = false;
        let thread = locked.thread.take();
        let ids: Vec<_> = locked.state.mailboxes.keys().copied().collect();
        ids.iter().for_each(|id| locked.state.abandon(*id, self.linger));
        drop(locked);
        self.shared.helper.wake();

        let until = |done: fn(Option<ferrow_core::Counters>) -> bool| {
            let mut left = ids.clone();
            move |guarded: &mut Guarded| {
                while left.pop_if(|id| done(guarded.state.transport.counters(*id))).is_some() {}
                left.is_empty().then_some(Ok(()))
            }
        };
        _ = self.shared.block(
            None,
            self.linger,
            until(|counters| counters.is_none_or(|c| c.queued_messages + c.queued_transfers == 0)),
        );
        _ = self.shared.block(
            None,
            FAREWELL.min(self.linger),
            until(|counters| counters.is_none()),
        );
        // A waker that the network thread called may have dropped the last handle.
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id())
        {
            _ = thread.join();
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}
