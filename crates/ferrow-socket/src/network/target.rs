use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use ferrow_core::{Address, Error};

/// What carries a stream's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SocketKind {
    Tcp,
    Unix,
    Shm,
}

/// What an address means to a socket.
pub(crate) enum Target<'a> {
    Path(&'a Path, SocketKind),
    Ip(SocketAddr),
    Name(&'a str, u16),
}

impl<'a> Target<'a> {
    pub(crate) fn of(address: &'a Address) -> Result<Self, Error> {
        match (address.scheme(), address.path(), address.host_and_port()) {
            ("unix", Some(path), _) => Ok(Self::Path(path, SocketKind::Unix)),
            ("shm", Some(path), _) => Ok(Self::Path(path, SocketKind::Shm)),
            ("tcp", _, Some((host, port))) => match host.parse::<IpAddr>() {
                Ok(ip) => Ok(Self::Ip((ip, port).into())),
                Err(_) => Ok(Self::Name(host, port)),
            },
            _ => Err(Error::UnsupportedScheme {
                address: address.clone(),
                served: "tcp, unix and shm".into(),
            }),
        }
    }
}
