//! The control messages of a job. `docs/formats/job-protocol.md` gives the bytes.
//!
//! A message's metadata is one [`Control`]. Its tag is the number of the stream or request that the
//! message is about. A variant's position is its code, so new ones go at the end.
//!
//! A daemon and its ranks are often of different releases. So bytes after the last known field of
//! a hello or a control message are ignored: there a later release says what more it understands.

use bincode::config::{self, Config};
use bincode::de::Decoder;
use bincode::enc::Encoder;
use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode};
use ferrow_core::{Bytes, Message};
use ferrow_wire::Settings;

use super::PeerState;

/// How every connect payload starts: a version of two bytes, and the service.
const SERVICE: &[u8] = b"\x01\x00ferrow-oob";
const DECODE_LIMIT_BYTES: usize = 64 << 10;

/// The credit that the two ends of a relayed stream give each other.
pub(crate) const STREAM_WINDOW_BYTES: usize = 256 << 10;
/// What may wait unread for one stream. Its window keeps an honest sender well below this.
pub(crate) const STREAM_LIMIT_BYTES: usize = 4 * STREAM_WINDOW_BYTES;
/// The most streams that end at one process.
pub(crate) const MAX_STREAMS: usize = 16 << 10;
/// The most that one rank brings to one fence.
pub(crate) const ENTRY_LIMIT_BYTES: usize = 1 << 20;

/// Who connects to a daemon.
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Hello {
    /// An application, with the rank that it claims.
    Application { rank: Option<u32> },
    /// A process that acts for the daemon.
    Daemon,
    /// Another daemon of the job.
    Link,
}

#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Control {
    /// A daemon's first message to a process.
    Welcome {
        job: String,
        size: u32,
        first: u32,
        end: u32,
        secret: Vec<u8>,
    },
    /// A daemon's first message to another: it serves the ranks from `first` up to `end`.
    Serving {
        job: String,
        size: u32,
        first: u32,
        end: u32,
    },
    /// Asks for a stream to the rank `to`. A probe is answered, and carries nothing.
    Open {
        to: u32,
        from: Option<u32>,
        probe: bool,
    },
    /// The destination has the stream.
    Opened,
    /// The payload is the stream's next bytes.
    Data,
    /// The stream is over, or refused. The reason is empty if one of its ends closed it.
    Close {
        reason: String,
    },
    /// The rank enters the next fence. The payload is what it put.
    Enter {
        rank: u32,
    },
    /// The payload is what some ranks brought to the fence.
    Values,
    /// Every rank has entered the fence, and all values have been sent.
    Released,
    /// No fence can complete, because of this rank.
    FenceBroken {
        rank: u32,
        state: WireState,
        how: String,
    },
    /// A rank's new state. A process is told only of failures.
    State {
        rank: u32,
        state: WireState,
        how: String,
    },
    /// Asks to hold a rank. Answered by `Done`, `Taken` or `Refused`.
    Claim {
        rank: u32,
    },
    /// Answered by `Done`.
    Ping,
    /// Answered by `Done`, whose payload is a state for each rank.
    List,
    /// The process is about to close its connections to other ranks. Answered by `Done`.
    Leaving,
    Done,
    Taken,
    Refused {
        reason: String,
    },
    /// Follows the welcome, in a job that goes on when a rank dies.
    Survives,
}

/// A [`PeerState`] as it travels. The public type is kept free of bincode's traits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WireState(pub(crate) PeerState);

impl Encode for WireState {
    fn encode<E: Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        (self.0 as u8).encode(encoder)
    }
}

impl<C> Decode<C> for WireState {
    fn decode<D: Decoder<Context = C>>(decoder: &mut D) -> Result<Self, DecodeError> {
        state_of(u8::decode(decoder)?).map(Self).ok_or(DecodeError::Other("an unknown state"))
    }
}

bincode::impl_borrow_decode!(WireState);

fn state_of(code: u8) -> Option<PeerState> {
    use PeerState::*;
    [Unserved, Expected, Connected, Left, Exited, Failed].get(usize::from(code)).copied()
}

impl Hello {
    pub(crate) fn encode(&self) -> Vec<u8> {
        [SERVICE, &encode(self)].concat()
    }

    /// The error is what to tell the caller.
    pub(crate) fn decode(payload: &[u8]) -> Result<Self, &'static str> {
        let hello = payload.strip_prefix(SERVICE).and_then(decode);
        hello.ok_or("this is a job's daemon, which speaks version 1 of ferrow-oob")
    }
}

impl Control {
    pub(crate) fn message(&self, number: u64) -> Message {
        self.with_payload(number, Bytes::new())
    }

    pub(crate) fn with_payload(&self, number: u64, payload: impl Into<Bytes>) -> Message {
        Message::new(payload).with_tag(number).with_metadata(encode(self))
    }

