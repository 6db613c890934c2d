//! Whether two cores are near or far, by the round trip of a bare cache line between them.
//!
//! The topology cannot be trusted for this, since a virtual machine's host moves its cores about.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::Result;

use crate::cores::{Pair, on_core};
use crate::sample::quantile;

/// Two round trips that differ by this factor are not of one kind.
const ANOTHER_KIND: f64 = 1.6;
/// A line's time depends on its address, so several are tried.
const LINES: usize = 15;
const TRIPS_PER_LINE: u64 = 500;

#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU64);

/// The round trip between the cores of `pair` now, in microseconds. It takes a few milliseconds.
pub(crate) fn line_us([there, here]: Pair) -> Result<f64> {
    let lines: [Line; LINES] = Default::default();
    let play = |line: &Line, first: u64| {
        let start = Instant::now();
        for expected in (first..2 * TRIPS_PER_LINE).step_by(2) {
            while line.0.load(Ordering::Acquire) != expected {}
            line.0.store(expected + 1, Ordering::Release);
        }
        start.elapsed().as_secs_f64() * 1e6 / TRIPS_PER_LINE as f64
    };
    let times = thread::scope(|scope| {
        // The other thread starts only once both cores are known to be usable.
        on_core(here, || {
            on_core(there, || Ok(scope.spawn(|| lines.each_ref().map(|line| play(line, 1)))))?;
            Ok(lines.each_ref().map(|line| play(line, 0)))
        })
    })?;
    Ok(quantile(&times, 0.5))
}

/// The line's round trip during a turn, unless the cores were moved between the two readings.
pub(crate) fn steady(before_us: f64, after_us: f64) -> Option<f64> {
    let change = (before_us / after_us).max(after_us / before_us);
    (change < ANOTHER_KIND).then(|| before_us.midpoint(after_us))
}

/// The turns of one piece of work whose cores were alike.
pub(crate) struct Kind {
    /// `near` or `far`, if there was another kind to compare with.
    name: Option<&'static str>,
    line_us: RangeInclusive<f64>,
}

impl Kind {
    /// Parts the round trips of all turns at their widest gap, if that is wide enough.
    pub(crate) fn all(mut line_us: Vec<f64>) -> Vec<Self> {
        line_us.sort_by(f64::total_cmp);
        let gap = |at: &usize| line_us[*at] / line_us[at - 1];
        let widest = (1..line_us.len()).max_by(|a, b| gap(a).total_cmp(&gap(b)));
        let kind =
            |name, times: &[f64]| Some(Self { name, line_us: *times.first()?..=*times.last()? });
        let kinds = match widest.filter(|at| gap(at) >= ANOTHER_KIND) {
            Some(at) => [kind(Some("near"), &line_us[..at]), kind(Some("far"), &line_us[at..])],
            None => [kind(None, &line_us), None],
        };
        kinds.into_iter().flatten().collect()
    }

    pub(crate) fn has(&self, line_us: Option<f64>) -> bool {
        line_us.is_some_and(|time| self.line_us.contains(&time))
    }

    /// The name of the report on these turns of `work`.
    pub(crate) fn title(&self, work: &str) -> String {
        self.name.map_or(work.into(), |name| format!("{work}, {name} cores"))
    }

    pub(crate) fn note(&self) -> String {
        let (least, most) = (self.line_us.start(), self.line_us.end());
        let alone =
            if self.name.is_none() { "only one kind of pair of cores was seen: " } else { "" };
        format!(
            "{alone}beside these turns a bare cache line's round trip took {least:.3} to {most:.3} µs"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_are_parted_only_where_the_line_shows_two_kinds() {
        let kinds = Kind::all(vec![0.36, 0.14, 0.44, 0.15, 0.29]);
        assert_eq!(
            [0, 1].map(|at| kinds[at].title("work")),
            ["work, near cores", "work, far cores"]
        );
        assert!(kinds[0].has(Some(0.15)) && kinds[1].has(Some(0.29)) && !kinds[1].has(None));

        let kinds = Kind::all(vec![0.36, 0.44, 0.29]);
        assert!(kinds.len() == 1 && kinds[0].note().contains("only one kind"));
        assert!(Kind::all(Vec::new()).is_empty());
    }

    #[test]
    fn a_turn_in_which_the_cores_moved_is_of_no_kind() {
        assert_eq!(steady(0.25, 0.375), Some(0.3125));
        assert_eq!([steady(0.14, 0.36), steady(0.36, 0.14)], [None; 2]);
    }
}
