//! Finding, creating and dropping caches by key.

use std::sync::Arc;

use super::survey::PoolCatalog;
use super::{OpenCache, Pool};
use crate::client::connection::{Attached, ConnectionManager, Handle, unexpected_reply};
use crate::model::{CacheInfo, CacheOptions, Error, Key, Missing, Result};
use crate::protocol::{Reply, Request, Target};

/// Says which cache a key means.
pub(crate) trait Catalog {
    /// The caches whose keys come after `start`, for as long as they are wanted.
    fn list(&self, start: Option<&Key>, is_wanted: fn(&Key) -> bool) -> Result<Vec<CacheInfo>>;
    fn stat(&self, key: &Key) -> Result<CacheInfo>;
    fn open(&self, key: &Key) -> Result<OpenCache>;
    /// Opens the cache `key`, or creates it.
    fn create(&self, key: Key, options: CacheOptions, assigns_ids: bool) -> Result<Opened>;
    /// Says whether there was such a cache. With `gives_up`, members that are away are left out.
    fn drop_cache(&self, key: &Key, gives_up: bool) -> Result<bool>;
    /// Drops a cache that was `listed`, unless it is open, was used since, or cannot be recomputed.
    fn drop_if_unused(&self, listed: &CacheInfo) -> Result<bool>;
    /// Says how many caches went with it.
    fn drop_session(&self, name: &str, gives_up: bool) -> Result<u64>;
}

/// What came of [`Catalog::create`].
pub(crate) enum Opened {
    Cache { cache: Arc<OpenCache>, created: bool },
    Load(Load),
}

/// A cache that the caller is to load.
pub(crate) struct Load {
    /// One for each owner.
    pub(crate) shares: Vec<Attached>,
    /// The pool, if the cache is spread over one.
    pub(crate) pool: Option<Arc<Pool>>,
}

impl Pool {
    pub(crate) fn catalog<'a>(self: &'a Arc<Self>) -> Box<dyn Catalog + 'a> {
        match self.standalone() {
            Some(server) => Box::new(Standalone { pool: self, server }),
            None => Box::new(PoolCatalog { pool: self }),
        }
    }
}

/// One server's own catalog. A share of a pool's cache is a cache like any other here, and
/// dropping it does not touch the other shares.
struct Standalone<'a> {
    pool: &'a Arc<Pool>,
    server: &'a Arc<ConnectionManager>,
}

impl Catalog for Standalone<'_> {
    fn list(&self, start: Option<&Key>, is_wanted: fn(&Key) -> bool) -> Result<Vec<CacheInfo>> {
        self.server.list(start, is_wanted)
    }

    fn stat(&self, key: &Key) -> Result<CacheInfo> {
        self.server.stat(key)
    }

    fn open(&self, key: &Key) -> Result<OpenCache> {
        let attached = Handle::attach(self.server, key, Target::Existing(key.clone()))?;
        Ok(OpenCache::of_one(self.pool, attached.handle))
    }

    fn create(&self, key: Key, options: CacheOptions, assigns_ids: bool) -> Result<Opened> {
        let target = Target::Created { key: key.clone(), options, assigns_ids };
        Ok(match Handle::attach(self.server, &key, target)? {
            Attached { handle, created, cookie: None, .. } => {
                Opened::Cache { cache: OpenCache::of_one(self.pool, handle).into(), created }
            }
            loading => Opened::Load(Load { shares: vec![loading], pool: None }),
        })
    }

    fn drop_cache(&self, key: &Key, _: bool) -> Result<bool> {
        match self.server.request_about(key, &Request::Drop(key.clone())) {
            Err(Error::NotFound(Missing::Cache(_))) => Ok(false),
            reply => Ok(expect_dropped(reply?)? > 0 || key.is_companion()),
        }
    }

    fn drop_if_unused(&self, listed: &CacheInfo) -> Result<bool> {
        let (generation, last_used_micros) = (listed.generation, listed.usage.last_used_micros);
        let request = Request::Prune { generation, last_used_micros };
        match self.server.request_about(&listed.key, &request)? {
            Reply::Done => Ok(false),
            reply => expect_dropped(reply).map(|_| true),
        }
    }

    fn drop_session(&self, name: &str, _: bool) -> Result<u64> {
        expect_dropped(self.server.request(&Request::DropSession(name.into()))?)
    }
}

fn expect_dropped(reply: Reply) -> Result<u64> {
    if let Reply::Dropped { caches } = reply { Ok(caches) } else { Err(unexpected_reply()) }
}
