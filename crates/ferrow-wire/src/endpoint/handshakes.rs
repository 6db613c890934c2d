//! Streams that do not carry a connection yet: running their handshakes, on either side.

use std::io::{self, IoSlice};
use std::time::Instant;

use bytes::BytesMut;
use ferrow_core::support::after;
use ferrow_core::{Address, ConnectionId, EndReason, Event};

use super::StreamTransport;
use super::timers::Timer;
use crate::handshake::{Handshake, Incarnation, Parameters, Protection, Received, Verdict};
use crate::network::{Network, Origin, StreamId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// This side dialled it, for this connection.
    Dialled(ConnectionId),
    /// It came from this address, and has yet to make its request.
    Anonymous(Address),
    /// Its request waits for the owner's answer.
    Requesting(ConnectionId),
    /// It carries this connection once the verdict is written.
    Accepted(ConnectionId),
    /// It is closed once the verdict is written.
    Refused,
}

pub(super) struct PendingStream {
    pub(super) handshake: Handshake,
    pub(super) role: Role,
    pub(super) origin: Origin,
    /// What this side tells the peer of itself.
    pub(super) parameters: Parameters,
    pub(super) peer: Option<Incarnation>,
    /// A new request up to this attempt may be one that its dialler has given up.
    pub(super) stale_up_to: Option<u64>,
    /// Whether the request has yet to be written, after which the network may admit the peer.
    pub(super) is_asking: bool,
    /// Its place among the anonymous, which outlasts a timer that has fired.
    deadline: Option<Instant>,
}

impl<N: Network> StreamTransport<N> {
    pub(super) fn begin_handshake(&mut self, stream: StreamId, role: Role, origin: Origin) {
        let (settings, is_remote) = (&self.settings, origin == Origin::Remote);
        let keepalive = if is_remote { settings.keepalive } else { settings.local_keepalive };
        let (secret, parameters) =
            (self.secret.as_ref().filter(|_| is_remote), Parameters::new(settings, keepalive));
        if let Some(fresh) = secret.and_then(|_| self.network.fresh_randomness()) {
            self.entropy.mix(fresh.expose());
        }
        if is_remote {
            self.network.announce(self.incarnation.name());
        }
        let dialled = matches!(role, Role::Dialled(_));
        let handshake =
            Handshake::new(dialled, self.incarnation, secret, self.plaintext, &mut self.entropy);
        let pending = PendingStream {
            handshake,
            role,
            origin,
            parameters,
            peer: None,
            stale_up_to: None,
            is_asking: false,
            deadline: None,
        };
        self.handshakes.insert(stream, pending);
        self.time_handshake(stream, true);
        self.write_handshake(stream);
    }

    /// Records on the connection what its candidate's handshake has settled.
    pub(super) fn set_parameters(&mut self, id: ConnectionId, stream: StreamId, peers: Parameters) {
        let Some(pending) = self.handshakes.get(&stream) else { return };
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.resumes =
            pending.origin == Origin::Remote && !self.settings.reconnect_timeout.is_zero();
        connection.is_neighbour = connection.resumes
            && pending.peer.and_then(|peer| self.network.is_present(peer.name())) == Some(true);
        connection.link.is_near = connection.is_neighbour || pending.origin != Origin::Remote;
        connection.link.set_parameters(pending.parameters, peers, connection.resumes);
        connection.info.passes_descriptors =
            pending.origin == Origin::Local { passes_descriptors: true };
        let protection = pending.handshake.protection();
        connection.info.authenticated =
            pending.origin != Origin::Remote || protection != Protection::None;
        connection.info.user = self.network.peer_user(stream);
        connection.info.encrypted = protection == Protection::Encrypted;
        // What the network moves by itself would go in clear.
        connection.info.direct_rma =
            !connection.info.encrypted && self.network.has_direct_access(stream);
    }

    /// Starts the handshake's deadline afresh, or stops it.
    pub(super) fn time_handshake(&mut self, stream: StreamId, running: bool) {
        let Some(pending) = self.handshakes.get_mut(&stream) else { return };
        if let Some(deadline) = pending.deadline.take() {
            self.timers.cancel(Timer::Handshake(stream));
            self.anonymous.remove(&(deadline, stream));
        }
        if running {
            let deadline =
                *pending.deadline.insert(after(self.context.now, self.settings.handshake_timeout));
            self.timers.set(Timer::Handshake(stream), deadline);
            if matches!(pending.role, Role::Anonymous(_) | Role::Refused) {
                self.anonymous.insert((deadline, stream));
            }
        }
    }

