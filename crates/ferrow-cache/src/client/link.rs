//! A client's way to one server, across broken connections, restarts and forks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use ferrow_core::Address;
use parking_lot::Mutex;

use super::dialler::Dialler;
use super::line::{Line, unexpected_reply};
use super::per_process::PerProcess;
use crate::protocol::{Reply, Request};
use crate::{CacheInfo, Error, Key, ServerInfo};

#[derive(Default)]
struct Home {
    /// Never held for long.
    line: Mutex<Option<Arc<Line>>>,
    dialling: Mutex<()>,
}

/// Shared by a client's clones, caches and loaders.
pub(super) struct Link {
    pub(super) address: Address,
    dialler: Arc<Dialler>,
    /// A member of a pool has less time to answer, and is asked who it is.
    is_member: bool,
    identity: AtomicU64,
    home: PerProcess<Home>,
    numbers: AtomicU64,
}

impl Link {
    pub(super) fn new(dialler: &Arc<Dialler>, address: Address, is_member: bool) -> Arc<Self> {
        let (identity, home) = Default::default();
        let (dialler, numbers) = (dialler.clone(), AtomicU64::new(1));
        Arc::new(Self { address, dialler, is_member, identity, home, numbers })
    }

    /// A number that no other line or handle of this link has. It is never zero.
    pub(super) fn fresh_number(&self) -> u64 {
        self.numbers.fetch_add(1, Relaxed)
    }

    /// That of a member which has answered, and has not been [given up](Self::hang_up) since.
    pub(super) fn identity(&self) -> Option<u64> {
        Some(self.identity.load(Relaxed)).filter(|&identity| identity != 0)
    }

    /// This process's connection, which is made if there is none that works.
    pub(super) fn line(&self) -> Result<Arc<Line>, Error> {
        let home = self.home.get();
        let _turn = home.dialling.lock();
        if let Some(line) = home.line.lock().clone().filter(|line| !line.is_broken()) {
            return Ok(line);
        }
        let line = Line::connect(&self.dialler, &self.address, self.fresh_number(), self.is_member);
        let line = Arc::new(line?);
        let identity = if self.is_member { describe(&line)?.identity } else { 0 };
        let mut current = home.line.lock();
        self.identity.store(identity, Relaxed);
        let broken = current.replace(line.clone());
        drop(current);
        drop(broken);
        Ok(line)
    }

    /// This process's connection, if it has one.
    pub(super) fn current_line(&self) -> Option<Arc<Line>> {
        self.home.get().line.lock().clone()
    }

    /// The same, if it is the one with this number.
    pub(super) fn line_numbered(&self, number: u64) -> Option<Arc<Line>> {
        self.current_line().filter(|line| line.number == number)
    }

    /// Ends the connection, and with it this client's claims there.
    pub(super) fn hang_up(&self) {
        let mut current = self.home.get().line.lock();
        self.identity.store(0, Relaxed);
        let line = current.take();
        drop(current);
        drop(line);
    }

    /// Runs `talk`, and runs it again on a new connection if the old one turns out to be over.
    pub(super) fn persist<T>(
        &self,
        mut talk: impl FnMut(&Arc<Line>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match talk(&self.line()?) {
            Err(lost @ Error::Disconnected { .. }) => talk(&self.line().map_err(|_| lost)?),
            outcome => outcome,
        }
    }

    /// Makes a request that is about no one cache.
    pub(super) fn ask(&self, request: &Request) -> Result<Reply, Error> {
        self.ask_about(&Key::new(""), request)
    }

    pub(super) fn ask_about(&self, key: &Key, request: &Request) -> Result<Reply, Error> {
        Ok(self.persist(|line| line.call(key, request, Bytes::new()))?.0)
    }

    pub(super) fn describe(&self) -> Result<ServerInfo, Error> {
        self.persist(|line| describe(line))
    }

    /// The caches whose keys come after `start`, for as long as they are wanted.
    pub(super) fn list(
        &self,
        start: Option<&Key>,
        is_wanted: impl Fn(&Key) -> bool,
    ) -> Result<Vec<CacheInfo>, Error> {
        let page = |after: Option<&Key>| match self
            .ask(&Request::List { after: after.or(start).cloned() })?
        {
            Reply::Caches(page) => {
                Ok(page.into_iter().take_while(|cache| is_wanted(&cache.key)).collect())
            }
            _ => Err(unexpected_reply()),
        };
        all_pages(page, |cache| &cache.key)
    }
}

fn describe(line: &Line) -> Result<ServerInfo, Error> {
    match line.call(&Key::new(""), &Request::Server, Bytes::new())?.0 {
        Reply::Server(info) if info.identity != 0 => Ok(*info),
        _ => Err(unexpected_reply()),
    }
}

/// Asks for the items after the last one, until there are none.
pub(super) fn all_pages<T, K: Ord>(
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
