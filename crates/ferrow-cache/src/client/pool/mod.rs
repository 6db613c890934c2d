//! Several servers as one. They know nothing of each other, so all of it happens in the client.
//!
//! ```text
//! Pool      which members answer, and under which identities
//! survey    which generation of a key is current; dropped ones are retired where they are found
//! Shares    one generation, open on every member
//! Routes    who owns which row just now; made again when a member comes or goes
//! ```

mod failures;
mod member;
mod opening;
mod owners;
mod reading;
mod routes;
mod shares;
mod survey;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{panic, thread};

use ferrow_core::{Address, EndReason, TransportFactory};

use self::member::{Member, is_absence};
pub(super) use self::opening::Opened;
pub use self::owners::Owners;
pub(super) use self::shares::Shares;
pub(super) use self::survey::merge;
use super::dialler::Dialler;
use super::line::called_from_a_visitor;
use super::link::Link;
use crate::protocol::MAX_MEMBERS;
use crate::{Error, Servers};

/// How many members are waited for at once, in calls that are not about a batch.
const MAX_THREADS: usize = 64;

thread_local! {
    /// Where the pool lies whose rows this thread is visiting.
    static VISITED: Cell<Option<*const Pool>> = const { Cell::new(None) };
}

pub(super) struct Pool {
    members: Vec<Arc<Member>>,
}

impl Pool {
    /// Members that cannot be reached are left for later, if any can. One that answers and turns
    /// the client away is an error.
    pub(super) fn connect(
        transports: Arc<dyn TransportFactory>,
        servers: &Servers,
    ) -> Result<Arc<Self>, Error> {
        let count = servers.addresses().count();
        if !(1..=MAX_MEMBERS).contains(&count) {
            return Err(Error::Invalid(format!(
                "a pool has 1 to {MAX_MEMBERS} servers, and this list has {count}"
            )));
        }
        let mut members = Vec::new();
        let mut local = servers.local.clone().filter(|it| servers.addresses().all(|a| a != it));
        for (transports, addresses) in
            servers.apart.iter().chain([&(transports, servers.addresses.clone())])
        {
            let dialler = Dialler::new(transports.clone(), addresses, servers.rma_bytes);
            let listed = addresses.iter().map(|address| (address.clone(), true));
            let all = listed.chain(local.take().map(|address| (address, false)));
            members.extend(
                all.map(|(at, is_listed)| Member::new(Link::new(&dialler, at, true), is_listed)),
            );
        }

        let runs =
            in_parallel(&members, |member| member.dial().and_then(|()| member.link.describe()));
        let mut seen: HashMap<u64, (u64, Address)> = HashMap::new();
        for (member, server) in members.iter().zip(runs).filter(|(it, _)| it.is_listed) {
            let (server, address) = match server {
                Err(error) if is_absence(&error) && !is_refusal(&error) => continue,
                server => (server?, &member.link.address),
            };
            let (run, first) = seen.entry(server.identity).or_insert((server.run, address.clone()));
            if *run != server.run {
                return Err(Error::Invalid(format!(
                    "the servers at {first} and {address} have the same identity; \
                     one's spill directory, or its whole machine, is a copy of the other's"
                )));
            }
        }
        if members.iter().all(|it| !it.is_listed || it.link.identity().is_some()) {
            members.retain(|it| it.link.identity().is_some_and(|it| seen.contains_key(&it)));
        }
        let pool = Self { members };
        if seen.is_empty() { Err(pool.nobody()) } else { Ok(pool.into()) }
    }

    /// Each server once, by the address that it was listed under, or why it cannot be reached.
    pub(super) fn members(&self) -> Vec<(Address, Result<Arc<Link>, Error>)> {
        self.revive();
        let (present, mut seen) = (self.present(), HashSet::new());
        let describe = |member: &Arc<Member>| {
            let link = match member.link.identity() {
                Some(identity) if !seen.insert(identity) => return None,
                identity => identity.and_then(|it| Some(present.get(&it)?.link.clone())),
            };
            Some((member.link.address.clone(), link.ok_or_else(|| member.error())))
        };
        self.members.iter().filter(|it| it.is_listed).filter_map(describe).collect()
    }

