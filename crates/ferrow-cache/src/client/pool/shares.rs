//! One generation of a cache, open on every member of a pool.

use crate::model::{Missing, Rejection};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::failures::Failures;
use super::member::is_absence;
use super::routes::{Routes, Seat, Terms};
use super::{Pool, in_parallel, merge};
use crate::client::attachment::Attachment;
use crate::client::per_process::PerProcess;
use crate::client::upload::Outlet;
use crate::protocol::Operation;
use crate::{CacheInfo, Decline, Error};

/// A call is made again once, with the members and handles that are left after the first time.
pub(super) const ROUNDS: usize = 2;
/// A client that puts rows tells every member so at most this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

pub(in crate::client) struct Shares {
    pub(in crate::client) info: CacheInfo,
    pub(in crate::client) pool: Arc<Pool>,
    pub(super) terms: Terms,
    /// Once one member has said so, those that have not heard are no longer believed.
    is_dropped: AtomicBool,
    routes: PerProcess<Mutex<Option<Arc<Routes>>>>,
    progress_shown: PerProcess<Mutex<Option<Instant>>>,
}

impl Shares {
    pub(super) fn open(pool: &Arc<Pool>, terms: Terms) -> Result<Arc<Self>, Error> {
        let mut routes = Routes::new(pool, &terms, None)?;
        for seat in &mut routes.seats {
            let is_mistake = |it: &mut Arc<Error>| {
                matches!(
                    **it,
                    Error::Rejected { reason: Rejection::Standalone(_), .. }
                        | Error::Rejected { reason: Rejection::NoSpillDirectory, .. }
                )
            };
            let mistake = seat.attachment.as_mut().err().and_then(|it| it.take_if(is_mistake));
            mistake.and_then(Arc::into_inner).map_or(Ok(()), Err)?;
        }
        let info = merge(routes.attachments().map(|(_, attachment)| attachment.info.clone()));
        let info = info.ok_or_else(|| Error::Dropped(terms.key.clone()))?;
        let (is_dropped, progress_shown) = Default::default();
        let pool = pool.clone();
        let shares =
            Self { info, pool, terms, is_dropped, routes: PerProcess::default(), progress_shown };
        *shares.routes.get().lock() = Some(routes.into());
        Ok(shares.into())
    }

    /// Runs `call` for every share that can be reached, and tells it which ids that one owns.
    pub(in crate::client) fn on_each<T: Send>(
        &self,
        call: impl Fn(&Attachment, &dyn Fn(u64) -> bool) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        let mut answers = Vec::new();
        for _ in 0..ROUNDS {
            let (routes, mut failures) = (self.fresh_routes()?, Failures::new(&self.pool));
            let shares = Vec::from_iter(routes.attachments());
            let outcomes = in_parallel(&shares, |&(seat, attachment)| {
                call(attachment, &|id| routes.owners.of(id) == seat)
            });
            answers.clear();
            for ((seat, _), outcome) in shares.into_iter().zip(outcomes) {
                answers.extend(failures.note(seat, outcome));
            }
            if !self.recover(&routes, failures)? {
                break;
            }
        }
        if answers.is_empty() {
            return Err(self.pool.absences().next().unwrap_or_else(|| self.dropped()));
        }
        Ok(answers)
    }

    /// As [`Source::scatter`](crate::client::source::Source::scatter).
    pub(in crate::client) fn scatter<S>(
        &self,
        ids: &[u64],
        mut start: impl FnMut(&mut Outlet<'_, '_>, &[usize]) -> Result<S, Error>,
        mut finish: impl FnMut(&mut Outlet<'_, '_>, &[usize], S) -> Result<(), Error>,
    ) -> Result<Vec<usize>, Error> {
        let mut left = Vec::from_iter(0..ids.len());
        for _ in 0..ROUNDS {
            let (routes, mut failures) = (self.routes()?, Failures::new(&self.pool));
            let mut owned = routes.owners.split(ids, left);
            let asked = routes.attachments().filter(|&(seat, _)| !owned[seat].is_empty());
            let lines = Vec::from_iter(asked.filter_map(|(seat, attachment)| {
                Some((seat, &**attachment, failures.note(seat, attachment.line())?))
            }));
            // Local connections come last, as they do for a read.
            let (local, remote): (Vec<_>, Vec<_>) = lines.iter().partition(|it| it.1.is_local);
            let mut started = Vec::new();
            for &(seat, attachment, ref line) in remote.into_iter().chain(local) {
                let begun = line.exchange(attachment.key()).and_then(|mut exchange| {
                    let state =
                        start(&mut Outlet { attachment, exchange: &mut exchange }, &owned[seat])?;
                    Ok((seat, attachment, exchange, state))
                });
                started.extend(failures.note(seat, begun));
            }
            for (seat, attachment, mut exchange, state) in started {
                let outlet = &mut Outlet { attachment, exchange: &mut exchange };
                if failures.note(seat, finish(outlet, &owned[seat], state)).is_some() {
                    owned[seat].clear();
                }
            }
            left = owned.concat();
            if !self.recover(&routes, failures)? {
                break;
            }
        }
        Ok(left)
    }

