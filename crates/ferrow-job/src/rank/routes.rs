//! The three routes of a job, and the addresses that its ranks exchange for them.

use ferrow_core::{Address, Transport};
use ferrow_oob::{Channel, Error};
use ferrow_runtime::Route;
use ferrow_socket::plaintext_from_environment;

use super::bootstrap::Bootstrap;
use super::interfaces::{ip_of, tcp_address};
use super::{transport, variable};

const OFF_VARIABLE: &str = "FERROW_ROUTES_OFF";
const SWITCHED_OFF: &str = "FERROW_ROUTES_OFF switches it off";
const NAMES: [&str; 3] = ["shm", "tcp", "oob"];

/// Listens on each route, and puts its address for the next fence.
pub(super) fn publish(
    channel: &Channel,
    rank: u32,
    bootstrap: Option<&Bootstrap>,
    relayed: Box<dyn Transport>,
) -> Result<[Route; 3], Error> {
    let (off, plaintext) = (switched_off()?, plaintext_from_environment()?);
    bootstrap.map_or(Ok(()), |bootstrap| channel.put(&key("node"), bootstrap.node.as_bytes()))?;
    let direct = |name: &'static str, priority, address: Result<Address, String>| {
        let on = if off.contains(&name) { Err(SWITCHED_OFF.into()) } else { address };
        match on.and_then(|address| listen(channel, name, &address, plaintext)) {
            Ok(transport) => {
                let channel = channel.clone();
                Route::new(name, priority, transport).reaching(move |to| find(&channel, name, to))
            }
            Err(why) => Route::unavailable(name, priority, why),
        }
    };
    let socket = channel.session().socket_of(rank);
    let shm = socket.to_str().and_then(|path| format!("shm://{path}").parse().ok());
    // Switched off or not, this route is polled: failures are reported over it.
    let mut oob = Route::new("oob", 1, relayed);
    if off.contains(&"oob") {
        oob = oob.reaching(|_| Err(SWITCHED_OFF.into()));
    }
    Ok([
        direct("shm", 3, shm.ok_or_else(|| format!("{socket:?} is not UTF-8"))),
        direct("tcp", 2, Ok(tcp_address(bootstrap.is_some_and(|it| it.spans_machines))?)),
        oob,
    ])
}

fn listen(
    channel: &Channel,
    route: &str,
    address: &Address,
    plaintext: bool,
) -> Result<Box<dyn Transport>, String> {
    let listening = || -> Result<_, Error> {
        let mut transport = transport(channel.secret(), plaintext)?;
        channel.put(&key(route), transport.listen(address)?.to_string().as_bytes())?;
        Ok(transport)
    };
    listening().map_err(|error| error.to_string())
}

fn find(channel: &Channel, route: &str, peer: &Address) -> Result<Address, String> {
    let rank = channel.job().rank_at(peer).ok_or("it is no rank of this job")?;
    let text = channel.get(rank, &key(route)).ok_or("the peer does not listen on it")?;
    let address: Address = String::from_utf8_lossy(&text).parse().map_err(|it| format!("{it}"))?;
    // Here, that path or loopback port may well be another rank's.
    let is_local_only = ip_of(&address).is_none_or(|ip| ip.is_loopback());
    let node = |rank| channel.get(rank, &key("node"));
    let is_here = channel.local_ranks().contains(&rank)
        || node(rank).is_some_and(|it| Some(it) == node(channel.rank().unwrap_or(rank)));
    if is_local_only && !is_here {
        return Err("the peer is under another daemon, and listens only on its machine".into());
    }
    Ok(address)
}

fn key(route: &str) -> String {
    format!("ferrow.{route}")
}

fn switched_off() -> Result<Vec<&'static str>, Error> {
    let list = variable(OFF_VARIABLE);
    let words = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|it| !it.is_empty());
    let known = |word: &str| {
        NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(word)).ok_or_else(|| {
            Error::Invalid(format!(
                "{OFF_VARIABLE} names {word:?}; the routes are shm, tcp and oob"
            ))
        })
    };
    words.map(known).collect()
}
