//! Who owns which rows of an open cache just now, and the handle on each owner's share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Owners, Pool, Upstream, in_parallel};
use crate::client::connection::{Attached, ConnectionManager, Handle, is_interruption};
use crate::model::{
    CacheInfo, CacheOptions, CacheState, Error, Key, Owner, Rejection, Result, Share,
};
use crate::protocol::{Operation, Request, Scope, Target};

/// How often a member that answers, and could give no share, is asked again.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// What a member must be told to find or create its share of one generation.
pub(super) struct ShareSpec {
    pub(super) key: Key,
    options: CacheOptions,
    pub(super) assigns_ids: bool,
    pub(super) share: Share,
    /// Whether it has no row yet. Later a fixed owner that lacks its share has lost it.
    pub(super) is_empty: bool,
    /// Up to this generation the key was dropped, which a member that was down does not know.
    dropped: u64,
}

impl ShareSpec {
    /// From what the member `holder` has. A standalone cache stays there.
    pub(super) fn new(info: &CacheInfo, holder: u64, dropped: u64) -> Self {
        let share = info.share.clone().unwrap_or_else(|| Share {
            generation: info.generation,
            owners: Vec::from_iter(info.is_standalone().then_some(holder)),
            rows: 0,
            weights: Vec::new(),
        });
        let assigns_ids = info.state.assigns_ids();
        Self {
            key: info.key.clone(),
            options: info.options,
            assigns_ids,
            share,
            is_empty: info.rows == 0,
            dropped,
        }
    }

    pub(super) fn has_fixed_owners(&self) -> bool {
        !self.share.owners.is_empty()
    }

    /// Attaches to a member's share, after dropping any older generation that it still has.
    pub(super) fn attach(
        &self,
        server: &Arc<ConnectionManager>,
        creates: bool,
    ) -> Result<Attached> {
        let (key, options) = (&self.key, creates.then_some(self.options));
        let (assigns_ids, share) = (self.assigns_ids, self.share.clone());
        let target = Target::Share { key: key.clone(), options, assigns_ids, share };
        match Handle::attach(server, key, target.clone()) {
            Err(Error::Rejected { reason: Rejection::NameTaken, .. }) => {}
            attached => return attached,
        }
        let other = server.try_stat(key)?;
        if let Some(other) = other.filter(|it| it.pool_generation() != self.share.generation) {
            let through = other.pool_generation();
            if through > self.dropped
                && (other.is_standalone() || other.state.assigns_ids() || !other.recomputable)
            {
                return Err(Rejection::Standalone(server.address.clone()).about(key));
            } else if through > self.share.generation {
                return Err(Error::Dropped(key.clone()));
            }
            server.request(&Request::DropScope { scope: Scope::key(key), through })?;
        }
        Handle::attach(server, key, target)
    }
}

/// The way to one owner's share.
pub(super) struct Route {
    pub(super) member: Owner,
    /// There is none for a fixed owner that is down.
    pub(super) upstream: Option<Arc<Upstream>>,
    pub(super) handle: Option<Arc<Handle>>,
    /// Why the member gave no handle.
    pub(super) error: Option<Error>,
    /// Whether the handle has failed, so that the next table must attach again.
    pub(super) is_stale: AtomicBool,
}

impl Route {
    fn new(member: Owner, upstream: Option<Arc<Upstream>>, handle: Option<Arc<Handle>>) -> Self {
        Self { member, upstream, handle, error: None, is_stale: AtomicBool::new(false) }
    }
}

/// Rows that were loaded, or cannot be recomputed, stay with the owners that their cache began with.
/// Others belong to whichever members answer, which is all that clients need to agree on.
pub(crate) struct RoutingTable {
    pub(crate) owners: Owners,
    /// In the order of their identities, which is also the order in which turns on them are taken.
    pub(super) routes: Vec<Route>,
    /// Who answered at each address when the table was made.
    identities: Vec<Option<u64>>,
    retry_at: Option<Instant>,
}

impl RoutingTable {
    /// The table of a standalone server, which is always current.
    pub(super) fn of_one(pool: &Pool, handle: Arc<Handle>) -> Self {
        let routes =
            vec![Route::new(Owner::new(0, 1), pool.upstreams.first().cloned(), Some(handle))];
        Self {
            owners: Owners::new(&[0]),
            routes,
            identities: pool.identities().collect(),
            retry_at: None,
        }
    }

