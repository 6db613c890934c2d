//! Requests and replies, and the only use of bincode.
//!
//! A message's metadata is one request or reply, and its payload is ids or rows. Its tag is the
//! request's number, which every reply repeats. Requests are answered in order. A variant's
//! position is its code, so new ones go at the end.

use bincode::config::{self, Config};
use bincode::{Decode, Encode};
use ferrow_core::Message;

use crate::{CacheInfo, CacheState, Error, Layout};

/// What a client connects with: a version of two bytes, and the service.
pub(crate) const GREETING: &[u8] = b"\x01\x00ferrow-cache";
pub(crate) const MAX_NAME_BYTES: usize = 255;
pub(crate) const MAX_FETCH_IDS: usize = 64 << 10;
/// A list in one message takes no new entry past this. The largest entry still fits after it.
pub(crate) const LIST_BYTES: usize = 24 << 10;
const DECODE_LIMIT_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Request {
    /// Answered by `Server`.
    Server,
    /// Answered by `Caches`: the next few by name, or none at the end.
    List { after: String },
    /// Answered by `Cache`.
    Stat { name: String },
    /// Answered by `Done`.
    Drop { name: String },
    /// Starts a load that only this connection can go on with. Answered by `Cache`.
    Create { name: String },
    /// The next part of a load's row stream. Answered by `Done`.
    Append { generation: u64, runs: Vec<Run> },
    /// Makes a load of exactly `rows` rows readable. Answered by `Cache`.
    Finish { generation: u64, rows: u64 },
    /// Answered by `Cache`.
    Open { name: String },
    /// Asks for the descriptors of an open cache. Answered by `Mapped`.
    Map { generation: u64, first_segment: u32 },
    /// The payload is ids. Answered by `Rows`, as many as it takes.
    Fetch { generation: u64, ids: u32 },
    /// Gives up the `Fetch` that has the same number. Not answered.
    Cancel,
    /// Undoes one `Open`. Not answered.
    Close { generation: u64 },
    /// Gives up a load. Not answered.
    Abandon { generation: u64 },
}

#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Reply {
    Refused(Refusal),
    Done,
    Server {
        budget_bytes: u64,
        used_bytes: u64,
        caches: u64,
        clients: u64,
    },
    Cache(Summary),
    Caches(Vec<Summary>),
    /// Carries the index's descriptor, then those of as many of the `segments` as fit.
    Mapped {
        segments: u32,
    },
    Rows(Vec<Run>),
}

/// Consecutive rows with one encoded layout, or consecutive misses.
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct Run {
    pub(crate) rows: u32,
    pub(crate) layout: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub(crate) enum Refusal {
    NoSuchCache,
    NameTaken,
    StillLoading,
    Dropped,
    BudgetReached { budget_bytes: u64, rows: u64 },
    Invalid(String),
    Failed(String),
}

impl Refusal {
    /// The error for a request that was about the cache called `name`.
    pub(crate) fn about(self, name: &str) -> Error {
        let name = name.to_owned();
        match self {
            Self::NoSuchCache => Error::NoSuchCache { name },
            Self::NameTaken => Error::NameTaken { name },
            Self::StillLoading => Error::StillLoading { name },
            Self::Dropped => Error::Dropped { name },
            Self::BudgetReached { budget_bytes, rows } => {
                Error::BudgetReached { name, budget_bytes, rows }
            }
            Self::Invalid(text) => Error::Invalid(printable(&text)),
            Self::Failed(text) => Error::Server(printable(&text)),
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Io { .. } => Self::Failed(error.to_string()),
            _ => Self::Invalid(error.to_string()),
        }
    }
}

fn printable(text: &str) -> String {
    let escaped = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(escaped).collect()
}

/// A [`CacheInfo`] as it travels.
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct Summary {
    pub(crate) name: String,
    pub(crate) generation: u64,
    pub(crate) ready: bool,
    pub(crate) rows: u64,
    pub(crate) data_bytes: u64,
    pub(crate) memory_bytes: u64,
    pub(crate) layout: Option<Vec<u8>>,
    pub(crate) uniform: bool,
}

impl Summary {
    pub(crate) fn into_info(self) -> Result<CacheInfo, Error> {
        Ok(CacheInfo {
            name: self.name,
            generation: self.generation,
            state: if self.ready { CacheState::Ready } else { CacheState::Loading },
            rows: self.rows,
            data_bytes: self.data_bytes,
            memory_bytes: self.memory_bytes,
            layout: self.layout.as_deref().map(Layout::decode).transpose()?,
            uniform: self.uniform,
        })
    }
}

pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        bytes => Err(Error::Invalid(format!(
            "a cache's name takes 1 to {MAX_NAME_BYTES} bytes, and this one has {bytes}"
        ))),
    }
}

