//! What one turn of a contender measured.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Something measured, named with its unit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metric(pub(crate) Cow<'static, str>);

impl Metric {
    /// Rows a second.
    pub const ROWS: Self = Self::new("rows/s");
    /// Messages a second.
    pub const MESSAGES: Self = Self::new("messages/s");
    /// Bytes a second.
    pub const BYTES: Self = Self::new("bytes/s");
    /// The median latency, in microseconds.
    pub const LATENCY: Self = Self::new("median µs");
    /// The 99th percentile of latency, in microseconds.
    pub const P99: Self = Self::new("p99 µs");
    /// Processor time for each operation, in microseconds.
    pub const CPU: Self = Self::new("CPU µs");
    /// Memory held, in bytes.
    pub const MEMORY: Self = Self::new("bytes held");

    /// A metric of a suite's own, such as `"ns/row"`.
    pub const fn new(name: &'static str) -> Self {
        Self(Cow::Borrowed(name))
    }
}

/// The metrics of one turn.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample(pub(crate) Vec<(Metric, f64)>);

impl Sample {
    /// A sample with nothing in it yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// [`Metric::LATENCY`] and [`Metric::P99`] of `times`, which must not be empty.
    pub fn of_latencies(times: &[Duration]) -> Self {
        let micros: Vec<f64> = times.iter().map(|time| time.as_secs_f64() * 1e6).collect();
        Self::new()
            .with(Metric::LATENCY, quantile(&micros, 0.5))
            .with(Metric::P99, quantile(&micros, 0.99))
    }

    /// Sets `metric`.
    pub fn with(mut self, metric: Metric, value: f64) -> Self {
        self.0.retain(|(other, _)| *other != metric);
        self.0.push((metric, value));
        self
    }

    /// The value of `metric`, if it was measured.
    pub fn get(&self, metric: &Metric) -> Option<f64> {
        self.0.iter().find(|(other, _)| other == metric).map(|&(_, value)| value)
    }
}

/// The value below which `share` of `values` lie, interpolated between neighbours.
pub(crate) fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latencies_give_their_median_and_their_tail() {
        let times: Vec<_> = (0..=100).rev().map(Duration::from_secs).collect();
        let sample = Sample::of_latencies(&times);
        assert_eq!(sample.get(&Metric::LATENCY), Some(50e6));
        assert_eq!(sample.get(&Metric::P99), Some(99e6));
        assert_eq!(quantile(&[4.0, 1.0], 0.5), 2.5);
    }
}
