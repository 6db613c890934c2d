//! The process that the user started. It passes signals to the daemon, and is its watchdog.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use ferrow::oob::{JobId, Session};
use ferrow_os::Reaped;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::Signal::{self, SIGCHLD, SIGINT, SIGKILL, SIGQUIT, SIGTSTP};
use nix::sys::signal::{SigSet, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::orders::{ENDING, Order, Orders, passed_signals};
use super::{Run, family};
use crate::output;

/// The exit status of a Rust program that panics.
const PANICKED: i32 = 101;

pub(super) fn run(flags: &Run, program: &[OsString]) -> Result<u8> {
    let job = JobId::random()?;
    let session = Session::new(&ferrow::cache::local_directory()?, &job);
    set_child_subreaper(true).context("cannot adopt the job's orphans")?;
    // While SIGCHLD is ignored, as a parent can leave it, the kernel keeps no exit status.
    signal_hook::flag::register(SIGCHLD as i32, Default::default())?;
    // A shell that ends with `exec` leaves its own children here, such as the `tee` of a log.
    let inherited = match ferrow_os::reap() {
        Reaped::NoneLeft => Vec::new(),
        _ => family::descendants(&[]),
    };
    let passed = SigSet::from_iter(passed_signals());
    passed.thread_block()?;
    let signals = SignalFd::with_flags(&passed, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;

    let (mut orders, input) = Orders::pair()?;
    let mut daemon = Command::new(&program[0])
        .args(&program[1..])
        .args(flags.for_daemon(&job))
        .stdin(input)
        .process_group(0)
        .spawn()
        .context("cannot start the job's daemon")?;
    let ending = pass_signals(&signals, &mut orders)?;
    let status = daemon.wait()?;

    // A daemon that ends in order has outlived the job, so any orphan is an inherited child's.
    let may_have_left_some = inherited.is_empty() || matches!(status.code(), None | Some(PANICKED));
    if may_have_left_some && !matches!(ferrow_os::reap(), Reaped::NoneLeft) {
        kill_orphans(&inherited);
    }
    session.remove();
    if status.code().is_none() {
        output::note(format_args!(
            "error: the daemon of job {job}, process {}, {}; the watchdog ended every rank",
            daemon.id(),
            family::describe(status)
        ));
    }
    let status = family::shell_status(status);
    if let Some(signal) = ending.filter(|it| *it != SIGQUIT && status == 128 + *it as u8) {
        // A shell goes on with its script unless the command itself died of the signal.
        take_default_action(signal)?;
    }
    Ok(status)
}

/// Until the daemon has gone. Returns the first signal that asked the job to end.
fn pass_signals(signals: &SignalFd, orders: &mut Orders) -> Result<Option<Signal>> {
    let mut ending = None;
    loop {
        let [_, gone] =
            ferrow_os::wait_readable([signals.as_raw_fd(), orders.0.as_raw_fd()], None)?;
        while let Some(info) = signals.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            // A hang-up comes from the kernel too, but only to the leader of the session.
            let from_terminal = info.ssi_code == nix::libc::SI_KERNEL
                && [SIGINT, SIGQUIT, SIGTSTP].contains(&signal);
            orders.give(Order { signal, from_terminal });
            if signal == SIGTSTP {
                take_default_action(signal)?;
            }
            ending = ending.or(ENDING.contains(&signal).then_some(signal));
        }
        if gone {
            return Ok(ending);
        }
    }
}

fn take_default_action(signal: Signal) -> nix::Result<()> {
    raise(signal)?;
    SigSet::from(signal).thread_unblock()?;
    SigSet::from(signal).thread_block()
}

fn kill_orphans(spared: &[Pid]) {
    let deadline = Instant::now() + family::KILL_FOR;
    while Instant::now() < deadline {
        while let Reaped::Child(..) = ferrow_os::reap() {}
        match &family::descendants(spared)[..] {
            [] => return,
            orphans => family::signal(orphans, SIGKILL),
        }
        thread::sleep(family::KILL_EVERY);
    }
}
