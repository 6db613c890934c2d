//! Opening and creating a pool's cache, so that all clients come to the same generation.

use crate::model::{Missing, Rejection};
use std::sync::Arc;

use super::member::is_absence;
use super::routes::Terms;
use super::survey::share_of;
use super::{Owners, Pool, Shares, in_parallel};
use crate::client::Loader;
use crate::client::attachment::{Attached, Attachment};
use crate::client::loader::Spread;
use crate::protocol::Target;
use crate::{CacheOptions, Error, Key};

/// How often opening starts again because the cache was dropped, or a member left, meanwhile.
const ATTEMPTS: usize = 4;

pub(in crate::client) enum Opened {
    Cache { shares: Arc<Shares>, created: bool },
    Load(Loader),
}

impl Pool {
    pub(in crate::client) fn open(self: &Arc<Self>, key: &Key) -> Result<Arc<Shares>, Error> {
        persist(|| {
            let found =
                self.find(key)?.ok_or_else(|| Error::NotFound(Missing::Cache(key.clone())))?;
            self.check_unrivalled(&found)?;
            Shares::open(self, Terms::new(&found.info, found.share, found.dropped))
        })
    }

    /// Opens the cache `key`, or creates it.
    pub(in crate::client) fn create(
        self: &Arc<Self>,
        mut key: Key,
        options: CacheOptions,
        assigns_ids: bool,
    ) -> Result<Opened, Error> {
        key.fingerprint.get_or_insert_default();
        let mut created = false;
        persist(|| {
            if let Some(found) = self.find(&key)? {
                self.check_unrivalled(&found)?;
                if found.info.state.assigns_ids() != assigns_ids {
                    return Err(Rejection::WrongKind { assigns_ids: !assigns_ids }.about(&key));
                }
                let shares =
                    Shares::open(self, Terms::new(&found.info, found.share, found.dropped))?;
                return Ok(Opened::Cache { shares, created });
            }
            let after = self.dropped([&key].into_iter())?[0];
            let (founder, first) = self.found(&key, options, assigns_ids, after)?;
            let info = &first.attachment.info;
            let terms = Terms::new(info, share_of(info, founder), after);
            created |= first.created;
            match first.cookie {
                Some(_) if terms.assigns_ids() => self.start_load(&terms, first).map(Opened::Load),
                _ => Ok(Opened::Cache { shares: Shares::open(self, terms)?, created }),
            }
        })
    }

    /// Every client asks the same member first, so that one generation starts however many ask.
    /// Returns that member's identity too.
    fn found(
        &self,
        key: &Key,
        options: CacheOptions,
        assigns_ids: bool,
        after: u64,
    ) -> Result<(u64, Attached), Error> {
        let (present, mut failure) = (self.present(), None);
        let owners = Vec::from_iter(present.keys().copied().filter(|_| assigns_ids));
        for (identity, member) in present {
            let target =
                Target::FirstShare { key: key.clone(), options, owners: owners.clone(), after };
            match Attachment::open(&member.link, key, target) {
                Err(error @ Error::Full { .. }) if !assigns_ids => failure = Some(error),
                Err(error) if is_absence(&error) => {
                    self.lose(member, &error);
                    return Err(error);
                }
                Err(Error::Rejected { key, reason: Rejection::NameTaken }) => {
                    return Err(Error::Dropped(key));
                }
                attached => return Ok((identity, attached?)),
            }
        }
        Err(failure.unwrap_or_else(|| self.nobody()))
    }

    /// Starts the load on the other owners too.
    fn start_load(self: &Arc<Self>, terms: &Terms, first: Attached) -> Result<Loader, Error> {
        let (present, owners) = (self.present(), &terms.share.owners);
        let others = in_parallel(&owners[1..], |identity| {
            let member = present.get(identity).ok_or_else(|| self.nobody())?;
            let joined = terms.join(&member.link, true);
            joined.inspect_err(|error| self.lose(member, error))
        });
        let lanes: Result<Vec<_>, _> = [Ok(first)].into_iter().chain(others).collect();
        let (pool, generation) = (self.clone(), terms.share.generation);
        Ok(Loader::new(lanes?, Some(Spread { pool, generation, owners: Owners::new(owners) })))
    }
}

fn persist<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(error) if is_absence(&error) || matches!(error, Error::Dropped(_)) => {}
            outcome => return outcome,
        }
    }
    attempt()
}
