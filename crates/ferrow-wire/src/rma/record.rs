//! What the two roles say to each other: a record in a message's metadata, and data in its payload.

use bytes::Bytes;
use ferrow_core::{Access, RegionHandle, RmaError};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::RmaContext;
use crate::frame::{LinkError, MESSAGE_HEADER_BYTES, MessageKind, PIECE_BYTES};
use crate::network::RemoteKey;

/// What a record takes in the sequence, besides its data.
pub(super) const COST_BYTES: u64 = (MESSAGE_HEADER_BYTES + size_of::<Raw>()) as u64;

/// Part of a transfer. It names the whole range, so that a bad transfer touches nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(super) region: RegionHandle,
    pub(super) writes: bool,
    pub(super) offset: u64,
    pub(super) length: u64,
    /// Where in the range this piece starts.
    pub(super) position: u64,
    /// Whether the next notice belongs to this transfer.
    pub(super) announces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    UnknownRegion = 1,
    OutOfBounds = 2,
    Denied = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    Piece(Piece),
    /// Asks for a window. A plain answer means that there is none.
    Lookup(RegionHandle),
    Answer(Option<Refusal>),
    Grant(RegionHandle, Access, RemoteKey),
    /// Asks for a window back.
    Revoke(RegionHandle),
    /// Gives it back, with no transfer under way.
    Release(RegionHandle),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Raw {
    kind: u8,
    code: u8,
    zero: [u8; 6],
    region: [u8; RegionHandle::BYTES],
    numbers: [U64; 3],
}

impl Piece {
    /// Whether a region with `access` allows the transfer.
    pub(super) fn check(&self, access: Access) -> Result<(), Refusal> {
        if !if self.writes { access.writes() } else { access.reads() } {
            return Err(Refusal::Denied);
        }
        let end = self.offset.checked_add(self.length).filter(|end| *end <= self.region.size());
        end.map(drop).ok_or(Refusal::OutOfBounds)
    }

    /// How many bytes this piece of a read asks for.
    pub(super) fn read_bytes(&self) -> usize {
        (self.length - self.position).min(PIECE_BYTES as u64) as usize
    }
}

impl From<Refusal> for RmaError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::UnknownRegion => Self::UnknownRegion,
            Refusal::OutOfBounds => Self::OutOfBounds,
            Refusal::Denied => Self::Denied,
        }
    }
}

impl Record {
    fn encode(self) -> Raw {
        let (kind, code, region, numbers) = match self {
            Self::Piece(Piece { region, writes, offset, length, position, announces }) => {
                (1 + u8::from(writes), announces.into(), Some(region), [offset, length, position])
            }
            Self::Lookup(region) => (3, 0, Some(region), [0; 3]),
            Self::Answer(refusal) => (4, refusal.map_or(0, |refusal| refusal as u8), None, [0; 3]),
            Self::Grant(region, access, RemoteKey { key, address }) => {
                let code = u8::from(access.reads()) | u8::from(access.writes()) << 1;
                (5, code, Some(region), [key, address, 0])
            }
            Self::Revoke(region) => (6, 0, Some(region), [0; 3]),
            Self::Release(region) => (7, 0, Some(region), [0; 3]),
        };
        let region = region.map_or([0; _], RegionHandle::to_bytes);
        Raw { kind, code, region, numbers: numbers.map(U64::new), ..Raw::new_zeroed() }
    }

    /// The record in `metadata`, if `data_bytes` may come with it.
    pub(crate) fn decode(metadata: &[u8], data_bytes: usize) -> Result<Self, LinkError> {
        let raw = Raw::read_from_bytes(metadata).map_err(|_| LinkError::Malformed)?;
        let region = || RegionHandle::from_bytes(&raw.region).map_err(|_| LinkError::Malformed);
        let record = match (raw.kind, raw.code, raw.numbers.map(U64::get), data_bytes as u64) {
            (1, code @ 0..=1, [offset, length, position], data @ 0)
            | (2, code @ 0..=1, [offset, length, position], data)
                if position.checked_add(data).is_some_and(|end| end <= length) =>
            {
                let (region, writes, announces) = (region()?, raw.kind == 2, code == 1);
                Self::Piece(Piece { region, writes, offset, length, position, announces })
            }
            (3, _, _, 0) => Self::Lookup(region()?),
            (4, 0, _, _) => Self::Answer(None),
            (4, 1, _, 0) => Self::Answer(Some(Refusal::UnknownRegion)),
            (4, 2, _, 0) => Self::Answer(Some(Refusal::OutOfBounds)),
            (4, 3, _, 0) => Self::Answer(Some(Refusal::Denied)),
            (5, code @ 1..=3, [key, address, _], 0) => {
                let access = [Access::Read, Access::Write, Access::ReadWrite][code as usize - 1];
                Self::Grant(region()?, access, RemoteKey { key, address })
            }
            (6, _, _, 0) => Self::Revoke(region()?),
            (7, _, _, 0) => Self::Release(region()?),
            _ => return Err(LinkError::Malformed),
        };
        // Every field that the record does not use must be zero.
        (record.encode().as_bytes() == metadata).then_some(record).ok_or(LinkError::Malformed)
    }

    /// Queues the record with `data`.
    pub(super) fn send(self, cx: &mut RmaContext<'_>, data: &Bytes) {
        let raw = self.encode();
        cx.link.send_control(cx.context, MessageKind::Record, 0, raw.as_bytes(), data);
    }
}
