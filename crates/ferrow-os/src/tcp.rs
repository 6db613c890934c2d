//! Non-blocking TCP sockets that a forked child does not keep open.

use std::io;
use std::net::SocketAddr;

use nix::libc;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::fork::CloseOnFork;

/// The backlog to give listen(2). The kernel cuts it to `net.core.somaxconn`.
pub const LISTEN_BACKLOG: i32 = 65_535;

fn open(address: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // Accepted sockets inherit this. Callers do their own coalescing.
    socket.set_tcp_nodelay(true)?;
    Ok(CloseOnFork::new(socket))
}

/// Listens at `address`. Returns the socket, and the address as bound.
///
/// # Errors
/// As bind(2).
pub fn tcp_listen(address: SocketAddr) -> io::Result<(CloseOnFork<Socket>, SocketAddr)> {
    let socket = open(address)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(LISTEN_BACKLOG)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

/// Starts to connect to `address`. The socket becomes writable once that has worked or failed.
///
/// # Errors
/// Those that connect(2) gives at once.
pub fn tcp_connect(address: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
    let socket = open(address)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Takes the next connection from a TCP or unix `listener`, with the address that it came from.
///
/// # Errors
/// As accept(2).
pub fn accept(listener: &Socket) -> io::Result<(CloseOnFork<Socket>, SockAddr)> {
    let (socket, from) = listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
    Ok((CloseOnFork::new(socket), from))
}
