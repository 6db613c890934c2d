//! Finding every process that descends from this one. A subreaper keeps them all below itself,
//! whether they call `setsid` or fork twice.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A process may fork between the listing and the kill, so killing is repeated this often.
pub(super) const KILL_INTERVAL: Duration = Duration::from_millis(10);
/// Past this, what is left cannot be killed: it is stuck in the kernel, or another user's.
pub(super) const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// The descendants, parents first, without the `spared` and theirs. A cache server that a rank has
/// started is spared too, since other programs use it.
pub(super) fn descendants(spared: &[Pid]) -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    let processes = procfs::process::all_processes().into_iter().flatten();
    let stats = processes.filter_map(|process| process.ok()?.stat().ok());
    for stat in stats.filter(|it| !ferrow_os::is_shared_server(it.pid, it.session, &it.comm)) {
        children.entry(Pid::from_raw(stat.ppid)).or_default().push(Pid::from_raw(stat.pid));
    }
    let (mut found, mut next) = (vec![Pid::this()], 0);
    while let Some(parent) = found.get(next) {
        let below = children.remove(parent).unwrap_or_default();
        found.extend(below.into_iter().filter(|child| !spared.contains(child)));
        next += 1;
    }
    found.split_off(1)
}

pub(super) fn signal(processes: &[Pid], signal: Signal) {
    processes.iter().for_each(|process| _ = kill(*process, signal));
}

/// The status as a shell gives it.
pub(super) fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// How a process ended, in words that follow "rank 3".
pub(super) fn describe(status: ExitStatus) -> String {
    match status.signal().map(|number| (number, Signal::try_from(number))) {
        Some((_, Ok(signal))) => format!("was killed by {signal}"),
        Some((number, Err(_))) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", shell_status(status)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::Stdio;

    use super::*;

    #[test]
    fn no_name_hides_a_child() {
        let script = r"printf 'a) S 1 \377)' > /proc/$$/comm; echo; read _";
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = shell.spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        assert!(descendants(&[]).contains(&Pid::from_raw(child.id() as i32)));
        child.wait().unwrap();
    }
}
