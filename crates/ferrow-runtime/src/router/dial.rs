//! Finding a path: the best route first, and the next when it fails.

use std::io;
use std::time::{Duration, Instant};

use ferrow_core::support::after;
use ferrow_core::{Address, ConnectOptions, ConnectionId, EndReason, Error, Event, Transport};

use super::connection::{Connection, Search, Subflow};
use super::names::SIMULTANEOUS_DIAL;
use super::paths::{self, Path};
use super::{Router, Timer};

const RETRY_AFTER: Duration = Duration::from_millis(20);

impl Router {
    pub(super) fn dial(
        &mut self,
        peer: &Address,
        options: ConnectOptions,
        shared: bool,
    ) -> Result<ConnectionId, Error> {
        let deadline = after(Instant::now(), options.timeout);
        let mut search =
            Search { options, deadline, candidates: Vec::new(), tried: 0, passed_over: Vec::new() };
        for (index, route) in self.routes.iter().enumerate() {
            let available = route.transport.as_ref().map_err(String::clone);
            match available.and_then(|_| (route.reach)(peer)) {
                Ok(address) => search.candidates.push((index, address)),
                Err(why) => search.passed_over.push((route.name.clone(), why)),
            }
        }
        // A route that has died is still better than none, so it goes last.
        for (name, how) in self.paths.failures(peer) {
            if let Some(at) =
                search.candidates.iter().position(|(route, _)| self.routes[*route].name == name)
            {
                search.candidates[at..].rotate_left(1);
                search.passed_over.push((name, how));
            }
        }
        let id = self.insert(Connection {
            search: Some(search),
            dialled: true,
            named: true,
            ..Connection::new(peer.clone(), shared)
        });
        if shared {
            self.by_name.insert(peer.clone(), id);
        }
        self.try_next(id).map_err(|why| {
            self.remove(id);
            Error::io(format!("reach {peer}"), io::Error::new(io::ErrorKind::HostUnreachable, why))
        })?;
        Ok(id)
    }

    /// Dials on the next route. With none left, the error says what each route said.
    pub(super) fn try_next(&mut self, id: ConnectionId) -> Result<(), String> {
        let Some(Connection { search: Some(search), shared, subflow, in_place, .. }) =
            self.connections.get_mut(id)
        else {
            return Ok(());
        };
        while let Some((index, address)) = search.candidates.get(search.tried).cloned() {
            // A route that never answers must leave the others their share of the time.
            let share = search.deadline.saturating_duration_since(Instant::now())
                / (search.candidates.len() - search.tried) as u32;
            search.tried += 1;
            let mut options = search.options.clone().with_timeout(share);
            options.wait_for_listener = false;
            let route = &mut self.routes[index];
            let Some(transport) = route.transport() else { continue };
            let dial = if *shared { <dyn Transport>::peer } else { <dyn Transport>::connect };
            match dial(transport, &address, &options) {
                Err(error) => search.passed_over.push((route.name.clone(), error.to_string())),
                Ok(inner) => {
                    if let Some(existing) = route.outer(inner) {
                        search.tried -= 1;
                        // Its transport has not been told yet that it is closing.
                        if self.get(existing).is_some_and(|routed| routed.close_by.is_some()) {
                            self.retry_later(id);
                        } else {
                            self.merge(id, existing);
                        }
                    } else {
                        route.link(inner, id);
                        // The poll that opens it may bring its first messages too.
                        if *in_place && let Some(transport) = route.transport() {
                            _ = transport.set_in_place(inner, true);
                        }
                        *subflow = Some(Subflow { route: index, id: inner });
                        self.poll_all_next();
                    }
                    return Ok(());
                }
            }
        }
        Err(paths::list(&search.passed_over))
    }

    fn retry_later(&mut self, id: ConnectionId) {
        if let Some(Connection { search: Some(search), .. }) = self.connections.get(id) {
            self.timers.set(Timer::Retry(id), search.deadline.min(Instant::now() + RETRY_AFTER));
        }
    }

    /// The dial on the connection's present route has failed.
    pub(super) fn fall_back(&mut self, id: ConnectionId, route: usize, reason: EndReason) {
        if self.yield_to_peer(id) {
            return;
        }
        let name = self.routes[route].name.clone();
        let Some(search) = self.get(id).and_then(|routed| routed.search.as_mut()) else { return };
        // The peer's own dial should arrive. If that fails, or was stale, asking again succeeds.
        if matches!(&reason, EndReason::Rejected(why) if why == SIMULTANEOUS_DIAL) {
            search.tried -= 1;
            return self.retry_later(id);
        }
        // The peer has answered, and would say the same on any route.
        if matches!(reason, EndReason::Rejected(_)) {
            return self.end(id, reason, Default::default());
        }
        search.passed_over.retain(|(earlier, _)| *earlier != name);
        search.passed_over.push((name, reason.to_string()));
        let is_last = search.tried == search.candidates.len();
        if is_last && search.options.wait_for_listener && matches!(reason, EndReason::Refused(_)) {
            // The listener may turn up on any route, so they all get another turn.
            search.tried = 0;
            self.retry_later(id);
        } else if let Err(why) = self.try_next(id) {
            let reason = match reason {
                EndReason::Refused(_) => {
                    EndReason::Refused(format!("no route reaches the peer: {why}"))
                }
                reason => reason,
            };
            self.end(id, reason, Default::default());
        }
    }

    /// The connection's subflow has opened.
    pub(super) fn handle_connected(&mut self, id: ConnectionId, route: usize) {
        let Some(routed) = self.connections.get_mut(id) else { return };
        let mut passed_over =
            routed.search.take().map(|search| search.passed_over).unwrap_or_default();
        let name = self.routes[route].name.clone();
        passed_over
            .retain(|(other, _)| self.routes[..route].iter().any(|better| better.name == *other));
        if routed.dialled && routed.shared && self.stale_requesters.len() < paths::MAX_PEERS {
            self.stale_requesters.insert(routed.peer.clone());
        }
        if routed.named {
            let path = Path { route: name, chosen_by_peer: !routed.dialled, passed_over };
            self.paths.record(&routed.peer, path);
        }
        if let (true, Some(subflow), Some(transport)) =
            (routed.paused, routed.subflow, self.routes[route].transport())
        {
            _ = transport.set_paused(subflow.id, true);
        }
        self.pending.push(Event::Connected { connection: id });
        self.drain(id);
    }

    /// Gives up the connection's subflow, whose events are then ignored.
    pub(super) fn abandon_subflow(&mut self, id: ConnectionId) {
        let Some(subflow) = self.get(id).and_then(|routed| routed.subflow.take()) else { return };
        self.routes[subflow.route].unlink(subflow.id);
        if let Some(transport) = self.routes[subflow.route].transport() {
            _ = transport.close(subflow.id, Duration::ZERO);
        }
    }
}
