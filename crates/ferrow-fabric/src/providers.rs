//! What an `ofi+` scheme names, and what this machine has.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::io;
use std::net::{IpAddr, SocketAddr};

use ferrow_core::{Address, Error};

use crate::cards;
use crate::quirks::{Fork, OLDEST_INTERFACE, Quirks, Version};
use crate::raw::{self, Card, Info, Kind, Query, Queue};

/// What every scheme of this crate starts with.
pub const SCHEME_PREFIX: &str = "ofi+";

/// The library on this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survey {
    /// Its major and minor version.
    pub version: (u16, u16),
    /// The providers that can carry connections here, by name.
    pub providers: Vec<ProviderInfo>,
}

/// A provider that can carry connections here.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProviderInfo {
    /// What follows `ofi+` in its addresses.
    pub name: String,
    /// Whether it has connected endpoints, `FI_EP_MSG`.
    pub msg: bool,
    /// Whether it has connectionless ones, `FI_EP_RDM`.
    pub rdm: bool,
    /// The cards that it drives, as `FERROW_FABRIC_CARD` names them. A software provider has none.
    pub cards: Vec<String>,
    /// The setting or version that it lacks, if a connection in plaintext has no direct RMA.
    pub direct_rma_needs: Option<String>,
}

/// Loads libfabric, and asks it what it has.
///
/// # Errors
/// When the library is missing. The message says what to install.
pub fn survey() -> io::Result<Survey> {
    let version = raw::library()?.version();
    let mut found = BTreeMap::new();
    for kind in [Kind::Connected, Kind::Connectionless] {
        let Some(info) = Info::find(query(None, kind, OLDEST_INTERFACE))? else { continue };
        for (name, card) in info.providers().zip(info.cards()) {
            let quirks = Quirks::of(&name, version);
            let new = ProviderInfo {
                name: name.clone(),
                msg: false,
                rdm: false,
                cards: Vec::new(),
                direct_rma_needs: quirks.lending.condition(),
            };
            let entry = found.entry(name).or_insert(new);
            *(if kind == Kind::Connected { &mut entry.msg } else { &mut entry.rdm }) = true;
            let card = cards::name(&card).to_owned();
            if quirks.card_class.is_some() && !entry.cards.contains(&card) {
                entry.cards.push(card);
            }
        }
    }
    Ok(Survey { version, providers: found.into_values().collect() })
}

fn query(provider: Option<&CStr>, kind: Kind, interface: Version) -> Query<'_> {
    Query {
        provider,
        kind,
        source: None,
        destination: None,
        domain: None,
        is_shared: false,
        interface,
    }
}

/// Where the endpoints of one queue are.
pub(crate) struct Place {
    ip: Option<IpAddr>,
    domain: Option<CString>,
    is_shared: bool,
}

/// A provider, and the type of endpoint to use on it.
#[derive(Debug)]
pub(crate) struct Provider {
    scheme: String,
    name: CString,
    pub(crate) kind: Kind,
    pub(crate) uses_ip: bool,
    pub(crate) quirks: Quirks,
    can_share: bool,
    /// Those that may be used.
    cards: Vec<Card>,
    /// Whether its queues go without descriptors, which the kernel would notify of each packet.
    spins: bool,
}

impl Provider {
    /// `ofi+NAME` takes connected endpoints where there are any; `+msg` or `+rdm` chooses.
    /// `+spin` may follow.
    pub(crate) fn of(address: &Address) -> Result<Self, Error> {
        let scheme = address.scheme();
        let Some(wanted) = scheme.strip_prefix(SCHEME_PREFIX).filter(|rest| !rest.is_empty())
        else {
            let served = "ofi+PROVIDER".into();
            return Err(Error::UnsupportedScheme { address: address.clone(), served });
        };
        Self::find(scheme, wanted).map_err(|cause| Error::io(format!("use {address}"), cause))
    }

