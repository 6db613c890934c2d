//! The cache against an array, a bare socket, a plain file, Redis and LMDB.

mod bare_socket;
mod disk;
mod filling;
mod peers;
pub(super) mod pool;
mod reader;
mod rows;
mod server;

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

pub(super) use self::peers::RedisServer;
use self::reader::{Source, Span};
use self::rows::Rows;
use self::server::{Running, Settings};
use crate::{Child, Effort, Metric, Sample, Suite, Target, Work};

pub(super) const SUITE: Suite = Suite {
    name: "cache",
    works,
    roles: &[
        ("server", server::serve),
        ("loader", server::load),
        ("filler", filling::filler),
        ("trainer", filling::trainer),
        ("sharer", filling::sharer),
        ("reader", reader::read),
        ("bare-socket", bare_socket::serve),
    ],
};

const FERROW: &str = "Ferrow";
const ARRAY: &str = "plain array";
const SOCKET: &str = "bare socket";
const ARRAY_NOTE: &str = "Arrays are private, already faulted in, and ask for huge pages.";

/// An image of 28×28 bytes, and one of 224×224×3.
pub(super) const SMALL_ROW: usize = 784;
pub(super) const LARGE_ROW: usize = 150_528;

fn works(effort: Effort) -> Vec<Work> {
    let duration = Duration::from_millis(effort.pick(100, 400));
    let (warm, on_disk) = (Span::Warm(duration), effort.pick(256 << 20, 2 << 30));
    let small = Rows::filling(effort.pick(64 << 20, 256 << 20), SMALL_ROW);
    let fashion = Rows { count: 60_000, row_bytes: SMALL_ROW };
    let large = Rows { count: effort.pick(512, 2048), row_bytes: LARGE_ROW };
    let at_least = |metric, bound| Target::at_least(metric, FERROW, bound);
    vec![
        with_peers(local("Shuffled batches of 784 B rows", small, warm), small, duration)
            .target(at_least(Metric::ROWS, 1.0).times(ARRAY)),
        local("Shuffled batches of 784 B rows, as many as Fashion-MNIST has", fashion, warm)
            .target(at_least(Metric::ROWS, 1.0).times(ARRAY)),
        with_peers(local("Shuffled batches of 147 KiB rows", large, warm), large, duration)
            .target(at_least(Metric::ROWS, 0.9).times(ARRAY)),
        local("A fresh reader's first epoch, 784 B rows", small, Span::FirstEpoch),
        local("A fresh reader's first epoch, 147 KiB rows", large, Span::FirstEpoch),
        two_readers(small, warm),
        remote("Batches of 147 KiB rows over TCP", large, warm)
            .target(at_least(Metric::BYTES, 0.7).times(SOCKET)),
        remote("Batches of 784 B rows over TCP", small, warm),
        memory(Rows::filling(effort.pick(256 << 20, 1 << 30), SMALL_ROW)),
        scale(effort.pick(100_000, 1_000_000), warm),
        filling::large_rows(large),
        filling::small_rows(small),
        disk::spilled_reads("Shuffled reads of spilled rows, 784 B", small, warm),
        disk::spilled_reads("Shuffled reads of spilled rows, 147 KiB", large, warm),
        filling::too_small("Room for 40% of the rows, 784 B", fashion),
        filling::too_small("Room for 40% of the rows, 147 KiB", large),
        filling::many_clients(
            Rows { count: effort.pick(1_000_000, 10_000_000), row_bytes: 64 },
            effort.pick(32, 256),
        ),
        disk::restart("Warm restart, 784 B rows", Rows::filling(on_disk, SMALL_ROW)),
        disk::restart("Warm restart, 147 KiB rows", Rows::filling(on_disk, LARGE_ROW)),
    ]
}

/// What the first turn makes, and later ones keep.
fn kept<T>(make: impl Fn() -> Result<T>) -> impl Fn() -> Result<Rc<T>> {
    let made = OnceCell::new();
    move || match made.get() {
        Some(value) => Ok(Rc::clone(value)),
        None => make().map(|value| made.get_or_init(|| Rc::new(value)).clone()),
    }
}

fn cache(rows: Rows, address: fn(&Running) -> &String) -> impl Fn() -> Result<Source> {
    let server = kept(move || Running::loaded(rows));
    move || Ok(Source::Cache(address(&*server()?).clone()))
}

