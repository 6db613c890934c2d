//! Streams that do not carry a connection yet: running their handshakes, on either side.

use std::io::{self, IoSlice};
use std::time::Instant;

use bytes::{Buf, BytesMut};
use ferrow_core::support::after;
use ferrow_core::{Address, ConnectionId, EndReason, Event};

use super::StreamTransport;
use super::timers::Timer;
use crate::handshake::{Handshake, Heard, Incarnation, Verdict};
use crate::link::Terms;
use crate::{Network, Origin, StreamId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// This side dialled it, for this connection.
    Dialled(ConnectionId),
    /// It came from this address, and has yet to make its request.
    Unknown(Address),
    /// Its request waits for the owner's answer.
    Requesting(ConnectionId),
    /// It carries this connection once the verdict is written.
    Accepted(ConnectionId),
    /// It is closed once the verdict is written.
    Dismissed,
}

pub(super) struct Opening {
    pub(super) handshake: Handshake,
    pub(super) role: Role,
    pub(super) origin: Origin,
    pub(super) peer: Option<Incarnation>,
    /// A new request up to this attempt may be one that its dialler has given up.
    pub(super) stale_up_to: Option<u64>,
    /// Its place among the unknown, which outlasts a timer that has fired.
    deadline: Option<Instant>,
}

impl<N: Network> StreamTransport<N> {
    pub(super) fn begin_handshake(&mut self, stream: StreamId, role: Role, origin: Origin) {
        let key = self.key.filter(|_| origin == Origin::Remote);
        let dialled = matches!(role, Role::Dialled(_));
        let handshake = Handshake::new(dialled, self.incarnation, self.entropy.bytes(), key);
        let opening =
            Opening { handshake, role, origin, peer: None, stale_up_to: None, deadline: None };
        self.openings.insert(stream, opening);
        self.time_handshake(stream, true);
        self.write_handshake(stream);
    }

    /// This side's terms for a stream from `origin`.
    pub(super) fn terms(&self, origin: &Origin) -> Terms {
        let remote = *origin == Origin::Remote;
        Terms::new(
            &self.settings,
            if remote { self.settings.keepalive } else { self.settings.local_keepalive },
        )
    }

    /// Records on the connection what its candidate's handshake has settled.
    pub(super) fn agree(&mut self, id: ConnectionId, stream: StreamId, peers: Terms) {
        let Some(opening) = self.openings.get(&stream) else { return };
        let own = self.terms(&opening.origin);
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.resumes =
            opening.origin == Origin::Remote && !self.settings.reconnect_timeout.is_zero();
        connection.link.agree(own, peers, connection.resumes);
        connection.info.passes_descriptors =
            opening.origin == Origin::Local { passes_descriptors: true };
        connection.info.direct_rma = self.network.has_direct_access(stream);
        connection.info.authenticated =
            opening.origin != Origin::Remote || opening.handshake.has_secret();
    }

    /// Starts the handshake's deadline afresh, or stops it.
    pub(super) fn time_handshake(&mut self, stream: StreamId, running: bool) {
        let Some(opening) = self.openings.get_mut(&stream) else { return };
        if let Some(deadline) = opening.deadline.take() {
            self.timers.cancel(Timer::Handshake(stream));
            self.unknown.remove(&(deadline, stream));
        }
        if running {
            let deadline =
                *opening.deadline.insert(after(self.context.now, self.settings.handshake_timeout));
            self.timers.set(Timer::Handshake(stream), deadline);
            if matches!(opening.role, Role::Unknown(_) | Role::Dismissed) {
                self.unknown.insert((deadline, stream));
            }
        }
    }

    pub(super) fn forget_opening(&mut self, stream: StreamId) {
        self.time_handshake(stream, false);
        self.dials.remove(&stream);
        self.openings.remove(&stream);
    }

    pub(super) fn close_opening(&mut self, stream: StreamId) {
        self.network.close(stream);
        self.forget_opening(stream);
    }

    pub(super) fn write_handshake(&mut self, stream: StreamId) {
        let Some(opening) = self.openings.get_mut(&stream) else { return };
        let output = &mut opening.handshake.output;
        while !output.is_empty() {
            // A stream that has failed shows that when it is read.
            let Ok(written) = self.network.write(stream, &[IoSlice::new(output)], &[]) else {
                return;
            };
            output.advance(written);
        }
        match opening.role {
            Role::Accepted(id) => self.carry(id, stream),
            Role::Dismissed => self.close_opening(stream),
            _ => {}
        }
    }

    pub(super) fn read_handshake(&mut self, stream: StreamId) {
        let Some(opening) = self.openings.get_mut(&stream) else { return };
        let handshake = &mut opening.handshake;
        let wanted = handshake.wanted().max(1);
        handshake.input.reserve(wanted);
        let buffers = [(&mut BytesMut::new(), 0), (&mut handshake.input, wanted)];
        let heard = match self.network.read(stream, buffers, &mut Vec::new()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(EndReason::Protocol(error.to_string()))
            }
            Ok(0) | Err(_) => {
                let cut = EndReason::PeerLost("it hung up during the handshake".into());
                return self.fail_handshake(stream, cut);
            }
            Ok(_) if opening.role == Role::Dismissed => return handshake.input.clear(),
            Ok(_) => handshake.handle_input(),
        };
        match (heard, opening.role.clone()) {
            (Ok(Some(Heard::Hello(hello))), role) => {
                opening.peer = Some(hello.incarnation);
                if let Role::Dialled(id) = role {
                    self.handle_hello(id, stream, &hello);
                }
            }
            (Ok(Some(Heard::Request(request))), Role::Unknown(from)) => {
                self.handle_request(stream, from, request)
            }
            (Ok(Some(Heard::Verdict(verdict))), Role::Dialled(id)) => {
                self.handle_verdict(id, stream, verdict)
            }
            (Ok(_), _) => {}
            (Err(reason), Role::Unknown(from)) => self.turn_away(stream, from, None, reason),
            (Err(reason), _) => self.fail_handshake(stream, reason),
        }
        self.write_handshake(stream);
    }

    /// Gives up on a stream whose handshake cannot go on.
    pub(super) fn fail_handshake(&mut self, stream: StreamId, reason: EndReason) {
        let Some(opening) = self.openings.get(&stream) else { return };
        match opening.role.clone() {
            Role::Dialled(id) => self.handle_failed_attempt(id, reason),
            Role::Accepted(id) => self.lose_stream(id, reason),
            Role::Requesting(id) => self.await_new_request(id, reason),
            // Health checks, and diallers that found their connection elsewhere, just hang up.
            Role::Unknown(from) if !matches!(reason, EndReason::PeerLost(_)) => {
                self.close_opening(stream);
                self.context.events.push(Event::TurnedAway { from, reason });
            }
            Role::Unknown(_) | Role::Dismissed => self.close_opening(stream),
        }
    }

    /// Writes what is left to say, with `verdict` if there is one, and then closes the stream.
    pub(super) fn dismiss(&mut self, stream: StreamId, verdict: Option<&Verdict>) {
        let Some(opening) = self.openings.get_mut(&stream) else { return };
        if let Some(verdict) = verdict {
            opening.handshake.say_verdict(verdict);
        }
        opening.role = Role::Dismissed;
        self.time_handshake(stream, true);
        self.write_handshake(stream);
    }

    pub(super) fn turn_away(
        &mut self,
        stream: StreamId,
        from: Address,
        verdict: Option<&Verdict>,
        reason: EndReason,
    ) {
        self.context.events.push(Event::TurnedAway { from, reason });
        self.dismiss(stream, verdict);
    }
}