    pub(crate) fn of(message: &Message) -> Result<Self, String> {
        decode(message.metadata()).ok_or("a malformed message".into())
    }
}

pub(crate) fn encode_states(states: impl Iterator<Item = PeerState>) -> Vec<u8> {
    states.map(|state| state as u8).collect()
}

pub(crate) fn decode_states(payload: &[u8]) -> Option<Vec<PeerState>> {
    payload.iter().copied().map(state_of).collect()
}

/// What one rank may bring to a fence, so that a whole fence stays within 1 GiB.
pub(crate) fn entry_limit_bytes(size: u32) -> usize {
    ENTRY_LIMIT_BYTES.min((1 << 30) / size.max(1) as usize)
}

/// For the connection between a process and its daemon.
pub(crate) fn socket_settings() -> Settings {
    Settings::default()
        .max_payload_bytes(2 * ENTRY_LIMIT_BYTES + 64)
        .send_queue_bytes(1 << 20)
        .receive_window_bytes(1 << 20)
        .max_handshakes(super::MAX_RANKS as usize)
}

fn settings() -> impl Config {
    config::standard().with_limit::<DECODE_LIMIT_BYTES>()
}

fn encode(value: &impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(value, settings()).expect("writing to a vector cannot fail")
}

fn decode<T: Decode<()>>(bytes: &[u8]) -> Option<T> {
    Some(bincode::decode_from_slice(bytes, settings()).ok()?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greetings_have_the_documented_bytes() {
        for (hello, bytes) in [
            (Hello::Application { rank: Some(3) }, &b"\x01\x00ferrow-oob\x00\x01\x03"[..]),
            (Hello::Application { rank: None }, b"\x01\x00ferrow-oob\x00\x00"),
            (Hello::Daemon, b"\x01\x00ferrow-oob\x01"),
            (Hello::Link, b"\x01\x00ferrow-oob\x02"),
        ] {
            assert_eq!(hello.encode(), bytes);
            assert_eq!(Hello::decode(bytes), Ok(hello));
        }
        assert!(Hello::decode(b"\x02\x00ferrow-oob\x01").is_err());
    }

    #[test]
    fn notes_have_the_documented_bytes() {
        let (j, x) = (|| "j".to_owned(), || "x".to_owned());
        for (control, bytes) in [
            (
                Control::Welcome { job: j(), size: 4, first: 0, end: 2, secret: vec![9] },
                &b"\x00\x01j\x04\x00\x02\x01\x09"[..],
            ),
            (
                Control::Serving { job: j(), size: 65_536, first: 2, end: 256 },
                b"\x01\x01j\xfc\x00\x00\x01\x00\x02\xfb\x00\x01",
            ),
            (Control::Open { to: 1, from: Some(2), probe: false }, b"\x02\x01\x01\x02\x00"),
            (Control::Opened, b"\x03"),
            (Control::Data, b"\x04"),
            (Control::Close { reason: x() }, b"\x05\x01x"),
            (Control::Enter { rank: 7 }, b"\x06\x07"),
            (Control::Values, b"\x07"),
            (Control::Released, b"\x08"),
            (
                Control::FenceBroken { rank: 7, state: WireState(PeerState::Left), how: x() },
                b"\x09\x07\x03\x01x",
            ),
            (
                Control::State { rank: 7, state: WireState(PeerState::Failed), how: x() },
                b"\x0a\x07\x05\x01x",
            ),
            (Control::Claim { rank: 7 }, b"\x0b\x07"),
            (Control::Ping, b"\x0c"),
            (Control::List, b"\x0d"),
            (Control::Leaving, b"\x0e"),
            (Control::Done, b"\x0f"),
            (Control::Taken, b"\x10"),
            (Control::Refused { reason: x() }, b"\x11\x01x"),
        ] {
            let message = control.message(0);
            assert_eq!(message.metadata(), bytes, "{control:?}");
            assert_eq!(Control::of(&message), Ok(control));
        }
    }

    #[test]
    fn states_have_the_documented_bytes() {
        use PeerState::*;
        let states = [Unserved, Expected, Connected, Left, Exited, Failed];
        assert_eq!(encode_states(states.into_iter()), [0, 1, 2, 3, 4, 5]);
        assert_eq!(decode_states(&[0, 1, 2, 3, 4, 5]).unwrap(), states);
    }

    #[test]
    fn a_length_that_is_only_claimed_is_refused() {
        assert_eq!(decode::<Control>(b"\x05\xfd\xff\xff\xff\xff\xff\xff\xff\x7f"), None);
    }

    #[test]
    fn fields_that_a_later_release_appends_are_ignored() {
        assert_eq!(Hello::decode(b"\x01\x00ferrow-oob\x02more"), Ok(Hello::Link));
        assert_eq!(decode(b"\x0b\x07more"), Some(Control::Claim { rank: 7 }));
    }
}
