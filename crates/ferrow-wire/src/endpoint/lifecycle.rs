//! How a connection gains a stream, loses one, and ends.

use std::io::IoSlice;
use std::time::Duration;

use ferrow_core::support::after;
use ferrow_core::{ConnectionId, EndReason, Event};

use super::StreamTransport;
use super::backoff::Backoff;
use super::connection::{Connection, Phase};
use super::timers::Timer;
use crate::frame::Abort;
use crate::handshake::Verdict;
use crate::network::{Network, Origin, StreamId};

/// The most that a listener allows for the dialler to notice a break, whatever its keepalive.
const LONGEST_UNNOTICED: Duration = Duration::from_secs(600);

/// How often a neighbour is looked for while its connection has no stream.
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(100);

impl<N: Network> StreamTransport<N> {
    /// Hands a stream whose handshake is over to its connection.
    pub(super) fn attach_stream(&mut self, id: ConnectionId, stream: StreamId) {
        let Some(pending) = self.handshakes.get_mut(&stream) else { return };
        let (ciphers, is_remote) =
            (pending.handshake.take_ciphers(), pending.origin == Origin::Remote);
        self.forget_pending(stream);
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.phase = Phase::Attached(stream);
        (connection.candidate, connection.look_at) = (None, None);
        connection.blocked = false;
        connection.streams_attached += 1;
        let has_channel = ciphers.is_none() && self.network.channel(stream).is_some();
        connection.link.attach_with(&self.context, ciphers);
        connection.channel = has_channel.then_some(stream);
        connection.link.reset_pace(has_channel && is_remote);
        self.channels.extend((has_channel && !is_remote).then_some((id, stream)));
        self.attached.insert(stream, id);
        if connection.rma.is_some() {
            self.with_rma(id, |_, _, _| ());
        }
        self.mark_dirty(id);
        self.arm_timer(id);
    }

    /// Closes whatever streams the connection has.
    pub(super) fn drop_streams(&mut self, id: ConnectionId) {
        if let Some(stream) = self.connections.get_mut(id).and_then(|it| it.channel.take()) {
            // The peer's last receipt says what became of the sends, even if it is dead.
            _ = self.try_take_receipt(id, stream);
            self.channels.retain(|(other, _)| *other != id);
        }
        let Some(connection) = self.connections.get_mut(id) else { return };
        if let Phase::Attached(stream) = connection.phase {
            connection.phase = Phase::Detached;
            connection.link.detach(&mut self.context);
            self.attached.remove(&stream);
            self.network.close(stream);
            if connection.rma.is_some() {
                let (rma, mut cx) = connection.rma_parts(id, &mut self.context, &mut self.network);
                rma.initiator.handle_lost_stream(&mut cx);
            }
        }
        if let Some(stream) = connection.candidate.take() {
            self.close_pending(stream);
        }
    }

    /// The stream of an open connection has broken: resume, wait for the peer to, or end.
    pub(super) fn lose_stream(&mut self, id: ConnectionId, last_error: EndReason) {
        self.drop_streams(id);
        let Some(connection) = self.connections.get_mut(id) else { return };
        if connection.link.is_complete() || !connection.resumes {
            return self.end_unless_complete(id, last_error);
        }
        // Only progress buys more time. A path that connects but carries nothing runs out of it.
        if connection.link.take_progress() {
            let mut grace = self.settings.reconnect_timeout;
            match &mut connection.dialler {
                Some(dialler) => dialler.backoff = Backoff::default(),
                None => {
                    let unnoticed = connection.link.peer_keepalive().unwrap_or_default();
                    let has_lapsed = last_error == EndReason::KeepaliveLapsed;
                    let waited = self.settings.keepalive.filter(|_| has_lapsed).unwrap_or_default();
                    grace = grace
                        .saturating_add(unnoticed.min(LONGEST_UNNOTICED).saturating_sub(waited));
                }
            }
            connection.deadline = after(self.context.now, grace);
        }
        connection.last_error = last_error;
        connection.look_at = connection.is_neighbour.then(|| self.context.now + LOOK_EVERY);
        self.schedule_retry(id);
    }

