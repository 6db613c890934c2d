//! An error as it travels.

use ferrow_core::text::printable;

use super::{Decode, Encode};
use crate::model::{Decline, Error, Key, Missing, Rejection};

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
    NotPermitted(String),
}

impl Refusal {
    pub(crate) fn invalid(problem: impl Into<String>) -> Self {
        Self::Invalid(problem.into())
    }

    /// The cache `key` was made by the user `creator`, or else by the server's owner.
    pub(crate) fn another_users(key: &Key, creator: Option<u32>) -> Self {
        let creator = creator.map_or("the server's owner".into(), |user| format!("user {user}"));
        Self::NotPermitted(format!("the cache {key} belongs to {creator}"))
    }

    pub(crate) fn disk(cause: std::io::Error) -> Self {
        Self::Disk(cause.to_string())
    }

    /// The error for a request that was about the cache `key`.
    pub(crate) fn about(self, key: &Key) -> Error {
        match self {
            Self::Invalid(text) => Error::Invalid(printable(&text)),
            Self::Failed(text) => Error::server("the cache server failed", printable(&text)),
            Self::Disk(text) => Error::server("the cache server's disk failed", printable(&text)),
            Self::NoSuchSession(name) => Missing::Session(name).into(),
            Self::NoSuchCache => Missing::Cache(key.clone()).into(),
            Self::Ambiguous(fingerprints) => Error::Ambiguous { key: key.clone(), fingerprints },
            Self::StillLoading => Error::StillLoading(key.clone()),
            Self::Dropped => Error::Dropped(key.clone()),
            Self::WrongKind { assigns_ids } => Rejection::WrongKind { assigns_ids }.about(key),
            Self::WrongCookie => Rejection::WrongCookie.about(key),
            Self::NoSpillDirectory => Rejection::NoSpillDirectory.about(key),
            Self::NoRoom { reason, largest } => {
                Error::Full { key: key.clone(), reason, loaded_rows: None, largest }
            }
            Self::Declined { reason, rows } => {
                Error::Full { key: key.clone(), reason, loaded_rows: Some(rows), largest: vec![] }
            }
            Self::Conflict { id } => Error::Conflict { key: key.clone(), id },
            Self::SchemaMismatch(text) => Rejection::Schema(printable(&text)).about(key),
            Self::OtherGeneration => Rejection::NameTaken.about(key),
            Self::NotPermitted(text) => Rejection::NotPermitted(printable(&text)).about(key),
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
