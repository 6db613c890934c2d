//! A process that reads shuffled batches from one source.

use std::fs::File;
use std::hint::black_box;
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferrow_shm::{CACHE_LINE_BYTES, prefetch};
use serde::{Deserialize, Serialize};

use super::peers::Redis;
use super::rows::{BATCH_ROWS, Rows, buffer};
use super::{bare_socket, server};
use crate::{Child, hear, tell};

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Source {
    /// The cache at this address.
    Cache(String),
    /// The cache at this fabric address, read so many rows a call, with or without RMA writes.
    Fabric { list: String, rows_a_call: usize, lands: bool },
    /// A private array, and a copy for each row.
    Array,
    /// An array that is prefetched as the cache is: the cache without its index.
    PrefetchedArray,
    /// The bare socket at this address.
    Socket(String),
    /// The Redis at this socket.
    Redis(String),
    /// The array as a file, and a `pread` for each row.
    File(PathBuf),
}

/// What is timed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Span {
    /// The process's first epoch, with its page faults.
    FirstEpoch,
    /// Batches for this long, after an epoch.
    Warm(Duration),
}

/// Runs `count` readers at once. Returns their summed rows a second, and them, still attached.
pub(super) fn run(
    count: usize,
    source: &Source,
    rows: Rows,
    span: Span,
) -> Result<(f64, Vec<Child>)> {
    let start = |_| Child::role("reader", &(source, rows, span));
    let mut readers = (0..count).map(start).collect::<Result<Vec<_>>>()?;
    // All are ready before any is timed, and all are timed before any checks its bytes.
    readers.iter_mut().try_for_each(Child::hear::<()>)?;
    readers.iter_mut().try_for_each(|reader| reader.tell(&"time"))?;
    let rate = readers.iter_mut().map(Child::hear::<f64>).sum::<Result<f64>>()?;
    readers.iter_mut().try_for_each(|reader| reader.tell(&"check"))?;
    readers.iter_mut().try_for_each(Child::hear::<()>)?;
    Ok((rate, readers))
}

pub(super) fn read() -> Result<()> {
    let (source, rows, span): (Source, Rows, Span) = hear()?;
    let out = buffer(BATCH_ROWS * rows.row_bytes)?;
    let (mut epoch, order) = (Epoch { gather: open(source, rows)?, rows, out }, rows.shuffled());
    if let Span::Warm(_) = span {
        epoch.check(&order)?;
    }
    tell(&())?;
    hear::<String>()?;
    tell(&epoch.time(&order, span)?)?;
    hear::<String>()?;
    epoch.check(&order)?;
    drop(order);
    tell(&())?;
    // The source stays open, so that the process's memory can be measured.
    hear()
}

pub(super) type Gather<'a> = dyn FnMut(&[u64], &mut [u8]) -> Result<()> + 'a;

struct Epoch {
    gather: Box<Gather<'static>>,
    rows: Rows,
    out: memmap2::MmapMut,
}

impl Epoch {
    fn batch(&mut self, ids: &[u64]) -> Result<&[u8]> {
        let out = &mut self.out[..ids.len() * self.rows.row_bytes];
        (self.gather)(ids, out)?;
        Ok(out)
    }

    fn check(&mut self, order: &[u64]) -> Result<()> {
        let rows = self.rows;
        order.chunks(BATCH_ROWS).try_for_each(|ids| rows.check(ids, self.batch(ids)?))
    }

    /// Rows a second.
    fn time(&mut self, order: &[u64], span: Span) -> Result<f64> {
        let (start, mut read) = (Instant::now(), 0);
        for ids in order.chunks(BATCH_ROWS).cycle() {
            black_box(self.batch(ids)?);
            read += ids.len();
            let is_over = match span {
                Span::FirstEpoch => read == order.len(),
                Span::Warm(duration) => start.elapsed() >= duration,
            };
            if is_over {
                break;
            }
        }
        Ok(read as f64 / start.elapsed().as_secs_f64())
    }
}

fn open(source: Source, rows: Rows) -> Result<Box<Gather<'static>>> {
    let row_bytes = rows.row_bytes;
    Ok(match source {
        Source::Cache(address) => {
            let mut cache = server::open(&address)?;
            Box::new(move |ids, out| Ok(cache.gather(ids, out).map(drop)?))
        }
        Source::Fabric { list, rows_a_call, lands } => {
            let mut cache = server::open_on_fabric(&list, if lands { 0 } else { usize::MAX })?;
            Box::new(move |ids, out| {
                let mut calls =
                    ids.chunks(rows_a_call).zip(out.chunks_mut(rows_a_call * row_bytes));
                Ok(calls.try_for_each(|(ids, out)| cache.gather(ids, out).map(drop))?)
            })
        }
        Source::Array => {
            let array = rows.array()?;
            Box::new(move |ids, out| {
                for (&id, out) in ids.iter().zip(out.chunks_exact_mut(row_bytes)) {
                    out.copy_from_slice(&array[id as usize * row_bytes..][..row_bytes]);
                }
                Ok(())
            })
        }
        Source::Redis(socket) => {
            let mut redis = Redis::connect(&socket)?;
            Box::new(move |ids, out| redis.mget(ids, out))
        }
        Source::File(path) => {
            let file = File::open(path)?;
            Box::new(move |ids, out| {
                let mut rows = ids.iter().zip(out.chunks_exact_mut(row_bytes));
                Ok(rows.try_for_each(|(id, out)| file.read_exact_at(out, id * row_bytes as u64))?)
            })
        }
        Source::PrefetchedArray => prefetched_array(rows)?,
        Source::Socket(address) => {
            let mut socket = TcpStream::connect(address)?;
            socket.set_nodelay(true)?;
            Box::new(move |ids, out| bare_socket::fetch(&mut socket, ids, out))
        }
    })
}

fn prefetched_array(rows: Rows) -> Result<Box<Gather<'static>>> {
    const AHEAD_ROWS: usize = 16;
    let (array, row_bytes) = (rows.array()?, rows.row_bytes);
    let lines = row_bytes.div_ceil(CACHE_LINE_BYTES).min(AHEAD_ROWS - 1);
    Ok(Box::new(move |ids, out| {
        let row = |position: usize| &array[ids[position] as usize * row_bytes..][..row_bytes];
        for (position, out) in out.chunks_exact_mut(row_bytes).enumerate() {
            for line in 0..lines {
                let coming = row((position + AHEAD_ROWS - line).min(ids.len() - 1));
                prefetch(coming.as_ptr().wrapping_add(line * CACHE_LINE_BYTES));
            }
            out.copy_from_slice(row(position));
        }
        Ok(())
    }))
}
