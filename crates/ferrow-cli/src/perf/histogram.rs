//! The times of all round trips, in a fixed space and at the cost of one increment each.

/// A time's bucket is the exponent of its `f32` and the first 10 bits of the fraction. So it is
/// exact up to 2,048 ns, and within 0.05% beyond.
const DROPPED_BITS: u32 = f32::MANTISSA_DIGITS - 1 - 10;

pub(super) struct Histogram {
    /// Only the pages that are counted in take memory.
    counts: Vec<u64>,
}

impl Histogram {
    pub(super) fn new() -> Self {
        Self { counts: vec![0; bucket(u64::MAX) + 1] }
    }

    #[inline]
    pub(super) fn record(&mut self, nanos: u64) {
        self.counts[bucket(nanos)] += 1;
    }

    /// The time in microseconds that `percent` of those recorded lie below, if there are any.
    pub(super) fn percentile_us(&self, percent: u64) -> Option<f64> {
        let (rank, mut seen) = (self.counts.iter().sum::<u64>() * percent / 100, 0);
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen > rank
        })?;
        Some(f64::from(f32::from_bits((bucket as u32) << DROPPED_BITS)) / 1e3)
    }
}

/// Rounds to the nearest.
#[inline]
fn bucket(nanos: u64) -> usize {
    (((nanos as f32).to_bits() + (1 << (DROPPED_BITS - 1))) >> DROPPED_BITS) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_times_are_exact_and_long_ones_are_close() {
        let mut times = Histogram::new();
        assert_eq!(times.percentile_us(50), None);
        (0..2000).for_each(|nanos| times.record(nanos));
        assert_eq!([50, 99].map(|percent| times.percentile_us(percent)), [Some(1.0), Some(1.98)]);

        for nanos in [2049, 123_456_789, u64::MAX] {
            let mut times = Histogram::new();
            times.record(nanos);
            let error = times.percentile_us(50).unwrap() * 1e3 / nanos as f64 - 1.0;
            assert!(error.abs() <= 0.0005, "{nanos} is off by {error}");
        }
    }
}
