//! Looking after sessions, caches and the server.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Client;
use super::attachment::{described, done};
use super::line::unexpected_reply;
use crate::key::check_session;
use crate::protocol::{Reply, Request};
use crate::{CacheInfo, Error, Key, ServerInfo, SessionInfo};

impl Client {
    /// Creates a session, and says whether it is new. Its name is any text of 1 to 255 bytes.
    ///
    /// # Errors
    /// [`Error::Invalid`], [`Error::Disk`].
    pub fn create_session(&self, name: &str) -> Result<bool, Error> {
        check_session(name)?;
        match self.ask(Request::CreateSession(name.into()))? {
            Reply::Created(is_new) => Ok(is_new),
            _ => Err(unexpected_reply()),
        }
    }

    /// Describes every session, in the order of their names' bytes.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn sessions(&self) -> Result<Vec<SessionInfo>, Error> {
        let page = |after: Option<&String>| match self
            .ask(Request::ListSessions { after: after.cloned().unwrap_or_default() })?
        {
            Reply::Sessions(page) => Ok(page),
            _ => Err(unexpected_reply()),
        };
        all_pages(page, |session| &session.name)
    }

    /// Drops a session, and says how many caches went with it. The default one is only emptied.
    ///
    /// # Errors
    /// [`Error::NoSuchSession`], [`Error::Disk`].
    pub fn drop_session(&self, name: &str) -> Result<u64, Error> {
        check_session(name)?;
        match self.ask(Request::DropSession(name.into()))? {
            Reply::Dropped { caches } => Ok(caches),
            _ => Err(unexpected_reply()),
        }
    }

    /// Describes one cache.
    ///
    /// # Errors
    /// [`Error::NoSuchCache`], [`Error::NoSuchSession`], [`Error::Ambiguous`].
    pub fn stat(&self, key: impl Into<Key>) -> Result<CacheInfo, Error> {
        described(self.ask_about(key.into(), Request::Stat)?)
    }

    /// Describes every cache of every session, in the order of their keys.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn list(&self) -> Result<Vec<CacheInfo>, Error> {
        let page = |after: Option<&Key>| match self.ask(Request::List { after: after.cloned() })? {
            Reply::Caches(page) => Ok(page),
            _ => Err(unexpected_reply()),
        };
        all_pages(page, |cache| &cache.key)
    }

    /// Drops a cache, and says whether there was one. No crash brings it back. Its memory is free
    /// once no local client has it open or holds a row of it.
    ///
    /// # Errors
    /// [`Error::NoSuchSession`], [`Error::Ambiguous`], [`Error::Disk`].
    pub fn drop_cache(&self, key: impl Into<Key>) -> Result<bool, Error> {
        match self.ask_about(key.into(), Request::Drop) {
            Ok(Reply::Dropped { .. }) => Ok(true),
            Ok(_) => Err(unexpected_reply()),
            Err(Error::NoSuchCache(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Describes the server.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn server_info(&self) -> Result<ServerInfo, Error> {
        match self.ask(Request::Server)? {
            Reply::Server(info) => Ok(*info),
            _ => Err(unexpected_reply()),
        }
    }

    /// A heartbeat: returns how long the server took to answer. No other client's write delays it.
    ///
    /// # Errors
    /// Only those of the connection.
    pub fn ping(&self) -> Result<Duration, Error> {
        let start = Instant::now();
        done(self.ask(Request::Ping)?).map(|()| start.elapsed())
    }

    /// As [`Cache::flush`](crate::Cache::flush), for every cache.
    pub fn flush(&self) -> Result<(), Error> {
        done(self.ask(Request::FlushAll)?)
    }

    /// Stops the server, and returns once it has flushed and let go of its spill directory.
    ///
    /// # Errors
    /// [`Error::Disk`] when the flush failed. It stops all the same.
    pub fn stop_server(&self) -> Result<(), Error> {
        let line = self.link.persist(|line| {
            line.call(&Key::new(""), &Request::Ping, Bytes::new()).map(|_| line.clone())
        })?;
        let flushed = line.call(&Key::new(""), &Request::Stop, Bytes::new());
        if matches!(flushed, Ok(_) | Err(Error::Disk(_))) {
            line.await_end()?;
        }
        done(flushed?.0)
    }

    fn ask(&self, request: Request) -> Result<Reply, Error> {
        Ok(self.link.persist(|line| line.call(&Key::new(""), &request, Bytes::new()))?.0)
    }

    fn ask_about(&self, key: Key, request: fn(Key) -> Request) -> Result<Reply, Error> {
        key.check()?;
        let request = request(key.clone());
        Ok(self.link.persist(|line| line.call(&key, &request, Bytes::new()))?.0)
    }
}

/// Asks for the items after the last one, until there are none.
fn all_pages<T, K: Ord>(
    page: impl Fn(Option<&K>) -> Result<Vec<T>, Error>,
    key: fn(&T) -> &K,
) -> Result<Vec<T>, Error> {
    let mut all = Vec::new();
    loop {
        let after = all.last().map(key);
        let page = page(after)?;
        match page.last() {
            None => return Ok(all),
            Some(last) if Some(key(last)) <= after => return Err(unexpected_reply()),
            Some(_) => all.extend(page),
        }
    }
}
