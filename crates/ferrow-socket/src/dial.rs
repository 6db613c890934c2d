use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;
use std::{io, vec};

use ferrow_core::{Address, Error};
use ferrow_os::CloseOnFork;
use socket2::{Domain, Socket, Type};

use crate::stream::Medium;

/// How long one address has to answer. The kernel's own retries soon lie too far apart to notice
/// in time that a path is back.
pub(crate) const TURN: Duration = Duration::from_millis(2500);

/// What an address means to a socket.
pub(crate) enum Target<'a> {
    Path(&'a Path, Medium),
    Ip(SocketAddr),
    Name(&'a str, u16),
}

impl<'a> Target<'a> {
    pub(crate) fn of(address: &'a Address) -> Result<Self, Error> {
        match (address.scheme(), address.path(), address.host_and_port()) {
            ("unix", Some(path), _) => Ok(Self::Path(path, Medium::Unix)),
            ("shm", Some(path), _) => Ok(Self::Path(path, Medium::Shm)),
            ("tcp", _, Some((host, port))) => Ok(host
                .parse()
                .map_or(Self::Name(host, port), |ip: IpAddr| Self::Ip((ip, port).into()))),
            _ => Err(Error::UnsupportedScheme {
                address: address.clone(),
                served: "tcp, unix and shm".into(),
            }),
        }
    }
}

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
            match start(address) {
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

fn start(address: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
    let socket = CloseOnFork::new(Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?);
    socket.set_tcp_nodelay(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}
