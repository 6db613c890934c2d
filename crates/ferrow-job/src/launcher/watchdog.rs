//! The process that the user started. It passes signals to the daemon, and is its watchdog.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::Instant;

use ferrow_oob::{JobId, Session};
use ferrow_os::Reaped;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::Signal::{self, SIGCHLD, SIGINT, SIGKILL, SIGQUIT, SIGTSTP};
use nix::sys::signal::{SigSet, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::error::{LaunchError, Result};
use super::signals::{Forwarded, STOP_SIGNALS, SignalSocket, forwarded_signals};
use super::{Launcher, process_tree};

/// The exit status of a Rust program that panics.
const PANICKED: i32 = 101;

impl Launcher {
    /// Runs the job, and returns its exit status. `daemon` gives the command that starts a process
    /// which calls [`run_daemon`](Self::run_daemon) for that job.
    ///
    /// # Errors
    /// When the daemon cannot be started, or is killed. Every rank has been ended by then.
    pub fn run(&self, daemon: impl FnOnce(&JobId) -> Command) -> Result<u8> {
        let job = JobId::random().map_err(LaunchError::new)?;
        let session = Session::new(&self.directory, &job);
        set_child_subreaper(true).map_err(LaunchError::cannot("adopt the job's orphans"))?;
        // While SIGCHLD is ignored, as a parent can leave it, the kernel keeps no exit status.
        signal_hook::flag::register(SIGCHLD as i32, Default::default())?;
        // A shell that ends with `exec` leaves its own children here, such as the `tee` of a log.
        let inherited = match ferrow_os::reap() {
            Reaped::NoneLeft => Vec::new(),
            _ => process_tree::descendants(&[]),
        };
        let passed = SigSet::from_iter(forwarded_signals());
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = passed.thread_block().and_then(|()| SignalFd::with_flags(&passed, flags));
        let signals = signals.map_err(LaunchError::cannot("watch for signals"))?;

        let (mut socket, input) = SignalSocket::pair()?;
        let mut daemon = daemon(&job)
            .stdin(input)
            .process_group(0)
            .spawn()
            .map_err(LaunchError::cannot("start the job's daemon"))?;
        let ending = forward_signals(&signals, &mut socket)?;
        let status = daemon.wait()?;

        // A daemon that ends in order has outlived the job, so any orphan is an inherited child's.
        let may_have_left_some =
            inherited.is_empty() || matches!(status.code(), None | Some(PANICKED));
        if may_have_left_some && !matches!(ferrow_os::reap(), Reaped::NoneLeft) {
            kill_orphans(&inherited);
        }
        session.remove();
        let code = process_tree::shell_status(status);
        if let Some(signal) = ending.filter(|it| *it != SIGQUIT && code == 128 + *it as u8) {
            // A shell goes on with its script unless the command itself died of the signal.
            take_default_action(signal)?;
        }
        if status.code().is_some() {
            return Ok(code);
        }
        let (process, how) = (daemon.id(), process_tree::describe(status));
        let problem = format!(
            "the daemon of job {job}, process {process}, {how}; the watchdog ended every rank"
        );
        Err(LaunchError::new(problem).with_status(code))
    }
}

/// Forwards signals until the daemon has exited. Returns the first signal that asked the job to end.
fn forward_signals(signals: &SignalFd, socket: &mut SignalSocket) -> io::Result<Option<Signal>> {
    let mut ending = None;
    loop {
        let [_, gone] =
            ferrow_os::wait_readable([signals.as_raw_fd(), socket.0.as_raw_fd()], None)?;
        while let Some(info) = signals.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            // A hang-up comes from the kernel too, but only to the leader of the session.
            let from_terminal = info.ssi_code == nix::libc::SI_KERNEL
                && [SIGINT, SIGQUIT, SIGTSTP].contains(&signal);
            socket.send(Forwarded { signal, from_terminal });
            if signal == SIGTSTP {
                take_default_action(signal)?;
            }
            ending = ending.or(STOP_SIGNALS.contains(&signal).then_some(signal));
        }
        if gone {
            return Ok(ending);
        }
    }
}

fn take_default_action(signal: Signal) -> io::Result<()> {
    raise(signal)?;
    SigSet::from(signal).thread_unblock()?;
    Ok(SigSet::from(signal).thread_block()?)
}

fn kill_orphans(spared: &[Pid]) {
    let deadline = Instant::now() + process_tree::KILL_TIMEOUT;
    while Instant::now() < deadline {
        while let Reaped::Child(..) = ferrow_os::reap() {}
        match &process_tree::descendants(spared)[..] {
            [] => return,
            orphans => process_tree::signal(orphans, SIGKILL),
        }
        thread::sleep(process_tree::KILL_INTERVAL);
    }
}