fn settings() -> impl Config {
    config::standard().with_limit::<DECODE_LIMIT_BYTES>()
}

pub(crate) fn encode(value: &impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(value, settings()).expect("writing to a vector cannot fail")
}

pub(crate) fn decode<T: Decode<()>>(message: &Message) -> Result<T, Error> {
    match bincode::decode_from_slice(message.metadata(), settings()) {
        Ok((value, used)) if used == message.metadata().len() => Ok(value),
        _ => Err(Error::Protocol("a message is malformed, or from a newer version".into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: Decode<()>>(bytes: &[u8]) -> Result<T, Error> {
        decode(&Message::default().with_metadata(bytes.to_vec()))
    }

    #[test]
    fn requests_keep_their_bytes() {
        let (name, generation) = (|| "a".to_owned(), 300);
        let runs = vec![Run { rows: 2, layout: Some(vec![0, 0]) }];
        for (request, golden) in [
            (Request::Server, &b"\0"[..]),
            (Request::List { after: name() }, b"\x01\x01a"),
            (Request::Stat { name: name() }, b"\x02\x01a"),
            (Request::Drop { name: name() }, b"\x03\x01a"),
            (Request::Create { name: name() }, b"\x04\x01a"),
            (Request::Append { generation, runs }, b"\x05\xfb\x2c\x01\x01\x02\x01\x02\0\0"),
            (Request::Finish { generation, rows: 2 }, b"\x06\xfb\x2c\x01\x02"),
            (Request::Open { name: name() }, b"\x07\x01a"),
            (Request::Map { generation, first_segment: 1 }, b"\x08\xfb\x2c\x01\x01"),
            (Request::Fetch { generation, ids: 3 }, b"\x09\xfb\x2c\x01\x03"),
            (Request::Cancel, b"\x0a"),
            (Request::Close { generation }, b"\x0b\xfb\x2c\x01"),
            (Request::Abandon { generation }, b"\x0c\xfb\x2c\x01"),
        ] {
            assert_eq!(encode(&request), golden);
            assert_eq!(read::<Request>(golden).unwrap(), request);
        }
    }

    #[test]
    fn replies_keep_their_bytes() {
        let summary = Summary {
            name: "a".into(),
            generation: 2,
            ready: true,
            rows: 3,
            data_bytes: 4,
            memory_bytes: 5,
            layout: None,
            uniform: false,
        };
        let full = Refusal::BudgetReached { budget_bytes: 9, rows: 8 };
        let server = Reply::Server { budget_bytes: 9, used_bytes: 8, caches: 7, clients: 6 };
        for (reply, golden) in [
            (Reply::Refused(full), &b"\0\x04\x09\x08"[..]),
            (Reply::Done, b"\x01"),
            (server, b"\x02\x09\x08\x07\x06"),
            (Reply::Cache(summary), b"\x03\x01a\x02\x01\x03\x04\x05\0\0"),
            (Reply::Caches(vec![]), b"\x04\0"),
            (Reply::Mapped { segments: 2 }, b"\x05\x02"),
            (Reply::Rows(vec![Run { rows: 2, layout: None }]), b"\x06\x01\x02\0"),
        ] {
            assert_eq!(encode(&reply), golden);
            assert_eq!(read::<Reply>(golden).unwrap(), reply);
        }
    }

    #[test]
    fn a_length_that_claims_a_terabyte_is_refused() {
        assert!(read::<Request>(b"\x02\xfd\0\0\0\0\0\x01\0\0").is_err());
    }
}
