//! What a process holds after each round, and whether that keeps growing.

use std::fs;

use anyhow::{Context, Result};
use procfs_core::FromRead;
use procfs_core::process::Status;

/// Two for each quarter of the run.
pub(super) const FEWEST_SAMPLES: usize = 8;

/// What is measured, and how far it may rise. Allocators and pools creep towards their peak.
const GAUGES: [(&str, u64); 4] =
    [("memory in KiB", 4 << 10), ("mappings", 16), ("descriptors", 0), ("threads", 0)];

pub(super) struct Sampler {
    name: &'static str,
    process: u32,
    samples: [Vec<u64>; GAUGES.len()],
}

impl Sampler {
    pub(super) fn new(name: &'static str, process: u32) -> Self {
        Self { name, process, samples: Default::default() }
    }

    pub(super) fn sample(&mut self) -> Result<()> {
        let path = |file| format!("/proc/{}/{file}", self.process);
        let status = Status::from_file(path("status"))?;
        let memory =
            [status.rssanon, status.rssshmem, status.vmswap].into_iter().sum::<Option<u64>>();
        let values = [
            memory.with_context(|| format!("the {} has died", self.name))?,
            fs::read_to_string(path("maps"))?.lines().count() as u64,
            fs::read_dir(path("fd"))?.count() as u64,
            status.threads,
        ];
        self.samples.iter_mut().zip(values).for_each(|(samples, value)| samples.push(value));
        Ok(())
    }
}

/// Prints the range of each gauge in each quarter of the run, and names those that grow.
pub(super) fn report(samplers: &[Sampler]) -> Vec<String> {
    let mut grown = Vec::new();
    println!(
        "{:28}{}",
        "least to most in quarter",
        String::from_iter((1..=4).map(|it| format!("{it:>16}")))
    );
    for sampler in samplers {
        for ((gauge, slack), samples) in GAUGES.into_iter().zip(&sampler.samples) {
            let (name, ranges) = (format!("{}'s {gauge}", sampler.name), quarters(samples));
            let cells = ranges.map(|(least, most)| format!("{:>16}", format!("{least}-{most}")));
            println!("{name:28}{}", cells.concat());
            grown.extend(grows(ranges, slack).then_some(name));
        }
    }
    grown
}

fn quarters(samples: &[u64]) -> [(u64, u64); 4] {
    [0, 1, 2, 3].map(|quarter| {
        let part = &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
        part.iter().fold((u64::MAX, 0), |(least, most), &it| (least.min(it), most.max(it)))
    })
}

/// The first quarter is for warming up. A leak lifts even the lowest of the last quarter over the
/// highest of the second, which something that only lingers does not.
fn grows([_, (_, early_most), _, (late_least, _)]: [(u64, u64); 4], slack: u64) -> bool {
    late_least > early_most + slack
}

#[test]
fn a_slow_leak_under_noise_is_growth_and_warming_up_or_a_late_spike_is_not() {
    let judge = |gauge: fn(u64) -> u64| grows(quarters(&Vec::from_iter((0..400).map(gauge))), 0);
    assert!(judge(|round| round / 20 + round % 3));
    assert!(!judge(|round| round.min(90) + round % 3));
    assert!(!judge(|round| if round > 390 { 50 } else { 5 }));
}
