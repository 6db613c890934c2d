//! Waking a peer through an eventfd, which is a quarter faster than a byte on the socket, and
//! leaves the peer nothing to read.
//!
//! Whoever holds an eventfd can make a write to it block. So one is offered to, and taken from,
//! only a peer of the same user, who could as well stop this process with a signal.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use ferrow_os::Notifier;

/// Each takes a descriptor. Further peers are woken through their sockets.
const MAX_PEER_DOORBELLS: usize = 64;

/// The transport's own doorbell. Its poller watches the edges, so nobody ever reads it.
#[derive(Clone)]
pub(crate) struct Doorbell {
    own: Arc<Notifier>,
    /// Has a weak reference for each [`PeerDoorbell`].
    peers: Arc<()>,
}

pub(super) struct PeerDoorbell {
    file: File,
    _counted: Weak<()>,
}

impl Doorbell {
    pub(crate) fn new(own: Arc<Notifier>) -> Self {
        Self { own, peers: Arc::default() }
    }

    pub(super) fn share(&self) -> io::Result<OwnedFd> {
        self.own.as_fd().try_clone_to_owned()
    }

    /// Keeps a peer's doorbell, if there is room for another.
    pub(super) fn keep(&self, descriptor: OwnedFd) -> Option<PeerDoorbell> {
        (Arc::weak_count(&self.peers) < MAX_PEER_DOORBELLS).then(|| PeerDoorbell {
            file: descriptor.into(),
            _counted: Arc::downgrade(&self.peers),
        })
    }
}

impl PeerDoorbell {
    pub(super) fn ring(&self) -> io::Result<()> {
        (&self.file).write_all(&1_u64.to_ne_bytes())
    }
}
