//! An order in which each rank reads mostly the rows that its own node holds.
//!
//! Every rank goes through the epoch's usual order, and deals each row to the next rank on its
//! owner's node. The rows that come when those ranks have their fill go to the ranks that are short.

use ferrow_cache::{Owner, Owners};

use crate::Schedule;

/// How many rows of the usual order are worked out at a time.
const STEP_ROWS: u64 = 4096;

/// Which node holds each row, and which ranks are there.
pub struct LocalOrder {
    /// For each row, its owner's position among the members.
    owners: Vec<u16>,
    /// For each member, the ranks that read it through shared memory.
    ranks_at: Vec<Vec<usize>>,
}

impl LocalOrder {
    /// `ids` has each row's id in the cache, and `homes` the identity of each rank's local member.
    pub fn new(ids: impl Iterator<Item = u64>, members: &[Owner], homes: &[Option<u64>]) -> Self {
        let owners = Owners::weighted(members);
        let ranks_at = |member: &Owner| {
            Vec::from_iter((0..homes.len()).filter(|&rank| homes[rank] == Some(member.identity)))
        };
        Self {
            owners: ids.map(|id| owners.of(id) as u16).collect(),
            ranks_at: members.iter().map(ranks_at).collect(),
        }
    }

    /// `usual`, which must be for as many rows and ranks, with its rank's rows chosen by this order.
    pub fn apply(&self, usual: &Schedule) -> Schedule {
        let Schedule { rows, ranks, .. } = *usual;
        let (own, mut chosen) = (usual.rank as usize, Vec::new());
        // The first ranks get one row more, as in the usual order.
        let mut room =
            Vec::from_iter((0..ranks).map(|it| rows / ranks + u64::from(it < rows % ranks)));
        let (mut dealt, mut surplus) = (vec![0; self.ranks_at.len()], Vec::new());
        let whole = Schedule { start: 0, rank: 0, ranks: 1, ..usual.clone() };
        for first in (0..rows).step_by(STEP_ROWS as usize) {
            for row in whole.rows(first..rows.min(first + STEP_ROWS)) {
                let owner = usize::from(self.owners[row as usize]);
                let local = &self.ranks_at[owner];
                let next = dealt[owner] % local.len().max(1);
                dealt[owner] += 1;
                match local.get(next).filter(|&&rank| room[rank] > 0) {
                    Some(&rank) => {
                        room[rank] -= 1;
                        chosen.extend((rank == own).then_some(row));
                    }
                    None => surplus.push(row),
                }
            }
        }
        let before = room[..own].iter().sum::<u64>() as usize;
        chosen.extend(&surplus[before..][..room[own] as usize]);
        // Otherwise all remote rows would come at the end of the epoch.
        let chosen = (!chosen.is_empty()).then(|| usual.reorder(&chosen).into());
        Schedule { chosen, ..usual.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(rows: u64, epoch: u64, rank: usize, ranks: usize) -> Schedule {
        let (rank, ranks) = (rank as u64, ranks as u64);
        Schedule { rows, shuffle: true, seed: 7, epoch, start: 0, rank, ranks, chosen: None }
    }

    fn members(weights: &[u32]) -> Vec<Owner> {
        (1..).zip(weights).map(|(identity, &weight)| Owner::new(identity, weight)).collect()
    }

    /// Each rank's rows, with the padding.
    fn epoch(rows: u64, number: u64, members: &[Owner], homes: &[Option<u64>]) -> Vec<Vec<u64>> {
        let (order, turns) =
            (LocalOrder::new(0..rows, members, homes), rows.div_ceil(homes.len() as u64));
        let of = |rank| order.apply(&schedule(rows, number, rank, homes.len())).rows(0..turns);
        (0..homes.len()).map(of).collect()
    }

    #[test]
    fn every_row_comes_once_before_the_padding_however_the_ranks_are_placed() {
        let members = members(&[1, 2, 4, 1]);
        let homes = [Some(2), Some(1), None, Some(2), Some(3), Some(9), Some(2)];
        for rows in (1..40).chain([4096, 10_001]) {
            let ranks = epoch(rows, rows, &members, &homes);
            let mut seen = Vec::from_iter((0..rows as usize).map(|at| ranks[at % 7][at / 7]));
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..rows), "{rows} rows");
        }
    }

    #[test]
    fn only_what_a_node_holds_beyond_its_ranks_share_travels_and_all_through_the_epoch() {
        for (weights, most) in [([1, 1, 1], 0.01), ([1, 2, 4], 4.0 / 7.0 - 1.0 / 3.0 + 0.01)] {
            let (members, homes) = (members(&weights), [1, 1, 2, 2, 3, 3].map(Some));
            let (owners, ranks) = (Owners::weighted(&members), epoch(60_000, 0, &members, &homes));
            for half in [0..5000, 5000..10_000] {
                let remote = |rank: usize| {
                    ranks[rank][half.clone()]
                        .iter()
                        .filter(|&&it| owners.of(it) != rank / 2)
                        .count()
                };
                let share = (0..6).map(remote).sum::<usize>() as f64 / 30_000.0;
                assert!(share < most, "{share}");
            }
        }
    }

    #[test]
    fn each_epoch_has_another_order_and_resumes_in_the_middle() {
        let (members, homes) = (members(&[1, 1]), [Some(1), Some(2)]);
        let [first, second] = [0, 1].map(|number| epoch(100, number, &members, &homes));
        assert_ne!(first[1], second[1]);
        let later = Schedule { start: 60, ..schedule(100, 0, 1, 2) };
        assert_eq!(
            LocalOrder::new(0..100, &members, &homes).apply(&later).rows(0..20),
            first[1][30..]
        );
    }
}
