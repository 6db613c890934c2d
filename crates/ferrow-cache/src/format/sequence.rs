//! Rows that were stored in the order of their ids, as a load's are, and so are found by arithmetic.
//!
//! The index has them too. But under shuffled reads a slot of it is one more miss of every cache
//! of the processor, which is a quarter of the cost of a row of 784 bytes.

use bincode::{Decode, Encode};
use ferrow_core::support;
use ferrow_shm::{CACHE_LINE_BYTES, prefetch};

use crate::format::lookahead::{AHEAD_ROWS, lines_spanned};
use crate::format::view::{Place, View};

/// Past this many stretches the sequence grows no more. A segment makes one.
const MAX_STRETCHES: usize = 256;
/// How many rows are found before they are copied.
const ROWS_AT_ONCE: usize = 1024;

/// Consecutive ids whose rows are in memory, and have the common layout.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub(crate) struct Sequence {
    first_id: u64,
    rows: u64,
    /// For each stretch of rows that lie end to end: how many rows come before it, and its place.
    stretches: Vec<(u64, Place)>,
}

impl Sequence {
    /// Copies rows of the common layout to `out`, from the first of `ids` on, for as long as most of
    /// them are in the sequence and they fit. Says how many.
    pub(crate) fn gather(
        &self,
        view: &View,
        ids: &[u64],
        row_bytes: usize,
        out: &mut [u8],
    ) -> usize {
        let ids = &ids[..ids.len().min(out.len().checked_div(row_bytes).unwrap_or(0))];
        let (mut rows, mut done) = (Vec::new(), 0);
        for ids in ids.chunks(ROWS_AT_ONCE) {
            // Nothing hides the wait for the index here, as the look-ahead does.
            let outside =
                ids.iter().filter(|&&id| id.wrapping_sub(self.first_id) >= self.rows).count();
            if ids.len() < AHEAD_ROWS || outside > ids.len() / 16 {
                break;
            }
            rows.clear();
            rows.reserve(ids.len());
            for &id in ids {
                let place = self.place(id, row_bytes).or_else(|| view.place(id));
                let Some(row) = place.and_then(|place| view.read_bare(place, row_bytes)) else {
                    break;
                };
                rows.push(row);
            }
            copy(&rows, row_bytes, &mut out[done * row_bytes..]);
            done += rows.len();
            if rows.len() < ids.len() {
                break;
            }
        }
        done
    }

    #[inline(always)]
    fn place(&self, id: u64, row_bytes: usize) -> Option<Place> {
        let row = Some(id.wrapping_sub(self.first_id)).filter(|&row| row < self.rows)?;
        let later = self.stretches.partition_point(|&(before, _)| before <= row);
        let &(before, place) = self.stretches.get(later.wrapping_sub(1))?;
        Some(place.after((row.wrapping_sub(before) as usize).wrapping_mul(row_bytes)))
    }

    /// Takes as many of `ids` as continue it. Their rows lie end to end from `place` on.
    pub(crate) fn extend(&mut self, ids: &[u64], place: Place, row_bytes: usize) {
        if self.rows == 0 {
            self.first_id = ids.first().copied().unwrap_or(0);
        }
        let next = self.first_id.wrapping_add(self.rows);
        let rows = (0..).zip(ids).take_while(|&(row, &id)| id == next.wrapping_add(row)).count();
        let end = self.place(next.wrapping_sub(1), row_bytes).map(|last| last.after(row_bytes));
        if rows > 0 && end != Some(place) {
            if self.stretches.len() == MAX_STRETCHES {
                return;
            }
            self.stretches.push((self.rows, place));
        }
        self.rows += rows as u64;
    }
}

/// Asks for the coming rows a line each at a time, as [`Lookahead`](crate::format::lookahead::Lookahead) does.
fn copy(rows: &[&[u8]], row_bytes: usize, out: &mut [u8]) {
    let (lines, mut places) = (lines_spanned(row_bytes), out.chunks_exact_mut(row_bytes));
    for step in 0..rows.len() + AHEAD_ROWS {
        for line in 0..lines {
            if let Some(row) = rows.get(step.wrapping_sub(line)) {
                prefetch(row.as_ptr().wrapping_add(line * CACHE_LINE_BYTES));
            }
        }
        if let Some(row) = rows.get(step.wrapping_sub(AHEAD_ROWS))
            && let Some(place) = places.next()
        {
            support::copy(place, row);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn whatever_is_stored_a_sequence_gives_each_id_its_own_place_or_none() {
        let mut random = fastrand::Rng::with_seed(1);
        for first in [0, 1000, u64::MAX - 50] {
            let (mut sequence, mut places) = (Sequence::default(), HashMap::new());
            let (mut next, mut offset, mut stray) = (first, 64, 1 << 40);
            for _ in 0..1000 {
                let mut ids = Vec::from_iter((0..random.u64(1..5)).map(|n| next.wrapping_add(n)));
                next = next.wrapping_add(ids.len() as u64);
                stray += 1;
                ids.extend(random.bool().then_some(stray));
                let place = Place::in_memory(0, offset, false);
                sequence.extend(&ids, place, 10);
                places.extend((0..).zip(&ids).map(|(row, &id)| (id, place.after(10 * row))));
                offset += 10 * ids.len();
            }
            assert_eq!(sequence.stretches.len(), MAX_STRETCHES);
            let found =
                places.iter().filter_map(|(&id, &due)| Some((sequence.place(id, 10)?, due)));
            let count = found.inspect(|(place, due)| assert_eq!(place, due)).count();
            assert_eq!(count as u64, sequence.rows);
        }
    }
}
