//! A socket that a launcher has left open for this process.

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;

use nix::errno::Errno;
use nix::libc;

/// A copy of the socket that has this number. The original is left as it is.
///
/// # Errors
/// When the number is not open, or is no socket.
pub fn inherited_socket(number: RawFd) -> io::Result<File> {
    // SAFETY: duplicating touches no memory, and changes nothing for the owner of `number`.
    let copy = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the descriptor has just been made, so nothing else owns it.
    let copy = unsafe { File::from_raw_fd(copy) };
    if copy.metadata()?.file_type().is_socket() { Ok(copy) } else { Err(Errno::ENOTSOCK.into()) }
}
