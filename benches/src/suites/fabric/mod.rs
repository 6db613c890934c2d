//! libfabric: Ferrow against its own tool and bare loops, on the same provider and endpoint type.
//!
//! Everything spins, and no process is pinned.

pub(super) mod bare;
mod crowd;
mod pingpong;
mod rma;

use super::messaging::job::Job;
use super::messaging::ours::{self, Api, Link, Provider};
use super::socket::idle;
use crate::{Effort, Metric, Role, Sample, Suite, Target, Work};

pub(crate) const SUITE: Suite = Suite { name: "fabric", works, roles: ROLES };
const ROLES: &[Role] = &[
    ("perf", ours::perf),
    ("idle", idle::side),
    ("echo", crowd::echo),
    ("caller", crowd::caller),
    ("target", rma::target),
    ("initiator", rma::initiator),
];

const FERROW: &str = "Ferrow";
const SPINNING: &str = "Ferrow, +spin";
const BARE: &str = "bare libfabric";
const PINGPONG: &str = "fi_pingpong";
/// All that `fi_pingpong` reports.
const MEAN: Metric = Metric::new("mean µs");
const CROWDED: &str = "Ferrow, among 1,000";
const ALONE: &str = "Ferrow, alone";

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Send,
    Read,
    Write,
}

fn works(effort: Effort) -> Vec<Work> {
    let [round_trip, small, large] = Job::all(effort);
    let mut works = vec![
        round_trips(Provider::Tcp, round_trip, 1.15),
        round_trips(Provider::TcpRdm, round_trip, 1.15),
        round_trips(Provider::Shm, round_trip, 1.2),
        stream("Stream, 64 B", Provider::Tcp, Operation::Send, small)
            .note("the bare loop injects each message")
            .target(Target::at_least(Metric::MESSAGES, FERROW, 10.0).times(BARE)),
    ];
    for (name, operation) in [
        ("Stream, 1 MiB", Operation::Send),
        ("RMA read, 1 MiB", Operation::Read),
        ("RMA write, 1 MiB", Operation::Write),
    ] {
        works.extend([Provider::Tcp, Provider::Shm].map(|provider| {
            stream(name, provider, operation, large)
                .note(
                    "the bare loop receives into one buffer again and again; Ferrow hands each out",
                )
                .target(Target::at_least(Metric::BYTES, FERROW, 0.95).times(BARE))
        }));
    }
    let tcp = || Provider::Tcp.address();
    let idle = Work::new("1,000 idle connections, tcp")
        .contender(FERROW, move || idle::turn(&tcp(), idle::CONNECTIONS))
        .note("each has carried a message both ways, and then 10 s of default heartbeats")
        .note("memory is the growth of the resident set, with the loading of libfabric")
        .at_most_rounds(2);
    let limits = [(idle::CPU, 1.0), (idle::MEMORY, 64.0 * 1024.0), (idle::DESCRIPTORS, 2.0)];
    let targets = limits
        .into_iter()
        .flat_map(|(sides, most)| sides.map(|it| Target::at_most(it, FERROW, most)));
    works.push(targets.fold(idle, Work::target));
    works.push(
        Work::new("Round trip among idle connections, 64 B, tcp")
            .contender(CROWDED, move || crowd::turn(&tcp(), idle::CONNECTIONS))
            .contender(ALONE, move || crowd::turn(&tcp(), 0))
            .target(Target::at_most(MEAN, CROWDED, 1.1).times(ALONE))
            .at_most_rounds(3),
    );
    works
}

fn round_trips(provider: Provider, job: Job, bound: f64) -> Work {
    let ours = |link| {
        move || {
            let figures = ours::figures(link, job, Api::Polled)?;
            let mean = 1e6 / figures.messages_per_second;
            Ok::<Sample, _>(job.sample(figures, true).with(MEAN, mean))
        }
    };
    let work = Work::new(format!("Round trip, 64 B, {}", provider.name()))
        .contender(FERROW, ours(Link::Fabric(provider)))
        .contender(PINGPONG, move || pingpong::turn(provider, job))
        .note("Ferrow's mean includes reading the clock and checking each echo; fi_pingpong does neither")
        .target(Target::at_most(MEAN, FERROW, bound).times(PINGPONG));
    if provider == Provider::Shm {
        return work;
    }
    work.contender(SPINNING, ours(Link::SpinningFabric(provider)))
        .note("with +spin Ferrow's queues have no descriptors to sleep on, as fi_pingpong's have none")
        .target(Target::at_most(MEAN, SPINNING, 1.05).times(PINGPONG))
}

fn stream(name: &str, provider: Provider, operation: Operation, job: Job) -> Work {
    let work = Work::new(format!("{name}, {}", provider.name()));
    if operation == Operation::Send {
        let bare = if provider == Provider::Shm { bare::SHM } else { bare::TCP };
        return work
            .contender(FERROW, ours::contender(Link::Fabric(provider), job, Api::Polled))
            .contender(BARE, bare.contender(job));
    }
    let writes = operation == Operation::Write;
    work.contender(FERROW, move || rma::turn(provider, writes, job))
        .contender(BARE, bare::rma(provider, writes, job))
        .note("four transfers are under way, and a write completes on delivery")
}
