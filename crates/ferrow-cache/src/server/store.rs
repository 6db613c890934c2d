//! The write path of one cache: its segments, its index, and what they cost.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferrow_core::Message;
use ferrow_shm::{HUGE_PAGE_BYTES, IndexWriter, Segment, SegmentWriter, page_bytes};

use super::budget::{Budget, Charge};
use crate::protocol::Refusal;
use crate::view::{Place, View, preamble};
use crate::{Error, Layout};

/// A new segment is as large as the cache so far, up to this. So a terabyte takes under a hundred
/// descriptors, and a small cache takes little address space.
const MAX_SEGMENT_BYTES: usize = 16 << 30;

/// A row is written by [`begin`](Self::begin), any number of [`write`](Self::write)s, and
/// [`publish`](Self::publish). Until then no reader can find it.
#[derive(Debug)]
pub(super) struct Store {
    pub(super) view: View,
    pub(super) charge: Arc<Charge>,
    pub(super) rows: u64,
    pub(super) data_bytes: u64,
    pub(super) uniform: bool,
    index: IndexWriter,
    segments: Vec<SegmentWriter>,
}

impl Store {
    pub(super) fn new(budget: &Arc<Budget>) -> Result<Self, Refusal> {
        let charge = Charge::new(budget);
        if !charge.add(IndexWriter::memory_bytes(0)) {
            return Err(Refusal::BudgetReached { budget_bytes: budget.limit_bytes, rows: 0 });
        }
        let index = IndexWriter::create(0).map_err(Error::io("make an index"))?;
        let view = View { index: index.reader().clone(), segments: Vec::new(), common: None };
        Ok(Self { view, charge, rows: 0, data_bytes: 0, uniform: true, index, segments: vec![] })
    }

    /// Makes room for a row in the index and in a segment, and says where it will be.
    #[inline]
    pub(super) fn begin(&mut self, layout: &Layout) -> Result<Place, Refusal> {
        if self.index.is_full() {
            self.grow_index()?;
        }
        if self.view.common.get_or_insert_with(|| layout.clone()) == layout {
            let (segment, offset) = self.make_room(layout.alignment(), layout.row_bytes())?;
            return Ok(Place::new(segment, offset, false));
        }
        self.uniform = false;
        let preamble = preamble(layout);
        let (segment, offset) =
            self.make_room(Layout::MAX_ALIGNMENT, preamble.len() + layout.row_bytes())?;
        self.write(&preamble)?;
        Ok(Place::new(segment, offset, true))
    }

