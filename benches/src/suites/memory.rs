//! Moving weights between two programs' own buffers: how fast, and in how much memory.
//!
//! Both sides use the blocking handles, and no process is pinned.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrow::{
    Access, ConnectOptions, Connection, Message, Region, RegionHandle, Transfer, Transports,
};
use serde::{Deserialize, Serialize};

use crate::{Child, Effort, Metric, Sample, Suite, Target, Work, hear, tell};

pub(crate) const SUITE: Suite =
    Suite { name: "memory", works, roles: &[("owner", owner), ("user", user)] };

const PIECE_BYTES: usize = 4 << 20;
/// As many pieces as a connection takes at once by default.
const PIECES_UNDER_WAY: usize = 2;
/// The first pass warms both sides up, and the others are timed.
const PASSES: u32 = 4;
/// What a process may hold besides the weights.
const SPARE_BYTES: usize = 32 << 20;
const OWNER_PEAK: Metric = Metric::new("owner's peak bytes");
const USER_PEAK: Metric = Metric::new("user's peak bytes");

const WHOLE: &str = "Ferrow, one call";
const PIECES: &str = "4 MiB pieces";
const COPIED: &str = "one call, then a copy";

/// How the weights get from one buffer to the other.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Way {
    ReadInto,
    /// Plain reads of this many bytes, each copied to its place.
    Read(usize),
    /// Writes from the user's region, of this many bytes each.
    WriteFrom(usize),
    /// One message, which the user asks for.
    ReceiveInto,
    /// The same, received plainly and then copied.
    Receive,
}

fn works(effort: Effort) -> Vec<Work> {
    let bytes = effort.pick(32 << 20, 256 << 20);
    let (mut works, most) = (Vec::new(), (bytes + SPARE_BYTES) as f64);
    for scheme in ["shm", "tcp", "ofi+tcp"] {
        let contender = |way| move || turn(scheme, way, bytes);
        let work = |what, whole, pieces| {
            Work::new(format!("{what}, {} MiB, {scheme}", bytes >> 20))
                .contender(WHOLE, contender(whole))
                .contender(PIECES, contender(pieces))
                .target(Target::at_least(Metric::BYTES, WHOLE, 0.95).times(PIECES))
                .target(Target::at_most(OWNER_PEAK, WHOLE, most))
                .target(Target::at_most(USER_PEAK, WHOLE, most))
        };
        works.extend([
            work("RMA read into my buffer", Way::ReadInto, Way::Read(PIECE_BYTES))
                .contender(COPIED, contender(Way::Read(bytes)))
                .note("two pieces are under way, and each is copied to its place"),
            work("RMA write from my buffer", Way::WriteFrom(bytes), Way::WriteFrom(PIECE_BYTES)),
            Work::new(format!("Message into my buffer, {} MiB, {scheme}", bytes >> 20))
                .contender(WHOLE, contender(Way::ReceiveInto))
                .contender(COPIED, contender(Way::Receive))
                .target(Target::at_most(USER_PEAK, WHOLE, most)),
        ]);
    }
    works
}

fn turn(scheme: &str, way: Way, bytes: usize) -> Result<Sample> {
    let directory = tempfile::tempdir()?;
    let address = match scheme {
        "shm" => format!("shm://{}/weights", directory.path().display()),
        _ => format!("{scheme}://127.0.0.1:0"),
    };
    let mut owner = Child::role("owner", &(address, way, bytes))?;
    let address: String = owner.hear()?;
    let sample: Sample = Child::role("user", &(address, way, bytes))?.result()?;
    Ok(sample.with(OWNER_PEAK, owner.result()?))
}

/// The weights, or as many bytes that are not.
fn buffer(bytes: usize, has_weights: bool) -> Vec<u8> {
    if has_weights { (0..bytes).map(weight).collect() } else { vec![0xff; bytes] }
}

fn weight(at: usize) -> u8 {
    (at % 251) as u8
}

