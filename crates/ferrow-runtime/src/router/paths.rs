use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ferrow_core::Address;
use parking_lot::Mutex;

/// The most peers that are remembered. Past that, an arbitrary one is forgotten.
pub(super) const MAX_PEERS: usize = 65_536;

/// The route that a peer is on, or was last on, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The route's name.
    pub route: String,
    /// Whether the peer dialled, and so chose the route.
    pub chosen_by_peer: bool,
    /// The better routes, each with why it was not taken.
    pub passed_over: Vec<(String, String)>,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.chosen_by_peer, &self.passed_over[..]) {
            (true, _) => write!(f, "{} (the peer chose it)", self.route),
            (false, []) => write!(f, "{} (the best route)", self.route),
            (false, passed_over) => write!(f, "{} ({})", self.route, list(passed_over)),
        }
    }
}

pub(super) fn list(routes: &[(String, String)]) -> String {
    routes.iter().map(|(route, why)| format!("{route}: {why}")).collect::<Vec<_>>().join("; ")
}

/// Shows which route each peer of a [`Router`](crate::Router) is on. It stays current wherever
/// the router goes, and clones share it.
#[derive(Clone, Debug, Default)]
pub struct Paths(Arc<Mutex<BTreeMap<Address, Record>>>);

#[derive(Debug)]
struct Record {
    path: Path,
    /// The routes on which a connection to the peer died, oldest first, and how.
    failures: Vec<(String, String)>,
}

impl Paths {
    /// The path of the latest connection to `peer`.
    pub fn of(&self, peer: &Address) -> Option<Path> {
        self.0.lock().get(peer).map(|record| record.path.clone())
    }

    /// Every peer's path.
    pub fn all(&self) -> Vec<(Address, Path)> {
        self.0.lock().iter().map(|(peer, record)| (peer.clone(), record.path.clone())).collect()
    }

    pub(super) fn record(&self, peer: &Address, path: Path) {
        let mut records = self.0.lock();
        let mut failures = records.remove(peer).map(|record| record.failures).unwrap_or_default();
        failures.retain(|(route, _)| *route != path.route);
        if records.len() >= MAX_PEERS {
            records.pop_first();
        }
        records.insert(peer.clone(), Record { path, failures });
    }

    pub(super) fn record_failure(&self, peer: &Address, route: &str, how: String) {
        if let Some(record) = self.0.lock().get_mut(peer) {
            record.failures.retain(|(earlier, _)| earlier != route);
            record.failures.push((route.into(), how));
        }
    }

    pub(super) fn failures(&self, peer: &Address) -> Vec<(String, String)> {
        self.0.lock().get(peer).map(|record| record.failures.clone()).unwrap_or_default()
    }
}