    fn find(scheme: &str, wanted: &str) -> io::Result<Self> {
        let (wanted, spins) = wanted.strip_suffix("+spin").map_or((wanted, false), |it| (it, true));
        let (name, kinds): (_, &[Kind]) = match wanted.split_once('+') {
            None => (wanted, &[Kind::Connected, Kind::Connectionless]),
            Some((name, "msg")) => (name, &[Kind::Connected]),
            Some((name, "rdm")) => (name, &[Kind::Connectionless]),
            Some((_, other)) => {
                let problem =
                    format!("{other:?} is no type of endpoint; write +msg or +rdm, and +spin last");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
            }
        };
        let quirks = Quirks::of(name, raw::library()?.version());
        if quirks.fork == Fork::RdmaCore && raw::library_is_inherited() {
            let problem = format!(
                "{name} does not work in a process that was forked after its parent used libfabric; \
                 spawn this process instead, or fork it first"
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, problem));
        }
        let name = CString::new(name)?;
        for &kind in kinds {
            // An empty name, or that of a utility provider, would match others.
            let is_it =
                |info: &Info| info.providers().next().is_some_and(|it| name.to_str() == Ok(&it));
            let query = query(Some(&name), kind, quirks.interface);
            if let Some(info) = Info::find(query)?.filter(is_it) {
                raw::prepare_process(&quirks)?;
                let shared = Query { is_shared: true, ..query };
                return Ok(Self {
                    scheme: scheme.into(),
                    quirks,
                    can_share: quirks.max_seats > 1 && Info::find(shared)?.is_some(),
                    cards: quirks
                        .card_class
                        .map_or(Ok(Vec::new()), |_| cards::allowed(info.cards()))?,
                    name,
                    kind,
                    uses_ip: info.uses_ip(),
                    spins,
                });
            }
        }
        let Survey { version: (major, minor), providers } = survey()?;
        let describe = |found: &ProviderInfo| match (found.msg, found.rdm) {
            (true, true) => format!("{} (msg, rdm)", found.name),
            (msg, _) => format!("{} ({})", found.name, if msg { "msg" } else { "rdm" }),
        };
        let list = providers.iter().map(describe).reduce(|list, next| format!("{list}, {next}"));
        let list = list.unwrap_or("none".into());
        let problem = format!("libfabric {major}.{minor} has no {wanted} here; it has {list}");
        Err(io::Error::new(io::ErrorKind::NotFound, problem))
    }

    pub(crate) fn name(&self) -> &[u8] {
        self.name.as_bytes()
    }

    pub(crate) fn address(&self, place: SocketAddr) -> Address {
        Address::of_socket(&self.scheme, place)
    }

    /// Whether a connection may share its queue. In software, only the close of its own endpoint
    /// stops a peer's RMA, but an `encrypted` connection has none.
    pub(crate) fn shares(&self, encrypted: bool) -> bool {
        self.can_share
            && (self.kind == Kind::Connected || self.quirks.close_ends_access || encrypted)
    }

    /// Where to put the endpoints of a connection whose TCP socket is at `own`.
    pub(crate) fn place(&self, own: IpAddr, is_shared: bool) -> io::Result<Place> {
        let Some(class) = self.quirks.card_class else {
            return Ok(Place { ip: self.uses_ip.then_some(own), domain: None, is_shared });
        };
        let Card { domain, ip } =
            cards::choose(&self.cards, own, |card| cards::is_near(class, card)).ok_or_else(
                || {
                    let problem = format!(
                        "{} has no card with an address of the family of {own}",
                        self.scheme
                    );
                    io::Error::new(io::ErrorKind::AddrNotAvailable, problem)
                },
            )?;
        Ok(Place { ip: *ip, domain: Some(CString::new(domain.clone())?), is_shared })
    }

    /// Describes an endpoint at `place`, on a port that the provider chooses.
    pub(crate) fn info(&self, place: &Place, destination: Option<SocketAddr>) -> io::Result<Info> {
        let found = Info::find(Query {
            source: place.ip.map(|ip| (ip, 0).into()),
            destination,
            domain: place.domain.as_deref(),
            is_shared: place.is_shared,
            ..query(Some(&self.name), self.kind, self.quirks.interface)
        })?;
        found.ok_or_else(|| {
            let from = place.ip.map(|ip| format!(" at {ip}")).unwrap_or_default();
            let to = destination.map(|to| format!(" that reaches {}", to.ip())).unwrap_or_default();
            let problem = format!("{} has no interface{from}{to}", self.scheme);
            io::Error::new(io::ErrorKind::AddrNotAvailable, problem)
        })
    }

    pub(crate) fn open_queue<T: Copy>(&self, place: &Place) -> io::Result<Queue<T>> {
        let Quirks { shares_memory, must_be_polled, .. } = self.quirks;
        let sleeps = !(self.spins || shares_memory || must_be_polled);
        Queue::open(self.info(place, None)?, self.quirks, place.is_shared, sleeps)
    }
}
