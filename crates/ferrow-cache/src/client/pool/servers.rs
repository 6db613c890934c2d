//! Which servers a client is to use.

use std::str::FromStr;
use std::sync::Arc;
use std::{env, fmt};

use ferrow_core::{Address, TransportFactory};

use super::local_address;
use crate::model::{Error, Result};

const RMA_BYTES: usize = 4 << 20;

/// One server, or the members of a pool in any order. An `Address` is one server.
///
/// ```
/// let pool: ferrow_cache::Servers = "tcp://node-1:7000, tcp://node-2:7000,".parse()?;
/// assert_eq!(pool.addresses().count(), 2);
/// # Ok::<(), ferrow_cache::Error>(())
/// ```
#[derive(Clone)]
pub struct Servers {
    pub(super) addresses: Vec<Address>,
    /// Those that are reached over other transports than the client's.
    pub(super) groups: Vec<(Arc<dyn TransportFactory>, Vec<Address>)>,
    pub(super) local: Option<Address>,
    pub(super) rma_bytes: usize,
}

impl Servers {
    /// The servers at `addresses`.
    pub fn new(addresses: impl IntoIterator<Item = Address>) -> Self {
        Self {
            addresses: distinct(addresses),
            groups: Vec::new(),
            local: None,
            rma_bytes: RMA_BYTES,
        }
    }

    /// What a user means: the comma-separated `list`, or else that in `FERROW_SERVER`, or else the
    /// local server. A pool is given the [`local_address`] as its [local](Self::with_local) one.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a list that cannot be read, or as for `local_address`.
    pub fn resolve(list: Option<&str>) -> Result<Self> {
        let variable = env::var_os("FERROW_SERVER").unwrap_or_default();
        let servers: Self = match (list, variable.to_string_lossy().trim()) {
            (Some(list), _) => list.parse()?,
            (None, "") => Self::new([local_address()?]),
            (None, list) => list
                .parse()
                .map_err(|error| Error::Invalid(format!("cannot use FERROW_SERVER: {error}")))?,
        };
        let local = (servers.addresses.len() > 1).then(local_address).and_then(Result::ok);
        Ok(Self { local, ..servers })
    }

    /// Adds members that need other transports than the client's, as when they have another secret.
    pub fn with_group(
        mut self,
        transports: impl TransportFactory + 'static,
        addresses: impl IntoIterator<Item = Address>,
    ) -> Self {
        self.groups.push((Arc::new(transports), distinct(addresses)));
        self
    }

    /// Reads through shared memory from the server at the unix `address`, if it is one of the
    /// members. So every node can be given the same list.
    pub fn with_local(self, address: Address) -> Self {
        Self { local: Some(address), ..self }
    }

    /// Sets from how many bytes on one server's part of a batch comes by RMA: 4 MiB by default. It
    /// does so only on a fabric, and only for rows of 128 KiB and more.
    pub fn rma_from(self, bytes: usize) -> Self {
        Self { rma_bytes: bytes, ..self }
    }

    /// Every address that was listed.
    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.addresses.iter().chain(self.groups.iter().flat_map(|(_, addresses)| addresses))
    }
}

fn distinct(addresses: impl IntoIterator<Item = Address>) -> Vec<Address> {
    let mut addresses = Vec::from_iter(addresses);
    addresses.sort();
    addresses.dedup();
    addresses
}

impl From<Address> for Servers {
    fn from(address: Address) -> Self {
        Self::new([address])
    }
}

impl From<&Address> for Servers {
    fn from(address: &Address) -> Self {
        address.clone().into()
    }
}

impl FromStr for Servers {
    type Err = Error;

    /// Commas or line ends part the addresses. A comma may also lie within a socket's path.
    fn from_str(list: &str) -> Result<Self> {
        let mut items: Vec<String> = Vec::new();
        for piece in list.trim_start_matches('\u{feff}').split([',', '\n']) {
            match items.last_mut() {
                _ if piece.trim().is_empty() => {}
                Some(path) if path.contains(":///") && !piece.contains(':') => {
                    path.extend([",", piece]);
                }
                _ => items.push(piece.trim_start().into()),
            }
        }
        if let Some(item) = items.iter().find(|item| item.matches("://").count() > 1) {
            return Err(Error::Invalid(format!(
                "{item:?} is several addresses; put commas between"
            )));
        } else if items.is_empty() {
            return Err(Error::Invalid("the list of servers is empty".into()));
        }
        let addresses: Result<Vec<Address>, _> = items.iter().map(|item| item.parse()).collect();
        addresses.map(Self::new).map_err(|error| Error::Invalid(error.to_string()))
    }
}

impl fmt::Debug for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.addresses().map(Address::to_string)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(list: &str) -> String {
        list.parse::<Servers>().map_or_else(|error| error.to_string(), |it| format!("{it:?}"))
    }

    #[test]
    fn lists_as_people_type_them_mean_the_clean_one() {
        for typed in [
            " tcp://b:1 , tcp://a:1, ",
            "\u{feff}tcp://a:1\r\ntcp://b:1\r\n",
            "tcp://a:1,,TCP://B:1,tcp://a:1",
        ] {
            assert_eq!(read(typed), r#"["tcp://a:1", "tcp://b:1"]"#);
        }
        assert_eq!(read("unix:///a,b/c, tcp://a:1"), r#"["tcp://a:1", "unix:///a,b/c"]"#);
    }

    #[test]
    fn a_bad_list_says_what_is_wrong_with_it() {
        assert!(read(" , ").contains("empty"));
        assert!(read("tcp://a:1 tcp://b:1").contains("commas"));
        assert!(read("unix:///a,b:1").contains(r#""b:1" is not an address"#));
    }
}
