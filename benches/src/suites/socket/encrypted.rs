//! Ferrow with a secret, against peers that encrypt and against those that do not.

use super::{BARE, LIBZMQ, SPINNING_SOCKET, ZEROMQ, ZMQ};
use crate::suites::messaging::compiled::Peer;
use crate::suites::messaging::job::Job;
use crate::suites::messaging::ours::{self, Api, Link};
use crate::suites::messaging::package::Package;
use crate::suites::messaging::zenoh::Zenoh;
use crate::{Effort, Metric, Target, Work};

const LIBZMQ_CURVE: Peer =
    Peer::new(concat!("#define CURVE\n", include_str!("c/zeromq.c"))).linking(ZMQ);
static LIBRUSTLS: Package = Package::new("rustls");

const ENCRYPTED: &str = "Ferrow encrypted";
const CURVE: &str = "ZeroMQ with CURVE";
const RUSTLS: &str = "rustls";
const ZENOH: &str = "Zenoh over TLS";

pub(super) fn works(effort: Effort) -> [Work; 3] {
    let [round_trip, small, large] = Job::all(effort);
    let messages = |bound| Target::at_least(Metric::MESSAGES, ENCRYPTED, bound);
    let bytes = |bound| Target::at_least(Metric::BYTES, ENCRYPTED, bound);
    [
        work("Encrypted round trip, 64 B", round_trip)
            .contender(RUSTLS, move || LIBRUSTLS.turn(&[], round_trip, false))
            .target(Target::at_most(Metric::LATENCY, ENCRYPTED, 1.15).times(SPINNING_SOCKET)),
        work("Encrypted stream, 64 B", small)
            .contender(ZEROMQ, LIBZMQ.contender(small))
            .target(messages(3.0).times(ZEROMQ))
            .target(messages(5.0).times(CURVE)),
        work("Encrypted stream, 1 MiB", large)
            .contender(RUSTLS, move || LIBRUSTLS.turn(&[], large, false))
            .target(bytes(0.55).times(SPINNING_SOCKET))
            .target(bytes(1.2).times(RUSTLS))
            .target(bytes(1.2).times(ZENOH)),
    ]
}

fn work(name: &str, job: Job) -> Work {
    Work::new(name)
        .contender(ENCRYPTED, ours::contender(Link::Encrypted, job, Api::Polled))
        .contender(SPINNING_SOCKET, BARE.spinning().contender(job))
        .contender(CURVE, LIBZMQ_CURVE.contender(job))
        .contender(ZENOH, Zenoh::OVER_TLS.contender(job))
        .note("Ferrow is polled; the bare socket and plain ZeroMQ do not encrypt")
}
