//! Finding every process that descends from this one. A subreaper keeps them all below itself,
//! whether they call `setsid` or fork twice.

use std::collections::HashMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A process may fork between a look and the kill, so killing is repeated this often.
pub(super) const KILL_EVERY: Duration = Duration::from_millis(10);
/// Past this, what is left cannot be killed: it is stuck in the kernel, or another user's.
pub(super) const KILL_FOR: Duration = Duration::from_secs(10);

/// The descendants, parents first, without the `spared` and theirs.
pub(super) fn descendants(spared: &[Pid]) -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(id) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(parent) = parent_in(&stat)
        {
            children.entry(parent).or_default().push(Pid::from_raw(id));
        }
    }
    let (mut found, mut next) = (vec![Pid::this()], 0);
    while let Some(parent) = found.get(next) {
        let below = children.remove(parent).unwrap_or_default();
        found.extend(below.into_iter().filter(|child| !spared.contains(child)));
        next += 1;
    }
    found.split_off(1)
}

/// The line is `ID (NAME) STATE PARENT ...`, and a name may hold any bytes.
fn parent_in(stat: &[u8]) -> Option<Pid> {
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    let parent = str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
    parent.parse().ok().map(Pid::from_raw)
}

pub(super) fn signal(processes: &[Pid], signal: Signal) {
    processes.iter().for_each(|process| _ = kill(*process, signal));
}

/// The status as a shell gives it.
pub(super) fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// What follows "rank 3".
pub(super) fn describe(status: ExitStatus) -> String {
    match status.signal().map(|number| (number, Signal::try_from(number))) {
        Some((_, Ok(signal))) => format!("was killed by {signal}"),
        Some((number, Err(_))) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", shell_status(status)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_hides_a_parent() {
        assert_eq!(parent_in(b"7 (a) S 1 \xff)) R 42 7 7"), Some(Pid::from_raw(42)));
    }
}
