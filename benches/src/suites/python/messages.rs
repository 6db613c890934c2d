//! Messages between two Python processes.

use super::{interpreter, require, script};
use crate::{Effort, Metric, Sample, Target, Work};

pub(super) fn works(effort: Effort) -> Vec<Work> {
    let seconds = effort.pick(0.2, 1.0);
    let work = |name, bytes: usize, metric: Metric, contenders: &[&'static str]| {
        contenders.iter().fold(Work::new(name), |work, &contender| {
            let metric = metric.clone();
            work.contender(contender, move || {
                if contender == "pyzmq" {
                    require(interpreter()?, "zmq", "pip install pyzmq")?;
                }
                Ok(Sample::new().with(
                    metric.clone(),
                    script("messages.py", &(contender, bytes, seconds))?.result()?,
                ))
            })
        })
    };
    vec![
        work("Messages: a round trip of 64 B, TCP", 64, Metric::LATENCY, &["Ferrow", "pyzmq"])
            .target(Target::at_most(Metric::LATENCY, "Ferrow", 0.4).times("pyzmq")),
        work("Messages: an array of 16 MiB", 16 << 20, Metric::BYTES, &["Ferrow", "pyzmq", "torch's Queue"])
            .note("One at a time, from private memory: over shm://, ipc:// without copies, and shared tensors.")
            .target(Target::at_least(Metric::BYTES, "Ferrow", 2.0).times("pyzmq"))
            .target(Target::at_least(Metric::BYTES, "Ferrow", 1.5).times("torch's Queue")),
    ]
}