    /// Runs `call` for every member that answers, and gives each one's identity with its result.
    /// It fails if none does.
    pub(super) fn on_each<T: Send>(
        &self,
        call: impl Fn(&Link) -> Result<T, Error> + Sync,
    ) -> Result<Vec<(u64, T)>, Error> {
        self.check_not_visiting()?;
        self.revive();
        let present = Vec::from_iter(self.present());
        let outcomes = in_parallel(&present, |(_, member)| call(&member.link));
        let (mut answers, mut failure) = (Vec::new(), None);
        for ((identity, member), outcome) in present.into_iter().zip(outcomes) {
            match outcome {
                Ok(answer) => answers.push((identity, answer)),
                Err(error) if is_absence(&error) => self.lose(member, &error),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        match failure {
            Some(error) => Err(error),
            None if answers.is_empty() => Err(self.nobody()),
            None => Ok(answers),
        }
    }

    /// Why each listed member that is away is so.
    pub(super) fn absences(&self) -> impl Iterator<Item = Error> {
        let away = self.members.iter().filter(|it| it.is_listed && it.link.identity().is_none());
        away.map(|member| member.error())
    }

    /// The nearest way to each server that answers, by identity.
    fn present(&self) -> BTreeMap<u64, &Arc<Member>> {
        let mut present = BTreeMap::new();
        for member in self.members.iter().filter(|member| member.is_listed) {
            member.link.identity().map(|identity| present.entry(identity).or_insert(member));
        }
        for member in self.members.iter().filter(|member| member.link.address.path().is_some()) {
            member.link.identity().map(|it| present.entry(it).and_modify(|way| *way = member));
        }
        present
    }

    /// Who answers at each address. Those who do not are sought meanwhile.
    fn roll_call(&self) -> impl Iterator<Item = Option<u64>> {
        self.members.iter().map(|member| {
            let identity = member.link.identity();
            if identity.is_none() {
                member.seek();
            }
            identity
        })
    }

    /// Dials now those who are away, unless that would mean waiting for a timeout.
    fn revive(&self) {
        self.roll_call().for_each(drop);
        let worth = Vec::from_iter(self.members.iter().filter(|it| it.is_worth_dialling()));
        in_parallel(&worth, |member| _ = member.dial());
    }

    /// Gives up a server, at every address that it has, if `error` says that it is away.
    fn lose(&self, lost: &Member, error: &Error) {
        let Some(identity) = lost.link.identity().filter(|_| is_absence(error)) else { return };
        tracing::warn!(%error, "lost a member of the pool; its rows are misses");
        let is_silent = matches!(
            error,
            Error::TimedOut { .. } | Error::Connect { reason: EndReason::TimedOut, .. }
        );
        let ways = self.members.iter().filter(|it| it.link.identity() == Some(identity));
        ways.for_each(|member| member.lose(error, is_silent));
    }

    /// The address by which users know the server that `member` leads to.
    fn listed_address<'a>(&'a self, member: &'a Member) -> &'a Address {
        let is_same =
            |it: &&Arc<Member>| it.is_listed && it.link.identity() == member.link.identity();
        &self.members.iter().find(is_same).map_or(member, |it| it).link.address
    }

    fn nobody(&self) -> Error {
        self.absences().next().unwrap_or_else(|| self.members[0].error())
    }

    /// A visitor holds its turn on several connections, and would wait for others that want them.
    pub(super) fn check_not_visiting(&self) -> Result<(), Error> {
        if VISITED.get() == Some(self) { Err(called_from_a_visitor()) } else { Ok(()) }
    }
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
