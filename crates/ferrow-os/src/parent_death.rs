use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid};

/// Has the kernel kill the process that `command` starts when the calling process ends, however
/// it ends.
///
/// Linux ties this to the *thread* that spawns, so spawn from one that outlives the child. It
/// does not reach the child's own children, nor a set-user-ID program.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let arm = move || {
        set_pdeathsig(Signal::SIGKILL)?;
        // No signal comes for a parent that died before the call above.
        if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: `arm` makes two async-signal-safe system calls, and allocates nothing.
    unsafe { command.pre_exec(arm) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::process::ExitStatusExt;

    #[test]
    fn a_child_is_killed_when_its_spawner_ends() {
        let spawn = || die_with_parent(Command::new("sleep").arg("60")).spawn();
        let mut child = std::thread::spawn(spawn).join().unwrap().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::SIGKILL as i32));
    }
}
