//! Talking to one server.
//!
//! ```text
//! Handle             one open cache on the server, which follows its manager to a new connection
//! ConnectionManager  connects again after a broken connection, a restart or a fork
//! Connection         one connection, with its timeouts
//! Exchange           one caller's turn on it: numbered requests and their replies
//! ```

mod dialer;
mod exchange;
mod handle;
mod interrupt;
mod manager;
mod per_process;
mod timeouts;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use ferrow_core::{Address, ConnectOptions, EndReason, Message, SendError};
use ferrow_os::Process;
use ferrow_runtime::Endpoint;
use parking_lot::ReentrantMutex;

pub(super) use self::dialer::Dialer;
pub(super) use self::exchange::Exchange;
pub(super) use self::handle::{Attached, Handle};
pub use self::interrupt::interruptible;
pub(super) use self::interrupt::{is_interruption, wait_interruptibly};
pub(super) use self::manager::{ConnectionManager, all_pages};
pub(super) use self::per_process::PerProcess;
pub(super) use self::timeouts::CLOSE_TIMEOUT;
use self::timeouts::{DURABLE_TIMEOUT, MEMBER_CONNECT_TIMEOUT, REPLY_TIMEOUT, SLACK};
use crate::model::{CacheInfo, Error, Key, Result};
use crate::protocol::{self, GREETING, Reply, Request};

/// One connection to a server. Callers take turns on it.
pub(crate) struct Connection {
    pub(super) number: u64,
    is_local: bool,
    address: Address,
    inner: ferrow_runtime::Connection,
    endpoint: Arc<Endpoint>,
    /// From this size on a batch comes by RMA, if the network has its own.
    rma_bytes: Option<usize>,
    /// Whether other servers can stand in for this one, so that it gets less time to answer.
    is_member: bool,
    process: Process,
    is_broken: AtomicBool,
    /// Whether a member has timed out, which those who wait for their turn need not find out again.
    is_unresponsive: AtomicBool,
    /// Reentrant, so that a visitor which calls its own client gets an error and not a deadlock.
    state: ReentrantMutex<Cell<Option<exchange::State>>>,
}

impl Connection {
    fn open(dialer: &Dialer, address: &Address, number: u64, is_member: bool) -> Result<Self> {
        let failed = |error| match translate(address, error, REPLY_TIMEOUT) {
            Error::Disconnected { address, reason } => {
                naming_process(Error::Connect { address, reason })
            }
            other => other,
        };
        let endpoint = dialer.endpoint().map_err(failed)?;
        let mut options = ConnectOptions::default().with_payload(GREETING);
        if is_member && matches!(address.scheme(), "tcp" | "unix" | "shm") {
            options = options.with_timeout(MEMBER_CONNECT_TIMEOUT);
        }
        if address.scheme() == "tcp" {
            options = options.with_slack(SLACK);
        }
        let inner = endpoint.connect(address, &options).map_err(failed)?;
        let peer = inner.peer_info().map_err(failed)?;
        Ok(Self {
            number,
            is_local: peer.passes_descriptors,
            address: address.clone(),
            inner,
            endpoint,
            rma_bytes: peer.direct_rma.then_some(dialer.rma_bytes),
            is_member,
            process: Process::current(),
            is_broken: AtomicBool::new(false),
            is_unresponsive: AtomicBool::new(false),
            state: ReentrantMutex::new(Cell::new(Some(exchange::State::default()))),
        })
    }

    fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    /// Sends a request about the cache `key`, and waits for its one reply.
    pub(super) fn call(
        &self,
        key: &Key,
        request: &Request,
        payload: Bytes,
    ) -> Result<(Reply, Message)> {
        let mut exchange = Exchange::begin(self, key, None)?;
        if request.waits_for_disk() {
            exchange.timeout = DURABLE_TIMEOUT;
        }
        let number = exchange.send_request(request, payload)?;
        exchange.receive(number)
    }

    /// Makes a request that is about no one cache, and has no payload.
    pub(super) fn request(&self, request: &Request) -> Result<Reply> {
        Ok(self.call(&Key::new(""), request, Bytes::new())?.0)
    }

    /// Sends a request that has no reply, and so needs no turn. If the connection is over, the
    /// server has already done what these requests ask.
    fn notify(&self, request: &Request, number: u64, timeout: Duration) {
        let message = Message::default().with_metadata(protocol::encode(request)).with_tag(number);
        _ = self.inner.send_owned_timeout(&message, timeout).map_err(|it| self.failed(it, timeout));
    }

    /// Waits briefly for what is queued to leave. Locally nothing moves between calls.
    pub(super) fn drain(&self) {
        _ = self.inner.flush_timeout(CLOSE_TIMEOUT);
    }

    /// Waits for the server to end the connection.
    pub(super) fn wait_closed(&self) -> Result<()> {
        loop {
            let received = self.inner.recv_timeout(DURABLE_TIMEOUT);
            match received.map_err(|it| self.failed(it, DURABLE_TIMEOUT)) {
                Err(Error::Disconnected { .. }) => return Ok(()),
                received => received.map(drop)?,
            }
        }
    }

    fn failed(&self, error: ferrow_core::Error, timeout: Duration) -> Error {
        let error = translate(&self.address, error, timeout);
        self.is_broken.fetch_or(matches!(error, Error::Disconnected { .. }), Relaxed);
        error
    }
}

/// Adds the process of a local server of another release, which cannot say so itself.
fn naming_process(mut error: Error) -> Error {
    if error.is_other_version()
        && let Error::Connect { address, reason } = &mut error
        && let EndReason::Rejected(why) | EndReason::Protocol(why) = reason
        && let Some(process) = address.path().and_then(ferrow_os::listening_process)
    {
        *why += &format!("; the server is process {process}");
    }
    error
}

fn translate(address: &Address, error: ferrow_core::Error, timeout: Duration) -> Error {
    let address = address.clone();
    match error {
        ferrow_core::Error::Ended { reason, .. } => Error::Disconnected { address, reason },
        ferrow_core::Error::Send(SendError::Closed) => {
            Error::Disconnected { address, reason: EndReason::PeerClosed }
        }
        ferrow_core::Error::TimedOut => Error::TimedOut { address, timeout },
        other => Error::Transport(other),
    }
}

pub(super) fn called_from_a_visitor() -> Error {
    Error::Invalid("a visitor cannot use the client whose rows it is visiting".into())
}

pub(super) fn unexpected_reply() -> Error {
    Error::Protocol("the server's reply does not fit the request".into())
}

pub(super) fn expect_done(reply: Reply) -> Result<()> {
    if reply == Reply::Done { Ok(()) } else { Err(unexpected_reply()) }
}

pub(super) fn expect_info(reply: Reply) -> Result<CacheInfo> {
    if let Reply::Cache(info) = reply { Ok(*info) } else { Err(unexpected_reply()) }
}
