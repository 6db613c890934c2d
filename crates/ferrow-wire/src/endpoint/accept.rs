//! The side that listens: who gets in, and what a request leads to.

use ferrow_core::support::after;
use ferrow_core::{Address, ConnectionId, EndReason, Event, PeerInfo};

use super::StreamTransport;
use super::connection::{Connection, Phase};
use super::handshakes::Role;
use super::peers::SimultaneousOpen;
use crate::handshake::{Incarnation, Intent, Request, Verdict};
use crate::link::Link;
use crate::network::{Network, Origin, StreamId};

impl<N: Network> StreamTransport<N> {
    pub(super) fn handle_accepted(&mut self, stream: StreamId, from: Address, origin: Origin) {
        if self.anonymous.len() >= self.settings.max_handshakes
            && let Some(&(_, oldest)) = self.anonymous.first()
        {
            let limit = self.settings.max_handshakes;
            let problem = format!("it was the oldest of {limit} unfinished handshakes");
            self.fail_handshake(oldest, EndReason::Refused(problem));
        }
        self.begin_handshake(stream, Role::Anonymous(from), origin);
    }

    pub(super) fn handle_request(&mut self, stream: StreamId, from: Address, request: Request) {
        let Some(pending) = self.handshakes.get(&stream) else { return };
        let Some(peer) = pending.peer else { return };
        let may_be_stale = Some(request.attempt) <= pending.stale_up_to;
        if let Origin::Untrusted(who) = pending.origin.clone() {
            let verdict = Verdict::Unauthorized(who.clone());
            return self.turn_away(stream, from, Some(&verdict), EndReason::Unauthorized(who));
        }
        // A first request is known too if its verdict was lost.
        if let Some(&id) = self.accepted.get(&(peer, request.key)) {
            return self.take_over(id, stream, &request);
        }
        let simultaneous_open = match request.intent {
            Intent::Resume => return self.refuse(stream, Some(&Verdict::Forgotten)),
            _ if may_be_stale => return self.refuse(stream, Some(&Verdict::Busy)),
            Intent::Shared => self.simultaneous_open(peer, request.attempt),
            Intent::Private => SimultaneousOpen::None,
        };
        match simultaneous_open {
            SimultaneousOpen::OursWins => self.refuse(stream, Some(&Verdict::Busy)),
            SimultaneousOpen::TheirsWins(id) => {
                self.drop_streams(id);
                self.assign_request(id, stream, peer, &request);
                self.open_requested(id);
            }
            SimultaneousOpen::None => match self.check_room() {
                Ok(()) => self.report_request(stream, from, peer, request),
                Err(full) => {
                    let verdict = Verdict::Rejected(full.clone());
                    self.turn_away(stream, from, Some(&verdict), EndReason::Refused(full));
                }
            },
        }
    }

    /// A request that `peer` has given up may still be on its way, on a stream that is shaking
    /// hands now, and would make a connection with nobody at the other end. Those up to `attempt`
    /// are answered with busy, so that only a dialler that means it asks again.
    pub(super) fn mark_requests_stale(&mut self, peer: Incarnation, attempt: u64) {
        for (_, stream) in &self.anonymous {
            if let Some(pending) =
                self.handshakes.get_mut(stream).filter(|it| it.peer == Some(peer))
            {
                pending.stale_up_to = pending.stale_up_to.max(Some(attempt));
            }
        }
    }

    /// Makes a connection for a new request, and asks the owner.
    fn report_request(
        &mut self,
        stream: StreamId,
        from: Address,
        peer: Incarnation,
        request: Request,
    ) {
        let deadline = after(self.context.now, request.timeout);
        let mut info = PeerInfo::new(from);
        info.class = request.class;
        let id = self.connections.insert(|id| {
            let link = Link::new(id, request.class, &self.settings);
            Connection::new(link, Phase::Requested, info, request.key, deadline)
        });
        self.assign_request(id, stream, peer, &request);
        if request.intent == Intent::Shared {
            self.share(id, peer);
        }
        self.arm_timer(id);
        self.context.events.push(Event::Requested { connection: id, payload: request.payload });
    }

    /// Makes `id` the connection that `request` asks for.
    fn assign_request(
        &mut self,
        id: ConnectionId,
        stream: StreamId,
        peer: Incarnation,
        request: &Request,
    ) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.phase = Phase::Requested;
        connection.dialler = None;
        connection.key = request.key;
        connection.peer = Some(peer);
        self.accepted.insert((peer, request.key), id);
        self.set_candidate(id, stream, request);
    }

    /// A request has lost its stream. It stands until the dialler has had time to come back, so
    /// that the owner is not asked twice.
    pub(super) fn await_new_request(&mut self, id: ConnectionId, last_error: EndReason) {
        self.drop_streams(id);
        let Some(connection) = self.connections.get_mut(id).filter(|connection| connection.resumes)
        else {
            return self.end(id, last_error);
        };
        let grace = after(self.context.now, self.settings.time_to_ask_again());
        if grace < connection.deadline {
            (connection.deadline, connection.last_error) = (grace, last_error);
        }
        self.arm_timer(id);
    }

    /// Puts the peer's new stream in place of one that may still look open here.
    fn take_over(&mut self, id: ConnectionId, stream: StreamId, request: &Request) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        if request.attempt <= connection.attempt {
            return self.refuse(stream, Some(&Verdict::Busy));
        }
        let is_remote = self.handshakes.get(&stream).is_some_and(|it| it.origin == Origin::Remote);
        if connection.streams_attached > 0 && !is_remote {
            // A local stream may carry packets, which cannot go on from where frames broke off.
            return self.refuse(stream, Some(&Verdict::Forgotten));
        }
        if connection.phase == Phase::Requested {
            (connection.deadline, connection.last_error) =
                (after(self.context.now, request.timeout), EndReason::TimedOut);
            self.drop_streams(id);
            return self.set_candidate(id, stream, request);
        }
        if connection.has_stream() {
            self.lose_stream(id, EndReason::PeerLost("it left its socket for a new one".into()));
        }
        self.drop_streams(id);
        if self.connections.get(id).is_none() {
            return self.refuse(stream, Some(&Verdict::Forgotten));
        }
        self.set_candidate(id, stream, request);
        self.send_accepted(id);
    }

    fn set_candidate(&mut self, id: ConnectionId, stream: StreamId, request: &Request) {
        if let (Some(connection), Some(pending)) =
            (self.connections.get_mut(id), self.handshakes.get_mut(&stream))
        {
            connection.candidate = Some(stream);
            connection.attempt = request.attempt;
            pending.role = Role::Requesting(id);
        }
        self.time_handshake(stream, false);
        self.set_parameters(id, stream, request.parameters);
    }

    /// Accepts the connection, if it is waiting for that.
    pub(super) fn open_requested(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(id).filter(|c| c.phase == Phase::Requested)
        else {
            return;
        };
        connection.phase = Phase::Detached;
        connection.deadline = after(self.context.now, self.settings.time_to_ask_again());
        self.context.events.push(Event::Connected { connection: id });
        self.send_accepted(id);
        self.arm_timer(id);
    }

    fn send_accepted(&mut self, id: ConnectionId) {
        let Some(stream) = self.connections.get(id).and_then(|it| it.candidate) else { return };
        let Some(pending) = self.handshakes.get_mut(&stream) else { return };
        pending.handshake.queue_verdict(&Verdict::Accepted(pending.parameters));
        pending.role = Role::Accepted(id);
        self.write_handshake(stream);
    }
}
