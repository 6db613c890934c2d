//! Polling the connections that a [`PacketChannel`](crate::PacketChannel) carries.

use ferrow_core::{ConnectionId, Event};

use super::stream_io::WRITE_AT_BYTES;
use super::{EVENTS_PER_POLL, StreamTransport};
use crate::frame::LinkError;
use crate::network::{Network, StreamId};

impl<N: Network> StreamTransport<N> {
    /// A poll of only the channels, with no clock. Returns whether a full one has to follow.
    #[inline]
    pub(super) fn poll_channels_briefly(&mut self, events: &mut Vec<Event>) -> bool {
        // A keepalive needs the time at which each packet is heard.
        if self.settings.local_keepalive.is_some() || !self.backlog.is_empty() {
            return true;
        }
        if !self.dirty.is_empty() {
            self.write_dirty(false);
        }
        if !self.context.events.is_empty() {
            return true;
        }
        let before = events.len();
        let mut index = 0;
        while let Some(&(id, stream)) = self.channels.get(index) {
            index += 1;
            // In a forked child there is no channel, and the network reports that.
            let (Some(connection), Some(channel)) =
                (self.connections.get_mut(id), self.network.channel(stream))
            else {
                return true;
            };
            let mut is_idle = channel.is_idle();
            if !is_idle && connection.link.receive_short(events, channel) {
                // The acknowledgement waits for the next flush, so that a reply leaves first.
                if !std::mem::replace(&mut connection.dirty, true) {
                    self.dirty.push_back(id);
                }
                is_idle = channel.is_idle();
            }
            if (!is_idle || connection.link.is_receipt_due())
                && self.finish_turn(events, index, before)
            {
                break;
            }
        }
        // A message is handed over with no look at the clock, but not twice in a row.
        self.skipped_clock = events.len() > before && !self.skipped_clock;
        !(self.skipped_clock || self.channel_activity.tick() && self.network.may_skip_poll())
    }

    /// Does the rest for the channel before `index`. Returns whether the poll has enough events.
    #[inline(never)]
    fn finish_turn(&mut self, events: &mut Vec<Event>, index: usize, before: usize) -> bool {
        let (id, stream) = self.channels[index - 1];
        self.with_events(events, |transport| transport.read_channel(id, stream));
        self.ends_round(index, events.len() - before)
    }

    /// With enough `events`, the next poll starts with the channel at `index`.
    fn ends_round(&mut self, index: usize, events: usize) -> bool {
        let served = index.min(self.channels.len());
        let has_enough = events >= EVENTS_PER_POLL;
        if has_enough {
            self.channels.rotate_left(served);
        }
        has_enough
    }

    /// Looks at every receipt that is awaited, and gives the channels their turns.
    pub(super) fn poll_channels(&mut self) {
        self.take_receipts();
        let (before, mut index) = (self.context.events.len(), 0);
        while let Some(&(id, stream)) = self.channels.get(index)
            && !self.ends_round(index, self.context.events.len() - before)
        {
            self.read_channel(id, stream);
            index += 1;
        }
    }

    /// Gives one channel its turn.
    pub(super) fn read_channel(&mut self, id: ConnectionId, stream: StreamId) {
        let (Some(connection), Some(channel)) =
            (self.connections.get_mut(id), self.network.channel(stream))
        else {
            return;
        };
        let received = connection.link.receive_on(&mut self.context, channel);
        let has_rma_input = connection.has_rma_input();
        let is_due = connection.link.is_on_remote_channel() || connection.link.is_receipt_due();
        if matches!(received, Ok(Ok(true))) {
            self.mark_busy(id);
        }
        if has_rma_input || is_due {
            self.take_receipt(id, stream);
        }
        if has_rma_input {
            self.handle_controls(id);
        }
        match received {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => self.fail_stream(id, &error),
            Err(error) => self.fail_link(id, error),
        }
    }

    #[inline(always)]
    pub(super) fn write_channel(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        let Some(channel) = connection.channel.and_then(|it| self.network.channel(it)) else {
            return;
        };
        connection.write_at = connection.link.queue_end() + WRITE_AT_BYTES;
        connection.link.transmit_on(&mut self.context, channel);
        self.channel_activity.mark();
        if connection.link.is_finished() {
            let reason = connection.orderly_end();
            self.end(id, reason);
        }
    }

    pub(super) fn take_receipt(&mut self, id: ConnectionId, stream: StreamId) {
        match self.try_take_receipt(id, stream) {
            Ok(false) => {}
            Ok(true) => self.write(id),
            Err(error) => self.fail_link(id, error),
        }
    }

    pub(super) fn try_take_receipt(
        &mut self,
        id: ConnectionId,
        stream: StreamId,
    ) -> Result<bool, LinkError> {
        match (self.connections.get_mut(id), self.network.channel(stream)) {
            (Some(connection), Some(channel)) => {
                connection.link.take_receipt(&mut self.context, channel)
            }
            _ => Ok(false),
        }
    }

    /// Looks at every receipt that is awaited, however busy its connection is.
    pub(super) fn take_receipts(&mut self) {
        for index in (0..self.channels.len()).rev() {
            if let Some(&(id, stream)) = self.channels.get(index)
                && self.connections.get(id).is_some_and(|it| it.link.awaits_receipt())
            {
                self.take_receipt(id, stream);
            }
        }
    }

    pub(super) fn channels_may_sleep(&mut self) -> bool {
        self.channels.iter().all(|&(id, stream)| {
            let awaits_receipt =
                self.connections.get(id).is_some_and(|it| it.link.awaits_receipt());
            self.network.channel(stream).is_some_and(|channel| channel.may_sleep(awaits_receipt))
        })
    }
}
