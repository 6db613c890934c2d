//! `Cache.get_batch`, and what else gives Python a shuffled batch as one array.

use std::env;

use anyhow::Result;
use serde::Serialize;

use super::{Kept, interpreter, require, script, script_in};
use crate::suites::cache::{LARGE_ROW, RedisServer, SMALL_ROW};
use crate::{Child, Effort, Metric, Sample, Target, Work};

const FERROW: &str = "Ferrow";
const FERROW_INTO: &str = "Ferrow, out=";
const TAKE: &str = "numpy.take";
const TAKE_INTO: &str = "numpy.take, out=";
const LMDB: &str = "LMDB";
const REDIS: &str = "Redis MGET";
const MINDSPORE: &str = "MindSpore's cache";

const NOTE: &str = "NumPy's array is private, faulted in, and asks for huge pages; with out= it \
    clips, since checking the ids would make it copy twice. LMDB: in the same process, integer \
    keys, one transaction, no copy but the last. Redis: a unix socket, hiredis, no persistence. \
    MindSpore's cache can be read only through its pipeline, whose cost is included.";
const INSTALL_MINDSPORE: &str = "python3 -m venv ms && ms/bin/pip install mindspore && export \
    FERROW_MINDSPORE_PYTHON=$PWD/ms/bin/python";

#[derive(Clone, Copy, Serialize)]
struct Rows {
    count: usize,
    row_bytes: usize,
    /// How long a turn reads.
    seconds: f64,
}

pub(super) fn works(effort: Effort) -> Vec<Work> {
    let rows = |count, row_bytes| Rows { count, row_bytes, seconds: effort.pick(0.1, 0.4) };
    let fashion = rows(60_000, SMALL_ROW);
    let small = rows(effort.pick(64 << 20, 256 << 20) / SMALL_ROW, SMALL_ROW);
    let large = rows(effort.pick(512, 2048), LARGE_ROW);
    let times = |bound, peer| Target::at_least(Metric::ROWS, FERROW, bound).times(peer);
    vec![
        with_peers(local("get_batch, 784 B rows, as many as Fashion-MNIST has", fashion), fashion)
            .target(times(8.0, LMDB))
            .target(times(20.0, REDIS))
            .target(times(100.0, MINDSPORE)),
        local("get_batch, 784 B rows, more than the processor's caches hold", small),
        with_peers(local("get_batch, 147 KiB rows", large), large),
    ]
}

fn local(name: &str, rows: Rows) -> Work {
    let contenders = [
        (FERROW, "ferrow"),
        (TAKE, "take"),
        (FERROW_INTO, "ferrow_into"),
        (TAKE_INTO, "take_into"),
    ];
    let work = Work::new(name).note(format!("{} rows, 256 a batch, shuffled.", rows.count));
    (contenders.into_iter())
        .fold(work, |work, (name, source)| {
            work.contender(name, turns(rows, move || reader(source, rows, None)))
        })
        .target(Target::at_least(Metric::ROWS, FERROW, 0.9).times(TAKE))
        .target(Target::at_least(Metric::ROWS, FERROW_INTO, 0.9).times(TAKE_INTO))
}

fn with_peers(work: Work, rows: Rows) -> Work {
    let lmdb = move || {
        require(interpreter()?, "lmdb", "pip install lmdb")?;
        reader("lmdb", rows, None)
    };
    let mut server = None;
    let redis = move || {
        require(interpreter()?, "hiredis", "pip install 'redis[hiredis]'")?;
        reader("redis", rows, Some(server.insert(RedisServer::start()?)))
    };
    let mindspore = move || {
        let python = env::var_os("FERROW_MINDSPORE_PYTHON").unwrap_or("python3".into());
        require(&python, "mindspore", INSTALL_MINDSPORE)?;
        script_in(&python, "batches_mindspore.py", &rows)
    };
    work.note(NOTE)
        .contender(LMDB, turns(rows, lmdb))
        .contender(REDIS, turns(rows, redis))
        .contender(MINDSPORE, turns(rows, mindspore))
}

fn turns(rows: Rows, mut start: impl FnMut() -> Result<Child>) -> impl FnMut() -> Result<Sample> {
    let mut kept = Kept::default();
    move || {
        let rate = kept.ask("measure", &mut start)?;
        Ok(Sample::new().with(Metric::ROWS, rate).with(Metric::BYTES, rate * rows.row_bytes as f64))
    }
}

fn reader(source: &str, rows: Rows, redis: Option<&RedisServer>) -> Result<Child> {
    script("batches.py", &(source, rows, redis.map(|redis| &redis.socket)))
}
