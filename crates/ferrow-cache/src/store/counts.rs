//! The counts of a cache's rows.

use crate::format::sequence::Sequence;

#[derive(Clone, Debug, Default)]
pub(crate) struct RowCounts {
    pub(crate) rows: u64,
    pub(crate) rows_by_numa_node: Vec<u64>,
    pub(crate) data_bytes: u64,
    pub(crate) id_bounds: Option<(u64, u64)>,
    /// Whether some row has a layout of its own.
    pub(crate) is_mixed: bool,
    pub(crate) damaged_rows: u64,
    /// The rows of a cache that spills which are not in its files.
    pub(crate) unsaved_rows: u64,
    pub(crate) sequence: Sequence,
}

impl RowCounts {
    pub(super) fn add(&mut self, rows: usize, row_bytes: usize, has_preamble: bool) {
        self.rows += rows as u64;
        self.data_bytes += rows as u64 * row_bytes as u64;
        self.is_mixed |= has_preamble;
    }

    #[inline]
    pub(super) fn include(&mut self, id: u64) {
        let (lowest, highest) = self.id_bounds.unwrap_or((id, id));
        self.id_bounds = Some((lowest.min(id), highest.max(id)));
    }

    pub(super) fn add_in_memory(&mut self, node: usize, rows: usize) {
        self.rows_by_numa_node.resize(self.rows_by_numa_node.len().max(node + 1), 0);
        self.rows_by_numa_node[node] += rows as u64;
    }

    /// Takes out a row. Its size may have gone with it, so it counts as an average one.
    pub(super) fn remove(&mut self) {
        self.data_bytes -= self.data_bytes / self.rows.max(1);
        self.rows = self.rows.saturating_sub(1);
    }
}
