//! Who is let in over a unix socket.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use ferrow_wire::Origin;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use socket2::Socket;

/// Asks the kernel who is at the other end. Another user is trusted only if they are in `group`.
pub(crate) fn origin(
    socket: &Socket,
    passes_descriptors: bool,
    group: impl FnOnce() -> Option<u32>,
) -> Origin {
    let is_member =
        |group| ferrow_os::peer_groups(socket.as_fd()).is_ok_and(|groups| groups.contains(&group));
    let own = geteuid().as_raw();
    match getsockopt(socket, PeerCredentials).map(|credentials| credentials.uid()) {
        Ok(user) if user == own || group().is_some_and(is_member) => {
            Origin::Local { passes_descriptors }
        }
        Ok(user) => Origin::Untrusted(format!(
            "user {user} is another user than {own}, and the socket is not shared with a group of both"
        )),
        Err(cause) => Origin::Untrusted(format!("the peer's user cannot be told: {cause}")),
    }
}

/// Whether the kernel says that the peer is of this process's user.
pub(crate) fn is_same_user(socket: &Socket) -> bool {
    peer_user(socket) == Some(geteuid().as_raw())
}

pub(crate) fn peer_user(socket: &Socket) -> Option<u32> {
    getsockopt(socket, PeerCredentials).ok().map(|peer| peer.uid())
}

/// The group of this process with which the socket file at `path` is shared.
pub(crate) fn shared_group(path: &Path) -> Option<u32> {
    let file = fs::metadata(path).ok().filter(|file| file.mode() & 0o020 != 0)?;
    ferrow_os::own_groups().ok()?.into_iter().find(|group| *group == file.gid())
}

/// Says whose the socket at `path` is, if that is why it cannot be reached.
pub(crate) fn explain_denial(path: &Path, cause: io::Error) -> io::Error {
    match path.ancestors().find_map(|reachable| fs::metadata(reachable).ok()) {
        Some(found) if cause.kind() == io::ErrorKind::PermissionDenied => {
            let problem = format!(
                "permission denied: it belongs to user {}, and is not shared with a group of yours",
                found.uid()
            );
            io::Error::new(cause.kind(), problem)
        }
        _ => cause,
    }
}
