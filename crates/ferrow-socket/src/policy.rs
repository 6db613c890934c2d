//! Who may listen where, and who is let in over a unix socket.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use ferrow_os::Credentials;
use ferrow_wire::Origin;
use socket2::Socket;

use crate::stream::Medium;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Policy {
    pub(crate) beyond_loopback: bool,
    /// The group whose members may use this side's socket files.
    pub(crate) group: Option<u32>,
    pub(crate) restores_files: bool,
}

/// Asks the kernel who is at the other end. Another user is trusted only if both are in `group`.
pub(crate) fn origin(socket: &Socket, medium: Medium, group: Option<u32>) -> Origin {
    if medium == Medium::Tcp {
        return Origin::Remote;
    }
    let problem = match (Credentials::own(), Credentials::of_peer(socket.as_fd())) {
        (Ok(own), Ok(peer))
            if peer.user == own.user || group.is_some_and(|group| peer.groups.contains(&group)) =>
        {
            return Origin::Local { passes_descriptors: medium == Medium::Unix };
        }
        (Ok(own), Ok(peer)) => format!(
            "user {} is another user than {}, and the socket is not shared with a group of both",
            peer.user, own.user
        ),
        (Err(cause), _) | (_, Err(cause)) => format!("the peer's user cannot be told: {cause}"),
    };
    Origin::Stranger(problem)
}

/// The group of this process with which the socket file at `path` is shared.
pub(crate) fn shared_group(path: &Path) -> Option<u32> {
    let file = fs::metadata(path).ok().filter(|file| file.mode() & 0o020 != 0)?;
    Credentials::own().ok()?.groups.into_iter().find(|group| *group == file.gid())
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
