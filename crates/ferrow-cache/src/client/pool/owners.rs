//! Rendezvous hashing: each row belongs to the server that scores highest for its id.

use std::hint::select_unpredictable;
use std::ops::Range;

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
}

impl Owners {
    /// Among the servers with these [identities](crate::ServerInfo::identity).
    pub fn new(identities: &[u64]) -> Self {
        let seeds = |&identity| [scramble(identity), scramble(!identity) | 1];
        Self { seeds: identities.iter().map(seeds).collect() }
    }

    /// The position of the owner of `id` among the identities, or 0 if there are none.
    #[inline]
    pub fn of(&self, id: u64) -> usize {
        let (hash, mut best, mut owner) = (scramble(id), 0, 0);
        for (position, [flip, factor]) in self.seeds.iter().enumerate() {
            let score = (hash ^ flip).wrapping_mul(*factor);
            owner = select_unpredictable(score > best, position, owner);
            best = best.max(score);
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

/// One step of SplitMix64.
#[inline]
fn scramble(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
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
