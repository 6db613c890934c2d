//! One-sided access to a peer's memory.

mod atomic_bytes;
mod handle;
mod owner;
mod region;
mod transfer;

pub use self::handle::RegionHandle;
pub use self::owner::Number;
pub use self::region::{Access, Region};
pub use self::transfer::{Direction, Transfer};
use crate::connection::ConnectionId;
use crate::message::{SendError, Token};

/// Reads and writes [regions](Region) of a peer's memory, without its program taking part. The
/// peer still has to poll. Reach it through [`Transport::rma`](crate::Transport::rma).
///
/// A fabric uses the provider's own RMA. Every other transport emulates it with the same
/// behaviour, so a program written once runs on all of them.
pub trait Rma {
    /// Opens `region` to every peer that presents its [handle](Region::handle), on any connection.
    /// The transport keeps the memory alive until it is deregistered. Registering it again
    /// changes nothing.
    ///
    /// # Errors
    /// [`RmaError::Deregistering`], [`RmaError::Limit`].
    fn register(&mut self, region: &Region) -> Result<(), RmaError>;

    /// Takes the region back. Once [`Event::Deregistered`](crate::Event::Deregistered) has come,
    /// no peer reaches it through this transport, and the transport has let go of it.
    ///
    /// # Errors
    /// [`RmaError::UnknownRegion`], [`RmaError::Deregistering`].
    fn deregister(&mut self, region: RegionHandle) -> Result<(), RmaError>;

    /// Starts `transfer` on an open, reliable connection. Exactly one
    /// [`Event::Transferred`](crate::Event::Transferred) follows, before the connection ends.
    ///
    /// Transfers may take effect and complete in any order, unless they are
    /// [fenced](Transfer::fenced). Closing the connection waits for those that this side started.
    ///
    /// # Errors
    /// [`RmaError::Full`] when too much is under way; try again after
    /// [`Event::Writable`](crate::Event::Writable). After any error the token will not come back.
    fn transfer(
        &mut self,
        connection: ConnectionId,
        transfer: &Transfer,
        token: Token,
    ) -> Result<(), RmaError>;
}

/// Why a region or a transfer was refused, or a transfer did not complete.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RmaError {
    /// Too much is under way. Try again after [`Event::Writable`](crate::Event::Writable).
    #[error("too many transfers are under way")]
    Full,
    /// The connection has yet to open, is closing, or has ended.
    #[error("the connection is not open")]
    NotOpen,
    /// The connection is unreliable, or its transport has no RMA.
    #[error("this connection has no RMA: it takes a reliable one, on a transport that offers it")]
    Unsupported,
    /// The bytes are no [`RegionHandle`].
    #[error("the bytes are not a region's handle, or are one of another version")]
    MalformedHandle,
    /// No such region is registered. One that is deregistered in the middle of a write keeps what
    /// had landed by then.
    #[error("no region with this handle is registered: it was deregistered, or never was")]
    UnknownRegion,
    /// The region's [`Event::Deregistered`](crate::Event::Deregistered) has yet to come.
    #[error("the region is still being deregistered")]
    Deregistering,
    /// The range does not lie within the region. No byte was touched.
    #[error("the range does not lie within the region")]
    OutOfBounds,
    /// The region's [`Access`] does not allow it. No byte was touched.
    #[error("the region does not permit this access")]
    Denied,
    /// The region was made of [read-only](Region::read_only) memory. No byte was touched.
    #[error("the region's memory is read-only")]
    ReadOnly,
    /// The transfer's notice cannot be sent.
    #[error("the notice was refused: {0}")]
    Notice(SendError),
    /// A stated limit was passed, or the memory cannot be had.
    #[error("{0}")]
    Limit(String),
    /// The transfer was cut short, for the reason given. Any part of it may have happened, but
    /// its notice arrives only if all of it did.
    #[error("the transfer was interrupted: {0}")]
    Interrupted(String),
}
