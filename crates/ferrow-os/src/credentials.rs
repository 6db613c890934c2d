use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::libc::{self, SO_PEERGROUPS, SOL_SOCKET, getsockopt};
use nix::sys::socket::{self, sockopt::PeerCredentials};
use nix::unistd::{getegid, getgroups};
use socket2::{Domain, SockAddr, Socket, Type};

/// The process that listens at the socket file `path`, if there is one in this namespace. It sees a
/// caller that hangs up at once.
pub fn listening_process(path: &Path) -> Option<u32> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).ok()?;
    socket.connect(&SockAddr::unix(path).ok()?).ok()?;
    let process = socket::getsockopt(&socket, PeerCredentials).ok()?.pid();
    process.try_into().ok().filter(|&process| process > 0)
}

/// Linux's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65_536;

/// The groups that this process is in: the effective one, and the supplementary ones.
///
/// # Errors
/// As getgroups(2).
pub fn own_groups() -> io::Result<Vec<u32>> {
    Ok(getgroups()?.into_iter().chain([getegid()]).map(|group| group.as_raw()).collect())
}

/// The groups that the other end of a unix socket was in when it connected or listened.
///
/// # Errors
/// When `socket` is not a connected unix socket.
pub fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups = supplementary(socket, 64).or_else(|_| supplementary(socket, MAX_GROUPS))?;
    groups.push(socket::getsockopt(&socket, PeerCredentials)?.gid());
    Ok(groups)
}

fn supplementary(socket: BorrowedFd<'_>, most: usize) -> nix::Result<Vec<u32>> {
    let mut groups = vec![0_u32; most];
    let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
    let (socket, place) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `groups`.
    Errno::result(unsafe { getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, place, &mut bytes) })?;
    groups.truncate(bytes as usize / size_of::<u32>());
    Ok(groups)
}
