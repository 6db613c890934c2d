use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{getegid, geteuid, getgroups};

/// Linux's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65_536;

/// A process's user, and the groups that it is in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The effective user.
    pub user: u32,
    /// The effective group, and the supplementary ones.
    pub groups: Vec<u32>,
}

impl Credentials {
    /// Those of this process.
    ///
    /// # Errors
    /// As getgroups(2).
    pub fn own() -> io::Result<Self> {
        let groups = getgroups()?.into_iter().chain([getegid()]).map(|group| group.as_raw());
        Ok(Self { user: geteuid().as_raw(), groups: groups.collect() })
    }

    /// Those that the other end of a unix socket had when it connected or listened.
    ///
    /// # Errors
    /// When `socket` is not a connected unix socket.
    pub fn of_peer(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let peer = getsockopt(&socket, PeerCredentials)?;
        let mut groups = peer_groups(socket, 64).or_else(|_| peer_groups(socket, MAX_GROUPS))?;
        groups.push(peer.gid());
        Ok(Self { user: peer.uid(), groups })
    }
}

fn peer_groups(socket: BorrowedFd<'_>, most: usize) -> nix::Result<Vec<u32>> {
    let mut groups = vec![0_u32; most];
    let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
    let place = groups.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `groups`.
    Errno::result(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERGROUPS,
            place,
            &mut bytes,
        )
    })?;
    groups.truncate(bytes as usize / size_of::<u32>());
    Ok(groups)
}
