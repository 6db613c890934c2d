use ferrow_core::{EndReason, Outcomes, RmaError, SendError};

/// Why a call on a handle failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection is over, or never opened. What it received stays readable.
    #[error("{reason}")]
    Ended {
        /// Why.
        reason: EndReason,
        /// What became of its sends.
        outcomes: Outcomes,
    },
    /// The call's timeout passed. It had no effect, and may be made again.
    #[error("the call timed out")]
    TimedOut,
    /// The handle belongs to the parent of this forked process.
    #[error("this handle was inherited across a fork; make a new endpoint in the child")]
    Forked,
    /// The message was refused. It is never [`SendError::Full`]: a send waits for room.
    #[error(transparent)]
    Send(#[from] SendError),
    /// A region or a transfer was refused, or a transfer failed. It is never [`RmaError::Full`].
    #[error(transparent)]
    Rma(#[from] RmaError),
    /// The transport refused the call.
    #[error(transparent)]
    Transport(#[from] ferrow_core::Error),
}

impl Error {
    /// Whether the connection was closed in good order, by either side. From a receive, this is
    /// the end of the stream.
    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Ended { reason: EndReason::Closed | EndReason::PeerClosed, .. })
    }
}

impl From<Error> for ferrow_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Ended { reason, outcomes } => Self::Ended { reason, outcomes },
            Error::TimedOut => Self::TimedOut,
            Error::Forked => Self::Forked,
            Error::Send(error) => error.into(),
            Error::Rma(error) => error.into(),
            Error::Transport(error) => error,
        }
    }
}
