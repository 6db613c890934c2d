use std::ops::Range;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use crate::address::Address;
use crate::connection::{ConnectOptions, ConnectionId, Counters, PeerInfo};
use crate::error::Error;
use crate::event::Event;
use crate::loan::Loan;
use crate::message::{Message, MessageRef, SendError, Token};
use crate::rma::Rma;
use crate::support::earliest;

/// Carries messages over connections. It has one owner, never blocks, and reports through
/// [`poll`](Self::poll), so a handler can reply without re-entrancy.
///
/// **The delivery promise.** On an open, reliable connection messages arrive once and in order,
/// across any number of broken sockets. Every send that is taken has one
/// [`Outcome`](crate::Outcome). Nothing moves, heartbeats included, unless the owner polls.
///
/// **To implement it**, run the conformance suite of `ferrow-testkit`. A transport that is dropped
/// ends its peers' connections, and not as if they had been closed. One that carries the cache
/// reports its peers as [authenticated](PeerInfo::authenticated). Any method that a later release
/// adds will have a default.
pub trait Transport: Send {
    /// Starts to take requests at `address`, and returns the address as bound: port 0 becomes
    /// the port chosen. A transport may listen at several. As a step of setting up, this one call
    /// may block for a moment, such as to resolve a name.
    ///
    /// # Errors
    /// [`Error::AddressInUse`], [`Error::SecretRequired`], [`Error::UnsupportedScheme`].
    fn listen(&mut self, address: &Address) -> Result<Address, Error>;

