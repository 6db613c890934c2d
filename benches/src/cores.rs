//! Which cores the two sides of a contender run on.

use std::fs;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use parking_lot::Mutex;

/// The calling thread, as the kernel's calls for affinity name it.
const THIS_THREAD: Pid = Pid::from_raw(0);

/// The listener's core and the connector's.
pub(crate) type Pair = [usize; 2];

/// The pair of the turn that is running, if its work is pinned.
pub(crate) static RUNNING_PAIR: Mutex<Option<Pair>> = Mutex::new(None);

/// Where a piece of work runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Placement {
    Anywhere,
    TwoCores,
    OneCore,
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Listener,
    Connector,
}

impl Placement {
    /// The pairs that each round visits.
    pub(crate) fn pairs(self) -> Result<Vec<Option<Pair>>> {
        if self == Self::Anywhere {
            return Ok(vec![None]);
        }
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
        // The first core tends to take the machine's interrupts.
        let last = cores.next_back().context("this process may run on no core")?;
        let others: Vec<_> = cores.rev().map(|core| (core, distance(last, core))).collect();
        let partners = match self {
            Self::TwoCores if !others.is_empty() => near_and_far(&others),
            _ => vec![last],
        };
        Ok(partners.into_iter().map(|partner| Some([partner, last])).collect())
    }
}

impl Side {
    /// The processes that `start` starts stay on this side's core, with all of their threads.
    pub(crate) fn start<T>(self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        let pair = *RUNNING_PAIR.lock();
        match pair {
            Some(pair) => on_core(pair[self as usize], start),
            None => start(),
        }
    }
}

/// Runs `body` on `core`. What it starts inherits that.
pub(crate) fn on_core<T>(core: usize, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (before, mut only) = (sched_getaffinity(THIS_THREAD)?, CpuSet::new());
    only.set(core)?;
    sched_setaffinity(THIS_THREAD, &only).with_context(|| format!("cannot run on core {core}"))?;
    let outcome = body();
    sched_setaffinity(THIS_THREAD, &before)?;
    outcome
}

/// The most that two logical cores have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    SameCore,
    SameCache,
    SamePackage,
    OtherPackage,
}

fn distance(one: usize, other: usize) -> Distance {
    let agree = |file: &str| {
        let read = |core| fs::read(format!("/sys/devices/system/cpu/cpu{core}/{file}")).ok();
        read(one).is_some_and(|ours| Some(ours) == read(other))
    };
    [
        ("topology/thread_siblings_list", Distance::SameCore),
        ("cache/index3/shared_cpu_list", Distance::SameCache),
        ("topology/physical_package_id", Distance::SamePackage),
    ]
    .into_iter()
    .find_map(|(file, distance)| agree(file).then_some(distance))
    .unwrap_or(Distance::OtherPackage)
}

/// The nearest of `others`, and the farthest if that is farther. Two threads of one core slow each
/// other down, so they count as near only where no real cores differ.
fn near_and_far(others: &[(usize, Distance)]) -> Vec<usize> {
    let mut kinds = others.to_vec();
    kinds.sort_by_key(|&(_, distance)| distance);
    kinds.dedup_by_key(|&mut (_, distance)| distance);
    if kinds.len() > 2 {
        kinds.retain(|&(_, distance)| distance != Distance::SameCore);
    }
    let mut chosen: Vec<_> = kinds.first().into_iter().chain(kinds.last()).map(|it| it.0).collect();
    chosen.dedup();
    chosen
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::Distance::*;
    use super::*;
    use crate::Child;

    #[test]
    fn a_near_and_a_far_core_are_chosen_where_the_machine_has_both() {
        assert_eq!(near_and_far(&[(1, SameCache), (2, SameCache)]), [1]);
        assert_eq!(near_and_far(&[(1, SameCache), (2, SameCore)]), [2, 1]);
        let large = [(1, SameCore), (2, OtherPackage), (3, SamePackage), (4, SameCache)];
        assert_eq!(near_and_far(&large), [4, 2]);
    }

    #[test]
    fn a_process_stays_on_the_core_where_it_was_started_and_its_starter_does_not() {
        let before = sched_getaffinity(THIS_THREAD).unwrap();
        let [core, _] = Placement::TwoCores.pairs().unwrap()[0].unwrap();
        let mut command = Command::new("grep");
        command.args(["Cpus_allowed_list", "/proc/self/status"]);
        let mut child = on_core(core, || Child::program(&mut command, "")).unwrap();
        assert_eq!(child.line().unwrap(), format!("Cpus_allowed_list:\t{core}"));
        assert_eq!(sched_getaffinity(THIS_THREAD).unwrap(), before);
    }
}
