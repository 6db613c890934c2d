//! The three records of the handshake, and their bytes.

use std::time::Duration;

use bytes::Bytes;
use ferrow_core::Class;
use ferrow_core::text::printable;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::settings::Settings;

pub(super) const MAGIC: [u8; 6] = *b"FERROW";
pub(super) const VERSION: u16 = 2;
/// The magic and the version, with which every version of the protocol starts.
pub(super) const PREAMBLE: &[u8] = b"FERROW\x02\0";
/// The preamble and the flags.
pub(super) const HEAD_BYTES: usize = 16;
pub(super) const HELLO_BYTES: usize = 48;
pub(super) const REQUEST_BYTES: usize = 44;
pub(super) const VERDICT_BYTES: usize = 16;
pub(super) const MAX_REASON_BYTES: usize = 1024;
/// The flags of a hello.
const HAS_SECRET: u64 = 1;
const IS_PLAINTEXT: u64 = 2;
const REFUSES: u64 = 4;
/// The longest that a request stands. A more patient dialler asks again.
const LONGEST_REQUEST: Duration = Duration::from_secs(600);

/// Names one run of one transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Incarnation(pub(crate) [u8; 16]);

impl Incarnation {
    pub(crate) fn name(self) -> u128 {
        u128::from_be_bytes(self.0)
    }
}

/// Names a connection across its streams. It is random, so a third party cannot resume it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkKey(pub(crate) [u8; 16]);

/// What one side tells the other of itself before a stream carries their link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub(crate) keepalive: Option<Duration>,
    pub(crate) max_payload_bytes: usize,
    /// What may be sent on the first stream without waiting for a frame.
    pub(crate) first_credit: u32,
}

impl Parameters {
    pub(crate) fn new(settings: &Settings, keepalive: Option<Duration>) -> Self {
        Self {
            keepalive,
            max_payload_bytes: settings.max_payload_bytes.min(u32::MAX as usize),
            first_credit: settings.receive_window_bytes.try_into().unwrap_or(u32::MAX),
        }
    }
}

/// What guards a stream. Both sides must want the same, so nobody can talk one of them down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protection {
    None,
    /// The handshake proves the secret, and the frames go in clear.
    Plaintext,
    Encrypted,
}

impl Protection {
    pub(super) fn check(self, peers: Self) -> Result<(), String> {
        const SWITCH: &str =
            "set `plaintext` (--plaintext, FERROW_PLAINTEXT=1) on both or on neither";
        Err(match (self, peers) {
            _ if self == peers => return Ok(()),
            (_, Self::None) => "this side has a shared secret, and the peer has none".into(),
            (Self::None, _) => "the peer requires a shared secret, and none was given".into(),
            (Self::Encrypted, _) => format!("this side encrypts, and the peer does not; {SWITCH}"),
            (Self::Plaintext, _) => format!("the peer encrypts, and this side does not; {SWITCH}"),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) protection: Protection,
    /// Whether it is a listener's answer to a hello that it does not accept.
    pub(crate) refuses: bool,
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
    pub(crate) parameters: Parameters,
    pub(crate) payload: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted(Parameters),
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
    parameters: RawParameters,
    timeout_ms: U32,
    attempt: U64,
    key: [u8; 16],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawVerdict {
    reason_bytes: U16,
    code: U16,
    parameters: RawParameters,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawParameters {
    keepalive_ms: U32,
    max_payload_bytes: U32,
    first_credit: U32,
}

fn milliseconds(duration: Duration) -> U32 {
    u32::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u32::MAX).into()
}

impl From<Parameters> for RawParameters {
    fn from(parameters: Parameters) -> Self {
        Self {
            keepalive_ms: parameters.keepalive.map_or(U32::ZERO, milliseconds),
            max_payload_bytes: (parameters.max_payload_bytes as u32).into(),
            first_credit: parameters.first_credit.into(),
        }
    }
}

impl From<RawParameters> for Parameters {
    fn from(raw: RawParameters) -> Self {
        let keepalive = Duration::from_millis(raw.keepalive_ms.get().into());
        Self {
            keepalive: (!keepalive.is_zero()).then_some(keepalive),
            max_payload_bytes: raw.max_payload_bytes.get() as usize,
            first_credit: raw.first_credit.get(),
        }
    }
}

impl Hello {
    /// Whether it travels in a message of Noise.
    pub(super) fn is_sealed(self) -> bool {
        self.protection != Protection::None && !self.refuses
    }

    pub(super) fn encode(self) -> [u8; HELLO_BYTES] {
        let protection = match self.protection {
            Protection::None => 0,
            Protection::Plaintext => HAS_SECRET | IS_PLAINTEXT,
            Protection::Encrypted => HAS_SECRET,
        };
        transmute!(RawHello {
            magic: MAGIC,
            version: VERSION.into(),
            flags: (protection | if self.refuses { REFUSES } else { 0 }).into(),
            incarnation: self.incarnation.0,
            nonce: self.nonce,
        })
    }

    /// Other flags are ignored, so that a later release can offer features with them.
    pub(super) fn decode(bytes: [u8; HELLO_BYTES]) -> Self {
        let raw: RawHello = transmute!(bytes);
        let has = |flag| raw.flags.get() & flag != 0;
        Self {
            protection: match (has(HAS_SECRET), has(IS_PLAINTEXT)) {
                (false, _) => Protection::None,
                (true, true) => Protection::Plaintext,
                (true, false) => Protection::Encrypted,
            },
            refuses: has(REFUSES),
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
            parameters: self.parameters.into(),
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
            parameters: raw.parameters.into(),
            payload: Bytes::copy_from_slice(payload),
        };
        (request.intent != Intent::Shared || request.class == Class::ReliableOrdered)
            .then_some(request)
    }
}

impl Verdict {
    pub(super) fn encode(&self) -> Vec<u8> {
        let (code, parameters, reason) = match self {
            Self::Accepted(parameters) => (1, *parameters, ""),
            Self::Rejected(reason) => (2, Parameters::default(), reason.as_str()),
            Self::Unauthorized(reason) => (3, Parameters::default(), reason.as_str()),
            Self::Forgotten => (4, Parameters::default(), ""),
            Self::Busy => (5, Parameters::default(), ""),
        };
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
        let raw = RawVerdict {
            reason_bytes: (reason.len() as u16).into(),
            code: code.into(),
            parameters: parameters.into(),
        };
        [raw.as_bytes(), reason.as_bytes()].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (raw, reason) = RawVerdict::read_from_prefix(bytes).ok()?;
        let text = || printable(&String::from_utf8_lossy(reason));
        Some(match raw.code.get() {
            1 => Self::Accepted(raw.parameters.into()),
            2 => Self::Rejected(text()),
            3 => Self::Unauthorized(text()),
            4 => Self::Forgotten,
            5 => Self::Busy,
            _ => return None,
        })
    }
}
