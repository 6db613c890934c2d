//! Finding out from all members which generation of each key is current, and dropping caches.

use crate::model::{Missing, Rejection};
use std::collections::BTreeMap;

use super::Pool;
use crate::client::attachment::described;
use crate::client::line::unexpected_reply;
use crate::client::link::Link;
use crate::model::key::{check_session, companion_session};
use crate::protocol::{self, MAX_IDS, Reply, Request, Scope, Share};
use crate::{CacheInfo, CacheState, DEFAULT_SESSION, Error, Key};

/// How many fingerprints an error names.
const EXAMPLES: usize = 3;

/// The newest cache of one key.
pub(super) struct Found {
    pub(super) info: CacheInfo,
    pub(super) share: Share,
    /// The generation that the key is known to be dropped through.
    pub(super) dropped: u64,
    /// A member whose cache of this key is its own, while others have another.
    pub(super) rival: Option<u64>,
}

impl Pool {
    pub(in crate::client) fn list(&self) -> Result<Vec<CacheInfo>, Error> {
        Ok(self.survey(None, |_| true)?.into_iter().map(|found| found.info).collect())
    }

    /// The caches whose keys come after `start`, for as long as they are wanted.
    pub(in crate::client) fn list_from(
        &self,
        start: &Key,
        is_wanted: impl Fn(&Key) -> bool + Sync,
    ) -> Result<Vec<CacheInfo>, Error> {
        Ok(self.survey(Some(start), is_wanted)?.into_iter().map(|found| found.info).collect())
    }

    pub(in crate::client) fn stat(&self, key: &Key) -> Result<CacheInfo, Error> {
        let found = self.find(key)?.ok_or_else(|| Error::NotFound(Missing::Cache(key.clone())))?;
        self.check_unrivalled(&found).map(|()| found.info)
    }

    /// The drop is recorded even if no member has the cache, since one that is away may.
    pub(in crate::client) fn drop_cache(&self, key: &Key) -> Result<bool, Error> {
        let found = self.find(key)?;
        let (key, newest) =
            found.as_ref().map_or((key, 0), |it| (&it.info.key, it.info.generation));
        let companion = self.find(&key.companion())?.map_or(0, |it| it.info.generation);
        self.retire(Scope::key(key), newest.max(companion).max(protocol::generation_now()))?;
        Ok(found.is_some())
    }

    /// Drops a cache that was `listed`, unless any member has one of its key that is open, was used
    /// since, or cannot be recomputed. A client that opens it just then is told that it is dropped.
    pub(in crate::client) fn drop_if_unused(&self, listed: &CacheInfo) -> Result<bool, Error> {
        let parts = self.parts(&listed.key)?;
        let is_unused = |part: &CacheInfo| part.is_prunable() && part.last_used <= listed.last_used;
        let (companions, has_owner) = match listed.key.is_companion() {
            true => (Vec::new(), !self.parts(&listed.key.owner())?.is_empty()),
            false => (self.parts(&listed.key.companion())?, false),
        };
        let is_needed = has_owner || companions.iter().any(|it| it.clients > 0);
        if parts.is_empty() || is_needed || !parts.iter().all(is_unused) {
            return Ok(false);
        }
        let generations = parts.iter().chain(&companions).map(CacheInfo::pool_generation);
        self.retire(Scope::key(&listed.key), generations.fold(0, u64::max)).map(|()| true)
    }

    pub(in crate::client) fn drop_session(&self, name: &str) -> Result<u64, Error> {
        check_session(name)?;
        let within = |session: &str| {
            self.survey(Some(&Key::new("").in_session(session)), |key| key.session() == session)
        };
        let (caches, companions) = (within(name)?, within(&companion_session(name))?);
        let generations = caches.iter().chain(&companions).map(|found| found.info.generation);
        self.retire(Scope::session(name), generations.fold(protocol::generation_now(), u64::max))?;
        self.on_session(name, &Request::DropSession(name.into())).map(|()| caches.len() as u64)
    }

