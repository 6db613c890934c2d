//! Several servers as one. They know nothing of each other, so all of it happens in the client.
//!
//! A single server is a pool of one, which is called standalone. No other server can stand in for
//! it, so its errors go to the caller as they are, and it alone says what its keys mean.
//!
//! ```text
//! Pool          which members answer, and under which identities
//! Catalog       which cache a key means: a standalone server is asked, and a pool is surveyed
//! OpenCache     one generation of a cache, open on every member
//! RoutingTable  who owns which row just now; made again when a member comes or goes
//! ```

mod catalog;
mod failures;
mod local;
mod open_cache;
mod owners;
mod routing;
mod servers;
mod survey;
mod upstream;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{panic, thread};

use ferrow_core::{Address, EndReason, TransportFactory};

pub(super) use self::catalog::{Load, Opened};
pub(super) use self::failures::Failures;
pub use self::local::{local_address, local_directory};
pub(super) use self::open_cache::{OpenCache, ROUNDS};
pub use self::owners::Owners;
pub(super) use self::owners::Positions;
pub(super) use self::routing::RoutingTable;
pub use self::servers::Servers;
use self::upstream::{Role, Upstream};
use super::connection::{ConnectionManager, Dialer, called_from_a_visitor};
use crate::model::{Error, Missing, Result};
use crate::protocol::MAX_MEMBERS;

/// How many members are waited for at once, in calls that are not about a batch.
const MAX_THREADS: usize = 64;

thread_local! {
    /// The pool whose rows this thread is showing to a visitor.
    static VISITED: Cell<Option<*const Pool>> = const { Cell::new(None) };
}

pub(crate) struct Pool {
    upstreams: Vec<Arc<Upstream>>,
}

impl Pool {
    /// Members that cannot be reached are left for later, if any can. One that answers and turns
    /// the client away is an error.
    pub(super) fn connect(
        transports: Arc<dyn TransportFactory>,
        servers: Servers,
    ) -> Result<Arc<Self>> {
        let count = servers.addresses().count();
        if !(1..=MAX_MEMBERS).contains(&count) {
            return Err(Error::Invalid(format!(
                "a pool has 1 to {MAX_MEMBERS} servers, and this list has {count}"
            )));
        }
        let is_member = count > 1 || !servers.groups.is_empty() || servers.local.is_some();
        let local = servers.local.clone().filter(|it| servers.addresses().all(|a| a != it));
        let (mut upstreams, mut first_dialer) = (Vec::new(), None);
        for (transports, addresses) in
            servers.groups.into_iter().chain([(transports, servers.addresses)])
        {
            let dialer = Arc::new(Dialer::new(transports, &addresses, servers.rma_bytes));
            for address in addresses {
                let server = ConnectionManager::new(dialer.clone(), address, is_member);
                upstreams.push(Upstream::new(server.into(), Role::Listed));
            }
            first_dialer.get_or_insert(dialer);
        }
        if let Some((address, dialer)) = local.zip(first_dialer) {
            let listed = upstreams.iter().map(|it| it.server.clone()).collect();
            let server = ConnectionManager::new(dialer, address, true).leading_to(listed);
            upstreams.push(Upstream::new(server.into(), Role::Shortcut));
        }
        if is_member {
            return Self::of_members(upstreams).map(Arc::new);
        }
        let server = &upstreams[0].server;
        server.connect().map(|_| Self::of_one(server.clone()))
    }

    pub(super) fn of_one(server: Arc<ConnectionManager>) -> Arc<Self> {
        Arc::new(Self { upstreams: vec![Upstream::new(server, Role::Standalone)] })
    }

    fn of_members(mut upstreams: Vec<Arc<Upstream>>) -> Result<Self> {
        let (listed, shortcut) = upstreams.split_at(upstreams.partition_point(|it| it.is_listed()));
        let infos = in_parallel(listed, |it| it.dial().and_then(|()| it.server.server_info()));
        shortcut.iter().for_each(|it| _ = it.dial());
        let mut seen: HashMap<u64, (u64, Address)> = HashMap::new();
        for (upstream, info) in listed.iter().zip(infos) {
            let (info, address) = match info {
                Err(error) if is_unreachable(&error) && !is_refusal(&error) => continue,
                info => (info?, &upstream.server.address),
            };
            let (run, first) = seen.entry(info.identity).or_insert((info.run, address.clone()));
            if *run != info.run {
                return Err(Error::Invalid(format!(
                    "the servers at {first} and {address} have the same identity; \
                     one's spill directory, or its whole machine, is a copy of the other's"
                )));
            }
        }
        if upstreams.iter().all(|it| !it.is_listed() || it.identity().is_some()) {
            upstreams.retain(|it| it.identity().is_some_and(|it| seen.contains_key(&it)));
        }
        let pool = Self { upstreams };
        if seen.is_empty() { Err(pool.all_down()) } else { Ok(pool) }
    }

    /// The server, if it is standalone.
    pub(super) fn standalone(&self) -> Option<&Arc<ConnectionManager>> {
        self.upstreams.first().filter(|it| it.role == Role::Standalone).map(|it| &it.server)
    }

    /// Each server once, by the address that it was listed under, or why it cannot be reached.
    pub(super) fn members(&self) -> Vec<(Address, Result<Arc<ConnectionManager>>)> {
        self.redial();
        let (live, mut seen) = (self.live(), HashSet::new());
        let describe = |upstream: &Arc<Upstream>| {
            let server = match upstream.identity() {
                Some(identity) if !seen.insert(identity) => return None,
                identity => identity.and_then(|it| Some(live.get(&it)?.server.clone())),
            };
            Some((upstream.server.address.clone(), server.ok_or_else(|| upstream.error())))
        };
        self.listed().filter_map(describe).collect()
    }