    pub(super) fn forget_pending(&mut self, stream: StreamId) {
        self.time_handshake(stream, false);
        self.dials.remove(&stream);
        self.handshakes.remove(&stream);
    }

    pub(super) fn close_pending(&mut self, stream: StreamId) {
        self.network.close(stream);
        self.forget_pending(stream);
    }

    pub(super) fn write_handshake(&mut self, stream: StreamId) {
        let Some(pending) = self.handshakes.get_mut(&stream) else { return };
        let output = &mut pending.handshake.output;
        while !output.is_empty() {
            // A stream that has failed shows that when it is read.
            let Ok(written) = self.network.write(stream, &[IoSlice::new(output)], &[]) else {
                return;
            };
            output.drain(..written);
        }
        match pending.role {
            Role::Dialled(_) if std::mem::take(&mut pending.is_asking) => self.admit(stream),
            Role::Accepted(id) => self.attach_stream(id, stream),
            Role::Refused => self.close_pending(stream),
            _ => {}
        }
    }

    /// Tells the network that the peer has proved the secret: a listener by its hello, and a
    /// dialler by its request.
    fn admit(&mut self, stream: StreamId) {
        let protection = self.handshakes.get(&stream).map(|it| it.handshake.protection());
        self.network.admit(stream, protection == Some(Protection::Encrypted));
    }

    pub(super) fn read_handshake(&mut self, stream: StreamId) {
        let Some(pending) = self.handshakes.get_mut(&stream) else { return };
        let handshake = &mut pending.handshake;
        let wanted = handshake.wanted().max(1);
        handshake.input.reserve(wanted);
        let buffers = [(&mut BytesMut::new(), 0), (&mut handshake.input, wanted)];
        let received = match self.network.read(stream, buffers, &mut Vec::new()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(EndReason::Protocol(error.to_string()))
            }
            Ok(0) | Err(_) => {
                let cut = EndReason::PeerLost("it hung up during the handshake".into());
                return self.fail_handshake(stream, cut);
            }
            Ok(_) if pending.role == Role::Refused => return handshake.input.clear(),
            Ok(_) => handshake.handle_input(),
        };
        match (received, pending.role.clone()) {
            (Ok(Some(Received::Hello(hello))), role) => {
                pending.peer = Some(hello.incarnation);
                if let Role::Dialled(id) = role {
                    self.handle_hello(id, stream, &hello);
                }
            }
            (Ok(Some(Received::Request(request))), Role::Anonymous(from)) => {
                self.admit(stream);
                self.handle_request(stream, from, request)
            }
            (Ok(Some(Received::Verdict(verdict))), Role::Dialled(id)) => {
                self.handle_verdict(id, stream, verdict)
            }
            (Ok(_), _) => {}
            (Err(reason), Role::Anonymous(from)) => self.turn_away(stream, from, None, reason),
            (Err(reason), _) => self.fail_handshake(stream, reason),
        }
        self.write_handshake(stream);
    }

    /// Gives up on a stream whose handshake cannot go on.
    pub(super) fn fail_handshake(&mut self, stream: StreamId, reason: EndReason) {
        let Some(pending) = self.handshakes.get(&stream) else { return };
        match pending.role.clone() {
            Role::Dialled(id) => self.handle_failed_attempt(id, reason),
            Role::Accepted(id) => self.lose_stream(id, reason),
            Role::Requesting(id) => self.await_new_request(id, reason),
            // Health checks, and diallers that found their connection elsewhere, just hang up.
            Role::Anonymous(from) if !matches!(reason, EndReason::PeerLost(_)) => {
                self.close_pending(stream);
                self.context.events.push(Event::TurnedAway { from, reason });
            }
            Role::Anonymous(_) | Role::Refused => self.close_pending(stream),
        }
    }

    /// Writes what is left to say, with `verdict` if there is one, and then closes the stream.
    pub(super) fn refuse(&mut self, stream: StreamId, verdict: Option<&Verdict>) {
        let Some(pending) = self.handshakes.get_mut(&stream) else { return };
        if let Some(verdict) = verdict {
            pending.handshake.queue_verdict(verdict);
        }
        pending.role = Role::Refused;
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
        self.refuse(stream, verdict);
    }
}
