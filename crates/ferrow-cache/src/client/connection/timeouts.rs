//! How long a server has to answer, and telling a busy member of a pool from a dead one.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Connection, wait_interruptibly};
use crate::model::{Error, Result};
use crate::protocol::{HandleId, Operation, Request};

/// How long the server may stay silent while a reply is due.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// The same for a reply that waits for the disk to take all that has been written.
pub(super) const DURABLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// A member of a pool whose reply is this late is pinged.
const PING_AFTER: Duration = Duration::from_millis(500);
/// How long it has to acknowledge the ping.
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it has to accept a connection over TCP. A fabric's first takes longer to set up.
pub(super) const MEMBER_CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a connection over TCP may put work off. A server never waits for its replies to be
/// acknowledged, and each acknowledgement of its own would wake it.
pub(super) const SLACK: Duration = Duration::from_millis(5);
/// How long dropping a handle waits for a server that is behind.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

impl Connection {
    /// Pings a member of a pool. If it does not answer, no call waits for it again.
    pub(crate) fn ping(&self) -> Result<()> {
        if !self.is_unresponsive.load(Relaxed) && !self.is_alive()? {
            self.is_unresponsive.store(true, Relaxed);
        }
        self.check_responsive()
    }

    pub(super) fn check_responsive(&self) -> Result<()> {
        if !self.is_unresponsive.load(Relaxed) {
            return Ok(());
        }
        Err(Error::TimedOut { address: self.address.clone(), timeout: PING_AFTER + PING_TIMEOUT })
    }

    /// Gives `call` up to `timeout`. A member of a pool gets that long only while it answers pings.
    pub(super) fn wait<T>(
        &self,
        timeout: Duration,
        mut call: impl FnMut(Duration) -> Result<T, ferrow_core::Error>,
    ) -> Result<T> {
        if !self.is_member {
            return self.wait_once(timeout, call);
        }
        let start = Instant::now();
        loop {
            self.check_responsive()?;
            match self.wait_once(PING_AFTER, &mut call) {
                Err(Error::TimedOut { .. }) if start.elapsed() < timeout && self.is_alive()? => {}
                Err(Error::TimedOut { address, .. }) => {
                    self.is_unresponsive.store(true, Relaxed);
                    return Err(Error::TimedOut { address, timeout: start.elapsed() });
                }
                outcome => return outcome,
            }
        }
    }

    /// The server's transport acknowledges a message even while its workers are behind.
    fn is_alive(&self) -> Result<bool> {
        let heard =
            || self.inner.counters().ok().map(|it| (it.messages_acknowledged, it.bytes_received));
        let before = heard();
        self.notify(&Request::On(HandleId(0), Operation::Progress), 0, Duration::ZERO);
        match self.wait_once(PING_TIMEOUT, |part| self.inner.flush_timeout(part)) {
            Err(Error::TimedOut { .. }) => Ok(heard() != before),
            flushed => flushed.map(|()| true),
        }
    }

    fn wait_once<T>(
        &self,
        timeout: Duration,
        mut call: impl FnMut(Duration) -> Result<T, ferrow_core::Error>,
    ) -> Result<T> {
        let outcome = wait_interruptibly(timeout, |part| match call(part) {
            Err(ferrow_core::Error::TimedOut) => None,
            outcome => Some(outcome),
        })?;
        outcome.unwrap_or(Err(ferrow_core::Error::TimedOut)).map_err(|it| self.failed(it, timeout))
    }
}
