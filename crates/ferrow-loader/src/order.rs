//! Which rows a rank reads in an epoch, and in which order.
//!
//! All ranks share one order. Of its *positions*, each rank takes every `ranks`-th. Checkpoints
//! hold a position, so the order of a seed and an epoch must never change.

use std::ops::Range;
use std::sync::Arc;

use ferrow_core::support::split_mix;

const ROUNDS: usize = 6;
const LANES: usize = 8;
/// A Feistel network on fewer bits than twice this favours some orders.
const MIN_HALF_BITS: u32 = 4;

/// One rank's rows, from some position to the end of an epoch.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// How many rows there are.
    pub rows: u64,
    /// Whether their order is random.
    pub shuffle: bool,
    /// With the epoch, it decides the order and the augmentations.
    pub seed: u64,
    /// The number of the epoch.
    pub epoch: u64,
    /// How many positions all ranks together have left behind.
    pub start: u64,
    /// This rank, from 0.
    pub rank: u64,
    /// How many ranks there are.
    pub ranks: u64,
    /// This rank's rows of the whole epoch, if a [`LocalOrder`](crate::LocalOrder) has chosen them.
    pub chosen: Option<Arc<[u64]>>,
}

impl Schedule {
    /// The row that this rank reads at each of `turns`. Past its end the order starts again.
    pub fn rows(&self, turns: Range<u64>) -> Vec<u64> {
        if let Some(chosen) = &self.chosen {
            let at = |turn| (self.position(turn) / self.ranks) as usize % chosen.len();
            return turns.map(|turn| chosen[at(turn)]).collect();
        }
        let wrapped = |it| if it < self.rows { it } else { it % self.rows };
        let mut rows = Vec::from_iter(turns.map(|turn| wrapped(self.position(turn))));
        if self.shuffle {
            Permutation::new(self.rows, self.key(0)).apply(&mut rows);
        }
        rows
    }

    /// The seed of the augmentations at `turn`. It is the same for whichever rank has the position.
    pub fn seed_at(&self, turn: u64) -> u64 {
        split_mix(self.key(1).wrapping_add(self.position(turn)))
    }

    /// Puts the rows of one rank in an order of their own.
    pub(crate) fn reorder(&self, rows: &[u64]) -> Vec<u64> {
        let mut order = Vec::from_iter(0..rows.len() as u64);
        if self.shuffle {
            Permutation::new(rows.len() as u64, self.key(2 + self.rank)).apply(&mut order);
        }
        order.into_iter().map(|at| rows[at as usize]).collect()
    }

    fn position(&self, turn: u64) -> u64 {
        self.start + turn * self.ranks + self.rank
    }

    fn key(&self, purpose: u64) -> u64 {
        split_mix(split_mix(split_mix(self.seed) ^ self.epoch) ^ purpose)
    }
}

/// A Feistel network on the next power of two, applied again until its result is in range.
struct Permutation {
    length: u64,
    low_bits: u32,
    high_bits: u32,
    keys: [u64; ROUNDS],
}

impl Permutation {
    fn new(length: u64, key: u64) -> Self {
        let bits = (u64::BITS - length.saturating_sub(1).leading_zeros()).max(2 * MIN_HALF_BITS);
        let keys = std::array::from_fn(|round| split_mix(key.wrapping_add(round as u64)));
        Self { length, low_bits: bits / 2, high_bits: bits - bits / 2, keys }
    }

    /// The values go through the network side by side, so that their multiplications overlap.
    fn apply(&self, values: &mut [u64]) {
        let mut outside = Vec::from_iter(0..values.len());
        while !outside.is_empty() {
            for group in outside.chunks(LANES) {
                let mut lanes = [0; LANES];
                lanes.iter_mut().zip(group).for_each(|(lane, &at)| *lane = values[at]);
                group.iter().zip(self.network(lanes)).for_each(|(&at, lane)| values[at] = lane);
            }
            outside.retain(|&at| values[at] >= self.length);
        }
    }

    fn network(&self, mut lanes: [u64; LANES]) -> [u64; LANES] {
        let hash = |half: u64, key: u64, bits: u32| {
            let product = (half ^ key).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            (product ^ product >> 32).wrapping_mul(0x94d0_49bb_1331_11eb) >> (u64::BITS - bits)
        };
        let Self { low_bits, high_bits, .. } = *self;
        for &[first, second] in self.keys.as_chunks().0 {
            for lane in &mut lanes {
                *lane ^= hash(*lane & ((1 << low_bits) - 1), first, high_bits) << low_bits;
                *lane ^= hash(*lane >> low_bits, second, low_bits);
            }
        }
        lanes
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn shuffled(rows: u64, epoch: u64) -> Schedule {
        Schedule { rows, shuffle: true, seed: 7, epoch, start: 0, rank: 0, ranks: 1, chosen: None }
    }

    fn order(rows: u64, epoch: u64) -> Vec<u64> {
        shuffled(rows, epoch).rows(0..rows)
    }

    #[test]
    fn every_row_comes_once() {
        for rows in (0..300).chain([1023, 1024, 1025, 60_000]) {
            let mut order = order(rows, rows);
            order.sort_unstable();
            assert!(order.into_iter().eq(0..rows), "{rows} rows");
        }
    }

    #[test]
    fn the_order_that_checkpoints_refer_to_stays() {
        assert_eq!(order(10, 3), [6, 3, 9, 1, 4, 8, 2, 0, 7, 5]);
        assert_eq!(shuffled(1 << 40, 0).rows(0..2), [255737369735, 785640210787]);
    }

    #[test]
    fn all_orders_of_four_rows_are_about_as_likely() {
        let mut counts = HashMap::<_, u32>::new();
        (0..12_000).for_each(|epoch| *counts.entry(order(4, epoch)).or_default() += 1);
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (410..590).contains(count)), "{counts:?}");
    }

    #[test]
    fn a_batch_of_a_data_set_sorted_by_class_is_as_mixed_as_chance_makes_it() {
        let order = order(100_000, 0);
        let chi_squared = |batch: &[u64; 250]| {
            let mut counts = [0.0_f64; 10];
            batch.iter().for_each(|row| counts[*row as usize / 10_000] += 1.0);
            counts.iter().map(|count| (count - 25.0).powi(2) / 25.0).sum::<f64>()
        };
        let mean = order.as_chunks().0.iter().map(chi_squared).sum::<f64>() / 400.0;
        assert!((8.3..9.7).contains(&mean), "{mean}, with nine degrees of freedom");
    }

    #[test]
    fn ranks_share_the_order_and_its_draws_and_pad_from_its_start() {
        let whole = shuffled(10, 0);
        let last = Schedule { start: 3, rank: 2, ranks: 3, ..whole.clone() };
        let order = order(10, 0);
        assert_eq!(last.rows(0..3), [order[5], order[8], order[1]]);
        assert_eq!(last.seed_at(1), whole.seed_at(8));
        assert_ne!(last.seed_at(2), whole.seed_at(1));
    }
}
