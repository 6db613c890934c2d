//! Tells whether a transport is running on this machine, which TCP cannot.
//!
//! Each binds a name in the abstract namespace of unix sockets. Nothing is ever sent there. The
//! kernel frees the name when the process ends, however it ends.

use std::io;
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

fn address(name: u128) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ferrow-{name:032x}"))
}

/// Holds `name` for as long as the socket is open.
pub(super) fn announce(name: u128) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::bind_addr(&address(name)?)?;
    socket.shutdown(Shutdown::Read).map(|()| socket)
}

/// `None` if the kernel does not say, as when the process is out of descriptors.
pub(super) fn is_present(name: u128) -> Option<bool> {
    match UnixDatagram::unbound().and_then(|socket| socket.connect_addr(&address(name)?)) {
        Ok(()) => Some(true),
        Err(error) => (error.kind() == io::ErrorKind::ConnectionRefused).then_some(false),
    }
}
