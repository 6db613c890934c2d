//! What the protocol needs from below: byte streams, a clock and, where a network has them,
//! packets and RMA.

mod direct;
mod packets;

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use ferrow_core::{Address, Error, Loan, Wait};

pub use self::direct::{DirectAccess, DirectRequestId, RemoteKey};
pub use self::packets::{Packet, PacketChannel, Receipt};

/// A [`Network`]'s name for one byte stream. It is never used for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub u64);

impl StreamId {
    /// A network that can be another's guest sets this bit in all its ids, and its host in none.
    pub const GUEST_BIT: u64 = 1 << 31;

    /// Whether it has the [`GUEST_BIT`](Self::GUEST_BIT).
    #[inline]
    pub fn is_guest(self) -> bool {
        self.0 & Self::GUEST_BIT != 0
    }
}

/// Where a read puts its bytes: appended to each buffer in turn, up to the number given with it.
/// Each buffer has the capacity for that.
pub type ReadBuffers<'a> = [(&'a mut BytesMut, usize); 2];

/// Who is at the other end of a stream, as far as the network can tell.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Anybody. The peer proves the secret, if there is one, and a broken stream is resumed.
    Remote,
    /// A process that the network vouches for, as the kernel does for one of this user. No secret
    /// is asked for, and the end of the stream is final.
    Local {
        /// Whether descriptors can travel with the bytes.
        passes_descriptors: bool,
    },
    /// A process that is not admitted, for the reason given.
    Untrusted(String),
}

/// What a [`Network`] reports.
#[derive(Debug)]
#[non_exhaustive]
pub enum StreamEvent {
    /// A listener has a new stream.
    Accepted {
        /// The stream.
        stream: StreamId,
        /// Where it came from.
        from: Address,
        /// Who is there.
        origin: Origin,
    },
    /// A dial succeeded.
    Connected {
        /// The stream.
        stream: StreamId,
        /// Who is there.
        origin: Origin,
    },
    /// A dial failed, or what [`Network::admit`] began. `ConnectionReset`, `TimedOut` and `WouldBlock` invite another try.
    Failed {
        /// The stream, which still has to be closed.
        stream: StreamId,
        /// Why.
        cause: io::Error,
    },
    /// A read may get bytes, the end of the stream or an error. This is repeated on every poll
    /// for as long as it holds.
    Readable(StreamId),
    /// A stream whose write answered `WouldBlock` has room.
    Writable(StreamId),
    /// A read or write of [`DirectAccess`] is over.
    Transferred {
        /// The stream.
        stream: StreamId,
        /// What it was started under.
        ticket: DirectRequestId,
        /// All that a read asked for. A write brings no bytes.
        result: io::Result<Bytes>,
    },
    /// Nothing can touch a region through the [withdrawn](DirectAccess::withdraw) window.
    Withdrawn(DirectRequestId),
}

/// Byte streams and a clock: all that a [`StreamTransport`](crate::StreamTransport) needs of the
/// world. No call blocks.
pub trait Network: Send {
    /// The time, which never goes back.
    fn now(&self) -> Instant;

    /// Starts to accept streams at `address`, and returns the address as bound.
    ///
    /// # Errors
    /// As [`Transport::listen`](ferrow_core::Transport::listen).
    fn listen(&mut self, address: &Address) -> Result<Address, Error>;

    /// Starts a stream to `address`. [`StreamEvent::Connected`] or `Failed` follows.
    ///
    /// # Errors
    /// [`Error::UnsupportedScheme`].
    fn dial(&mut self, address: &Address) -> Result<StreamId, Error>;

    /// Reads once, and returns the bytes appended. Zero is the end of the stream.
    ///
    /// # Errors
    /// `WouldBlock` when there is nothing yet. Any other error is final, and `InvalidData`
    /// says that the peer is at fault.
    fn read(
        &mut self,
        stream: StreamId,
        buffers: ReadBuffers<'_>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<usize>;

    /// Stops reporting `stream` as readable for the bytes that it has now, or starts again. Says
    /// whether the network can do that, in which case it also has [`read_into`](Self::read_into).
    fn put_off(&mut self, _stream: StreamId, _is_put_off: bool) -> bool {
        false
    }

    /// Like [`read`](Self::read), where the first bytes go to `first`.
    fn read_into(
        &mut self,
        _stream: StreamId,
        _first: &mut [u8],
        _rest: (&mut BytesMut, usize),
    ) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }

