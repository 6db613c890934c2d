//! Finding many rows without waiting for memory.

use ferrow_shm::{CACHE_LINE_BYTES, prefetch};

use crate::format::disk_index::DiskIndex;
use crate::format::index::RowIndex;
use crate::format::view::{Place, View};
use crate::model::Layout;

/// How far ahead of the caller a row is looked up. Its slot is asked for twice as far ahead.
pub(crate) const AHEAD_ROWS: usize = 16;
/// The most cache lines of a row that are asked for. From there the processor follows by itself.
const MOST_LINES: usize = AHEAD_ROWS - 1;
/// How many ids are looked up together in an index on disk.
const DISK_ROWS: usize = 256;

/// Yields the place of each id, or `None` for a miss, and keeps later rows on their way from memory.
///
/// Each step asks for one cache line from each of the coming rows: the first line of the farthest,
/// the second of the next, and so on. Asking for one whole row at a time measures no faster than
/// not asking at all.
pub(crate) struct Lookahead<'a> {
    view: &'a View,
    ids: &'a [u64],
    position: usize,
    lines: usize,
    /// The coming rows, each at its position modulo the length.
    places: [Option<Place>; AHEAD_ROWS],
    addresses: [*const u8; AHEAD_ROWS],
    /// With an index on disk, the places that were looked up last, likewise.
    from_disk: Vec<Option<Place>>,
}

impl<'a> Lookahead<'a> {
    #[inline]
    pub(crate) fn new(view: &'a View, ids: &'a [u64]) -> Self {
        let lines = lines_spanned(view.common.as_ref().map_or(0, Layout::row_bytes));
        let (places, addresses) = ([None; AHEAD_ROWS], [ids.as_ptr().cast(); AHEAD_ROWS]);
        let mut lookahead =
            Self { view, ids, position: 0, lines, places, addresses, from_disk: Vec::new() };
        ids.iter().take(AHEAD_ROWS).for_each(|&id| view.index.prefetch(id));
        (0..AHEAD_ROWS.min(ids.len())).for_each(|position| lookahead.admit(position));
        lookahead
    }

    /// Looks up the row at `position`, and moves those before it on by a line each.
    #[inline(always)]
    fn admit(&mut self, position: usize) {
        if let Some(&later) = self.ids.get(position + AHEAD_ROWS) {
            self.view.index.prefetch(later);
        }
        let place = self.ids.get(position).and_then(|&id| match &self.view.index {
            RowIndex::Memory(_) => self.view.place(id),
            RowIndex::Disk(index) => place_on_disk(index, self.ids, position, &mut self.from_disk),
        });
        self.places[position % AHEAD_ROWS] = place;
        if let Some(address) = place.and_then(|place| self.view.address(place)) {
            self.addresses[position % AHEAD_ROWS] = address;
        }
        for line in 0..self.lines {
            let row = self.addresses[position.wrapping_sub(line) % AHEAD_ROWS];
            prefetch(row.wrapping_add(line * CACHE_LINE_BYTES));
        }
    }
}

impl Iterator for Lookahead<'_> {
    type Item = Option<Place>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.position == self.ids.len() {
            return None;
        }
        let place = self.places[self.position % AHEAD_ROWS];
        self.admit(self.position + AHEAD_ROWS);
        self.position += 1;
        Some(place)
    }
}

/// It must be asked for each position in turn.
#[inline(never)]
fn place_on_disk(
    index: &DiskIndex,
    ids: &[u64],
    position: usize,
    known: &mut Vec<Option<Place>>,
) -> Option<Place> {
    if position.is_multiple_of(DISK_ROWS) {
        let found = index.get_many(&ids[position..ids.len().min(position + DISK_ROWS)]);
        *known = found.map(|it| it.map(Place).filter(|&place| place != Place::LOST)).collect();
    }
    known[position % DISK_ROWS]
}

/// How many cache lines to ask for, of rows that lie end to end from the start of one.
pub(crate) fn lines_spanned(row_bytes: usize) -> usize {
    let alignment = 1 << row_bytes.trailing_zeros().min(CACHE_LINE_BYTES.ilog2());
    (row_bytes + CACHE_LINE_BYTES - alignment).div_ceil(CACHE_LINE_BYTES).clamp(1, MOST_LINES)
}
