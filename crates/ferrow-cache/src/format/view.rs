//! A cache as it lies in shared memory, and the read path that server and local clients share.
//!
//! The index maps an id to a [`Place`]. A row with the cache's common layout is stored bare, so
//! such rows lie as densely as in an array. Any other row follows a preamble with its own layout.

use std::borrow::Cow;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;

use bincode::{Decode, Encode};
use bytes::Buf;
use ferrow_shm::{PrivateBytes, Segment};

use crate::format::index::RowIndex;
use crate::format::spilled::{Scratch, SpilledRows};
use crate::model::{Error, Layout, RowRef};

/// The sizes of the row and of its encoded layout, which start a preamble.
pub(crate) const SIZES_BYTES: usize = 8;

const ON_DISK: u64 = 1 << 56;
const HAS_PREAMBLE: u64 = 1 << 57;

/// Where a row is. The low 56 bits are an offset in the log, or 40 of offset and 16 of segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Place(pub(crate) NonZeroU64);

impl Place {
    /// Stands for a row that was damaged, since an index never forgets an id.
    pub(crate) const LOST: Self = Self(NonZeroU64::MAX);
    pub(crate) const MAX_DISK_OFFSET: u64 = ON_DISK - 1;

    #[inline]
    pub(crate) fn in_memory(segment: u16, offset: usize, has_preamble: bool) -> Self {
        Self::new(offset as u64 | u64::from(segment) << 40, has_preamble)
    }

    #[inline]
    pub(crate) fn on_disk(offset: u64, has_preamble: bool) -> Self {
        Self::new(offset | ON_DISK, has_preamble)
    }

    #[inline]
    fn new(bits: u64, has_preamble: bool) -> Self {
        let bits = bits | if has_preamble { HAS_PREAMBLE } else { 0 };
        Self(NonZeroU64::new(bits).expect("rows start after the segment's header"))
    }

    /// The place that is `bytes` further on.
    #[inline]
    pub(crate) fn after(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u64))
    }

    pub(crate) fn disk_offset(self) -> Option<u64> {
        (self.0.get() & ON_DISK != 0).then_some(self.0.get() & Self::MAX_DISK_OFFSET)
    }

    #[inline]
    fn offset(self) -> usize {
        (self.0.get() & ((1 << 40) - 1)) as usize
    }

    /// For a place on disk, this is beyond any segment.
    #[inline]
    fn segment(self) -> usize {
        (self.0.get() >> 40 & 0x1_ffff) as usize
    }

    #[inline]
    pub(crate) fn has_preamble(self) -> bool {
        self.0.get() & HAS_PREAMBLE != 0
    }
}

/// What stands before a row that has a layout of its own.
pub(crate) fn preamble(layout: &Layout) -> Vec<u8> {
    let sizes = [layout.row_bytes(), layout.encoded().len()].map(|n| (n as u32).to_le_bytes());
    let mut preamble = [sizes.as_flattened(), layout.encoded()].concat();
    preamble.resize(preamble_bytes(layout.encoded().len()), 0);
    preamble
}

pub(crate) fn preamble_bytes(layout_bytes: usize) -> usize {
    (SIZES_BYTES + layout_bytes).next_multiple_of(Layout::MAX_ALIGNMENT)
}

/// A row in shared memory.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) encoded_layout: &'a [u8],
    segment: &'a Segment,
    offset: usize,
}

impl Record<'_> {
    /// The row's bytes, in a form that keeps them mapped.
    pub(crate) fn pin(&self) -> SegmentSlice {
        SegmentSlice { segment: self.segment.clone(), offset: self.offset, bytes: self.bytes.len() }
    }

    /// The row's bytes, copy-on-write. `descriptor` may be asked for a segment of `view`, by number.
    pub(crate) fn map_private(
        &self,
        view: &View,
        descriptor: impl FnOnce(u32) -> Option<OwnedFd>,
    ) -> Option<PrivateBytes> {
        let number = || view.segments.iter().position(|it| std::ptr::eq(it, self.segment));
        self.segment.map_private(self.offset, self.bytes.len(), || descriptor(number()? as u32))
    }
}