    /// Starts a new connection. [`Event::Connected`] or [`Event::Ended`] follows. Sends made
    /// meanwhile are queued.
    ///
    /// # Errors
    /// Only for what can be told at once, such as [`Error::UnsupportedScheme`], or
    /// [`Error::Limit`] for a payload over [`ConnectOptions::MAX_PAYLOAD_BYTES`].
    fn connect(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<ConnectionId, Error>;

    /// Returns the one shared connection to the peer at `address`, and starts it if there is
    /// none. Connections made by [`connect`](Self::connect) are private, and never returned.
    ///
    /// A peer is a transport, not an address. When a new dial reaches a peer that already has a
    /// shared connection, because it dialled first or goes by two names, [`Event::Merged`]
    /// follows. Asking for a peer accepts that peer's own request. When the peer is this very
    /// transport, what is sent on the connection arrives on it.
    ///
    /// # Errors
    /// As for `connect`.
    fn peer(&mut self, address: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error>;

    /// Opens a [requested](Event::Requested) connection, if it is not open yet.
    ///
    /// # Errors
    /// [`Error::UnknownConnection`] when the request has expired.
    fn accept(&mut self, connection: ConnectionId) -> Result<(), Error>;

    /// Turns down a [requested](Event::Requested) connection, and tells the peer why. Both sides
    /// then get [`Event::Ended`].
    ///
    /// # Errors
    /// [`Error::UnknownConnection`] when the request has expired.
    fn reject(&mut self, connection: ConnectionId, reason: &str) -> Result<(), Error>;

    /// Copies `message` into the queue, behind those already sent on `connection`. It leaves with
    /// its neighbours, at the latest on the next [`flush`](Self::flush) or `poll`.
    ///
    /// With a `token`, its outcome comes as [`Event::Completed`]. Without one it costs no event,
    /// and its outcome follows from the counts in [`Event::Ended`].
    ///
    /// # Errors
    /// [`SendError::Full`] when the peer is behind; try again after [`Event::Writable`].
    /// [`SendError::Closed`] once either side has begun to close.
    fn send(
        &mut self,
        connection: ConnectionId,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError>;

    /// Like [`send`](Self::send), but holds a reference to a large payload instead of copying
    /// it, until the send has its outcome. It also passes the message's descriptors, once the
    /// connection is open.
    ///
    /// # Errors
    /// As for `send`.
    fn send_owned(
        &mut self,
        connection: ConnectionId,
        message: &Message,
        token: Option<Token>,
    ) -> Result<(), SendError>;

    /// Lends a buffer of `bytes`, to fill and then pass to [`send_owned`](Self::send_owned) as a
    /// payload, on any number of connections. It never waits.
    ///
    /// Shared memory hands a loan of 16 KiB or more to a peer of the same user without copying it.
    /// Wherever that cannot be done, the payload travels as any other does.
    ///
    /// # Errors
    /// [`Error::Limit`] when the memory cannot be had.
    fn loan(&mut self, bytes: usize) -> Result<Loan, Error> {
        Loan::private(bytes)
    }

    /// Has the peer's [loans](Self::loan) delivered [where they lie](Message::is_in_place) from
    /// now on, or copied again, as they are at first. Other messages come as before.
    ///
    /// The sender can still write those pages. So this trusts it, a process of the same user, to
    /// use this library and not to change what it has sent.
    ///
    /// # Errors
    /// [`Error::UnknownConnection`].
    fn set_in_place(&mut self, connection: ConnectionId, _in_place: bool) -> Result<(), Error> {
        self.counters(connection).map(drop).ok_or(Error::UnknownConnection(connection))
    }

    /// Moves what has arrived of the connection's next payload to its place in `buffer`, so that a
    /// long one needs no buffer of the transport's. Returns the range that is still missing, or
    /// `0..0` if it knows of no such payload. The default never does.
    ///
    /// Call it with the same buffer between polls, once their events are handled. The next
    /// [`Event::Message`] brings the rest, and [`Message::copy_into`] completes the buffer.
    ///
    /// # Errors
    /// [`Error::BufferTooSmall`], which moves nothing, and [`Error::UnknownConnection`].
    fn receive_into(
        &mut self,
        connection: ConnectionId,
        _buffer: &mut [u8],
    ) -> Result<Range<usize>, Error> {
        self.counters(connection).map(|_| 0..0).ok_or(Error::UnknownConnection(connection))
    }

    /// Writes what is queued, as far as it goes without blocking.
    fn flush(&mut self);

    /// Applies or lifts back-pressure. While paused, the peer gets no new credit: what it had
    /// credit for still arrives, and heartbeats and acknowledgements go on.
    ///
    /// # Errors
    /// [`Error::UnknownConnection`].
    fn set_paused(&mut self, connection: ConnectionId, paused: bool) -> Result<(), Error>;

    /// Takes no more sends, delivers those queued, and then ends the connection. Messages still
    /// arrive until [`Event::Ended`], which comes within `timeout`. Zero gives up at once.
    ///
    /// # Errors
    /// [`Error::UnknownConnection`].
    fn close(&mut self, connection: ConnectionId, timeout: Duration) -> Result<(), Error>;

    /// Does a bounded amount of work, and appends what happened to `events`. With the same
    /// vector each time, a steady flow of messages allocates nothing.
    fn poll(&mut self, events: &mut Vec<Event>);

    /// Says whether the owner may sleep. The answer holds until the next call that takes
    /// `&mut self`.
    fn prepare_wait(&mut self) -> Wait;

    /// What is known of the other side. It is complete from [`Event::Requested`] or
    /// [`Event::Connected`] on, and `None` once the connection has ended.
    fn peer_info(&self, connection: ConnectionId) -> Option<PeerInfo>;

    /// The connection's running totals, or `None` once it has ended.
    fn counters(&self, connection: ConnectionId) -> Option<Counters>;

    /// One-sided access to peers' memory, if the transport offers it. All of Ferrow's do.
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }
}

/// What the owner of a [`Transport`] does when it has nothing else to do.
///
/// Any event loop can wait for the descriptor. Without one, use the `Sleeper` of `ferrow-runtime`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// There is work now.
    PollAgain,
    /// Poll again once `descriptor` is readable, or at `deadline`.
    Sleep {
        /// The same for the transport's whole life. Level- and edge-triggered waits both work.
        descriptor: RawFd,
        /// When the next timer is due, if there is one.
        deadline: Option<Instant>,
    },
    /// Nothing will signal new work. Poll as often as latency is worth.
    NoDescriptor {
        /// When the next timer is due, if there is one.
        deadline: Option<Instant>,
    },
}

impl Wait {
    /// The same, but over by `deadline` at the latest. This is how a transport adds its own timers
    /// to those of one that it wraps.
    pub fn until(mut self, deadline: Option<Instant>) -> Self {
        if let Self::Sleep { deadline: own, .. } | Self::NoDescriptor { deadline: own } = &mut self
        {
            *own = earliest(*own, deadline);
        }
        self
    }
}

/// Makes transports, for code that needs a fresh one later, such as after a fork.
pub trait TransportFactory: Send + Sync {
    /// A new transport, with no listeners and no connections.
    ///
    /// # Errors
    /// When the system lacks the resources, or a setting is out of range.
    fn create(&self) -> Result<Box<dyn Transport>, Error>;
}

impl<F> TransportFactory for F
where
    F: Fn() -> Result<Box<dyn Transport>, Error> + Send + Sync,
{
    fn create(&self) -> Result<Box<dyn Transport>, Error> {
        self()
    }
}
