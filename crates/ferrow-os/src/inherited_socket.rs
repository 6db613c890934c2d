//! A socket that a launcher has left open for this process.

use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::FileTypeExt;

use nix::errno::Errno;

/// A copy of the socket that has this number. The original is left as it is.
///
/// # Errors
/// When the number is not open, or is no socket.
pub fn inherited_socket(number: RawFd) -> io::Result<File> {
    let copy = File::from(crate::duplicate(number)?);
    if copy.metadata()?.file_type().is_socket() { Ok(copy) } else { Err(Errno::ENOTSOCK.into()) }
}
