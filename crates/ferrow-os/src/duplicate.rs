use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::libc;

/// A copy of the descriptor that has this number. The original is left as it is.
///
/// # Errors
/// When the number is not open, or the process is out of descriptors.
pub fn duplicate(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: duplicating touches no memory, and changes nothing for the owner of `number`.
    let copy = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the descriptor has just been made, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}