fn check(weights: &[u8]) -> Result<()> {
    ensure!(weights.iter().copied().eq((0..weights.len()).map(weight)), "the bytes were changed");
    Ok(())
}

fn peak_bytes() -> Result<f64> {
    let usage = nix::sys::resource::getrusage(nix::sys::resource::UsageWho::RUSAGE_SELF)?;
    Ok(usage.max_rss() as f64 * 1024.0)
}

/// The role of the side whose region is registered.
fn owner() -> Result<()> {
    let (address, way, bytes): (String, Way, usize) = hear()?;
    let weights = buffer(bytes, !matches!(way, Way::WriteFrom(_)));
    let region = match way {
        Way::ReceiveInto | Way::Receive => Region::read_only(weights)?,
        _ => Region::from_owner(weights, Access::ReadWrite)?,
    };
    let endpoint = Transports::new().endpoint()?;
    endpoint.register(&region)?;
    tell(&endpoint.listen(&address.parse()?)?.to_string())?;
    let connection = endpoint.accept()?;
    connection.send(&region.handle().to_bytes())?;
    while connection.recv().is_ok() {
        let weights = region.read_only_bytes().context("the user should use RMA")?;
        connection.send(&Message::new(weights.clone()))?;
    }
    endpoint.deregister(&region)?;
    check(&region.into_bytes().ok().context("the region is still held")?)?;
    tell(&peak_bytes()?)
}

fn user() -> Result<()> {
    let (address, way, bytes): (String, Way, usize) = hear()?;
    let mut weights = buffer(bytes, matches!(way, Way::WriteFrom(_)));
    let connection =
        Transports::new().endpoint()?.connect(&address.parse()?, &ConnectOptions::default())?;
    let theirs = RegionHandle::from_bytes(connection.recv()?.payload())?;
    weights = pass(&connection, theirs, way, weights)?;
    let start = Instant::now();
    for _ in 1..PASSES {
        weights = pass(&connection, theirs, way, weights)?;
    }
    let rate = bytes as f64 / (start.elapsed() / (PASSES - 1)).as_secs_f64();
    connection.close(Duration::from_secs(60))?;
    check(&weights)?;
    tell(&Sample::new().with(Metric::BYTES, rate).with(USER_PEAK, peak_bytes()?))
}

/// Moves the weights once.
fn pass(
    connection: &Connection,
    theirs: RegionHandle,
    way: Way,
    mut weights: Vec<u8>,
) -> Result<Vec<u8>> {
    let bytes = weights.len();
    if matches!(way, Way::ReceiveInto | Way::Receive) {
        connection.send("next")?;
        let received = match way {
            Way::ReceiveInto => connection.recv_into(&mut weights)?.0,
            _ => connection.recv()?.copy_into(&mut weights)?,
        };
        ensure!(received == bytes, "only {received} bytes came");
        return Ok(weights);
    }
    if let Way::Read(step) = way {
        let read = |at| connection.transfer(&Transfer::read(theirs, at as u64, step));
        let mut reads = (0..bytes).step_by(step).map(read);
        let mut under_way: VecDeque<_> = reads.by_ref().take(PIECES_UNDER_WAY).collect();
        for place in weights.chunks_mut(step) {
            let piece = under_way.pop_front().context("a piece is missing")??.wait()?;
            under_way.extend(reads.next());
            place.copy_from_slice(&piece);
        }
        return Ok(weights);
    }
    let local = Region::from_owner(weights, Access::Read)?;
    let start = |transfer| connection.transfer(&transfer);
    let completions: Vec<_> = match way {
        Way::WriteFrom(step) => (0..bytes)
            .step_by(step)
            .map(|at| start(Transfer::write_from(theirs, at as u64, &local, at..at + step)))
            .collect(),
        _ => vec![start(Transfer::read_into(theirs, 0, &local, 0..bytes))],
    };
    completions.into_iter().try_for_each(|completion| completion?.wait().map(drop))?;
    local.into_owner().ok().context("the buffer is still held")
}
