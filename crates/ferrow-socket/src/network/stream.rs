use std::io::ErrorKind::{ConnectionReset, WouldBlock};
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};

use ferrow_os::CloseOnFork;
use ferrow_wire::{Origin, ReadBuffers};
use socket2::Socket;

use super::target::SocketKind;
use crate::shm::Rings;
use crate::unix;

/// A connected socket, and for `shm://` its rings.
pub(crate) struct Stream {
    pub(crate) socket: CloseOnFork<Socket>,
    pub(crate) rings: Option<Rings>,
    kind: SocketKind,
    /// Whether the socket may have something. Readiness is edge-triggered, so this is kept.
    pub(crate) readable: bool,
    /// Whether the end of the stream lies behind the bytes. No further edge will announce it.
    pub(crate) hung_up: bool,
    pub(crate) awaits_room: bool,
    write_error: Option<io::Error>,
}

impl Stream {
    pub(crate) fn new(socket: CloseOnFork<Socket>, kind: SocketKind) -> io::Result<Self> {
        Ok(Self {
            rings: (kind == SocketKind::Shm).then(|| Rings::offer(socket.as_fd())).transpose()?,
            socket,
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

    #[inline]
    pub(crate) fn read(
        &mut self,
        buffers: ReadBuffers<'_>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        let socket = self.socket.as_fd();
        let bytes = if let Some(rings) = &mut self.rings {
            if self.readable {
                let more = match rings.read_socket(socket) {
                    // The ring may still hold the last bytes of a peer that has gone.
                    Err(error) if matches!(error.kind(), WouldBlock | ConnectionReset) => false,
                    result => result?,
                };
                self.readable = more || self.hung_up;
            }
            match rings.read(socket, buffers)? {
                0 if !self.hung_up => return Err(WouldBlock.into()),
                bytes => bytes,
            }
        } else {
            let descriptors = (self.kind == SocketKind::Unix).then_some(descriptors);
            let received = ferrow_os::receive(socket, buffers, descriptors);
            self.readable =
                received.as_ref().is_ok_and(|received| self.hung_up || !received.drained);
            received?.bytes
        };
        if bytes == 0 { self.write_error.take().map_or(Ok(0), Err) } else { Ok(bytes) }
    }

    #[inline]
    pub(crate) fn write(
        &mut self,
        parts: &[IoSlice<'_>],
        descriptors: &[OwnedFd],
    ) -> io::Result<usize> {
        match &mut self.rings {
            Some(_) if self.hung_up => Err(io::ErrorKind::BrokenPipe.into()),
            Some(rings) => rings.write(self.socket.as_fd(), parts),
            None => ferrow_os::send(self.socket.as_fd(), parts, descriptors),
        }
    }

    /// Makes reads give what has arrived, and then `cause`.
    pub(crate) fn fail(&mut self, cause: io::Error) {
        _ = self.socket.shutdown(Shutdown::Both);
        self.hung_up = true;
        self.write_error.get_or_insert(cause);
    }
}
