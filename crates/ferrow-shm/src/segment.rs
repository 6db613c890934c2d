//! Bytes that are appended once and never change.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use crate::mapping::{Format, HEADER_BYTES, Mapping, Writers, copy};

const FORMAT: Format =
    Format { name: c"ferrow-segment", signature: *b"\x01\x00FRWSEG", writers: Writers::Creator };
/// The header's word that holds the offset at which the published bytes end.
const END_WORD: usize = 1;

/// A reader's view of a segment. Clones share one mapping.
#[derive(Clone, Debug)]
pub struct Segment(Arc<Mapping>);

impl Segment {
    /// The offset of the first byte appended. It is aligned to a cache line, and may differ in
    /// another release.
    pub const START: usize = HEADER_BYTES;

    /// Maps the segment behind [`SegmentWriter::descriptor`], which may then be closed.
    ///
    /// The seals cannot stop the creator, so this trusts it never to change a published byte.
    /// Take descriptors only from a process that you would let write this one's memory.
    ///
    /// # Errors
    /// When it is not a sealed segment of this version, or address space has run out.
    pub fn open(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self(Arc::new(Mapping::open(&FORMAT, descriptor)?)))
    }

    /// The `bytes` bytes at `offset`, or `None` unless all of them have been appended.
    #[inline]
    pub fn get(&self, offset: usize, bytes: usize) -> Option<&[u8]> {
        let published = self.0.words()[END_WORD].load(Relaxed) as usize;
        fence(Acquire);
        if offset < Self::START || offset.checked_add(bytes)? > published.min(self.0.bytes()) {
            return None;
        }
        // SAFETY: the range is inside the mapping, which the seals keep from shrinking, and it is
        // published, so its only writer will not touch it again.
        Some(unsafe { std::slice::from_raw_parts(self.0.base().add(offset), bytes) })
    }

    /// Where `offset` is, or would be, for [`prefetch`](crate::prefetch()).
    #[inline]
    #[doc(hidden)]
    pub fn address(&self, offset: usize) -> *const u8 {
        self.0.base().wrapping_add(offset)
    }
}

/// The one writer of a segment. Room that is not used takes address space, and no memory.
#[derive(Debug)]
pub struct SegmentWriter {
    segment: Segment,
    file: Arc<OwnedFd>,
    end: usize,
    committed: usize,
}

impl SegmentWriter {
    /// An empty segment whose offsets run from [`Segment::START`] to `capacity`.
    ///
    /// # Errors
    /// When descriptors, address space or memory have run out, or `capacity` is below the start.
    pub fn create(capacity: usize) -> io::Result<Self> {
        let (mapping, file) = Mapping::create(&FORMAT, capacity)?;
        let segment = Segment(Arc::new(mapping));
        let mut writer = Self { segment, file: file.into(), end: 0, committed: 0 };
        writer.publish(Segment::START);
        Ok(writer)
    }

    /// What another process gives to [`Segment::open`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The same descriptor, for a thread that may outlive this writer.
    #[doc(hidden)]
    pub fn shared_descriptor(&self) -> Arc<OwnedFd> {
        self.file.clone()
    }

    /// A reader for this process, which shares the writer's mapping.
    #[doc(hidden)]
    pub fn reader(&self) -> &Segment {
        &self.segment
    }

    /// The offset that the next byte will have.
    #[inline]
    pub fn end(&self) -> usize {
        self.end
    }

    /// The offset that [`end`](Self::end) cannot pass.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.segment.0.bytes()
    }

    /// The offset up to which [`commit`](Self::commit) has provided memory.
    #[inline]
    #[doc(hidden)]
    pub fn committed(&self) -> usize {
        self.committed
    }

    /// Provides memory up to `offset`, ahead of the appends that will fill it. That is faster than
    /// a fault for each page, and a step that completes an aligned 2 MiB gets a huge page, if
    /// the kernel has one.
    ///
    /// # Errors
    /// When the system is out of memory.
    #[doc(hidden)]
    pub fn commit(&mut self, offset: usize) -> io::Result<()> {
        self.segment.0.commit(self.committed..offset)?;
        self.committed = offset.clamp(self.committed, self.capacity());
        Ok(())
    }

    /// Returns a task for another thread, which provides the memory for `range`. It leaves little
    /// to do for the [`commit`](Self::commit) that follows, and that reports any shortage.
    #[doc(hidden)]
    pub fn commit_elsewhere(&self, range: Range<usize>) -> impl FnOnce() + Send + use<> {
        let segment = self.segment.clone();
        move || _ = segment.0.commit(range)
    }

    /// Copies `bytes` to the end, and publishes them.
    ///
    /// # Panics
    /// When they would pass the [capacity](Self::capacity).
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.capacity() - self.end, "the segment is full");
        // SAFETY: the range is inside the writable mapping. It is not published, so no slice
        // covers it, `bytes` included.
        unsafe { copy(self.segment.0.base().add(self.end), bytes.as_ptr(), bytes.len()) };
        self.publish(self.end + bytes.len());
    }

    /// Lends `fill` the next `bytes` bytes to write, and publishes them if it returns true.
    ///
    /// # Panics
    /// When they would pass the [capacity](Self::capacity).
    #[doc(hidden)]
    pub fn append_with(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8]) -> bool) -> bool {
        assert!(bytes <= self.capacity() - self.end, "the segment is full");
        // SAFETY: the range is inside the writable mapping. It is not published, so no other slice
        // covers it, and this one ends with the call.
        let space =
            unsafe { std::slice::from_raw_parts_mut(self.segment.0.base().add(self.end), bytes) };
        let is_filled = fill(space);
        if is_filled {
            self.publish(self.end + bytes);
        }
        is_filled
    }

    #[inline]
    fn publish(&mut self, end: usize) {
        self.end = end;
        self.segment.0.words()[END_WORD].store(end as u64, Release);
    }
}
