use std::io;

use crate::{Address, ConnectionId};

/// Why a transport refused a call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The transport does not serve this kind of address.
    #[error("cannot use {address}: the schemes served are {served}")]
    UnsupportedScheme {
        /// The address given.
        address: Address,
        /// The schemes that would work.
        served: String,
    },
    /// Something live already listens there.
    #[error("cannot listen on {0}: the address is in use; another server is already running there")]
    AddressInUse(Address),
    /// Listening there would let in anyone who can reach this machine.
    #[error("cannot listen on {0} without a shared secret: other machines can reach it")]
    SecretRequired(Address),
    /// The connection has ended, or never was.
    #[error("connection {0} does not exist, or has ended")]
    UnknownConnection(ConnectionId),
    /// Only a connection that the other side asked for can be accepted or rejected.
    #[error("connection {0} is not waiting to be accepted")]
    NotRequested(ConnectionId),
    /// A stated limit was passed, or a setting is out of range.
    #[error("{0}")]
    Limit(String),
    /// The transport belongs to the parent of this forked process.
    #[error("this transport was inherited across a fork; make a new one in the child")]
    Forked,
    /// The system refused.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done, as in "listen on tcp://127.0.0.1:80".
        action: String,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    /// The system refused `action`, a phrase that can follow "cannot".
    pub fn io(action: impl Into<String>, cause: io::Error) -> Self {
        Self::Io { action: action.into(), cause }
    }
}

/// Why a message was not queued. Nothing of it was sent, and its token will not come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// The peer is behind. Try again after [`Event::Writable`](crate::Event::Writable).
    #[error("the send queue is full")]
    Full,
    /// A part of the message is over this side's limit, or the peer's.
    #[error("the message's {part} is too large: {size}, where the limit is {limit}")]
    TooLarge {
        /// Which part, with its unit, in words for a person.
        part: &'static str,
        /// Its size.
        size: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// The message carries descriptors, which this connection cannot pass.
    #[error("this connection cannot pass descriptors")]
    CannotPassDescriptors,
    /// The connection is closing, has ended, or never was.
    #[error("the connection is closed")]
    Closed,
}
