//! Dropping the recomputable caches that nobody has open.

use std::collections::BTreeMap;

use super::Client;
use crate::model::{CacheInfo, Key, Result, companion_session};

/// What [`Client::prune`] dropped, or would drop.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pruned {
    /// The caches as they last were, in the order of their keys.
    pub caches: Vec<CacheInfo>,
    /// The memory that comes free, with that of any records kept beside caches.
    pub memory_bytes: u64,
    /// The same for the spill directory.
    pub disk_bytes: u64,
}

impl Client {
    /// Drops each [recomputable](crate::CacheOptions::recomputable) cache that nobody has open and
    /// that `filter` selects, among those that the caller may drop. One that is used meanwhile stays. So does a
    /// member's share of a pool's load, unless this is a client of the pool.
    ///
    /// # Errors
    /// [`Error::Io`](crate::Error::Io) when the server's disk fails. Some caches may have been dropped.
    pub fn prune(&self, filter: impl Fn(&CacheInfo) -> bool) -> Result<Pruned> {
        self.sweep(filter, |cache| self.pool.catalog().drop_if_unused(cache))
    }

    /// What [`prune`](Self::prune) would drop now.
    pub fn prunable(&self, filter: impl Fn(&CacheInfo) -> bool) -> Result<Pruned> {
        self.sweep(filter, |_| Ok(true))
    }

    fn sweep(
        &self,
        filter: impl Fn(&CacheInfo) -> bool,
        remove: impl Fn(&CacheInfo) -> Result<bool>,
    ) -> Result<Pruned> {
        let (mut companions, mut pruned) = (self.companions_by_owner()?, Pruned::default());
        let user = self.server_info()?.user;
        let filter = |cache: &CacheInfo| (user.is_none() || cache.creator == user) && filter(cache);
        for cache in self.list()? {
            let companion = companions.remove(&cache.key);
            if cache.is_prunable()
                && companion.as_ref().is_none_or(|it| it.clients == 0)
                && !self.sees_part_of_a_load(&cache)
                && filter(&cache)
                && remove(&cache)?
            {
                companion.iter().chain([&cache]).for_each(|it| pruned.count(it));
                pruned.caches.push(cache);
            }
        }
        for (key, orphan) in companions {
            if orphan.is_prunable()
                && filter(&CacheInfo { key, ..orphan.clone() })
                && remove(&orphan)?
            {
                pruned.count(&orphan);
            }
        }
        Ok(pruned)
    }

    fn companions_by_owner(&self) -> Result<BTreeMap<Key, CacheInfo>> {
        let start = Key::new("").in_session(companion_session(""));
        let companions = self.pool.catalog().list(Some(&start), Key::is_companion)?;
        Ok(companions.into_iter().map(|it| (it.key.owner(), it)).collect())
    }

    /// Without that part the other members' rows could be neither read nor filled in.
    fn sees_part_of_a_load(&self, cache: &CacheInfo) -> bool {
        self.pool.standalone().is_some()
            && cache.share.as_ref().is_some_and(|share| share.owners.len() > 1)
    }
}

impl Pruned {
    fn count(&mut self, cache: &CacheInfo) {
        self.memory_bytes = self.memory_bytes.saturating_add(cache.memory_bytes);
        self.disk_bytes = self.disk_bytes.saturating_add(cache.disk_bytes);
    }
}
