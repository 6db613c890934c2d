//! Reading a cache.

use std::fmt;
use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attachment::{Attachment, described};
use super::batch::Batch;
use super::line::unexpected_reply;
use super::mapped::Mapped;
use super::visitors::{Gather, Keep, Visitor, Whole, no_such_row};
use crate::protocol::{Operation, Reply};
use crate::{CacheInfo, CacheState, Decline, Error, Row, RowRef, Schema};

/// An open cache. Give each thread a clone.
///
/// On the server's machine a read from memory takes no lock and makes no system call, so it goes
/// on working after a fork, and after the server has died. Elsewhere it is a request. Once the
/// cache has been dropped, every call fails with [`Error::Dropped`].
#[derive(Clone)]
pub struct Cache {
    /// On the server's machine, once the cache can be read.
    mapped: Option<Mapped>,
    pub(super) attachment: Arc<Attachment>,
    pub(super) decline: Option<Decline>,
}

impl Cache {
    pub(super) fn new(attachment: Attachment) -> Result<Self, Error> {
        let attachment = Arc::new(attachment);
        let can_map = attachment.is_local && attachment.info.state != CacheState::Loading;
        let mapped = can_map.then(|| Mapped::new(&attachment)).transpose()?;
        Ok(Self { mapped, attachment, decline: None })
    }

    /// The cache as it was when it was opened.
    pub fn info(&self) -> &CacheInfo {
        &self.attachment.info
    }

