//! The rows in this process's own memory: the baseline for speed, and the truth for bytes.

use std::io::{self, Read};

use anyhow::Result;
use ferrow::cache::{Column, ElementType, Layout};

use crate::source::{DATA, Sink};

const GENERATED_ROWS: u64 = 200_000;

#[derive(Default)]
pub(super) struct PlainArray {
    bytes: Vec<u8>,
    /// Where each row ends.
    ends: Vec<usize>,
    largest_row: usize,
}

impl PlainArray {
    /// Passes `source` through, and keeps what is read from it.
    pub(super) fn recording(&mut self, source: impl Read) -> impl Read {
        Recording { source, copy: &mut self.bytes }
    }

    /// Says how the bytes recorded last divide into rows.
    pub(super) fn mark_rows(&mut self, rows: u64, row_bytes: usize) {
        let start = self.ends.last().copied().unwrap_or(0);
        self.ends.extend((1..=rows as usize).map(|row| start + row * row_bytes));
        self.largest_row = self.largest_row.max(row_bytes);
    }

    pub(super) fn largest_row(&self) -> usize {
        self.largest_row
    }

    /// Puts rows end to end in `out`, and returns their length.
    pub(super) fn gather(&self, ids: &[u64], out: &mut [u8]) -> usize {
        // Rows of one size are found by arithmetic, as they would be in a real array.
        let size = self.largest_row;
        let is_uniform = self.ends.len().checked_mul(size) == Some(self.bytes.len());
        ids.iter().fold(0, |written, &id| {
            let row = match id as usize {
                id if is_uniform => &self.bytes[id * size..][..size],
                0 => &self.bytes[..self.ends[0]],
                id => &self.bytes[self.ends[id - 1]..self.ends[id]],
            };
            out[written..][..row.len()].copy_from_slice(row);
            written + row.len()
        })
    }
}

struct Recording<'a, R> {
    source: R,
    copy: &'a mut Vec<u8>,
}

impl<R: Read> Read for Recording<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.copy.extend_from_slice(&buffer[..count]);
        Ok(count)
    }
}

/// Passes random rows of MNIST's shape to `sink`.
pub(super) fn generate(sink: &mut Sink) -> Result<()> {
    let layout = Layout::new([Column::new(DATA, ElementType::U8, [28, 28])])?;
    let mut noise = blake3::Hasher::new().finalize_xof();
    sink(&layout, GENERATED_ROWS, &mut noise)
}
