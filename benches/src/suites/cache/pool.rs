//! Several servers as one: what fits, how fast remote rows come, and where rows are placed.

use std::hint::black_box;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferrow_cache::{Owner, Owners};
use ferrow_loader::{LocalOrder, Schedule};

use super::reader::{Source, Span};
use super::rows::Rows;
use super::server::{self, Running, Settings};
use super::{FERROW, LARGE_ROW, SMALL_ROW, SOCKET, filling, kept, peers, throughput};
use crate::{Child, Effort, Metric, Sample, Suite, Target, Work};

pub(in crate::suites) const SUITE: Suite = Suite { name: "pool", works, roles: super::SUITE.roles };

const ONE: &str = "Ferrow, one server";
const REDIS: &str = "Redis MGET";

fn works(effort: Effort) -> Vec<Work> {
    let warm = Span::Warm(Duration::from_millis(effort.pick(100, 400)));
    let small = Rows::filling(effort.pick(64 << 20, 256 << 20), SMALL_ROW);
    let large = Rows { count: effort.pick(512, 2048), row_bytes: LARGE_ROW };
    let redis = kept(move || filling::filled_redis(small));
    vec![
        room("Budgets of 1:2:4 that the rows fill to 90%, 784 B", Rows { count: 240_000, ..small }),
        room("Budgets of 1:2:4 that the rows fill to 90%, 147 KiB", Rows { count: 8192, ..large }),
        remote("Remote batches of 147 KiB rows", large, warm)
            .target(Target::at_least(Metric::BYTES, FERROW, 0.9).times(SOCKET)),
        remote("Remote batches of 784 B rows", small, warm)
            .note(peers::NOTE)
            .contender(REDIS, move || {
                throughput(&Source::Redis(redis()?.socket.clone()), small, warm)
            })
            .target(Target::at_least(Metric::ROWS, FERROW, 2.5).times(REDIS)),
        placement(64, 1_000_000),
        traffic(3, 60_000),
        traffic(512, 1_281_167),
        fabric(1, large, 2, warm),
        fabric(1, large, 16, warm),
        fabric(1, large, 256, warm),
        fabric(3, large, 256, warm),
    ]
}

/// Servers, and the list of their addresses.
fn start(settings: impl IntoIterator<Item = Settings>) -> Result<(Vec<Running>, String)> {
    let servers = settings.into_iter().map(|it| Running::start(&it)).collect::<Result<Vec<_>>>()?;
    let list = Vec::from_iter(servers.iter().map(|server| &*server.network)).join(",");
    Ok((servers, list))
}

/// The list of a pool that the first turn loads.
fn loaded(count: usize, rows: Rows, is_on_fabric: bool) -> impl Fn() -> Result<String> {
    let pool = kept(move || {
        let (servers, list) =
            start((0..count).map(|_| Settings { is_on_fabric, ..Settings::default() }))?;
        server::load_into(&list, rows).map(|_| (servers, list))
    });
    move || Ok(pool()?.1.clone())
}

fn room(name: &str, rows: Rows) -> Work {
    const HITS: Metric = Metric::new("% hits, worst epoch");
    let measure = move || {
        let budgets = [1, 2, 4].map(|parts| Some(rows.bytes() as u64 * 10 / 9 * parts / 7));
        let (_servers, list) =
            start(budgets.map(|memory_bytes| Settings { memory_bytes, ..Settings::default() }))?;
        let computed: Vec<usize> = Child::role("trainer", &(list, rows, 3))?.result()?;
        let most = computed[1..].iter().max().context("there was no later epoch")?;
        Ok(Sample::new().with(HITS, 100.0 * (1.0 - *most as f64 / rows.count as f64)))
    };
    Work::new(name)
        .note("No spill. The second and third shuffled epochs.")
        .contender(FERROW, measure)
        .target(Target::at_least(HITS, FERROW, 100.0))
        .at_most_rounds(3)
}