    /// Adds bytes to the row that was begun. They must be no more than its layout says.
    #[inline]
    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        let end = self.newest().end() + bytes.len();
        if end > self.newest().committed() {
            self.commit(end)?;
        }
        self.newest().append(bytes);
        Ok(())
    }

    #[inline]
    pub(super) fn publish(&mut self, id: u64, place: Place, layout: &Layout) {
        self.index.insert(id, place.0);
        self.rows += 1;
        self.data_bytes += layout.row_bytes() as u64;
    }

    /// Copies of the index's descriptor, and of as many segments' as one message carries.
    pub(super) fn descriptors(&self, first_segment: usize) -> io::Result<Vec<OwnedFd>> {
        let segments = self.segments.iter().skip(first_segment).map(SegmentWriter::descriptor);
        let all = std::iter::once(self.index.descriptor()).chain(segments);
        all.take(Message::MAX_DESCRIPTORS).map(|shared| shared.try_clone_to_owned()).collect()
    }

    /// Tells local readers that the cache is dropped.
    pub(super) fn withdraw(self) {
        self.index.withdraw();
    }

    #[inline]
    fn newest(&mut self) -> &mut SegmentWriter {
        self.segments.last_mut().expect("beginning a row makes a segment")
    }

    /// Leaves the newest segment's end aligned, with `bytes` to spare.
    #[inline]
    fn make_room(&mut self, alignment: usize, bytes: usize) -> Result<(u16, usize), Refusal> {
        let padding = |segment: &SegmentWriter| segment.end().wrapping_neg() & (alignment - 1);
        match self.segments.last() {
            Some(last) if last.end() + padding(last) + bytes <= last.capacity() => {
                if let padding @ 1.. = padding(last) {
                    self.write(&[0; Layout::MAX_ALIGNMENT][..padding])?;
                }
            }
            _ => self.add_segment(bytes)?,
        }
        Ok(((self.segments.len() - 1) as u16, self.newest().end()))
    }

    #[cold]
    fn add_segment(&mut self, row_bytes: usize) -> Result<(), Refusal> {
        if self.segments.len() > usize::from(u16::MAX) {
            return Err(Refusal::Failed("the cache has as many segments as it can name".into()));
        }
        let so_far = (self.charge.bytes() as usize).min(MAX_SEGMENT_BYTES);
        // A whole number of rows, so that no huge page is taken for a tail that no row fits.
        let room = so_far.next_multiple_of(HUGE_PAGE_BYTES).next_multiple_of(row_bytes.max(1));
        let capacity = (Segment::START + room).next_multiple_of(page_bytes());
        let segment = self.paying(page_bytes(), "make a shared segment", |_| {
            let mut segment = SegmentWriter::create(capacity)?;
            segment.commit(page_bytes())?;
            Ok(segment)
        })?;
        self.view.segments.push(segment.reader().clone());
        self.segments.push(segment);
        Ok(())
    }

    /// Takes memory by the huge page, except while the cache is small or the budget nearly spent.
    #[cold]
    fn commit(&mut self, end: usize) -> Result<(), Refusal> {
        let committed = self.newest().committed();
        let ample = end.next_multiple_of(HUGE_PAGE_BYTES).min(self.newest().capacity());
        let budget = &self.charge.budget;
        let is_affordable = (ample - committed) as u64 <= budget.limit_bytes - budget.used_bytes();
        let is_small = self.segments.len() == 1 && end <= HUGE_PAGE_BYTES;
        let end =
            if is_affordable && !is_small { ample } else { end.next_multiple_of(page_bytes()) };
        self.paying(end - committed, "allocate shared memory", |store| store.newest().commit(end))
    }

    #[cold]
    fn grow_index(&mut self) -> Result<(), Refusal> {
        let [old_bytes, new_bytes] =
            [1, 2].map(|times| IndexWriter::memory_bytes(times * self.index.capacity()));
        self.paying(new_bytes, "enlarge the index", |store| store.index.grow())?;
        self.view.index = self.index.reader().clone();
        self.charge.refund(old_bytes);
        Ok(())
    }

    /// Runs `allocate` if the budget has room for the `bytes` that it takes.
    fn paying<T>(
        &mut self,
        bytes: usize,
        action: &'static str,
        allocate: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> Result<T, Refusal> {
        if !self.charge.add(bytes) {
            let budget_bytes = self.charge.budget.limit_bytes;
            return Err(Refusal::BudgetReached { budget_bytes, rows: self.rows });
        }
        Ok(allocate(self).inspect_err(|_| self.charge.refund(bytes)).map_err(Error::io(action))?)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::{Column, ElementType};

    fn filled(budget_bytes: u64, row_bytes: usize) -> Store {
        let layout = Layout::new([Column::new("x", ElementType::U8, [row_bytes as u64])]).unwrap();
        let (mut store, row) =
            (Store::new(&Budget::new(budget_bytes)).unwrap(), vec![1; row_bytes]);
        while let Ok(place) = store.begin(&layout).and_then(|at| store.write(&row).map(|()| at)) {
            store.publish(store.rows.wrapping_mul(0x1234_5678_9abc_def1), place, &layout);
        }
        store
    }

    #[test]
    fn the_charge_is_what_the_kernel_counts() {
        for row_bytes in [0, 1, 784, 3 << 20] {
            let store = filled(9 << 20, row_bytes);
            let files = store.descriptors(0).unwrap().into_iter().map(File::from);
            let held: u64 = files.map(|file| file.metadata().unwrap().blocks() * 512).sum();
            assert_eq!(store.charge.bytes(), held, "rows of {row_bytes} bytes");
            assert!(held <= 9 << 20);
        }
    }

    #[test]
    fn nearly_all_of_the_budget_goes_to_rows() {
        for row_bytes in [4000, 150_528, 1 << 20] {
            let unused = (30 << 20) - filled(30 << 20, row_bytes).data_bytes;
            assert!(unused <= (row_bytes as u64).max(600_000), "{unused} with rows of {row_bytes}");
        }
    }
}
