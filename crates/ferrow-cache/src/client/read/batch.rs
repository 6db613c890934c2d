//! Rows that were copied out of a cache.

use std::fmt;

use ferrow_core::support::copy;
use zerocopy::IntoBytes;

use crate::model::{Layout, RowRef};
use crate::protocol::row_stream::Piece;

/// Rows of any layouts, with the misses marked. [`Cache::gather_batch`](crate::Cache::gather_batch)
/// fills it, and reuses its memory.
#[derive(Clone, Default)]
pub struct Batch {
    /// Words, so that the bytes are aligned for any element.
    buffer: Vec<u128>,
    end: usize,
    /// Each row's position in `layouts` and offset in `buffer`.
    rows: Vec<Option<(usize, usize)>>,
    layouts: Vec<Layout>,
}

impl Batch {
    /// A batch with no rows.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many ids were asked for.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether no ids were asked for.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The row of the id at `position`, or `None` for a miss or a position past the end.
    pub fn get(&self, position: usize) -> Option<RowRef<'_>> {
        let (layout, offset) = (*self.rows.get(position)?)?;
        let layout = &self.layouts[layout];
        Some(RowRef { layout, bytes: &self.buffer.as_bytes()[offset..][..layout.row_bytes()] })
    }

    /// The row of each id, in order, or `None` for a miss.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Option<RowRef<'_>>> {
        (0..self.len()).map(|position| self.get(position))
    }

    pub(super) fn clear(&mut self) {
        self.end = 0;
        self.rows.clear();
        self.layouts.clear();
    }

    /// Adds a miss, or the next piece of a row. Memory is taken only for bytes that have come.
    pub(super) fn push(&mut self, piece: Option<Piece<'_>>) {
        let Some(Piece { layout, bytes, is_first, is_last }) = piece else {
            return self.rows.push(None);
        };
        if is_first {
            self.end = self.end.next_multiple_of(layout.alignment());
        }
        let start = self.end;
        self.end += bytes.len();
        if self.end > self.buffer.as_bytes().len() {
            self.buffer.resize(self.end.div_ceil(size_of::<u128>()), 0);
        }
        copy(&mut self.buffer.as_mut_bytes()[start..self.end], bytes);
        if is_last {
            if self.layouts.last() != Some(layout) {
                self.layouts.push(layout.clone());
            }
            self.rows.push(Some((self.layouts.len() - 1, self.end - layout.row_bytes())));
        }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("rows", &self.len()).field("bytes", &self.end).finish()
    }
}
