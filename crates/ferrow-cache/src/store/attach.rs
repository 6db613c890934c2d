//! Finding or creating the cache that a client attaches to, which may be a share of a pool's. The
//! server knows no other member of a pool: clients bring it all that it learns.

use std::sync::Arc;

use super::catalog::Catalog;
use super::entry::Entry;
use super::{Store, User};
use crate::model::{CacheOptions, CacheState, Key, Share};
use crate::protocol::{LAST_GENERATION, MAX_MEMBERS, Refusal, Target};

pub(crate) struct Found {
    pub(crate) entry: Arc<Entry>,
    pub(crate) created: bool,
    /// Whether the client has created a load, or has shown its cookie.
    pub(crate) is_loader: bool,
}

impl Found {
    fn existing(entry: &Arc<Entry>) -> Self {
        Self { entry: entry.clone(), created: false, is_loader: false }
    }

    fn of_kind(entry: &Arc<Entry>, assigns_ids: bool) -> Result<Self, Refusal> {
        if entry.state().assigns_ids() == assigns_ids {
            Ok(Self::existing(entry))
        } else {
            Err(Refusal::WrongKind { assigns_ids: !assigns_ids })
        }
    }

    /// For a client that asked to create it.
    fn own(entry: &Arc<Entry>, assigns_ids: bool, user: User) -> Result<Self, Refusal> {
        user.check_created(entry).and_then(|()| Self::of_kind(entry, assigns_ids))
    }
}

/// What a cache is to be created as.
pub(super) struct NewCache {
    pub(super) key: Key,
    pub(super) options: CacheOptions,
    pub(super) assigns_ids: bool,
    pub(super) creator: User,
}

impl Store {
    pub(crate) fn find(
        &self,
        catalog: &mut Catalog,
        target: Target,
        user: User,
    ) -> Result<Found, Refusal> {
        let new = |key, options, assigns_ids| NewCache { key, options, assigns_ids, creator: user };
        match target {
            Target::Existing(key) => catalog.find(&key).map(Found::existing),
            Target::Generation(generation) => catalog.generation(generation).map(Found::existing),
            Target::Load(key, cookie) => {
                let entry = catalog.find(&key)?;
                user.check_may_change(entry)?;
                let may_join = entry.cookie == cookie
                    && !entry.is_share()
                    && entry.state() == CacheState::Loading
                    && !entry.status().is_finishing;
                let joined = Found { is_loader: true, ..Found::existing(entry) };
                may_join.then_some(joined).ok_or(Refusal::WrongCookie)
            }
            Target::Created { mut key, options, assigns_ids } => {
                key.fingerprint.get_or_insert_default();
                match catalog.find(&key) {
                    Err(Refusal::NoSuchCache) => {
                        self.create(catalog, new(key, options, assigns_ids), None)
                    }
                    entry => Found::own(entry?, assigns_ids, user),
                }
            }
            Target::FirstShare { key, options, assigns_ids, owners, weights, after } => {
                match catalog.get(&key) {
                    Some(entry) if entry.pool_generation() <= after => {
                        Err(Refusal::OtherGeneration)
                    }
                    Some(entry) => Found::own(entry, assigns_ids, user),
                    None => {
                        let generation = catalog.next_generation(&key).max(after.saturating_add(1));
                        let share = Share { generation, owners, rows: 0, weights };
                        self.create_share(catalog, new(key, options, assigns_ids), share)
                    }
                }
            }
            Target::Share { key, options, assigns_ids, share } => {
                match (catalog.get(&key), options) {
                    _ if share.generation <= catalog.tombstones.of_key(&key) => {
                        Err(Refusal::Dropped)
                    }
                    (Some(entry), _) if entry.pool_generation() == share.generation => {
                        Found::of_kind(entry, assigns_ids)
                    }
                    (Some(_), _) => Err(Refusal::OtherGeneration),
                    (None, Some(options)) => {
                        self.create_share(catalog, new(key, options, assigns_ids), share)
                    }
                    (None, None) => Err(Refusal::NoSuchCache),
                }
            }
        }
    }

    fn create_share(
        &self,
        catalog: &mut Catalog,
        new: NewCache,
        share: Share,
    ) -> Result<Found, Refusal> {
        let key = &new.key;
        new.creator.check_owner("create a pool's cache, which takes the secret")?;
        key.check()?;
        if key.fingerprint.is_none()
            || share.generation > LAST_GENERATION
            || !(usize::from(new.assigns_ids)..=MAX_MEMBERS).contains(&share.owners.len())
            || share.weights.len() > MAX_MEMBERS
        {
            return Err(Refusal::invalid("a share's key, generation or owners are out of range"));
        }
        if !key.is_companion() {
            catalog.create_session(key.session().into())?;
        }
        self.create(catalog, new, Some(share))
    }
}
