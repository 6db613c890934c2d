use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use crate::address::Address;

/// Names one connection of one transport. It carries a generation, so the id of a connection
/// that has ended never names a later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(u64);

impl ConnectionId {
    /// Wraps a number that a transport chose.
    pub const fn from_raw(raw: u64) -> Self {
        Self(raw)
    }

    /// The number that the transport chose.
    pub const fn raw(self) -> u64 {
        self.0
    }
}

impl fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// The least that a connection promises. A transport may give more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// Every message arrives once, in order.
    #[default]
    ReliableOrdered,
    /// Every message arrives once.
    ReliableUnordered,
    /// A message arrives whole, at most once. Nothing is replayed, and a send that finds the
    /// queue full is dropped instead of refused.
    Unreliable,
}

/// How to [`connect`](crate::Transport::connect).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// Shown to the other side before it accepts or rejects. Empty by default.
    pub payload: Bytes,
    /// How long the other side has to accept. Ten seconds by default.
    pub timeout: Duration,
    /// [`Class::ReliableOrdered`] by default.
    pub class: Class,
    /// Whether to keep trying until the timeout while nothing listens. Off by default.
    pub wait_for_listener: bool,
    /// How long this side may put off work, to do less of it. It is zero by default, and counts for
    /// at most a third of the keepalive.
    ///
    /// An acknowledgement then waits that long for a message to ride on. And for that long after each
    /// [`receive_into`](crate::Transport::receive_into), a long payload on unencrypted TCP stays in
    /// the socket, so that the kernel copies it straight to the caller's buffer. A call with an empty
    /// buffer ends that time.
    pub slack: Duration,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            payload: Bytes::new(),
            timeout: Duration::from_secs(10),
            class: Class::default(),
            wait_for_listener: false,
            slack: Duration::ZERO,
        }
    }
}

impl ConnectOptions {
    /// The longest payload, in bytes.
    pub const MAX_PAYLOAD_BYTES: usize = 16 << 10;

    /// Sets [`payload`](Self::payload).
    pub fn with_payload(self, payload: impl Into<Bytes>) -> Self {
        Self { payload: payload.into(), ..self }
    }

    /// Sets [`timeout`](Self::timeout).
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets [`class`](Self::class).
    pub fn with_class(self, class: Class) -> Self {
        Self { class, ..self }
    }

    /// Sets [`slack`](Self::slack).
    pub fn with_slack(self, slack: Duration) -> Self {
        Self { slack, ..self }
    }

    /// Turns on [`wait_for_listener`](Self::wait_for_listener).
    pub fn waiting_for_listener(self) -> Self {
        Self { wait_for_listener: true, ..self }
    }
}

/// What is known of the other side of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerInfo {
    /// The address that was dialled, or the one that the peer came from.
    pub address: Address,
    /// The class that the connecting side asked for.
    pub class: Class,
    /// Whether the peer proved the shared secret, or the kernel vouched for its user.
    pub authenticated: bool,
    /// The id of the peer's user, where the kernel tells it, as on `unix://` and `shm://`.
    pub user: Option<u32>,
    /// Whether what passes is encrypted, and cannot be altered unnoticed. A connection within the
    /// machine's kernel, as on `unix://`, needs none of that.
    pub encrypted: bool,
    /// Whether messages may carry [descriptors](crate::Message::with_descriptors).
    pub passes_descriptors: bool,
    /// Whether this is the one connection that [`peer`](crate::Transport::peer) returns.
    pub shared: bool,
    /// Whether [RMA](crate::Rma) is the network's own, and not emulated with messages.
    pub direct_rma: bool,
}

impl PeerInfo {
    /// A peer at `address` of which nothing else is known yet.
    pub fn new(address: Address) -> Self {
        Self {
            address,
            class: Class::default(),
            authenticated: false,
            user: None,
            encrypted: false,
            passes_descriptors: false,
            shared: false,
            direct_rma: false,
        }
    }
}

/// A connection's running totals. Bytes include message headers, and no replays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Sends that the transport took.
    pub messages_sent: u64,
    /// Sends that the peer's transport is known to have.
    pub messages_acknowledged: u64,
    /// Messages delivered here.
    pub messages_received: u64,
    /// Bytes written at least once.
    pub bytes_sent: u64,
    /// Bytes received.
    pub bytes_received: u64,
    /// Whether bytes may be waiting for a [`receive_into`](crate::Transport::receive_into), as a
    /// connection's [`slack`](ConnectOptions::slack) allows.
    pub awaits_buffer: bool,
    /// Sends that have no outcome yet.
    pub queued_messages: u64,
    /// Bytes held for those sends.
    pub queued_bytes: u64,
    /// [Transfers](crate::Rma::transfer) of this side that have yet to complete.
    pub queued_transfers: u64,
    /// Times that the connection resumed on a new socket.
    pub reconnects: u64,
    /// The smoothed time from writing bytes to their acknowledgement, once there is a sample.
    pub round_trip: Option<Duration>,
}
