//! Looking after sessions, caches and servers.

use crate::model::Missing;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrow_core::{Address, Secret};

use super::attachment::{described, done};
use super::line::unexpected_reply;
use super::link::{Link, all_pages};
use super::{Client, Reach};
use crate::model::key::check_session;
use crate::protocol::{Reply, Request};
use crate::{CacheInfo, Error, Key, ServerInfo, SessionInfo};

/// One server of a pool, at one moment.
#[derive(Debug)]
#[non_exhaustive]
pub struct Member {
    /// The address that it was listed under.
    pub address: Address,
    /// A client of this server alone, or why it cannot be reached.
    pub client: Result<Client, Error>,
}

impl Client {
    /// Each server once, however many of its addresses were listed.
    pub fn members(&self) -> Vec<Member> {
        let members = match &self.reach {
            Reach::Server(link) => vec![(link.address.clone(), Ok(link.clone()))],
            Reach::Pool(pool) => pool.members(),
        };
        let alone = |link| Self { reach: Reach::Server(link) };
        members
            .into_iter()
            .map(|(address, link)| Member { address, client: link.map(alone) })
            .collect()
    }

    /// Creates a session, and says whether it is new. Its name is any text of 1 to 255 bytes.
    ///
    /// # Errors
    /// [`Error::Invalid`], [`Error::Disk`].
    pub fn create_session(&self, name: &str) -> Result<bool, Error> {
        check_session(name)?;
        let created =
            self.on_each(|link| match link.ask(&Request::CreateSession(name.into()))? {
                Reply::Created(is_new) => Ok(is_new),
                _ => Err(unexpected_reply()),
            });
        Ok(!created?.contains(&false))
    }

