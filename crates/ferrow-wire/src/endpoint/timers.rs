//! Everything that happens because time has passed.

use std::time::Duration;

use ferrow_core::{ConnectionId, EndReason};

use super::StreamTransport;
use super::lifecycle::LOOK_EVERY;
use crate::frame::Abort;
use crate::network::{Network, StreamId};

/// How long memory that a burst left behind is kept for the next.
const SHRINK_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Connection(ConnectionId),
    Handshake(StreamId),
    Shrink,
}

impl<N: Network> StreamTransport<N> {
    /// Makes sure that the connection's timer fires no later than it must. One that fires early
    /// is set again then, so messages never touch the timers.
    pub(super) fn arm_timer(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get(id) else { return };
        let Some(due) = connection.next_timeout(&self.context) else { return };
        if self.timers.get(Timer::Connection(id)).is_none_or(|armed| due < armed) {
            self.timers.set(Timer::Connection(id), due);
        }
    }

    pub(super) fn fire_timers(&mut self) {
        while let Some(timer) = self.timers.pop_due(self.context.now) {
            match timer {
                Timer::Connection(id) => self.handle_connection_timer(id),
                Timer::Handshake(stream) => self.fail_handshake(stream, EndReason::TimedOut),
                Timer::Shrink => self.shrink_idle(),
            }
        }
    }

    fn handle_connection_timer(&mut self, id: ConnectionId) {
        // A busy poll may not have got to this channel, whose peer would then seem silent.
        if let Some(stream) = self.connections.get(id).and_then(|connection| connection.channel) {
            self.read_channel(id, stream);
        }
        let Some(connection) = self.connections.get_mut(id) else { return };
        let now = self.context.now;
        connection.resume_reading(&mut self.network, now);
        if connection.close_by.is_some_and(|deadline| deadline <= now) {
            self.abort(id, Abort::Deadline, EndReason::Aborted);
        } else if connection.release_by().is_some_and(|deadline| deadline <= now) {
            let reason = EndReason::PeerLost("it did not let go of a deregistered region".into());
            self.abort(id, Abort::RegionKept, reason);
        } else if connection.has_stream() {
            if connection.link.handle_timeout(&self.context) {
                self.mark_dirty(id);
            } else {
                self.lose_stream(id, EndReason::KeepaliveLapsed);
            }
        } else if connection.deadline <= now {
            let last_error = connection.last_error.clone();
            self.end(id, last_error);
        } else if connection.look_at.is_some_and(|at| at <= now) {
            connection.look_at = Some(now + LOOK_EVERY);
            if connection.peer.and_then(|peer| self.network.is_present(peer.name())) == Some(false)
            {
                self.end(id, EndReason::PeerLost("its process has ended".into()));
            }
        } else if let Some(dialler) = &mut connection.dialler
            && dialler.retry_at.take_if(|at| *at <= now).is_some()
            && let Err(error) = self.dial(id)
        {
            self.end(id, EndReason::EndpointFailed(error.to_string()));
        }
        self.arm_timer(id);
    }

    /// Notes that buffers are in use, which have to be given back once things are quiet.
    pub(super) fn schedule_shrink(&mut self) {
        if !std::mem::replace(&mut self.shrink_scheduled, true) {
            self.timers.set(Timer::Shrink, self.context.now + SHRINK_AFTER);
        }
    }

    fn shrink_idle(&mut self) {
        self.shrink_scheduled = false;
        let mut any_busy = false;
        for connection in self.connections.values_mut() {
            if std::mem::take(&mut connection.busy) {
                any_busy = true;
            } else {
                connection.link.shrink(&mut self.context);
            }
        }
        if any_busy {
            self.schedule_shrink();
        } else {
            self.context.pool.clear();
        }
    }
}
