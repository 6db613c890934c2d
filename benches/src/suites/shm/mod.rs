//! Shared memory: Ferrow against iceoryx2, libfabric and UCX, with bare memory as the limit.
//!
//! No process is pinned.

mod iceoryx2;
mod ucx;

use super::messaging::compiled::Peer;
use super::messaging::job::Job;
use super::messaging::ours::{self, Api, Link};
use crate::{Effort, Metric, Suite, Target, Work};

pub(crate) const SUITE: Suite = Suite { name: "shm", works, roles: &[("perf", ours::perf)] };

const LINE: Peer = Peer::new(include_str!("c/line.c")).spinning();
pub(super) const RING: Peer = Peer::new(include_str!("c/ring.c")).spinning();
pub(super) const FABRIC: Peer = super::fabric::bare::SHM;

const POLLED: &str = "Ferrow polled";
const ROUTED: &str = "Ferrow routed";
const ICEORYX2: &str = "iceoryx2";
const LIBFABRIC: &str = "libfabric";

fn works(effort: Effort) -> Vec<Work> {
    let [round_trip, small, large] = Job::all(effort);
    let no_slower = Target::at_most(Metric::LATENCY, POLLED, 1.0);
    vec![
        field("Round trip, 64 B", round_trip, &no_slower)
            .contender("bare cache line", LINE.contender(round_trip))
            .note("every round trip includes one clock read: UCX's of the cycle counter, the others' of CLOCK_MONOTONIC")
            .note("UCX's figures are twice the half round trips that it reports, over the last 2,048 of a run")
            .target(no_slower.clone().times(ICEORYX2))
            .target(no_slower.times(LIBFABRIC)),
        field("Stream, 64 B", small, &Target::at_least(Metric::MESSAGES, POLLED, 1.5))
            .contender("bare ring", RING.contender(small))
            .note("the bare ring publishes 32 KiB at a time")
            .note("UCX reads the cycle counter for each message, and the others a clock for each 1,024"),
        field("Stream, 1 MiB", large, &Target::at_least(Metric::BYTES, POLLED, 1.0))
            .contender("bare ring", RING.contender(large))
            .note("the bare ring and eager UCX copy in and out; cma and libfabric have the kernel copy once")
            .note("iceoryx2 copies in, and its receiver reads only the first byte of a timed message"),
        routed("Router, round trip, 64 B", round_trip)
            .target(Target::at_most(Metric::LATENCY, ROUTED, 1.05).times(POLLED)),
        routed("Router, stream, 64 B", small)
            .target(Target::at_least(Metric::MESSAGES, ROUTED, 0.95).times(POLLED)),
    ]
}

/// Ferrow and its peers, with `target` held against each way to run UCX.
fn field(name: &str, job: Job, target: &Target) -> Work {
    let work = Work::new(name)
        .contender(POLLED, ours::contender(Link::Shm, job, Api::Polled))
        .contender("Ferrow blocking", ours::contender(Link::Shm, job, Api::Blocking))
        .contender("Ferrow blocking, spin 0", ours::contender(Link::Shm, job, Api::Sleeping))
        .contender(ICEORYX2, iceoryx2::contender(job))
        .contender(LIBFABRIC, FABRIC.contender(job))
        .note("every peer spins; a blocking call of Ferrow's spins for 50 µs before it sleeps")
        .note("CPU is for one message, in both processes together");
    ucx::ways(job).into_iter().fold(work, |work, (name, ucx)| {
        work.contender(name, ucx.contender(job)).target(target.clone().times(name))
    })
}

fn routed(name: &str, job: Job) -> Work {
    Work::new(name)
        .contender(ROUTED, ours::contender(Link::RoutedShm, job, Api::Polled))
        .contender(POLLED, ours::contender(Link::Shm, job, Api::Polled))
        .note(
            "each side polls a router with a shared-memory route and an idle, listening TCP route",
        )
}
