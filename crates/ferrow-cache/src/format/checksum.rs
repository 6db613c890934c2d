//! The low half of 64-bit XXH3, which measures twice as fast as a CRC on long rows.

use std::hash::Hasher;

use twox_hash::XxHash3_64;

#[inline]
pub(crate) fn checksum(bytes: &[u8]) -> u32 {
    XxHash3_64::oneshot(bytes) as u32
}

/// The [`checksum`] of bytes that come in pieces.
#[derive(Default)]
pub(crate) struct Checksum(XxHash3_64);

impl Checksum {
    pub(crate) fn update(&mut self, piece: &[u8]) {
        self.0.write(piece);
    }

    pub(crate) fn value(&self) -> u32 {
        self.0.finish() as u32
    }
}