    /// Drops the caches in `scope` up to a generation, and has every member remember it.
    pub(in crate::client) fn retire(&self, scope: Scope, through: u64) -> Result<(), Error> {
        self.on_each(|link| link.ask(&Request::DropScope { scope, through })).map(drop)
    }

    /// The cache that `key` means, if there is one.
    pub(super) fn find(&self, key: &Key) -> Result<Option<Found>, Error> {
        key.check()?;
        let name = Key::new(key.name()).in_session(key.session());
        let is_namesake = |it: &Key| (it.session(), it.name()) == (key.session(), key.name());
        let mut found = self.survey(Some(&name), is_namesake)?;
        found.retain(|found| key.fingerprint.is_none() || found.info.key == *key);
        if found.len() > 1 {
            let fingerprints = found.iter().map(|it| it.info.key.fingerprint().into());
            let fingerprints = fingerprints.take(EXAMPLES).collect();
            return Err(Error::Ambiguous { key: key.clone(), fingerprints });
        } else if found.is_empty() && key.session() != DEFAULT_SESSION && !key.is_companion() {
            self.on_session(key.session(), &Request::Stat(key.clone()))?;
        }
        Ok(found.pop())
    }

    pub(super) fn check_unrivalled(&self, found: &Found) -> Result<(), Error> {
        let rival = found.rival.and_then(|it| Some(self.present().get(&it)?.link.address.clone()));
        rival.map_or(Ok(()), |address| Err(Rejection::Standalone(address).about(&found.info.key)))
    }

    /// For each of `keys`, the latest generation that any member knows it to be dropped through.
    pub(super) fn dropped<'a>(
        &self,
        keys: impl Iterator<Item = &'a Key>,
    ) -> Result<Vec<u64>, Error> {
        let scopes: Vec<u64> = keys.flat_map(Scope::around).map(|scope| scope.0).collect();
        let mut latest = vec![0; scopes.len()];
        for (scopes, latest) in scopes.chunks(MAX_IDS).zip(latest.chunks_mut(MAX_IDS)) {
            for (_, known) in self.on_each(|link| retired(link, scopes))? {
                latest
                    .iter_mut()
                    .zip(known)
                    .for_each(|(latest, known)| *latest = known.max(*latest));
            }
        }
        Ok(latest.as_chunks().0.iter().map(|&[a, b, c, d]| a.max(b).max(c).max(d)).collect())
    }

    /// The current caches from `start` on, for as long as they are wanted. Shares that have been
    /// dropped are retired. Those that are merely older are passed over, and may be another pool's.
    fn survey(
        &self,
        start: Option<&Key>,
        is_wanted: impl Fn(&Key) -> bool + Sync,
    ) -> Result<Vec<Found>, Error> {
        let mut held: BTreeMap<Key, Vec<(u64, CacheInfo)>> = BTreeMap::new();
        for (identity, caches) in self.on_each(|link| link.list(start, &is_wanted))? {
            caches
                .into_iter()
                .for_each(|it| held.entry(it.key.clone()).or_default().push((identity, it)));
        }
        let dropped = self.dropped(held.keys())?;
        let (mut current, mut outdated) = (Vec::new(), Vec::new());
        for ((key, parts), dropped) in held.into_iter().zip(dropped) {
            if parts.iter().any(|(_, part)| part.pool_generation() <= dropped) {
                outdated.push((Scope::key(&key), dropped));
            }
            current.extend(newest(parts, dropped));
        }
        outdated.into_iter().try_for_each(|(scope, through)| self.retire(scope, through))?;
        Ok(current)
    }

    /// What the members hold under `key`, of whatever generation.
    fn parts(&self, key: &Key) -> Result<Vec<CacheInfo>, Error> {
        let parts = self.on_each(|link| match link.ask_about(key, &Request::Stat(key.clone())) {
            Err(Error::NotFound(Missing::Cache(_) | Missing::Session(_))) => Ok(None),
            reply => described(reply?).map(Some),
        });
        Ok(parts?.into_iter().filter_map(|(_, part)| part).collect())
    }

    /// Makes `request` everywhere, and fails if no member has the session.
    fn on_session(&self, name: &str, request: &Request) -> Result<(), Error> {
        let has_it = self.on_each(|link| match link.ask(request) {
            Err(Error::NotFound(Missing::Session(_))) => Ok(false),
            Ok(_) | Err(Error::NotFound(Missing::Cache(_)) | Error::Ambiguous { .. }) => Ok(true),
            Err(error) => Err(error),
        });
        has_it?
            .iter()
            .any(|(_, it)| *it)
            .then_some(())
            .ok_or(Error::NotFound(Missing::Session(name.into())))
    }
}

