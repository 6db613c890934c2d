//! Keeping a connection to one server, across broken connections, restarts and forks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use ferrow_core::{Address, EndReason};
use parking_lot::Mutex;

use super::{Connection, Dialer, PerProcess, expect_done, expect_info, unexpected_reply};
use crate::model::{CacheInfo, Error, Key, Result, ServerInfo};
use crate::protocol::{Reply, Request};

/// Shared by a client's clones, caches and loaders.
pub(crate) struct ConnectionManager {
    pub(crate) address: Address,
    dialer: Arc<Dialer>,
    /// A member of a pool has less time to answer, and is asked for its identity.
    is_member: bool,
    /// For a pool's local socket, the members that it may lead to.
    listed: Vec<Arc<Self>>,
    identity: AtomicU64,
    budget_bytes: AtomicU64,
    /// Never held for long.
    current: PerProcess<Mutex<Option<Arc<Connection>>>>,
    dialing: PerProcess<Mutex<()>>,
    last_number: AtomicU64,
}

impl ConnectionManager {
    pub(crate) fn new(dialer: Arc<Dialer>, address: Address, is_member: bool) -> Self {
        let (listed, identity, budget_bytes, current, dialing, last_number) = Default::default();
        Self {
            address,
            dialer,
            is_member,
            listed,
            identity,
            budget_bytes,
            current,
            dialing,
            last_number,
        }
    }

    /// Makes it another way to one of the `listed` members, with the rights that it has there.
    pub(crate) fn leading_to(self, listed: Vec<Arc<Self>>) -> Self {
        Self { listed, ..self }
    }

    /// A number that no other connection or handle of this manager has. It is never zero.
    pub(super) fn next_number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed) + 1
    }

    /// The identity of a member that has answered, and has not been disconnected since.
    pub(crate) fn identity(&self) -> Option<u64> {
        Some(self.identity.load(Relaxed)).filter(|&identity| identity != 0)
    }

    /// A member's memory budget, as it was when it was last connected to.
    pub(crate) fn budget_bytes(&self) -> u64 {
        self.budget_bytes.load(Relaxed)
    }

    /// This process's connection, which is made if there is none that works.
    pub(crate) fn connect(&self) -> Result<Arc<Connection>> {
        let _dialing = self.dialing.get().lock();
        if let Some(working) = self.current().filter(|it| !it.is_broken()) {
            return Ok(working);
        }
        let number = self.next_number();
        let new = Arc::new(Connection::open(&self.dialer, &self.address, number, self.is_member)?);
        let identity = if self.is_member { self.introduce(&new)? } else { 0 };
        self.replace(Some(new.clone()), identity);
        Ok(new)
    }

    /// Returns the member's identity. The kernel knows a local client only by its user, so one that
    /// holds the secret shows a pass that it gets over the network.
    fn introduce(&self, connection: &Connection) -> Result<u64> {
        let ServerInfo { identity, user, memory_budget_bytes, .. } = server_info(connection)?;
        self.budget_bytes.store(memory_budget_bytes, Relaxed);
        if user.is_some() && !self.listed.is_empty() {
            let Some(member) = self.listed.iter().find(|it| it.identity() == Some(identity)) else {
                let reason = EndReason::Refused("it is no member of the pool that answers".into());
                return Err(Error::Connect { address: self.address.clone(), reason });
            };
            let Reply::Pass(pass) = member.request(&Request::Pass)? else {
                return Err(unexpected_reply());
            };
            expect_done(connection.request(&Request::ShowPass(pass))?)?;
        }
        Ok(identity)
    }

    /// This process's connection, if it has one.
    pub(crate) fn current(&self) -> Option<Arc<Connection>> {
        self.current.get().lock().clone()
    }

    /// The same, if it is the one with this number.
    pub(crate) fn numbered(&self, number: u64) -> Option<Arc<Connection>> {
        self.current().filter(|connection| connection.number == number)
    }

    /// Ends the connection, and with it this client's claims there.
    pub(crate) fn disconnect(&self) {
        self.replace(None, 0);
    }

    /// Returns the old connection, since closing it may wait and so is done outside the lock.
    fn replace(&self, new: Option<Arc<Connection>>, identity: u64) -> Option<Arc<Connection>> {
        let mut current = self.current.get().lock();
        self.identity.store(identity, Relaxed);
        std::mem::replace(&mut current, new)
    }

    /// Runs `call`, and runs it again on a new connection if the old one turns out to be over.
    pub(crate) fn with_retry<T>(
        &self,
        mut call: impl FnMut(&Arc<Connection>) -> Result<T>,
    ) -> Result<T> {
        match call(&self.connect()?) {
            Err(lost @ Error::Disconnected { .. }) => call(&self.connect().map_err(|_| lost)?),
            outcome => outcome,
        }
    }

    /// Makes a request that is about no one cache.
    pub(crate) fn request(&self, request: &Request) -> Result<Reply> {
        self.with_retry(|connection| connection.request(request))
    }

    /// Makes a request whose errors name the cache `key`.
    pub(crate) fn request_about(&self, key: &Key, request: &Request) -> Result<Reply> {
        Ok(self.with_retry(|connection| connection.call(key, request, Bytes::new()))?.0)
    }

    pub(crate) fn server_info(&self) -> Result<ServerInfo> {
        self.with_retry(|connection| server_info(connection))
    }

    pub(crate) fn stat(&self, key: &Key) -> Result<CacheInfo> {
        expect_info(self.request_about(key, &Request::Stat(key.clone()))?)
    }

    /// The same, with `None` if the server lacks the cache or its session.
    pub(crate) fn try_stat(&self, key: &Key) -> Result<Option<CacheInfo>> {
        match self.stat(key) {
            Err(Error::NotFound(_)) => Ok(None),
            info => info.map(Some),
        }
    }

    /// The caches whose keys come after `start`, for as long as they are wanted.
    pub(crate) fn list(
        &self,
        start: Option<&Key>,
        is_wanted: impl Fn(&Key) -> bool,
    ) -> Result<Vec<CacheInfo>> {
        let page = |after: Option<&Key>| {
            let request = Request::List { after: after.or(start).cloned() };
            let Reply::Caches(page) = self.request(&request)? else {
                return Err(unexpected_reply());
            };
            Ok(page.into_iter().take_while(|cache| is_wanted(&cache.key)).collect())
        };
        all_pages(page, |cache| &cache.key)
    }
}

fn server_info(connection: &Connection) -> Result<ServerInfo> {
    match connection.request(&Request::Server)? {
        Reply::Server(info) if info.identity != 0 => Ok(*info),
        _ => Err(unexpected_reply()),
    }
}

/// Asks for the items after the last one, until there are none.
pub(crate) fn all_pages<T, K: Ord>(
    page: impl Fn(Option<&K>) -> Result<Vec<T>>,
    key: fn(&T) -> &K,
) -> Result<Vec<T>> {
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
