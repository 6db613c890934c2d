//! A block through which one process hands bytes to another that does not trust it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::mapping::{Format, HEADER_BYTES, Mapping, Writers, copy};
use crate::volatile::VolatileSlice;

const FORMAT: Format =
    Format { name: c"ferrow-staging", signature: *b"\x01\x00FRWSTG", writers: Writers::Creator };

/// The reader's side of a staging block. Its writer may change it at any moment.
///
/// ```
/// use ferrow_shm::{Staging, StagingWriter};
///
/// let mut writer = StagingWriter::create(4096)?;
/// let reader = Staging::open(writer.descriptor())?;
/// writer.write(100, b"row");
/// let mut copy = [0; 3];
/// reader.get(100, 3).unwrap().copy_to(&mut copy);
/// assert!(&copy == b"row" && reader.get(4094, 3).is_none());
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Staging(Mapping);

impl Staging {
    /// Maps the block behind [`StagingWriter::descriptor`], which may then be closed.
    ///
    /// # Errors
    /// When it is not a sealed block of this version, or address space has run out.
    pub fn open(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        Mapping::open(&FORMAT, descriptor).map(Self)
    }

    /// How many bytes it holds.
    pub fn capacity(&self) -> usize {
        self.0.bytes() - HEADER_BYTES
    }

    /// The `bytes` bytes at `offset`, unless they would pass the end.
    pub fn get(&self, offset: usize, bytes: usize) -> Option<VolatileSlice<'_>> {
        // SAFETY: the range is inside the mapping, which the seals keep from shrinking, and no
        // reference to it is ever made.
        self.address(offset, bytes).map(|start| unsafe { VolatileSlice::new(start, bytes) })
    }

    fn address(&self, offset: usize, bytes: usize) -> Option<*mut u8> {
        let is_inside = offset.checked_add(bytes)? <= self.capacity();
        is_inside.then(|| self.0.base().wrapping_add(HEADER_BYTES + offset))
    }
}

/// The one writer of a staging block. A page takes memory once it is written.
#[derive(Debug)]
pub struct StagingWriter {
    block: Staging,
    file: OwnedFd,
}

impl StagingWriter {
    /// A block of `capacity` zeros.
    ///
    /// # Errors
    /// When descriptors, address space or memory have run out.
    pub fn create(capacity: usize) -> io::Result<Self> {
        let (mapping, file) = Mapping::create(&FORMAT, capacity.saturating_add(HEADER_BYTES))?;
        Ok(Self { block: Staging(mapping), file })
    }

    /// What another process gives to [`Staging::open`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    /// When they would pass the end.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let start = self.block.address(offset, bytes.len()).expect("the bytes fit in the block");
        // SAFETY: the range is inside the writable mapping, which no slice covers.
        unsafe { copy(start, bytes.as_ptr(), bytes.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_comes_back_whole_from_every_place_in_a_page() {
        let mut writer = StagingWriter::create(10_000).unwrap();
        let reader = Staging::open(writer.descriptor()).unwrap();
        let bytes: Vec<u8> = (0..5000).map(|at| (at % 251) as u8).collect();
        let mut out = bytes.clone();
        for offset in 0..4096 {
            out.fill(0);
            writer.write(offset, &bytes);
            reader.get(offset, out.len()).unwrap().copy_to(&mut out);
            assert!(out == bytes, "at {offset}");
        }
    }
}
