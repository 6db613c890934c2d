//! Putting rows into an empty cache, into one that is too small, and from many clients.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrow_cache::{CacheOptions, Error, Row};
use ferrow_shm::{HUGE_PAGE_BYTES, Segment, SegmentWriter};
use serde::{Deserialize, Serialize};

use super::peers::{self, Redis, RedisServer};
use super::reader::Gather;
use super::rows::{BATCH_ROWS, Rows, buffer};
use super::server::{self, NAME, Running, Settings};
use super::{FERROW, throughput_sample};
use crate::{Child, Metric, Sample, Target, Work, hear, tell};

const LOAD: &str = "Ferrow, a load";
const COPY: &str = "copy, huge pages";
const REDIS: &str = "Redis MSET";

#[derive(Serialize, Deserialize)]
enum Sink {
    /// The cache at this address, a batch a call, each waited for.
    Puts(String),
    /// The same batches, pushed to a loader.
    Load(String),
    Redis(String),
    SharedMemory {
        has_huge_pages: bool,
    },
}

fn timed(sink: Sink, rows: Rows) -> Result<Sample> {
    let seconds: f64 = Child::role("filler", &(sink, rows))?.result()?;
    Ok(throughput_sample(rows.count as f64 / seconds, rows))
}

fn fill(name: &str, rows: Rows) -> Work {
    let ours = move |sink: fn(String) -> Sink| {
        let server = Running::start(&Settings::default())?;
        timed(sink(server.local.clone()), rows)
    };
    Work::new(name)
        .note(format!(
            "{} rows, 256 a call. Ferrow waits for each put; a load does not.",
            rows.count
        ))
        .note("Before each turn, twice the memory that it needs is touched and freed.")
        .note(peers::NOTE)
        .contender(FERROW, move || ours(Sink::Puts))
        .contender(LOAD, move || ours(Sink::Load))
        .contender(COPY, move || timed(Sink::SharedMemory { has_huge_pages: true }, rows))
        .contender("copy, plain pages", move || {
            timed(Sink::SharedMemory { has_huge_pages: false }, rows)
        })
        .contender(REDIS, move || {
            let server = RedisServer::start()?;
            timed(Sink::Redis(server.socket.clone()), rows)
        })
        .contender("LMDB", move || {
            Ok(throughput_sample(peers::lmdb(rows, Duration::ZERO)?[0], rows))
        })
}

pub(super) fn large_rows(rows: Rows) -> Work {
    fill("Fill, 147 KiB rows", rows)
        .target(Target::at_least(Metric::BYTES, FERROW, 0.7).times(COPY))
}

pub(super) fn small_rows(rows: Rows) -> Work {
    let target = |ours| Target::at_least(Metric::ROWS, ours, 8.0).times(REDIS);
    fill("Fill, 784 B rows", rows).target(target(FERROW)).target(target(LOAD))
}

/// Fills a Redis that is to be read.
pub(super) fn filled_redis(rows: Rows) -> Result<RedisServer> {
    let server = RedisServer::start()?;
    timed(Sink::Redis(server.socket.clone()), rows).map(|_| server)
}

pub(super) fn filler() -> Result<()> {
    let (sink, rows): (Sink, Rows) = hear()?;
    let (array, layout, ids) =
        (rows.array()?, rows.layout()?, Vec::from_iter(0..rows.count as u64));
    let batches = || ids.chunks(BATCH_ROWS).zip(array.chunks(BATCH_ROWS * rows.row_bytes));
    let mut out = buffer(BATCH_ROWS * rows.row_bytes)?;
    let mut check = |gather: &mut Gather<'_>| {
        batches().try_for_each(|(ids, due)| {
            gather(ids, &mut out[..due.len()])?;
            rows.check(ids, &out[..due.len()])
        })
    };
    rows.recycle_memory()?;
    let start = Instant::now();
    let elapsed;
    match &sink {
        Sink::Puts(address) | Sink::Load(address) => {
            let client = server::connect(address)?;
            if let Sink::Puts(_) = sink {
                let (cache, _) = client.create(NAME, CacheOptions::new())?;
                batches()
                    .try_for_each(|(ids, bytes)| cache.put_rows(ids, &layout, bytes).map(drop))?;
            } else {
                let mut loader = client.load(NAME)?;
                batches().try_for_each(|(ids, bytes)| {
                    loader.push_rows(&layout, ids.len() as u64, bytes)
                })?;
                loader.finish()?;
            }
            elapsed = start.elapsed();
            let mut cache = client.open(NAME)?;
            check(&mut |ids, out| Ok(cache.gather(ids, out).map(drop)?))?;
        }
        Sink::Redis(socket) => {
            let mut redis = Redis::connect(socket)?;
            batches().try_for_each(|(ids, bytes)| redis.mset(ids, bytes))?;
            elapsed = start.elapsed();
            check(&mut |ids, out| redis.mget(ids, out))?;
        }
        Sink::SharedMemory { has_huge_pages } => {
            let mut segment = SegmentWriter::create(Segment::START + array.len())?;
            for part in array.chunks(HUGE_PAGE_BYTES / 8) {
                let end = segment.end() + part.len();
                if *has_huge_pages && end > segment.preallocator().committed() {
                    segment.preallocator().commit(end.next_multiple_of(HUGE_PAGE_BYTES))?;
                }
                segment.append(part);
            }
            elapsed = start.elapsed();
            ensure!(
                segment.reader().get(Segment::START, array.len()) == Some(&array),
                "wrong bytes"
            );
        }
    }
    tell(&elapsed.as_secs_f64())
}

