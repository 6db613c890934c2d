//! Reading a cache.

use crate::model::Rejection;
use std::fmt;
use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::time::{Duration, Instant};

use super::attachment::described;
use super::batch::Batch;
use super::mapped::Mapped;
use super::pool::merge;
use super::prefetch::Prefetches;
use super::source::Source;
use super::visitors::{Gather, Keep, Visitor, Whole, no_such_row};
use crate::protocol::Operation;
use crate::{CacheInfo, CacheState, Decline, Error, Layout, Row, RowRef, Schema};

/// An open cache. Give each thread a clone.
///
/// On the server's machine a read from memory takes no lock and makes no system call, so it goes
/// on working after a fork, and after the server has died. Elsewhere it is a request. Once the
/// cache has been dropped, every call fails with [`Error::Dropped`].
///
/// In a pool the rows of a member that is lost are misses. If they were loaded, the calls for which
/// a miss is an error fail with [`Error::Incomplete`].
#[derive(Clone)]
pub struct Cache {
    reader: Reader,
    pub(super) source: Source,
    pub(super) decline: Option<Decline>,
}

/// What one handle keeps between reads.
#[derive(Clone, Default)]
struct Reader {
    /// For each server on this machine, once the cache can be read.
    mapped: Vec<Mapped>,
    prefetches: Prefetches,
}

impl Reader {
    #[inline]
    fn read<V: Visitor>(
        &mut self,
        source: &Source,
        ids: &[u64],
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        match self.prefetches.is_empty() {
            true => source.read(Some(&mut self.mapped), ids, visitor),
            false => self.prefetches.read((source, &mut self.mapped), ids, visitor),
        }
    }
}

impl Cache {
    pub(super) fn new(source: Source) -> Result<Self, Error> {
        let mut reader = Reader::default();
        if let Source::Server(attachment) = &source
            && attachment.is_local
            && attachment.info.state != CacheState::Loading
        {
            Mapped::among(&mut reader.mapped, attachment)?;
        }
        Ok(Self { reader, source, decline: None })
    }

    /// The cache as it was when it was opened.
    pub fn info(&self) -> &CacheInfo {
        self.source.info()
    }

