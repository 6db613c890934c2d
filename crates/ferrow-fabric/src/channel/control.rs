//! The TCP connection that stands beside a connectionless endpoint.
//!
//! Such an endpoint has no listener, may have no IP address, and hears nothing of a peer's death.
//! So the two sides swap their endpoints' names over TCP, and then say no more: the end of that
//! connection means that the peer has stopped using its endpoint for good.

use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ferrow_os::CloseOnFork;
use nix::libc;
use socket2::Socket;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::providers::Provider;
use crate::raw::MAX_NAME_BYTES;

/// A version, and then six letters.
const PREAMBLE: [u8; 8] = *b"\x01\x00FRWOFI";

/// All that one side says.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    preamble: [u8; 8],
    /// What packets to this side must carry, since anybody can send to its endpoint.
    pub(crate) token: U32,
    provider: [u8; 20],
    pub(crate) name: [u8; MAX_NAME_BYTES],
}

impl Hello {
    pub(crate) fn new(provider: &Provider, token: u32, name: [u8; MAX_NAME_BYTES]) -> Self {
        let provider = std::array::from_fn(|at| *provider.name().get(at).unwrap_or(&0));
        Self { preamble: PREAMBLE, token: token.into(), provider, name }
    }
}

pub(crate) struct ControlSocket {
    pub(crate) socket: Arc<CloseOnFork<Socket>>,
    received: Vec<u8>,
    has_ended: bool,
}

/// An error for a listener that is of another kind, since it gives no reason of its own.
pub(crate) fn mismatch() -> io::Error {
    let problem = "the other side hung up; do both use the same provider and type of endpoint?";
    io::Error::new(io::ErrorKind::ConnectionAborted, problem)
}

impl ControlSocket {
    pub(crate) fn new(socket: CloseOnFork<Socket>) -> Self {
        Self { socket: Arc::new(socket), received: Vec::new(), has_ended: false }
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// This side's address and the peer's, once they are connected.
    pub(crate) fn ends(&self) -> io::Result<Option<[SocketAddr; 2]>> {
        self.socket.take_error()?.map_or(Ok(()), Err)?;
        let ends = [self.socket.local_addr(), self.socket.peer_addr()].map(|end| {
            let mut end = end.ok()?.as_socket()?;
            end.set_ip(end.ip().to_canonical());
            Some(end)
        });
        Ok(ends[0].zip(ends[1]).map(Into::into))
    }

    pub(crate) fn send(&self, hello: &Hello) -> io::Result<()> {
        // A new socket has room for it all.
        match self.socket.send_with_flags(hello.as_bytes(), libc::MSG_NOSIGNAL)? {
            sent if sent == size_of::<Hello>() => Ok(()),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    /// The peer's hello, once it is whole.
    pub(crate) fn receive(&mut self, provider: &Provider) -> io::Result<Option<Hello>> {
        let missing = size_of::<Hello>() - self.received.len();
        let read = (&**self.socket).take(missing as u64).read_to_end(&mut self.received);
        let waits = read.is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock);
        let expected = Hello::new(provider, 0, [0; _]);
        if let Some([low, high, letters @ ..]) = self.received.first_chunk::<8>()
            && *letters == PREAMBLE[2..]
            && let version @ (0 | 2..) = u16::from_le_bytes([*low, *high])
        {
            let problem = format!("the other side has version {version} of the packets, and not 1");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        match Hello::read_from_bytes(&self.received) {
            _ if self.received.iter().zip(PREAMBLE).any(|(got, due)| *got != due) => {
                Err(mismatch())
            }
            Ok(hello) if hello.provider == expected.provider => Ok(Some(hello)),
            Err(_) if waits => Ok(None),
            _ => Err(mismatch()),
        }
    }

    /// Whether the peer has stopped using its endpoint.
    pub(crate) fn has_ended(&mut self) -> bool {
        // Up to one hello may be unread. Anything after it counts as the end.
        let room = (size_of::<Hello>() + 1).saturating_sub(self.received.len());
        let read = (&**self.socket).take(room as u64).read_to_end(&mut self.received);
        self.has_ended |= !read.is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock);
        self.has_ended
    }

    /// Tells the peer that this side has stopped using its endpoint.
    pub(crate) fn hang_up(&self) {
        // It fails only if the connection has ended already.
        _ = self.socket.shutdown(Shutdown::Write);
    }
}
