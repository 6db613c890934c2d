//! A client's way to its server, across broken connections, restarts and forks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ferrow_core::{Address, TransportFactory};
use ferrow_os::Process;
use parking_lot::Mutex;

use super::line::Line;
use crate::Error;

/// One process's connection. A forked child adds its own behind its parent's, since a lock that
/// another thread held at the fork would never open.
struct Home {
    process: Process,
    line: Mutex<Option<Arc<Line>>>,
    child: OnceLock<Box<Home>>,
}

impl Home {
    fn new() -> Self {
        Self { process: Process::current(), line: Mutex::default(), child: OnceLock::new() }
    }
}

/// Shared by a client's clones, caches and loaders.
pub(super) struct Link {
    pub(super) address: Address,
    transports: Box<dyn TransportFactory>,
    first: Home,
    numbers: AtomicU64,
}

impl Link {
    pub(super) fn new(transports: Box<dyn TransportFactory>, address: Address) -> Self {
        Self { address, transports, first: Home::new(), numbers: AtomicU64::new(1) }
    }

    /// A number that no other line or handle of this client has. It is never zero.
    pub(super) fn fresh_number(&self) -> u64 {
        self.numbers.fetch_add(1, Relaxed)
    }

    /// This process's connection, which is made if there is none that works.
    pub(super) fn line(&self) -> Result<Arc<Line>, Error> {
        let mut current = self.home().line.lock();
        if let Some(line) = current.as_ref().filter(|line| !line.is_broken()) {
            return Ok(line.clone());
        }
        let line = Line::connect(&*self.transports, &self.address, self.fresh_number())?;
        Ok(current.insert(line.into()).clone())
    }

    /// This process's connection, if it is the one with this number.
    pub(super) fn line_numbered(&self, number: u64) -> Option<Arc<Line>> {
        self.home().line.lock().clone().filter(|line| line.number == number)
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

    fn home(&self) -> &Home {
        let mut home = &self.first;
        while !home.process.is_current() {
            home = home.child.get_or_init(|| Box::new(Home::new()));
        }
        home
    }
}
