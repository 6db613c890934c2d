//! Shared memory: Ferrow against iceoryx2, libfabric, UCX and Zenoh, with bare memory as the limit.
//!
//! Both sides of every contender are pinned.

mod executor;
mod iceoryx2;
mod readers;
mod ucx;

use std::time::Duration;

use super::messaging::compiled::Peer;
use super::messaging::job::{Job, Test};
use super::messaging::ours::{self, Api, Link};
use super::messaging::zenoh::Zenoh;
use crate::{Effort, Metric, Role, Suite, Target, Work, plot};

pub(crate) const SUITE: Suite = Suite { name: "shm", works, roles: ROLES };
const ROLES: &[Role] = &[
    ("perf", ours::perf),
    ("async", executor::side),
    ("writer", readers::writer),
    ("reader", readers::reader),
];

const LINE: Peer = Peer::new(include_str!("c/line.c")).spinning();
const SLOTS: Peer = Peer::new(include_str!("c/slots.c")).spinning();
pub(super) const RING: Peer = Peer::new(include_str!("c/ring.c")).spinning();
pub(super) const FABRIC: Peer = super::fabric::bare::SHM;

const POLLED: &str = "Ferrow polled";
const BLOCKING: &str = "Ferrow blocking";
const SLEEPING: &str = "Ferrow blocking, spin 0";
const ROUTED: &str = "Ferrow routed";
const ICEORYX2: &str = "iceoryx2";
const LIBFABRIC: &str = "libfabric";
const ZENOH: &str = "Zenoh";

const CPU_NOTE: &str = "CPU is for one message, in both processes together";
const SIZES: &[usize] = &[512, 4 << 10, 16 << 10, 64 << 10];

fn works(effort: Effort) -> Vec<Work> {
    // Turns are short, so that few of them see their cores moved.
    let job =
        |test, size| Job { test, size, duration: Duration::from_millis(effort.pick(50, 300)) };
    let (round_trip, small, large) =
        (job(Test::Latency, 64), job(Test::Stream, 64), job(Test::Stream, 1 << 20));
    let loans = [1 << 20, 16 << 20].map(|size| Job {
        duration: Duration::from_millis(effort.pick(100, 1000)),
        ..job(Test::Loans, size)
    });

    let mut works = vec![round_trips(round_trip)];
    let sizes = effort.pick(&SIZES[1..2], SIZES).iter();
    works.extend(sizes.map(|&size| round_trips(job(Test::Latency, size))));
    works.extend([small_stream(small), large_stream(large)]);
    works.extend(loans.map(loan_stream));
    works.extend(loans.map(readers::work));
    works.extend([
        one_core(round_trip),
        executor::work(round_trip),
        routed("Router, round trip, 64 B", round_trip)
            .target(Target::at_most(Metric::LATENCY, ROUTED, 1.05).times(POLLED)),
        routed("Router, stream, 64 B", small)
            .target(Target::at_least(Metric::MESSAGES, ROUTED, 0.95).times(POLLED)),
    ]);
    works
}

fn round_trips(job: Job) -> Work {
    let work = polled("Round trip", job);
    let (work, bound) = match job.size {
        64 => (
            with_peers(with_blocking(work, job), job)
                .contender("bare cache line", LINE.contender(job)),
            0.9,
        ),
        _ => (with_peers(work, job).contender("bare ring", RING.contender(job)), 1.0),
    };
    let peers = [ICEORYX2, LIBFABRIC, ZENOH].into_iter().chain(ucx::names(job));
    let work = work.note("every round trip is timed from one reading of the cycle counter to the next")
        .note("a peer that delivers in place reads the echo once, where the others copy it out")
        .note("UCX's figures are twice the half round trips that it reports, over the last 2,048 of a run")
        .target(Target::at_most(Metric::LATENCY, POLLED, bound).times_best(peers));
    if ucx::ways(job).iter().all(|(name, _)| *name != ucx::UNREAD) {
        return work;
    }
    work.note(
        "ucx_perftest never reads an active message of this size, so it has a target of its own",
    )
    .target(Target::at_most(Metric::LATENCY, POLLED, bound).times(ucx::UNREAD))
}

fn small_stream(job: Job) -> Work {
    with_peers(with_blocking(polled("Stream", job), job), job)
        .contender("bare ring", RING.contender(job))
        .note("the bare ring publishes 32 KiB at a time")
        .note("UCX reads the cycle counter for each message, and the others for each 1,024")
        .target(Target::at_least(Metric::MESSAGES, POLLED, 3.0).times_best(ucx::names(job)))
        .target(Target::at_least(Metric::MESSAGES, BLOCKING, 0.6).times(POLLED))
}

fn large_stream(job: Job) -> Work {
    with_peers(with_blocking(polled("Stream", job), job), job)
        .contender("bare ring", RING.contender(job))
        .note("the bare ring and eager UCX copy in and out; cma and libfabric have the kernel copy once")
        .note("iceoryx2 and Zenoh copy in, and their receivers read only the first byte of a timed message")
        .target(Target::at_least(Metric::BYTES, POLLED, 1.0).times_best(ucx::names(job)))
}

fn loan_stream(job: Job) -> Work {
    polled("Loans", job)
        .contender(BLOCKING, ours::contender(Link::Shm, job, Api::Blocking))
        .contender(ICEORYX2, iceoryx2::contender(job))
        .contender(ZENOH, Zenoh::within_machine(job).contender(job))
        .contender("bare slots", SLOTS.contender(job))
        .note("every sender fills a new loan with memset, and every receiver checks each byte in place")
        .note(CPU_NOTE)
        .target(Target::at_least(Metric::BYTES, POLLED, 1.0).times(ICEORYX2))
}

fn one_core(job: Job) -> Work {
    with_blocking(Work::new("Round trip on one core, 64 B").on_one_core(), job)
        .note(CPU_NOTE)
        .target(Target::at_most(Metric::LATENCY, BLOCKING, 1.2).times(SLEEPING))
}

fn routed(name: &str, job: Job) -> Work {
    Work::new(name)
        .pinned()
        .contender(ROUTED, ours::contender(Link::RoutedShm, job, Api::Polled))
        .contender(POLLED, ours::contender(Link::Shm, job, Api::Polled))
        .note(
            "each side polls a router with a shared-memory route and an idle, listening TCP route",
        )
}

fn polled(name: &str, job: Job) -> Work {
    Work::new(format!("{name}, {}", plot::bytes(job.size)))
        .pinned()
        .contender(POLLED, ours::contender(Link::Shm, job, Api::Polled))
}

fn with_blocking(work: Work, job: Job) -> Work {
    work.contender(BLOCKING, ours::contender(Link::Shm, job, Api::Blocking))
        .contender(SLEEPING, ours::contender(Link::Shm, job, Api::Sleeping))
        .note("a blocking call of Ferrow's spins for up to 50 µs before it sleeps")
}

fn with_peers(work: Work, job: Job) -> Work {
    let work = work
        .contender(ICEORYX2, iceoryx2::contender(job))
        .contender(LIBFABRIC, FABRIC.contender(job))
        .contender(ZENOH, Zenoh::within_machine(job).contender(job))
        .note("every peer spins but Zenoh, which cannot, and whose threads share their side's core")
        .note(CPU_NOTE);
    ucx::ways(job)
        .into_iter()
        .fold(work, |work, (name, ucx)| work.contender(name, ucx.contender(job)))
}
