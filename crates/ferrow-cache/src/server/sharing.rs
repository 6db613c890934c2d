//! A server's part in a pool. It knows no other member: clients bring it all that it learns.

use std::sync::Arc;

use super::catalog::Catalog;
use super::entry::Entry;
use super::service::Service;
use crate::protocol::{LAST_GENERATION, MAX_MEMBERS, Refusal, Share};
use crate::{CacheOptions, Key};

impl Service {
    /// The cache `key`, which starts a generation later than `after` if there is none. Says
    /// whether it did.
    pub(super) fn found(
        &self,
        catalog: &mut Catalog,
        (key, options): (Key, CacheOptions),
        owners: Vec<u64>,
        after: u64,
    ) -> Result<(Arc<Entry>, bool), Refusal> {
        match catalog.get(&key) {
            Some(entry) if entry.pool_generation() <= after => Err(Refusal::OtherGeneration),
            Some(entry) => of_kind(entry, &owners),
            None => {
                let generation = catalog.next_generation(&key).max(after.saturating_add(1));
                self.create_share(catalog, key, options, Share { generation, owners, rows: 0 })
            }
        }
    }

    /// This server's share of one generation of `key`, which is made if there are `options`. Says
    /// whether it was.
    pub(super) fn join(
        &self,
        catalog: &mut Catalog,
        (key, options): (Key, Option<CacheOptions>),
        share: Share,
    ) -> Result<(Arc<Entry>, bool), Refusal> {
        if share.generation <= catalog.retirements.of_key(&key) {
            return Err(Refusal::Dropped);
        }
        match (catalog.get(&key), options) {
            (Some(entry), _) if entry.pool_generation() == share.generation => {
                of_kind(entry, &share.owners)
            }
            (Some(_), _) => Err(Refusal::OtherGeneration),
            (None, Some(options)) => self.create_share(catalog, key, options, share),
            (None, None) => Err(Refusal::NoSuchCache),
        }
    }

    fn create_share(
        &self,
        catalog: &mut Catalog,
        key: Key,
        options: CacheOptions,
        share: Share,
    ) -> Result<(Arc<Entry>, bool), Refusal> {
        key.check()?;
        if key.fingerprint.is_none()
            || share.generation > LAST_GENERATION
            || share.owners.len() > MAX_MEMBERS
        {
            return Err(Refusal::invalid("a share's key, generation or owners are out of range"));
        }
        catalog.create_session(key.session().into())?;
        let is_loaded = !share.owners.is_empty();
        Ok((self.create(catalog, key, options, is_loaded, Some(share))?, true))
    }
}

fn of_kind(entry: &Arc<Entry>, owners: &[u64]) -> Result<(Arc<Entry>, bool), Refusal> {
    match entry.state().is_loaded() {
        is_loaded if is_loaded == owners.is_empty() => Err(Refusal::WrongKind { is_loaded }),
        _ => Ok((entry.clone(), false)),
    }
}
