//! A cache's segments, and what they cost.

use std::sync::Arc;

use ferrow_shm::{HUGE_PAGE_BYTES, Segment, SegmentWriter, page_bytes};

use crate::format::view::Place;
use crate::server::budget::{Account, Need, Resource, as_many_as_fit, no_memory};
use crate::{Decline, Layout};

/// A new segment is as large as the cache so far, up to this. So a terabyte takes under a hundred
/// descriptors, and a small cache takes little address space.
const MAX_SEGMENT_BYTES: usize = 16 << 30;

/// Clearing fresh pages costs as much as filling them. So while a large cache grows, another
/// worker clears this much ahead of it.
const AHEAD_BYTES: usize = 2 * HUGE_PAGE_BYTES;

/// Work that any worker on the same node may do, and nobody waits for.
pub(crate) type Errand = Box<dyn FnOnce() + Send>;

struct Lane {
    writer: SegmentWriter,
    /// The offset up to which its memory counts against the budget.
    paid: usize,
    /// The NUMA node of the workers that write it, and so of its pages.
    node: usize,
    /// Shared while a [`Space`] is in the segment.
    lease: Arc<()>,
}

impl Lane {
    /// Where the next row would start.
    fn start(&self, alignment: usize) -> usize {
        self.writer.end().next_multiple_of(alignment)
    }

    fn pay(&mut self, account: &Account, end: usize, need: Need) -> Result<(), Decline> {
        if end > self.paid {
            account.add(Resource::Memory, (end - self.paid) as u64, need)?;
            self.paid = end;
        }
        Ok(())
    }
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
    pub(super) errand: Option<Errand>,
}

impl Arena {
    pub(super) fn new(account: &Arc<Account>) -> Self {
        Self { account: account.clone(), lanes: Vec::new(), errand: None }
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
        let number = match self.lane_for(alignment, stride, node) {
            Some(number) => number,
            None => self.add_lane(stride, node, need)?,
        };
        let offset = self.lanes[number].start(alignment);
        let fitting = (self.lanes[number].writer.capacity() - offset).checked_div(stride);
        let wanted = wanted.min(fitting.unwrap_or(wanted));
        let (rows, ()) =
            as_many_as_fit(wanted, |rows| self.commit(number, offset + rows * stride, need))?;
        let Lane { writer, lease, .. } = &mut self.lanes[number];
        writer.append(&[0; Layout::MAX_ALIGNMENT][..offset - writer.end()]);
        let place = Place::in_memory(number as u16, offset, !preamble.is_empty());
        Ok(Space { rows, node, place, stride, lane: number, _lease: lease.clone() })
    }

    /// Whether `bytes` of rows without preambles fit in memory that has been provided already.
    pub(super) fn has_ready(&self, layout: &Layout, bytes: usize, node: usize) -> bool {
        let lane = self.lane_for(layout.alignment(), layout.row_bytes(), node);
        let lane = lane.map(|number| &self.lanes[number]);
        lane.is_some_and(|lane| lane.start(layout.alignment()) + bytes <= lane.writer.committed())
    }

    /// Has `fill` write the whole of `space`. Unless it returns true, nothing is kept.
    pub(super) fn write_with(
        &mut self,
        space: &Space,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        self.lanes[space.lane].writer.append_with(space.rows * space.stride, fill)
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

    /// The latest on `node` that nobody is writing, and that has room for a row.
    fn lane_for(&self, alignment: usize, stride: usize, node: usize) -> Option<usize> {
        self.lanes.iter().rposition(|lane| {
            lane.node == node
                && Arc::strong_count(&lane.lease) == 1
                && lane.start(alignment) + stride <= lane.writer.capacity()
        })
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
        self.lanes.push(Lane { writer, paid: first, node, lease: Arc::default() });
        Ok(self.lanes.len() - 1)
    }

    /// Takes memory by the huge page, except while the cache is small or the budget nearly spent.
    fn commit(&mut self, number: usize, end: usize, need: Need) -> Result<(), Decline> {
        let (account, lane) = (&self.account, &mut self.lanes[number]);
        if end <= lane.writer.committed() {
            return Ok(());
        }
        let ample = end.next_multiple_of(HUGE_PAGE_BYTES).min(lane.writer.capacity());
        let is_small = number == 0 && end <= HUGE_PAGE_BYTES;
        if is_small || lane.pay(account, ample, Need::Optional).is_err() {
            lane.pay(account, end.next_multiple_of(page_bytes()), need)?;
        }
        lane.writer.commit(ample.min(lane.paid)).map_err(no_memory)?;

        let ahead = lane.paid..(ample + AHEAD_BYTES).min(lane.writer.capacity());
        if account.held(Resource::Memory) >= 8 * AHEAD_BYTES as u64
            && ahead.start >= ample
            && !ahead.is_empty()
            && lane.pay(account, ahead.end, Need::Optional).is_ok()
        {
            self.errand = Some(Box::new(lane.writer.commit_elsewhere(ahead)));
        }
        Ok(())
    }
}
