use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Where to listen or connect: `SCHEME://HOST:PORT` or `SCHEME:///PATH`.
///
/// Any scheme parses. The transport decides whether it serves it.
///
/// ```
/// let address: ferrow_core::Address = "tcp://[::1]:7000".parse()?;
/// assert_eq!(address.host_and_port(), Some(("::1", 7000)));
/// # Ok::<(), ferrow_core::AddressError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    scheme: String,
    place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Place {
    Host(String, u16),
    Path(PathBuf),
}

/// Text that is not an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not an address: {problem}")]
pub struct AddressError {
    text: String,
    problem: &'static str,
}

impl Address {
    /// The `tcp://` address of `socket`.
    pub fn tcp(socket: SocketAddr) -> Self {
        Self::of_socket("tcp", socket)
    }

    /// The address of `socket` under `scheme`.
    pub fn of_socket(scheme: &str, socket: SocketAddr) -> Self {
        let host = match socket {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => socket.ip().to_string(),
        };
        Self { scheme: scheme.to_ascii_lowercase(), place: Place::Host(host, socket.port()) }
    }

    /// The `unix://` address of `path`.
    pub fn unix(path: impl Into<PathBuf>) -> Self {
        Self { scheme: "unix".into(), place: Place::Path(path.into()) }
    }

    /// The part before `://`, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The host, without brackets, and the port. `None` for a path.
    pub fn host_and_port(&self) -> Option<(&str, u16)> {
        match &self.place {
            Place::Host(host, port) => Some((host, *port)),
            Place::Path(_) => None,
        }
    }

    /// The path. `None` for a host and port.
    pub fn path(&self) -> Option<&Path> {
        match &self.place {
            Place::Host(..) => None,
            Place::Path(path) => Some(path),
        }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        parse(text.trim()).map_err(|problem| AddressError { text: text.into(), problem })
    }
}

fn parse(text: &str) -> Result<Address, &'static str> {
    let in_scheme = |c: char| c.is_ascii_alphanumeric() || "+-._".contains(c);
    let (scheme, rest) = text
        .split_once("://")
        .filter(|(scheme, _)| !scheme.is_empty() && scheme.chars().all(in_scheme))
        .ok_or("it has no scheme; write tcp://HOST:PORT or unix:///PATH")?;
    let scheme = scheme.to_ascii_lowercase();
    let place = match (scheme.as_str(), rest.starts_with('/')) {
        ("unix", false) => return Err("the path must be absolute, as in unix:///run/name"),
        ("shm", false) => {
            return Err("it takes the absolute path of a socket, as in shm:///tmp/name");
        }
        ("tcp", true) => return Err("tcp takes a host and a port, as in tcp://127.0.0.1:7000"),
        (_, true) => Place::Path(rest.into()),
        (_, false) => parse_host(rest.trim_end_matches('/'))?,
    };
    Ok(Address { scheme, place })
}

fn parse_host(text: &str) -> Result<Place, &'static str> {
    let (host, port) = text
        .rsplit_once(':')
        .filter(|_| !text.ends_with(']'))
        .ok_or("it has no port; write HOST:PORT")?;
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inner) => {
            let (ip, zone) = inner.split_at(inner.find('%').unwrap_or(inner.len()));
            let ip: Ipv6Addr = ip.parse().map_err(|_| "the brackets hold no IPv6 address")?;
            format!("{ip}{zone}")
        }
        None if host == "*" => "0.0.0.0".into(),
        None if host.is_empty() => return Err("it has no host; 0.0.0.0 means every interface"),
        None if host.contains(':') => {
            return Err("an IPv6 host goes in brackets, as in [::1]:7000");
        }
        None if !host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c)) => {
            return Err("a host name holds only letters, digits, dots and dashes");
        }
        None => host.to_lowercase(),
    };
    let port = port.parse().map_err(|_| "the port must be a number from 0 to 65535")?;
    Ok(Place::Host(host, port))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.scheme)?;
        match &self.place {
            Place::Host(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Place::Host(host, port) => write!(f, "{host}:{port}"),
            Place::Path(path) => write!(f, "{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_as_people_type_them_mean_the_clean_form() {
        for (typed, clean) in [
            (" TCP://LocalHost:80/\r\n", "tcp://localhost:80"),
            ("tcp://*:5555", "tcp://0.0.0.0:5555"),
            ("tcp://[0:0::1]:1", "tcp://[::1]:1"),
            ("tcp://[fe80::1%eth0]:1", "tcp://[fe80::1%eth0]:1"),
            ("unix:///run/my dir/кэш", "unix:///run/my dir/кэш"),
            ("ofi+tcp://node-7:0", "ofi+tcp://node-7:0"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), clean);
        }
    }

    #[test]
    fn a_bad_address_says_what_is_wrong_with_it() {
        for (typed, hint) in [
            ("localhost:80", "no scheme"),
            ("tcp://localhost", "no port"),
            ("tcp://[::1]", "no port"),
            ("tcp://:80", "no host"),
            ("tcp://::1:80", "brackets"),
            ("tcp://a b:80", "host name"),
            ("tcp://a:65536", "0 to 65535"),
            ("tcp:///path", "host and a port"),
            ("unix://run/name", "absolute"),
        ] {
            let message = typed.parse::<Address>().unwrap_err().to_string();
            assert!(message.contains(hint), "{message}");
        }
    }
}
