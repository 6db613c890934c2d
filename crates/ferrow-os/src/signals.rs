use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use nix::libc::{self, SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};

/// Runs `foreign`, and undoes what it did to the handlers of the signals that end a process. Some
/// C libraries take those over unasked.
pub fn keeping_signal_handlers<T>(foreign: impl FnOnce() -> T) -> T {
    // Otherwise one thread could take what another is about to undo for the program's own.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _delay = crate::fork::ForkDelay::begin();
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let before = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|at| (at, action(at)));
    let result = foreign();
    for (signal, old) in before {
        if action(signal).sa_sigaction != old.sa_sigaction {
            // SAFETY: `old` is what the program had installed for this signal.
            unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
        }
    }
    result
}

fn action(signal: libc::c_int) -> libc::sigaction {
    let mut found = MaybeUninit::zeroed();
    // SAFETY: with no new action the call only fills `found`, and zeroes are a valid action too.
    unsafe {
        libc::sigaction(signal, ptr::null(), found.as_mut_ptr());
        found.assume_init()
    }
}
