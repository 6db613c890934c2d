use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use bytes::BytesMut;
use ferrow_os::CloseOnFork;
use ferrow_os::Received;
use ferrow_shm::LoanPool;
use ferrow_wire::{Origin, ReadBuffers};
use socket2::Socket;

use super::target::SocketKind;
use crate::shm::{Doorbell, Offer, Rings};
use crate::unix;

/// A connected socket, and for `shm://` its rings.
pub(crate) struct Stream {
    pub(crate) socket: Arc<CloseOnFork<Socket>>,
    offer: Option<Offer>,
    pub(crate) rings: Option<Box<Rings>>,
    kind: SocketKind,
    /// Whether the socket may have something. Readiness is edge-triggered, so this is kept.
    pub(crate) readable: bool,
    /// Whether the end of the stream lies behind the bytes. No further edge will announce it.
    pub(crate) hung_up: bool,
    pub(crate) awaits_room: bool,
    write_error: Option<io::Error>,
}

impl Stream {
    pub(crate) fn new(
        socket: CloseOnFork<Socket>,
        kind: SocketKind,
        loans: &LoanPool,
        doorbell: &Doorbell,
    ) -> io::Result<Self> {
        Ok(Self {
            offer: (kind == SocketKind::Shm)
                .then(|| Offer::send(&socket, loans, doorbell))
                .transpose()?,
            rings: None,
            socket: socket.into(),
            kind,
            readable: false,
            hung_up: false,
            awaits_room: false,
            write_error: None,
        })
    }

    /// Who is at the other end. `group` gives the group that a unix socket is shared with.
    pub(crate) fn origin(&self, group: impl FnOnce() -> Option<u32>) -> Origin {
        match self.kind {
            SocketKind::Tcp => Origin::Remote,
            local => unix::origin(&self.socket, local == SocketKind::Unix, group),
        }
    }

    pub(crate) fn peer_user(&self) -> Option<u32> {
        (self.kind != SocketKind::Tcp).then(|| unix::peer_user(&self.socket))?
    }

    #[inline]
    pub(crate) fn read(
        &mut self,
        buffers: ReadBuffers<'_>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        let received = self.pair_rings().and_then(|()| {
            let descriptors = (self.kind == SocketKind::Unix).then_some(descriptors);
            ferrow_os::receive(self.socket.as_fd(), buffers, descriptors)
        });
        self.after_read(received)
    }

    /// Only a TCP socket has no descriptors that such a read would lose.
    pub(crate) fn can_read_into(&self) -> bool {
        self.kind == SocketKind::Tcp
    }

    pub(crate) fn read_into(
        &mut self,
        first: &mut [u8],
        rest: (&mut BytesMut, usize),
    ) -> io::Result<usize> {
        let received = ferrow_os::receive_into(self.socket.as_fd(), first, rest);
        self.after_read(received)
    }

    #[inline]
    fn after_read(&mut self, received: io::Result<Received>) -> io::Result<usize> {
        self.readable = received.as_ref().is_ok_and(|received| self.hung_up || !received.drained);
        match received?.bytes {
            0 => self.write_error.take().map_or(Ok(0), Err),
            bytes => Ok(bytes),
        }
    }

    /// Takes the peer's offer of a ring, if this side has made one. It comes before all else.
    #[inline]
    fn pair_rings(&mut self) -> io::Result<()> {
        if self.offer.is_some()
            && let Some(incoming) = Offer::receive(&self.socket)?
        {
            self.rings = self.offer.take().map(|offer| offer.pair(&self.socket, incoming).into());
        }
        Ok(())
    }

    /// The rings, for a stream whose handshake is over.
    #[inline]
    pub(crate) fn channel(&mut self) -> Option<&mut Rings> {
        let rings = self.rings.as_deref_mut()?;
        if self.readable {
            self.readable = rings.read_socket(self.hung_up);
        }
        Some(rings)
    }

    #[inline]
    pub(crate) fn write(
        &self,
        parts: &[IoSlice<'_>],
        descriptors: &[OwnedFd],
    ) -> io::Result<usize> {
        ferrow_os::send(self.socket.as_fd(), parts, descriptors)
    }

    pub(crate) fn is_shm(&self) -> bool {
        self.kind == SocketKind::Shm
    }

    /// Makes reads give what has arrived, and then `cause`.
    pub(crate) fn fail(&mut self, cause: io::Error) {
        _ = self.socket.shutdown(Shutdown::Both);
        self.hung_up = true;
        self.write_error.get_or_insert(cause);
    }
}
