//! The C interface against the same calls in Rust.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use crate::compiler::Library;
use crate::suites::messaging::compiled::Peer;
use crate::suites::messaging::job::Job;
use crate::suites::messaging::ours::{self, Api, Link};
use crate::{Effort, Metric, Target, Work};

const PREFIX: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/c");
const LIBRARY: Library = Library {
    flag: concat!(env!("CARGO_MANIFEST_DIR"), "/../target/c/lib/libferrow.a"),
    header: "stdio.h",
    package: "build-essential",
};
const SOURCE: &str = concat!(
    include_str!("../../../../crates/ferrow-c/include/ferrow.h"),
    include_str!("c/ferrow.c")
);

pub(super) fn works(effort: Effort) -> Vec<Work> {
    let [round_trip, small, _] = Job::all(effort);
    let work = |name, job| {
        let mut in_c = Peer::new(SOURCE).linking(LIBRARY).contender(job);
        Work::new(name)
            .contender("C", move || {
                install();
                in_c()
            })
            .contender("Rust", ours::contender(Link::Tcp, job, Api::Blocking))
    };
    vec![
        work("C: round trip, 64 B, TCP", round_trip)
            .target(Target::at_most(Metric::LATENCY, "C", 1.05).times("Rust")),
        work("C: stream, 64 B, TCP", small)
            .target(Target::at_least(Metric::MESSAGES, "C", 0.95).times("Rust")),
    ]
}

/// If it fails, so does the linker, and both say why.
fn install() {
    static DONE: OnceLock<()> = OnceLock::new();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/ferrow-c/install.sh");
    DONE.get_or_init(|| _ = Command::new(script).arg(PREFIX).status());
}
