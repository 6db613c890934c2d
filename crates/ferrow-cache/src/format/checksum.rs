//! A digest is 64-bit XXH3, which measures twice as fast as a CRC on long rows. A checksum is the
//! low half of a digest.

use std::hash::Hasher;

use twox_hash::XxHash3_64;

#[inline]
pub(crate) fn digest(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

#[inline]
pub(crate) fn checksum(bytes: &[u8]) -> u32 {
    digest(bytes) as u32
}

/// Takes the [`digest`] of bytes that come in pieces.
#[derive(Default)]
pub(crate) struct Checksum(Box<XxHash3_64>);

impl Checksum {
    pub(crate) fn update(&mut self, piece: &[u8]) {
        self.0.write(piece);
    }

    pub(crate) fn digest(&self) -> u64 {
        self.0.finish()
    }
}
