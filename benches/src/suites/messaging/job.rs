//! The work that every contender does, and what it reports.

use std::time::Duration;

use serde::Deserialize;

use crate::{Effort, Metric, Sample};

/// Messages of one size, for a time.
#[derive(Clone, Copy)]
pub(crate) struct Job {
    pub(crate) test: Test,
    pub(crate) size: usize,
    pub(crate) duration: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Test {
    Latency,
    Stream,
    /// A stream of loans, whose every byte the sender writes and the receiver reads in place.
    Loans,
}

impl Test {
    /// As the peers' programs take it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Stream => "stream",
            Self::Loans => "loans",
        }
    }
}

/// What `ferrow perf connect --json` prints, and the C programs too.
#[derive(Deserialize)]
pub(crate) struct Figures {
    round_trip_us: Option<f64>,
    round_trip_p99_us: Option<f64>,
    pub(crate) messages_per_second: f64,
    cpu_us_per_message: Option<f64>,
}

impl Job {
    /// A round trip of 64 B, a stream of 64 B, and a stream of 1 MiB.
    pub(crate) fn all(effort: Effort) -> [Self; 3] {
        let duration = Duration::from_millis(effort.pick(120, 1000));
        [(Test::Latency, 64), (Test::Stream, 64), (Test::Stream, 1 << 20)]
            .map(|(test, size)| Self { test, size, duration })
    }

    pub(crate) fn is_small(&self) -> bool {
        self.size < 64 << 10
    }

    /// Small messages are counted, and large ones weighed.
    pub(super) fn rate(&self, messages_per_second: f64) -> Sample {
        if self.is_small() {
            Sample::new().with(Metric::MESSAGES, messages_per_second)
        } else {
            Sample::new().with(Metric::BYTES, messages_per_second * self.size as f64)
        }
    }

    /// The processor time of a contender that only spins says nothing, and is left out.
    pub(crate) fn sample(&self, figures: Figures, spins: bool) -> Sample {
        let sample = match figures.round_trip_us.zip(figures.round_trip_p99_us) {
            Some((median, p99)) => latency(median, p99),
            None => self.rate(figures.messages_per_second),
        };
        match figures.cpu_us_per_message {
            Some(cpu) if !spins => sample.with(Metric::CPU, cpu),
            _ => sample,
        }
    }
}

pub(super) fn latency(median_us: f64, p99_us: f64) -> Sample {
    Sample::new().with(Metric::LATENCY, median_us).with(Metric::P99, p99_us)
}
