//! The catalog of a pool: all members are asked, and the newest generation that was not dropped is
//! current. So all clients come to the same one.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::{Catalog, Load, Opened};
use super::routing::ShareSpec;
use super::{OpenCache, Pool, in_parallel, is_unreachable};
use crate::client::connection::{Attached, ConnectionManager, Handle, unexpected_reply};
use crate::model::{
    CacheInfo, CacheOptions, DEFAULT_SESSION, Error, Key, Missing, Owner, Rejection, Result,
    companion_session,
};
use crate::protocol::{self, MAX_IDS, Refusal, Reply, Request, Scope, Target};

/// How many fingerprints an error names.
const EXAMPLES: usize = 3;
/// How often opening starts again because the cache was dropped, or a member left, meanwhile.
const ATTEMPTS: usize = 4;

pub(super) struct PoolCatalog<'a> {
    pub(super) pool: &'a Arc<Pool>,
}

/// The newest cache of one key.
struct Found {
    info: CacheInfo,
    spec: ShareSpec,
    /// A member whose cache of this key is standalone, while others have another.
    standalone_on: Option<u64>,
}

impl Catalog for PoolCatalog<'_> {
    fn list(&self, start: Option<&Key>, is_wanted: fn(&Key) -> bool) -> Result<Vec<CacheInfo>> {
        Ok(self.current(start, is_wanted)?.into_iter().map(|found| found.info).collect())
    }

    fn stat(&self, key: &Key) -> Result<CacheInfo> {
        Ok(self.find_usable(key)?.ok_or_else(|| Missing::Cache(key.clone()))?.info)
    }

    fn open(&self, key: &Key) -> Result<OpenCache> {
        with_retries(|| {
            let found = self.find_usable(key)?.ok_or_else(|| Missing::Cache(key.clone()))?;
            OpenCache::of_members(self.pool, found.spec)
        })
    }

    fn create(&self, mut key: Key, options: CacheOptions, assigns_ids: bool) -> Result<Opened> {
        key.fingerprint.get_or_insert_default();
        let mut created = false;
        with_retries(|| {
            // The first share stays open until the others are, so that it is not evicted.
            let (spec, _first) = match self.find_usable(&key)? {
                Some(Found { info: CacheInfo { creator: creator @ Some(_), .. }, .. }) => {
                    return Err(Refusal::another_users(&key, creator).about(&key));
                }
                Some(found) if found.info.state.assigns_ids() == assigns_ids => (found.spec, None),
                Some(_) => {
                    return Err(Rejection::WrongKind { assigns_ids: !assigns_ids }.about(&key));
                }
                None => {
                    let (spec, first) = self.create_first_share(&key, options, assigns_ids)?;
                    if first.cookie.is_some() && spec.assigns_ids {
                        return self.start_load(&spec, first).map(Opened::Load);
                    }
                    created |= first.created;
                    (spec, Some(first))
                }
            };
            Ok(Opened::Cache { cache: OpenCache::of_members(self.pool, spec)?.into(), created })
        })
    }

    /// The drop is recorded even if no member has the cache, since one that is given up may.
    fn drop_cache(&self, key: &Key, gives_up: bool) -> Result<bool> {
        let found = self.find(key)?;
        let (key, newest) =
            found.as_ref().map_or((key, 0), |it| (&it.info.key, it.info.generation));
        let companion = self.find(&key.companion())?.map_or(0, |it| it.info.generation);
        let through = newest.max(companion).max(protocol::generation_now());
        let needed = (!gives_up).then_some(found.as_slice());
        self.drop_everywhere(&key.to_string(), Scope::key(key), through, needed)?;
        Ok(found.is_some())
    }

    /// Every member's cache of that key counts. A client that opens it just then is told that it
    /// is dropped.
    fn drop_if_unused(&self, listed: &CacheInfo) -> Result<bool> {
        let shares = self.shares(&listed.key)?;
        let is_unused = |it: &CacheInfo| it.is_prunable() && it.last_used <= listed.last_used;
        let (companions, has_owner) = match listed.key.is_companion() {
            true => (Vec::new(), !self.shares(&listed.key.owner())?.is_empty()),
            false => (self.shares(&listed.key.companion())?, false),
        };
        let is_needed = has_owner || companions.iter().any(|it| it.clients > 0);
        if shares.is_empty() || is_needed || !shares.iter().all(is_unused) {
            return Ok(false);
        }
        let generations = shares.iter().chain(&companions).map(CacheInfo::pool_generation);
        self.pool.drop_scope(Scope::key(&listed.key), generations.fold(0, u64::max)).map(|()| true)
    }

    fn drop_session(&self, name: &str, gives_up: bool) -> Result<u64> {
        let within = |session: &str| {
            self.current(Some(&Key::new("").in_session(session)), |key| key.session() == session)
        };
        let (caches, companions) = (within(name)?, within(&companion_session(name))?);
        let generations = caches.iter().chain(&companions).map(|found| found.info.generation);
        let through = generations.fold(protocol::generation_now(), u64::max);
        let (what, needed) = (format!("the session {name:?}"), (!gives_up).then_some(&caches[..]));
        self.drop_everywhere(&what, Scope::session(name), through, needed)?;
        self.in_session(name, &Request::DropSession(name.into())).map(|()| caches.len() as u64)
    }
}