    /// The cache as it is now, with this handle's reads counted.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn stat(&mut self) -> Result<CacheInfo, Error> {
        if let Some(mapped) = &mut self.mapped
            && !mapped.report()
        {
            self.attachment.persist(|_| Ok(()))?;
            mapped.report();
        }
        described(self.attachment.call(Operation::Stat, &[])?.0)
    }

    /// Waits until the cache is not loading, and describes it.
    ///
    /// # Errors
    /// [`Error::Dropped`] as soon as the load fails or its process dies; [`Error::StillLoading`]
    /// after `timeout`.
    pub fn wait_ready(&self, timeout: Duration) -> Result<CacheInfo, Error> {
        let start = Instant::now();
        loop {
            let info = described(self.attachment.call(Operation::AwaitReady, &[])?.0)?;
            if info.state != CacheState::Loading {
                return Ok(info);
            } else if start.elapsed() >= timeout {
                return Err(Error::StillLoading(info.key));
            }
        }
    }

    /// Whether rows are read from shared memory.
    pub fn is_local(&self) -> bool {
        self.attachment.is_local
    }

    /// What [`set_schema`](Self::set_schema) stored, if anything.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn schema(&self) -> Result<Option<Schema>, Error> {
        match self.attachment.call(Operation::Schema, &[])?.0 {
            Reply::Schema(schema) => Ok(schema),
            _ => Err(unexpected_reply()),
        }
    }

    /// Whether `id` has a row. It counts as neither a hit nor a miss.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn contains(&mut self, id: u64) -> Result<bool, Error> {
        match local(&mut self.mapped, &self.attachment)? {
            Some(mapped) => Ok(mapped.current()?.place(id).is_some()),
            None => Ok(self.missing(id..=id)?.is_empty()),
        }
    }

    /// The runs of ids among `ids` that have no row, in order.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn missing(&self, ids: impl RangeBounds<u64>) -> Result<Vec<RangeInclusive<u64>>, Error> {
        let inclusive = |bound: Bound<&u64>, step, unbounded| match bound {
            Bound::Included(&id) => Some(id),
            Bound::Excluded(&id) => id.checked_add_signed(step),
            Bound::Unbounded => Some(unbounded),
        };
        let mut gaps = Vec::new();
        let Some(last) = inclusive(ids.end_bound(), -1, u64::MAX) else { return Ok(gaps) };
        let (mut next, mut has_more) = (inclusive(ids.start_bound(), 1, 0), true);
        while let Some(first) = next.filter(|&first| first <= last && has_more) {
            let (Reply::Present { more }, message) =
                self.attachment.call(Operation::Present { first, last }, &[])?
            else {
                return Err(unexpected_reply());
            };
            has_more = more && !message.payload().is_empty();
            for run in message.payload().as_chunks().0.as_chunks().0 {
                let [start, end] = run.map(u64::from_le_bytes);
                gaps.extend(next.filter(|&next| next < start).map(|next| next..=start - 1));
                next = end.checked_add(1);
            }
        }
        gaps.extend(next.filter(|&next| next <= last).map(|next| next..=last));
        Ok(gaps)
    }

    /// One row. From shared memory, nothing is copied.
    ///
    /// # Errors
    /// [`Error::NoSuchRow`].
    pub fn get(&mut self, id: u64) -> Result<Row, Error> {
        self.get_many(&[id])?.pop().flatten().ok_or_else(|| no_such_row(self.attachment.key(), id))
    }

    /// The row of each id, or `None` for a miss. From shared memory, nothing is copied.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn get_many(&mut self, ids: &[u64]) -> Result<Vec<Option<Row>>, Error> {
        let (attachment, rows) = (&self.attachment, Vec::with_capacity(ids.len()));
        let mut keep = Keep { attachment, rows, assembled: Batch::new() };
        read(&mut self.mapped, attachment, ids, &mut keep).map(|()| keep.rows)
    }

    /// Copies the rows into `out`, end to end, and returns how many bytes they took. This is the
    /// fastest way to read. Rows may differ in size, and ids may repeat.
    ///
    /// # Errors
    /// [`Error::NoSuchRow`], [`Error::BufferTooSmall`]. Some of `out` may have been written.
    pub fn gather(&mut self, ids: &[u64], out: &mut [u8]) -> Result<usize, Error> {
        let mut gather = Gather { key: self.attachment.key(), out, end: 0 };
        read(&mut self.mapped, &self.attachment, ids, &mut gather)?;
        if gather.end > gather.out.len() {
            return Err(Error::BufferTooSmall {
                needed_bytes: gather.end,
                buffer_bytes: out.len(),
            });
        }
        Ok(gather.end)
    }

    /// Replaces the contents of `batch` with copies of the rows and their layouts. An id that the
    /// cache lacks is marked there, and is no error.
    ///
    /// # Errors
    /// Only those of every call. The batch then holds the rows that came first.
    pub fn gather_batch(&mut self, ids: &[u64], batch: &mut Batch) -> Result<(), Error> {
        batch.clear();
        read(&mut self.mapped, &self.attachment, ids, batch)
    }

    /// Shows `visit` each id and its row, in order. From shared memory nothing is copied;
    /// remotely one row is held at a time, and `visit` cannot use this cache's client.
    ///
    /// # Errors
    /// [`Error::NoSuchRow`], or the first error of `visit`.
    pub fn for_each<E: From<Error>>(
        &mut self,
        ids: &[u64],
        mut visit: impl FnMut(u64, RowRef<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let key = self.attachment.key();
        let visit =
            |id, row: Option<RowRef<'_>>| visit(id, row.ok_or_else(|| no_such_row(key, id))?);
        read(&mut self.mapped, &self.attachment, ids, &mut Whole { visit, assembled: Batch::new() })
    }
}

#[inline]
fn local<'a>(
    mapped: &'a mut Option<Mapped>,
    attachment: &Arc<Attachment>,
) -> Result<Option<&'a mut Mapped>, Error> {
    if mapped.is_none() && attachment.is_local {
        *mapped = Some(Mapped::new(attachment)?);
    }
    Ok(mapped.as_mut())
}

#[inline]
fn read<V: Visitor>(
    mapped: &mut Option<Mapped>,
    attachment: &Arc<Attachment>,
    ids: &[u64],
    visitor: &mut V,
) -> Result<(), V::Error> {
    match local(mapped, attachment)? {
        Some(mapped) => mapped.visit(ids, visitor),
        None => attachment.fetch(ids, |id, piece| visitor.piece(id, piece)),
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("info", self.info()).field("local", &self.is_local()).finish()
    }
}
