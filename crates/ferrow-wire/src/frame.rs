//! The two headers of an open connection.
//!
//! Messages lie end to end in one long sequence of bytes. Frames carry slices of that sequence,
//! so many small messages share a frame and a large one spans many.

use ferrow_core::{Message, MessageRef};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

/// Eight bytes are filler. With 24, a payload from malloc would lie 24 bytes further into the
/// kernel's page than into its own, where some processors copy twenty times more slowly.
pub(crate) const FRAME_HEADER_BYTES: usize = 32;
pub(crate) const MESSAGE_HEADER_BYTES: usize = 16;
/// Nothing can interrupt a frame, so this bounds how long an acknowledgement waits behind data.
/// A payload of 1 MiB fits with its header and any metadata.
pub(crate) const MAX_FRAME_BYTES: usize = (1 << 20) + (128 << 10);

/// The longest copy of an urgent message, with its header and its padding.
pub(crate) const MAX_COPY_BYTES: usize = Message::MAX_URGENT_BYTES + Message::LARGE_ALIGNMENT;

/// The most data in one RMA request or answer. It is copied again while still in the cache.
pub(crate) const PIECE_BYTES: usize = 256 << 10;

/// Why a [`Link`](crate::Link) cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// A header has an unknown kind, or a field that must be zero is not.
    #[error("a header is malformed")]
    Malformed,
    /// A frame is longer than any may be.
    #[error("a frame claims {0} bytes, where the limit is {MAX_FRAME_BYTES}")]
    FrameTooLarge(u32),
    /// A message is longer than this side allows.
    #[error("a message claims a payload of {0} bytes, which is over the limit")]
    PayloadTooLarge(u32),
    /// The peer acknowledged bytes that were never sent.
    #[error("the peer acknowledged bytes that were never sent")]
    AcknowledgedUnsent,
    /// The peer took back an acknowledgement.
    #[error("the peer took back an acknowledgement")]
    AcknowledgementWithdrawn,
    /// The peer sent bytes that it had no credit for.
    #[error("the peer sent more than it had credit for")]
    CreditExceeded,
    /// The peer ended its side within a message, or sent bytes after the end.
    #[error("the peer's end does not follow its last message")]
    MisplacedEnd,
    /// The descriptors that arrived are not those that the messages announce.
    #[error("the descriptors do not match the messages")]
    DescriptorMismatch,
    /// The peer gave an answer in RMA that does not fit what was asked.
    #[error("the peer's answer does not fit the request")]
    UnexpectedAnswer,
    /// There is no memory for an arriving message.
    #[error("there is no memory for a message of {0} bytes")]
    OutOfMemory(usize),
    /// The peer gave up, for the reason given in words for a person.
    #[error("{0}")]
    PeerAborted(&'static str),
}

