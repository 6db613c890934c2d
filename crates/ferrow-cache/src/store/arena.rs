//! A cache's segments of shared memory, which grow within the budget.

use std::sync::Arc;

use ferrow_shm::{HUGE_PAGE_BYTES, Segment, SegmentWriter, VolatileSlice, page_bytes};

use super::budget::{Account, Need, Resource, as_many_as_fit, no_memory};
use crate::format::checksum::digest;
use crate::format::view::Place;
use crate::model::{Decline, Layout};

/// A new segment is as large as the cache so far, up to this. So a terabyte takes under a hundred
/// descriptors, and a small cache takes little address space.
const MAX_SEGMENT_BYTES: usize = 16 << 30;

/// Clearing fresh pages costs as much as filling them. So another thread commits memory ahead of a
/// growing cache: an eighth of its size in whole huge pages, and at most this.
const PREFAULT_BYTES: usize = 2 * HUGE_PAGE_BYTES;

/// Commits memory ahead of need. Any thread on the same node may run it, and nobody waits for it.
pub(crate) type Prefault = Box<dyn FnOnce() + Send>;

struct OpenSegment {
    writer: SegmentWriter,
    /// The offset up to which its memory counts against the budget.
    charged: usize,
    /// The NUMA node of the workers that write it, and so of its pages.
    node: usize,
    /// Shared while a [`Space`] is in the segment.
    lease: Arc<()>,
}

impl OpenSegment {
    fn next_offset(&self, alignment: usize) -> usize {
        self.writer.end().next_multiple_of(alignment)
    }

    fn charge(&mut self, account: &Account, end: usize, need: Need) -> Result<(), Decline> {
        if end > self.charged {
            account.charge(Resource::Memory, (end - self.charged) as u64, need)?;
            self.charged = end;
        }
        Ok(())
    }
}

/// Memory at the end of a segment, in which nobody else writes for as long as this is held. If it
/// is dropped unpublished, later rows take the memory.
pub(super) struct Space {
    pub(super) rows: usize,
    pub(super) node: usize,
    /// The distance from one row to the next.
    pub(super) stride: usize,
    segment: usize,
    offset: usize,
    preamble_bytes: usize,
    row_bytes: usize,
    _lease: Arc<()>,
}

pub(super) struct Arena {
    account: Arc<Account>,
    segments: Vec<OpenSegment>,
}

impl Arena {
    pub(super) fn new(account: &Arc<Account>) -> Self {
        Self { account: account.clone(), segments: Vec::new() }
    }

    pub(super) fn segments(&self) -> impl ExactSizeIterator<Item = &SegmentWriter> {
        self.segments.iter().map(|segment| &segment.writer)
    }

    /// Finds memory on `node` for at least one of `wanted` rows, and writes their preambles.
    pub(super) fn reserve(
        &mut self,
        layout: &Layout,
        preamble: &[u8],
        wanted: usize,
        node: usize,
        need: Need,
    ) -> Result<Space, Decline> {
        let (preamble_bytes, row_bytes) = (preamble.len(), layout.row_bytes());
        let alignment =
            if preamble_bytes == 0 { layout.alignment() } else { Layout::MAX_ALIGNMENT };
        let stride = (preamble_bytes + row_bytes).next_multiple_of(alignment);
        let segment = match self.find_segment(alignment, stride, node) {
            Some(number) => number,
            None => self.add_segment(stride, node, need)?,
        };
        let offset = self.segments[segment].next_offset(alignment);
        let fitting = (self.segments[segment].writer.capacity() - offset).checked_div(stride);
        let wanted = wanted.min(fitting.unwrap_or(wanted));
        let rows =
            as_many_as_fit(wanted, |rows| self.commit(segment, offset + rows * stride, need))?;
        let _lease = self.segments[segment].lease.clone();
        let space =
            Space { rows, node, stride, segment, offset, preamble_bytes, row_bytes, _lease };
        if preamble_bytes > 0 {
            let slots = self.memory(&space).chunks_mut(stride);
            slots.for_each(|slot| slot[..preamble_bytes].copy_from_slice(preamble));
        }
        Ok(space)
    }

    /// Whether `rows` rows without preambles fit in memory that is committed already.
    pub(super) fn has_committed(&self, layout: &Layout, rows: usize, node: usize) -> bool {
        self.find_segment(layout.alignment(), layout.row_bytes(), node).is_some_and(|number| {
            let segment = &self.segments[number];
            let end = segment.next_offset(layout.alignment()) + rows * layout.row_bytes();
            end <= segment.writer.preallocator().committed()
        })
    }

