//! An open cache's dealings with the server.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use ferrow_core::Message;

use super::incoming::{Fault, Incoming};
use super::line::{Line, PARTING_TIMEOUT, unexpected_reply};
use super::link::Link;
use super::usage::process_name;
use super::visitors::Visitor;
use crate::protocol::{self, HandleId, MAX_IDS, Operation, PRESENT_IDS, Reply, Request, Target};
use crate::{CacheInfo, Cookie, Error, Key, Schema};

/// A handle on one generation of a cache, which follows its client to a new connection. While it
/// lives the cache is not dropped to make room, and if it is mapped it counts against the budget.
pub(super) struct Attachment {
    pub(super) link: Arc<Link>,
    pub(super) info: CacheInfo,
    pub(super) is_local: bool,
    /// The size of the row that was seen last, from which a batch's is guessed.
    pub(super) row_bytes: AtomicUsize,
    handle: HandleId,
    /// The number of the connection on which the server knows the handle.
    line: AtomicU64,
}

/// What came of attaching.
pub(super) struct Attached {
    pub(super) attachment: Attachment,
    pub(super) line: Arc<Line>,
    pub(super) created: bool,
    pub(super) cookie: Option<Cookie>,
}

impl Attachment {
    pub(super) fn open(link: &Arc<Link>, key: &Key, target: Target) -> Result<Attached, Error> {
        key.check()?;
        let handle = HandleId(link.fresh_number());
        let request = Request::Attach(handle, target);
        link.persist(|line| {
            let close = || line.notify(&Request::On(handle, Operation::Close), 0, PARTING_TIMEOUT);
            let reply = line.call(key, &request, Bytes::new()).inspect_err(|_| close())?.0;
            let Reply::Attached { info, created, cookie } = reply else {
                return Err(unexpected_reply());
            };
            if created {
                let creator = Request::On(handle, Operation::Creator(process_name()));
                line.notify(&creator, 0, Duration::ZERO);
            }
            let (link, is_local) = (link.clone(), line.is_local);
            let row_bytes = info.layout.as_ref().map_or(0, |it| it.row_bytes()).into();
            let attachment =
                Self { link, info: *info, is_local, row_bytes, handle, line: line.number.into() };
            Ok(Attached { attachment, line: line.clone(), created, cookie })
        })
    }

    pub(super) fn key(&self) -> &Key {
        &self.info.key
    }

    /// This changes whenever the server may be another run.
    #[inline]
    pub(super) fn line_number(&self) -> u64 {
        self.line.load(Relaxed)
    }

    pub(super) fn request(&self, operation: Operation) -> Request {
        Request::On(self.handle, operation)
    }

    /// Runs `talk` on a connection where the handle is known, and again if that one is over.
    pub(super) fn persist<T>(
        &self,
        mut talk: impl FnMut(&Arc<Line>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.link.persist(|line| {
            if self.line_number() != line.number {
                let request =
                    Request::Attach(self.handle, Target::Generation(self.info.generation));
                line.call(self.key(), &request, Bytes::new())?;
                self.line.store(line.number, Relaxed);
            }
            talk(line)
        })
    }

    /// A connection where the handle is known.
    pub(super) fn line(&self) -> Result<Arc<Line>, Error> {
        self.persist(|line| Ok(line.clone()))
    }

    pub(super) fn call(
        &self,
        operation: Operation,
        ids: &[u64],
    ) -> Result<(Reply, Message), Error> {
        let (request, payload) = (self.request(operation), Bytes::from(protocol::pack_ids(ids)));
        self.persist(|line| line.call(self.key(), &request, payload.clone()))
    }

    pub(super) fn order(&self, operation: Operation, ids: &[u64]) -> Result<(), Error> {
        done(self.call(operation, ids)?.0)
    }

    /// Sends what needs no reply, if the server knows the handle. Says whether it does.
    pub(super) fn notify(&self, operation: Operation, timeout: Duration) -> bool {
        self.link.line_numbered(self.line_number()).is_some_and(|line| {
            line.notify(&self.request(operation), 0, timeout);
            !line.is_broken()
        })
    }

    pub(super) fn stat(&self) -> Result<CacheInfo, Error> {
        described(self.call(Operation::Stat, &[])?.0)
    }

    pub(super) fn schema(&self) -> Result<Option<Schema>, Error> {
        match self.call(Operation::Schema, &[])?.0 {
            Reply::Schema(schema) => Ok(schema),
            _ => Err(unexpected_reply()),
        }
    }

    /// The runs among `ids` that have rows, in order.
    pub(super) fn present(
        &self,
        ids: &RangeInclusive<u64>,
    ) -> Result<Vec<RangeInclusive<u64>>, Error> {
        let mut runs: Vec<RangeInclusive<u64>> = Vec::new();
        let (mut next, last) = (Some(*ids.start()), *ids.end());
        while let Some(first) = next.filter(|&first| first <= last) {
            let (Reply::Present { more }, message) =
                self.call(Operation::Present { first, last }, &[])?
            else {
                return Err(unexpected_reply());
            };
            let known = runs.len();
            let bounds = message.payload().as_chunks().0.as_chunks().0.iter();
            runs.extend(
                bounds.map(|run| run.map(u64::from_le_bytes)).map(|[start, end]| start..=end),
            );
            let ids = runs[known..]
                .iter()
                .map(|run| u128::from(run.end().wrapping_sub(*run.start())) + 1);
            if ids.sum::<u128>() >= 2 * PRESENT_IDS as u128 {
                return Err(unexpected_reply());
            }
            let end = runs.last().map(|run| *run.end()).filter(|&end| more && end >= first);
            next = end.and_then(|end| end.checked_add(1));
        }
        Ok(runs)
    }

    /// Asks the server for rows, and shows `visitor` their pieces as they arrive.
    pub(super) fn fetch<V: Visitor>(&self, ids: &[u64], visitor: &mut V) -> Result<(), V::Error> {
        ids.chunks(MAX_IDS).try_for_each(|ids| {
            self.persist(|line| {
                let mut incoming =
                    Incoming::request(line.exchange(self.key())?, self, ids, usize::MAX)?;
                // Up to here nothing has been visited, so the fetch can be made again.
                incoming.wait()?;
                Ok(ids.iter().try_for_each(|&id| incoming.visit(id, visitor)))
            })?
            .map_err(Fault::into_error)
        })
    }
}

pub(super) fn done(reply: Reply) -> Result<(), Error> {
    if reply == Reply::Done { Ok(()) } else { Err(unexpected_reply()) }
}

pub(super) fn described(reply: Reply) -> Result<CacheInfo, Error> {
    if let Reply::Cache(info) = reply { Ok(*info) } else { Err(unexpected_reply()) }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.notify(Operation::Close, PARTING_TIMEOUT);
    }
}