/// Why a side gives a connection up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Abort {
    Deadline = 1,
    Dropped = 2,
    Protocol = 3,
    TooLarge = 4,
    OutOfMemory = 5,
    RegionKept = 6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameKind {
    /// This many bytes follow. With none it is an acknowledgement or a heartbeat.
    Data(usize),
    /// The copy of an urgent message follows, in this many bytes that are no part of the sequence.
    Copy(usize),
    /// All that the sender sent has been acknowledged, and it will send no more.
    End,
    Abort(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FrameHeader {
    pub(crate) kind: FrameKind,
    /// How many bytes of the other side's sequence have arrived.
    pub(crate) acknowledged: u64,
    /// The offset up to which the other side may send.
    pub(crate) credit: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawFrameHeader {
    kind: u8,
    code: u8,
    zero: U16,
    length: U32,
    acknowledged: U64,
    credit: U64,
    filler: U64,
}

impl FrameHeader {
    pub(crate) fn encode(self) -> [u8; FRAME_HEADER_BYTES] {
        let (kind, code, length) = match self.kind {
            FrameKind::Data(length) => (1, 0, length as u32),
            FrameKind::Copy(length) => (4, 0, length as u32),
            FrameKind::End => (2, 0, 0),
            FrameKind::Abort(code) => (3, code, 0),
        };
        transmute!(RawFrameHeader {
            kind,
            code,
            zero: U16::ZERO,
            length: length.into(),
            acknowledged: self.acknowledged.into(),
            credit: self.credit.into(),
            filler: U64::ZERO,
        })
    }

    pub(crate) fn decode(bytes: [u8; FRAME_HEADER_BYTES]) -> Result<Self, LinkError> {
        let raw: RawFrameHeader = transmute!(bytes);
        let zeros = u64::from(raw.zero.get()) | raw.filler.get();
        let kind = match (raw.kind, raw.code, zeros, raw.length.get()) {
            (1, 0, 0, length) if length as usize <= MAX_FRAME_BYTES => {
                FrameKind::Data(length as usize)
            }
            (1, 0, 0, length) => return Err(LinkError::FrameTooLarge(length)),
            (2, 0, 0, 0) => FrameKind::End,
            (3, code, 0, 0) => FrameKind::Abort(code),
            (4, 0, 0, length @ 1..) if length as usize <= MAX_COPY_BYTES => {
                FrameKind::Copy(length as usize)
            }
            _ => return Err(LinkError::Malformed),
        };
        Ok(Self { kind, acknowledged: raw.acknowledged.get(), credit: raw.credit.get() })
    }
}

impl Abort {
    /// What the code of an abort frame says, in words about its sender.
    pub(crate) fn explain(code: u8) -> &'static str {
        match code {
            1 => "its deadline for closing passed",
            2 => "its transport was shut down",
            3 => "it received bytes that break the protocol",
            4 => "it received a message over its size limit",
            5 => "it ran out of memory",
            6 => "it waited in vain to get a deregistered region back",
            _ => "it gave no known reason",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MessageKind {
    Send = 0,
    /// A request or an answer of RMA.
    Record = 1,
    /// The message that follows a transfer.
    Notice = 2,
    /// A send of which a copy may have run ahead.
    Urgent = 3,
}

/// Two words, which stay in registers. Written to memory field by field and then read whole, a
/// header would stall the processor for as long as the rest of a small message takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MessageHeader {
    tag: u64,
    /// From the low end: the payload's length in four bytes, the metadata's in two, the number of
    /// descriptors in one, the kind in two bits, and the length of the padding in six.
    shape: u64,
}

const PADDING_SHIFT: u32 = 58;

/// All that comes before a payload: the header, the metadata, and the padding that aligns the
/// payload within the sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head<'a> {
    header: MessageHeader,
    pub(crate) metadata: &'a [u8],
}

impl<'a> Head<'a> {
    /// For a message at `offset` in the sequence, whose sizes are within their limits.
    #[inline]
    pub(crate) fn new(
        kind: MessageKind,
        message: MessageRef<'a>,
        descriptors: usize,
        offset: u64,
    ) -> Self {
        let MessageRef { tag, metadata, payload, .. } = message;
        let unpadded = offset + (MESSAGE_HEADER_BYTES + metadata.len()) as u64;
        let padding = unpadded.wrapping_neg() & (Message::alignment(payload.len()) as u64 - 1);
        let shape = payload.len() as u64
            | (metadata.len() as u64) << 32
            | (descriptors as u64) << 48
            | (kind as u64) << 56
            | padding << PADDING_SHIFT;
        Self { header: MessageHeader { tag, shape }, metadata }
    }

    #[inline]
    pub(crate) fn header(self) -> [u8; MESSAGE_HEADER_BYTES] {
        (u128::from(self.header.tag) | u128::from(self.header.shape) << 64).to_le_bytes()
    }

    #[inline]
    pub(crate) fn padding(self) -> &'static [u8] {
        &[0; Message::LARGE_ALIGNMENT][..self.header.padding_bytes()]
    }

    #[inline]
    pub(crate) fn bytes(self) -> usize {
        MESSAGE_HEADER_BYTES + self.metadata.len() + self.header.padding_bytes()
    }
}

impl MessageHeader {
    #[inline]
    pub(crate) fn decode(
        bytes: [u8; MESSAGE_HEADER_BYTES],
        max_payload_bytes: usize,
    ) -> Result<Self, LinkError> {
        let header = Self::unchecked(bytes);
        let max_payload_bytes = match (header.shape >> 56 & 3, header.descriptors()) {
            (0, ..=Message::MAX_DESCRIPTORS) | (2, 0) => max_payload_bytes,
            (1, 0) => PIECE_BYTES,
            (3, 0) => max_payload_bytes.min(Message::MAX_URGENT_BYTES),
            _ => return Err(LinkError::Malformed),
        };
        if header.payload_bytes() > max_payload_bytes {
            return Err(LinkError::PayloadTooLarge(header.payload_bytes() as u32));
        }
        Ok(header)
    }

    /// The header of a send without descriptors, whose payload is within a limit that is under 4 GiB.
    #[inline]
    pub(crate) fn decode_plain(
        bytes: [u8; MESSAGE_HEADER_BYTES],
        max_payload_bytes: usize,
    ) -> Option<Self> {
        let header = Self::unchecked(bytes);
        let without_metadata = header.shape & !(0xffff << 32);
        (without_metadata % (1 << PADDING_SHIFT) <= max_payload_bytes as u64).then_some(header)
    }

    #[inline]
    fn unchecked(bytes: [u8; MESSAGE_HEADER_BYTES]) -> Self {
        let words = u128::from_le_bytes(bytes);
        Self { tag: words as u64, shape: (words >> 64) as u64 }
    }

    #[inline]
    pub(crate) fn tag(self) -> u64 {
        self.tag
    }

    #[inline]
    pub(crate) fn payload_bytes(self) -> usize {
        self.shape as u32 as usize
    }

    #[inline]
    pub(crate) fn metadata_bytes(self) -> usize {
        ((self.shape >> 32) as u16).into()
    }

    #[inline]
    pub(crate) fn padding_bytes(self) -> usize {
        (self.shape >> PADDING_SHIFT) as usize
    }

    /// Where the payload starts in the body.
    #[inline]
    pub(crate) fn payload_offset(self) -> usize {
        self.metadata_bytes() + self.padding_bytes()
    }

    /// The metadata, the padding and the payload together.
    #[inline]
    pub(crate) fn body_bytes(self) -> usize {
        self.payload_offset() + self.payload_bytes()
    }

    /// The header of what is left once `bytes` of the payload, at most all, have been taken.
    pub(crate) fn without_payload(self, bytes: usize) -> Self {
        Self { shape: self.shape - bytes as u64, ..self }
    }

    pub(crate) fn descriptors(self) -> usize {
        ((self.shape >> 48) as u8).into()
    }

    pub(crate) fn kind(self) -> MessageKind {
        match self.shape >> 56 & 3 {
            0 => MessageKind::Send,
            1 => MessageKind::Record,
            2 => MessageKind::Notice,
            _ => MessageKind::Urgent,
        }
    }
}

/// Collects a header that arrives in pieces.
#[derive(Debug)]
pub(crate) struct PartialHeader<const N: usize> {
    bytes: [u8; N],
    filled: usize,
}

impl<const N: usize> Default for PartialHeader<N> {
    fn default() -> Self {
        Self { bytes: [0; N], filled: 0 }
    }
}

impl<const N: usize> PartialHeader<N> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.filled == 0
    }

    pub(crate) fn len(&self) -> usize {
        self.filled
    }

    /// Takes what it needs from the front of `input`, and returns the header once it is whole.
    #[inline]
    pub(crate) fn fill(&mut self, input: &mut &[u8]) -> Option<[u8; N]> {
        if let (0, Some((whole, rest))) = (self.filled, input.split_first_chunk()) {
            *input = rest;
            return Some(*whole);
        }
        let (taken, rest) = input.split_at(input.len().min(N - self.filled));
        self.bytes[self.filled..][..taken.len()].copy_from_slice(taken);
        self.filled += taken.len();
        *input = rest;
        (self.filled == N).then(|| std::mem::take(self).bytes)
    }
}