    /// Copies all the rows of `space`, or the piece of its one row that begins at `start`. Returns
    /// the memory from the first byte written on.
    pub(super) fn write(&mut self, space: &Space, start: usize, mut bytes: VolatileSlice) -> &[u8] {
        let memory = &mut self.memory(space)[space.preamble_bytes + start..];
        if space.preamble_bytes == 0 || space.rows == 1 {
            bytes.copy_to(memory);
        } else {
            let rows = memory.chunks_mut(space.stride);
            rows.for_each(|row| bytes.split_off(space.row_bytes).copy_to(row));
        }
        memory
    }

    /// The digest of the first row in `space`.
    pub(super) fn digest(&mut self, space: &Space) -> u64 {
        digest(&self.memory(space)[space.preamble_bytes..][..space.row_bytes])
    }

    /// Lets readers get the rows of `space`, and returns the place of the first.
    pub(super) fn publish(&mut self, space: &Space) -> Place {
        self.segments[space.segment].writer.publish(space.offset + space.rows * space.stride);
        Place::in_memory(space.segment as u16, space.offset, space.preamble_bytes > 0)
    }

    /// Charges for the memory that is due to be committed beyond `space`, if there is any.
    pub(super) fn prefault(&mut self, space: &Space) -> Option<Prefault> {
        let ahead = PREFAULT_BYTES.min(self.account.held(Resource::Memory) as usize / 8);
        let ahead = ahead - ahead % HUGE_PAGE_BYTES;
        let segment = &mut self.segments[space.segment];
        let used = (space.offset + space.rows * space.stride).next_multiple_of(HUGE_PAGE_BYTES);
        let end = segment.writer.capacity().min(used + ahead);
        if ahead == 0 || end <= segment.charged {
            return None;
        }
        segment.charge(&self.account, end, Need::Optional).ok()?;
        let preallocator = segment.writer.preallocator().clone();
        // The put that needs the memory reports any shortage.
        Some(Box::new(move || _ = preallocator.commit(end)))
    }

    fn memory(&mut self, space: &Space) -> &mut [u8] {
        let range = space.offset..space.offset + space.rows * space.stride;
        self.segments[space.segment].writer.unpublished(range)
    }

    /// The latest segment on `node` that nobody is writing, and that has room for a row.
    fn find_segment(&self, alignment: usize, stride: usize, node: usize) -> Option<usize> {
        self.segments.iter().rposition(|segment| {
            segment.node == node
                && Arc::strong_count(&segment.lease) == 1
                && segment.next_offset(alignment) + stride <= segment.writer.capacity()
        })
    }

    fn add_segment(&mut self, stride: usize, node: usize, need: Need) -> Result<usize, Decline> {
        if self.segments.len() > usize::from(u16::MAX) {
            return Err(Decline::System("the cache has as many segments as it can name".into()));
        }
        let account = &self.account;
        let so_far = (account.held(Resource::Memory) as usize).clamp(1, MAX_SEGMENT_BYTES);
        // A whole number of rows, so that no huge page is taken for a tail that no row fits.
        let room = so_far.next_multiple_of(HUGE_PAGE_BYTES).next_multiple_of(stride.max(1));
        let [capacity, charged] =
            [room, stride].map(|bytes| (Segment::START + bytes).next_multiple_of(page_bytes()));
        let create = || {
            let writer = SegmentWriter::create(capacity)?;
            writer.preallocator().commit(charged).map(|()| writer)
        };
        let writer = account.charge_for(Resource::Memory, charged as u64, need, || {
            account.charge_for(Resource::Descriptors, 1, need, || create().map_err(no_memory))
        })?;
        self.segments.push(OpenSegment { writer, charged, node, lease: Arc::default() });
        Ok(self.segments.len() - 1)
    }

    /// Takes memory by the huge page, except while the cache is small or the budget nearly spent.
    fn commit(&mut self, number: usize, end: usize, need: Need) -> Result<(), Decline> {
        let (account, segment) = (&self.account, &mut self.segments[number]);
        if end <= segment.writer.preallocator().committed() {
            return Ok(());
        }
        let huge_end = end.next_multiple_of(HUGE_PAGE_BYTES).min(segment.writer.capacity());
        let is_small = number == 0 && end <= HUGE_PAGE_BYTES;
        if is_small || segment.charge(account, huge_end, Need::Optional).is_err() {
            segment.charge(account, end.next_multiple_of(page_bytes()), need)?;
        }
        segment.writer.preallocator().commit(huge_end.min(segment.charged)).map_err(no_memory)
    }
}