    /// A member hears only of the puts that are for it, and would take a slow client's claims away.
    pub(in crate::client) fn show_progress(&self) -> Result<(), Error> {
        let mut shown = self.progress_shown.get().lock();
        if shown.is_none_or(|then| then.elapsed() >= PROGRESS_INTERVAL) {
            *shown = Some(Instant::now());
            drop(shown);
            for (_, attachment) in self.routes()?.attachments() {
                attachment.notify(Operation::Progress, Duration::ZERO);
            }
        }
        Ok(())
    }

    /// Runs `call` for the shares that this process has open, unless that would mean waiting.
    pub(in crate::client) fn on_each_at_hand(&self, call: impl Fn(&Attachment)) {
        if let Some(routes) = self.routes.get().try_lock().and_then(|routes| routes.clone()) {
            routes.attachments().for_each(|(_, attachment)| call(attachment));
        }
    }

    /// Describes the cache. It fails, naming the member, unless all who may hold rows answer.
    pub(in crate::client) fn stat_whole(&self) -> Result<CacheInfo, Error> {
        let answers = self.on_each(|attachment, _| attachment.stat());
        let routes = self.routes()?;
        if !self.terms.assigns_ids() && self.pool.absences().next().is_some() {
            return Err(self.incomplete_for(self.absences()));
        } else if let Some(seat) = routes.seats.iter().find(|it| it.attachment.is_err())
            && self.terms.assigns_ids()
        {
            return Err(self.incomplete(seat));
        }
        let answers = Some(answers?).filter(|it| it.len() == routes.attachments().count());
        answers.and_then(merge).ok_or_else(|| self.incomplete_for("a member comes and goes".into()))
    }

    /// Why rows found no owner to take them.
    pub(in crate::client) fn decline(&self) -> Result<Decline, Error> {
        let reason = |seat: &Seat| match seat.attachment.as_ref().err()?.as_deref()? {
            Error::Full { reason, .. } => Some(reason.clone()),
            _ => None,
        };
        Ok(self.routes()?.seats.iter().find_map(reason).unwrap_or(Decline::OwnerAway))
    }

    /// Why the rows of `seat` cannot be read.
    pub(super) fn incomplete(&self, seat: &Seat) -> Error {
        self.incomplete_for(match &seat.member {
            Some(member) if member.link.identity().is_some() => {
                let address = self.pool.listed_address(member);
                format!("the server at {address} has lost its rows of it")
            }
            _ => self.absences(),
        })
    }

    pub(super) fn routes(&self) -> Result<Arc<Routes>, Error> {
        self.routes_unless(|routes| !routes.is_current(&self.pool))
    }

    /// Like [`routes`](Self::routes), but does not wait for the next retry that is due.
    pub(super) fn fresh_routes(&self) -> Result<Arc<Routes>, Error> {
        self.pool.check_not_visiting()?;
        self.pool.revive();
        self.routes_unless(|routes| {
            !routes.is_current(&self.pool) || routes.seats.iter().any(|it| it.attachment.is_err())
        })
    }

    /// Gives up the members and handles that failed, and says whether there were any. An error
    /// that is about the call itself is returned.
    pub(super) fn recover(&self, routes: &Routes, failures: Failures<'_>) -> Result<bool, Error> {
        let mut outcome = Ok(!failures.is_empty());
        failures.silent.iter().flatten().for_each(|(member, error)| self.pool.lose(member, error));
        for (seat, error) in failures.by_seat {
            let Seat { member: Some(member), is_spent, .. } = &routes.seats[seat] else { continue };
            match error {
                // Joining again dials once more, and tells a drop from a restart.
                Error::Dropped(_) | Error::Disconnected { .. } => is_spent.store(true, Relaxed),
                _ if is_absence(&error) => self.pool.lose(member, &error),
                _ => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    fn routes_unless(&self, is_outdated: impl Fn(&Routes) -> bool) -> Result<Arc<Routes>, Error> {
        self.pool.check_not_visiting()?;
        let mut current = self.routes.get().lock();
        if self.is_dropped.load(Relaxed) {
            return Err(self.dropped());
        } else if let Some(routes) = current.as_ref().filter(|routes| !is_outdated(routes)) {
            return Ok(routes.clone());
        }
        let mut routes = Routes::new(&self.pool, &self.terms, current.as_deref());
        // Joining may have lost a member, whose rows then have other owners.
        if let Some(first) = routes.as_ref().ok().filter(|it| !it.is_current(&self.pool)) {
            routes = Routes::new(&self.pool, &self.terms, Some(first));
        }
        if let Err(Error::Dropped(_)) = routes {
            self.is_dropped.store(true, Relaxed);
            *current = None;
        }
        Ok(current.insert(routes?.into()).clone())
    }

    fn absences(&self) -> String {
        let absences = Vec::from_iter(self.pool.absences().map(|error| error.to_string()));
        match absences.len() {
            0 => "a server that it was loaded into is not in the list, or has lost its identity"
                .into(),
            1..=3 => absences.join("; "),
            count => format!("{}; and {} more", absences[..3].join("; "), count - 3),
        }
    }

    fn incomplete_for(&self, problem: String) -> Error {
        Missing::Share(self.terms.key.clone(), problem).into()
    }

    fn dropped(&self) -> Error {
        Error::Dropped(self.terms.key.clone())
    }
}
