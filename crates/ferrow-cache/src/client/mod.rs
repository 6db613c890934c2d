//! The client, with its handles for loading and reading.

mod attachment;
mod batch;
mod cache;
mod link;
mod loader;

use std::fmt;
use std::sync::Arc;

use ferrow_core::{Address, TransportFactory};

pub use self::batch::Batch;
pub use self::cache::Cache;
use self::link::{Link, unexpected_reply};
pub use self::loader::Loader;
use crate::protocol::{self, Reply, Request};
use crate::{CacheInfo, Error, ServerInfo};

/// A connection to a cache server. Its calls are the same on the server's machine and elsewhere.
///
/// Clones share the connection and take turns on it. Any call that reaches the server may fail
/// with [`Error::Disconnected`], [`Error::TimedOut`] or [`Error::Forked`].
#[derive(Clone)]
pub struct Client {
    link: Arc<Link>,
}

impl Client {
    /// Connects to the server at `address`, over a transport that `transports` makes.
    ///
    /// # Errors
    /// [`Error::Connect`] when there is no server, or the secret is wrong or missing.
    pub fn connect(
        transports: impl TransportFactory + 'static,
        address: &Address,
    ) -> Result<Self, Error> {
        Ok(Self { link: Arc::new(Link::connect(&transports, address)?) })
    }

    /// Creates a cache, which can be opened once the loader has finished. A name is any text of
    /// 1 to 255 bytes.
    ///
    /// # Errors
    /// [`Error::NameTaken`], [`Error::BudgetReached`], [`Error::Invalid`].
    pub fn load(&self, name: &str) -> Result<Loader, Error> {
        let info = self.describe(name, Request::Create { name: name.into() })?;
        Ok(Loader::new(self.clone(), info))
    }

    /// Opens a cache for reading.
    ///
    /// # Errors
    /// [`Error::NoSuchCache`], [`Error::StillLoading`].
    pub fn open(&self, name: &str) -> Result<Cache, Error> {
        let info = self.describe(name, Request::Open { name: name.into() })?;
        Cache::attach(self.link.clone(), info)
    }

    /// Describes one cache.
    ///
    /// # Errors
    /// [`Error::NoSuchCache`].
    pub fn stat(&self, name: &str) -> Result<CacheInfo, Error> {
        self.describe(name, Request::Stat { name: name.into() })
    }

    /// Describes every cache, in the order of their names' bytes.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn list(&self) -> Result<Vec<CacheInfo>, Error> {
        let mut caches: Vec<CacheInfo> = Vec::new();
        loop {
            let after = caches.last().map_or_else(String::new, |last| last.name.clone());
            let Reply::Caches(page) = self.link.call("", &Request::List { after })?.0 else {
                return Err(unexpected_reply());
            };
            if page.is_empty() {
                return Ok(caches);
            }
            for summary in page {
                if caches.last().is_some_and(|last| last.name >= summary.name) {
                    return Err(unexpected_reply());
                }
                caches.push(summary.into_info()?);
            }
        }
    }

    /// Drops a cache, and says whether there was one. Its memory is free once no local client has
    /// it open or holds a row of it.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a name that no cache can have.
    pub fn drop_cache(&self, name: &str) -> Result<bool, Error> {
        protocol::check_name(name)?;
        match self.link.call(name, &Request::Drop { name: name.into() }) {
            Ok((Reply::Done, _)) => Ok(true),
            Ok(_) => Err(unexpected_reply()),
            Err(Error::NoSuchCache { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Describes the server.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn server_info(&self) -> Result<ServerInfo, Error> {
        match self.link.call("", &Request::Server)?.0 {
            Reply::Server { budget_bytes, used_bytes, caches, clients } => {
                Ok(ServerInfo { budget_bytes, used_bytes, caches, clients })
            }
            _ => Err(unexpected_reply()),
        }
    }

    fn describe(&self, name: &str, request: Request) -> Result<CacheInfo, Error> {
        protocol::check_name(name)?;
        match self.link.call(name, &request)?.0 {
            Reply::Cache(summary) => summary.into_info(),
            _ => Err(unexpected_reply()),
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.link.address)
    }
}
