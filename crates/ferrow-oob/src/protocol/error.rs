use super::PeerState;

/// Why a call on the out-of-band channel failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This process has no such channel, for the reason given. It may go on without one.
    #[error("the out-of-band channel is not available: {0}")]
    NotAvailable(String),
    /// A daemon started this process, which therefore must use it, and cannot.
    #[error("cannot join the job: {0}")]
    CannotJoin(String),
    /// This process's daemon is gone, and did not shut down in order.
    #[error("lifeline lost: {0}")]
    LifelineLost(String),
    /// A rank died.
    #[error("communication failed: rank {rank} {how}")]
    #[non_exhaustive]
    CommunicationFailed {
        /// The rank.
        rank: u32,
        /// What happened to it, as in "was killed by SIGKILL".
        how: String,
    },
    /// A rank has gone, in good order, without entering the fence.
    #[error("the fence cannot complete: rank {rank} {state}")]
    #[non_exhaustive]
    FenceAbandoned {
        /// The rank.
        rank: u32,
        /// Where it is.
        state: PeerState,
    },
    /// The daemon cannot pass anything to that rank, for the reason given.
    #[error("{0}")]
    Unreachable(String),
    /// The daemon has shut down, in order.
    #[error("the job's daemon has shut down")]
    ShutDown,
    /// The call's timeout passed.
    #[error("the call timed out")]
    TimedOut,
    /// A name or a value is malformed, or past a stated limit.
    #[error("{0}")]
    Invalid(String),
    /// A transport or the system refused.
    #[error(transparent)]
    Transport(ferrow_core::Error),
}

impl From<ferrow_core::Error> for Error {
    fn from(error: ferrow_core::Error) -> Self {
        match error {
            ferrow_core::Error::TimedOut => Self::TimedOut,
            other => Self::Transport(other),
        }
    }
}

impl Error {
    pub(crate) fn io(action: impl Into<String>, cause: impl Into<std::io::Error>) -> Self {
        ferrow_core::Error::io(action, cause.into()).into()
    }
}
