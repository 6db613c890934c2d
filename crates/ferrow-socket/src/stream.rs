use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};

use ferrow_os::CloseOnFork;
use ferrow_wire::{Origin, ReadBuffers};
use socket2::Socket;

use crate::unix;

/// A connected socket.
pub(crate) struct Stream {
    pub(crate) socket: CloseOnFork<Socket>,
    is_unix: bool,
    /// Whether a read may get something. Readiness is edge-triggered, so this has to be kept.
    pub(crate) readable: bool,
    /// Whether the end of the stream lies behind the bytes. No further edge will announce it.
    pub(crate) hung_up: bool,
    pub(crate) awaits_room: bool,
    write_error: Option<io::Error>,
}

impl Stream {
    pub(crate) fn new(socket: CloseOnFork<Socket>, is_unix: bool) -> Self {
        Self {
            socket,
            is_unix,
            readable: false,
            hung_up: false,
            awaits_room: false,
            write_error: None,
        }
    }

    pub(crate) fn origin(&self) -> Origin {
        if self.is_unix { unix::origin(&self.socket) } else { Origin::Remote }
    }

    pub(crate) fn read(
        &mut self,
        buffers: ReadBuffers<'_>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        let received =
            ferrow_os::receive(self.socket.as_fd(), buffers, self.is_unix.then_some(descriptors));
        self.readable = received.as_ref().is_ok_and(|received| self.hung_up || !received.drained);
        match received?.bytes {
            0 => self.write_error.take().map_or(Ok(0), Err),
            bytes => Ok(bytes),
        }
    }

    pub(crate) fn write(
        &mut self,
        parts: &[IoSlice<'_>],
        descriptors: &[OwnedFd],
    ) -> io::Result<usize> {
        ferrow_os::send(self.socket.as_fd(), parts, descriptors)
    }

    /// Makes reads give what has arrived, and then `cause`.
    pub(crate) fn fail(&mut self, cause: io::Error) {
        _ = self.socket.shutdown(Shutdown::Both);
        self.hung_up = true;
        self.write_error.get_or_insert(cause);
    }
}
