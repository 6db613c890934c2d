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

/// The [`digest`] of a row that may come in pieces.
#[derive(Default)]
pub(crate) struct RowDigest {
    pub(crate) value: u64,
    /// Making this takes longer than the digest of a short row, so a whole row does without.
    pieces: Option<Box<XxHash3_64>>,
}

impl RowDigest {
    /// Adds the next piece of a row that has `row_bytes` in all.
    pub(crate) fn update(&mut self, piece: &[u8], row_bytes: usize) {
        if piece.len() == row_bytes {
            self.value = digest(piece);
        } else {
            let pieces = self.pieces.get_or_insert_default();
            pieces.write(piece);
            self.value = pieces.finish();
        }
    }
}
