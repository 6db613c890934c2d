//! Finding a path: the best route first, and the next when it fails.

use std::io;
use std::time::{Duration, Instant};

use ferrow_core::support::after;
use ferrow_core::{Address, ConnectOptions, ConnectionId, EndReason, Error, Event};

use super::names::CROSSED;
use super::paths::{self, Path};
use super::routed::{Leg, Routed, Search};
use super::{Router, Timer};

const RETRY_AFTER: Duration = Duration::from_millis(20);

impl Search {
    fn retry_at(&self) -> Instant {
        self.deadline.min(Instant::now() + RETRY_AFTER)
    }
}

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
        for (index, lane) in self.lanes.iter().enumerate() {
            match lane
                .route
                .transport
                .as_ref()
                .map_err(String::clone)
                .and_then(|_| (lane.route.reach)(peer))
            {
                Ok(address) => search.candidates.push((index, address)),
                Err(why) => search.passed_over.push((lane.route.name.clone(), why)),
            }
        }
        // A route that has died is still better than none, so it goes last.
        for (route, how) in self.paths.deaths(peer) {
            if let Some(at) =
                search.candidates.iter().position(|(lane, _)| self.lanes[*lane].route.name == route)
            {
                search.candidates[at..].rotate_left(1);
                search.passed_over.push((route, how));
            }
        }
        let id = self.insert(Routed {
            search: Some(search),
            dialled: true,
            named: true,
            ..Routed::new(peer.clone(), shared)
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
        let Some(Routed { search: Some(search), shared, leg, .. }) = self.connections.get_mut(id)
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
            let lane = &mut self.lanes[index];
            let Some(transport) = lane.transport() else { continue };
            match if *shared {
                transport.peer(&address, &options)
            } else {
                transport.connect(&address, &options)
            } {
                Err(error) => search.passed_over.push((lane.route.name.clone(), error.to_string())),
                Ok(inner) => {
                    if let Some(existing) = lane.outer(inner) {
                        search.tried -= 1;
                        let retry_at = search.retry_at();
                        // Its transport has not been told yet that it is closing.
                        if self.get(existing).is_some_and(|routed| routed.close_by.is_some()) {
                            self.timers.set(Timer::Retry(id), retry_at);
                        } else {
                            self.merge(id, existing);
                        }
                    } else {
                        lane.link(inner, id);
                        *leg = Some(Leg { lane: index, id: inner });
                        self.wake_lanes();
                    }
                    return Ok(());
                }
            }
        }
        Err(paths::list(&search.passed_over))
    }

    /// The dial on the connection's present route has failed.
    pub(super) fn fall_back(&mut self, id: ConnectionId, lane: usize, reason: EndReason) {
        if self.yield_to_peer(id) {
            return;
        }
        let route = self.lanes[lane].route.name.clone();
        let Some(search) = self.get(id).and_then(|routed| routed.search.as_mut()) else { return };
        // The peer's own dial should arrive. If that fails, or was stale, asking again succeeds.
        if matches!(&reason, EndReason::Rejected(why) if why == CROSSED) {
            search.tried -= 1;
            let retry_at = search.retry_at();
            self.timers.set(Timer::Retry(id), retry_at);
            return;
        }
        // The peer has answered, and would say the same on any route.
        if matches!(reason, EndReason::Rejected(_)) {
            return self.end(id, reason, Default::default());
        }
        search.passed_over.retain(|(earlier, _)| *earlier != route);
        search.passed_over.push((route, reason.to_string()));
        let is_last = search.tried == search.candidates.len();
        if is_last && search.options.wait_for_listener && matches!(reason, EndReason::Refused(_)) {
            // The listener may turn up on any route, so they all get another turn.
            search.tried = 0;
            let retry_at = search.retry_at();
            self.timers.set(Timer::Retry(id), retry_at);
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

    /// The connection's leg has opened.
    pub(super) fn settle(&mut self, id: ConnectionId, lane: usize) {
        let Some(routed) = self.connections.get_mut(id) else { return };
        let mut passed_over =
            routed.search.take().map(|search| search.passed_over).unwrap_or_default();
        let route = self.lanes[lane].route.name.clone();
        passed_over.retain(|(other, _)| {
            self.lanes[..lane].iter().any(|better| better.route.name == *other)
        });
        if routed.dialled && routed.shared && self.outrun.len() < paths::MAX_PEERS {
            self.outrun.insert(routed.peer.clone());
        }
        if routed.named {
            self.paths
                .record(&routed.peer, Path { route, chosen_by_peer: !routed.dialled, passed_over });
        }
        if let (true, Some(leg), Some(transport)) =
            (routed.paused, routed.leg, self.lanes[lane].transport())
        {
            _ = transport.set_paused(leg.id, true);
        }
        self.pending.push(Event::Connected { connection: id });
        self.drain(id);
    }

    /// Gives up the connection's leg, whose events are then ignored.
    pub(super) fn abandon_leg(&mut self, id: ConnectionId) {
        let Some(leg) = self.get(id).and_then(|routed| routed.leg.take()) else { return };
        self.lanes[leg.lane].unlink(leg.id);
        if let Some(transport) = self.lanes[leg.lane].transport() {
            _ = transport.close(leg.id, Duration::ZERO);
        }
    }
}
