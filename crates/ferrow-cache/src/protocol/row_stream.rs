//! Rows as they travel from the server to a remote client.
//!
//! A stream is cut into parts of one message each. A part lists the runs of rows that *begin* in
//! it, and its payload is the bytes of rows, end to end. Its last row may go on in later parts,
//! so neither side ever buffers a large row.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use ferrow_core::support::BufferPool;

use crate::model::{Error, Layout, RowRef};
use crate::protocol::{LIST_BYTES, MAX_IDS, Run};

/// The most payload in a part. It is still in the processor's cache when it is copied out.
pub(crate) const PART_BYTES: usize = 256 << 10;
/// From this size on a row is sent from where it lies, in parts of its own. Smaller ones are copied
/// together.
pub(crate) const IN_PLACE_BYTES: usize = 32 << 10;
/// At least what a run takes in a message, apart from its layout.
const RUN_BYTES: usize = 16;

/// The list of runs for one message, in either direction.
#[derive(Debug, Default)]
pub(crate) struct Runs {
    runs: Vec<Run>,
    list_bytes: usize,
    rows: usize,
}

impl Runs {
    pub(crate) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// How many more rows the message may list.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        if self.list_bytes < LIST_BYTES { MAX_IDS - self.rows } else { 0 }
    }

    /// Adds rows with the encoded `layout`, or misses.
    #[inline]
    pub(crate) fn push(&mut self, layout: Option<&[u8]>, rows: usize) {
        self.rows += rows;
        match self.runs.last_mut() {
            Some(run) if run.layout.as_deref() == layout => run.rows += rows as u32,
            _ => {
                self.list_bytes += RUN_BYTES + layout.map_or(0, <[u8]>::len);
                self.runs.push(Run { rows: rows as u32, layout: layout.map(Vec::from) });
            }
        }
    }

    pub(crate) fn take(&mut self) -> Vec<Run> {
        std::mem::take(self).runs
    }
}

/// Assembles parts.
#[derive(Debug, Default)]
pub(crate) struct Packer {
    pub(crate) runs: Runs,
    pub(crate) payload: BytesMut,
    pool: BufferPool,
}

impl Packer {
    #[inline]
    pub(crate) fn room_for_bytes(&self) -> usize {
        PART_BYTES - self.payload.len()
    }

    /// Takes the part, and starts the next.
    pub(crate) fn take(&mut self) -> (Vec<Run>, Bytes) {
        let payload = if self.payload.len() < PART_BYTES / 2 {
            // A queue of short parts must not hold on to a long buffer for each.
            let copy = Bytes::copy_from_slice(&self.payload);
            self.payload.clear();
            copy
        } else {
            let mut used = std::mem::replace(&mut self.payload, self.pool.take(PART_BYTES));
            let payload = used.split().freeze();
            self.pool.give_back(used, PART_BYTES);
            payload
        };
        (self.runs.take(), payload)
    }
}

/// A row, or as much of it as one part holds.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) bytes: &'a [u8],
    pub(crate) is_first: bool,
    pub(crate) is_last: bool,
}

impl<'a> From<RowRef<'a>> for Piece<'a> {
    #[inline]
    fn from(RowRef { layout, bytes }: RowRef<'a>) -> Self {
        Self { layout, bytes, is_first: true, is_last: true }
    }
}

/// Takes parts apart, and trusts nothing in them.
#[derive(Debug, Default)]
pub(crate) struct Unpacker {
    runs: std::vec::IntoIter<Run>,
    /// It is empty if the bytes lie elsewhere.
    payload: Bytes,
    /// How long the part is, and how much of it has been given out.
    part_bytes: usize,
    offset: usize,
    /// The layout of the row that began last, and how many more rows its run has.
    layout: Option<Layout>,
    run_rows: u32,
    /// What is still to come of that row.
    awaited_bytes: usize,
}

impl Unpacker {
    /// Takes the next part, once the last has no more pieces.
    pub(crate) fn accept(&mut self, runs: Vec<Run>, payload: Bytes) -> Result<(), Error> {
        self.accept_elsewhere(runs, payload.len()).map(|()| self.payload = payload)
    }

    /// The same for a part whose bytes the caller keeps, and finds by [`span`](Self::span).
    pub(crate) fn accept_elsewhere(&mut self, runs: Vec<Run>, bytes: usize) -> Result<(), Error> {
        if runs.iter().map(|run| u64::from(run.rows)).sum::<u64>() > MAX_IDS as u64 {
            return Err(malformed("one message holds too many rows"));
        }
        (self.runs, self.part_bytes, self.offset) = (runs.into_iter(), bytes, 0);
        Ok(())
    }

