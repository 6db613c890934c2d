//! One shared connection to each peer, whichever routes the two sides dial on.
//!
//! On one route its transport sees to that. Across routes the routers do, by their names.

use ferrow_core::{Address, Bytes, ConnectOptions, ConnectionId, Error, Event, Transport};

use super::Router;
use super::connection::{Connection, Subflow};

/// Starts the payload of a named router's shared request: a version, and then six letters. A
/// length of two bytes, the name and the owner's payload follow.
const NAME_PREFIX: &[u8; 8] = b"\x01\x00FRWRTR";
/// The reason with which a router rejects a request that crossed its own.
pub(super) const SIMULTANEOUS_DIAL: &str =
    "ferrow router: the connection is being made the other way";

fn prepend_name(name: &Address, payload: &[u8]) -> Bytes {
    let name = name.to_string();
    [NAME_PREFIX, &(name.len() as u16).to_le_bytes()[..], name.as_bytes(), payload].concat().into()
}

fn split_name(payload: &Bytes) -> Option<(Address, Bytes)> {
    let (length, rest) = payload.strip_prefix(NAME_PREFIX)?.split_first_chunk()?;
    let (name, rest) = rest.split_at_checked(u16::from_le_bytes(*length).into())?;
    Some((str::from_utf8(name).ok()?.parse().ok()?, payload.slice_ref(rest)))
}

impl Router {
    fn shared_with(&mut self, peer: &Address) -> Option<(ConnectionId, &mut Connection)> {
        let id = *self.by_name.get(peer)?;
        self.get(id).filter(|routed| routed.close_by.is_none()).map(|routed| (id, routed))
    }

    pub(super) fn find_or_dial(
        &mut self,
        peer: &Address,
        options: &ConnectOptions,
    ) -> Result<ConnectionId, Error> {
        if let Some((id, _)) = self.shared_with(peer) {
            self.accept_for_owner(id);
            return Ok(id);
        }
        let mut options = options.clone().with_class(Default::default());
        if let Some(name) = &self.name {
            options.payload = prepend_name(name, &options.payload);
        }
        self.dial(peer, options, true)
    }

    /// Asking for a peer accepts its request.
    fn accept_for_owner(&mut self, id: ConnectionId) {
        if let Some(subflow) =
            self.get(id).filter(|routed| !routed.dialled).and_then(|routed| routed.subflow)
        {
            _ = self.on_subflow(subflow, |transport| transport.accept(subflow.id));
        }
    }

    pub(super) fn handle_request(&mut self, subflow: Subflow, payload: Bytes) {
        let transport = self.routes[subflow.route].transport();
        let Some(info) = transport.and_then(|it| it.peer_info(subflow.id)) else {
            return;
        };
        let name_and_payload = split_name(&payload).filter(|_| info.shared && self.name.is_some());
        let named = name_and_payload.is_some();
        let (peer, payload) = name_and_payload.unwrap_or((info.address, payload));

        let has_precedence = self.name.as_ref().is_some_and(|own| *own < peer);
        let (mut replaces, mut absorbs) = (named, None);
        // The dial that gave way to ours may arrive at any time, even once ours has closed, and has
        // nobody at its other end. A peer that means its request asks again.
        let may_be_stale = named && self.stale_requesters.remove(&peer);
        let own = self.by_name.get(&peer).and_then(|id| Some((*id, self.find(*id).ok()?)));
        match own.filter(|(_, ours)| named && ours.dialled) {
            None if !may_be_stale => {}
            Some((_, ours))
                if ours.subflow.is_some_and(|own| own.route == subflow.route)
                    && (ours.search.is_some() || ours.close_by.is_none()) =>
            {
                replaces = false
            }
            Some((id, ours))
                if ours.search.is_some()
                    && !(has_precedence
                        && (may_be_stale || self.is_dialling_elsewhere(&peer, subflow.route))) =>
            {
                absorbs = Some(id)
            }
            _ => {
                return drop(self.on_subflow(subflow, |transport| {
                    transport.reject(subflow.id, SIMULTANEOUS_DIAL)
                }));
            }
        }

        let id = self.insert(Connection {
            subflow: Some(subflow),
            direct: Some(subflow),
            named,
            ..Connection::new(peer.clone(), info.shared)
        });
        self.routes[subflow.route].link(subflow.id, id);
        if replaces {
            self.by_name.insert(peer, id);
        }
        self.pending.push(Event::Requested { connection: id, payload });
        if let Some(ours) = absorbs {
            self.abandon_subflow(ours);
            self.merge(ours, id);
        }
    }

    /// Whether the peer may give way to a dial of ours on another route than `route`. It may be one
    /// that is to be closed, and for which a later one waits.
    fn is_dialling_elsewhere(&self, peer: &Address, route: usize) -> bool {
        self.connections.iter().any(|(_, it)| {
            let is_elsewhere = it.subflow.is_some_and(|own| own.route != route);
            it.shared && it.search.is_some() && is_elsewhere && it.peer == *peer
        })
    }

    /// After a failed dial: merges it into the peer's own, if the peer has made one.
    pub(super) fn yield_to_peer(&mut self, id: ConnectionId) -> bool {
        let Some(Connection { peer, shared: true, .. }) = self.connections.get(id) else {
            return false;
        };
        let is_theirs = |other: &Connection| {
            other.named && !other.dialled && other.peer == *peer && other.close_by.is_none()
        };
        let theirs = self.connections.iter().find(|(_, other)| is_theirs(other)).map(|(id, _)| id);
        theirs.map(|theirs| self.merge(id, theirs)).is_some()
    }

    /// Makes `id`, which has no subflow, stand for `into`.
    pub(super) fn merge(&mut self, id: ConnectionId, into: ConnectionId) {
        let Some(mut merged) = self.remove(id) else { return };
        self.pending.push(Event::Merged { connection: id, into });
        merged.merged.push((id, merged.peer));
        for (alias, name) in &merged.merged {
            self.aliases.insert(*alias, into);
            self.by_name.insert(name.clone(), into);
        }
        let Some(routed) = self.get(into) else { return };
        routed.merged.extend(merged.merged);
        routed.owes_writable |= merged.owes_writable;
        merged.backlog.into_iter().for_each(|(message, token)| routed.hold(message, token));
        if merged.paused {
            _ = self.set_paused(into, true);
        }
        if merged.in_place {
            _ = self.set_in_place(into, true);
        }
        self.accept_for_owner(into);
        self.drain(into);
        if let Some(deadline) = merged.close_by {
            self.begin_close(into, deadline);
        }
    }
}
