//! Polling the routes, and turning their events into the router's.

use std::os::fd::AsRawFd;
use std::time::Instant;

use ferrow_core::support::earliest;
use ferrow_core::{ConnectionId, EndReason, Event, Outcomes, Wait};

use super::Router;
use super::routed::Leg;

/// For how many polls a route counts as in use after a send or an event.
pub(super) const WARM_POLLS: u32 = 1 << 14;
/// While some routes are in use, the others are polled once in this many polls, and on each tick
/// of the coarse clock. Polling a socket costs as much as a hop through shared memory.
const COLD_EVERY_POLLS: u32 = 1 << 10;

impl Router {
    /// Makes the next poll look at every route.
    pub(super) fn wake_lanes(&mut self) {
        self.polls_until_cold = 0;
    }

    #[inline]
    pub(super) fn poll_lanes(&mut self, events: &mut Vec<Event>) {
        let (start, mut any_warm) = (events.len(), false);
        for index in 0..self.lanes.len() {
            if self.lanes[index].warmth > 0 {
                self.lanes[index].warmth -= 1;
                self.poll_lane(index, events);
                any_warm = true;
            }
        }
        // A lone message does not wait for the clock. The next poll reads it.
        if any_warm && self.polls_until_cold > 0 {
            self.polls_until_cold -= 1;
            let is_hurried = events.len() == start + 1 && !self.was_hurried;
            self.was_hurried = is_hurried;
            if is_hurried || ferrow_os::coarse_tick() == self.tick {
                return;
            }
        }
        self.poll_cold_lanes(events);
    }

    #[inline(never)]
    fn poll_cold_lanes(&mut self, events: &mut Vec<Event>) {
        (self.polls_until_cold, self.tick) = (COLD_EVERY_POLLS, ferrow_os::coarse_tick());
        for index in 0..self.lanes.len() {
            if self.lanes[index].warmth == 0 {
                self.poll_lane(index, events);
            }
        }
    }

    #[inline(always)]
    fn poll_lane(&mut self, index: usize, events: &mut Vec<Event>) {
        let start = events.len();
        if let Some(transport) = self.lanes[index].transport() {
            transport.poll(events);
        }
        if events.len() > start {
            self.translate(index, events, start);
        }
    }

    /// Turns the lane's events, from `start` on, into the router's.
    #[inline]
    fn translate(&mut self, index: usize, events: &mut Vec<Event>, start: usize) {
        let lane = &mut self.lanes[index];
        let renumber = |event: &mut Event| match event {
            Event::Message { connection, .. }
            | Event::Completed { connection, .. }
            | Event::Transferred { connection, .. } => {
                lane.outer(*connection).map(|outer| *connection = outer).is_some()
            }
            _ => false,
        };
        let plain = events[start..].iter_mut().map(renumber).take_while(|done| *done).count();
        if plain > 0 {
            lane.warmth = WARM_POLLS;
        }
        if start + plain < events.len() {
            self.handle_rest(index, events, start + plain);
        }
    }

    #[inline(never)]
    fn handle_rest(&mut self, index: usize, events: &mut Vec<Event>, start: usize) {
        events.drain(start..).for_each(|event| self.handle(index, event));
        events.append(&mut self.pending);
        // Accepting, dialling and draining leave work on any lane.
        self.wake_lanes();
    }

    fn handle(&mut self, index: usize, mut event: Event) {
        let lane = &mut self.lanes[index];
        let leg = |id| Leg { lane: index, id };
        match event {
            Event::Requested { connection, payload } => {
                self.handle_request(leg(connection), payload)
            }
            Event::Connected { connection } => {
                lane.outer(connection).into_iter().for_each(|id| self.settle(id, index))
            }
            Event::Merged { connection, into } => {
                match (lane.outer(connection), lane.outer(into)) {
                    (Some(id), Some(into)) => self.merge(id, into),
                    (Some(_), None) => {
                        self.handle_end(leg(connection), EndReason::TimedOut, Outcomes::default())
                    }
                    _ => {}
                }
            }
            Event::Ended { connection, reason, outcomes } => {
                self.handle_end(leg(connection), reason, outcomes)
            }
            Event::Writable { connection } => {
                lane.outer(connection).into_iter().for_each(|id| self.handle_room(id))
            }
            Event::Message { ref mut connection, .. }
            | Event::Completed { ref mut connection, .. }
            | Event::Transferred { ref mut connection, .. } => {
                if let Some(outer) = lane.outer(*connection) {
                    *connection = outer;
                    lane.warmth = WARM_POLLS;
                    self.pending.push(event);
                }
            }
            Event::Deregistered { region } => self.handle_deregistered(index, region),
            Event::EndpointFailed { reason } => {
                lane.route.transport = Err(format!("it failed: {reason}"));
                for region in lane.deregistering.clone() {
                    self.handle_deregistered(index, region);
                }
                if self.lanes.iter().all(|lane| lane.route.transport.is_err()) {
                    self.pending.push(Event::EndpointFailed { reason });
                }
            }
            event => self.pending.push(event),
        }
    }

    fn handle_room(&mut self, id: ConnectionId) {
        if self.get(id).is_some_and(|routed| routed.direct.is_some()) {
            self.pending.push(Event::Writable { connection: id });
        } else {
            self.drain(id);
        }
    }

    fn handle_end(&mut self, leg: Leg, reason: EndReason, outcomes: Outcomes) {
        let Some(id) = self.lanes[leg.lane].outer(leg.id) else { return };
        self.lanes[leg.lane].unlink(leg.id);
        let Some(routed) = self.connections.get_mut(id) else { return };
        routed.leg = None;
        if routed.search.is_some() {
            return self.fall_back(id, leg.lane, reason);
        }
        use EndReason::{EndpointFailed, KeepaliveLapsed, PeerLost, Protocol};
        if matches!(reason, PeerLost(_) | KeepaliveLapsed | Protocol(_) | EndpointFailed(_)) {
            self.paths.record_death(
                &routed.peer,
                &self.lanes[leg.lane].route.name,
                format!("its last connection died: {reason}"),
            );
        }
        self.end(id, reason, outcomes);
    }

    pub(super) fn combine_waits(&mut self) -> Wait {
        self.wake_lanes();
        let mut deadline = self.timers.next();
        let mut can_sleep = true;
        for lane in &mut self.lanes {
            let timer: Option<Instant> =
                match lane.transport().map(|transport| transport.prepare_wait()) {
                    None => None,
                    Some(Wait::PollAgain) => return Wait::PollAgain,
                    Some(Wait::NoDescriptor { deadline }) => {
                        can_sleep = false;
                        deadline
                    }
                    Some(Wait::Sleep { descriptor, deadline }) => {
                        lane.watched = lane.watched || self.descriptors.add(descriptor).is_ok();
                        can_sleep &= lane.watched;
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