    /// Writes at least one byte of `parts`, with `descriptors` attached to the first, and returns
    /// how many went.
    ///
    /// # Errors
    /// `WouldBlock` when there is no room. After any other error, reads give what had already
    /// arrived and then the end of the stream.
    fn write(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        descriptors: &[OwnedFd],
    ) -> io::Result<usize>;

    /// Says that the peer has proved the secret, or that none is asked for. Each side has then read
    /// all that the other wrote before its own call, so a network may carry the rest on a path that
    /// it keeps from strangers. If that does not open, [`StreamEvent::Failed`] follows.
    ///
    /// The connection of an `encrypted` stream will use neither a channel nor direct access.
    fn admit(&mut self, _stream: StreamId, _encrypted: bool) {}

    /// What is mixed into the keys of each handshake. Only a simulation should give none.
    fn fresh_randomness(&self) -> Option<ferrow_core::Secret> {
        ferrow_core::Secret::random().ok()
    }

    /// The id of the user at the other end, if the network can tell.
    fn peer_user(&mut self, _stream: StreamId) -> Option<u32> {
        None
    }

    /// Lets other networks on this machine see, for as long as this one exists, that the transport
    /// called `name` is running. It is called before each remote handshake, with the same name.
    fn announce(&mut self, _name: u128) {}

    /// Whether the transport that [announced](Self::announce) `name` is running on this machine,
    /// if that can be told. A neighbour that has died is then not waited for.
    fn is_present(&mut self, _name: u128) -> Option<bool> {
        None
    }

    /// The channel that takes over from `stream` once its handshake is done, if it has one. It must
    /// be there by then, on both sides.
    #[inline]
    fn channel(&mut self, _stream: StreamId) -> Option<&mut dyn PacketChannel> {
        None
    }

    /// While channels are in use: whether this poll may leave out [`poll`](Self::poll), the clock
    /// and the timers, because they were looked at a few microseconds ago.
    #[inline]
    fn may_skip_poll(&mut self) -> bool {
        false
    }

    /// A buffer that this network's channels can [lend](PacketChannel::lend), if it has one.
    fn loan(&mut self, _bytes: usize) -> Option<Loan> {
        None
    }

    /// Ends the stream, or the dial. Bytes already written still go.
    fn close(&mut self, stream: StreamId);

    /// Appends what has happened to `events`. `now` is a reading of [`now`](Self::now).
    ///
    /// # Errors
    /// Only when the whole network is unusable.
    fn poll(&mut self, now: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()>;

    /// As [`Transport::prepare_wait`](ferrow_core::Transport::prepare_wait).
    fn prepare_wait(&mut self) -> Wait;

    /// The network's own RMA, if it has any. Once it has, it keeps it.
    fn direct_access(&mut self) -> Option<&mut dyn DirectAccess> {
        None
    }

    /// Whether that RMA reaches the peer of `stream`.
    fn has_direct_access(&mut self, _stream: StreamId) -> bool {
        self.direct_access().is_some()
    }
}

/// Serves [`Network::listen`] on IP: calls `bind` with each of the `resolved` addresses of
/// `address` until one works. Unless `beyond_loopback`, they must be loopback addresses.
///
/// # Errors
/// As for `listen`.
pub fn listen_on_first<T>(
    address: &Address,
    resolved: io::Result<Vec<SocketAddr>>,
    beyond_loopback: bool,
    mut bind: impl FnMut(SocketAddr) -> io::Result<T>,
) -> Result<T, Error> {
    let mut failure = io::Error::other("the name has no address");
    for candidate in resolved.map_err(|cause| Error::listen(address, cause))? {
        if !beyond_loopback && !candidate.ip().to_canonical().is_loopback() {
            return Err(Error::SecretRequired(address.clone()));
        }
        match bind(candidate) {
            Ok(listener) => return Ok(listener),
            Err(cause) => failure = cause,
        }
        // On another address it would be a second server under the same name.
        if failure.kind() == io::ErrorKind::AddrInUse {
            break;
        }
    }
    Err(Error::listen(address, failure))
}
