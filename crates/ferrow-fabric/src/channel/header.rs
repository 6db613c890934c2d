//! The fixed parts of a packet.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) const VERSION: u8 = 2;

/// Bytes follow.
pub(super) const DATA: u8 = 0;
/// Any bytes follow that come before those offered, and then an [`Offer`].
pub(super) const OFFER: u8 = 1;
/// Only the header matters. Whatever follows is ignored, so that a later release can say there
/// which further kinds it understands.
pub(super) const BARE: u8 = 2;
/// The last packet.
pub(super) const GOODBYE: u8 = 3;
/// Eight random bytes follow, to be sent back in an [`ECHO`].
pub(super) const PROBE: u8 = 4;
pub(super) const ECHO: u8 = 5;
/// A tag of eight bytes follows, and then a whole message's payload.
pub(super) const MESSAGE: u8 = 6;
/// A number of two bytes follows.
pub(super) const SIGNAL: u8 = 7;

pub(super) const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) version: u8,
    pub(super) kind: u8,
    /// How many more of the receiver's offers have been read.
    pub(super) pulled: u8,
    pub(super) reserved: u8,
    /// How many packets came before. A large one may complete after a later one.
    pub(super) sequence: U32,
    /// From the receiver's hello.
    pub(super) token: U64,
    /// The sender's latest receipt.
    pub(super) acknowledged: U64,
    pub(super) credit: U64,
}

/// Bytes that stay in the sender's memory, for the receiver to read from there.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Offer {
    pub(super) key: U64,
    pub(super) address: U64,
    pub(super) bytes: U32,
    /// How many bytes of later offers belong right behind these.
    pub(super) following: U32,
    /// If the bytes are a whole message, its tag.
    pub(super) tag: U64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_of_version_2_do_not_change() {
        let counting = Vec::from_iter(0..32);
        let header = Header::read_from_bytes(&counting).unwrap();
        assert_eq!([header.version, header.kind, header.pulled], [0, 1, 2]);
        assert_eq!(header.sequence, 0x0706_0504);
        let words = [header.token, header.acknowledged, header.credit];
        assert_eq!(words.map(|word| word.get() as u8), [8, 16, 24]);

        let offer = Offer::read_from_bytes(&counting).unwrap();
        assert_eq!([offer.key, offer.address, offer.tag].map(|word| word.get() as u8), [0, 8, 24]);
        assert_eq!([offer.bytes, offer.following].map(U32::get), [0x1312_1110, 0x1716_1514]);
    }
}
