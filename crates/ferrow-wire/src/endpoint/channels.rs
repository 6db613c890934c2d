//! Polling the connections that a [`PacketChannel`](crate::PacketChannel) carries.

use std::io;

use ferrow_core::ConnectionId;

use super::{EVENTS_PER_POLL, StreamTransport};
use crate::frame::LinkError;
use crate::network::{Network, Packet, StreamId};

impl<N: Network> StreamTransport<N> {
    /// A poll while there are channels. It reads the clock only if it has to.
    #[inline]
    pub(super) fn poll_with_channels(&mut self) {
        // A keepalive needs the time at which each packet is heard.
        let knows_time = self.settings.local_keepalive.is_some();
        if knows_time {
            self.context.now = self.network.now();
        }
        self.write_dirty(knows_time);
        let before = self.context.events.len();
        self.poll_channels();
        // A message is handed over with no look at the clock, but not twice in a row.
        self.skipped_clock = self.context.events.len() > before && !self.skipped_clock;
        if self.skipped_clock
            || self.channel_activity.tick()
                && self.backlog.is_empty()
                && self.network.may_skip_poll()
        {
            return;
        }
        if !knows_time {
            self.context.now = self.network.now();
        }
        self.take_receipts();
        self.handle_network();
    }

    /// Gives the channels their turns, until there are enough events.
    #[inline]
    fn poll_channels(&mut self) {
        let before = self.context.events.len();
        let mut index = 0;
        while let Some(&(id, stream)) = self.channels.get(index) {
            index += 1;
            // In a forked child there is no channel, and the network reports that.
            let Some(channel) = self.network.channel(stream) else { return };
            if let Some(next) = channel.peek().transpose() {
                self.receive_packets(id, stream, next);
                if self.context.events.len() - before >= EVENTS_PER_POLL {
                    let served = index.min(self.channels.len());
                    self.channels.rotate_left(served);
                    return;
                }
            } else if self.connections.get_mut(id).is_some_and(|it| it.link.is_receipt_due()) {
                self.take_receipt(id, stream);
            }
        }
    }

    /// Gives one channel its turn.
    pub(super) fn read_channel(&mut self, id: ConnectionId, stream: StreamId) {
        if let Some(next) = self.network.channel(stream).and_then(|it| it.peek().transpose()) {
            self.receive_packets(id, stream, next);
        }
    }

    #[inline]
    fn receive_packets(&mut self, id: ConnectionId, stream: StreamId, first: io::Result<Packet>) {
        let (Some(connection), Some(channel)) =
            (self.connections.get_mut(id), self.network.channel(stream))
        else {
            return;
        };
        let received = match first {
            Ok(first) => connection.link.receive_on(&mut self.context, channel, first),
            Err(error) => Ok(Err(error)),
        };
        self.channel_activity.mark();
        let (has_rma_input, is_due) =
            (connection.has_rma_input(), connection.link.is_receipt_due());
        // The acknowledgement waits for the next flush, so that a reply leaves first.
        self.mark_busy(id);
        if has_rma_input || is_due {
            self.take_receipt(id, stream);
        }
        if has_rma_input {
            self.handle_controls(id);
        }
        match received {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.fail_stream(id, &error),
            Err(error) => self.fail_link(id, error),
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
