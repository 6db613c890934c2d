//! Who owns which rows of an open cache just now, and the handle on each owner's share.

use crate::model::{Missing, Rejection};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::member::Member;
use super::{Owners, Pool, in_parallel};
use crate::client::attachment::{Attached, Attachment, described};
use crate::client::link::Link;
use crate::protocol::{Operation, Request, Scope, Share, Target};
use crate::{CacheInfo, CacheOptions, CacheState, Error, Key};

/// How often a member that answers, and could give no share, is asked again.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// What every member is told of one generation.
pub(super) struct Terms {
    pub(super) key: Key,
    options: CacheOptions,
    pub(super) share: Share,
    /// Up to this generation the key was dropped, which a member that was away does not know.
    dropped: u64,
}

impl Terms {
    pub(super) fn new(info: &CacheInfo, share: Share, dropped: u64) -> Self {
        Self { key: info.key.clone(), options: info.options, share, dropped }
    }

    pub(super) fn assigns_ids(&self) -> bool {
        !self.share.owners.is_empty()
    }

    /// Attaches to a member's share, after retiring any older generation that it still has.
    pub(super) fn join(&self, link: &Arc<Link>, creates: bool) -> Result<Attached, Error> {
        let (key, options) = (&self.key, creates.then_some(self.options));
        let target = Target::Share { key: key.clone(), options, share: self.share.clone() };
        match Attachment::open(link, key, target.clone()) {
            Err(Error::Rejected { reason: Rejection::NameTaken, .. }) => {}
            attached => return attached,
        }
        let other = match link.ask_about(key, &Request::Stat(key.clone())).and_then(described) {
            Err(Error::NotFound(Missing::Cache(_) | Missing::Session(_))) => None,
            other => Some(other?),
        };
        if let Some(other) = other.filter(|it| it.pool_generation() != self.share.generation) {
            let through = other.pool_generation();
            if through > self.dropped && (other.is_own() || other.state.assigns_ids()) {
                return Err(Rejection::Standalone(link.address.clone()).about(key));
            } else if through > self.share.generation {
                return Err(Error::Dropped(key.clone()));
            }
            link.ask(&Request::DropScope { scope: Scope::key(key), through })?;
        }
        Attachment::open(link, key, target)
    }
}

/// One owner.
pub(super) struct Seat {
    identity: u64,
    /// There is none for an owner of loaded rows that is away.
    pub(super) member: Option<Arc<Member>>,
    /// Or why the member has no share.
    pub(super) attachment: Result<Arc<Attachment>, Option<Arc<Error>>>,
    /// Whether the handle has failed, so that the next routes must join again.
    pub(super) is_spent: AtomicBool,
}

/// Loaded rows stay with the owners that the load had. Rows that are put by id belong to whichever
/// members answer, which is all that clients need to agree on.
pub(super) struct Routes {
    pub(super) owners: Owners,
    /// In the order of their identities, which is also the order in which turns on them are taken.
    pub(super) seats: Vec<Seat>,
    roll_call: Vec<Option<u64>>,
    retry_at: Option<Instant>,
}

impl Routes {
    /// Keeps the handles of `earlier`, unless a member has come. It fails if the generation is over.
    pub(super) fn new(pool: &Pool, terms: &Terms, earlier: Option<&Self>) -> Result<Self, Error> {
        Self::join(pool, terms, earlier, Vec::new())
    }

