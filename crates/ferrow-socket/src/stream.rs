use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};

use ferrow_os::CloseOnFork;
use ferrow_wire::ReadBuffers;
use socket2::Socket;

use crate::rings::Rings;

/// What carries a stream's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Tcp,
    Unix,
    Shm,
}

/// A connected socket, and for `shm://` its rings.
pub(crate) struct Stream {
    pub(crate) socket: CloseOnFork<Socket>,
    pub(crate) rings: Option<Rings>,
    passes_descriptors: bool,
    /// Whether the socket may have something. Readiness is edge-triggered, so this is kept.
    pub(crate) readable: bool,
    /// Whether the end of the stream lies behind the bytes. No further edge will announce it.
    pub(crate) hung_up: bool,
    pub(crate) awaits_room: bool,
    write_error: Option<io::Error>,
}

impl Stream {
    pub(crate) fn new(socket: CloseOnFork<Socket>, medium: Medium) -> io::Result<Self> {
        Ok(Self {
            rings: (medium == Medium::Shm).then(|| Rings::offer(socket.as_fd())).transpose()?,
            socket,
            passes_descriptors: medium == Medium::Unix,
            readable: false,
            hung_up: false,
            awaits_room: false,
            write_error: None,
        })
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
                    // The ring may still hold the last words of a peer that has gone.
                    Err(error)
                        if matches!(
                            error.kind(),
                            io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionReset
                        ) =>
                    {
                        false
                    }
                    result => result?,
                };
                self.readable = more || self.hung_up;
            }
            match rings.read(socket, buffers)? {
                0 if !self.hung_up => return Err(io::ErrorKind::WouldBlock.into()),
                bytes => bytes,
            }
        } else {
            let received =
                ferrow_os::receive(socket, buffers, self.passes_descriptors.then_some(descriptors));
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
