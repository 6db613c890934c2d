//! Managing sessions, caches and servers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Secret};

use super::Client;
use super::connection::{
    ConnectionManager, all_pages, expect_done, is_interruption, unexpected_reply,
};
use super::pool::Pool;
use crate::model::{CacheInfo, Error, Key, Result, ServerInfo, SessionInfo, check_session};
use crate::protocol::{Reply, Request};

/// One server of a pool, at one moment.
#[derive(Debug)]
#[non_exhaustive]
pub struct Member {
    /// The address that it was listed under.
    pub address: Address,
    /// A client of this server alone, or why it cannot be reached.
    pub client: Result<Client>,
}

impl Client {
    /// Each server once, however many of its addresses were listed.
    pub fn members(&self) -> Vec<Member> {
        let alone = |server| Self { pool: Pool::of_one(server), gives_up: false };
        let members = self.pool.members().into_iter();
        members.map(|(address, server)| Member { address, client: server.map(alone) }).collect()
    }

    /// Creates a session, and says whether it is new. Its name is any text of 1 to 255 bytes.
    ///
    /// # Errors
    /// [`Error::Invalid`], and [`Error::Io`] when the server's disk fails.
    pub fn create_session(&self, name: &str) -> Result<bool> {
        check_session(name)?;
        let request = Request::CreateSession(name.into());
        let created = self.pool.broadcast(|server| match server.request(&request)? {
            Reply::Created(is_new) => Ok(is_new),
            _ => Err(unexpected_reply()),
        });
        Ok(!created?.contains(&false))
    }

    /// Describes every session, in the order of their names' bytes.
    pub fn sessions(&self) -> Result<Vec<SessionInfo>> {
        let all = self.pool.broadcast(|server| {
            let page = |after: Option<&String>| {
                let after = after.cloned().unwrap_or_default();
                match server.request(&Request::ListSessions { after })? {
                    Reply::Sessions(page) => Ok(page),
                    _ => Err(unexpected_reply()),
                }
            };
            all_pages(page, |session: &SessionInfo| &session.name)
        });
        let mut counts = BTreeMap::from_iter(all?.into_iter().flatten().map(|it| (it.name, 0)));
        for cache in self.list()? {
            *counts.entry(cache.key.session().into()).or_default() += 1;
        }
        Ok(counts.into_iter().map(|(name, caches)| SessionInfo { name, caches }).collect())
    }

    /// Drops a session, and says how many caches went with it. The default one is only emptied.
    ///
    /// # Errors
    /// As for [`drop_cache`](Self::drop_cache).
    pub fn drop_session(&self, name: &str) -> Result<u64> {
        check_session(name)?;
        self.pool.catalog().drop_session(name, self.gives_up)
    }

    /// Describes one cache.
    ///
    /// # Errors
    /// [`Error::NotFound`], [`Error::Ambiguous`].
    pub fn stat(&self, key: impl Into<Key>) -> Result<CacheInfo> {
        let key = key.into();
        key.check()?;
        self.pool.catalog().stat(&key)
    }

    /// Describes every cache of every session, in the order of their keys.
    pub fn list(&self) -> Result<Vec<CacheInfo>> {
        self.pool.catalog().list(None, |_| true)
    }

    /// Drops a cache, and says whether there was one. No crash brings it back. Its memory is free
    /// once no local client has it open or holds a row of it. In a pool it succeeds only once
    /// every member has recorded it.
    ///
    /// # Errors
    /// [`Error::NotFound`] for its session or for a member, [`Error::Ambiguous`], [`Error::Rejected`]
    /// for another user's cache, and [`Error::Io`] when the server's disk fails.
    pub fn drop_cache(&self, key: impl Into<Key>) -> Result<bool> {
        let key = key.into();
        key.check()?;
        self.pool.catalog().drop_cache(&key, self.gives_up)
    }

    /// This client, but its drops go on without the members of a pool that are away. Use it only for
    /// members that are gone for good: one that returns still has its rows, and serves them unless
    /// another member is there that remembers the drop.
    #[must_use]
    pub fn giving_up_lost_members(&self) -> Self {
        Self { gives_up: true, ..self.clone() }
    }

    /// Describes the server. For a pool it describes one member, with the budgets of all that
    /// answer and what is used of them; see also [`members`](Self::members).
    pub fn server_info(&self) -> Result<ServerInfo> {
        let servers = self.pool.broadcast(ConnectionManager::server_info)?;
        servers.into_iter().reduce(ServerInfo::merge).ok_or_else(unexpected_reply)
    }

    /// A heartbeat: returns how long the server, or the slowest member of a pool, took to answer.
    /// It does not wait behind other clients' writes.
    pub fn ping(&self) -> Result<Duration> {
        let times = self.pool.broadcast(|server| {
            let start = Instant::now();
            expect_done(server.request(&Request::Ping)?).map(|()| start.elapsed())
        });
        Ok(times?.into_iter().max().unwrap_or_default())
    }

    /// As [`Cache::flush`](crate::Cache::flush), for every cache. It fails if a member of a pool
    /// is down, once the others have flushed.
    pub fn flush(&self) -> Result<()> {
        self.pool.broadcast(|server| expect_done(server.request(&Request::FlushAll)?))?;
        self.pool.outages().next().map_or(Ok(()), Err)
    }

    /// Has the local server take clients at `address` too. Returns that as bound, and the secret
    /// that they need. Asking again for the same address, even with port 0, gives the same answer.
    ///
    /// # Errors
    /// [`Error::Invalid`] when the server is not local, does not
    /// [share its secret](crate::ServerBuilder::share_secret), or cannot listen there.
    pub fn listen(&self, address: &Address) -> Result<(Address, Secret)> {
        let Some(server) = self.pool.standalone() else {
            return Err(Error::Invalid("only one local server can be told to listen".into()));
        };
        match server.request(&Request::Listen(address.to_string()))? {
            Reply::Listening { address, secret } => {
                Ok((address.parse().map_err(|_| unexpected_reply())?, Secret::new(secret)?))
            }
            _ => Err(unexpected_reply()),
        }
    }

    /// Stops the server, or every member of a pool that answers, and returns once it has flushed
    /// and let go of its spill directory.
    ///
    /// # Errors
    /// [`Error::Io`] when the flush failed. It stops all the same. [`Error::Rejected`] unless the
    /// caller is the server's owner.
    pub fn stop_server(&self) -> Result<()> {
        let stopped = self.pool.broadcast(|server| {
            let connection =
                server.with_retry(|it| it.request(&Request::Ping).map(|_| it.clone()))?;
            let flushed = connection.request(&Request::Stop);
            if flushed
                .as_ref()
                .err()
                .is_none_or(|it| matches!(it, Error::Io { .. }) && !is_interruption(it))
            {
                connection.wait_closed()?;
            }
            expect_done(flushed?)
        });
        stopped.map(drop)
    }
}
