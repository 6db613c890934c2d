//! Ending an endpoint's work before it closes, where the provider's own close would do harm.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use libfabric_sys::*;
use nix::sys::socket::{Shutdown, SockaddrStorage, getpeername, getsockname, shutdown};

use super::{Kind, MAX_NAME_BYTES, Queue, Seat, socket_address};
use crate::quirks::Drain;

/// Enough reads of the queue to empty it, or for a socket that is shut down to reach its end.
const MAX_ROUNDS: usize = 1024;

impl<T: Copy> Queue<T> {
    /// What that completes, for any seat, is added to `completed`.
    pub(super) fn drain(&mut self, seat: Seat) {
        let Some(peer) = &self.peers[seat] else { return };
        let own = peer.endpoint.as_ref().filter(|it| !it.is_inherited());
        let Some(endpoint) = own.map(|it| it.get()) else { return };
        match self.quirks.drain {
            Drain::AfterShutdown if self.is_shared() => {
                // SAFETY: the endpoint is open. The call fails if it is not connected.
                unsafe { call!(endpoint, cm.shutdown(0)) };
                (0..MAX_ROUNDS).find(|_| !self.progress());
            }
            Drain::ReadsByCuttingSocket if peer.transfers > 0 => {
                // SAFETY: the endpoint is open.
                let ends = unsafe { self.ends(endpoint, peer.address) };
                cut_sockets(ends, self.info.kind());
                for _ in 0..MAX_ROUNDS {
                    if !self.lent.operations.awaits_transfer(seat) {
                        break;
                    }
                    self.progress();
                }
            }
            _ => {}
        }
    }

    /// The address of `endpoint`, and that of its `peer` unless their socket has broken.
    ///
    /// # Safety
    /// The endpoint must be open.
    unsafe fn ends(&self, endpoint: *mut fid_ep, peer: fi_addr_t) -> [Option<SocketAddr>; 2] {
        let (mut names, mut lengths) = ([[0u8; MAX_NAME_BYTES]; 2], [MAX_NAME_BYTES; 2]);
        let [own, peers] = names.each_mut().map(|name| name.as_mut_ptr().cast());
        // SAFETY: as the caller says, and each length is the room in its name. An endpoint that
        // has made a transfer has its peer in the table.
        unsafe {
            call!(endpoint, cm.getname(own, &mut lengths[0]));
            match &self.domain.addresses {
                Some(table) => call!(table.get(), ops.lookup(peer, peers, &mut lengths[1])),
                None => call!(endpoint, cm.getpeer(peers, &mut lengths[1])),
            };
        }
        names.map(|name| socket_address(&name))
    }
}

/// Shuts down the provider's sockets between two endpoints. Connectionless ones are named for
/// their listeners, so a socket has only one of their addresses.
fn cut_sockets([own, peer]: [Option<SocketAddr>; 2], kind: Kind) {
    let plain = |address: nix::Result<SockaddrStorage>| -> Option<SocketAddr> {
        let address = address.ok()?;
        let (ip, port) = match address.as_sockaddr_in() {
            Some(it) => (it.ip().into(), it.port()),
            None => address.as_sockaddr_in6().map(|it| (it.ip().into(), it.port()))?,
        };
        Some(SocketAddr::new(ip, port))
    };
    let is_theirs = |socket: RawFd| {
        let has_peer = Some(plain(getpeername(socket))?) == peer;
        let has_own = Some(plain(getsockname(socket))?) == own;
        Some(if kind == Kind::Connected { has_own && has_peer } else { has_own || has_peer })
    };
    let open = fs::read_dir("/proc/self/fd").into_iter().flatten();
    for socket in open.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()) {
        if is_theirs(socket) == Some(true) {
            _ = shutdown(socket, Shutdown::Both);
        }
    }
}
