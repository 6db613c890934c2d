//! What a packet starts with.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) const VERSION: u8 = 1;

/// Bytes follow.
pub(super) const DATA: u8 = 0;
/// An [`Offer`] follows, and then any bytes that come before those offered.
pub(super) const OFFER: u8 = 1;
/// Only the counts matter. Whatever follows is ignored, so that a later release can say there
/// which further kinds it understands.
pub(super) const BARE: u8 = 2;
/// The last packet. It takes no credit.
pub(super) const GOODBYE: u8 = 3;
/// Eight random bytes follow, to be sent back in an [`ECHO`].
pub(super) const PROBE: u8 = 4;
pub(super) const ECHO: u8 = 5;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) version: u8,
    pub(super) kind: u8,
    /// How many more packets the receiver may send.
    pub(super) credits: u8,
    /// How many more of the receiver's offers have been read.
    pub(super) pulled: u8,
    /// From the receiver's hello, or zero on a connected endpoint.
    pub(super) token: U32,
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_of_version_1_do_not_change() {
        let header =
            Header { version: VERSION, kind: OFFER, credits: 3, pulled: 4, token: 5.into() };
        let offer =
            Offer { key: 6.into(), address: 7.into(), bytes: 8.into(), following: 9.into() };
        assert_eq!(header.as_bytes(), b"\x01\x01\x03\x04\x05\0\0\0");
        assert_eq!(offer.as_bytes(), b"\x06\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x08\0\0\0\x09\0\0\0");
    }
}
