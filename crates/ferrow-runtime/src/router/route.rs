use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ferrow_core::support::Activity;
use ferrow_core::{Address, ConnectionId, RegionHandle, Transport};

type Reach = Box<dyn Fn(&Address) -> Result<Address, String> + Send>;

/// One way in which a [`Router`](crate::Router) may reach its peers.
pub struct Route {
    pub(super) name: String,
    pub(super) priority: u8,
    /// The transport, or why there is none.
    pub(super) transport: Result<Box<dyn Transport>, String>,
    pub(super) reach: Reach,
    /// The router's id for each of the transport's connections.
    ids: BTreeMap<ConnectionId, ConnectionId>,
    last_found: Option<(ConnectionId, ConnectionId)>,
    pub(super) activity: Activity,
    /// Whether the transport's descriptor is registered with the router's.
    pub(super) watched: bool,
    /// Whether it has had a connection over shared memory, where its loans save a copy.
    pub(super) shares_memory: bool,
    /// The regions that the transport has yet to let go of.
    pub(super) deregistering: BTreeSet<RegionHandle>,
}

impl Route {
    /// A route over `transport`, which is asked for each peer under the peer's own address. The
    /// highest `priority` is tried first.
    pub fn new(name: &str, priority: u8, transport: Box<dyn Transport>) -> Self {
        Self { transport: Ok(transport), ..Self::unavailable(name, priority, "") }
    }

    /// A route that cannot be used here. `why` shows in every [`Path`](crate::Path) past it.
    pub fn unavailable(name: &str, priority: u8, why: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            priority,
            transport: Err(why.into()),
            reach: Box::new(|peer| Ok(peer.clone())),
            ids: BTreeMap::new(),
            last_found: None,
            activity: Activity::default(),
            watched: false,
            shares_memory: false,
            deregistering: BTreeSet::new(),
        }
    }

    /// Has `reach` give each peer's address on this route, or why the route does not reach it.
    pub fn reaching(
        self,
        reach: impl Fn(&Address) -> Result<Address, String> + Send + 'static,
    ) -> Self {
        Self { reach: Box::new(reach), ..self }
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route")
            .field("name", &self.name)
            .field("priority", &self.priority)
            .finish_non_exhaustive()
    }
}

impl Route {
    #[inline]
    pub(super) fn transport(&mut self) -> Option<&mut (dyn Transport + 'static)> {
        self.transport.as_deref_mut().ok()
    }

    pub(super) fn link(&mut self, inner: ConnectionId, outer: ConnectionId) {
        self.ids.insert(inner, outer);
        let info = self.transport().and_then(|transport| transport.peer_info(inner));
        self.shares_memory |= info.is_some_and(|info| info.address.scheme() == "shm");
    }

    pub(super) fn unlink(&mut self, inner: ConnectionId) {
        self.ids.remove(&inner);
        self.last_found = None;
    }

    #[inline]
    pub(super) fn outer(&mut self, inner: ConnectionId) -> Option<ConnectionId> {
        if self.last_found.is_none_or(|(last, _)| last != inner) {
            self.last_found = Some((inner, *self.ids.get(&inner)?));
        }
        self.last_found.map(|(_, outer)| outer)
    }
}
