//! Every size of message, and many senders at once, so that no cliff hides between the headlines.

mod fan_in;

use std::time::Duration;

use anyhow::Result;

use super::messaging::job::{Job, Test};
use super::messaging::ours::{self, Api, Link};
use super::{shm, socket};
use crate::{Effort, Metric, Sample, Suite, Work};

pub(crate) const SUITE: Suite = Suite {
    name: "sweep",
    works,
    roles: &[("perf", ours::perf), ("receiver", fan_in::receiver), ("sender", fan_in::sender)],
};

/// Powers of two: 8 B to 64 MiB.
const SIZES: &[u32] = &[3, 6, 9, 12, 14, 16, 18, 20, 22, 24, 26];
const QUICK_SIZES: &[u32] = &[3, 14, 26];

fn works(effort: Effort) -> Vec<Work> {
    let mut works = Vec::new();
    for link in [Link::Tcp, Link::Shm] {
        for test in [Test::Stream, Test::Latency] {
            let duration = Duration::from_millis(effort.pick(50, 200));
            let jobs = effort.pick(QUICK_SIZES, SIZES).iter();
            works.extend(jobs.map(|power| point(link, Job { test, size: 1 << power, duration })));
        }
    }
    works.extend(fan_in::works(effort));
    works.into_iter().map(|work| work.at_most_rounds(effort.pick(1, usize::MAX))).collect()
}

fn point(link: Link, job: Job) -> Work {
    let medium = if link == Link::Tcp { "TCP" } else { "Shared memory" };
    let curve =
        format!("{medium} {}", if job.test == Test::Stream { "stream" } else { "round trip" });
    let work = Work::new(format!("{curve}, {}", crate::plot::bytes(job.size)))
        .plotted(curve, job.size)
        .contender("Ferrow polled", weighed(job, ours::contender(link, job, Api::Polled)));
    let peers = match link {
        Link::Tcp => [("bare socket", socket::BARE.spinning()), ("ZeroMQ", socket::LIBZMQ)],
        _ => [("bare ring", shm::RING), ("libfabric", shm::FABRIC)],
    };
    let add = |work: Work, (name, peer): (&str, super::messaging::compiled::Peer)| {
        work.contender(name, weighed(job, peer.contender(job)))
    };
    peers.into_iter().fold(work, add)
}

/// One figure of the same kind at every size: bytes a second, or the median round trip.
fn weighed(job: Job, mut turn: impl FnMut() -> Result<Sample>) -> impl FnMut() -> Result<Sample> {
    move || {
        let (metric, value) = turn()?.0.swap_remove(0);
        Ok(if metric == Metric::MESSAGES {
            Sample::new().with(Metric::BYTES, value * job.size as f64)
        } else {
            Sample::new().with(metric, value)
        })
    }
}