fn retired(link: &Link, scopes: &[u64]) -> Result<Vec<u64>, Error> {
    let payload = || protocol::pack_ids(scopes).into();
    match link.persist(|line| line.call(&Key::new(""), &Request::Tombstones, payload()))? {
        (Reply::Tombstones, message) => protocol::unpack_ids(message.payload()),
        _ => Err(unexpected_reply()),
    }
}

/// Of the caches that members have under one key, the latest that was not dropped.
fn newest(mut parts: Vec<(u64, CacheInfo)>, dropped: u64) -> Option<Found> {
    parts.retain(|(_, part)| part.pool_generation() > dropped);
    let (holder, last) = parts.iter().max_by_key(|(_, part)| part.pool_generation())?;
    let share = share_of(last, *holder);
    let is_current = |part: &CacheInfo| part.pool_generation() == share.generation;
    let is_contested = parts.iter().any(|(_, part)| !is_current(part));
    let rival =
        parts.iter().find(|(_, part)| is_contested && part.is_own()).map(|(holder, _)| *holder);
    let info = merge(parts.into_iter().map(|(_, part)| part).filter(is_current))?;
    Some(Found { info, share, dropped, rival })
}

/// What ties other members to `info`. A load that was made on `holder` alone stays there.
pub(super) fn share_of(info: &CacheInfo, holder: u64) -> Share {
    info.share.clone().unwrap_or_else(|| Share {
        generation: info.generation,
        owners: Vec::from_iter(info.state.assigns_ids().then_some(holder)),
        rows: 0,
    })
}

/// The shares of one generation, as one cache.
pub(in crate::client) fn merge(parts: impl IntoIterator<Item = CacheInfo>) -> Option<CacheInfo> {
    let whole = parts.into_iter().reduce(|mut whole, part| {
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        if matches!(part.state, CacheState::Loading | CacheState::ReadOnly) {
            whole.state = part.state;
        }
        whole.spills &= part.spills;
        whole.usage.merge(&part.usage);
        add(&mut whole.rows, part.rows);
        add(&mut whole.data_bytes, part.data_bytes);
        add(&mut whole.memory_bytes, part.memory_bytes);
        add(&mut whole.disk_bytes, part.disk_bytes);
        add(&mut whole.hits, part.hits);
        add(&mut whole.misses, part.misses);
        add(&mut whole.declined_rows, part.declined_rows);
        add(&mut whole.damaged_rows, part.damaged_rows);
        let sums = &mut whole.rows_by_numa_node;
        sums.resize(sums.len().max(part.rows_by_numa_node.len()), 0);
        sums.iter_mut().zip(part.rows_by_numa_node).for_each(|(sum, rows)| add(sum, rows));
        let bounds = whole.id_bounds.into_iter().chain(part.id_bounds);
        whole.id_bounds = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let layouts = whole.layout.as_ref().zip(part.layout.as_ref());
        whole.uniform &= part.uniform && layouts.is_none_or(|(a, b)| a == b);
        whole.layout = whole.layout.or(part.layout);
        whole.clients = whole.clients.max(part.clients);
        whole
    })?;
    Some(CacheInfo { generation: whole.pool_generation(), ..whole }.with_usage_shown())
}