    /// Describes every session, in the order of their names' bytes.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn sessions(&self) -> Result<Vec<SessionInfo>, Error> {
        let all = self.on_each(|link| {
            let page = |after: Option<&String>| match link
                .ask(&Request::ListSessions { after: after.cloned().unwrap_or_default() })?
            {
                Reply::Sessions(page) => Ok(page),
                _ => Err(unexpected_reply()),
            };
            all_pages(page, |session: &SessionInfo| &session.name)
        });
        let all = all?.concat();
        let Reach::Pool(pool) = &self.reach else { return Ok(all) };
        let mut counts = BTreeMap::from_iter(all.into_iter().map(|session| (session.name, 0)));
        for cache in pool.list()? {
            *counts.entry(cache.key.session().into()).or_default() += 1;
        }
        Ok(counts.into_iter().map(|(name, caches)| SessionInfo { name, caches }).collect())
    }

    /// Drops a session, and says how many caches went with it. The default one is only emptied.
    ///
    /// # Errors
    /// [`Missing::Session`], [`Error::Disk`].
    pub fn drop_session(&self, name: &str) -> Result<u64, Error> {
        check_session(name)?;
        match &self.reach {
            Reach::Server(link) => match link.ask(&Request::DropSession(name.into()))? {
                Reply::Dropped { caches } => Ok(caches),
                _ => Err(unexpected_reply()),
            },
            Reach::Pool(pool) => pool.drop_session(name),
        }
    }

    /// Describes one cache.
    ///
    /// # Errors
    /// [`Missing::Cache`], [`Missing::Session`], [`Error::Ambiguous`].
    pub fn stat(&self, key: impl Into<Key>) -> Result<CacheInfo, Error> {
        let key = key.into();
        key.check()?;
        match &self.reach {
            Reach::Server(link) => described(link.ask_about(&key, &Request::Stat(key.clone()))?),
            Reach::Pool(pool) => pool.stat(&key),
        }
    }

    /// Describes every cache of every session, in the order of their keys.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn list(&self) -> Result<Vec<CacheInfo>, Error> {
        match &self.reach {
            Reach::Server(link) => link.list(None, |_| true),
            Reach::Pool(pool) => pool.list(),
        }
    }

    /// Drops a cache, and says whether there was one. No crash brings it back. Its memory is free
    /// once no local client has it open or holds a row of it. A member of a pool that is away
    /// learns of the drop from the others.
    ///
    /// # Errors
    /// [`Missing::Session`], [`Error::Ambiguous`], [`Error::Disk`].
    pub fn drop_cache(&self, key: impl Into<Key>) -> Result<bool, Error> {
        let key = key.into();
        key.check()?;
        match &self.reach {
            Reach::Server(link) => match link.ask_about(&key, &Request::Drop(key.clone())) {
                Ok(Reply::Dropped { caches }) => Ok(caches > 0 || key.is_companion()),
                Ok(_) => Err(unexpected_reply()),
                Err(Error::NotFound(Missing::Cache(_))) => Ok(false),
                Err(error) => Err(error),
            },
            Reach::Pool(pool) => pool.drop_cache(&key),
        }
    }

    /// Describes the server. For a pool it describes one member, with the budgets of all that
    /// answer and what is used of them; see also [`members`](Self::members).
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn server_info(&self) -> Result<ServerInfo, Error> {
        let servers = self.on_each(Link::describe)?.into_iter();
        let whole = servers.reduce(|mut whole, other| {
            whole.memory_budget_bytes =
                whole.memory_budget_bytes.saturating_add(other.memory_budget_bytes);
            whole.memory_used_bytes =
                whole.memory_used_bytes.saturating_add(other.memory_used_bytes);
            whole.disk = whole.disk.into_iter().chain(other.disk).reduce(|mut disk, other| {
                disk.budget_bytes = disk.budget_bytes.saturating_add(other.budget_bytes);
                disk.used_bytes = disk.used_bytes.saturating_add(other.used_bytes);
                disk.failures = disk.failures.saturating_add(other.failures);
                disk
            });
            whole
        });
        whole.ok_or_else(unexpected_reply)
    }

    /// A heartbeat: returns how long the server, or the slowest member of a pool, took to answer.
    /// It does not wait behind other clients' writes.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn ping(&self) -> Result<Duration, Error> {
        let times = self.on_each(|link| {
            let start = Instant::now();
            done(link.ask(&Request::Ping)?).map(|()| start.elapsed())
        });
        Ok(times?.into_iter().max().unwrap_or_default())
    }

    /// As [`Cache::flush`](crate::Cache::flush), for every cache. It fails if a member of a pool
    /// is away, once the others have flushed.
    pub fn flush(&self) -> Result<(), Error> {
        self.on_each(|link| done(link.ask(&Request::FlushAll)?))?;
        match &self.reach {
            Reach::Server(_) => Ok(()),
            Reach::Pool(pool) => pool.absences().next().map_or(Ok(()), Err),
        }
    }

    /// Has the local server take clients at `address` too. Returns that as bound, and the secret
    /// that they need. Asking again for the same address, even with port 0, gives the same answer.
    ///
    /// # Errors
    /// [`Error::Invalid`] when the server is not local, does not
    /// [share its secret](crate::ServerBuilder::share_secret), or cannot listen there.
    #[doc(hidden)]
    pub fn listen(&self, address: &Address) -> Result<(Address, Secret), Error> {
        let Reach::Server(link) = &self.reach else {
            return Err(Error::Invalid("only one local server can be told to listen".into()));
        };
        match link.ask(&Request::Listen(address.to_string()))? {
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
    /// [`Error::Disk`] when the flush failed. It stops all the same.
    pub fn stop_server(&self) -> Result<(), Error> {
        let stopped = self.on_each(|link| {
            let line = link.persist(|line| {
                line.call(&Key::new(""), &Request::Ping, Bytes::new()).map(|_| line.clone())
            })?;
            let flushed = line.call(&Key::new(""), &Request::Stop, Bytes::new());
            if matches!(flushed, Ok(_) | Err(Error::Io { .. })) {
                line.await_end()?;
            }
            done(flushed?.0)
        });
        stopped.map(drop)
    }

    fn on_each<T: Send>(
        &self,
        call: impl Fn(&Link) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        match &self.reach {
            Reach::Server(link) => Ok(vec![call(link)?]),
            Reach::Pool(pool) => Ok(pool.on_each(call)?.into_iter().map(|(_, it)| it).collect()),
        }
    }
}
