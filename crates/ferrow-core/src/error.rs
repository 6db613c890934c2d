use std::io;

use crate::address::Address;
use crate::connection::ConnectionId;
use crate::event::{EndReason, Outcomes};
use crate::message::SendError;
use crate::rma::RmaError;

/// Why a call on a transport, or on a handle to one, failed. A transport that is polled directly
/// reports the first four cases as events or with errors of their own.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection is over, or never opened. What it received stays readable.
    #[error("{reason}{}", losses(reason, outcomes))]
    Ended {
        /// Why.
        reason: EndReason,
        /// What became of its sends.
        outcomes: Outcomes,
    },
    /// The call's timeout passed. It had no effect, and may be made again.
    #[error("the call timed out")]
    TimedOut,
    /// The message was refused. It is never [`SendError::Full`]: a send waits for room.
    #[error(transparent)]
    Send(#[from] SendError),
    /// A region or a transfer was refused, or a transfer failed. It is never [`RmaError::Full`].
    #[error(transparent)]
    Rma(#[from] RmaError),
    /// The server answered a call with a failure, for the reason given.
    #[error("the server failed the call: {0}")]
    Failed(String),
    /// The next message does not fit the buffer that was given for it. Nothing of it is lost.
    #[error("the message's payload has {needed} bytes, and the buffer holds only {given}")]
    BufferTooSmall {
        /// The payload's length.
        needed: usize,
        /// The buffer's length.
        given: usize,
    },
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
    #[error(
        "cannot listen on {0} without a shared secret: other machines can reach it; give both sides one, which `ferrow secret` makes, or listen on 127.0.0.1"
    )]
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
    /// The transport or handle belongs to the parent of this forked process.
    #[error("this transport was inherited across a fork; make a new one in the child")]
    Forked,
    /// The system refused.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done, as in "listen on tcp://127.0.0.1:80".
        action: String,
        /// What the system said. It is also the error's [source](std::error::Error::source).
        #[source]
        cause: io::Error,
    },
}

/// An end in good order says nothing of the sends that were dropped before it.
fn losses(reason: &EndReason, outcomes: &Outcomes) -> String {
    match reason {
        EndReason::Closed | EndReason::PeerClosed if !outcomes.all_acknowledged() => {
            format!(", and not every send arrived: {outcomes}")
        }
        _ => String::new(),
    }
}

impl Error {
    /// Whether the connection was closed in good order, by either side. From a receive, this is
    /// the end of the stream.
    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Ended { reason: EndReason::Closed | EndReason::PeerClosed, .. })
    }

    /// The system refused to listen at `address`. That may be [`AddressInUse`](Self::AddressInUse).
    pub fn listen(address: &Address, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::AddrInUse => Self::AddressInUse(address.clone()),
            _ => Self::io(format!("listen on {address}"), cause),
        }
    }

    /// The system refused `action`, a phrase that can follow "cannot".
    pub fn io(action: impl Into<String>, cause: io::Error) -> Self {
        Self::Io { action: action.into(), cause }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_io_error_is_the_source_of_the_failure_that_it_caused() {
        let error = Error::io("listen", io::ErrorKind::PermissionDenied.into());
        let source = std::error::Error::source(&error).unwrap().downcast_ref::<io::Error>();
        assert_eq!(source.unwrap().kind(), io::ErrorKind::PermissionDenied);
    }
}
