//! A cache as it lies in shared memory, and the read path that server and local clients share.
//!
//! The index maps an id to a [`Place`]. A row with the cache's common layout is stored bare, so
//! such rows lie as densely as in an array. Any other row follows a preamble with its own layout.

use std::num::NonZeroU64;

use bytes::Buf;
use ferrow_shm::{Index, Segment};

use crate::{Error, Layout};

/// How many rows ahead of the one being read its bytes are asked for, and twice that its slot.
const LOOKAHEAD_ROWS: usize = 8;
/// How much of a row is asked for. From there on the processor follows by itself.
const PREFETCH_BYTES: usize = 1024;
/// The sizes of the row and of its encoded layout, which start a preamble.
const SIZES_BYTES: usize = 8;

/// From the lowest bit: 40 of offset, 16 of segment, and one that says there is a preamble.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place(pub(crate) NonZeroU64);

impl Place {
    pub(crate) fn new(segment: u16, offset: usize, has_preamble: bool) -> Self {
        let bits = offset as u64 | u64::from(segment) << 40 | u64::from(has_preamble) << 56;
        Self(NonZeroU64::new(bits).expect("rows start after the segment's header"))
    }

    fn offset(self) -> usize {
        (self.0.get() & ((1 << 40) - 1)) as usize
    }

    fn segment(self) -> usize {
        usize::from((self.0.get() >> 40) as u16)
    }

    fn has_preamble(self) -> bool {
        self.0.get() >> 56 & 1 == 1
    }
}

/// What stands before a row that has a layout of its own.
pub(crate) fn preamble(layout: &Layout) -> Vec<u8> {
    let sizes = [layout.row_bytes(), layout.encoded().len()].map(|n| (n as u32).to_le_bytes());
    let mut preamble = [sizes.as_flattened(), layout.encoded()].concat();
    preamble.resize(preamble_bytes(layout.encoded().len()), 0);
    preamble
}

fn preamble_bytes(layout_bytes: usize) -> usize {
    (SIZES_BYTES + layout_bytes).next_multiple_of(Layout::MAX_ALIGNMENT)
}

/// A stored row.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) encoded_layout: &'a [u8],
    segment: &'a Segment,
    offset: usize,
}

impl Record<'_> {
    /// The row's bytes, in a form that keeps them mapped.
    pub(crate) fn pin(&self) -> Pinned {
        Pinned { segment: self.segment.clone(), offset: self.offset, bytes: self.bytes.len() }
    }
}

pub(crate) struct Pinned {
    segment: Segment,
    offset: usize,
    bytes: usize,
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        self.segment.get(self.offset, self.bytes).expect("published bytes stay published")
    }
}

/// Everything that it takes to read a cache.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) index: Index,
    pub(crate) segments: Vec<Segment>,
    /// The layout of the first row, once there is one.
    pub(crate) common: Option<Layout>,
}

impl View {
    /// The row called `id`, or `None` for a miss.
    #[inline]
    pub(crate) fn find(&self, id: u64) -> Result<Option<Record<'_>>, Error> {
        let Some(place) = self.index.get(id) else { return Ok(None) };
        match self.record(Place(place)) {
            None => Err(Error::Protocol("the index points outside the rows".into())),
            record => Ok(record),
        }
    }

    /// Finds each of `ids`. Memory is slow to answer but takes many questions at once, so later
    /// rows and slots are asked for while the caller is busy with this one.
    #[inline]
    pub(crate) fn find_each<'a>(
        &'a self,
        ids: &'a [u64],
    ) -> impl Iterator<Item = Result<Option<Record<'a>>, Error>> {
        ids.iter().take(2 * LOOKAHEAD_ROWS).for_each(|&id| self.index.prefetch(id));
        ids.iter().take(LOOKAHEAD_ROWS).for_each(|&id| self.prefetch_row(id));
        ids.iter().enumerate().map(move |(position, &id)| {
            if let Some(&later) = ids.get(position + 2 * LOOKAHEAD_ROWS) {
                self.index.prefetch(later);
            }
            if let Some(&soon) = ids.get(position + LOOKAHEAD_ROWS) {
                self.prefetch_row(soon);
            }
            self.find(id)
        })
    }

    #[inline]
    fn prefetch_row(&self, id: u64) {
        if let Some(place) = self.index.get(id).map(Place)
            && let Some(segment) = self.segments.get(place.segment())
        {
            let likely_bytes = self.common.as_ref().map_or(0, Layout::row_bytes);
            segment.prefetch(place.offset(), likely_bytes.clamp(1, PREFETCH_BYTES));
        }
    }

    #[inline]
    fn record(&self, place: Place) -> Option<Record<'_>> {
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

    /// The layout of `record`, decoded only if it is not the common one.
    pub(crate) fn layout_of(&self, record: &Record<'_>) -> Result<Layout, Error> {
        let layout = match &self.common {
            Some(common) if common.encoded() == record.encoded_layout => common.clone(),
            _ => Layout::decode(record.encoded_layout)?,
        };
        if layout.row_bytes() != record.bytes.len() {
            return Err(Error::Protocol("a stored row disagrees with its layout".into()));
        }
        Ok(layout)
    }
}
