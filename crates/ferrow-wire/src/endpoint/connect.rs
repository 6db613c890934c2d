//! The side that asks: dialling, the request, the verdict, and trying again.

use std::io;

use bytes::Bytes;
use ferrow_core::support::after;
use ferrow_core::{Address, ConnectOptions, ConnectionId, EndReason, Error, Event, PeerInfo};

use super::StreamTransport;
use super::backoff::Backoff;
use super::connection::{Connection, Dialer, Phase};
use super::handshakes::Role;
use crate::handshake::{Hello, Intent, LinkKey, Request, Verdict};
use crate::link::{Link, Slack};
use crate::network::{Network, Origin, StreamId};

impl<N: Network> StreamTransport<N> {
    pub(super) fn begin_connect(
        &mut self,
        address: &Address,
        options: ConnectOptions,
    ) -> Result<ConnectionId, Error> {
        self.check_usable()?;
        let (size, limit) = (options.payload.len(), ConnectOptions::MAX_PAYLOAD_BYTES);
        if size > limit {
            return Err(Error::Limit(format!(
                "a connect payload of {size} bytes is over the limit of {limit}"
            )));
        }
        self.check_room().map_err(Error::Limit)?;

        self.context.now = self.network.now();
        let deadline = after(self.context.now, options.timeout);
        let key = LinkKey(self.entropy.bytes());
        let mut info = PeerInfo::new(address.clone());
        info.class = options.class;
        let id = self.connections.insert(|id| {
            let mut link = Link::new(id, options.class, &self.settings);
            link.slack = Slack::new(options.slack, self.settings.keepalive);
            let dialler = Some(Dialer { options, backoff: Backoff::default(), retry_at: None });
            Connection { dialler, ..Connection::new(link, Phase::Connecting, info, key, deadline) }
        });
        self.dial(id).inspect_err(|_| _ = self.remove(id))?;
        self.arm_timer(id);
        Ok(id)
    }

    pub(super) fn dial(&mut self, id: ConnectionId) -> Result<(), Error> {
        let Some(connection) = self.connections.get_mut(id) else { return Ok(()) };
        let stream = self.network.dial(&connection.info.address)?;
        connection.candidate = Some(stream);
        self.dials.insert(stream, id);
        Ok(())
    }

    pub(super) fn handle_connected(&mut self, stream: StreamId, origin: Origin) {
        let Some(id) = self.dials.remove(&stream) else { return };
        match origin {
            Origin::Untrusted(who) => self.end(id, EndReason::Unauthorized(who)),
            origin => self.begin_handshake(stream, Role::Dialled(id), origin),
        }
    }

    pub(super) fn handle_failed_dial(&mut self, stream: StreamId, cause: &io::Error) {
        let id = match self.handshakes.get(&stream).map(|pending| &pending.role) {
            None => self.dials.get(&stream).copied(),
            Some(&Role::Dialled(id)) => Some(id),
            Some(_) => return self.fail_handshake(stream, EndReason::PeerLost(cause.to_string())),
        };
        let Some((id, connection)) = id.and_then(|id| Some((id, self.connections.get_mut(id)?)))
        else {
            return;
        };
        let text = format!("cannot connect to {}: {cause}", connection.info.address);
        // The peer's machine has answered that nothing listens. A neighbour is known to run still.
        if cause.kind() == io::ErrorKind::ConnectionRefused
            && connection.phase == Phase::Detached
            && !connection.is_neighbour
        {
            let soon = after(self.context.now, self.settings.refusal_timeout);
            connection.deadline = connection.deadline.min(soon);
        }
        let reason = match cause.kind() {
            io::ErrorKind::ConnectionReset | io::ErrorKind::WouldBlock => EndReason::PeerLost(text),
            io::ErrorKind::TimedOut => EndReason::TimedOut,
            _ => EndReason::Refused(text),
        };
        self.handle_failed_attempt(id, reason);
    }

