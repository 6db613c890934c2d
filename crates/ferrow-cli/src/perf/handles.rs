//! `--api blocking` and `--api async`: the runtime's handles.

use std::time::Duration;

use anyhow::Result;
use ferrow::{Connection, Endpoint, Error, Loan, Message, PeerInfo, Transport};

use super::channel::{Channel, Watchdog};
use super::executor::Executor;
use super::protocol::{Api, Plan};
use crate::peers::CLOSE_TIMEOUT;

/// How often a call that waits checks its [`Watchdog`].
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// An endpoint that spins as `plan` says, and gives up its connections at once when dropped.
pub(super) fn endpoint(transport: Box<dyn Transport>, plan: &Plan) -> Result<Endpoint> {
    let mut builder = Endpoint::builder().linger(Duration::ZERO);
    if let Some(spin) = plan.spin_us {
        builder = builder.spin(Duration::from_micros(spin));
    }
    Ok(builder.build(transport)?)
}

pub(super) struct Handles<'a> {
    calls: Calls<'a>,
    in_place: bool,
    received: Message,
}

struct Calls<'a> {
    connection: Connection,
    /// Without one the calls block.
    executor: Option<Executor>,
    watchdog: Watchdog<'a>,
}

impl<'a> Handles<'a> {
    pub(super) fn new(
        endpoint: &Endpoint,
        connection: Connection,
        plan: &Plan,
        watchdog: Watchdog<'a>,
    ) -> Result<Self> {
        let executor = (plan.api == Api::Async).then(|| Executor::new(endpoint)).transpose()?;
        let calls = Calls { connection, executor, watchdog };
        Ok(Self { calls, in_place: plan.loan, received: Message::default() })
    }

    pub(super) fn close(self) {
        _ = self.calls.connection.close(CLOSE_TIMEOUT);
    }
}

impl Calls<'_> {
    #[inline]
    fn send(&mut self, message: &Message) -> Result<()> {
        self.with_watchdog(|connection, executor| match executor {
            None => connection.send_owned_timeout(message, CHECK_INTERVAL),
            Some(executor) => executor.run(connection.send_owned_async(message), CHECK_INTERVAL),
        })
    }

    #[inline]
    fn recv(&mut self, in_place: bool) -> Result<Message> {
        self.with_watchdog(|connection, executor| match executor {
            None if in_place => connection.recv_in_place_timeout(CHECK_INTERVAL),
            None => connection.recv_timeout(CHECK_INTERVAL),
            Some(it) if in_place => it.run(connection.recv_in_place_async(), CHECK_INTERVAL),
            Some(it) => it.run(connection.recv_async(), CHECK_INTERVAL),
        })
    }

    #[inline]
    fn with_watchdog<T>(
        &mut self,
        call: impl Fn(&Connection, Option<&mut Executor>) -> Result<T, Error>,
    ) -> Result<T> {
        self.watchdog.interrupt.check()?;
        loop {
            match call(&self.connection, self.executor.as_mut()) {
                Err(Error::TimedOut) => {
                    self.watchdog.check_progress(self.connection.counters().ok())?
                }
                result => return Ok(result?),
            }
        }
    }
}

impl Channel for Handles<'_> {
    fn peer_info(&self) -> Option<PeerInfo> {
        self.calls.connection.peer_info().ok()
    }

    #[inline]
    fn loan(&mut self, bytes: usize) -> Result<Loan> {
        Ok(self.calls.connection.loan(bytes)?)
    }

    #[inline]
    fn send(&mut self, message: &Message) -> Result<()> {
        self.calls.send(message)
    }

    #[inline]
    fn recv(&mut self) -> Result<&Message> {
        // Its buffer can then take the next.
        self.release();
        self.received = self.calls.recv(self.in_place)?;
        Ok(&self.received)
    }

    #[inline]
    fn echo(&mut self) -> Result<()> {
        self.calls.send(&self.received)
    }

    #[inline]
    fn release(&mut self) {
        self.received = Message::default();
    }
}
