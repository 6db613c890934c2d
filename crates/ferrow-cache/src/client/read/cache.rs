//! Reading a cache.

use std::fmt;
use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::batch::Batch;
use super::fan_out::read;
use super::mapping::Mapping;
use super::prefetch::Prefetches;
use super::sink::{BufferSink, CallbackSink, RowSink, Sink, no_such_row};
use crate::client::pool::OpenCache;
use crate::model::{
    CacheInfo, CacheState, Decline, Error, Layout, Owner, Rejection, Result, Row, RowRef, Schema,
};
use crate::protocol::Operation;

/// An open cache. Give each thread a clone.
///
/// On the server's machine a read from memory takes no lock and makes no system call, so it goes
/// on working after a fork, and after the server has died. Elsewhere it is a request. Once the
/// cache has been dropped, every call fails with [`Error::Dropped`]. Any call that reaches a server
/// may also fail as those of a [`Client`](crate::Client) do.
///
/// In a pool the rows of a member that is lost are misses. If they cannot be recomputed or were
/// loaded, the calls for which a miss is an error fail with [`Missing::Share`](crate::Missing::Share).
#[derive(Clone)]
pub struct Cache {
    reader: Reader,
    pub(crate) shared: Arc<OpenCache>,
    pub(crate) decline: Option<Decline>,
}

/// What one handle keeps between reads.
#[derive(Clone, Default)]
struct Reader {
    /// For each server on this machine, once the cache can be read.
    mappings: Vec<Mapping>,
    prefetches: Prefetches,
}

impl Reader {
    #[inline]
    fn read<V: Sink>(
        &mut self,
        cache: &OpenCache,
        ids: &[u64],
        sink: &mut V,
    ) -> Result<(), V::Error> {
        match self.prefetches.is_empty() {
            true => read(cache, Some(&mut self.mappings), ids, sink),
            false => self.prefetches.read((cache, &mut self.mappings), ids, sink),
        }
    }
}

impl Cache {
    pub(crate) fn new(shared: Arc<OpenCache>) -> Result<Self> {
        let mut cache = Self { reader: Reader::default(), shared, decline: None };
        if cache.info().state != CacheState::Loading {
            cache.local_mapping()?;
        }
        Ok(cache)
    }

    /// The cache as it was when it was opened.
    pub fn info(&self) -> &CacheInfo {
        &self.shared.info
    }

    /// The cache as it is now, with this handle's reads counted.
    pub fn stat(&mut self) -> Result<CacheInfo> {
        for mapping in &mut self.reader.mappings {
            if !mapping.report() {
                self.shared.broadcast(|handle, _| handle.connect().map(drop))?;
                mapping.report();
            }
        }
        Ok(self.shared.describe(|| Operation::Stat)?.0)
    }

    /// Waits until the cache is not loading, and describes it.
    ///
    /// # Errors
    /// [`Error::Dropped`] as soon as the load fails or its process dies; [`Error::StillLoading`]
    /// after `timeout`.
    pub fn wait_ready(&self, timeout: Duration) -> Result<CacheInfo> {
        let start = Instant::now();
        loop {
            let (info, _) = self.shared.describe(|| Operation::AwaitReady)?;
            if info.state != CacheState::Loading {
                // The load may have reached some members only after this wait began.
                return Ok(self.shared.describe(|| Operation::Stat)?.0);
            } else if start.elapsed() >= timeout {
                return Err(Error::StillLoading(info.key));
            }
        }
    }

    /// The cache as it is now, if every server that may hold rows of it answers and has its share.
    ///
    /// # Errors
    /// [`Error::NotFound`], which names the member of the pool.
    pub fn stat_whole(&self) -> Result<CacheInfo> {
        self.shared.stat_whole()
    }

    /// Whether all rows are read from shared memory.
    pub fn is_local(&self) -> bool {
        self.shared.direct.as_ref().is_some_and(|handle| handle.is_local)
    }

    /// The servers that own its rows now, for [`Owners::weighted`](crate::Owners::weighted), each with
    /// whether its rows are read from shared memory. A server that is in no pool has identity 0.
    pub fn owners(&self) -> Result<Vec<(Owner, bool)>> {
        self.shared.owners()
    }

    /// What [`set_schema`](Self::set_schema) stored, if anything.
    pub fn schema(&self) -> Result<Option<Schema>> {
        Ok(self.shared.broadcast(|handle, _| handle.schema())?.into_iter().flatten().next())
    }

    /// Whether `id` has a row. It counts as neither a hit nor a miss.
    pub fn contains(&mut self, id: u64) -> Result<bool> {
        if let Some(mapping) = self.local_mapping()? {
            return Ok(mapping.current()?.place(id).is_some());
        }
        let mut has_row = false;
        self.shared.scatter(
            &[id],
            |exchange, _| exchange.send(Operation::Present { first: id, last: id }, Vec::new()),
            |exchange, _, number| {
                exchange.receive(number).map(|(_, runs)| has_row = !runs.payload().is_empty())
            },
        )?;
        Ok(has_row)
    }

