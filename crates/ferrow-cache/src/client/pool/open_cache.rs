//! One generation of a cache, open on every member of a pool.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::routing::{Route, RoutingTable, ShareSpec};
use super::{Failures, Pool, Positions, in_parallel};
use crate::client::connection::{Exchange, Handle, PerProcess, expect_info};
use crate::model::{CacheInfo, Decline, Error, Missing, Owner, Rejection, Result};
use crate::protocol::Operation;

/// A call is made again once, with the members and handles that are left after the first time.
pub(crate) const ROUNDS: usize = 2;
/// A client that puts rows tells every member so at most this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// What the clones of a [`Cache`](crate::Cache) share.
pub(crate) struct OpenCache {
    /// The handle that serves every id for good, as a standalone server's does. Reads through it
    /// need no routing table.
    pub(crate) direct: Option<Arc<Handle>>,
    pub(crate) info: CacheInfo,
    pub(crate) pool: Arc<Pool>,
    spec: ShareSpec,
    /// Once one member has said so, those that have not heard are no longer believed.
    is_dropped: AtomicBool,
    table: PerProcess<Mutex<Option<Arc<RoutingTable>>>>,
    progress_sent: PerProcess<Mutex<Option<Instant>>>,
}

impl OpenCache {
    pub(super) fn of_one(pool: &Arc<Pool>, handle: Handle) -> Self {
        let (info, spec) = (handle.info.clone(), ShareSpec::new(&handle.info, 0, 0));
        Self { direct: Some(handle.into()), ..Self::new(pool, info, spec) }
    }

    pub(super) fn of_members(pool: &Arc<Pool>, mut spec: ShareSpec) -> Result<Self> {
        use Rejection::{NoSpillDirectory, Standalone};
        let mut table = RoutingTable::new(pool, &spec, None, Vec::new())?;
        spec.is_empty = false;
        let is_users_mistake = |error: &mut Error| {
            matches!(error, Error::Rejected { reason: Standalone(_) | NoSpillDirectory, .. })
                || matches!(error, Error::Full { .. }) && spec.has_fixed_owners()
        };
        if let Some(error) =
            table.routes.iter_mut().find_map(|it| it.error.take_if(is_users_mistake))
        {
            return Err(error);
        }
        let info = CacheInfo::merge(table.handles().map(|(_, handle)| handle.info.clone()));
        let cache = Self::new(pool, info.ok_or_else(|| Error::Dropped(spec.key.clone()))?, spec);
        *cache.table.get().lock() = Some(table.into());
        Ok(cache)
    }

    fn new(pool: &Arc<Pool>, info: CacheInfo, spec: ShareSpec) -> Self {
        let (direct, is_dropped, table, progress_sent) = Default::default();
        Self { direct, info, pool: pool.clone(), spec, is_dropped, table, progress_sent }
    }

    /// Runs `call`, which may be repeated, for every share that can be reached. It is also told
    /// which ids that share owns.
    pub(crate) fn broadcast<T: Send>(
        &self,
        call: impl Fn(&Handle, &dyn Fn(u64) -> bool) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        for _ in 0..ROUNDS {
            let (table, mut failures) = (self.fresh_table()?, Failures::new(&self.pool));
            let handles = Vec::from_iter(table.handles());
            let outcomes =
                in_parallel(&handles, |&(at, it)| call(it, &|id| table.owners.of(id) == at));
            let outcomes = handles.iter().zip(outcomes);
            answers = outcomes.filter_map(|(&(at, _), it)| failures.check(at, it)).collect();
            if !failures.recover(&table)? {
                break;
            }
        }
        if answers.is_empty() {
            return Err(self.pool.outages().next().unwrap_or_else(|| self.dropped()));
        }
        Ok(answers)
    }

