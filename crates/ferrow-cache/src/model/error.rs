use std::io;
use std::path::PathBuf;
use std::time::Duration;

use ferrow_core::{Address, EndReason};

use crate::model::human::{count, size};
use crate::{Decline, Key, Layout};

/// Why a call failed. Names, and text from the server, have their control characters escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No server let this client in.
    #[error("cannot connect to a cache server at {address}: {}", cause(.address, .reason))]
    #[non_exhaustive]
    Connect {
        /// Where it was sought.
        address: Address,
        /// What happened.
        reason: EndReason,
    },
    /// The connection is over. The next call connects again, and local caches stay readable.
    #[error("lost the cache server at {address}: {reason}")]
    #[non_exhaustive]
    Disconnected {
        /// Where it was.
        address: Address,
        /// What happened.
        reason: EndReason,
    },
    /// The server is connected, and silent.
    #[error("the cache server at {address} did not answer within {timeout:?}")]
    #[non_exhaustive]
    TimedOut {
        /// Where it is.
        address: Address,
        /// How long it had.
        timeout: Duration,
    },
    /// The caller broke off a wait, as Python does on Ctrl-C.
    #[error("the wait for the cache server was interrupted")]
    #[doc(hidden)]
    Interrupted,
    /// The loader belongs to the parent of this forked process.
    #[error("this load was inherited across a fork")]
    Forked,
    /// The server has no session of that name.
    #[error("there is no session named {0:?}")]
    NoSuchSession(String),
    /// The server has no such cache.
    #[error("there is no cache named {0}")]
    NoSuchCache(Key),
    /// The key has no fingerprint, and several caches have its name.
    #[error("several caches are named {key}, with fingerprints such as {fingerprints:?}")]
    #[non_exhaustive]
    Ambiguous {
        /// What was asked for.
        key: Key,
        /// The first few.
        fingerprints: Vec<String>,
    },
    /// The cache has no row with that id.
    #[error("the cache {key} has no row {id}")]
    NoSuchRow {
        /// The cache.
        key: Key,
        /// The first id that was missing.
        id: u64,
    },
    /// A row is not of the layout that it was asked for with.
    #[error("the row {id} of {key} has another layout: {layout}")]
    #[non_exhaustive]
    OtherLayout {
        /// The cache.
        key: Key,
        /// The first such row.
        id: u64,
        /// The layout that it has.
        layout: Layout,
    },
    /// Some rows of a pool's cache are on a member that cannot give them.
    #[error("the cache {key} is not whole: {problem}")]
    #[non_exhaustive]
    Incomplete {
        /// The cache.
        key: Key,
        /// Which member, and why.
        problem: String,
    },
    /// A member of a pool has a cache that was made there alone, under the key of another.
    #[error("the server at {address} has a cache of its own named {key}, apart from the pool's")]
    #[non_exhaustive]
    OwnCache {
        /// The key of both.
        key: Key,
        /// The member.
        address: Address,
    },
    /// The cache exists already.
    #[error("a cache named {0} is already loaded or loading")]
    NameTaken(Key),
    /// The cache is not whole yet.
    #[error("the cache {0} is still loading")]
    StillLoading(Key),
    /// The cache was dropped while this handle was using it, or its load was given up.
    #[error("the cache {0} was dropped")]
    Dropped(Key),
    /// The call is for the other kind of cache.
    #[error("the cache {key} {}", kind(*.assigns_ids))]
    #[non_exhaustive]
    WrongKind {
        /// The cache.
        key: Key,
        /// Whether it is of the kind whose ids the server assigns.
        assigns_ids: bool,
    },
    /// Only the holder of a load's cookie may add to it or end it.
    #[error("the cookie is not that of a load of {0} in progress")]
    WrongCookie(Key),
    /// The cache demands to spill.
    #[error("cannot create {0}: it must spill to disk, and the server has no spill directory")]
    NoSpillDirectory(Key),
    /// The server has no room for another cache.
    #[error("cannot create {key}: {reason}{}", holders(.largest))]
    #[non_exhaustive]
    NoRoom {
        /// The cache.
        key: Key,
        /// What is short.
        reason: Decline,
        /// The few caches that hold the most of it, each with its bytes.
        largest: Vec<(Key, u64)>,
    },
    /// A row of a load was declined, so none of its rows is kept.
    #[error("cannot load {key}: {reason} after {} rows", count(*.rows))]
    #[non_exhaustive]
    Declined {
        /// The cache.
        key: Key,
        /// Why.
        reason: Decline,
        /// How many rows had fitted.
        rows: u64,
    },
    /// The id has a row already, which differs. The first one stays.
    #[error("the cache {key} already has a row {id}, with other bytes")]
    #[non_exhaustive]
    Conflict {
        /// The cache.
        key: Key,
        /// The row.
        id: u64,
    },
    /// A row, or a second schema, contradicts the cache's schema.
    #[error("the schema of {key} is contradicted: {problem}")]
    #[non_exhaustive]
    SchemaMismatch {
        /// The cache.
        key: Key,
        /// How.
        problem: String,
    },
    /// The bytes in the staging block were not those that had been sent. None was stored.
    #[error("the staging block changed while the server read it")]
    StagingChanged,
    /// The server could not make something durable.
    #[error("the cache server's disk failed: {0}")]
    Disk(String),
    /// A server cannot use its spill directory.
    #[error("cannot use the spill directory {path:?}: {cause}")]
    #[non_exhaustive]
    SpillDirectory {
        /// The directory.
        path: PathBuf,
        /// Why. It is `ResourceBusy` when another server has it, and `Unsupported` for a newer
        /// format.
        cause: io::Error,
    },
    /// The directory for local sockets is not safe to use.
    #[error("cannot keep sockets in {path:?}: {cause}")]
    #[non_exhaustive]
    SocketDirectory {
        /// The directory.
        path: PathBuf,
        /// Why.
        cause: io::Error,
    },
    /// The rows do not fit in the caller's buffer.
    #[error("the rows take {needed_bytes} bytes, but the buffer holds {buffer_bytes}")]
    #[non_exhaustive]
    BufferTooSmall {
        /// What would have been enough.
        needed_bytes: usize,
        /// What was given.
        buffer_bytes: usize,
    },
    /// The reader given to [`push_from`](crate::Loader::push_from) failed, or ended early.
    #[error("cannot read row {row}: {cause}")]
    #[non_exhaustive]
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
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: String,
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
            Self::Disconnected { .. } => "try again once the server is back",
            Self::NoSuchSession(_) => "create the session first, or list the sessions",
            Self::NoSuchCache(_) => "list the caches to see their names",
            Self::Ambiguous { .. } => "give the fingerprint too",
            Self::Incomplete { .. } => {
                "bring that member back, or drop the cache and make it again"
            }
            Self::OwnCache { .. } => "drop it on that server alone, or choose another name",
            Self::NameTaken(_) => "drop that cache first, or choose another name",
            Self::StillLoading(_) => "try again once the load has finished",
            Self::NoSpillDirectory(_) => "give the server a spill directory",
            Self::NoRoom { .. } | Self::Declined { .. } => {
                "drop another cache, or give the server more room"
            }
            Self::Conflict { .. } => "give each pipeline a fingerprint of its own",
            Self::SocketDirectory { .. } => "set FERROW_DIR to a directory of your own",
            _ => return None,
        })
    }

    pub(crate) fn io(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action: action.into(), cause }
    }
}

/// A transport's reason may name the address too.
fn cause(address: &Address, reason: &EndReason) -> String {
    let reason = reason.to_string();
    reason.split_once(&format!("{address}: ")).map_or(&*reason, |(_, cause)| cause).into()
}

fn kind(assigns_ids: bool) -> &'static str {
    if assigns_ids { "takes rows only from its load" } else { "takes rows by id, not from a load" }
}

fn holders(largest: &[(Key, u64)]) -> String {
    let each: Vec<_> =
        largest.iter().map(|(key, held)| format!("{key}, {}", size(*held))).collect();
    if each.is_empty() {
        String::new()
    } else {
        format!("; to make room, drop {}", each.join(", or "))
    }
}
