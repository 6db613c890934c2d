//! Moving the bytes of open connections.

use std::io;
use std::ops::Range;

use ferrow_core::{ConnectionId, EndReason, Error, MessageRef, SendError};

use super::StreamTransport;
use super::connection::{Connection, Phase};
use crate::crypto::RECORD_OVERHEAD_BYTES;
use crate::frame::{Abort, FRAME_HEADER_BYTES, LinkError};
use crate::link::Context;
use crate::network::{Network, PacketChannel, StreamId};

/// With this much queued, waiting for more would save nothing.
pub(super) const WRITE_AT_BYTES: u64 = 64 << 10;
/// A stream is read again while reads bring at least this much and at most one message, up to a
/// turn.
const LARGE_READ_BYTES: usize = 32 << 10;
const TURN_BYTES: usize = 512 << 10;

impl<N: Network> StreamTransport<N> {
    /// Takes a send, if there is nothing special about it. Otherwise it returns false, and has done
    /// nothing.
    #[inline(always)]
    pub(super) fn send_plain(&mut self, id: ConnectionId, message: MessageRef<'_>) -> bool {
        let Some(connection) = self.connections.get_mut(id) else { return false };
        let link = &mut connection.link;
        let is_taken = link.would_take(message)
            && match connection.channel {
                Some(_) if !message.metadata.is_empty() => false,
                Some(stream) if link.sends_at_once(message.payload.len()) => {
                    let Some(channel) = self.network.channel(stream) else { return false };
                    link.send_whole(channel, message.tag, message.payload)
                }
                _ => link.queue_plain(message),
            };
        if is_taken
            && !(connection.dirty && connection.busy && link.queue_end() < connection.write_at)
        {
            self.after_send(id);
        }
        is_taken
    }

    /// Lets `queue` put a message into the connection's link.
    #[inline(never)]
    pub(super) fn send_with(
        &mut self,
        id: ConnectionId,
        queue: impl FnOnce(
            &mut Connection,
            &mut Context,
            Option<&mut dyn PacketChannel>,
        ) -> Result<(), SendError>,
    ) -> Result<(), SendError> {
        let id = self.resolve(id);
        let connection = self.connections.get_mut(id).ok_or(SendError::Closed)?;
        let channel = connection.channel.and_then(|stream| self.network.channel(stream));
        queue(connection, &mut self.context, channel)?;
        self.after_send(id);
        Ok(())
    }

    #[inline(never)]
    fn after_send(&mut self, id: ConnectionId) {
        self.mark_busy(id);
        let Some(connection) = self.connections.get(id) else { return };
        if connection.link.queue_end() >= connection.write_at {
            if connection.needs_clock() {
                self.context.now = self.network.now();
            }
            // Room may have come since the last poll, and the peer should not starve till the next.
            self.unblock(id);
            self.connections.get_mut(id).into_iter().for_each(|it| it.link.continue_burst());
        }
    }

    /// Notes that the connection may have something to write.
    #[inline]
    pub(super) fn mark_dirty(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(id)
            && !std::mem::replace(&mut connection.dirty, true)
        {
            self.dirty.push_back(id);
        }
    }

    /// The same, for one that has used its buffers.
    #[inline]
    pub(super) fn mark_busy(&mut self, id: ConnectionId) {
        self.mark_dirty(id);
        if let Some(connection) = self.connections.get_mut(id)
            && !std::mem::replace(&mut connection.busy, true)
        {
            self.schedule_shrink();
        }
    }

    /// Unless it `knows_time`, this reads the clock for the first connection that needs it.
    #[inline(never)]
    pub(super) fn write_dirty(&mut self, mut knows_time: bool) {
        for _ in 0..self.dirty.len() {
            if let Some(id) = self.dirty.pop_front()
                && let Some(connection) = self.connections.get_mut(id)
            {
                connection.dirty = false;
                if !connection.needs_clock() {
                    self.write_channel(id);
                    continue;
                }
                if !std::mem::replace(&mut knows_time, true) {
                    self.context.now = self.network.now();
                }
                self.write(id);
            }
        }
    }

    pub(super) fn write(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.write_at = connection.link.queue_end() + WRITE_AT_BYTES;
        match connection.phase {
            Phase::Attached(_) if connection.channel.is_some() => return self.write_channel(id),
            Phase::Attached(stream) => {
                let mut left = connection.link.write_turn_bytes().unwrap_or(usize::MAX);
                while !connection.blocked {
                    if left == 0 {
                        return self.mark_dirty(id);
                    }
                    let write = |parts: &[io::IoSlice<'_>], descriptors: &_| {
                        let written = self.network.write(stream, parts, descriptors);
                        written.inspect(|bytes| left = left.saturating_sub(*bytes))
                    };
                    match connection.link.transmit(&mut self.context, write) {
                        Ok(true) => {}
                        Ok(false) => break,
                        // If the stream has failed, the read side says so once it has given up
                        // what had already arrived.
                        Err(_) => connection.blocked = true,
                    }
                }
            }
            Phase::Loopback => {
                if let Some(bytes) = connection.link.poll_output(&mut self.context) {
                    return match connection.link.handle_input(&mut self.context, bytes) {
                        Ok(()) if connection.has_rma_input() => self.handle_controls(id),
                        Ok(()) => self.mark_dirty(id),
                        Err(error) => self.fail_link(id, error),
                    };
                }
            }
            _ => return,
        }
        if connection.link.is_finished() {
            let reason = connection.orderly_end();
            self.end(id, reason);
        }
    }

