use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use ferrow_core::text::printable;

use super::text::{Report, Step, WorkerId};

/// All that happened in one run, a line each: `a:` starts a command, and `a>` a report.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub(super) entries: Vec<(Duration, Entry)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Step(Step),
    Skipped(Step),
    Report(WorkerId, Report),
    Log(WorkerId, String),
    CrossedDials,
    Teardown,
}

impl Trace {
    pub(super) fn last_step(&self) -> Option<&Step> {
        self.entries.iter().rev().find_map(|(_, entry)| match entry {
            Entry::Step(step) => Some(step),
            _ => None,
        })
    }

    pub(super) fn write_last(&self, f: &mut fmt::Formatter<'_>, lines: usize) -> fmt::Result {
        for (time, entry) in &self.entries[self.entries.len().saturating_sub(lines)..] {
            write!(f, "{:>11.6}  ", time.as_secs_f64())?;
            match entry {
                Entry::Step(step) => writeln!(f, "{step}"),
                Entry::Skipped(step) => writeln!(f, "# skipped: {step}"),
                Entry::Report(worker, report) => writeln!(f, "    {worker}> {report}"),
                Entry::Log(worker, line) => writeln!(f, "    {worker}! {}", printable(line)),
                Entry::CrossedDials => writeln!(f, "# the two dials cross"),
                Entry::Teardown => {
                    writeln!(f, "# the script is over; the driver ends what is left")
                }
            }?;
        }
        Ok(())
    }
}

impl Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_last(f, usize::MAX)
    }
}

/// What generated scenarios are meant to reach, as lines start.
const STEPS: &str = "connect, peer, accept, reject, disconnect, send, pause, unpause, loan, \
    forward, drop, in-place, copy, hold, release, exchange, reuse, free, prepare, read, write, \
    wait connection, wait room, wait flush, wait end, wait exchange, wait message, \
    wait completion, wait transfer";
const FAULTS: &str = "crossed dials, stall, cut, partition, kill, quit, restart";
const REPORTS: &str = "requested accepted, requested rejected, requested ignored, connected, \
    merged, resumed, queued, full, writable, shut, received, completed acknowledged, \
    completed unknown, completed not-sent, started, transferred, interrupted, noticed, \
    deregistered, ended closed, ended peer-closed, ended aborted, ended peer-aborted, \
    ended refused, ended rejected, ended timed-out, ended lapsed, ended peer-restarted, \
    ended peer-lost";
const GROUPS: [(&str, &str); 3] = [("commands", STEPS), ("faults", FAULTS), ("events", REPORTS)];
/// Only a transport that shares memory can reach this, so it is not among the kinds to reach.
const IN_PLACE: &str = "arrived in place";

/// How often each kind of command, fault and event has occurred. It prints as a table.
#[derive(Clone, Debug, Default)]
pub struct Coverage(BTreeMap<(&'static str, &'static str), u64>);

impl Coverage {
    /// Counts a run. The commands with which the driver ends it are left out.
    pub(super) fn add(&mut self, trace: &Trace) {
        let mut is_scripted = true;
        for (_, entry) in &trace.entries {
            is_scripted &= *entry != Entry::Teardown;
            if let Entry::Report(_, Report::Received { in_place: true, .. }) = entry {
                *self.0.entry((IN_PLACE, "")).or_default() += 1;
            }
            let kind = match entry {
                Entry::Report(_, report) => report.kind(),
                Entry::Step(step) if is_scripted => (step.name(), ""),
                Entry::CrossedDials => ("crossed dials", ""),
                _ => continue,
            };
            *self.0.entry(kind).or_default() += 1;
        }
    }

    /// How often `kind` has occurred, such as `kill` or `ended timed-out`.
    pub fn count(&self, kind: &str) -> u64 {
        let is_kind = |(word, case): &(&str, &str)| {
            kind.strip_prefix(word).is_some_and(|rest| rest.trim_start() == *case)
        };
        self.0.iter().filter(|(found, _)| is_kind(found)).map(|(_, count)| count).sum()
    }

    /// The kinds that have not occurred.
    pub fn unreached(&self) -> Vec<&'static str> {
        let kinds = GROUPS.iter().flat_map(|(_, kinds)| kinds.split(", "));
        kinds.filter(|kind| self.count(kind) == 0).collect()
    }
}

impl Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (group, kinds) in GROUPS.into_iter().chain([("loans", IN_PLACE)]) {
            writeln!(f, "{group}")?;
            for row in Vec::from_iter(kinds.split(", ")).chunks(3) {
                let cell = |kind: &&str| format!("{:>9} {kind:<23}", self.count(kind));
                writeln!(f, "{}", row.iter().map(cell).collect::<String>().trim_end())?;
            }
        }
        Ok(())
    }
}
