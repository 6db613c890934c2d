//! An error as it travels.

use super::{Decode, Encode};
use crate::model::human::printable;
use crate::{Decline, Error, Key};

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub(crate) enum Refusal {
    Invalid(String),
    Failed(String),
    Disk(String),
    NoSuchSession(String),
    NoSuchCache,
    Ambiguous(Vec<String>),
    StillLoading,
    Dropped,
    WrongKind {
        assigns_ids: bool,
    },
    WrongCookie,
    NoSpillDirectory,
    NoRoom {
        reason: Decline,
        largest: Vec<(Key, u64)>,
    },
    Declined {
        reason: Decline,
        rows: u64,
    },
    Conflict {
        id: u64,
    },
    SchemaMismatch(String),
    /// The key is taken here, by a cache that is not a share of the generation asked for.
    OtherGeneration,
    /// The request has a code that this release does not know. It has had no effect.
    Unsupported,
}

impl Refusal {
    pub(crate) fn invalid(problem: impl Into<String>) -> Self {
        Self::Invalid(problem.into())
    }

    pub(crate) fn disk(cause: std::io::Error) -> Self {
        Self::Disk(cause.to_string())
    }

    /// The error for a request that was about the cache `key`.
    pub(crate) fn about(self, key: &Key) -> Error {
        let key = key.clone();
        match self {
            Self::Invalid(text) => Error::Invalid(printable(&text)),
            Self::Failed(text) => Error::Server(printable(&text)),
            Self::Disk(text) => Error::Disk(printable(&text)),
            Self::NoSuchSession(name) => Error::NoSuchSession(name),
            Self::NoSuchCache => Error::NoSuchCache(key),
            Self::Ambiguous(fingerprints) => Error::Ambiguous { key, fingerprints },
            Self::StillLoading => Error::StillLoading(key),
            Self::Dropped => Error::Dropped(key),
            Self::WrongKind { assigns_ids } => Error::WrongKind { key, assigns_ids },
            Self::WrongCookie => Error::WrongCookie(key),
            Self::NoSpillDirectory => Error::NoSpillDirectory(key),
            Self::NoRoom { reason, largest } => Error::NoRoom { key, reason, largest },
            Self::Declined { reason, rows } => Error::Declined { key, reason, rows },
            Self::Conflict { id } => Error::Conflict { key, id },
            Self::SchemaMismatch(text) => Error::SchemaMismatch { key, problem: printable(&text) },
            Self::OtherGeneration => Error::NameTaken(key),
            Self::Unsupported => Error::Protocol("the server is too old for this request".into()),
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let mut text = error.to_string();
        text.truncate(text.floor_char_boundary(4096));
        match error {
            Error::Io { .. } => Self::Failed(text),
            _ => Self::Invalid(text),
        }
    }
}
