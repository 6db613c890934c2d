//! Peers by name: at most one shared connection to each other transport.
//!
//! An address says where to dial. Only the hello that comes back says who is there.

use std::collections::BTreeMap;

use ferrow_core::{Address, Class, ConnectOptions, ConnectionId, EndReason, Error, Event};

use super::StreamTransport;
use super::connection::{Aliases, Connection, Phase};
use crate::handshake::{Incarnation, Parameters};
use crate::network::Network;

#[derive(Default)]
pub(super) struct Peers {
    by_address: BTreeMap<Address, ConnectionId>,
    by_incarnation: BTreeMap<Incarnation, ConnectionId>,
    merged: BTreeMap<ConnectionId, ConnectionId>,
}

/// How a peer's request for a shared connection stands to one that this side has.
pub(super) enum SimultaneousOpen {
    None,
    OursWins,
    /// This side's connection goes on, on the peer's stream.
    TheirsWins(ConnectionId),
}

impl Peers {
    pub(super) fn forget(&mut self, id: ConnectionId, connection: &Connection) {
        let Some(aliases) = &connection.aliases else { return };
        for address in &aliases.addresses {
            remove_if(&mut self.by_address, address, id);
        }
        for merged in &aliases.merged {
            self.merged.remove(merged);
        }
        if let Some(peer) = &connection.peer {
            remove_if(&mut self.by_incarnation, peer, id);
        }
    }
}

/// Removes `key`, unless it has come to name a later connection.
fn remove_if<K: Ord>(map: &mut BTreeMap<K, ConnectionId>, key: &K, id: ConnectionId) {
    if map.get(key) == Some(&id) {
        map.remove(key);
    }
}

impl<N: Network> StreamTransport<N> {
    /// The connection that `id` stands for.
    #[inline]
    pub(super) fn resolve(&self, id: ConnectionId) -> ConnectionId {
        if self.peers.merged.is_empty() { id } else { *self.peers.merged.get(&id).unwrap_or(&id) }
    }

    pub(super) fn find_or_dial(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<ConnectionId, Error> {
        // While this side can only wait for a resume, a dial tells whether the peer restarted.
        let is_waiting =
            |known: &Connection| known.phase == Phase::Detached && known.dialler.is_none();
        if let Some(&id) = self.peers.by_address.get(address)
            && let Some(known) = self.connections.get_mut(id)
        {
            if !known.link.is_closing() && !is_waiting(known) {
                return Ok(id);
            }
            if known.peer.is_none() {
                // It goes on as a private connection, so that it cannot close its successor.
                self.peers.forget(id, known);
                known.aliases = None;
            }
        }
        // Either side may rely on a shared connection, so it gives the most.
        let id = self.begin_connect(address, options.clone().with_class(Class::ReliableOrdered))?;
        self.add_aliases(id, Aliases { addresses: vec![address.clone()], merged: Vec::new() });
        Ok(id)
    }

    fn add_aliases(&mut self, id: ConnectionId, new: Aliases) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        let aliases = connection.aliases.get_or_insert_default();
        for address in new.addresses {
            if !aliases.addresses.contains(&address) {
                aliases.addresses.push(address.clone());
            }
            self.peers.by_address.insert(address, id);
        }
        self.peers.merged.extend(new.merged.iter().map(|merged| (*merged, id)));
        aliases.merged.extend(new.merged);
    }

    /// Makes `id` the shared connection to `peer`.
    pub(super) fn share(&mut self, id: ConnectionId, peer: Incarnation) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.aliases.get_or_insert_default();
        if let Some(earlier) = connection.peer.replace(peer) {
            remove_if(&mut self.peers.by_incarnation, &earlier, id);
        }
        self.peers.by_incarnation.insert(peer, id);
    }

    /// The shared connection to `peer`, unless it is on its way out.
    fn shared_with(&self, peer: Incarnation) -> Option<(ConnectionId, &Connection)> {
        let id = *self.peers.by_incarnation.get(&peer)?;
        let connection = self.connections.get(id)?;
        (connection.phase == Phase::Connecting || !connection.link.is_closing())
            .then_some((id, connection))
    }

    /// A shared dial has learnt who answers. Returns whether it should go on with its request.
    pub(super) fn claim_peer(&mut self, id: ConnectionId, peer: Incarnation) -> bool {
        if let Some((existing, known)) =
            self.shared_with(peer).filter(|(existing, _)| *existing != id)
        {
            if known.link.is_closing() {
                self.handle_failed_attempt(id, EndReason::TimedOut);
            } else {
                self.merge(id, existing);
            }
            return false;
        }
        self.share(id, peer);
        if peer == self.incarnation {
            self.loop_back(id);
        }
        peer != self.incarnation
    }

    pub(super) fn simultaneous_open(&self, peer: Incarnation, attempt: u64) -> SimultaneousOpen {
        match self.shared_with(peer) {
            None => SimultaneousOpen::None,
            // A peer that asks anew has given up the connection that it asked for before.
            Some((_, ours)) if ours.dialler.is_none() && attempt > ours.attempt => {
                SimultaneousOpen::None
            }
            Some((id, ours)) if ours.phase == Phase::Connecting && peer < self.incarnation => {
                SimultaneousOpen::TheirsWins(id)
            }
            Some(_) => SimultaneousOpen::OursWins,
        }
    }

    fn merge(&mut self, id: ConnectionId, into: ConnectionId) {
        let Some(merged) = self.remove(id) else { return };
        self.context.events.push(Event::Merged { connection: id, into });
        let mut aliases = merged.aliases.unwrap_or_default();
        aliases.merged.push(id);
        self.add_aliases(into, aliases);
        if let Some(connection) = self.connections.get_mut(into) {
            connection.link.absorb(&mut self.context, merged.link);
        }
        self.open_requested(into);
        self.mark_dirty(into);
        if let Some(deadline) = merged.close_by {
            self.begin_close(into, deadline.duration_since(self.context.now));
        }
    }

    /// Feeds the connection's output to its own input. The protocol is symmetric, so it works.
    fn loop_back(&mut self, id: ConnectionId) {
        self.drop_streams(id);
        let Some(connection) = self.connections.get_mut(id) else { return };
        let parameters = Parameters::new(&self.settings, None);
        connection.phase = Phase::Loopback;
        connection.info.authenticated = true;
        connection.link.set_parameters(parameters, parameters, false);
        connection.link.slack = Default::default();
        connection.link.attach(&self.context);
        self.context.events.push(Event::Connected { connection: id });
        self.mark_dirty(id);
    }
}
