//! The side that listens: who gets in, and what a request leads to.

use ferrow_core::support::after;
use ferrow_core::{Address, ConnectionId, EndReason, Event, PeerInfo};

use super::StreamTransport;
use super::connection::{Connection, Phase};
use super::opening::Role;
use super::peers::Crossing;
use crate::handshake::{Incarnation, Intent, Request, Verdict};
use crate::{Link, Network, Origin, StreamId};

impl<N: Network> StreamTransport<N> {
    pub(super) fn handle_accepted(&mut self, stream: StreamId, from: Address, origin: Origin) {
        if self.unknown.len() >= self.settings.max_handshakes
            && let Some(&(_, oldest)) = self.unknown.first()
        {
            let limit = self.settings.max_handshakes;
            self.fail_handshake(
                oldest,
                EndReason::Refused(format!("it was the oldest of {limit} unfinished handshakes")),
            );
        }
        self.begin_handshake(stream, Role::Unknown(from), origin);
    }

    pub(super) fn handle_request(&mut self, stream: StreamId, from: Address, request: Request) {
        let Some(opening) = self.openings.get(&stream) else { return };
        let Some(peer) = opening.peer else { return };
        let may_be_stale = Some(request.attempt) <= opening.stale_up_to;
        if let Origin::Stranger(who) = opening.origin.clone() {
            let verdict = Verdict::Unauthorized(who.clone());
            return self.turn_away(stream, from, Some(&verdict), EndReason::Unauthorized(who));
        }
        // A first request is known too if its verdict was lost.
        if let Some(&id) = self.admitted.get(&(peer, request.key)) {
            return self.take_over(id, stream, &request);
        }
        let crossing = match request.intent {
            Intent::Resume => return self.dismiss(stream, Some(&Verdict::Forgotten)),
            _ if may_be_stale => return self.dismiss(stream, Some(&Verdict::Busy)),
            Intent::Shared => self.crossing(peer, request.attempt),
            Intent::Private => Crossing::None,
        };
        match crossing {
            Crossing::OursWins => self.dismiss(stream, Some(&Verdict::Busy)),
            Crossing::TheirsWins(id) => {
                self.drop_streams(id);
                self.adopt(id, stream, peer, &request);
                self.open_requested(id);
            }
            Crossing::None => match self.check_room() {
                Ok(()) => self.present(stream, from, peer, request),
                Err(full) => self.turn_away(
                    stream,
                    from,
                    Some(&Verdict::Rejected(full.clone())),
                    EndReason::Refused(full),
                ),
            },
        }
    }

    /// A request that `peer` has given up may still be on its way, on a stream that is shaking
    /// hands now, and would make a connection with nobody at the other end. Those up to `attempt`
    /// are answered with busy, so that only a dialler that means it asks again.
    pub(super) fn doubt_requests(&mut self, peer: Incarnation, attempt: u64) {
        for (_, stream) in &self.unknown {
            if let Some(opening) = self.openings.get_mut(stream).filter(|it| it.peer == Some(peer))
            {
                opening.stale_up_to = opening.stale_up_to.max(Some(attempt));
            }
        }
    }

    /// Makes a connection for a new request, and asks the owner.
    fn present(&mut self, stream: StreamId, from: Address, peer: Incarnation, request: Request) {
        let deadline = after(self.context.now, request.timeout);
        let mut info = PeerInfo::new(from);
        info.class = request.class;
        let id = self.connections.insert(|id| {
            let link = Link::new(id, request.class, &self.settings);
            Connection::new(link, Phase::Requested, info, request.key, deadline)
        });
        self.adopt(id, stream, peer, &request);
        if request.intent == Intent::Shared {
            self.share(id, peer);
        }
        self.arm(id);
        self.context.events.push(Event::Requested { connection: id, payload: request.payload });
    }

    /// Makes `id` the connection that `request` asks for.
    fn adopt(&mut self, id: ConnectionId, stream: StreamId, peer: Incarnation, request: &Request) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.phase = Phase::Requested;
        connection.dialler = None;
        connection.key = request.key;
        connection.peer = Some(peer);
        self.admitted.insert((peer, request.key), id);
        self.nominate(id, stream, request);
    }

    /// A request has lost its stream. It stands until the dialler has had time to come back, so
    /// that the owner is not asked twice.
    pub(super) fn await_new_request(&mut self, id: ConnectionId, trouble: EndReason) {
        self.drop_streams(id);
        let Some(connection) = self.connections.get_mut(id).filter(|connection| connection.resumes)
        else {
            return self.end(id, trouble);
        };
        let grace = after(self.context.now, self.settings.time_to_ask_again());
        if grace < connection.deadline {
            (connection.deadline, connection.trouble) = (grace, trouble);
        }
        self.arm(id);
    }

    /// Puts the peer's new stream in place of one that may still look open here.
    fn take_over(&mut self, id: ConnectionId, stream: StreamId, request: &Request) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        if request.attempt <= connection.attempt {
            return self.dismiss(stream, Some(&Verdict::Busy));
        }
        if connection.phase == Phase::Requested {
            (connection.deadline, connection.trouble) =
                (after(self.context.now, request.timeout), EndReason::TimedOut);
            self.drop_streams(id);
            return self.nominate(id, stream, request);
        }
        if connection.has_stream() {
            self.lose_stream(id, EndReason::PeerLost("it left its socket for a new one".into()));
        }
        self.drop_streams(id);
        if self.connections.get(id).is_none() {
            return self.dismiss(stream, Some(&Verdict::Forgotten));
        }
        self.nominate(id, stream, request);
        self.say_accepted(id);
    }

    fn nominate(&mut self, id: ConnectionId, stream: StreamId, request: &Request) {
        if let (Some(connection), Some(opening)) =
            (self.connections.get_mut(id), self.openings.get_mut(&stream))
        {
            connection.candidate = Some(stream);
            connection.attempt = request.attempt;
            opening.role = Role::Requesting(id);
        }
        self.time_handshake(stream, false);
        self.agree(id, stream, request.terms);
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
        self.say_accepted(id);
        self.arm(id);
    }

    fn say_accepted(&mut self, id: ConnectionId) {
        let Some(stream) = self.connections.get(id).and_then(|connection| connection.candidate)
        else {
            return;
        };
        let Some(terms) = self.openings.get(&stream).map(|opening| self.terms(&opening.origin))
        else {
            return;
        };
        if let Some(opening) = self.openings.get_mut(&stream) {
            opening.handshake.say_verdict(&Verdict::Accepted(terms));
            opening.role = Role::Accepted(id);
        }
        self.write_handshake(stream);
    }
}
