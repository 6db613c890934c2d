//! The three records of the handshake, and their bytes.

use std::time::Duration;

use bytes::Bytes;
use ferrow_core::Class;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::link::Terms;

pub(super) const MAGIC: [u8; 6] = *b"FERROW";
pub(super) const VERSION: u16 = 1;
/// The magic and the version, with which every version of the protocol starts.
pub(super) const PREAMBLE_BYTES: usize = 8;
pub(super) const HELLO_BYTES: usize = 48;
pub(super) const REQUEST_BYTES: usize = 44;
pub(super) const VERDICT_BYTES: usize = 16;
pub(super) const MAX_REASON_BYTES: usize = 1024;
/// The longest that a request stands. A more patient dialler asks again.
const LONGEST_REQUEST: Duration = Duration::from_secs(600);

/// Names one run of one transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Incarnation(pub(crate) [u8; 16]);

/// Names a connection across its streams. It is random, so a third party cannot resume it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkKey(pub(crate) [u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) has_secret: bool,
    pub(crate) incarnation: Incarnation,
    pub(crate) nonce: [u8; 16],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    Private = 1,
    Shared = 2,
    Resume = 3,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) intent: Intent,
    pub(crate) class: Class,
    pub(crate) timeout: Duration,
    pub(crate) key: LinkKey,
    /// Rises with every request of one incarnation, so that one which was delayed is known.
    pub(crate) attempt: u64,
    pub(crate) terms: Terms,
    pub(crate) payload: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted(Terms),
    Rejected(String),
    Unauthorized(String),
    /// There is no such connection to resume.
    Forgotten,
    /// Another stream has precedence. Try again.
    Busy,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHello {
    magic: [u8; 6],
    version: U16,
    flags: U64,
    incarnation: [u8; 16],
    nonce: [u8; 16],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawRequest {
    payload_bytes: U16,
    intent: u8,
    class: u8,
    terms: RawTerms,
    timeout_ms: U32,
    attempt: U64,
    key: [u8; 16],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawVerdict {
    reason_bytes: U16,
    code: U16,
    terms: RawTerms,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawTerms {
    keepalive_ms: U32,
    max_payload_bytes: U32,
    first_credit: U32,
}

fn milliseconds(duration: Duration) -> U32 {
    u32::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u32::MAX).into()
}

impl From<Terms> for RawTerms {
    fn from(terms: Terms) -> Self {
        Self {
            keepalive_ms: terms.keepalive.map_or(U32::ZERO, milliseconds),
            max_payload_bytes: (terms.max_payload_bytes as u32).into(),
            first_credit: terms.first_credit.into(),
        }
    }
}

impl From<RawTerms> for Terms {
    fn from(raw: RawTerms) -> Self {
        let keepalive = Duration::from_millis(raw.keepalive_ms.get().into());
        Self {
            keepalive: (!keepalive.is_zero()).then_some(keepalive),
            max_payload_bytes: raw.max_payload_bytes.get() as usize,
            first_credit: raw.first_credit.get(),
        }
    }
}

impl Hello {
    pub(super) fn encode(self) -> [u8; HELLO_BYTES] {
        transmute!(RawHello {
            magic: MAGIC,
            version: VERSION.into(),
            flags: u64::from(self.has_secret).into(),
            incarnation: self.incarnation.0,
            nonce: self.nonce,
        })
    }

    /// Other flags are ignored, so that a later release can offer features with them.
    pub(super) fn decode(bytes: [u8; HELLO_BYTES]) -> Self {
        let raw: RawHello = transmute!(bytes);
        Self {
            has_secret: raw.flags.get() & 1 == 1,
            incarnation: Incarnation(raw.incarnation),
            nonce: raw.nonce,
        }
    }
}

impl Request {
    pub(super) fn encode(&self) -> Vec<u8> {
        let raw = RawRequest {
            payload_bytes: (self.payload.len() as u16).into(),
            intent: self.intent as u8,
            class: match self.class {
                Class::ReliableUnordered => 2,
                Class::Unreliable => 3,
                _ => 1,
            },
            terms: self.terms.into(),
            timeout_ms: milliseconds(self.timeout),
            attempt: self.attempt.into(),
            key: self.key.0,
        };
        [raw.as_bytes(), &self.payload].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (raw, payload) = RawRequest::read_from_prefix(bytes).ok()?;
        let intents = [Intent::Private, Intent::Shared, Intent::Resume];
        let classes = [Class::ReliableOrdered, Class::ReliableUnordered, Class::Unreliable];
        let request = Self {
            intent: *intents.get(usize::from(raw.intent).checked_sub(1)?)?,
            class: *classes.get(usize::from(raw.class).checked_sub(1)?)?,
            timeout: Duration::from_millis(raw.timeout_ms.get().into()).min(LONGEST_REQUEST),
            key: LinkKey(raw.key),
            attempt: raw.attempt.get(),
            terms: raw.terms.into(),
            payload: Bytes::copy_from_slice(payload),
        };
        (request.intent != Intent::Shared || request.class == Class::ReliableOrdered)
            .then_some(request)
    }
}

impl Verdict {
    pub(super) fn encode(&self) -> Vec<u8> {
        let (code, terms, reason) = match self {
            Self::Accepted(terms) => (1, *terms, ""),
            Self::Rejected(reason) => (2, Terms::default(), reason.as_str()),
            Self::Unauthorized(reason) => (3, Terms::default(), reason.as_str()),
            Self::Forgotten => (4, Terms::default(), ""),
            Self::Busy => (5, Terms::default(), ""),
        };
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
        let raw = RawVerdict {
            reason_bytes: (reason.len() as u16).into(),
            code: code.into(),
            terms: terms.into(),
        };
        [raw.as_bytes(), reason.as_bytes()].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (raw, reason) = RawVerdict::read_from_prefix(bytes).ok()?;
        Some(match raw.code.get() {
            1 => Self::Accepted(raw.terms.into()),
            2 => Self::Rejected(printable(reason)),
            3 => Self::Unauthorized(printable(reason)),
            4 => Self::Forgotten,
            5 => Self::Busy,
            _ => return None,
        })
    }
}

/// A peer's text, made safe for a terminal or a log.
fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        if character.is_control() {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}