    /// Runs `call` for every member that answers. It fails if none does.
    pub(super) fn broadcast<T: Send>(
        &self,
        call: impl Fn(&ConnectionManager) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.check_not_visiting()?;
        self.redial();
        let live = Vec::from_iter(self.live().into_values());
        let (mut answers, mut failure) = (Vec::new(), None);
        for (upstream, outcome) in live.iter().zip(in_parallel(&live, |it| call(&it.server))) {
            match outcome {
                Ok(answer) => answers.push(answer),
                Err(error) if self.fail_over(upstream, &error) => {}
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        match failure {
            Some(error) => Err(error),
            None if answers.is_empty() => Err(self.all_down()),
            None => Ok(answers),
        }
    }

    /// The error of each listed member that is down.
    pub(super) fn outages(&self) -> impl Iterator<Item = Error> {
        self.listed().filter(|it| it.identity().is_none()).map(|it| it.error())
    }

    /// Says why a member that a cache needs cannot be reached.
    fn describe_outages(&self) -> String {
        let outages = Vec::from_iter(self.outages().map(|error| error.to_string()));
        match outages.len() {
            0 => "a server that it was made on is not in the list, or has lost its identity".into(),
            1..=3 => outages.join("; "),
            count => format!("{}; and {} more", outages[..3].join("; "), count - 3),
        }
    }

    /// Fails unless every listed member answers, and each of `owners`. They are needed for `action`.
    fn require_all(&self, action: &str, owners: &[u64]) -> Result<()> {
        let live = self.live();
        if self.outages().next().is_none() && owners.iter().all(|it| live.contains_key(it)) {
            return Ok(());
        }
        let outages = self.describe_outages();
        Err(Missing::Member(format!("{action} takes every member of the pool: {outages}")).into())
    }

    /// Runs `read`, during which this thread's calls to the pool fail. A visitor holds its turn on
    /// connections, and would wait for other threads that want them.
    pub(super) fn visiting<T>(&self, read: impl FnOnce() -> T) -> T {
        struct Restore(Option<*const Pool>);
        impl Drop for Restore {
            fn drop(&mut self) {
                VISITED.set(self.0);
            }
        }
        let _outer = Restore(VISITED.replace(Some(self)));
        read()
    }

    pub(super) fn check_not_visiting(&self) -> Result<()> {
        if VISITED.get() == Some(self) { Err(called_from_a_visitor()) } else { Ok(()) }
    }

    fn listed(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.upstreams.iter().filter(|upstream| upstream.is_listed())
    }

    /// Each server that answers, by identity, through its unix socket if it has one.
    fn live(&self) -> BTreeMap<u64, &Arc<Upstream>> {
        let mut live = BTreeMap::new();
        for upstream in self.listed() {
            upstream.identity().map(|identity| live.entry(identity).or_insert(upstream));
        }
        for local in self.upstreams.iter().filter(|it| it.server.address.path().is_some()) {
            local.identity().map(|identity| live.entry(identity).and_modify(|it| *it = local));
        }
        live
    }

    /// Who answers at each address. Those that are down are dialled in the background.
    fn identities(&self) -> impl Iterator<Item = Option<u64>> {
        self.upstreams.iter().map(|upstream| {
            let identity = upstream.identity();
            if identity.is_none() {
                upstream.dial_in_background();
            }
            identity
        })
    }

    /// Dials now those that are down, unless that would mean waiting for a timeout.
    fn redial(&self) {
        self.identities().for_each(drop);
        let quick = Vec::from_iter(self.upstreams.iter().filter(|it| it.is_quick_to_dial()));
        in_parallel(&quick, |upstream| _ = upstream.dial());
    }

    /// If `error` says that a member is unreachable, marks it down at every address that it has.
    /// Says whether the pool goes on without it.
    fn fail_over(&self, failed: &Upstream, error: &Error) -> bool {
        let goes_on = is_unreachable(error) && failed.role != Role::Standalone;
        if let Some(identity) = failed.identity().filter(|_| goes_on) {
            tracing::warn!(%error, "lost a member of the pool; its rows are misses");
            let same = self.upstreams.iter().filter(|it| it.identity() == Some(identity));
            same.for_each(|upstream| upstream.mark_lost(error));
        }
        goes_on
    }

    /// The address by which users know the server that `upstream` leads to.
    fn listed_address<'a>(&'a self, upstream: &'a Upstream) -> &'a Address {
        let listed = self.listed().find(|it| it.identity() == upstream.identity());
        &listed.map_or(upstream, |it| it).server.address
    }

    fn all_down(&self) -> Error {
        self.outages().next().unwrap_or_else(|| self.upstreams[0].error())
    }
}

/// Whether `error` says that a server cannot be reached, and nothing about the call that met it.
fn is_unreachable(error: &Error) -> bool {
    matches!(error, Error::Connect { .. } | Error::Disconnected { .. } | Error::TimedOut { .. })
}

/// Whether a server is there, and will not have this client.
fn is_refusal(error: &Error) -> bool {
    use EndReason::{Protocol, Rejected, Unauthorized};
    matches!(error, Error::Connect { reason: Unauthorized(_) | Rejected(_) | Protocol(_), .. })
}

/// Runs `call` for all items at once, so that members which are slow or lost cost one wait.
pub(super) fn in_parallel<I: Sync, T: Send>(items: &[I], call: impl Fn(&I) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let work = || {
        let positions = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        Vec::from_iter(positions.map_while(|at| Some((at, call(items.get(at)?)))))
    };
    let mut done = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let threads = Vec::from_iter((1..items.len().min(MAX_THREADS)).filter_map(spawn));
        let mut done = work();
        for thread in threads {
            done.extend(thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_by_key(|(position, _)| *position);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}
