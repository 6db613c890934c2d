//! Who made a cache, when it was last used, and what its rows cost to compute.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bincode::{Decode, Encode};

const MAX_PROGRAM_BYTES: usize = 255;

/// The order of the fields is the format, both in a cache's report and in the spill directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Usage {
    /// Since 1970, by the server's clock.
    pub(crate) last_used_micros: u64,
    pub(crate) program: String,
    /// Whether a client gave `program`. Otherwise it is the name of the creator's process.
    pub(crate) is_described: bool,
    pub(crate) total_rows: Option<u64>,
    /// How many rows were computed in `compute_nanos`.
    pub(crate) computed_rows: u64,
    pub(crate) compute_nanos: u64,
}

impl Usage {
    pub(crate) fn touch(&mut self) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        self.last_used_micros = now.as_micros() as u64;
    }

    pub(crate) fn last_used(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.last_used_micros)
    }

    /// The first program stays, and the latest total.
    pub(crate) fn describe(&mut self, program: &str, total_rows: Option<u64>) {
        if !self.is_described && !program.is_empty() {
            (self.program, self.is_described) = (Self::truncate(program).into(), true);
        }
        self.total_rows = total_rows.or(self.total_rows);
    }

    pub(crate) fn name_creator(&mut self, process: &str) {
        if self.program.is_empty() {
            self.program = Self::truncate(process).into();
        }
    }

    /// A report that does not fit is left out whole, which keeps the mean.
    pub(crate) fn add_compute_time(&mut self, rows: u64, nanos: u64) {
        let sums = self.computed_rows.checked_add(rows).zip(self.compute_nanos.checked_add(nanos));
        if let Some(sums) = sums.filter(|_| rows > 0) {
            (self.computed_rows, self.compute_nanos) = sums;
        }
    }

    /// How long `rows` rows take to compute, on average.
    pub(crate) fn compute_time(&self, rows: u64) -> Duration {
        const SECOND: u128 = 1_000_000_000;
        let nanos = u128::from(rows) * u128::from(self.compute_nanos);
        let nanos = nanos.checked_div(self.computed_rows.into()).unwrap_or(0);
        u64::try_from(nanos / SECOND)
            .map_or(Duration::MAX, |seconds| Duration::new(seconds, (nanos % SECOND) as u32))
    }

    /// As much of a program's name as is kept.
    pub(crate) fn truncate(program: &str) -> &str {
        &program[..program.floor_char_boundary(MAX_PROGRAM_BYTES)]
    }

    /// Takes in another share of the same cache.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.last_used_micros = self.last_used_micros.max(other.last_used_micros);
        match other.is_described {
            true => self.describe(&other.program, None),
            false => self.name_creator(&other.program),
        }
        self.total_rows = self.total_rows.max(other.total_rows);
        self.add_compute_time(other.computed_rows, other.compute_nanos);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_report_overflows_the_compute_time() {
        let mut usage = Usage::default();
        usage.add_compute_time(0, 5);
        assert_eq!(usage.compute_time(u64::MAX), Duration::ZERO);
        usage.add_compute_time(1, u64::MAX);
        usage.add_compute_time(u64::MAX, 1);
        assert_eq!(usage.compute_time(1), Duration::from_nanos(u64::MAX));
        assert_eq!(usage.compute_time(u64::MAX), Duration::MAX);
    }
}
