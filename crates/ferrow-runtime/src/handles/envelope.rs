//! The messages that calls and topics send, which no receive of the user's ever gets.
//!
//! They have one reserved tag, and a header before the user's metadata. `docs/formats/calls-and-topics.md`
//! gives the bytes.

use bytes::BufMut;
use ferrow_core::{Bytes, ConnectionId, Error, Message, MessageRef, Outgoing};
use smallvec::SmallVec;

use super::state::State;

/// "FERROW", and two bytes that are no text.
const RESERVED_TAG: u64 = u64::from_le_bytes(*b"FERROW\xca\x11");
const VERSION: u8 = 1;
const HEADER_BYTES: usize = 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Call = 1,
    Reply = 2,
    /// The payload is the server's reason.
    Failure = 3,
    Cancel = 4,
    /// The number is how many samples a subscriber has taken, in all.
    Taken = 5,
    /// The number is how many the publisher has dropped for it, in all.
    Dropped = 6,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub(super) kind: Kind,
    pub(super) number: u64,
    /// How long the caller will wait, from about when this was sent.
    pub(super) timeout_micros: u64,
}

#[inline(always)]
pub(super) fn is_enveloped(message: &Message) -> bool {
    message.tag() == RESERVED_TAG
}

impl Envelope {
    pub(super) fn new(kind: Kind, number: u64) -> Self {
        Self { kind, number, timeout_micros: 0 }
    }

    /// As a message with nothing inside.
    pub(super) fn alone(self) -> Message {
        Message::default().with_tag(RESERVED_TAG).with_metadata(self.header(0).to_vec())
    }

    fn header(self, tag: u64) -> [u8; HEADER_BYTES] {
        let mut header = [VERSION; HEADER_BYTES];
        header[1] = self.kind as u8;
        header[2..].copy_from_slice(
            [self.number, tag, self.timeout_micros].map(u64::to_le_bytes).as_flattened(),
        );
        header
    }

    /// The envelope of `message`, and the user's message inside it.
    fn open(message: &Message) -> Option<(Self, Message)> {
        let (&[VERSION, kind, ref words @ ..], _) =
            message.metadata().split_first_chunk::<HEADER_BYTES>()?
        else {
            return None;
        };
        let kinds =
            [Kind::Call, Kind::Reply, Kind::Failure, Kind::Cancel, Kind::Taken, Kind::Dropped];
        let kind = kinds.into_iter().find(|it| *it as u8 == kind)?;
        let [number, tag, timeout_micros] =
            [0, 1, 2].map(|at| u64::from_le_bytes(words.as_chunks().0[at]));
        let inner =
            message.clone().with_tag(tag).with_metadata(message.metadata().slice(HEADER_BYTES..));
        Some((Self { kind, number, timeout_micros }, inner))
    }
}

/// Calls `send` with `message` under another `tag`, and with `head` before its metadata.
#[inline(always)]
pub(super) fn with_head<T>(
    message: Outgoing<'_>,
    tag: u64,
    head: &[&[u8]],
    send: impl FnOnce(Outgoing<'_>) -> T,
) -> T {
    let own = borrowed(message).metadata;
    let length = head.iter().map(|part| part.len()).sum::<usize>() + own.len();
    let mut metadata: SmallVec<[u8; 64]> = match length {
        ..=64 => SmallVec::from_buf_and_len([0; 64], length),
        _ => vec![0; length].into(),
    };
    let mut rest = &mut metadata[..];
    head.iter().for_each(|part| rest.put_slice(part));
    rest.put_slice(own);
    match message {
        Outgoing::Copied(it) => send(it.with_tag(tag).with_metadata(&metadata).into()),
        Outgoing::Owned(it) => send(
            (&it.clone().with_tag(tag).with_metadata(Bytes::copy_from_slice(&metadata))).into(),
        ),
    }
}

#[inline]
pub(super) fn borrowed(message: Outgoing<'_>) -> MessageRef<'_> {
    match message {
        Outgoing::Copied(it) => it,
        Outgoing::Owned(it) => it.borrowed(),
    }
}

impl State {
    /// As [`send`](Self::send).
    pub(super) fn send_in(
        &mut self,
        id: ConnectionId,
        envelope: Envelope,
        message: Outgoing<'_>,
    ) -> Option<Result<(), Error>> {
        let header = envelope.header(borrowed(message).tag);
        with_head(message, RESERVED_TAG, &[&header], |message| self.send(id, message))
    }

    /// Sends a notice at once and past a full queue. Says whether it was taken.
    pub(super) fn notify(&mut self, id: ConnectionId, kind: Kind, number: u64, text: &str) -> bool {
        let notice = MessageRef::from(text).urgent();
        let sent = self.send_in(id, Envelope::new(kind, number), notice.into());
        self.transport.flush();
        matches!(sent, Some(Ok(())))
    }

    /// Acts on `message`. Returns false if it only happens to have the tag.
    #[inline(never)]
    pub(super) fn handle_enveloped(&mut self, id: ConnectionId, message: &Message) -> bool {
        let Some((envelope, message)) = Envelope::open(message) else { return false };
        match envelope.kind {
            Kind::Call => self.handle_call(id, envelope, message),
            Kind::Reply | Kind::Failure => self.handle_answer(id, envelope, message),
            Kind::Cancel => self.handle_cancel(id, envelope.number),
            Kind::Taken => self.handle_taken(id, envelope.number),
            Kind::Dropped => self.handle_dropped(id, envelope.number),
        }
        true
    }
}
