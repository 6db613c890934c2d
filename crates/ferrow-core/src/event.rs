use std::fmt;

use bytes::Bytes;

use crate::address::Address;
use crate::connection::ConnectionId;
use crate::message::{Message, Token};
use crate::rma::{RegionHandle, RmaError};

/// What became of one send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The peer's transport has the message.
    Acknowledged,
    /// The peer cannot have the message. Sending it again cannot repeat it.
    NotSent,
    /// The message left, but the peer was lost before it answered.
    Unknown,
}

/// What became of all the sends on a connection.
///
/// On a reliable connection the first `acknowledged` sends arrived, the next `unknown` may have,
/// and the last `not_sent` did not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcomes {
    /// Sends that ended as [`Outcome::Acknowledged`].
    pub acknowledged: u64,
    /// Sends that ended as [`Outcome::Unknown`].
    pub unknown: u64,
    /// Sends that ended as [`Outcome::NotSent`].
    pub not_sent: u64,
}

impl Outcomes {
    /// Whether every send was acknowledged.
    pub fn all_acknowledged(&self) -> bool {
        self.unknown == 0 && self.not_sent == 0
    }
}

impl fmt::Display for Outcomes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { acknowledged, unknown, not_sent } = self;
        write!(f, "{acknowledged} acknowledged, {unknown} unknown, {not_sent} not sent")
    }
}

/// Why a connection ended, or never opened. Text from a peer has its control characters escaped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EndReason {
    /// This side closed it, in order, or rejected it.
    #[error("the connection was closed")]
    Closed,
    /// The peer closed it, in order. Everything that the peer sent has been delivered.
    #[error("the peer closed the connection")]
    PeerClosed,
    /// This side closed it, and the deadline passed first.
    #[error("the connection was closed before the peer had answered")]
    Aborted,
    /// The peer gave it up without flushing, for the reason given.
    #[error("the peer gave up the connection: {0}")]
    PeerAborted(String),
    /// Nothing listens at the address, or it cannot be reached.
    #[error("{0}")]
    Refused(String),
    /// The peer turned the request down, for the reason given.
    #[error("the peer rejected the connection: {0}")]
    Rejected(String),
    /// One side lacks the other's secret, or is not a user whom the other admits.
    #[error("authentication failed: {0}")]
    Unauthorized(String),
    /// The request was neither accepted nor rejected in time.
    #[error("the connection was not accepted in time")]
    TimedOut,
    /// The peer fell silent, and did not come back in time.
    #[error("the peer fell silent and its keepalive lapsed")]
    KeepaliveLapsed,
    /// Another run of the peer answered, which knows nothing of this connection.
    #[error("the peer restarted")]
    PeerRestarted,
    /// The path to the peer broke, and could not be restored.
    #[error("the peer was lost: {0}")]
    PeerLost(String),
    /// The peer broke the protocol, or speaks another.
    #[error("protocol error: {0}")]
    Protocol(String),
    /// This side could not go on, for the reason given.
    #[error("the endpoint failed: {0}")]
    EndpointFailed(String),
}

/// Something that happened, as reported by [`Transport::poll`](crate::Transport::poll).
///
/// A connection's last event is exactly one `Ended` or `Merged`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A peer asks to connect. Accept or reject it; a request that is ignored expires.
    Requested {
        /// The connection that accepting would open.
        connection: ConnectionId,
        /// What the peer gave to `connect`.
        payload: Bytes,
    },
    /// The connection is open. Both sides get this, before any message.
    Connected {
        /// The connection.
        connection: ConnectionId,
    },
    /// A [`peer`](crate::Transport::peer) call led to a peer that already had a connection.
    /// What was queued has moved there, and the old id now stands for it.
    Merged {
        /// The id that `peer` returned.
        connection: ConnectionId,
        /// The id under which events come from now on.
        into: ConnectionId,
    },
    /// A message arrived.
    Message {
        /// Where it arrived.
        connection: ConnectionId,
        /// A view into a pooled buffer, which is reused once every view of it is dropped.
        message: Message,
    },
    /// A send that carried a token has its outcome.
    Completed {
        /// Where it was sent.
        connection: ConnectionId,
        /// The caller's name for it.
        token: Token,
        /// What became of it.
        outcome: Outcome,
    },
    /// A [transfer](crate::Rma::transfer) is over. If it worked, its notice has been delivered.
    Transferred {
        /// Where it was started.
        connection: ConnectionId,
        /// The caller's name for it.
        token: Token,
        /// What a read brought. A write brings no bytes.
        result: Result<Bytes, RmaError>,
    },
    /// No peer reaches a [deregistered](crate::Rma::deregister) region any more.
    Deregistered {
        /// The region.
        region: RegionHandle,
    },
    /// A connection that answered [`SendError::Full`](crate::SendError::Full) or
    /// [`RmaError::Full`] has room again, for one of them.
    Writable {
        /// The connection.
        connection: ConnectionId,
    },
    /// The connection is over, and its id is stale.
    Ended {
        /// The connection.
        connection: ConnectionId,
        /// Why.
        reason: EndReason,
        /// What became of its sends.
        outcomes: Outcomes,
    },
    /// A caller was shut out before it got as far as a request. It is worth a log line.
    TurnedAway {
        /// Where it came from.
        from: Address,
        /// Why.
        reason: EndReason,
    },
    /// The whole transport has failed. Every connection has ended, and it will make no more.
    EndpointFailed {
        /// Why.
        reason: String,
    },
}
