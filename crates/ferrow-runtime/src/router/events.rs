//! Polling the routes, and turning their events into the router's.

use std::os::fd::AsRawFd;

use ferrow_core::support::earliest;
use ferrow_core::{ConnectionId, EndReason, Event, Outcomes, Wait};
use mio::unix::SourceFd;
use mio::{Interest, Token};

use super::Router;
use super::connection::Subflow;

impl Router {
    /// Makes the next poll look at every route.
    pub(super) fn poll_all_next(&mut self) {
        self.idle_routes.reset();
    }

    #[inline]
    pub(super) fn poll_routes(&mut self, events: &mut Vec<Event>) {
        let (start, mut any_in_use) = (events.len(), false);
        for index in 0..self.routes.len() {
            if self.routes[index].activity.tick() {
                self.poll_route(index, events);
                any_in_use = true;
            }
        }
        // A lone message does not wait for the clock. The next poll reads it.
        let is_lone = events.len() == start + 1 && any_in_use && self.idle_routes.has_polled();
        self.skipped_clock = is_lone && !self.skipped_clock;
        if !self.skipped_clock && self.idle_routes.is_due(self.clock.read(true), any_in_use) {
            self.poll_idle_routes(events);
        }
    }

    #[inline(never)]
    fn poll_idle_routes(&mut self, events: &mut Vec<Event>) {
        self.idle_routes.polled(self.clock.read(true));
        for index in 0..self.routes.len() {
            if !self.routes[index].activity.is_in_use() {
                self.poll_route(index, events);
            }
        }
    }

    #[inline(always)]
    fn poll_route(&mut self, index: usize, events: &mut Vec<Event>) {
        let start = events.len();
        if let Some(transport) = self.routes[index].transport() {
            transport.poll(events);
        }
        if events.len() > start {
            self.translate(index, events, start);
        }
    }

    /// Turns the route's events, from `start` on, into the router's.
    #[inline]
    fn translate(&mut self, index: usize, events: &mut Vec<Event>, start: usize) {
        let route = &mut self.routes[index];
        let renumber = |event: &mut Event| match event {
            Event::Message { connection, .. }
            | Event::Completed { connection, .. }
            | Event::Transferred { connection, .. } => {
                route.outer(*connection).map(|outer| *connection = outer).is_some()
            }
            _ => false,
        };
        let plain = events[start..].iter_mut().map(renumber).take_while(|done| *done).count();
        if plain > 0 {
            route.activity.mark();
        }
        if start + plain < events.len() {
            self.handle_rest(index, events, start + plain);
        }
    }

    #[inline(never)]
    fn handle_rest(&mut self, index: usize, events: &mut Vec<Event>, start: usize) {
        events.drain(start..).for_each(|event| self.handle(index, event));
        events.append(&mut self.pending);
        // Accepting, dialling and draining leave work on any route.
        self.poll_all_next();
    }

    fn handle(&mut self, index: usize, mut event: Event) {
        let route = &mut self.routes[index];
        let subflow = |id| Subflow { route: index, id };
        match event {
            Event::Requested { connection, payload } => {
                self.handle_request(subflow(connection), payload)
            }
            Event::Connected { connection } => {
                route.outer(connection).into_iter().for_each(|id| self.handle_connected(id, index))
            }
            Event::Merged { connection, into } => {
                match (route.outer(connection), route.outer(into)) {
                    (Some(id), Some(into)) => self.merge(id, into),
                    (Some(_), None) => self.handle_end(
                        subflow(connection),
                        EndReason::TimedOut,
                        Outcomes::default(),
                    ),
                    _ => {}
                }
            }
            Event::Ended { connection, reason, outcomes } => {
                self.handle_end(subflow(connection), reason, outcomes)
            }
            Event::Writable { connection } => {
                route.outer(connection).into_iter().for_each(|id| self.handle_writable(id))
            }
            Event::Message { ref mut connection, .. }
            | Event::Completed { ref mut connection, .. }
            | Event::Transferred { ref mut connection, .. } => {
                if let Some(outer) = route.outer(*connection) {
                    *connection = outer;
                    route.activity.mark();
                    self.pending.push(event);
                }
            }
            Event::Deregistered { region } => self.handle_deregistered(index, region),
            Event::EndpointFailed { reason } => {
                route.transport = Err(format!("it failed: {reason}"));
                for region in route.deregistering.clone() {
                    self.handle_deregistered(index, region);
                }
                if self.routes.iter().all(|route| route.transport.is_err()) {
                    self.pending.push(Event::EndpointFailed { reason });
                }
            }
            event => self.pending.push(event),
        }
    }

    fn handle_writable(&mut self, id: ConnectionId) {
        if self.get(id).is_some_and(|routed| routed.direct.is_some()) {
            self.pending.push(Event::Writable { connection: id });
        } else {
            self.drain(id);
        }
    }

    fn handle_end(&mut self, subflow: Subflow, reason: EndReason, outcomes: Outcomes) {
        let Some(id) = self.routes[subflow.route].outer(subflow.id) else { return };
        self.routes[subflow.route].unlink(subflow.id);
        let Some(routed) = self.connections.get_mut(id) else { return };
        routed.subflow = None;
        if routed.search.is_some() {
            return self.fall_back(id, subflow.route, reason);
        }
        use EndReason::{EndpointFailed, KeepaliveLapsed, PeerLost, Protocol};
        if matches!(reason, PeerLost(_) | KeepaliveLapsed | Protocol(_) | EndpointFailed(_)) {
            let how = format!("its last connection died: {reason}");
            self.paths.record_failure(&routed.peer, &self.routes[subflow.route].name, how);
        }
        self.end(id, reason, outcomes);
    }

    pub(super) fn combine_waits(&mut self) -> Wait {
        self.poll_all_next();
        let mut deadline = self.timers.next();
        let mut can_sleep = true;
        for route in &mut self.routes {
            let timer = match route.transport().map(|transport| transport.prepare_wait()) {
                None => None,
                Some(Wait::PollAgain) => return Wait::PollAgain,
                Some(Wait::NoDescriptor { deadline }) => {
                    can_sleep = false;
                    deadline
                }
                Some(Wait::Sleep { descriptor, deadline }) => {
                    let (registry, source) =
                        (self.descriptors.registry(), &mut SourceFd(&descriptor));
                    route.watched = route.watched
                        || registry.register(source, Token(0), Interest::READABLE).is_ok();
                    can_sleep &= route.watched;
                    deadline
                }
            };
            deadline = earliest(deadline, timer);
        }
        if can_sleep {
            Wait::Sleep { descriptor: self.descriptors.as_raw_fd(), deadline }
        } else {
            Wait::NoDescriptor { deadline }
        }
    }
}