fn throughput(source: &Source, rows: Rows, span: Span) -> Result<Sample> {
    Ok(throughput_sample(reader::run(1, source, rows, span)?.0, rows))
}

fn throughput_sample(rate: f64, rows: Rows) -> Sample {
    Sample::new().with(Metric::ROWS, rate).with(Metric::BYTES, rate * rows.row_bytes as f64)
}

fn with_peers(work: Work, rows: Rows, duration: Duration) -> Work {
    let redis = kept(move || filling::filled_redis(rows));
    work.note(peers::NOTE)
        .contender("LMDB", move || Ok(throughput_sample(peers::lmdb(rows, duration)?[1], rows)))
        .contender("Redis MGET", move || {
            throughput(&Source::Redis(redis()?.socket.clone()), rows, Span::Warm(duration))
        })
}

fn local(name: &str, rows: Rows, span: Span) -> Work {
    let source = cache(rows, |server| &server.local);
    Work::new(name)
        .note(format!("{} rows, 256 a batch. {ARRAY_NOTE}", rows.count))
        .contender(FERROW, move || throughput(&source()?, rows, span))
        .contender(ARRAY, move || throughput(&Source::Array, rows, span))
        .contender("prefetched array", move || throughput(&Source::PrefetchedArray, rows, span))
}

fn two_readers(rows: Rows, span: Span) -> Work {
    const GAIN: Metric = Metric::new("gain");
    let gain = move |source: Source| {
        let one = reader::run(1, &source, rows, span)?.0;
        let two = reader::run(2, &source, rows, span)?.0;
        Ok(Sample::new().with(GAIN, two / one).with(Metric::ROWS, two))
    };
    let source = cache(rows, |server| &server.local);
    Work::new("Two readers against one, 784 B rows")
        .note(ARRAY_NOTE)
        .contender(FERROW, move || gain(source()?))
        .contender(ARRAY, move || gain(Source::Array))
        .target(Target::at_least(GAIN, FERROW, 0.9).times(ARRAY))
}

fn remote(name: &str, rows: Rows, span: Span) -> Work {
    let source = cache(rows, |server| &server.network);
    Work::new(name)
        .note("On loopback. The bare socket writes from its array, and reads into the batch.")
        .contender(FERROW, move || throughput(&source()?, rows, span))
        .contender(SOCKET, move || {
            let mut server = Child::role("bare-socket", &rows)?;
            throughput(&Source::Socket(server.hear()?), rows, span)
        })
}

fn memory(rows: Rows) -> Work {
    const COPIES: Metric = Metric::new("copies of the rows");
    let measure = move || {
        let server = Running::loaded(rows)?;
        let source = Source::Cache(server.local.clone());
        let (_, readers) = reader::run(4, &source, rows, Span::FirstEpoch)?;
        let processes = readers.iter().chain([&server.process]);
        let each = processes.map(|process| Ok(ferrow_os::proportional_memory(process.id())?));
        let held = each.sum::<Result<u64>>()? as f64;
        Ok(Sample::new().with(Metric::MEMORY, held).with(COPIES, held / rows.bytes() as f64))
    };
    Work::new("Summed PSS of the server and four readers")
        .note(format!("{} MiB of 784 B rows. Each reader has read them all.", rows.bytes() >> 20))
        .contender(FERROW, measure)
        .target(Target::at_most(COPIES, FERROW, 1.1))
        .at_most_rounds(3)
}

fn scale(fewer_rows: usize, span: Span) -> Work {
    const LOAD: Metric = Metric::new("load ns/row");
    const READ: Metric = Metric::new("read ns/row");
    let cost = move |count| {
        let rows = Rows { count, row_bytes: 64 };
        let server = Running::start(&Settings::default())?;
        let load_seconds = server.load(rows)?;
        let (rate, _) = reader::run(1, &Source::Cache(server.local.clone()), rows, span)?;
        Ok(Sample::new().with(LOAD, load_seconds * 1e9 / count as f64).with(READ, 1e9 / rate))
    };
    let [more, fewer] = [10 * fewer_rows, fewer_rows].map(|count| format!("{count} rows"));
    Work::new("Ten times as many rows of 64 B")
        .contender(&more, move || cost(10 * fewer_rows))
        .contender(&fewer, move || cost(fewer_rows))
        .target(Target::at_most(LOAD, &more, 2.0).times(&fewer))
        .target(Target::at_most(READ, &more, 2.0).times(&fewer))
}