    /// `fresh` are the identities of the members whose shares were just made.
    fn join(
        pool: &Pool,
        terms: &Terms,
        earlier: Option<&Self>,
        mut fresh: Vec<u64>,
    ) -> Result<Self, Error> {
        let (roll_call, present) = (pool.roll_call().collect(), pool.present());
        let identities = match terms.assigns_ids() {
            true => terms.share.owners.clone(),
            false if present.is_empty() => vec![0],
            false => present.keys().copied().collect(),
        };
        let working =
            earlier.into_iter().flat_map(|it| &it.seats).filter(|it| !it.is_spent.load(Relaxed));
        let working: HashMap<_, _> =
            working.filter_map(|it| Some((it.identity, it.attachment.as_ref().ok()?))).collect();
        let mut seats = Vec::from_iter(identities.iter().map(|&identity| {
            let member = present.get(&identity).map(|&member| member.clone());
            let kept = working.get(&identity).zip(member.as_ref());
            let kept =
                kept.filter(|(attachment, member)| Arc::ptr_eq(&attachment.link, &member.link));
            let attachment = kept.map(|(&attachment, _)| attachment.clone()).ok_or(None);
            Seat { identity, member, attachment, is_spent: AtomicBool::new(false) }
        }));

        let vacant = seats.iter().enumerate().filter(|(_, seat)| seat.attachment.is_err());
        let vacant =
            Vec::from_iter(vacant.filter_map(|(at, seat)| Some((at, seat.member.clone()?))));
        let kept = seats.iter().filter(|seat| seat.attachment.is_ok()).count();
        let joined =
            in_parallel(&vacant, |(_, member)| terms.join(&member.link, !terms.assigns_ids()));
        let mut retry_at = None;
        for ((position, member), joined) in vacant.into_iter().zip(joined) {
            seats[position].attachment = match joined {
                Ok(Attached { attachment, created, .. }) => {
                    fresh.extend(created.then_some(identities[position]));
                    Ok(attachment.into())
                }
                Err(error @ Error::Dropped(_)) => return Err(error),
                Err(error) if matches!(&error, Error::Io { source, .. } if source.kind() == std::io::ErrorKind::Interrupted) =>
                {
                    return Err(error);
                }
                Err(error) => {
                    pool.lose(&member, &error);
                    retry_at = Some(Instant::now() + RETRY_INTERVAL);
                    Err(Some(error.into()))
                }
            };
        }
        let routes = Self { owners: Owners::new(&identities), seats, roll_call, retry_at };
        if kept > 0 && routes.attachments().count() > kept {
            // The others may know of a drop that it missed, and hold claims on rows that are now its.
            return Self::join(pool, terms, None, fresh);
        } else if kept == 0 {
            // Every handle is new, and so knows its share as it is now.
            routes.pass_on_rules(&fresh);
        }
        Ok(routes)
    }

    pub(super) fn is_current(&self, pool: &Pool) -> bool {
        pool.roll_call().eq(self.roll_call.iter().copied())
            && self.seats.iter().all(|seat| !seat.is_spent.load(Relaxed))
            && self.retry_at.is_none_or(|due| Instant::now() < due)
    }

    pub(super) fn attachments(&self) -> impl Iterator<Item = (usize, &Arc<Attachment>)> {
        let seats = self.seats.iter().enumerate();
        seats.filter_map(|(position, seat)| Some((position, seat.attachment.as_ref().ok()?)))
    }

    /// Gives the schema to the shares that lack it, as they were made later or were away when it was
    /// set. Those that were just made, which are `fresh`, also have writing switched off if it is.
    /// A share that refuses only takes more rows than the others would.
    fn pass_on_rules(&self, fresh: &[u64]) {
        let shares = || self.attachments().map(|(_, share)| share);
        let lacking = || shares().filter(|share| !share.info.has_schema);
        let holder = shares().find(|share| share.info.has_schema && lacking().next().is_some());
        if let Some(Ok(Some(schema))) = holder.map(|share| share.schema()) {
            lacking().for_each(|share| _ = share.order(Operation::SetSchema(schema.clone()), &[]));
        }
        if shares().any(|share| share.info.state == CacheState::ReadOnly) {
            for (_, share) in
                self.attachments().filter(|(at, _)| fresh.contains(&self.seats[*at].identity))
            {
                _ = share.order(Operation::SetWritable(false), &[]);
            }
        }
    }
}