    /// Has `start` send each owner a request about its positions in `ids`, and then `finish` take
    /// the replies. Returns how many ids have owners that could not be asked.
    pub(crate) fn scatter<S>(
        &self,
        ids: &[u64],
        mut start: impl FnMut(&mut Exchange<'_>, &Positions) -> Result<S>,
        mut finish: impl FnMut(&mut Exchange<'_>, &Positions, S) -> Result<()>,
    ) -> Result<usize> {
        let mut left = Positions::all(ids.len());
        if let Some(handle) = &self.direct {
            return handle.with_retry(|connection| {
                let exchange = &mut handle.exchange(connection)?;
                let state = start(exchange, &left)?;
                finish(exchange, &left, state).map(|()| 0)
            });
        }
        for round in 0..ROUNDS {
            // No other member stands in for a fixed owner, so one that is back is found at once.
            let waits = round > 0 && self.has_fixed_owners();
            let table = if waits { self.fresh_table()? } else { self.table()? };
            let mut failures = Failures::new(&self.pool);
            let mut owned = table.owners.split(ids, left);
            let asked = table.handles().filter(|&(at, _)| !owned[at].is_empty());
            let connected =
                asked.filter_map(|(at, it)| Some((at, it, failures.check(at, it.connect())?)));
            let mut connected = Vec::from_iter(connected);
            // Local connections come last, as they do for a read.
            connected.sort_by_key(|(_, handle, _)| handle.is_local);
            let mut started = Vec::new();
            for &(at, handle, ref connection) in &connected {
                let begun = handle.exchange(connection).and_then(|mut exchange| {
                    start(&mut exchange, &owned[at]).map(|state| (at, exchange, state))
                });
                started.extend(failures.check(at, begun));
            }
            for (at, mut exchange, state) in started {
                if failures.check(at, finish(&mut exchange, &owned[at], state)).is_some() {
                    owned[at] = Positions::default();
                }
            }
            left = Positions::concat(owned);
            if !failures.recover(&table)? && (left.is_empty() || !self.has_fixed_owners()) {
                break;
            }
        }
        Ok(left.len())
    }

    /// Carries out an operation that has no result on every share.
    pub(crate) fn execute(&self, operation: impl Fn() -> Operation + Sync) -> Result<()> {
        self.broadcast(|handle, _| handle.execute(operation())).map(drop)
    }

    /// Sends what needs no reply to the shares that this process has open, without waiting.
    pub(crate) fn notify(&self, operation: impl Fn() -> Operation) {
        let table = self.table.get().try_lock().and_then(|table| table.clone());
        let routed = table.iter().flat_map(|table| table.handles()).map(|(_, handle)| handle);
        for handle in routed.filter(|_| self.direct.is_none()).chain(&self.direct) {
            handle.notify(operation(), Duration::ZERO);
        }
    }

    /// A member hears only of the puts that are for it, and would take a slow client's claims away.
    pub(crate) fn renew_claims(&self) -> Result<()> {
        let mut sent = self.progress_sent.get().lock();
        if self.direct.is_none() && sent.is_none_or(|then| then.elapsed() >= PROGRESS_INTERVAL) {
            *sent = Some(Instant::now());
            drop(sent);
            for (_, handle) in self.table()?.handles() {
                handle.notify(Operation::Progress, Duration::ZERO);
            }
        }
        Ok(())
    }

    /// The runs from `first` to `last` that have rows, in order.
    pub(crate) fn present(&self, first: u64, last: u64) -> Result<Vec<RangeInclusive<u64>>> {
        if let Some(handle) = &self.direct {
            return handle.present(first, last);
        }
        // A row that was put while its owner was down is not where reads look for it.
        let owned = self.broadcast(|handle, owns| {
            let present = handle.present(first, last)?.into_iter().flatten();
            Ok(Vec::from_iter(present.filter(|&id| owns(id))))
        });
        let mut ids = owned?.concat();
        ids.sort();
        let runs = ids.chunk_by(|id, next| next - id <= 1);
        Ok(runs.map(|run| run[0]..=run[run.len() - 1]).collect())
    }

    /// Describes the cache from the shares' replies to `operation`, and says how many replied.
    pub(crate) fn describe(&self, operation: fn() -> Operation) -> Result<(CacheInfo, usize)> {
        let shares = self.broadcast(|handle, _| expect_info(handle.call(operation())?.0))?;
        let count = shares.len();
        let whole = CacheInfo::merge(shares).ok_or_else(|| self.dropped())?;
        Ok((CacheInfo { generation: self.info.generation, ..whole }, count))
    }

    /// Describes the cache. It fails, naming the member, unless all who may hold rows answer.
    pub(crate) fn stat_whole(&self) -> Result<CacheInfo> {
        let described = self.describe(|| Operation::Stat);
        let table = self.table()?;
        let vacant = table.routes.iter().position(|route| route.handle.is_none());
        if !self.has_fixed_owners() && self.pool.outages().next().is_some() {
            return Err(self.owner_away());
        } else if let Some(owner) = vacant.filter(|_| self.has_fixed_owners()) {
            return Err(self.missing_share(&table, owner));
        }
        match described? {
            (info, count) if count == table.handles().count() => Ok(info),
            _ => Err(self.incomplete("a member comes and goes".into())),
        }
    }

    /// The owners now, each with whether its rows are read from shared memory.
    pub(crate) fn owners(&self) -> Result<Vec<(Owner, bool)>> {
        let is_local = |route: &Route| route.handle.as_ref().is_some_and(|it| it.is_local);
        Ok(self.table()?.routes.iter().map(|route| (route.member, is_local(route))).collect())
    }

    pub(crate) fn has_fixed_owners(&self) -> bool {
        self.spec.has_fixed_owners()
    }

    /// Whether rows that cannot be recomputed would go to a member that only stands in for their
    /// owner. That can be in a cache from a release that fixed no owners.
    pub(crate) fn has_stand_in(&self) -> bool {
        let is_unfixed = self.info.share.as_ref().is_none_or(|share| share.owners.is_empty());
        self.direct.is_none()
            && !self.info.recomputable
            && is_unfixed
            && self.pool.outages().next().is_some()
    }

    /// Why some rows have no owner just now.
    pub(crate) fn owner_away(&self) -> Error {
        let vacant = |table: &RoutingTable| table.routes.iter().position(|it| it.handle.is_none());
        let lost = self.table().ok().and_then(|it| Some(self.missing_share(&it, vacant(&it)?)));
        lost.unwrap_or_else(|| self.incomplete(self.pool.describe_outages()))
    }

    /// Why a read found no row `id`.
    pub(crate) fn missing_row(&self, id: u64) -> Error {
        let may_be_away = self.direct.is_none() && self.has_fixed_owners();
        let table = may_be_away.then(|| self.table().ok()).flatten();
        match table.as_ref().map(|table| (table, table.owners.of(id))) {
            Some((table, owner)) if table.routes[owner].handle.is_none() => {
                self.missing_share(table, owner)
            }
            _ => Missing::Row(self.spec.key.clone(), id).into(),
        }
    }

    /// Why rows found no owner to take them.
    pub(crate) fn decline(&self) -> Result<Decline> {
        let reason = |route: &Route| match &route.error {
            Some(Error::Full { reason, .. }) => Some(reason.clone()),
            _ => None,
        };
        Ok(self.table()?.routes.iter().find_map(reason).unwrap_or(Decline::OwnerAway))
    }

    /// Why the rows of `owner` cannot be read.
    pub(crate) fn missing_share(&self, table: &RoutingTable, owner: usize) -> Error {
        self.incomplete(match &table.routes[owner].upstream {
            Some(upstream) if upstream.identity().is_some() => {
                let address = self.pool.listed_address(upstream);
                format!("the server at {address} has lost its rows of it")
            }
            _ => self.pool.describe_outages(),
        })
    }

    pub(crate) fn table(&self) -> Result<Arc<RoutingTable>> {
        self.table_if(|_| true)
    }

    /// Like [`table`](Self::table), but tries the owners that lack a handle again at once.
    pub(crate) fn fresh_table(&self) -> Result<Arc<RoutingTable>> {
        self.pool.check_not_visiting()?;
        self.pool.redial();
        self.table_if(|table| table.handles().count() == table.len())
    }

    /// The table, which is made again unless it is current and `is_good`.
    fn table_if(&self, is_good: fn(&RoutingTable) -> bool) -> Result<Arc<RoutingTable>> {
        let pool = &*self.pool;
        pool.check_not_visiting()?;
        let mut current = self.table.get().lock();
        if self.is_dropped.load(Relaxed) {
            return Err(self.dropped());
        } else if let Some(table) = current.as_ref().filter(|it| it.is_current(pool) && is_good(it))
        {
            return Ok(table.clone());
        }
        let build = |earlier| match &self.direct {
            Some(handle) => Ok(RoutingTable::of_one(pool, handle.clone())),
            None => RoutingTable::new(pool, &self.spec, earlier, Vec::new()),
        };
        let first = build(current.as_deref());
        // Attaching may have lost a member, whose rows then have other owners.
        let second =
            first.as_ref().ok().filter(|it| !it.is_current(pool)).map(|it| build(Some(it)));
        let table = second.unwrap_or(first);
        if let Err(Error::Dropped(_)) = table {
            self.is_dropped.store(true, Relaxed);
            *current = None;
        }
        Ok(current.insert(table?.into()).clone())
    }

    fn incomplete(&self, problem: String) -> Error {
        Missing::Share(self.spec.key.clone(), problem).into()
    }

    fn dropped(&self) -> Error {
        Error::Dropped(self.spec.key.clone())
    }
}
