use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use zerocopy::{FromZeros, IntoBytes};

use super::{RegionHandle, RmaError};

const WORD: usize = size_of::<AtomicU64>();

/// What peers may do to a [`Region`]. Its owner may always do both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read it.
    Read,
    /// Only write it.
    Write,
    /// Both.
    ReadWrite,
}

impl Access {
    /// Whether peers may read.
    pub fn reads(self) -> bool {
        self != Self::Write
    }

    /// Whether peers may write.
    pub fn writes(self) -> bool {
        self != Self::Read
    }
}

/// Memory that peers can reach once it is [registered](crate::Rma::register). Clones share it.
///
/// A peer may write at any moment, so it is never lent as a slice: it is read and written by copy.
/// A copy that overlaps a write gets some of each, so let a notice say when the bytes are whole.
///
/// ```
/// use ferrow_core::{Access, Region};
///
/// let region = Region::new(8, Access::Read)?;
/// region.write(2, b"row")?;
/// assert_eq!(region.into_bytes().unwrap(), b"\0\0row\0\0\0"[..]);
/// # Ok::<(), ferrow_core::RmaError>(())
/// ```
#[derive(Clone)]
pub struct Region(Arc<Memory>);

struct Memory {
    words: Box<[AtomicU64]>,
    size: usize,
    access: Access,
    handle: RegionHandle,
}

/// A region's words, once nothing else can reach them.
struct Released(Vec<u64>);

impl AsRef<[u8]> for Released {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Region {
    /// A region of `size` zero bytes, with a handle that no other has.
    ///
    /// # Errors
    /// [`RmaError::Limit`] when the memory cannot be had.
    pub fn new(size: usize, access: Access) -> Result<Self, RmaError> {
        let words = FromZeros::new_box_zeroed_with_elems(size.div_ceil(WORD)).map_err(|_| {
            RmaError::Limit(format!("there is no memory for a region of {size} bytes"))
        })?;
        let mut key = [0; 16];
        getrandom::fill(&mut key)
            .map_err(|cause| RmaError::Limit(format!("cannot make a region's key: {cause}")))?;
        Ok(Self(Arc::new(Memory { words, size, access, handle: RegionHandle::new(size, key) })))
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// What peers may do.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// The name to give to peers.
    pub fn handle(&self) -> RegionHandle {
        self.0.handle
    }

    /// Fills `into` with the bytes at `offset`.
    ///
    /// # Errors
    /// [`RmaError::OutOfBounds`].
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), RmaError> {
        let (head_bytes, words) = self.locate(offset, into.len())?;
        let (head, rest) = into.split_at_mut(head_bytes);
        let (whole, tail) = rest.as_chunks_mut::<WORD>();
        for (bytes, word) in whole.iter_mut().zip(&self.0.words[words.clone()]) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        for (at, edge) in [(offset, head), (words.end * WORD, tail)] {
            if !edge.is_empty() {
                let word = self.0.words[at / WORD].load(Relaxed).to_ne_bytes();
                edge.copy_from_slice(&word[at % WORD..][..edge.len()]);
            }
        }
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Errors
    /// [`RmaError::OutOfBounds`].
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), RmaError> {
        let (head_bytes, words) = self.locate(offset, bytes.len())?;
        let (head, rest) = bytes.split_at(head_bytes);
        let (whole, tail) = rest.as_chunks::<WORD>();
        for (bytes, word) in whole.iter().zip(&self.0.words[words.clone()]) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        for (at, edge) in [(offset, head), (words.end * WORD, tail)] {
            if !edge.is_empty() {
                // Somebody else may be writing the rest of the word.
                _ = self.0.words[at / WORD].fetch_update(Relaxed, Relaxed, |old| {
                    let mut new = old.to_ne_bytes();
                    new[at % WORD..][..edge.len()].copy_from_slice(edge);
                    Some(u64::from_ne_bytes(new))
                });
            }
        }
        Ok(())
    }

    /// How many bytes of a range come before its first whole word, and which words those are.
    fn locate(&self, offset: usize, bytes: usize) -> Result<(usize, Range<usize>), RmaError> {
        let end = offset.checked_add(bytes).filter(|end| *end <= self.size());
        end.ok_or(RmaError::OutOfBounds)?;
        let first = offset.div_ceil(WORD);
        let head = bytes.min(first * WORD - offset);
        Ok((head, first..first + (bytes - head) / WORD))
    }

    /// The first byte, for a transport whose provider reaches the memory itself. It may be read
    /// and written through for as long as a clone lives.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.words.as_ptr().cast_mut().cast()
    }

    /// The memory itself, without a copy.
    ///
    /// # Errors
    /// The region, while it is registered or has another clone.
    pub fn into_bytes(self) -> Result<Bytes, Self> {
        let Memory { words, size, .. } = Arc::try_unwrap(self.0).map_err(Self)?;
        let words = words.into_iter().map(AtomicU64::into_inner).collect();
        Ok(Bytes::from_owner(Released(words)).slice(..size))
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Memory { size, access, .. } = &*self.0;
        f.debug_struct("Region").field("size", size).field("access", access).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_is_copied_exactly_and_leaves_its_neighbours_alone() {
        const SIZE: usize = 37;
        let pattern: Vec<u8> = (1..=SIZE as u8).collect();
        for offset in 0..=SIZE {
            for length in 0..=SIZE - offset {
                let region = Region::new(SIZE, Access::ReadWrite).unwrap();
                region.write(0, &[0xff; SIZE]).unwrap();
                region.write(offset, &pattern[..length]).unwrap();
                let mut read = vec![0; length];
                region.read(offset, &mut read).unwrap();
                assert_eq!(read, pattern[..length]);

                let mut expected = [0xff; SIZE];
                expected[offset..][..length].copy_from_slice(&read);
                assert_eq!(region.into_bytes().unwrap(), expected[..]);
            }
        }
    }

    #[test]
    fn a_range_past_the_end_is_refused_even_within_the_last_word() {
        let region = Region::new(5, Access::Read).unwrap();
        for offset in [4, 6, usize::MAX] {
            assert_eq!(region.write(offset, b"ab"), Err(RmaError::OutOfBounds));
            assert_eq!(region.read(offset, &mut [0; 2]), Err(RmaError::OutOfBounds));
        }
    }

    #[test]
    fn the_memory_comes_back_in_place_once_no_clone_is_left() {
        let region = Region::new(4096, Access::Write).unwrap();
        let (clone, place) = (region.clone(), region.as_ptr());
        let region = region.into_bytes().unwrap_err();
        drop(clone);
        assert_eq!(region.into_bytes().unwrap().as_ptr(), place);
    }

    #[test]
    fn a_size_that_cannot_be_had_is_an_error() {
        assert!(matches!(Region::new(usize::MAX, Access::Read), Err(RmaError::Limit(_))));
    }

    #[test]
    fn a_handle_survives_as_bytes_and_nothing_else_passes_for_one() {
        let handle = Region::new(300, Access::Read).unwrap().handle();
        let bytes = handle.to_bytes();
        assert_eq!(bytes[..16], *b"\x01\x00FRWRMA\x2c\x01\0\0\0\0\0\0");
        assert_eq!(RegionHandle::from_bytes(&bytes), Ok(handle));
        for wrong in [&bytes[..31], &[&bytes[..], &[0]].concat(), &[2; 32]] {
            assert_eq!(RegionHandle::from_bytes(wrong), Err(RmaError::MalformedHandle));
        }
    }
}
