use std::io;
use std::time::Duration;

use ferrow_core::{Address, EndReason};

/// Why a call failed. Names, and text from the server, have their control characters escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No server let this client in.
    #[error("cannot connect to a cache server at {address}: {reason}")]
    Connect {
        /// Where it was sought.
        address: Address,
        /// What happened.
        reason: EndReason,
    },
    /// The connection is over. Caches that are open locally stay readable.
    #[error("lost the cache server at {address}: {reason}")]
    Disconnected {
        /// Where it was.
        address: Address,
        /// What happened.
        reason: EndReason,
    },
    /// The server is connected, and silent.
    #[error("the cache server at {address} did not answer within {timeout:?}")]
    TimedOut {
        /// Where it is.
        address: Address,
        /// How long it had.
        timeout: Duration,
    },
    /// The client belongs to the parent of this forked process.
    #[error("this cache client was inherited across a fork")]
    Forked,
    /// The server has no cache of that name.
    #[error("there is no cache named {name:?}")]
    NoSuchCache {
        /// The name.
        name: String,
    },
    /// The cache has no row with that id.
    #[error("the cache {name:?} has no row {id}")]
    NoSuchRow {
        /// The cache.
        name: String,
        /// The first id that was missing.
        id: u64,
    },
    /// A cache of that name is loaded, or is being loaded.
    #[error("a cache named {name:?} is already loaded or loading")]
    NameTaken {
        /// The name.
        name: String,
    },
    /// The cache is not whole yet.
    #[error("the cache {name:?} is still loading")]
    StillLoading {
        /// The cache.
        name: String,
    },
    /// The cache was dropped while this handle was using it.
    #[error("the cache {name:?} was dropped")]
    Dropped {
        /// The cache.
        name: String,
    },
    /// The rows do not fit. None of them is kept.
    #[error(
        "cannot load {name:?}: the memory budget of {budget_bytes} bytes was reached after {rows} rows"
    )]
    BudgetReached {
        /// The cache.
        name: String,
        /// The server's whole budget.
        budget_bytes: u64,
        /// How many rows had fitted.
        rows: u64,
    },
    /// The rows do not fit in the caller's buffer.
    #[error("the rows take {needed_bytes} bytes, but the buffer holds {buffer_bytes}")]
    BufferTooSmall {
        /// What would have been enough.
        needed_bytes: usize,
        /// What was given.
        buffer_bytes: usize,
    },
    /// The reader given to [`push_from`](crate::Loader::push_from) failed, or ended early.
    #[error("cannot read row {row}: {cause}")]
    Source {
        /// The row that was being read.
        row: u64,
        /// What the reader said.
        cause: io::Error,
    },
    /// An argument is impossible, or over a limit.
    #[error("{0}")]
    Invalid(String),
    /// The other side sent something that makes no sense.
    #[error("cache protocol error: {0}")]
    Protocol(String),
    /// The server ran out of something other than its budget.
    #[error("the cache server failed: {0}")]
    Server(String),
    /// The system refused.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done.
        action: &'static str,
        /// What the system said.
        cause: io::Error,
    },
    /// The transport refused.
    #[error(transparent)]
    Transport(#[from] ferrow_core::Error),
}

impl Error {
    /// The way out, where there is a usual one.
    pub fn help(&self) -> Option<&'static str> {
        Some(match self {
            Self::Connect { reason: EndReason::Refused(_), .. } => {
                "start a cache server there, or check the address"
            }
            Self::Connect { reason: EndReason::Unauthorized(_), .. } => {
                "use the server's secret, or for a local socket run as the server's user"
            }
            Self::Disconnected { .. } | Self::Forked => "connect again",
            Self::NoSuchCache { .. } => "list the caches to see their names",
            Self::NameTaken { .. } => "drop that cache first, or choose another name",
            Self::StillLoading { .. } => "try again once the load has finished",
            Self::BudgetReached { .. } => "drop another cache, or give the server a larger budget",
            _ => return None,
        })
    }

    pub(crate) fn io(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, cause }
    }
}
