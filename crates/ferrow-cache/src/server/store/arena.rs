//! A cache's segments, and what they cost.

use std::sync::Arc;

use ferrow_shm::{HUGE_PAGE_BYTES, Segment, SegmentWriter, page_bytes};

use crate::server::budget::{Account, Need, Resource, as_many_as_fit, no_memory};
use crate::view::Place;
use crate::{Decline, Layout};

/// A new segment is as large as the cache so far, up to this. So a terabyte takes under a hundred
/// descriptors, and a small cache takes little address space.
const MAX_SEGMENT_BYTES: usize = 16 << 30;

struct Lane {
    writer: SegmentWriter,
    /// The NUMA node of the workers that write it, and so of its pages.
    node: usize,
    /// Shared while a [`Space`] is in the segment.
    lease: Arc<()>,
}

/// Memory at the end of a segment, in which nobody else writes for as long as this is held.
pub(super) struct Space {
    pub(super) rows: usize,
    pub(super) node: usize,
    /// Of the first row. The others follow, each a `stride` further.
    pub(super) place: Place,
    pub(super) stride: usize,
    lane: usize,
    _lease: Arc<()>,
}

pub(super) struct Arena {
    account: Arc<Account>,
    lanes: Vec<Lane>,
}

impl Arena {
    pub(super) fn new(account: &Arc<Account>) -> Self {
        Self { account: account.clone(), lanes: Vec::new() }
    }

    pub(super) fn segments(&self) -> impl ExactSizeIterator<Item = &SegmentWriter> {
        self.lanes.iter().map(|lane| &lane.writer)
    }

    /// Finds memory on `node` for at least one of `wanted` rows.
    pub(super) fn reserve(
        &mut self,
        layout: &Layout,
        preamble: &[u8],
        wanted: usize,
        node: usize,
        need: Need,
    ) -> Result<Space, Decline> {
        let alignment =
            if preamble.is_empty() { layout.alignment() } else { Layout::MAX_ALIGNMENT };
        let stride = (preamble.len() + layout.row_bytes()).next_multiple_of(alignment);
        let start = |lane: &Lane| lane.writer.end().next_multiple_of(alignment);
        let is_free = |lane: &Lane| lane.node == node && Arc::strong_count(&lane.lease) == 1;
        let has_room = |lane: &Lane| start(lane) + stride <= lane.writer.capacity();
        let number = match self.lanes.iter().rposition(|lane| is_free(lane) && has_room(lane)) {
            Some(number) => number,
            None => self.add_lane(stride, node, need)?,
        };
        let offset = start(&self.lanes[number]);
        let fitting = (self.lanes[number].writer.capacity() - offset).checked_div(stride);
        let wanted = wanted.min(fitting.unwrap_or(wanted));
        let (rows, ()) =
            as_many_as_fit(wanted, |rows| self.commit(number, offset + rows * stride, need))?;
        let Lane { writer, lease, .. } = &mut self.lanes[number];
        writer.append(&[0; Layout::MAX_ALIGNMENT][..offset - writer.end()]);
        let place = Place::in_memory(number as u16, offset, !preamble.is_empty());
        Ok(Space { rows, node, place, stride, lane: number, _lease: lease.clone() })
    }

    /// Adds `bytes` to what has been written in `space`.
    pub(super) fn write(&mut self, space: &Space, bytes: &[u8]) {
        self.lanes[space.lane].writer.append(bytes);
    }

    /// Fills `space` with rows of `row_bytes` from the start of `bytes`.
    pub(super) fn fill(&mut self, space: &Space, preamble: &[u8], row_bytes: usize, bytes: &[u8]) {
        if preamble.is_empty() {
            return self.write(space, &bytes[..space.rows * row_bytes]);
        }
        let padding = &[0; Layout::MAX_ALIGNMENT][..space.stride - preamble.len() - row_bytes];
        for row in 0..space.rows {
            for part in [preamble, &bytes[row * row_bytes..][..row_bytes], padding] {
                self.write(space, part);
            }
        }
    }

    fn add_lane(&mut self, stride: usize, node: usize, need: Need) -> Result<usize, Decline> {
        if self.lanes.len() > usize::from(u16::MAX) {
            return Err(Decline::System("the cache has as many segments as it can name".into()));
        }
        let account = &self.account;
        let so_far = (account.held(Resource::Memory) as usize).clamp(1, MAX_SEGMENT_BYTES);
        // A whole number of rows, so that no huge page is taken for a tail that no row fits.
        let room = so_far.next_multiple_of(HUGE_PAGE_BYTES).next_multiple_of(stride.max(1));
        let [capacity, first] =
            [room, stride].map(|bytes| (Segment::START + bytes).next_multiple_of(page_bytes()));
        let create = || {
            let mut writer = SegmentWriter::create(capacity)?;
            writer.commit(first).map(|()| writer)
        };
        let writer = account.paying(Resource::Memory, first as u64, need, || {
            account.paying(Resource::Descriptors, 1, need, || create().map_err(no_memory))
        })?;
        self.lanes.push(Lane { writer, node, lease: Arc::default() });
        Ok(self.lanes.len() - 1)
    }

    /// Takes memory by the huge page, except while the cache is small or the budget nearly spent.
    fn commit(&mut self, number: usize, end: usize, need: Need) -> Result<(), Decline> {
        let writer = &mut self.lanes[number].writer;
        let (committed, ample) =
            (writer.committed(), end.next_multiple_of(HUGE_PAGE_BYTES).min(writer.capacity()));
        if end <= committed {
            return Ok(());
        }
        let mut up_to = |end: usize, need| {
            let commit = || writer.commit(end).map_err(no_memory);
            self.account.paying(Resource::Memory, (end - committed) as u64, need, commit)
        };
        let is_small = number == 0 && end <= HUGE_PAGE_BYTES;
        if !is_small && up_to(ample, Need::Optional).is_ok() {
            return Ok(());
        }
        up_to(end.next_multiple_of(page_bytes()), need)
    }
}
