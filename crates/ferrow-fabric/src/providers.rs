//! What an `ofi+` scheme names, and what this machine has.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ferrow_core::{Address, Error};

use crate::quirks::Quirks;
use crate::raw::{self, Domain, Fabric, Info, Kind, Query};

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
}

/// Loads libfabric, and asks it what it has.
///
/// # Errors
/// When the library is missing. The message says what to install.
pub fn survey() -> io::Result<Survey> {
    let version = raw::library()?.version();
    let mut found = BTreeMap::new();
    for kind in [Kind::Connected, Kind::Connectionless] {
        for name in anywhere(None, kind)?.iter().flat_map(Info::providers) {
            let entry =
                found.entry(name.clone()).or_insert(ProviderInfo { name, msg: false, rdm: false });
            *(if kind == Kind::Connected { &mut entry.msg } else { &mut entry.rdm }) = true;
        }
    }
    Ok(Survey { version, providers: found.into_values().collect() })
}

fn anywhere(provider: Option<&CStr>, kind: Kind) -> io::Result<Option<Info>> {
    Info::find(Query { provider, kind, source: None, destination: None })
}

/// A provider, and the type of endpoint to use on it.
#[derive(Debug)]
pub(crate) struct Provider {
    scheme: String,
    name: CString,
    pub(crate) kind: Kind,
    pub(crate) uses_ip: bool,
    pub(crate) quirks: Quirks,
    library_version: (u16, u16),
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
        let quirks = Quirks::of(name);
        if quirks.ends_at_fork && raw::library_is_inherited() {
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
            if let Some(info) = anywhere(Some(&name), kind)?.filter(is_it) {
                return Ok(Self {
                    scheme: scheme.into(),
                    quirks,
                    library_version: raw::library()?.version(),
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

    pub(crate) fn check_lending(&self) -> io::Result<()> {
        self.quirks.check_lending(self.library_version)
    }

    pub(crate) fn address(&self, place: SocketAddr) -> Address {
        Address::of_socket(&self.scheme, place)
    }

    /// Describes an endpoint at `source`. Without one, a provider would take its first card.
    pub(crate) fn info(
        &self,
        source: SocketAddr,
        destination: Option<SocketAddr>,
    ) -> io::Result<Info> {
        let (provider, kind) = (Some(&*self.name), self.kind);
        let find = |source| {
            Info::find(Query {
                provider,
                kind,
                source: self.uses_ip.then_some(source),
                destination,
            })
        };
        if let Some(info) = find(source)? {
            return Ok(info);
        }
        // verbs binds the port just to answer, and finds nothing if it cannot.
        if source.port() != 0 && find(SocketAddr::new(source.ip(), 0))?.is_some() {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        let problem = format!("{} has no interface for {}", self.scheme, source.ip());
        Err(io::Error::new(io::ErrorKind::AddrNotAvailable, problem))
    }

    pub(crate) fn domain(&self, fabric: Arc<Fabric>, info: &Info) -> io::Result<Domain> {
        let Quirks { shares_memory, must_be_polled, .. } = self.quirks;
        Domain::open(fabric, info, !(self.spins || shares_memory || must_be_polled))
    }
}