    /// Gives the stream its turn, and returns how many bytes it had.
    pub(super) fn read(&mut self, id: ConnectionId, stream: StreamId) -> usize {
        if self.connections.get(id).is_some_and(|connection| connection.channel.is_some()) {
            self.read_channel(id, stream);
            return 0;
        }
        let mut total = 0;
        loop {
            if self.put_off_reading(id, stream) {
                return total;
            }
            let before = self.context.events.len();
            let bytes = self.read_once(id, stream).unwrap_or(0);
            total += bytes;
            // Large messages come one to a read, and each turn's acknowledgement wakes the sender.
            if bytes < LARGE_READ_BYTES
                || self.context.events.len() > before + 1
                || total >= TURN_BYTES
                || !self.attached.contains_key(&stream)
            {
                return total;
            }
        }
    }

    fn read_once(&mut self, id: ConnectionId, stream: StreamId) -> Option<usize> {
        let connection = self.connections.get_mut(id)?;
        let received = connection.link.receive(&mut self.context, |buffers, descriptors| {
            self.network.read(stream, buffers, descriptors)
        });
        self.after_read(id, received)
    }

    /// Leaves the stream unread if its next bytes are expected to go to the owner's buffer.
    #[inline]
    fn put_off_reading(&mut self, id: ConnectionId, stream: StreamId) -> bool {
        let Some(Connection { link, .. }) = self.connections.get_mut(id) else { return false };
        let is_put_off =
            link.expects_buffer(self.context.now) && self.network.put_off(stream, true);
        if is_put_off {
            link.slack.put_off_reading();
            self.arm_timer(id);
        }
        is_put_off
    }

    /// As [`Transport::receive_into`](ferrow_core::Transport::receive_into).
    pub(super) fn fill(
        &mut self,
        id: ConnectionId,
        buffer: &mut [u8],
    ) -> Result<Range<usize>, Error> {
        let connection = self.connections.get_mut(id).ok_or(Error::UnknownConnection(id))?;
        let missing = connection.link.receive_into(&mut self.context, buffer);
        connection.resume_reading(&mut self.network, self.context.now);
        let missing = missing?;
        if missing.is_empty() {
            return Ok(missing);
        } else if let Some(channel) = connection.channel.and_then(|it| self.network.channel(it)) {
            channel.pull_apart(missing.len());
        }
        let (Phase::Attached(stream), link) = (connection.phase, &mut connection.link) else {
            return Ok(missing);
        };
        if !(link.expects_buffer(self.context.now) && self.network.put_off(stream, false)) {
            return Ok(missing);
        }
        link.slack.awaits_buffer = false;
        let mut landed = 0;
        let received = link.receive_directly(
            &mut self.context,
            &mut buffer[missing.clone()],
            |first, rest| {
                let most = first.len();
                self.network
                    .read_into(stream, first, rest)
                    .inspect(|&count| landed = count.min(most))
            },
        );
        match received {
            Ok(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
            // A poll meets the stream's end again, and whoever sleeps on it is woken for that.
            Ok(Ok(0) | Err(_)) => {
                link.slack.expect_no_buffer();
                link.slack.take_reading(self.context.now);
                self.network.put_off(stream, false);
            }
            received => _ = self.after_read(id, received),
        }
        Ok(missing.start + landed..missing.end)
    }

    /// Returns how many bytes came, if any did and all is well.
    fn after_read(
        &mut self,
        id: ConnectionId,
        received: Result<io::Result<usize>, LinkError>,
    ) -> Option<usize> {
        let connection = self.connections.get_mut(id)?;
        let (has_rma_input, has_put_off) =
            (connection.has_rma_input(), connection.link.slack.deadline().is_some());
        let heartbeat_bytes =
            FRAME_HEADER_BYTES + if connection.info.encrypted { RECORD_OVERHEAD_BYTES } else { 0 };
        if matches!(received, Ok(Ok(bytes)) if bytes > heartbeat_bytes) {
            connection.busy = true;
            self.schedule_shrink();
        }
        if has_put_off {
            self.arm_timer(id);
        }
        if has_rma_input {
            self.handle_controls(id);
        }
        match received {
            Ok(Ok(0)) => self.lose_stream(id, EndReason::PeerLost("its socket was closed".into())),
            Ok(Ok(bytes)) => {
                // The acknowledgement waits for the next flush, so that it can ride on a reply.
                self.mark_dirty(id);
                return Some(bytes);
            }
            Ok(Err(error)) => self.fail_stream(id, &error),
            Err(error) => self.fail_link(id, error),
        }
        None
    }

    pub(super) fn fail_stream(&mut self, id: ConnectionId, error: &io::Error) {
        match error.kind() {
            io::ErrorKind::WouldBlock => {}
            // What lies outside the records may be anybody's doing, and is not held against the peer.
            io::ErrorKind::InvalidData
                if self.connections.get(id).is_some_and(|it| !it.info.encrypted) =>
            {
                self.end(id, EndReason::Protocol(error.to_string()))
            }
            _ => self.lose_stream(id, EndReason::PeerLost(error.to_string())),
        }
    }

    pub(super) fn unblock(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.blocked = false;
            self.write(id);
        }
    }

    pub(super) fn fail_link(&mut self, id: ConnectionId, error: LinkError) {
        let text = error.to_string();
        let (why, reason) = match error {
            LinkError::PeerAborted(_) => {
                return self.end_unless_complete(id, EndReason::PeerAborted(text));
            }
            LinkError::OutOfMemory(_) => (Abort::OutOfMemory, EndReason::EndpointFailed(text)),
            LinkError::PayloadTooLarge(_) => (Abort::TooLarge, EndReason::Protocol(text)),
            _ => (Abort::Protocol, EndReason::Protocol(text)),
        };
        self.abort(id, why, reason);
    }
}
