//! Rendezvous hashing: each row belongs to the server that scores highest for its id.

use std::hint::select_unpredictable;
use std::ops::Range;

use ferrow_core::support::split_mix;

use crate::model::Owner;

/// Says which of a pool's servers owns each row. Adding or removing one moves only its own rows.
///
/// ```
/// use ferrow_cache::Owners;
///
/// let (all, without_last) = (Owners::new(&[11, 22, 33]), Owners::new(&[11, 22]));
/// assert!((0..1000).all(|id| all.of(id) == 2 || all.of(id) == without_last.of(id)));
/// ```
#[derive(Clone, Debug)]
pub struct Owners {
    /// For each server, what an id's hash is flipped and then multiplied by.
    seeds: Vec<[u64; 2]>,
    /// One over each server's weight. There are none if all weights are the same.
    scales: Vec<f64>,
}

impl Owners {
    /// Equal shares for the servers with these [identities](crate::ServerInfo::identity).
    pub fn new(identities: &[u64]) -> Self {
        Self::weighted(&Vec::from_iter(identities.iter().map(|&it| Owner::new(it, 1))))
    }

    /// Shares in proportion to the members' weights.
    pub fn weighted(members: &[Owner]) -> Self {
        let seeds = members.iter().map(|it| [split_mix(it.identity), split_mix(!it.identity) | 1]);
        let differ = members.iter().any(|it| it.weight != members[0].weight);
        let scales = members.iter().filter(|_| differ).map(|it| f64::from(it.weight).recip());
        Self { seeds: seeds.collect(), scales: scales.collect() }
    }

    /// The position of the owner of `id` among the servers, or 0 if there are none.
    #[inline]
    pub fn of(&self, id: u64) -> usize {
        let hash = split_mix(id);
        let scores = self.seeds.iter().map(|[flip, factor]| (hash ^ flip).wrapping_mul(*factor));
        if !self.scales.is_empty() {
            return self.first_to_arrive(scores);
        }
        let (mut best, mut owner) = (0, 0);
        for (position, score) in scores.enumerate() {
            owner = select_unpredictable(score > best, position, owner);
            best = best.max(score);
        }
        owner
    }

    /// Makes of each score an exponentially distributed time, whose rate is the server's weight.
    fn first_to_arrive(&self, scores: impl Iterator<Item = u64>) -> usize {
        let (mut first, mut owner) = (f64::INFINITY, 0);
        for (position, (score, scale)) in scores.zip(&self.scales).enumerate() {
            let gap = (!score >> 11) as f64 / (1_u64 << 53) as f64;
            // No time is less than this product, so most need no logarithm.
            if gap * scale < first {
                let time = -(1.0 - gap).ln() * scale;
                (first, owner) = if time < first { (time, position) } else { (first, owner) };
            }
        }
        owner
    }

    /// For each server, those of the `positions` in `ids` that it owns. An only owner has them all,
    /// and `ids` are not looked at.
    pub(crate) fn split(&self, ids: &[u64], positions: Positions) -> Vec<Positions> {
        if self.seeds.len() == 1 {
            return vec![positions];
        }
        let mut owned = vec![Positions::default(); self.seeds.len()];
        for position in positions.iter() {
            let runs = &mut owned[self.of(ids[position])].0;
            match runs.last_mut() {
                Some(run) if run.end == position => run.end += 1,
                _ => runs.push(position..position + 1),
            }
        }
        owned
    }
}

/// Some of the positions in a batch, kept as runs of consecutive ones.
#[derive(Clone, Default)]
pub(crate) struct Positions(Vec<Range<usize>>);

impl Positions {
    pub(crate) fn all(count: usize) -> Self {
        Self(Vec::from_iter((count > 0).then_some(0..count)))
    }

    pub(super) fn concat(parts: Vec<Self>) -> Self {
        Self(parts.into_iter().flat_map(|part| part.0).collect())
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.0.iter().cloned()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        self.runs().flatten()
    }

    pub(crate) fn len(&self) -> usize {
        self.runs().map(|run| run.len()).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rows that were loaded are found again only by the same hash.
    #[test]
    fn owners_keep_their_rows_from_version_to_version() {
        let owners = Owners::new(&[1, 2, 3]);
        assert_eq!(
            Vec::from_iter((0..12).map(|id| owners.of(id))),
            [1, 2, 0, 0, 0, 1, 1, 0, 0, 2, 0, 1]
        );
    }

    fn weighted(weights: &[u32]) -> Owners {
        Owners::weighted(&Vec::from_iter((1..).zip(weights).map(|(at, &it)| Owner::new(at, it))))
    }

    #[test]
    fn weighted_owners_keep_their_rows_from_version_to_version() {
        let owners = weighted(&[1, 2, 4]);
        assert_eq!(
            Vec::from_iter((0..12).map(|id| owners.of(id))),
            [1, 2, 0, 1, 2, 1, 1, 0, 0, 2, 2, 1]
        );
    }

    #[test]
    fn shares_follow_the_weights_and_a_server_that_comes_takes_only_its_own() {
        let (all, fewer) = (weighted(&[2, 2, 1, 5]), weighted(&[2, 2]));
        let mut owned = [0_i32; 4];
        for id in 0..100_000 {
            owned[all.of(id)] += 1;
            assert!(all.of(id) >= 2 || all.of(id) == fewer.of(id));
        }
        let due = [20_000, 20_000, 10_000, 50_000];
        assert!(owned.iter().zip(due).all(|(rows, due)| (rows - due).abs() < 500), "{owned:?}");
    }

    #[test]
    fn a_lost_servers_rows_spread_evenly_and_no_others_move() {
        let (all, fewer) = (Owners::new(&[5, 4, 3, 2, 1]), Owners::new(&[5, 4, 3, 2]));
        let (mut owned, mut inherited) = ([0i32; 5], [0i32; 4]);
        for id in (0..100_000).map(|id| id << 20) {
            owned[all.of(id)] += 1;
            match all.of(id) {
                4 => inherited[fewer.of(id)] += 1,
                owner => assert_eq!(fewer.of(id), owner),
            }
        }
        assert!(owned.iter().all(|rows| (rows - 20_000).abs() < 500), "{owned:?}");
        assert!(inherited.iter().all(|rows| (rows - 5000).abs() < 300), "{inherited:?}");
    }
}