    /// Keeps the handles of `earlier`, unless a member has come. It fails if the generation is over.
    /// `created` are the identities of the members whose shares were just made.
    pub(super) fn new(
        pool: &Pool,
        spec: &ShareSpec,
        earlier: Option<&Self>,
        mut created: Vec<u64>,
    ) -> Result<Self> {
        let (identities, live) = (pool.identities().collect(), pool.live());
        let owners = match spec.has_fixed_owners() {
            true => spec.share.owners.clone(),
            false if live.is_empty() => vec![0],
            false => live.keys().copied().collect(),
        };
        let mut routes = Vec::from_iter(owners.iter().map(|&identity| {
            let upstream = live.get(&identity).copied();
            let handle = earlier.zip(upstream).and_then(|(table, it)| table.working(identity, it));
            let member =
                spec.share.owner(identity, upstream.map_or(1, |it| it.weight(spec.options)));
            Route::new(member, upstream.cloned(), handle)
        }));

        let kept = routes.iter().filter(|route| route.handle.is_some()).count();
        let vacant = routes.iter().enumerate().filter(|(_, route)| route.handle.is_none());
        let vacant = Vec::from_iter(vacant.filter_map(|(at, it)| Some((at, it.upstream.clone()?))));
        let creates = !spec.assigns_ids && (spec.is_empty || !spec.has_fixed_owners());
        let attached = in_parallel(&vacant, |(_, it)| spec.attach(&it.server, creates));
        let mut retry_at = None;
        for ((at, upstream), attached) in vacant.into_iter().zip(attached) {
            match attached {
                Ok(attached) => {
                    created.extend(attached.created.then_some(owners[at]));
                    routes[at].handle = Some(attached.handle.into());
                }
                Err(error) if matches!(error, Error::Dropped(_)) || is_interruption(&error) => {
                    return Err(error);
                }
                Err(error) => {
                    pool.fail_over(&upstream, &error);
                    retry_at = Some(Instant::now() + RETRY_INTERVAL);
                    routes[at].error = Some(error);
                }
            }
        }
        let owners = Owners::weighted(&Vec::from_iter(routes.iter().map(|route| route.member)));
        let table = Self { owners, routes, identities, retry_at };
        if kept > 0 && table.handles().count() > kept {
            // The others may know of a drop that it missed, and hold claims on rows that are now its.
            return Self::new(pool, spec, None, created);
        } else if kept == 0 {
            // Every handle is new, and so knows its share as it is now.
            table.copy_settings(&created);
        }
        Ok(table)
    }

    pub(super) fn is_current(&self, pool: &Pool) -> bool {
        pool.identities().eq(self.identities.iter().copied())
            && self.routes.iter().all(|route| !route.is_stale.load(Relaxed))
            && self.retry_at.is_none_or(|due| Instant::now() < due)
    }

    /// How many owners there are.
    pub(crate) fn len(&self) -> usize {
        self.routes.len()
    }

    /// The handle of each owner that has one, with the owner's position.
    pub(crate) fn handles(&self) -> impl Iterator<Item = (usize, &Arc<Handle>)> {
        self.routes.iter().enumerate().filter_map(|(at, route)| Some((at, route.handle.as_ref()?)))
    }

    /// The handle on the share of `identity`, if it has not failed and goes through `upstream`.
    fn working(&self, identity: u64, upstream: &Upstream) -> Option<Arc<Handle>> {
        let route = self.routes.iter().find(|route| route.member.identity == identity)?;
        let handle = route.handle.clone().filter(|_| !route.is_stale.load(Relaxed));
        handle.filter(|handle| Arc::ptr_eq(&handle.server, &upstream.server))
    }

    /// Gives the schema to the shares that lack it, as they were made later or were down when it
    /// was set. Those that were just `created` also have writing switched off if it is. A share
    /// that refuses only takes more rows than the others would.
    fn copy_settings(&self, created: &[u64]) {
        let shares = || self.handles().map(|(_, share)| share);
        let lacking = || shares().filter(|share| !share.info.has_schema);
        let holder = shares().find(|share| share.info.has_schema && lacking().next().is_some());
        if let Some(Ok(Some(schema))) = holder.map(|share| share.schema()) {
            lacking().for_each(|share| _ = share.execute(Operation::SetSchema(schema.clone())));
        }
        if shares().any(|share| share.info.state == CacheState::ReadOnly) {
            let new = self
                .handles()
                .filter(|&(at, _)| created.contains(&self.routes[at].member.identity));
            new.for_each(|(_, share)| _ = share.execute(Operation::SetWritable(false)));
        }
    }
}
