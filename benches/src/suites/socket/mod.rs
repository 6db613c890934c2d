//! TCP over loopback: Ferrow against ZeroMQ, NNG, Zenoh and UCX, with a bare socket as the limit.
//!
//! No process is pinned. Ferrow has no secret here, and then sends what it does with `plaintext`.

mod encrypted;
pub(super) mod idle;

use super::messaging::compiled::Peer;
use super::messaging::job::Job;
use super::messaging::ours::{self, Api, Link};
use super::messaging::ucx::Ucx;
use super::messaging::zenoh::Zenoh;
use crate::compiler::Library;
use crate::{Effort, Metric, Suite, Target, Work};

pub(crate) const SUITE: Suite =
    Suite { name: "socket", works, roles: &[("perf", ours::perf), ("idle", idle::side)] };

pub(super) const ZMQ: Library = Library { flag: "-lzmq", header: "zmq.h", package: "libzmq3-dev" };
const NNG: Library = Library { flag: "-lnng", header: "nng/nng.h", package: "libnng-dev" };

pub(super) const BARE: Peer = Peer::new(include_str!("c/bare.c"));
pub(super) const LIBZMQ: Peer = Peer::new(include_str!("c/zeromq.c")).linking(ZMQ);
const LIBNNG: Peer = Peer::new(include_str!("c/nng.c")).linking(NNG);

const POLLED: &str = "Ferrow polled";
const BLOCKING: &str = "Ferrow blocking";
const SLEEPING: &str = "Ferrow blocking, spin 0";
const SPINNING_SOCKET: &str = "bare socket, spinning";
const SLEEPING_SOCKET: &str = "bare socket, sleeping";
const ZEROMQ: &str = "ZeroMQ";
const UCX: &str = "UCX";

fn works(effort: Effort) -> Vec<Work> {
    let [round_trip, small, large] = Job::all(effort);
    let mut works = vec![
        spinning(Work::new("Round trip, 64 B, polled"), round_trip)
            .note("UCX's figures are twice the half round trips that it reports")
            .target(Target::at_most(Metric::LATENCY, POLLED, 1.15).times(SPINNING_SOCKET))
            .target(Target::at_most(Metric::LATENCY, POLLED, 1.0).times(UCX)),
        sleeping(Work::new("Round trip, 64 B, blocking"), round_trip)
            .target(Target::at_most(Metric::LATENCY, BLOCKING, 0.5).times(ZEROMQ)),
        sleeping(spinning(Work::new("Stream, 64 B"), small), small)
            .note("the bare socket gathers 64 KiB into each write")
            .target(Target::at_least(Metric::MESSAGES, POLLED, 2.0).times(ZEROMQ))
            .target(Target::at_least(Metric::MESSAGES, BLOCKING, 1.0).times(ZEROMQ)),
        sleeping(spinning(Work::new("Stream, 1 MiB"), large), large)
            .note("all send from the caller's buffer but NNG, which has no such call")
            .target(Target::at_least(Metric::BYTES, POLLED, 0.85).times(SPINNING_SOCKET))
            .target(Target::at_least(Metric::BYTES, BLOCKING, 0.85).times(SLEEPING_SOCKET)),
        idle::work("tcp://127.0.0.1:0").at_most_rounds(effort.pick(1, 3)),
    ];
    works.extend(encrypted::works(effort));
    works
}

fn spinning(work: Work, job: Job) -> Work {
    work.contender(POLLED, ours::contender(Link::Tcp, job, Api::Polled))
        .contender(SPINNING_SOCKET, BARE.spinning().contender(job))
        .contender(UCX, Ucx { settings: &[("UCX_TLS", "tcp")], interface: "tag" }.contender(job))
}

fn sleeping(work: Work, job: Job) -> Work {
    work.contender(BLOCKING, ours::contender(Link::Tcp, job, Api::Blocking))
        .contender(SLEEPING, ours::contender(Link::Tcp, job, Api::Sleeping))
        .contender(SLEEPING_SOCKET, BARE.contender(job))
        .contender(ZEROMQ, LIBZMQ.contender(job))
        .contender("NNG", LIBNNG.contender(job))
        .contender("Zenoh", Zenoh::OVER_TCP.contender(job))
        .note("a blocking call of Ferrow's spins for 50 µs before it sleeps; with spin 0 it sleeps at once, as the peers do")
        .note("CPU is for one message, in both processes together")
}
