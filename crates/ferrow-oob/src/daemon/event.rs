//! The events of a daemon.

use crate::protocol::PeerState;

/// What a running daemon reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DaemonEvent {
    /// A rank connected, left or exited.
    #[non_exhaustive]
    Changed {
        /// The rank.
        rank: u32,
        /// Its new state.
        state: PeerState,
    },
    /// A rank is about to close its connections to the others, and leave.
    #[non_exhaustive]
    Leaving {
        /// The rank.
        rank: u32,
    },
    /// A rank died. The other ranks have been told.
    #[non_exhaustive]
    CommunicationFailed {
        /// The rank.
        rank: u32,
        /// What happened to it, as in "was killed by SIGKILL".
        how: String,
    },
    /// Another daemon is linked.
    #[non_exhaustive]
    Linked {
        /// The ranks that it serves.
        ranks: std::ops::Range<u32>,
    },
    /// A link could not be made.
    #[non_exhaustive]
    LinkFailed {
        /// Why.
        reason: String,
    },
    /// A caller was refused or cut off.
    #[non_exhaustive]
    TurnedAway {
        /// Why.
        reason: String,
    },
}
