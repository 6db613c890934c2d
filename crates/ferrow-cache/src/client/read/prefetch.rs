//! Fetching a batch on another thread, ahead of the call that reads it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use ferrow_os::Process;

use super::batch::Batch;
use super::fan_out::read;
use super::mapping::Mapping;
use super::sink::{Origin, Sink};
use crate::client::connection::wait_interruptibly;
use crate::client::pool::OpenCache;
use crate::format::view::Record;
use crate::model::{Error, Result};
use crate::protocol::row_stream::Piece;

/// The most batches that wait to be read. One more displaces the oldest.
const MAX_PENDING: usize = 4;

#[derive(Default)]
pub(super) struct Prefetches {
    pending: VecDeque<Pending>,
    /// The memory of the last batch that was read.
    spare: Batch,
}

struct Pending {
    ids: Arc<[u64]>,
    process: Process,
    /// It holds the remote rows that were found, up to any error.
    batch: Option<Receiver<Batch>>,
}

impl Prefetches {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(super) fn start(&mut self, cache: &Arc<OpenCache>, ids: &[u64]) -> Result<()> {
        self.pending.retain(|pending| pending.process.is_current());
        if self.pending.len() == MAX_PENDING {
            self.spare = self.take(cache, 0)?;
        }
        let (cache, ids) = (cache.clone(), Arc::<[u64]>::from(ids));
        let (wanted, mut batch) = (ids.clone(), mem::take(&mut self.spare));
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let fetch = move || {
            batch.clear();
            // The read asks again for whatever is lacking, and so meets the error itself.
            _ = read(&cache, None, &wanted, &mut batch);
            drop(cache);
            _ = sender.send(batch);
        };
        let builder = thread::Builder::new().name("ferrow-prefetch".into());
        builder.spawn(fetch).map_err(Error::io("start a thread to prefetch"))?;
        self.pending.push_back(Pending { ids, process: Process::current(), batch: Some(receiver) });
        Ok(())
    }

    /// Like [`read`], with the rows of a prefetch of the same ids, if there is one.
    pub(super) fn read<V: Sink>(
        &mut self,
        (cache, mappings): (&OpenCache, &mut Vec<Mapping>),
        ids: &[u64],
        sink: &mut V,
    ) -> Result<(), V::Error> {
        let is_meant = |pending: &Pending| pending.process.is_current() && *pending.ids == *ids;
        let Some(position) = self.pending.iter().position(is_meant) else {
            return read(cache, Some(mappings), ids, sink);
        };
        self.spare = self.take(cache, position)?;
        let fetched = &self.spare;
        let lacking = ids.iter().enumerate().filter(|&(at, _)| fetched.get(at).is_none());
        let lacking: Vec<u64> = lacking.map(|(_, &id)| id).collect();
        let mut merged = Merged { ids, fetched, position: 0, sink };
        read(cache, Some(mappings), &lacking, &mut merged)?;
        merged.catch_up()
    }

    fn take(&mut self, cache: &OpenCache, position: usize) -> Result<Batch> {
        cache.pool.check_not_visiting()?;
        let Some(receiver) = &self.pending[position].batch else { return Ok(Batch::new()) };
        let batch = wait_interruptibly(Duration::MAX, |part| match receiver.recv_timeout(part) {
            Err(RecvTimeoutError::Timeout) => None,
            outcome => Some(outcome.unwrap_or_default()),
        })?;
        self.pending.remove(position);
        Ok(batch.unwrap_or_default())
    }
}

/// A prefetch belongs to the handle that asked for it.
impl Clone for Prefetches {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The channel's lock may have been held at the fork.
            mem::forget(self.batch.take());
        }
    }
}

/// Puts the rows that were fetched ahead in their places among those that are read now.
struct Merged<'a, V> {
    ids: &'a [u64],
    fetched: &'a Batch,
    position: usize,
    sink: &'a mut V,
}

impl<V: Sink> Merged<'_, V> {
    fn catch_up(&mut self) -> Result<(), V::Error> {
        while let Some(row) = self.fetched.get(self.position) {
            self.sink.piece(self.ids[self.position], Some(row.into()))?;
            self.position += 1;
        }
        Ok(())
    }
}

impl<V: Sink> Sink for Merged<'_, V> {
    type Error = V::Error;
    const TAKES_MISSES: bool = V::TAKES_MISSES;

    fn piece(&mut self, id: u64, piece: Option<Piece<'_>>) -> Result<(), V::Error> {
        self.catch_up()?;
        self.position += usize::from(piece.is_none_or(|piece| piece.is_last));
        self.sink.piece(id, piece)
    }

    fn record(&mut self, id: u64, from: Origin<'_>, record: Record<'_>) -> Result<(), V::Error> {
        self.catch_up()?;
        self.position += 1;
        self.sink.record(id, from, record)
    }
}