    /// Whether the part has another piece. If not, its memory is let go.
    #[inline]
    pub(crate) fn has_piece(&mut self) -> Result<bool, Error> {
        let has_bytes = self.offset < self.part_bytes;
        if self.awaited_bytes > 0 && has_bytes || self.awaited_bytes == 0 && self.run_rows > 0 {
            return Ok(true);
        }
        self.next_run()
    }

    /// The next piece, which there must be, or `None` for a miss.
    #[inline]
    pub(crate) fn piece(&mut self) -> Option<Piece<'_>> {
        let (range, is_first, is_last) = self.advance()?;
        Some(Piece {
            layout: self.layout.as_ref()?,
            bytes: &self.payload[range],
            is_first,
            is_last,
        })
    }

    /// The same without its bytes, and where in the part they are.
    pub(crate) fn span(&mut self) -> Option<(Piece<'_>, Range<usize>)> {
        let (range, is_first, is_last) = self.advance()?;
        Some((Piece { layout: self.layout.as_ref()?, bytes: &[], is_first, is_last }, range))
    }

    /// The size of the row that began last, unless that was a miss.
    pub(crate) fn row_bytes(&self) -> Option<usize> {
        self.layout.as_ref().map(Layout::row_bytes)
    }

    #[inline]
    fn advance(&mut self) -> Option<(Range<usize>, bool, bool)> {
        let is_first = self.awaited_bytes == 0;
        if is_first {
            self.run_rows -= 1;
            self.awaited_bytes = self.row_bytes()?;
        }
        let (start, bytes) = (self.offset, self.awaited_bytes.min(self.part_bytes - self.offset));
        self.offset += bytes;
        self.awaited_bytes -= bytes;
        Some((start..self.offset, is_first, self.awaited_bytes == 0))
    }

    fn next_run(&mut self) -> Result<bool, Error> {
        match self.runs.find(|run| run.rows > 0) {
            run if self.awaited_bytes > 0 && (run.is_some() || self.run_rows > 0) => {
                Err(malformed("a row has fewer bytes than its layout says"))
            }
            Some(run) => {
                if self.layout.as_ref().map(Layout::encoded) != run.layout.as_deref() {
                    self.layout = run.layout.as_deref().map(Layout::decode).transpose()?;
                }
                self.run_rows = run.rows;
                Ok(true)
            }
            None if self.offset < self.part_bytes => {
                Err(malformed("a row has more bytes than its layout says"))
            }
            None => {
                self.payload = Bytes::new();
                Ok(false)
            }
        }
    }
}

fn malformed(problem: &str) -> Error {
    Error::Protocol(problem.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Column, ElementType};

    fn run(rows: u32, row_bytes: u64) -> Run {
        let layout = Layout::new([Column::new("x", ElementType::U8, [row_bytes])]).unwrap();
        Run { rows, layout: Some(layout.encoded().to_vec()) }
    }

    fn unpack(parts: &[(&[Run], &str)]) -> Result<String, Error> {
        let (mut unpacker, mut seen) = (Unpacker::default(), String::new());
        for (runs, payload) in parts {
            unpacker.accept(runs.to_vec(), Bytes::copy_from_slice(payload.as_bytes()))?;
            while unpacker.has_piece()? {
                let piece = unpacker.piece();
                seen += piece.map_or("miss", |piece| str::from_utf8(piece.bytes).unwrap());
                seen += if piece.is_none_or(|piece| piece.is_last) { ";" } else { "+" };
            }
        }
        Ok(seen)
    }

    #[test]
    fn a_row_may_span_parts() {
        let last = [Run { rows: 1, layout: None }, run(2, 0)];
        let seen = unpack(&[(&[run(2, 3)], "aaab"), (&[], "b"), (&last, "b")]);
        assert_eq!(seen.unwrap(), "aaa;b+b+b;miss;;;");
    }

    #[test]
    fn runs_that_disagree_with_the_payload_are_refused() {
        for (run, problem) in
            [(run(3, 3), "fewer bytes"), (run(1, 3), "more bytes"), (run(u32::MAX, 0), "too many")]
        {
            assert!(unpack(&[(&[run], "aaab")]).unwrap_err().to_string().contains(problem));
        }
    }
}