fn remote(name: &str, rows: Rows, span: Span) -> Work {
    let (three, one) = (loaded(3, rows, false), loaded(1, rows, false));
    Work::new(name)
        .note("Three servers over TCP on loopback, none of them local. 256 rows a batch, no prefetch.")
        .note("The bare socket has one server, which writes from its array.")
        .contender(FERROW, move || throughput(&Source::Cache(three()?), rows, span))
        .contender(ONE, move || throughput(&Source::Cache(one()?), rows, span))
        .contender(SOCKET, move || {
            let mut server = Child::role("bare-socket", &rows)?;
            throughput(&Source::Socket(server.hear()?), rows, span)
        })
}

fn fabric(servers: usize, rows: Rows, rows_a_call: usize, span: Span) -> Work {
    let list = Rc::new(loaded(servers, rows, true));
    let turn = |lands| {
        let list = list.clone();
        move || throughput(&Source::Fabric { list: list()?, rows_a_call, lands }, rows, span)
    };
    let (kib, from) = (rows.row_bytes >> 10, if servers == 1 { "one server" } else { "a pool" });
    Work::new(format!("Over ofi+tcp from {from}, {rows_a_call} rows of {kib} KiB a batch"))
        .note("The transport itself pulls a message of 128 KiB and more by an RMA read.")
        .contender("RMA writes", turn(true))
        .contender("messages", turn(false))
}

fn placement(servers: usize, rows: u64) -> Work {
    const TIME: Metric = Metric::new("ns/row");
    const SPREAD: Metric = Metric::new("% off the mean, worst");
    let measure = move || {
        let owners = Owners::new(&Vec::from_iter((0..servers).map(|_| fastrand::u64(..))));
        let (mut owned, start) = (vec![0u64; servers], Instant::now());
        (0..rows).for_each(|id| owned[owners.of(black_box(id))] += 1);
        let (seconds, mean) = (start.elapsed().as_secs_f64(), rows as f64 / servers as f64);
        let worst = owned.iter().map(|&it| (it as f64 / mean - 1.0).abs()).fold(0.0, f64::max);
        Ok(Sample::new().with(TIME, seconds * 1e9 / rows as f64).with(SPREAD, 100.0 * worst))
    };
    Work::new(format!("Placing {rows} rows on {servers} simulated servers"))
        .note("Each round draws new identities.")
        .contender(FERROW, measure)
        .target(Target::at_most(TIME, FERROW, 100.0))
        .target(Target::at_most(SPREAD, FERROW, 5.0))
}

/// Follows the first rank of every node through one epoch, with the loader's own orders.
fn traffic(nodes: u64, rows: u64) -> Work {
    const REMOTE: Metric = Metric::new("% of rows from other nodes");
    const RANKS_PER_NODE: u64 = 8;
    let measure = move |is_local: bool| {
        let members = Vec::from_iter((0..nodes).map(|_| Owner::new(fastrand::u64(..), 1)));
        let (owners, ranks) = (Owners::weighted(&members), nodes * RANKS_PER_NODE);
        let home = |rank| (rank / RANKS_PER_NODE) as usize;
        let homes = Vec::from_iter((0..ranks).map(|rank| Some(members[home(rank)].identity)));
        let (order, seed) = (LocalOrder::new(0..rows, &members, &homes), fastrand::u64(..));
        let (mut remote, turns) = (0, rows / ranks);
        for rank in (0..ranks).step_by(RANKS_PER_NODE as usize) {
            let usual = Schedule {
                rows,
                shuffle: true,
                seed,
                epoch: 0,
                start: 0,
                rank,
                ranks,
                chosen: None,
            };
            let read = if is_local { order.apply(&usual) } else { usual }.rows(0..turns);
            remote += read.into_iter().filter(|&id| owners.of(id) != home(rank)).count();
        }
        Ok(Sample::new().with(REMOTE, 100.0 * remote as f64 / (turns * nodes) as f64))
    };
    Work::new(format!("Traffic of an epoch of {rows} rows on {nodes} simulated nodes"))
        .note(
            "Eight ranks a node, of which the first is followed. Each round draws new identities.",
        )
        .contender("local order", move || measure(true))
        .contender("usual order", move || measure(false))
        .target(Target::at_most(REMOTE, "local order", 10.0))
        .at_most_rounds(3)
}