    /// The runs of ids among `ids` that have no row, in order.
    pub fn missing(&self, ids: impl RangeBounds<u64>) -> Result<Vec<RangeInclusive<u64>>> {
        let inclusive = |bound: Bound<&u64>, step, unbounded| match bound {
            Bound::Included(&id) => Some(id),
            Bound::Excluded(&id) => id.checked_add_signed(step),
            Bound::Unbounded => Some(unbounded),
        };
        let (mut next, mut gaps) = (inclusive(ids.start_bound(), 1, 0), Vec::new());
        let (Some(first), Some(last)) = (next, inclusive(ids.end_bound(), -1, u64::MAX)) else {
            return Ok(gaps);
        };
        for run in self.shared.present(first, last)? {
            gaps.extend(next.filter(|next| next < run.start()).map(|next| next..=run.start() - 1));
            next = run.end().checked_add(1);
        }
        gaps.extend(next.filter(|&next| next <= last).map(|next| next..=last));
        Ok(gaps)
    }

    /// One row. From shared memory, nothing is copied.
    ///
    /// # Errors
    /// [`Error::NotFound`].
    pub fn get(&mut self, id: u64) -> Result<Row> {
        self.rows(&[id], false)?.pop().flatten().ok_or_else(|| self.shared.missing_row(id))
    }

    /// Like [`get`](Self::get), for a row that goes to foreign code which may write to it. A write
    /// changes no other row, and no later read. A row of 64 KiB or more is mapped copy-on-write, and
    /// a smaller one is copied.
    ///
    /// # Errors
    /// [`Error::NotFound`].
    pub fn get_private(&mut self, id: u64) -> Result<Row> {
        self.rows(&[id], true)?.pop().flatten().ok_or_else(|| self.shared.missing_row(id))
    }

    /// The row of each id, or `None` for a miss. From shared memory, nothing is copied.
    pub fn get_many(&mut self, ids: &[u64]) -> Result<Vec<Option<Row>>> {
        self.rows(ids, false)
    }

    /// Copies the rows into `out`, end to end, and returns how many bytes they took. No read that
    /// copies is faster. Rows may differ in size, and ids may repeat.
    ///
    /// # Errors
    /// [`Error::NotFound`], and [`Error::Rejected`] when `out` is too small. Some of it may have
    /// been written.
    pub fn gather(&mut self, ids: &[u64], out: &mut [u8]) -> Result<usize> {
        self.gather_as(ids, None, out)
    }

    /// Like [`gather`](Self::gather), for rows that must all have `layout`. They fill `out`.
    ///
    /// # Errors
    /// [`Error::NotFound`], [`Error::Rejected`] for a row of another layout, and [`Error::Invalid`]
    /// when `out` is not of the size that they take. Some of it may have been written.
    pub fn gather_rows(&mut self, ids: &[u64], layout: &Layout, out: &mut [u8]) -> Result<()> {
        layout.check_rows(ids.len() as u64, out)?;
        self.gather_as(ids, Some(layout), out).map(drop)
    }

    /// Replaces the contents of `batch` with copies of the rows and their layouts. An id that the
    /// cache lacks is marked there, and is no error. After an error it holds the rows that came first.
    pub fn gather_batch(&mut self, ids: &[u64], batch: &mut Batch) -> Result<()> {
        batch.clear();
        self.reader.read(&self.shared, ids, batch)
    }

    /// Shows `visit` each id and its row, in order. From shared memory nothing is copied;
    /// remotely one row is held at a time, and `visit` cannot use this cache's client.
    ///
    /// # Errors
    /// [`Error::NotFound`], or the first error of `visit`.
    pub fn for_each<E: From<Error>>(
        &mut self,
        ids: &[u64],
        mut visit: impl FnMut(u64, RowRef<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let key = &self.shared.info.key;
        let visit =
            |id, row: Option<RowRef<'_>>| visit(id, row.ok_or_else(|| no_such_row(key, id))?);
        self.reader.read(&self.shared, ids, &mut CallbackSink { visit, assembled: Batch::new() })
    }

    /// Starts to fetch the rows that are not in shared memory, and returns at once. The next read
    /// of just these `ids` on this handle takes them, and asks again for any that were missing. It
    /// has them even if the cache has been dropped meanwhile.
    ///
    /// Up to four batches wait to be read. One more waits for the oldest, and discards it.
    ///
    /// # Errors
    /// [`Error::Io`] when no thread can be started. The read reports any other.
    pub fn prefetch(&mut self, ids: &[u64]) -> Result<()> {
        if self.is_local() { Ok(()) } else { self.reader.prefetches.start(&self.shared, ids) }
    }

    fn rows(&mut self, ids: &[u64], is_private: bool) -> Result<Vec<Option<Row>>> {
        let rows = Vec::with_capacity(ids.len());
        let mut keep = RowSink { rows, assembled: Batch::new(), is_private };
        self.reader.read(&self.shared, ids, &mut keep).map(|()| keep.rows)
    }

    fn gather_as(&mut self, ids: &[u64], layout: Option<&Layout>, out: &mut [u8]) -> Result<usize> {
        let buffer_bytes = out.len();
        let mut gather = BufferSink { key: &self.shared.info.key, layout, out, end: 0 };
        self.reader.read(&self.shared, ids, &mut gather)?;
        if gather.end > buffer_bytes {
            let reason = Rejection::BufferTooSmall { needed_bytes: gather.end, buffer_bytes };
            return Err(reason.about(gather.key));
        }
        Ok(gather.end)
    }

    /// The mapping that holds every row, if the cache [is local](Self::is_local).
    fn local_mapping(&mut self) -> Result<Option<&mut Mapping>> {
        let local = self.shared.direct.as_ref().filter(|handle| handle.is_local);
        local.map(|handle| Mapping::get_or_map(&mut self.reader.mappings, handle)).transpose()
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("info", self.info()).field("local", &self.is_local()).finish()
    }
}