pub(super) fn too_small(name: &str, rows: Rows) -> Work {
    const HITS: Metric = Metric::new("% hits, worst epoch");
    let measure = move || {
        let memory_bytes = Some((rows.count * (rows.row_bytes + 64)) as u64 * 2 / 5);
        let server = Running::start(&Settings { memory_bytes, ..Settings::default() })?;
        let computed: Vec<usize> = Child::role("trainer", &(&server.local, rows, 4))?.result()?;
        let most = computed[1..].iter().max().context("there was no later epoch")?;
        Ok(Sample::new().with(HITS, 100.0 * (1.0 - *most as f64 / rows.count as f64)))
    };
    Work::new(name)
        .note("No spill. The budget is 40% of the rows with 64 B more each. Four shuffled epochs.")
        .contender(FERROW, measure)
        .target(Target::at_least(HITS, FERROW, 39.0))
        .at_most_rounds(3)
}

pub(super) fn many_clients(rows: Rows, clients: usize) -> Work {
    const OVERHEAD: Metric = Metric::new("overhead B/row");
    const COMPUTED: Metric = Metric::new("computations a row");
    let measure = move || {
        let server = Running::start(&Settings::default())?;
        let start = |share| Child::role("sharer", &(&server.local, rows, share, clients));
        let mut sharers = (0..clients).map(start).collect::<Result<Vec<_>>>()?;
        sharers.iter_mut().try_for_each(Child::hear::<()>)?;
        sharers.iter_mut().try_for_each(|sharer| sharer.tell(&()))?;
        let computed = sharers.iter_mut().map(Child::hear::<usize>).sum::<Result<usize>>()?;
        let info = server::connect(&server.local)?.stat(NAME)?;
        ensure!((info.rows, info.clients) == (rows.count as u64, clients as u64), "{info:?}");
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id()))?;
        let private = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB"));
        let overhead = info.memory_bytes - info.data_bytes
            + private.context("no RssAnon")?.parse::<u64>()? * 1024;
        let each = |total: f64| total / rows.count as f64;
        Ok(Sample::new()
            .with(OVERHEAD, each(overhead as f64))
            .with(COMPUTED, each(computed as f64)))
    };
    Work::new(format!("{} rows, {clients} clients", rows.count))
        .note("Each process claims, puts and checks its share of 64 B rows and its neighbour's.")
        .note("Overhead is the index, unused pages and the server's own heap, with all attached.")
        .contender(FERROW, measure)
        .target(Target::at_most(OVERHEAD, FERROW, 64.0))
        .at_most_rounds(1)
}

/// Reads `ids` through the cache, checks them, and says how many it had to compute.
fn read_through(cache: &mut ferrow_cache::Cache, rows: Rows, ids: &[u64]) -> Result<usize> {
    let (layout, mut computed) = (rows.layout()?, 0);
    for ids in ids.chunks(BATCH_ROWS) {
        let got = cache.get_or_compute(ids, |id| -> Result<Row, Error> {
            computed += 1;
            Row::new(&layout, &[&rows.row(id)])
        })?;
        ids.iter().zip(got).try_for_each(|(&id, row)| rows.check(&[id], row.bytes()))?;
    }
    Ok(computed)
}

pub(super) fn trainer() -> Result<()> {
    let (address, rows, epochs): (String, Rows, usize) = hear()?;
    let (mut cache, _) = server::connect(&address)?.create(NAME, CacheOptions::new())?;
    let computed = (0..epochs).map(|_| read_through(&mut cache, rows, &rows.shuffled()));
    tell(&computed.collect::<Result<Vec<_>>>()?)
}

pub(super) fn sharer() -> Result<()> {
    let (address, rows, share, shares): (String, Rows, usize, usize) = hear()?;
    let (mut cache, _) = server::connect(&address)?.create(NAME, CacheOptions::new())?;
    let ids = [share, (share + 1) % shares]
        .map(|first| (first as u64..rows.count as u64).step_by(shares));
    tell(&())?;
    hear::<()>()?;
    tell(&read_through(&mut cache, rows, &Vec::from_iter(ids.into_iter().flatten()))?)?;
    hear()
}
