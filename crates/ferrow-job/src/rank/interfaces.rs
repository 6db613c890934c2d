//! The address at which the job's other machines reach this one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use ferrow_core::Address;
use ferrow_oob::Error;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::unistd::gethostname;

use super::variable;

const HOST_VARIABLE: &str = "FERROW_HOST";
/// Hydra sets it to the name by which it knows the machine.
const HYDRA_VARIABLE: &str = "MPIR_CVAR_CH3_INTERFACE_HOSTNAME";

/// Where to listen: as `FERROW_HOST` says, or else on loopback unless the job `spans_machines`.
pub(super) fn tcp_address(spans_machines: bool) -> Result<Address, Error> {
    let host = variable(HOST_VARIABLE);
    let at = |ip| Address::tcp(SocketAddr::new(ip, 0));
    let address = match host.as_str() {
        "" if spans_machines => external_address().map(at),
        "" => Some(at(Ipv4Addr::LOCALHOST.into())),
        bare if bare.parse::<Ipv6Addr>().is_ok() => format!("tcp://[{bare}]:0").parse().ok(),
        host => match interfaces().into_iter().find(|(name, _)| name == host) {
            Some((_, ip)) => Some(at(ip)),
            None => format!("tcp://{host}:0").parse().ok(),
        },
    };
    address.filter(|it| !ip_of(it).is_some_and(|ip| ip.is_unspecified())).ok_or_else(|| {
        Error::Invalid(format!(
            "{HOST_VARIABLE} is {host:?}; give the one name, IP address or interface, without a \
             port, at which other ranks reach this machine"
        ))
    })
}

pub(super) fn ip_of(address: &Address) -> Option<IpAddr> {
    address.host_and_port()?.0.split('%').next()?.parse().ok()
}

/// Of the machine's addresses beyond loopback, one that its name leads to, or else the first.
fn external_address() -> Option<IpAddr> {
    let own =
        Vec::from_iter(interfaces().into_iter().map(|(_, ip)| ip).filter(|it| !it.is_loopback()));
    if own.len() == 1 {
        return Some(own[0]);
    }
    let names =
        [variable(HYDRA_VARIABLE), gethostname().unwrap_or_default().to_string_lossy().into()];
    let named = names.into_iter().filter_map(|name| (name, 0).to_socket_addrs().ok());
    named.flatten().map(|it| it.ip()).find(|ip| own.contains(ip)).or(own.first().copied())
}

/// The addresses of the interfaces that are up, IPv4 first. One that needs a zone is left out.
fn interfaces() -> Vec<(String, IpAddr)> {
    let up =
        getifaddrs().into_iter().flatten().filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
    let mut found = Vec::from_iter(up.filter_map(|interface| {
        let address = interface.address?;
        let v6 = || Some(address.as_sockaddr_in6().filter(|it| it.scope_id() == 0)?.ip().into());
        Some((
            interface.interface_name,
            address.as_sockaddr_in().map(|it| it.ip().into()).or_else(v6)?,
        ))
    }));
    found.sort_by_key(|(_, ip): &(_, IpAddr)| ip.is_ipv6());
    found
}