    pub(super) fn begin_close(&mut self, id: ConnectionId, timeout: Duration) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.link.slack.expect_no_buffer();
        connection.resume_reading(&mut self.network, self.context.now);
        if connection.phase == Phase::Requested {
            return self.reject_request(id, "it was closed before it was accepted");
        }
        let deadline = after(self.context.now, timeout);
        connection.close_by =
            Some(connection.close_by.map_or(deadline, |earlier| earlier.min(deadline)));
        connection.link.close();
        if timeout.is_zero() {
            return self.abort(id, Abort::Deadline, EndReason::Aborted);
        }
        self.mark_dirty(id);
        self.arm_timer(id);
    }

    pub(super) fn reject_request(&mut self, id: ConnectionId, reason: &str) {
        if let Some(stream) =
            self.connections.get_mut(id).and_then(|connection| connection.candidate.take())
        {
            self.refuse(stream, Some(&Verdict::Rejected(reason.into())));
        }
        self.end(id, EndReason::Closed);
    }

    /// Ends the connection, and tells the peer if the stream has room.
    pub(super) fn abort(&mut self, id: ConnectionId, why: Abort, reason: EndReason) {
        if let Some(connection) = self.connections.get_mut(id)
            && let Phase::Attached(stream) = connection.phase
        {
            if let Some(channel) = connection.channel.and_then(|it| self.network.channel(it)) {
                connection.link.abort_on(channel, why);
            } else if let Some(frame) = connection.link.abort_frame(why) {
                _ = self.network.write(stream, &[IoSlice::new(&frame)], &[]);
            }
        }
        self.end(id, reason);
    }

    /// Ends the connection for `last_error`, or in good order if both sides were done anyway.
    pub(super) fn end_unless_complete(&mut self, id: ConnectionId, last_error: EndReason) {
        let complete = self.connections.get(id).filter(|connection| connection.link.is_complete());
        self.end(id, complete.map_or(last_error, Connection::orderly_end));
    }

    pub(super) fn end(&mut self, id: ConnectionId, reason: EndReason) {
        if let Some(mut connection) = self.remove(id) {
            self.end_rma(id, &mut connection, &reason);
            let outcomes = connection.link.end(&mut self.context);
            self.context.events.push(Event::Ended { connection: id, reason, outcomes });
        }
    }

    /// Takes the connection out of every table.
    pub(super) fn remove(&mut self, id: ConnectionId) -> Option<Connection> {
        self.drop_streams(id);
        let connection = self.connections.remove(id)?;
        self.timers.cancel(Timer::Connection(id));
        if let (None, Some(peer)) = (&connection.dialler, connection.peer) {
            self.accepted.remove(&(peer, connection.key));
            self.mark_requests_stale(peer, connection.attempt);
        }
        self.peers.forget(id, &connection);
        Some(connection)
    }

    /// Ends everything, because the network is unusable.
    pub(super) fn fail(&mut self, reason: String) {
        // This may be a forked child, whose parent will send what is queued here.
        self.connections.values_mut().for_each(|connection| connection.link.mark_unsent_unknown());
        for id in self.connections.ids() {
            self.end(id, EndReason::EndpointFailed(reason.clone()));
        }
        while let Some(&stream) = self.handshakes.keys().next() {
            self.close_pending(stream);
        }
        self.timers = Default::default();
        self.context.events.push(Event::EndpointFailed { reason: reason.clone() });
        self.failure = Some(reason);
    }
}

impl<N: Network> Drop for StreamTransport<N> {
    /// Writes what goes without waiting, and tells the peers, so that none waits for a resume.
    fn drop(&mut self) {
        // Room may have come since the last poll.
        self.take_receipts();
        for id in self.connections.ids() {
            self.unblock(id);
            self.abort(id, Abort::Dropped, EndReason::Aborted);
        }
    }
}
