//! Why a call failed, and what the caller can do about it.

use std::io;
use std::path::Path;
use std::time::Duration;

use ferrow_core::text::{count, size};
use ferrow_core::{Address, EndReason};

use super::{Decline, Key, Layout};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Names, and text from the server, have their control characters escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No server let this client in. Start one, or check the address and the secret.
    #[error("cannot connect to a cache server at {address}: {}", cause(.address, .reason))]
    #[non_exhaustive]
    Connect {
        /// The address that was dialled.
        address: Address,
        /// What happened.
        reason: EndReason,
    },
    /// The connection is over. The next call connects again, and local caches stay readable.
    #[error("lost the cache server at {address}: {reason}")]
    #[non_exhaustive]
    Disconnected {
        /// The server's address.
        address: Address,
        /// What happened.
        reason: EndReason,
    },
    /// The server is connected but did not answer. It may still carry out the request.
    #[error("the cache server at {address} did not answer within {timeout:?}")]
    #[non_exhaustive]
    TimedOut {
        /// The server's address.
        address: Address,
        /// How long the client waited.
        timeout: Duration,
    },
    /// A session, a cache or some rows are not there. Create or compute them.
    #[error(transparent)]
    NotFound(#[from] Missing),
    /// The key has no fingerprint, and several caches have its name. Give the fingerprint.
    #[error("several caches are named {key}, with fingerprints such as {fingerprints:?}")]
    #[non_exhaustive]
    Ambiguous {
        /// The key that was asked for.
        key: Key,
        /// The first few fingerprints.
        fingerprints: Vec<String>,
    },
    /// The cache cannot be read yet. [Wait](crate::Cache::wait_ready) for its load to finish.
    #[error("the cache {0} is still loading")]
    StillLoading(Key),
    /// The cache was dropped while this handle had it open, or its load failed. Open it again.
    #[error("the cache {0} was dropped")]
    Dropped(Key),
    /// The server has no room for a new cache, or for a row of a load. Nothing was kept.
    #[error("{}", full(.key, .reason, *.loaded_rows, .largest))]
    #[non_exhaustive]
    Full {
        /// The cache.
        key: Key,
        /// What ran out.
        reason: Decline,
        /// How many rows of a load had fitted, or `None` if the cache could not be created.
        loaded_rows: Option<u64>,
        /// The few caches that hold the most, each with its bytes, if dropping one would help.
        largest: Vec<(Key, u64)>,
    },
    /// The id already has a row with other bytes, which stays.
    #[error("the cache {key} already has a row {id}, with other bytes")]
    #[non_exhaustive]
    Conflict {
        /// The cache.
        key: Key,
        /// The row.
        id: u64,
    },
    /// The call does not suit this cache or server. The same call will fail again.
    #[error("{}", reason.describe(.key))]
    #[non_exhaustive]
    Rejected {
        /// The cache.
        key: Key,
        /// What does not suit it.
        reason: Rejection,
    },
    /// An argument is impossible or over a limit, or the call is not allowed here.
    #[error("{0}")]
    Invalid(String),
    /// The other side sent a malformed message, or does not know the request.
    #[error("cache protocol error: {0}")]
    Protocol(String),
    /// A system call or a read failed, in this process or in the server.
    #[error("{context}: {source}")]
    #[non_exhaustive]
    Io {
        /// What failed, as in "cannot map a cache's rows".
        context: String,
        /// The spill directory or the socket directory, if that is what cannot be used.
        directory: Option<Directory>,
        /// The cause. Its kind is `Interrupted` when [`interruptible`](crate::interruptible)
        /// ended a wait.
        source: io::Error,
    },
    /// The transport refused.
    #[error(transparent)]
    Transport(#[from] ferrow_core::Error),
}

/// What [`Error::NotFound`] did not find.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Missing {
    /// The session with this name.
    #[error("there is no session named {0:?}")]
    Session(String),
    /// The cache with this key.
    #[error("there is no cache named {0}")]
    Cache(Key),
    /// A row of this cache, by the first id that had none.
    #[error("the cache {0} has no row {1}")]
    Row(Key, u64),
    /// The part of this cache that is on a member of a pool. The text says which member, and why.
    #[error("the cache {0} is not whole: {1}")]
    Share(Key, String),
    /// A member of a pool, without which a cache cannot be created or dropped. The text says which.
    #[error("{0}")]
    Member(String),
}

/// Why a call was [rejected](Error::Rejected).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejection {
    /// The cache exists already.
    NameTaken,
    /// This member of a pool has a standalone cache under the key of the pool's.
    Standalone(Address),
    /// The call is for the other kind of cache.
    WrongKind {
        /// Whether the cache is of the kind whose ids the server assigns.
        assigns_ids: bool,
    },
    /// Only the holder of a load's cookie may add to it or end it.
    WrongCookie,
    /// The cache is another user's, or the call is for the server's owner alone. The text says which.
    NotPermitted(String),
    /// The cache must spill, and the server cannot.
    NoSpillDirectory,
    /// A row, or a second schema, contradicts the cache's schema. The text says how.
    Schema(String),
    /// The row with this id has this layout, and not the one that was asked for.
    Layout(u64, Layout),
    /// The rows do not fit in the caller's buffer.
    BufferTooSmall {
        /// What would have been enough.
        needed_bytes: usize,
        /// What was given.
        buffer_bytes: usize,
    },
}