    /// The cache as it is now, with this handle's reads counted.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn stat(&mut self) -> Result<CacheInfo, Error> {
        for mapped in &mut self.reader.mapped {
            if !mapped.report() {
                self.source.on_each(|attachment| attachment.line().map(drop))?;
                mapped.report();
            }
        }
        self.ask_for_info(|| Operation::Stat)
    }

    /// Waits until the cache is not loading, and describes it.
    ///
    /// # Errors
    /// [`Error::Dropped`] as soon as the load fails or its process dies; [`Error::StillLoading`]
    /// after `timeout`.
    pub fn wait_ready(&self, timeout: Duration) -> Result<CacheInfo, Error> {
        let start = Instant::now();
        loop {
            let info = self.ask_for_info(|| Operation::AwaitReady)?;
            if info.state != CacheState::Loading {
                // The load may have reached some members only after this wait began.
                return self.ask_for_info(|| Operation::Stat);
            } else if start.elapsed() >= timeout {
                return Err(Error::StillLoading(info.key));
            }
        }
    }

    /// The cache as it is now, if every server that may hold rows of it answers and has its share.
    ///
    /// # Errors
    /// [`Error::Incomplete`], which names the member of the pool.
    pub fn stat_whole(&self) -> Result<CacheInfo, Error> {
        match &self.source {
            Source::Server(attachment) => attachment.stat(),
            Source::Pool(shares) => shares.stat_whole(),
        }
    }

    /// Whether all rows are read from shared memory.
    pub fn is_local(&self) -> bool {
        self.source.is_local()
    }

    /// What [`set_schema`](Self::set_schema) stored, if anything.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn schema(&self) -> Result<Option<Schema>, Error> {
        Ok(self.source.on_each(|attachment| attachment.schema())?.into_iter().flatten().next())
    }

    /// Whether `id` has a row. It counts as neither a hit nor a miss.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn contains(&mut self, id: u64) -> Result<bool, Error> {
        match &self.source {
            Source::Server(attachment) if attachment.is_local => {
                let mapped = Mapped::among(&mut self.reader.mapped, attachment)?;
                Ok(mapped.current()?.place(id).is_some())
            }
            source => {
                let (ask, mut has_row) = (|| Operation::Present { first: id, last: id }, false);
                source.scatter(
                    &[id],
                    |outlet, _| outlet.send(ask(), &[]),
                    |outlet, _, number| {
                        has_row = !outlet.exchange.receive(number)?.1.payload().is_empty();
                        Ok(())
                    },
                )?;
                Ok(has_row)
            }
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
        let (mut next, mut gaps) = (inclusive(ids.start_bound(), 1, 0), Vec::new());
        let (Some(first), Some(last)) = (next, inclusive(ids.end_bound(), -1, u64::MAX)) else {
            return Ok(gaps);
        };
        for run in self.source.present(&(first..=last))? {
            gaps.extend(next.filter(|next| next < run.start()).map(|next| next..=run.start() - 1));
            next = run.end().checked_add(1);
        }
        gaps.extend(next.filter(|&next| next <= last).map(|next| next..=last));
        Ok(gaps)
    }

    /// One row. From shared memory, nothing is copied.
    ///
    /// # Errors
    /// [`Missing::Row`].
    pub fn get(&mut self, id: u64) -> Result<Row, Error> {
        self.get_many(&[id])?.pop().flatten().ok_or_else(|| no_such_row(&self.info().key, id))
    }

    /// The row of each id, or `None` for a miss. From shared memory, nothing is copied.
    ///
    /// # Errors
    /// Only those of every call.
    pub fn get_many(&mut self, ids: &[u64]) -> Result<Vec<Option<Row>>, Error> {
        let mut keep = Keep { rows: Vec::with_capacity(ids.len()), assembled: Batch::new() };
        self.reader.read(&self.source, ids, &mut keep).map(|()| keep.rows)
    }

    /// Copies the rows into `out`, end to end, and returns how many bytes they took. No read that
    /// copies is faster. Rows may differ in size, and ids may repeat.
    ///
    /// # Errors
    /// [`Missing::Row`], [`Error::BufferTooSmall`]. Some of `out` may have been written.
    pub fn gather(&mut self, ids: &[u64], out: &mut [u8]) -> Result<usize, Error> {
        self.gather_as(ids, None, out)
    }

    /// Like [`gather`](Self::gather), for rows that must all have `layout`. They fill `out`.
    ///
    /// # Errors
    /// [`Missing::Row`], [`Error::OtherLayout`], and [`Error::Invalid`] when `out` is not of
    /// the size that they take. Some of it may have been written.
    pub fn gather_rows(
        &mut self,
        ids: &[u64],
        layout: &Layout,
        out: &mut [u8],
    ) -> Result<(), Error> {
        layout.check_rows(ids.len() as u64, out)?;
        self.gather_as(ids, Some(layout), out).map(drop)
    }

    /// Replaces the contents of `batch` with copies of the rows and their layouts. An id that the
    /// cache lacks is marked there, and is no error.
    ///
    /// # Errors
    /// Only those of every call. The batch then holds the rows that came first.
    pub fn gather_batch(&mut self, ids: &[u64], batch: &mut Batch) -> Result<(), Error> {
        batch.clear();
        self.reader.read(&self.source, ids, batch)
    }

    /// Shows `visit` each id and its row, in order. From shared memory nothing is copied;
    /// remotely one row is held at a time, and `visit` cannot use this cache's client.
    ///
    /// # Errors
    /// [`Missing::Row`], or the first error of `visit`.
    pub fn for_each<E: From<Error>>(
        &mut self,
        ids: &[u64],
        mut visit: impl FnMut(u64, RowRef<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let key = &self.source.info().key;
        let visit =
            |id, row: Option<RowRef<'_>>| visit(id, row.ok_or_else(|| no_such_row(key, id))?);
        self.reader.read(&self.source, ids, &mut Whole { visit, assembled: Batch::new() })
    }

    /// Starts to fetch the rows that are not in shared memory, and returns at once. The next read
    /// of just these `ids` on this handle takes them, and asks again for any that were missing. It
    /// has them even if the cache has been dropped meanwhile.
    ///
    /// Up to four batches wait to be read. One more waits for the oldest, and discards it.
    ///
    /// # Errors
    /// [`Error::Io`] when no thread can be started. The read reports any other.
    pub fn prefetch(&mut self, ids: &[u64]) -> Result<(), Error> {
        if self.source.is_local() {
            Ok(())
        } else {
            self.reader.prefetches.start(&self.source, ids)
        }
    }

    fn gather_as(
        &mut self,
        ids: &[u64],
        layout: Option<&Layout>,
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let buffer_bytes = out.len();
        let mut gather = Gather { key: &self.source.info().key, layout, out, end: 0 };
        self.reader.read(&self.source, ids, &mut gather)?;
        if gather.end > buffer_bytes {
            return Err(Rejection::BufferTooSmall { needed_bytes: gather.end, buffer_bytes }
                .about(gather.key));
        }
        Ok(gather.end)
    }

    fn ask_for_info(&self, operation: fn() -> Operation) -> Result<CacheInfo, Error> {
        let mut parts = self.source.on_each(|it| described(it.call(operation(), &[])?.0))?;
        let whole = match self.source {
            Source::Server(_) => parts.pop(),
            Source::Pool(_) => merge(parts),
        };
        whole.ok_or_else(|| Error::Dropped(self.info().key.clone()))
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("info", self.info()).field("local", &self.is_local()).finish()
    }
}