impl PoolCatalog<'_> {
    /// Drops `what`. Given the caches that go, it fails unless every listed member and each of their
    /// owners has recorded that. It drops nothing if one is known to be away.
    fn drop_everywhere(
        &self,
        what: &str,
        scope: Scope,
        through: u64,
        caches: Option<&[Found]>,
    ) -> Result<()> {
        let Some(caches) = caches else { return self.pool.drop_scope(scope, through) };
        let owners = Vec::from_iter(caches.iter().flat_map(|it| it.spec.share.owners.clone()));
        let action = format!("dropping {what}");
        self.pool.require_all(&action, &owners)?;
        let recorded = self.pool.broadcast(|server| {
            server.request(&Request::DropScope { scope, through }).map(|_| server.identity())
        });
        let recorded = recorded?;
        self.pool.require_all(&action, &owners)?;
        match self.pool.live().into_keys().all(|it| recorded.contains(&Some(it))) {
            true => Ok(()),
            false => {
                Err(Missing::Member(format!("{action} missed a member that came and went")).into())
            }
        }
    }

    /// The cache that `key` means, if there is one.
    fn find(&self, key: &Key) -> Result<Option<Found>> {
        key.check()?;
        let name = Key::new(key.name()).in_session(key.session());
        let has_name = |it: &Key| (it.session(), it.name()) == (key.session(), key.name());
        let mut found = self.current(Some(&name), has_name)?;
        found.retain(|found| key.fingerprint.is_none() || found.info.key == *key);
        if found.len() > 1 {
            let fingerprints = found.iter().map(|it| it.info.key.fingerprint().into());
            let fingerprints = fingerprints.take(EXAMPLES).collect();
            return Err(Error::Ambiguous { key: key.clone(), fingerprints });
        } else if found.is_empty() && key.session() != DEFAULT_SESSION && !key.is_companion() {
            self.in_session(key.session(), &Request::Stat(key.clone()))?;
        }
        Ok(found.pop())
    }

    /// The same, but it fails if a member has a standalone cache under that key too.
    fn find_usable(&self, key: &Key) -> Result<Option<Found>> {
        let Some(found) = self.find(key)? else { return Ok(None) };
        match found.standalone_on.and_then(|identity| self.pool.live().remove(&identity)) {
            Some(it) => {
                Err(Rejection::Standalone(it.server.address.clone()).about(&found.info.key))
            }
            None => Ok(Some(found)),
        }
    }

    /// The current caches from `start` on, for as long as they are wanted. Shares that missed a
    /// drop are dropped. Those that are merely older are skipped, and may be another pool's.
    fn current(
        &self,
        start: Option<&Key>,
        is_wanted: impl Fn(&Key) -> bool + Sync,
    ) -> Result<Vec<Found>> {
        let list =
            |server: &ConnectionManager| Ok((server.list(start, &is_wanted)?, server.identity()));
        let mut held: BTreeMap<Key, Vec<(u64, CacheInfo)>> = BTreeMap::new();
        let mut asked = Vec::new();
        for (caches, identity) in self.pool.broadcast(list)? {
            asked.extend(identity);
            for cache in caches {
                held.entry(cache.key.clone()).or_default().push((identity.unwrap_or(0), cache));
            }
        }
        let (dropped, mut current) = (self.dropped_through(held.keys())?, Vec::new());
        for ((key, shares), dropped) in held.into_iter().zip(dropped) {
            if shares.iter().any(|(_, share)| share.pool_generation() <= dropped) {
                self.pool.drop_scope(Scope::key(&key), dropped)?;
            }
            let holders = Vec::from_iter(shares.iter().map(|(holder, _)| *holder));
            let has_lost_it = |owner: &u64| asked.contains(owner) && !holders.contains(owner);
            match newest(shares, dropped) {
                // What one owner has evicted of a load makes the rest of it useless.
                Some(Found { info, spec, .. })
                    if info.is_prunable() && spec.share.owners.iter().any(has_lost_it) =>
                {
                    self.pool.drop_scope(Scope::key(&key), info.generation)?;
                }
                found => current.extend(found),
            }
        }
        Ok(current)
    }

    /// For each of `keys`, the latest generation that any member knows it to be dropped through.
    fn dropped_through<'a>(&self, keys: impl Iterator<Item = &'a Key>) -> Result<Vec<u64>> {
        let scopes: Vec<u64> = keys.flat_map(Scope::around).map(|scope| scope.0).collect();
        let mut latest = vec![0; scopes.len()];
        for (scopes, latest) in scopes.chunks(MAX_IDS).zip(latest.chunks_mut(MAX_IDS)) {
            for known in self.pool.broadcast(|server| tombstones(server, scopes))? {
                latest.iter_mut().zip(known).for_each(|(it, known)| *it = known.max(*it));
            }
        }
        Ok(latest.as_chunks().0.iter().map(|&[a, b, c, d]| a.max(b).max(c).max(d)).collect())
    }

    /// What the members hold under `key`, of whatever generation.
    fn shares(&self, key: &Key) -> Result<Vec<CacheInfo>> {
        Ok(self.pool.broadcast(|server| server.try_stat(key))?.into_iter().flatten().collect())
    }

    /// Makes `request` everywhere, and fails if no member has the session.
    fn in_session(&self, name: &str, request: &Request) -> Result<()> {
        let has_it = self.pool.broadcast(|server| match server.request(request) {
            Err(Error::NotFound(Missing::Session(_))) => Ok(false),
            Ok(_) | Err(Error::NotFound(_) | Error::Ambiguous { .. }) => Ok(true),
            Err(error) => Err(error),
        })?;
        if has_it.contains(&true) { Ok(()) } else { Err(Missing::Session(name.into()).into()) }
    }

    /// Every client asks the same member first, so that one generation starts however many ask.
    fn create_first_share(
        &self,
        key: &Key,
        options: CacheOptions,
        assigns_ids: bool,
    ) -> Result<(ShareSpec, Attached)> {
        let after = self.dropped_through([key].into_iter())?[0];
        let (live, mut failure) = (self.pool.live(), None);
        if !options.recomputable {
            // A member that is away may hold a cache of this key, which nothing has dropped.
            self.pool.require_all(&format!("creating {key}"), &[])?;
        }
        let has_fixed_owners = assigns_ids || !options.recomputable;
        let owners = Vec::from_iter(live.keys().copied().filter(|_| has_fixed_owners));
        let weights = live.iter().map(|(&identity, it)| Owner::new(identity, it.weight(options)));
        let weights = weights.collect();
        let target =
            Target::FirstShare { key: key.clone(), options, assigns_ids, owners, weights, after };
        for (identity, upstream) in live {
            let attached = Handle::attach(&upstream.server, key, target.clone());
            match attached.inspect_err(|error| _ = self.pool.fail_over(upstream, error)) {
                Ok(first) => {
                    return Ok((ShareSpec::new(&first.handle.info, identity, after), first));
                }
                Err(error @ Error::Full { .. }) if !assigns_ids => failure = Some(error),
                Err(Error::Rejected { key, reason: Rejection::NameTaken }) => {
                    return Err(Error::Dropped(key));
                }
                Err(error) => return Err(error),
            }
        }
        Err(failure.unwrap_or_else(|| self.pool.all_down()))
    }

    /// Starts the load on the other owners too.
    fn start_load(&self, spec: &ShareSpec, first: Attached) -> Result<Load> {
        let (pool, live) = (self.pool, self.pool.live());
        let others = in_parallel(&spec.share.owners[1..], |identity| {
            let upstream = live.get(identity).ok_or_else(|| pool.all_down())?;
            spec.attach(&upstream.server, true).inspect_err(|it| _ = pool.fail_over(upstream, it))
        });
        let shares = [Ok(first)].into_iter().chain(others).collect::<Result<_, _>>()?;
        Ok(Load { shares, pool: Some(pool.clone()) })
    }
}