pub(crate) struct SegmentSlice {
    segment: Segment,
    offset: usize,
    bytes: usize,
}

impl AsRef<[u8]> for SegmentSlice {
    fn as_ref(&self) -> &[u8] {
        self.segment.get(self.offset, self.bytes).expect("published bytes stay published")
    }
}

/// Everything that it takes to read a cache.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) index: RowIndex,
    pub(crate) segments: Vec<Segment>,
    /// The layout of the first row, once there is one.
    pub(crate) common: Option<Layout>,
    pub(crate) spilled: Option<SpilledRows>,
}

impl View {
    /// Where the row called `id` is, or `None` for a miss.
    #[inline]
    pub(crate) fn place(&self, id: u64) -> Option<Place> {
        self.index.get(id).map(Place).filter(|&place| place != Place::LOST)
    }

    /// Whether `id` is known to have no row. To a reader, an index that cannot be read is a miss too.
    #[inline]
    pub(crate) fn lacks(&self, id: u64) -> bool {
        self.index.try_get(id).is_ok_and(|found| found.is_none_or(|it| Place(it) == Place::LOST))
    }

    #[inline]
    pub(crate) fn address(&self, place: Place) -> Option<*const u8> {
        Some(self.segments.get(place.segment())?.address(place.offset()))
    }

    /// The row at `place`, unless it is on disk or newer than this view.
    #[inline(always)]
    pub(crate) fn read(&self, place: Place) -> Option<Record<'_>> {
        let (segment, start) = (self.segments.get(place.segment())?, place.offset());
        let (encoded_layout, offset, row_bytes) = if place.has_preamble() {
            let mut sizes = segment.get(start, SIZES_BYTES)?;
            let [row_bytes, layout_bytes] = [(); 2].map(|()| sizes.get_u32_le() as usize);
            let layout = segment.get(start + SIZES_BYTES, layout_bytes)?;
            (layout, start + preamble_bytes(layout_bytes), row_bytes)
        } else {
            let common = self.common.as_ref()?;
            (common.encoded(), start, common.row_bytes())
        };
        Some(Record { bytes: segment.get(offset, row_bytes)?, encoded_layout, segment, offset })
    }

    /// The row at `place`, if it is in memory and has the common layout, which takes `row_bytes`.
    #[inline(always)]
    pub(crate) fn read_bare(&self, place: Place, row_bytes: usize) -> Option<&[u8]> {
        if place.has_preamble() {
            return None;
        }
        self.segments.get(place.segment())?.get(place.offset(), row_bytes)
    }

    /// Reads the row at `place` from disk. It is `None` if it is damaged, or is not there.
    pub(crate) fn read_spilled<'a>(
        &self,
        id: u64,
        place: Place,
        scratch: &'a mut Scratch,
    ) -> Option<RowRef<'a>> {
        self.spilled.as_ref()?.read(id, place, self.common.as_ref(), scratch)
    }

    /// Shows `visit` the row at `place` on disk piece by piece, and returns its layout if it was
    /// whole.
    pub(crate) fn scan_spilled(
        &self,
        id: u64,
        place: Place,
        scratch: &mut Scratch,
        visit: impl FnMut(&[u8]),
    ) -> Option<Layout> {
        let spilled = self.spilled.as_ref()?;
        let head = spilled.head(place, self.common.as_ref())?;
        spilled.scan(id, &head, scratch, visit).map(|()| head.layout)
    }

    /// The layout of `record`, decoded only if it is not the common one.
    #[inline(always)]
    pub(crate) fn layout_of(&self, record: &Record<'_>) -> Result<Cow<'_, Layout>, Error> {
        let layout = match &self.common {
            Some(common) if std::ptr::eq(common.encoded(), record.encoded_layout) => {
                return Ok(Cow::Borrowed(common));
            }
            _ => Layout::decode(record.encoded_layout)?,
        };
        if layout.row_bytes() != record.bytes.len() {
            return Err(Error::Protocol("a stored row disagrees with its layout".into()));
        }
        Ok(Cow::Owned(layout))
    }
}
