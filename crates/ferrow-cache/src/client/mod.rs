//! The client. Each folder uses only those before it: `connection`, `pool`, `read`, `write`.

mod admin;
mod configure;
mod connection;
mod pool;
mod prune;
mod read;
mod write;

use std::fmt;
use std::sync::Arc;

use ferrow_core::TransportFactory;

pub use self::admin::Member;
pub use self::configure::Room;
pub use self::connection::interruptible;
use self::connection::{Handle, unexpected_reply};
use self::pool::{Load, Opened, Pool};
pub use self::pool::{Owners, Servers, local_address, local_directory};
pub use self::prune::Pruned;
pub use self::read::{Batch, Cache};
pub use self::write::{Claim, Loader};
use crate::model::{CacheOptions, CacheState, Cookie, Error, Key, Rejection, Result};
use crate::protocol::Target;

/// A connection to a cache server, or to a pool of them that acts as one. Its calls are the same on
/// a server's machine and elsewhere.
///
/// Clones share the connection and take turns on it. After a fork, or when the connection is
/// over, the next call makes a new one, and open caches carry on there. Any call that reaches the
/// server may fail with [`Error::Connect`], [`Error::Disconnected`] or [`Error::TimedOut`].
#[derive(Clone)]
pub struct Client {
    pool: Arc<Pool>,
    /// Whether a drop goes on without the members of a pool that are away.
    gives_up: bool,
}

/// What came of [`Client::build`].
#[derive(Debug)]
pub enum Build {
    /// The caller created the cache, and is to fill it.
    Won(Loader),
    /// Another did. It can be read after [`Cache::wait_ready`].
    Attached(Cache),
}

impl Client {
    /// Connects to one server or to a pool, over transports that `transports` makes. Members of a
    /// pool that cannot be reached are used once they can.
    ///
    /// # Errors
    /// [`Error::Connect`] when there is no server, or when one has another secret or version.
    pub fn connect(
        transports: impl TransportFactory + 'static,
        servers: impl Into<Servers>,
    ) -> Result<Self> {
        Ok(Self { pool: Pool::connect(Arc::new(transports), servers.into())?, gives_up: false })
    }

    /// Opens a cache whose rows are put by id, and creates it if there is none. Says whether
    /// this call did: of several at once, one does.
    ///
    /// # Errors
    /// [`Error::NotFound`] for its session, or for a member of the pool if the cache is new and not
    /// recomputable. [`Error::Full`]. [`Error::Rejected`] when a loaded cache or another user's has
    /// the key, or the options need a spill directory that the server lacks.
    pub fn create(&self, key: impl Into<Key>, options: CacheOptions) -> Result<(Cache, bool)> {
        match self.pool.catalog().create(key.into(), options, false)? {
            Opened::Cache { cache, created } => Ok((Cache::new(cache)?, created)),
            Opened::Load(_) => Err(unexpected_reply()),
        }
    }

    /// Starts to load a cache whose ids the server assigns, or attaches to it if there is one.
    ///
    /// # Errors
    /// As for [`create`](Self::create).
    pub fn build(&self, key: impl Into<Key>, options: CacheOptions) -> Result<Build> {
        Ok(match self.pool.catalog().create(key.into(), options, true)? {
            Opened::Cache { cache, .. } => Build::Attached(Cache::new(cache)?),
            Opened::Load(load) => Build::Won(Loader::new(load)),
        })
    }

    /// Starts to load a cache that must be new, with the default options.
    ///
    /// # Errors
    /// [`Error::Rejected`] when the name is taken, or as for [`create`](Self::create).
    pub fn load(&self, key: impl Into<Key>) -> Result<Loader> {
        self.load_with(key, CacheOptions::new())
    }

    /// Like [`load`](Self::load), with `options`.
    pub fn load_with(&self, key: impl Into<Key>, options: CacheOptions) -> Result<Loader> {
        let key = key.into();
        match self.build(&key, options) {
            Ok(Build::Won(loader)) => Ok(loader),
            Ok(Build::Attached(_))
            | Err(Error::Rejected { reason: Rejection::WrongKind { .. }, .. }) => {
                Err(Rejection::NameTaken.about(&key))
            }
            Err(error) => Err(error),
        }
    }

    /// Adds to a load in progress. Rows get their ids in the order in which they reach the server.
    ///
    /// # Errors
    /// [`Error::Rejected`] for a wrong cookie, [`Error::NotFound`], and [`Error::Invalid`] in a pool.
    pub fn join_load(&self, key: impl Into<Key>, cookie: Cookie) -> Result<Loader> {
        let (server, key) =
            (self.pool.standalone().ok_or_else(write::only_one_loader)?, key.into());
        let attached = Handle::attach(server, &key, Target::Load(key.clone(), cookie))?;
        Ok(Loader::new(Load { shares: vec![attached], pool: None }))
    }

    /// Opens a cache of either kind.
    ///
    /// # Errors
    /// [`Error::NotFound`], [`Error::Ambiguous`], [`Error::StillLoading`].
    pub fn open(&self, key: impl Into<Key>) -> Result<Cache> {
        let cache = self.watch(key)?;
        match cache.info() {
            info if info.state == CacheState::Loading => Err(Error::StillLoading(info.key.clone())),
            _ => Ok(cache),
        }
    }

    /// Like [`open`](Self::open), even if the cache is loading: see [`Cache::wait_ready`].
    pub fn watch(&self, key: impl Into<Key>) -> Result<Cache> {
        Cache::new(self.pool.catalog().open(&key.into())?.into())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pool.standalone() {
            Some(server) => write!(f, "Client({})", server.address),
            None => f.write_str("Client(a pool)"),
        }
    }
}
