use std::io;
use std::net::SocketAddr;

use ferrow_core::{Address, Error};
use ferrow_os::{CloseOnFork, Lookup};
use socket2::{Domain, Socket, Type};

use crate::dial::Target;
use crate::policy::Policy;
use crate::stream::Medium;
use crate::unix::{self, SocketFile};

/// The kernel cuts this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

pub(crate) struct Listener {
    /// Removed while the socket still listens, so that it cannot be a successor's by then.
    _file: Option<SocketFile>,
    pub(crate) medium: Medium,
    pub(crate) socket: CloseOnFork<Socket>,
    pub(crate) address: Address,
}

impl Listener {
    pub(crate) fn bind(address: &Address, lookup: &Lookup, policy: Policy) -> Result<Self, Error> {
        let explain = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AddrInUse => Error::AddressInUse(address.clone()),
            _ => Error::io(format!("listen on {address}"), cause),
        };
        let candidates = match Target::of(address)? {
            Target::Path(path, medium) => {
                let (socket, file) = unix::listen(path, BACKLOG, policy.group).map_err(explain)?;
                return Ok(Self {
                    _file: Some(file),
                    medium,
                    socket: CloseOnFork::new(socket),
                    address: address.clone(),
                });
            }
            Target::Ip(ip) => vec![ip],
            Target::Name(host, port) => lookup(host, port).map_err(explain)?,
        };
        let mut failure = io::Error::other("the name has no address");
        for candidate in candidates {
            if !policy.beyond_loopback && !candidate.ip().to_canonical().is_loopback() {
                return Err(Error::SecretRequired(address.clone()));
            }
            match Self::bind_tcp(candidate) {
                Ok(listener) => return Ok(listener),
                // On another address it would be a second server under the same name.
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                    return Err(explain(cause));
                }
                Err(cause) => failure = cause,
            }
        }
        Err(explain(failure))
    }

    fn bind_tcp(address: SocketAddr) -> io::Result<Self> {
        let socket = CloseOnFork::new(Socket::new(
            Domain::for_address(address),
            Type::STREAM.nonblocking(),
            None,
        )?);
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit this. The link does its own coalescing.
        socket.set_tcp_nodelay(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self { _file: None, medium: Medium::Tcp, socket, address: Address::tcp(bound) })
    }

    /// The next caller, and where it comes from.
    pub(crate) fn accept(&self) -> io::Result<(CloseOnFork<Socket>, Address)> {
        let (socket, from) =
            self.socket.accept4(nix::libc::SOCK_NONBLOCK | nix::libc::SOCK_CLOEXEC)?;
        let from = from.as_socket().map_or_else(|| self.address.clone(), Address::tcp);
        Ok((CloseOnFork::new(socket), from))
    }
}
