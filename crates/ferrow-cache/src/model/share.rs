//! What ties the caches on a pool's members together.

use bincode::{Decode, Encode};

/// Makes one server's cache a part of a pool's.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Share {
    /// The same on every member, which also has a generation of its own.
    pub(crate) generation: u64,
    /// The identities that its rows are spread over. There are none if rows are put by id and can be
    /// recomputed, or the cache is from a release that fixed no owners for such rows.
    pub(crate) owners: Vec<u64>,
    /// How many rows its load had in all, once it has finished.
    pub(crate) rows: u64,
    /// The members that it was created on, in the order of their identities. There are none if it is
    /// from a release that gave all members equal shares.
    pub(crate) weights: Vec<Owner>,
}

impl Share {
    /// A member that has come since the cache was created counts with its weight `now`.
    pub(crate) fn owner(&self, identity: u64, now: u32) -> Owner {
        match self.weights.binary_search_by_key(&identity, |it| it.identity) {
            Ok(at) => self.weights[at],
            Err(_) => Owner::new(identity, if self.weights.is_empty() { 1 } else { now }),
        }
    }
}

/// One of the servers that a cache's rows are spread over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct Owner {
    /// Its [identity](crate::ServerInfo::identity).
    pub identity: u64,
    /// Its share of the rows is in proportion to this.
    pub weight: u32,
}

impl Owner {
    /// The server with this identity and weight.
    pub fn new(identity: u64, weight: u32) -> Self {
        Self { identity, weight }
    }

    /// The weight of a budget: its six leading bits, in units of 64 KiB. So machines that differ
    /// only by what their firmware keeps mostly get the same.
    pub(crate) fn weight_of(budget_bytes: u64) -> u32 {
        let units = u32::try_from(budget_bytes >> 16).unwrap_or(u32::MAX).max(1);
        let dropped = units.ilog2().saturating_sub(5);
        units >> dropped << dropped
    }
}
