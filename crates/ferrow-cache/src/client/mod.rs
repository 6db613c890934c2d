//! The client, with its handles for loading, reading and putting.

mod attachment;
mod batch;
mod cache;
mod claiming;
mod interrupt;
mod line;
mod link;
mod loader;
mod managing;
mod mapped;
mod upload;
mod visitors;
mod writing;

use std::fmt;
use std::sync::Arc;

use ferrow_core::{Address, TransportFactory};

use self::attachment::{Attached, Attachment};
pub use self::batch::Batch;
pub use self::cache::Cache;
pub use self::claiming::Claim;
pub use self::interrupt::interruptible;
use self::link::Link;
pub use self::loader::Loader;
use crate::protocol::Target;
use crate::{CacheOptions, CacheState, Cookie, Error, Key};

/// A connection to a cache server. Its calls are the same on the server's machine and elsewhere.
///
/// Clones share the connection and take turns on it. After a fork, or when the connection is
/// over, the next call makes a new one, and open caches carry on there. Any call that reaches the
/// server may fail with [`Error::Connect`], [`Error::Disconnected`] or [`Error::TimedOut`].
#[derive(Clone)]
pub struct Client {
    link: Arc<Link>,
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
    /// Connects to the server at `address`, over transports that `transports` makes.
    ///
    /// # Errors
    /// [`Error::Connect`] when there is no server, or the secret is wrong or missing.
    pub fn connect(
        transports: impl TransportFactory + 'static,
        address: &Address,
    ) -> Result<Self, Error> {
        let link = Arc::new(Link::new(Box::new(transports), address.clone()));
        link.line().map(|_| Self { link })
    }

    /// Opens a cache that anyone may put rows into, and creates it if there is none. Says whether
    /// this call did: of several at once, one does.
    ///
    /// # Errors
    /// [`Error::NoSuchSession`], [`Error::NoRoom`], [`Error::NoSpillDirectory`], and
    /// [`Error::WrongKind`] when a loaded cache has the key.
    pub fn create(
        &self,
        key: impl Into<Key>,
        options: CacheOptions,
    ) -> Result<(Cache, bool), Error> {
        let Attached { attachment, created, .. } =
            self.attach(key, |key| Target::Created { key, options, is_loaded: false })?;
        Ok((Cache::new(attachment)?, created))
    }

    /// Starts to load a cache whose ids the server assigns, or attaches to it if there is one.
    ///
    /// # Errors
    /// As for [`create`](Self::create).
    pub fn build(&self, key: impl Into<Key>, options: CacheOptions) -> Result<Build, Error> {
        match self.attach(key, |key| Target::Created { key, options, is_loaded: true })? {
            Attached { attachment, line, cookie: Some(cookie), .. } => {
                Ok(Build::Won(Loader::new(attachment, line, cookie)))
            }
            Attached { attachment, .. } => Cache::new(attachment).map(Build::Attached),
        }
    }

    /// Starts to load a cache that must be new, with the default options.
    ///
    /// # Errors
    /// [`Error::NameTaken`], or as for [`create`](Self::create).
    pub fn load(&self, key: impl Into<Key>) -> Result<Loader, Error> {
        self.load_with(key, CacheOptions::new())
    }

    /// Like [`load`](Self::load), with `options`.
    pub fn load_with(&self, key: impl Into<Key>, options: CacheOptions) -> Result<Loader, Error> {
        let key = key.into();
        match self.build(&key, options) {
            Ok(Build::Won(loader)) => Ok(loader),
            Ok(Build::Attached(_)) | Err(Error::WrongKind { .. }) => Err(Error::NameTaken(key)),
            Err(error) => Err(error),
        }
    }

    /// Adds to a load in progress. Rows get their ids in the order in which they reach the server.
    ///
    /// # Errors
    /// [`Error::WrongCookie`], [`Error::NoSuchCache`].
    pub fn join_load(&self, key: impl Into<Key>, cookie: Cookie) -> Result<Loader, Error> {
        let Attached { attachment, line, .. } =
            self.attach(key, |key| Target::Load(key, cookie))?;
        Ok(Loader::new(attachment, line, cookie))
    }

    /// Opens a cache of either kind.
    ///
    /// # Errors
    /// [`Error::NoSuchCache`], [`Error::Ambiguous`], [`Error::StillLoading`].
    pub fn open(&self, key: impl Into<Key>) -> Result<Cache, Error> {
        let cache = self.watch(key)?;
        match cache.info() {
            info if info.state == CacheState::Loading => Err(Error::StillLoading(info.key.clone())),
            _ => Ok(cache),
        }
    }

    /// Like [`open`](Self::open), even if the cache is loading: see [`Cache::wait_ready`].
    pub fn watch(&self, key: impl Into<Key>) -> Result<Cache, Error> {
        Cache::new(self.attach(key, Target::Existing)?.attachment)
    }

    fn attach(
        &self,
        key: impl Into<Key>,
        target: impl FnOnce(Key) -> Target,
    ) -> Result<Attached, Error> {
        let key = key.into();
        Attachment::open(&self.link, &key, target(key.clone()))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.link.address)
    }
}