impl Pool {
    /// Drops the caches in `scope` up to a generation, and has every member remember it.
    pub(crate) fn drop_scope(&self, scope: Scope, through: u64) -> Result<()> {
        self.broadcast(|server| server.request(&Request::DropScope { scope, through })).map(drop)
    }
}

fn with_retries<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(error) if is_unreachable(&error) || matches!(error, Error::Dropped(_)) => {}
            outcome => return outcome,
        }
    }
    attempt()
}

/// The generation that `server` knows each of `scopes` to be dropped through.
fn tombstones(server: &ConnectionManager, scopes: &[u64]) -> Result<Vec<u64>> {
    let payload = || protocol::pack_ids(scopes).into();
    match server.with_retry(|it| it.call(&Key::new(""), &Request::Tombstones, payload()))? {
        (Reply::Tombstones, message) => protocol::unpack_ids(message.payload()),
        _ => Err(unexpected_reply()),
    }
}

/// Of the caches that members have under one key, the latest that was not dropped.
fn newest(mut shares: Vec<(u64, CacheInfo)>, dropped: u64) -> Option<Found> {
    shares.retain(|(_, share)| share.pool_generation() > dropped);
    let (holder, last) =
        shares.iter().max_by_key(|(_, it)| (it.pool_generation(), it.share.is_some()))?;
    let (mut spec, generation) = (ShareSpec::new(last, *holder, dropped), last.pool_generation());
    let is_current = |share: &CacheInfo| share.pool_generation() == generation;
    let differ = shares.iter().any(|(_, share)| !is_current(share));
    let standalone = shares.iter().find(|(_, share)| differ && share.is_standalone());
    let standalone_on = standalone.map(|(holder, _)| *holder);
    let info = CacheInfo::merge(shares.into_iter().map(|(_, share)| share).filter(is_current))?;
    spec.is_empty = info.rows == 0;
    Some(Found { info, spec, standalone_on })
}
