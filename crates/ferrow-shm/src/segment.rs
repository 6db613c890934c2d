//! Bytes that are appended once and never change.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicUsize, fence};
use std::sync::{Arc, Mutex};

use ferrow_core::support::copy;

use crate::mapping::{Format, HEADER_BYTES, HUGE_PAGE_BYTES, Mapping, Writers};
use crate::private::{PrivateBytes, SegmentFile};

const FORMAT: Format =
    Format { name: c"ferrow-segment", signature: *b"\x01\x00FRWSEG", writers: Writers::Creator };
/// The header's word that holds the offset at which the published bytes end.
const END_WORD: usize = 1;

/// A reader's view of a segment. Clones share one mapping.
#[derive(Clone, Debug)]
pub struct Segment(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    mapping: Mapping,
    file: SegmentFile,
}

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
        Ok(Self::new(Mapping::open(&FORMAT, descriptor)?, descriptor))
    }

    fn new(mapping: Mapping, descriptor: BorrowedFd<'_>) -> Self {
        Self(Arc::new(Shared { mapping, file: SegmentFile::of(descriptor) }))
    }

    /// The `bytes` bytes at `offset`, or `None` unless all of them have been appended.
    #[inline]
    pub fn get(&self, offset: usize, bytes: usize) -> Option<&[u8]> {
        let published = self.0.mapping.words()[END_WORD].load(Relaxed) as usize;
        fence(Acquire);
        if offset < Self::START
            || offset.checked_add(bytes)? > published.min(self.0.mapping.bytes())
        {
            return None;
        }
        // SAFETY: the range is inside the mapping, which the seals keep from shrinking, and it is
        // published, so its only writer will not touch it again.
        Some(unsafe { std::slice::from_raw_parts(self.0.mapping.base().add(offset), bytes) })
    }

    /// Like [`get`](Self::get), in a copy-on-write mapping of their own. That takes the segment's
    /// descriptor, for which `descriptor` is asked unless it has been kept from an earlier call.
    ///
    /// It is also `None` if that is another file's, or the process has 16,384 such mappings.
    pub fn map_private(
        &self,
        offset: usize,
        bytes: usize,
        descriptor: impl FnOnce() -> Option<OwnedFd>,
    ) -> Option<PrivateBytes> {
        self.get(offset, bytes)?;
        self.0.file.map(offset, bytes, descriptor)
    }

    /// Where `offset` is, or would be, for [`prefetch`](crate::prefetch()).
    #[inline]
    pub fn address(&self, offset: usize) -> *const u8 {
        self.0.mapping.base().wrapping_add(offset)
    }
}

/// The one writer of a segment. Room that is not used takes address space, and no memory.
#[derive(Debug)]
pub struct SegmentWriter {
    segment: Segment,
    file: Arc<OwnedFd>,
    end: usize,
    preallocator: Arc<Preallocator>,
}

impl SegmentWriter {
    /// An empty segment whose offsets run from [`Segment::START`] to `capacity`.
    ///
    /// # Errors
    /// When descriptors, address space or memory have run out, or `capacity` is below the start.
    pub fn create(capacity: usize) -> io::Result<Self> {
        let (mapping, file) = Mapping::create(&FORMAT, capacity)?;
        let segment = Segment::new(mapping, file.as_fd());
        let (end, turn) = Default::default();
        let preallocator = Arc::new(Preallocator { segment: segment.clone(), end, turn });
        let mut writer = Self { segment, file: file.into(), end: 0, preallocator };
        writer.publish(Segment::START);
        Ok(writer)
    }

    /// What another process gives to [`Segment::open`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The same descriptor, for a thread that may outlive this writer.
    pub fn shared_descriptor(&self) -> Arc<OwnedFd> {
        self.file.clone()
    }

    /// A reader for this process, which shares the writer's mapping.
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
        self.segment.0.mapping.bytes()
    }

    /// What provides this segment's memory. Another thread may use it while this one writes.
    #[inline]
    pub fn preallocator(&self) -> &Arc<Preallocator> {
        &self.preallocator
    }

    /// Copies `bytes` to the end, and publishes them.
    ///
    /// # Panics
    /// When they would pass the [capacity](Self::capacity).
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) {
        let end = self.end + bytes.len();
        copy(self.unpublished(self.end..end), bytes);
        self.publish(end);
    }

    /// Lends the bytes at the offsets in `range`, which readers cannot get yet.
    ///
    /// # Panics
    /// Unless `range` lies between the [end](Self::end) and the [capacity](Self::capacity).
    #[inline]
    pub fn unpublished(&mut self, range: Range<usize>) -> &mut [u8] {
        assert!(self.end <= range.start, "the bytes are published");
        assert!(range.start.max(range.end) <= self.capacity(), "the segment is full");
        // SAFETY: the range is inside the writable mapping. It is not published, so no other slice
        // covers it, and it cannot be published while this one borrows the writer.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.segment.0.mapping.base().add(range.start),
                range.len(),
            )
        }
    }

    /// Moves the end to `end`, so that readers can get the bytes before it.
    ///
    /// # Panics
    /// Unless it lies between the [end](Self::end) and the [capacity](Self::capacity).
    #[inline]
    pub fn publish(&mut self, end: usize) {
        assert!((self.end..=self.capacity()).contains(&end), "the end is out of range");
        self.end = end;
        self.segment.0.mapping.words()[END_WORD].store(end as u64, Release);
    }
}

/// Backs a segment with memory ahead of the writes that will fill it. That is faster than a fault
/// for each page, and makes a shortage an error instead of a signal.
#[derive(Debug)]
pub struct Preallocator {
    segment: Segment,
    end: AtomicUsize,
    /// Held for one huge page at a time, so that no two threads clear the same one.
    turn: Mutex<()>,
}

impl Preallocator {
    /// The offset up to which the segment has memory.
    #[inline]
    pub fn committed(&self) -> usize {
        self.end.load(Relaxed)
    }

    /// Provides memory up to `offset`. Each aligned 2 MiB that it completes becomes a huge page, if
    /// the kernel has one.
    ///
    /// # Errors
    /// When the system is out of memory.
    pub fn commit(&self, offset: usize) -> io::Result<()> {
        let offset = offset.min(self.segment.0.mapping.bytes());
        while self.committed() < offset {
            let _turn = self.turn.lock();
            let start = self.committed();
            let end = offset.clamp(start, (start + 1).next_multiple_of(HUGE_PAGE_BYTES));
            self.segment.0.mapping.commit(start..end)?;
            self.end.store(end, Relaxed);
        }
        Ok(())
    }
}
