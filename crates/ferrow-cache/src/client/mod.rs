//! The client, with its handles for loading, reading and putting.

mod attachment;
mod batch;
mod cache;
mod claiming;
mod dialler;
mod incoming;
mod interrupt;
mod landing;
mod line;
mod link;
mod loader;
mod location;
mod managing;
mod mapped;
mod per_process;
mod pool;
mod prefetch;
mod prune;
mod read_counts;
mod servers;
mod source;
mod upload;
mod usage;
mod visitors;
mod writing;

use crate::model::Rejection;
use std::fmt;
use std::sync::Arc;

use ferrow_core::TransportFactory;

use self::attachment::Attachment;
pub use self::batch::Batch;
pub use self::cache::Cache;
pub use self::claiming::Claim;
use self::dialler::Dialler;
pub use self::interrupt::interruptible;
use self::link::Link;
pub use self::loader::Loader;
use self::loader::only_one_loader;
pub use self::location::{local_address, local_directory};
pub use self::managing::Member;
pub use self::pool::Owners;
use self::pool::{Opened, Pool};
pub use self::prune::Pruned;
pub use self::servers::Servers;
use self::source::Source;
use crate::protocol::Target;
use crate::{CacheOptions, CacheState, Cookie, Error, Key};

/// A connection to a cache server, or to a pool of them that acts as one. Its calls are the same on
/// a server's machine and elsewhere.
///
/// Clones share the connection and take turns on it. After a fork, or when the connection is
/// over, the next call makes a new one, and open caches carry on there. Any call that reaches the
/// server may fail with [`Error::Connect`], [`Error::Disconnected`] or [`Error::TimedOut`].
#[derive(Clone)]
pub struct Client {
    reach: Reach,
}

#[derive(Clone)]
enum Reach {
    Server(Arc<Link>),
    Pool(Arc<Pool>),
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
    ) -> Result<Self, Error> {
        let (transports, servers) = (Arc::new(transports), servers.into());
        let reach = match (&servers.addresses[..], &servers.apart[..], &servers.local) {
            ([address], [], None) => {
                let dialler = Dialler::new(transports, &servers.addresses, servers.rma_bytes);
                let link = Link::new(&dialler, address.clone(), false);
                link.line().map(|_| Reach::Server(link))?
            }
            _ => Reach::Pool(Pool::connect(transports, &servers)?),
        };
        Ok(Self { reach })
    }

    /// Opens a cache that anyone may put rows into, and creates it if there is none. Says whether
    /// this call did: of several at once, one does.
    ///
    /// # Errors
    /// [`Missing::Session`], [`Error::NoRoom`], [`Error::NoSpillDirectory`], and
    /// [`Error::WrongKind`] when a loaded cache has the key.
    pub fn create(
        &self,
        key: impl Into<Key>,
        options: CacheOptions,
    ) -> Result<(Cache, bool), Error> {
        match self.make(key.into(), options, false)? {
            (Build::Attached(cache), created) => Ok((cache, created)),
            (Build::Won(_), _) => Err(line::unexpected_reply()),
        }
    }

    /// Starts to load a cache whose ids the server assigns, or attaches to it if there is one.
    ///
    /// # Errors
    /// As for [`create`](Self::create).
    pub fn build(&self, key: impl Into<Key>, options: CacheOptions) -> Result<Build, Error> {
        Ok(self.make(key.into(), options, true)?.0)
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
    /// [`Error::WrongCookie`], [`Missing::Cache`], and [`Error::Invalid`] in a pool.
    pub fn join_load(&self, key: impl Into<Key>, cookie: Cookie) -> Result<Loader, Error> {
        let (Reach::Server(link), key) = (&self.reach, key.into()) else {
            return Err(only_one_loader());
        };
        Ok(Loader::new(
            vec![Attachment::open(link, &key, Target::Load(key.clone(), cookie))?],
            None,
        ))
    }

    /// Opens a cache of either kind.
    ///
    /// # Errors
    /// [`Missing::Cache`], [`Error::Ambiguous`], [`Error::StillLoading`].
    pub fn open(&self, key: impl Into<Key>) -> Result<Cache, Error> {
        let cache = self.watch(key)?;
        match cache.info() {
            info if info.state == CacheState::Loading => Err(Error::StillLoading(info.key.clone())),
            _ => Ok(cache),
        }
    }

    /// Like [`open`](Self::open), even if the cache is loading: see [`Cache::wait_ready`].
    pub fn watch(&self, key: impl Into<Key>) -> Result<Cache, Error> {
        let key = key.into();
        Cache::new(match &self.reach {
            Reach::Server(link) => {
                let attached = Attachment::open(link, &key, Target::Existing(key.clone()))?;
                Source::Server(attached.attachment.into())
            }
            Reach::Pool(pool) => Source::Pool(pool.open(&key)?),
        })
    }

    /// Also says whether this call created the cache.
    fn make(
        &self,
        key: Key,
        options: CacheOptions,
        assigns_ids: bool,
    ) -> Result<(Build, bool), Error> {
        let (source, created) = match &self.reach {
            Reach::Server(link) => {
                let target = Target::Created { key: key.clone(), options, assigns_ids };
                let attached = Attachment::open(link, &key, target)?;
                if attached.cookie.is_some() {
                    return Ok((Build::Won(Loader::new(vec![attached], None)), true));
                }
                (Source::Server(attached.attachment.into()), attached.created)
            }
            Reach::Pool(pool) => match pool.create(key, options, assigns_ids)? {
                Opened::Load(loader) => return Ok((Build::Won(loader), true)),
                Opened::Cache { shares, created } => (Source::Pool(shares), created),
            },
        };
        Ok((Build::Attached(Cache::new(source)?), created))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reach {
            Reach::Server(link) => write!(f, "Client({})", link.address),
            Reach::Pool(_) => f.write_str("Client(a pool)"),
        }
    }
}
