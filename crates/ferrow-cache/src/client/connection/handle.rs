//! One cache, open on one server.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use ferrow_core::Message;

use super::{
    CLOSE_TIMEOUT, Connection, ConnectionManager, Exchange, expect_done, unexpected_reply,
};
use crate::model::{CacheInfo, Cookie, Key, Result, Schema};
use crate::protocol::{HandleId, Operation, PRESENT_IDS, Reply, Request, Target};

/// A handle on one generation of a cache, which follows its client to a new connection. While it
/// lives the cache is not dropped to make room, and if it is mapped it counts against the budget.
pub(crate) struct Handle {
    pub(crate) server: Arc<ConnectionManager>,
    pub(crate) info: CacheInfo,
    pub(crate) is_local: bool,
    /// The size of the row that was seen last, from which a batch's is guessed.
    pub(crate) row_bytes: AtomicUsize,
    id: HandleId,
    /// The number of the connection on which the server knows the handle.
    connection_number: AtomicU64,
}

/// A new handle, with what else the server said.
pub(crate) struct Attached {
    pub(crate) handle: Handle,
    pub(crate) connection: Arc<Connection>,
    pub(crate) created: bool,
    pub(crate) cookie: Option<Cookie>,
}

impl Handle {
    pub(crate) fn attach(
        server: &Arc<ConnectionManager>,
        key: &Key,
        target: Target,
    ) -> Result<Attached> {
        key.check()?;
        let id = HandleId(server.next_number());
        let request = Request::Attach(id, target);
        server.with_retry(|connection| {
            let notify =
                |operation, timeout| connection.notify(&Request::On(id, operation), 0, timeout);
            let reply = connection.call(key, &request, Bytes::new());
            let reply = reply.inspect_err(|_| notify(Operation::Close, CLOSE_TIMEOUT))?.0;
            let Reply::Attached { info, created, cookie } = reply else {
                return Err(unexpected_reply());
            };
            if created {
                notify(Operation::Creator(process_name()), Duration::ZERO);
            }
            let handle = Self {
                server: server.clone(),
                row_bytes: info.layout.as_ref().map_or(0, |it| it.row_bytes()).into(),
                info: *info,
                is_local: connection.is_local,
                id,
                connection_number: connection.number.into(),
            };
            Ok(Attached { handle, connection: connection.clone(), created, cookie })
        })
    }

    pub(crate) fn key(&self) -> &Key {
        &self.info.key
    }

    /// This changes whenever the server may have restarted.
    #[inline]
    pub(crate) fn connection_number(&self) -> u64 {
        self.connection_number.load(Relaxed)
    }

    /// Runs `call` on a connection where the handle is known, and again if that one is over.
    pub(crate) fn with_retry<T>(
        &self,
        mut call: impl FnMut(&Arc<Connection>) -> Result<T>,
    ) -> Result<T> {
        self.server.with_retry(|connection| {
            if self.connection_number() != connection.number {
                let request = Request::Attach(self.id, Target::Generation(self.info.generation));
                connection.call(self.key(), &request, Bytes::new())?;
                self.connection_number.store(connection.number, Relaxed);
            }
            call(connection)
        })
    }

    /// A connection where the handle is known.
    pub(crate) fn connect(&self) -> Result<Arc<Connection>> {
        self.with_retry(|connection| Ok(connection.clone()))
    }

    /// Waits for a turn on such a connection.
    pub(crate) fn exchange<'a>(&'a self, connection: &'a Connection) -> Result<Exchange<'a>> {
        Exchange::begin(connection, self.key(), Some(self.id))
    }

    /// Carries out `operation`, and returns the reply.
    pub(crate) fn call(&self, operation: Operation) -> Result<(Reply, Message)> {
        let request = self.request(operation);
        self.with_retry(|connection| connection.call(self.key(), &request, Bytes::new()))
    }

    /// The same for an operation that has no result.
    pub(crate) fn execute(&self, operation: Operation) -> Result<()> {
        expect_done(self.call(operation)?.0)
    }

    pub(crate) fn request(&self, operation: Operation) -> Request {
        Request::On(self.id, operation)
    }

    /// Sends what needs no reply, if the server knows the handle. Says whether it does.
    pub(crate) fn notify(&self, operation: Operation, timeout: Duration) -> bool {
        self.server.numbered(self.connection_number()).is_some_and(|connection| {
            connection.notify(&self.request(operation), 0, timeout);
            !connection.is_broken()
        })
    }

    pub(crate) fn schema(&self) -> Result<Option<Schema>> {
        match self.call(Operation::Schema)?.0 {
            Reply::Schema(schema) => Ok(schema),
            _ => Err(unexpected_reply()),
        }
    }

    /// The runs from `first` to `last` that have rows, in order.
    pub(crate) fn present(&self, first: u64, last: u64) -> Result<Vec<RangeInclusive<u64>>> {
        let (mut runs, mut next) = (Vec::new(), Some(first));
        while let Some(first) = next.filter(|&first| first <= last) {
            let (reply, message) = self.call(Operation::Present { first, last })?;
            let Reply::Present { more } = reply else { return Err(unexpected_reply()) };
            let bounds = message.payload().as_chunks().0.as_chunks().0.iter();
            let bounds = bounds.map(|run| run.map(u64::from_le_bytes));
            let lengths =
                bounds.clone().map(|[start, end]| u128::from(end.wrapping_sub(start)) + 1);
            if lengths.sum::<u128>() >= 2 * PRESENT_IDS as u128 {
                return Err(unexpected_reply());
            }
            runs.extend(bounds.map(|[start, end]| start..=end));
            let end = runs.last().map(|run| *run.end()).filter(|&end| more && end >= first);
            next = end.and_then(|end| end.checked_add(1));
        }
        Ok(runs)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.notify(Operation::Close, CLOSE_TIMEOUT);
    }
}

/// The name that `ps` shows for this process.
fn process_name() -> String {
    let name = std::fs::read("/proc/self/comm").unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end_matches('\n').into()
}
