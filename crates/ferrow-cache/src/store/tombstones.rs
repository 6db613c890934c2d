//! What a pool has dropped. A member that was away learns it from the others, through a client.

use std::collections::HashMap;

use bincode::{Decode, Encode};

use crate::model::Key;
use crate::protocol::Scope;

/// Past this many, the oldest is forgotten.
const MAX_SCOPES: usize = 16 << 10;

/// For each scope, the generation up to which its caches are dropped.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub(crate) struct Tombstones(HashMap<Scope, u64>);

impl Tombstones {
    pub(super) fn record(&mut self, scope: Scope, through: u64) {
        let known = self.0.entry(scope).or_default();
        *known = through.max(*known);
        if self.0.len() > MAX_SCOPES
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, through)| **through)
        {
            self.0.remove(&oldest);
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(scope, through)| self.record(scope, through));
    }

    /// It is zero if nothing was dropped.
    pub(crate) fn of_scope(&self, scope: Scope) -> u64 {
        self.0.get(&scope).copied().unwrap_or(0)
    }

    pub(super) fn of_key(&self, key: &Key) -> u64 {
        Scope::around(key).map(|scope| self.of_scope(scope)).into_iter().fold(0, u64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_only_the_oldest_is_forgotten() {
        let mut tombstones = Tombstones::default();
        (1..=MAX_SCOPES as u64 + 1).for_each(|n| tombstones.record(Scope(n), n));
        tombstones.record(Scope(2), 1);
        assert_eq!([1, 2, 3].map(|n| tombstones.of_scope(Scope(n))), [0, 2, 3]);
    }
}
