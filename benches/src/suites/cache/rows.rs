//! The rows that every contender reads.

use anyhow::{Result, ensure};
use ferrow_cache::{Column, ElementType, Layout};
use memmap2::{Advice, MmapMut};
use serde::{Deserialize, Serialize};

pub(super) const BATCH_ROWS: usize = 256;

/// A data set whose every word follows from its position, so that any process can check it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Rows {
    pub(super) count: usize,
    /// A multiple of 8.
    pub(super) row_bytes: usize,
}

impl Rows {
    pub(super) fn filling(bytes: usize, row_bytes: usize) -> Self {
        Self { count: bytes.div_ceil(row_bytes), row_bytes }
    }

    pub(super) fn bytes(self) -> usize {
        self.count * self.row_bytes
    }

    pub(super) fn layout(self) -> Result<Layout> {
        Ok(Layout::new([Column::new("data", ElementType::U8, [self.row_bytes as u64])])?)
    }

    pub(super) fn row(self, id: u64) -> Vec<u8> {
        let words = (id as usize * self.row_bytes / 8..).take(self.row_bytes / 8);
        words.map(word).collect::<Vec<_>>().into_flattened()
    }

    /// All the rows, in one array.
    pub(super) fn array(self) -> Result<MmapMut> {
        let mut array = buffer(self.bytes())?;
        for (position, bytes) in array.as_chunks_mut().0.iter_mut().enumerate() {
            *bytes = word(position);
        }
        Ok(array)
    }

    /// A virtual machine may hand free pages back to its host, and then pays ten times as much to
    /// touch them. Without this, that would fall on whichever contender follows a pause.
    pub(super) fn recycle_memory(self) -> Result<()> {
        buffer(2 * self.bytes()).map(drop)
    }

    /// Every id once.
    pub(super) fn shuffled(self) -> Vec<u64> {
        let mut ids: Vec<u64> = (0..self.count as u64).collect();
        fastrand::shuffle(&mut ids);
        ids
    }

    pub(super) fn check(self, ids: &[u64], batch: &[u8]) -> Result<()> {
        for (&id, row) in ids.iter().zip(batch.chunks(self.row_bytes)) {
            let expected = (id as usize * self.row_bytes / 8..).map(word);
            let is_right = row.as_chunks().0.iter().zip(expected).all(|(got, due)| *got == due);
            ensure!(is_right, "row {id} has the wrong bytes");
        }
        Ok(())
    }
}

fn word(position: usize) -> [u8; 8] {
    (position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()
}

/// Private memory that is already faulted in, on huge pages as NumPy's large arrays are.
pub(super) fn buffer(bytes: usize) -> Result<MmapMut> {
    let mut buffer = MmapMut::map_anon(bytes)?;
    // A kernel without huge pages has none for the cache either.
    _ = buffer.advise(Advice::HugePage);
    buffer.fill(0);
    Ok(buffer)
}
