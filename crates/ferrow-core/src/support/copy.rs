//! Copies that stay fast wherever their two ends lie.
//!
//! glibc copies more than 2 KiB with `rep movsb`. On AMD's Zen 3 that is twenty times slower when
//! the target lies 1 to 31 bytes further into its page than the source does. Small headers put
//! buffers that far apart all the time, so such a copy is made in shorter pieces.

use std::ops::Range;

use bytes::BytesMut;

const PIECE_BYTES: usize = 2 << 10;
const PAGE_BYTES: usize = 4 << 10;
const SLOW_DISTANCES: Range<usize> = 1..32;

/// The size of the pieces in which to copy `bytes` from `from` to `to`, if not all at once.
#[inline(always)]
pub fn copy_step(to: *const u8, from: *const u8, bytes: usize) -> Option<usize> {
    #[inline(never)]
    fn is_slow(to: *const u8, from: *const u8) -> bool {
        SLOW_DISTANCES.contains(&(to.addr().wrapping_sub(from.addr()) % PAGE_BYTES))
    }
    (bytes > PIECE_BYTES && is_slow(to, from)).then_some(PIECE_BYTES)
}

/// As `copy_from_slice`.
///
/// # Panics
/// When the lengths differ.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    if from.len() <= PIECE_BYTES { to.copy_from_slice(from) } else { copy_long(to, from) }
}

#[inline(never)]
fn copy_long(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    let step = copy_step(to.as_ptr(), from.as_ptr(), from.len()).unwrap_or(from.len());
    to.chunks_mut(step).zip(from.chunks(step)).for_each(|(to, from)| to.copy_from_slice(from));
}

/// As `extend_from_slice`.
#[inline(always)]
pub fn append(to: &mut BytesMut, from: &[u8]) {
    if from.len() <= PIECE_BYTES { to.extend_from_slice(from) } else { append_long(to, from) }
}

#[inline(never)]
fn append_long(to: &mut BytesMut, from: &[u8]) {
    to.reserve(from.len());
    let step = copy_step(to.as_ptr_range().end, from.as_ptr(), from.len()).unwrap_or(from.len());
    from.chunks(step).for_each(|piece| to.extend_from_slice(piece));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_copy_at_a_slow_distance_is_cut() {
        let at = std::ptr::without_provenance;
        assert_eq!(copy_step(at(1), at(8192), 5000), Some(2048));
        assert_eq!(copy_step(at(31), at(8192), 5000), Some(2048));
        assert_eq!(copy_step(at(31), at(8192), 2000), None);
        assert_eq!(copy_step(at(32), at(8192), 5000), None);
        assert_eq!(copy_step(at(0), at(8192), 5000), None);
    }

    #[test]
    fn every_byte_arrives_at_every_distance() {
        let source: Vec<u8> = (0..10_000).map(|at| (at % 251) as u8).collect();
        let (mut target, mut buffer) = (vec![0; 5000], BytesMut::new());
        for from in source.windows(target.len()).take(PAGE_BYTES) {
            copy(&mut target, from);
            buffer.clear();
            append(&mut buffer, from);
            assert!(target == from && buffer == from);
        }
    }
}
