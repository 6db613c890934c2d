//! `tcp://` sockets.

use std::net::SocketAddr;
use std::time::Duration;
use std::{io, vec};

use ferrow_os::CloseOnFork;
use socket2::Socket;

/// How long one address has to answer. The kernel's own retries soon lie too far apart to notice
/// in time that a path is back.
pub(crate) const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(2500);

/// A TCP connection in the making, which tries each of a name's addresses in turn.
#[derive(Default)]
pub(crate) struct Dial {
    pub(crate) untried: vec::IntoIter<SocketAddr>,
    pub(crate) socket: Option<CloseOnFork<Socket>>,
}

impl Dial {
    /// Starts on the next address. With none left, the error is the last one, or else `cause`.
    pub(crate) fn advance(&mut self, mut cause: io::Error) -> io::Result<&Socket> {
        self.socket = None;
        for address in &mut self.untried {
            match ferrow_os::tcp_connect(address) {
                Ok(socket) => return Ok(self.socket.insert(socket)),
                Err(error) => cause = error,
            }
        }
        Err(cause)
    }

    /// The socket, once it has connected.
    pub(crate) fn finish(&mut self) -> io::Result<Option<CloseOnFork<Socket>>> {
        let Some(socket) = &self.socket else { return Ok(None) };
        if let Some(error) = socket.take_error()? {
            return Err(error);
        }
        let peer = match socket.peer_addr() {
            Err(error) if error.kind() == io::ErrorKind::NotConnected => return Ok(None),
            peer => peer?,
        };
        // A dial to a free local port can be given that very port, and reach itself.
        if peer == socket.local_addr()? {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(self.socket.take())
    }
}