/// A directory that could not be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Directory {
    /// The server's spill directory. The cause's kind is `ResourceBusy` when another server has
    /// it, and `Unsupported` for a newer format.
    Spill,
    /// The directory of the local server's socket.
    Socket,
}

impl Error {
    /// The way out, where there is a usual one.
    pub fn help(&self) -> Option<&'static str> {
        Some(match self {
            _ if self.is_other_version() => {
                "the server is from another release of ferrow. Run `ferrow cache stop` on its \
                 machine, and start a new one with the same spill directory, whose rows are kept. \
                 Rows that are only in memory go with it, so save those first with its own release, \
                 or leave it running and set FERROW_DIR to another directory"
            }
            Self::Connect { reason: EndReason::Refused(_), .. } => {
                "start a cache server there, or check the address"
            }
            Self::Connect { reason: EndReason::Unauthorized(_), .. } => {
                "use the server's secret, or for a local socket run as the server's user"
            }
            Self::Disconnected { .. } => "try again once the server is back",
            Self::NotFound(Missing::Session(_)) => "create the session first, or list the sessions",
            Self::NotFound(Missing::Cache(_)) => "list the caches to see their names",
            Self::NotFound(Missing::Share(..)) => {
                "bring that member back; or give it up for good, drop the cache and make it again"
            }
            Self::NotFound(Missing::Member(_)) => {
                "bring that member back. If it is gone for good, take it off the list, and drop \
                 with --give-up-lost-members"
            }
            Self::Ambiguous { .. } => "give the fingerprint too",
            Self::StillLoading(_) => "try again once the load has finished",
            Self::Full { .. } => "drop another cache, or give the server more room",
            Self::Conflict { .. } => "give each pipeline a fingerprint of its own",
            Self::Rejected { reason, key } => match reason {
                Rejection::NameTaken => "drop that cache first, or choose another name",
                Rejection::Standalone(_) => "drop it on that server alone, or choose another name",
                Rejection::NotPermitted(_) if !key.name().is_empty() => {
                    "open it to read that user's rows, or use a name or a session of your own"
                }
                Rejection::NoSpillDirectory => "give the server a spill directory",
                _ => return None,
            },
            Self::Io { directory: Some(Directory::Socket), .. } => {
                "set FERROW_DIR to a directory of your own"
            }
            _ => return None,
        })
    }

    /// Whether a server turned this client away because it speaks another version of the protocol.
    pub fn is_other_version(&self) -> bool {
        matches!(self, Self::Connect { reason: EndReason::Rejected(why) | EndReason::Protocol(why), .. }
            if why.contains("speaks version"))
    }

    /// For `map_err`: "cannot `action`", with the cause.
    pub(crate) fn io(action: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { context: format!("cannot {action}"), directory: None, source }
    }

    /// The directory at `path` cannot be used.
    pub(crate) fn directory(directory: Directory, path: &Path, source: io::Error) -> Self {
        let context = match directory {
            Directory::Spill => format!("cannot use the spill directory {path:?}"),
            Directory::Socket => format!("cannot keep sockets in {path:?}"),
        };
        Self::Io { context, directory: Some(directory), source }
    }

    /// A failure in the server, of which only the text is known.
    pub(crate) fn server(context: &str, cause: String) -> Self {
        Self::Io { context: context.into(), directory: None, source: io::Error::other(cause) }
    }
}

impl Rejection {
    pub(crate) fn about(self, key: &Key) -> Error {
        Error::Rejected { key: key.clone(), reason: self }
    }

    fn describe(&self, key: &Key) -> String {
        match self {
            Self::NameTaken => format!("a cache named {key} is already loaded or loading"),
            Self::Standalone(address) => format!(
                "the server at {address} has a cache of its own named {key}, apart from the pool's"
            ),
            Self::WrongKind { assigns_ids: true } => {
                format!("the cache {key} takes rows only from its load")
            }
            Self::WrongKind { .. } => format!("the cache {key} takes rows by id, not from a load"),
            Self::NotPermitted(problem) => problem.clone(),
            Self::WrongCookie => format!("the cookie is not that of a load of {key} in progress"),
            Self::NoSpillDirectory => format!(
                "cannot create {key}: it must spill to disk, and the server has no spill directory"
            ),
            Self::Schema(problem) => format!("the schema of {key} is contradicted: {problem}"),
            Self::Layout(id, layout) => {
                format!("the row {id} of {key} has another layout: {layout}")
            }
            Self::BufferTooSmall { needed_bytes, buffer_bytes } => {
                format!("the rows take {needed_bytes} bytes, but the buffer holds {buffer_bytes}")
            }
        }
    }
}

/// The reason without the address, which a transport may have put in it too.
fn cause(address: &Address, reason: &EndReason) -> String {
    let reason = reason.to_string();
    reason.split_once(&format!("{address}: ")).map_or(&*reason, |(_, cause)| cause).into()
}

fn full(key: &Key, reason: &Decline, loaded_rows: Option<u64>, largest: &[(Key, u64)]) -> String {
    let holders =
        Vec::from_iter(largest.iter().map(|(key, held)| format!("{key}, {}", size(*held))));
    match loaded_rows {
        Some(rows) => format!("cannot load {key}: {reason} after {} rows", count(rows)),
        None if holders.is_empty() => format!("cannot create {key}: {reason}"),
        None => {
            format!("cannot create {key}: {reason}; to make room, drop {}", holders.join(", or "))
        }
    }
}
