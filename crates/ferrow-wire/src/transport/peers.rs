//! Peers by name: at most one shared connection to each other transport.
//!
//! An address says where to dial. Only the hello that comes back says who is there.

use std::collections::BTreeMap;

use ferrow_core::{Address, Class, ConnectOptions, ConnectionId, EndReason, Error, Event};

use super::StreamTransport;
use super::connection::{Connection, Names, Phase};
use crate::Network;
use crate::handshake::Incarnation;
use crate::link::Terms;

#[derive(Default)]
pub(super) struct Peers {
    by_address: BTreeMap<Address, ConnectionId>,
    by_incarnation: BTreeMap<Incarnation, ConnectionId>,
    merged: BTreeMap<ConnectionId, ConnectionId>,
}

/// How a peer's request for a shared connection stands to one that this side has.
pub(super) enum Crossing {
    None,
    OursWins,
    /// This side's connection goes on, on the peer's stream.
    TheirsWins(ConnectionId),
}

impl Peers {
    pub(super) fn forget(&mut self, id: ConnectionId, connection: &Connection) {
        let Some(names) = &connection.names else { return };
        for address in &names.addresses {
            remove_if(&mut self.by_address, address, id);
        }
        for merged in &names.merged {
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
                known.names = None;
            }
        }
        // Either side may rely on a shared connection, so it gives the most.
        let id = self.begin_connect(address, options.clone().with_class(Class::ReliableOrdered))?;
        self.add_names(id, Names { addresses: vec![address.clone()], merged: Vec::new() });
        Ok(id)
    }

    fn add_names(&mut self, id: ConnectionId, new: Names) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        let names = connection.names.get_or_insert_default();
        for address in new.addresses {
            if !names.addresses.contains(&address) {
                names.addresses.push(address.clone());
            }
            self.peers.by_address.insert(address, id);
        }
        self.peers.merged.extend(new.merged.iter().map(|merged| (*merged, id)));
        names.merged.extend(new.merged);
    }

    /// Makes `id` the shared connection to `peer`.
    pub(super) fn share(&mut self, id: ConnectionId, peer: Incarnation) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.names.get_or_insert_default();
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

    pub(super) fn crossing(&self, peer: Incarnation, attempt: u64) -> Crossing {
        match self.shared_with(peer) {
            None => Crossing::None,
            // A peer that asks anew has given up the connection that it asked for before.
            Some((_, ours)) if ours.dialler.is_none() && attempt > ours.attempt => Crossing::None,
            Some((id, ours)) if ours.phase == Phase::Connecting && peer < self.incarnation => {
                Crossing::TheirsWins(id)
            }
            Some(_) => Crossing::OursWins,
        }
    }

    fn merge(&mut self, id: ConnectionId, into: ConnectionId) {
        let Some(merged) = self.remove(id) else { return };
        self.context.events.push(Event::Merged { connection: id, into });
        let mut names = merged.names.unwrap_or_default();
        names.merged.push(id);
        self.add_names(into, names);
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
        let terms = Terms::new(&self.settings, None);
        connection.phase = Phase::Looped;
        connection.info.authenticated = true;
        connection.link.agree(terms, terms, false);
        connection.link.attach(&self.context);
        self.context.events.push(Event::Connected { connection: id });
        self.mark_dirty(id);
    }
}