    /// Tries again later, unless `reason` is an answer that would not change.
    pub(super) fn handle_failed_attempt(&mut self, id: ConnectionId, reason: EndReason) {
        self.drop_streams(id);
        let Some(connection) = self.connections.get_mut(id) else { return };
        let waits_for_listener =
            connection.dialler.as_ref().is_some_and(|dialler| dialler.options.wait_for_listener);
        match (connection.phase, reason) {
            // The peer hangs up on a request that has expired, and a late poll hears that first.
            (Phase::Connecting, EndReason::PeerLost(_))
                if connection.deadline <= self.context.now => {}
            (Phase::Connecting, reason @ (EndReason::PeerLost(_) | EndReason::TimedOut)) => {
                connection.last_error = reason
            }
            (Phase::Connecting, reason @ EndReason::Refused(_)) if waits_for_listener => {
                connection.last_error = reason
            }
            // An earlier attempt has proved the secret, so this hello was altered on its way.
            (Phase::Connecting, reason @ EndReason::Unauthorized(_))
                if connection.info.encrypted =>
            {
                connection.last_error = reason
            }
            (Phase::Connecting, reason) => return self.end(id, reason),
            (_, EndReason::Refused(text)) => connection.last_error = EndReason::PeerLost(text),
            // What broke the connection says more than that it is still broken.
            (_, EndReason::PeerLost(_) | EndReason::TimedOut) => {}
            (_, reason) => connection.last_error = reason,
        }
        self.schedule_retry(id);
    }

    pub(super) fn schedule_retry(&mut self, id: ConnectionId) {
        if let Some(dialler) =
            self.connections.get_mut(id).and_then(|connection| connection.dialler.as_mut())
        {
            let [jitter] = self.entropy.bytes();
            dialler.retry_at = Some(self.context.now + dialler.backoff.next(jitter));
        }
        self.arm_timer(id);
    }

    pub(super) fn handle_hello(&mut self, id: ConnectionId, stream: StreamId, hello: &Hello) {
        let peer = hello.incarnation;
        // A dial that reaches this very transport needs no proof, and anyone can repeat a hello.
        if peer == self.incarnation
            && !self.handshakes.values().any(|pending| pending.handshake.answers_with(hello))
        {
            let echo = "it answered in this side's own name, as an echo service would";
            return self.handle_failed_attempt(id, EndReason::PeerLost(echo.into()));
        }
        let Some(connection) = self.connections.get(id) else { return };
        let intent = match connection.phase {
            Phase::Connecting if connection.aliases.is_some() => Intent::Shared,
            Phase::Connecting => Intent::Private,
            _ => Intent::Resume,
        };
        if intent == Intent::Shared && !self.claim_peer(id, peer) {
            return;
        }
        let Some(connection) = self.connections.get_mut(id) else { return };
        let Some(pending) = self.handshakes.get_mut(&stream) else { return };
        let payload = connection.dialler.as_ref().map(|dialler| dialler.options.payload.clone());
        self.requests_made += 1;
        pending.handshake.queue_request(&Request {
            intent,
            class: connection.info.class,
            timeout: connection.deadline.duration_since(self.context.now),
            key: connection.key,
            attempt: self.requests_made,
            parameters: pending.parameters,
            payload: payload.unwrap_or_default(),
        });
        pending.is_asking = true;
        if intent != Intent::Resume {
            (connection.peer, connection.last_error) = (Some(peer), EndReason::TimedOut);
        }
        // An owner that is slow to decide looks like a stream that died without a word. Asking
        // again on a new stream serves in both cases. A local stream cannot die that way.
        let may_die_silently = pending.origin == Origin::Remote;
        self.time_handshake(stream, may_die_silently);
    }

    pub(super) fn handle_verdict(&mut self, id: ConnectionId, stream: StreamId, verdict: Verdict) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        let answering = self.handshakes.get(&stream).and_then(|pending| pending.peer);
        match verdict {
            Verdict::Unauthorized(reason) => {
                self.handle_failed_attempt(id, EndReason::Unauthorized(reason))
            }
            // The hello said so already, but a stranger on the port could have sent that.
            _ if answering != connection.peer => self.end(id, EndReason::PeerRestarted),
            Verdict::Accepted(parameters) => {
                if let (Phase::Connecting, Some(dialler)) =
                    (connection.phase, &mut connection.dialler)
                {
                    dialler.options.payload = Bytes::new();
                    self.context.events.push(Event::Connected { connection: id });
                    // The peer may have accepted this dial in place of its own.
                    if let Some(peer) = answering.filter(|_| connection.aliases.is_some()) {
                        self.mark_requests_stale(peer, u64::MAX);
                    }
                }
                self.set_parameters(id, stream, parameters);
                self.attach_stream(id, stream);
            }
            Verdict::Rejected(reason) => self.end(id, EndReason::Rejected(reason)),
            Verdict::Busy => self.handle_failed_attempt(id, EndReason::TimedOut),
            Verdict::Forgotten => {
                self.end(id, EndReason::PeerAborted("it no longer knows the connection".into()))
            }
        }
    }
}
