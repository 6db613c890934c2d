use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::libc;

/// What [`reap`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaped {
    /// This child had ended, in this way.
    Child(u32, ExitStatus),
    /// There are children, and all still run.
    NoneYet,
    /// There are no children.
    NoneLeft,
}

/// Collects any one child that has ended, without waiting. Unlike nix's `waitpid`, it can report
/// a child that a real-time signal killed.
pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
        0 => Reaped::NoneYet,
        // A call that does not block is never interrupted, which leaves only ECHILD.
        ..0 => Reaped::NoneLeft,
        child => Reaped::Child(child as u32, ExitStatus::from_raw(status)),
    }
}
