//! A reactor's channels as the network of a transport.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::time::Instant;

use ferrow_core::{Address, Direction, Error, Loan, Region, Wait};
use ferrow_os::Clock;
use ferrow_wire::{
    DirectAccess, DirectRequestId, Network, Origin, PacketChannel, ReadBuffers, RemoteKey,
    StreamEvent, StreamId,
};
use slotmap::{Key, KeyData};

use crate::channel::{Channel, ChannelEvent, Next, Queue};
use crate::group::Group;
use crate::raw::Exposure;
use crate::reactor::{ChannelId, Reactor};
use crate::watch::EntryId;

/// The [`Network`] under a fabric transport.
#[derive(Debug)]
pub(crate) struct FabricNetwork {
    reactor: Reactor,
    clock: Clock,
    beyond_loopback: bool,
    windows: BTreeMap<DirectRequestId, Exposed>,
    withdrawn: Vec<DirectRequestId>,
}

/// The channels that hold a region under one ticket: the present one, and any that it replaced.
#[derive(Debug, Default)]
struct Exposed {
    through: Vec<(EntryId, Exposure)>,
    is_withdrawn: bool,
}

#[inline]
fn channel_of(stream: StreamId) -> EntryId {
    KeyData::from_ffi(stream.0 & !StreamId::GUEST_BIT).into()
}

#[inline]
fn stream_of(channel: EntryId) -> StreamId {
    StreamId(channel.data().as_ffi() | StreamId::GUEST_BIT)
}

impl FabricNetwork {
    pub(crate) fn new(beyond_loopback: bool) -> io::Result<Self> {
        let (clock, windows, withdrawn) = Default::default();
        Ok(Self { reactor: Reactor::with_gates(true)?, clock, beyond_loopback, windows, withdrawn })
    }

    #[inline]
    fn selected(&mut self, stream: StreamId) -> Option<(&mut Channel, &mut Queue)> {
        self.reactor.select(channel_of(stream)).map(Group::selected)
    }

    #[cold]
    fn read_gate(&mut self, stream: StreamId, buffers: ReadBuffers<'_>) -> io::Result<usize> {
        let (buffer, room) =
            buffers.into_iter().find(|(_, room)| *room > 0).ok_or(io::ErrorKind::WouldBlock)?;
        let mut bytes = [0; 4096];
        let bytes = &mut bytes[..room.min(4096)];
        let read = self.reactor.read_gate(channel_of(stream), bytes)?;
        buffer.extend_from_slice(&bytes[..read]);
        Ok(read)
    }

    fn settle(&mut self, ticket: DirectRequestId) {
        if self.windows.get(&ticket).is_none_or(|it| it.is_withdrawn && it.through.is_empty()) {
            self.windows.remove(&ticket);
            self.withdrawn.push(ticket);
        }
    }

    fn translate(&mut self, events: &mut Vec<StreamEvent>) {
        let mut all = std::mem::take(&mut self.reactor.reports.events);
        for (channel, event) in all.drain(..) {
            let (stream, origin) = (stream_of(channel), Origin::Remote);
            events.push(match event {
                ChannelEvent::Accepted(from) => StreamEvent::Accepted { stream, from, origin },
                ChannelEvent::Connected => StreamEvent::Connected { stream, origin },
                ChannelEvent::Failed(cause) => StreamEvent::Failed { stream, cause },
                ChannelEvent::Writable => StreamEvent::Writable(stream),
                ChannelEvent::Transferred(ticket, result) => {
                    StreamEvent::Transferred { stream, ticket, result }
                }
                ChannelEvent::Withdrawn(ticket) => {
                    let forget = |it: &mut Exposed| it.through.retain(|(by, _)| *by != channel);
                    self.windows.entry(ticket).and_modify(forget);
                    self.settle(ticket);
                    continue;
                }
                ChannelEvent::Sent { .. } | ChannelEvent::Gone(_) => continue,
            });
        }
        self.reactor.reports.events = all;
        events.extend(self.withdrawn.drain(..).map(StreamEvent::Withdrawn));
    }
}

impl Network for FabricNetwork {
    #[inline]
    fn now(&self) -> Instant {
        self.clock.read(self.reactor.is_spinning())
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        self.reactor.add_listener(address, self.beyond_loopback)
    }

    fn dial(&mut self, address: &Address) -> Result<StreamId, Error> {
        self.reactor.add_dial(address).map(stream_of)
    }

    #[inline]
    fn read(
        &mut self,
        stream: StreamId,
        buffers: ReadBuffers<'_>,
        _: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        let Some((channel, queue)) = self.selected(stream) else {
            return self.read_gate(stream, buffers);
        };
        let mut total = 0;
        for (buffer, mut room) in buffers {
            while room > 0
                && let Next::Written(bytes) = channel.peek(queue)
            {
                let taken = bytes.len().min(room);
                buffer.extend_from_slice(&bytes[..taken]);
                channel.advance(queue, taken);
                (room, total) = (room - taken, total + taken);
            }
        }
        match channel.peek(queue) {
            _ if total > 0 => Ok(total),
            Next::End => channel.fault().map_or(Ok(0), Err),
            Next::Nothing | Next::Written(_) => Err(io::ErrorKind::WouldBlock.into()),
            Next::Message(..) | Next::Signal(_) | Next::Pulled(_) => {
                Err(channel.reject_next(queue))
            }
        }
    }

    #[inline]
    fn write(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        _: &[OwnedFd],
    ) -> io::Result<usize> {
        match self.selected(stream) {
            Some((channel, queue)) => channel.write_stream(queue, parts),
            None => Ok(self.reactor.gate(channel_of(stream))?.write(parts)),
        }
    }

    fn admit(&mut self, stream: StreamId, encrypted: bool) {
        self.reactor.admit(channel_of(stream), encrypted);
    }

    #[inline]
    fn channel(&mut self, stream: StreamId) -> Option<&mut dyn PacketChannel> {
        let group = self.reactor.select(channel_of(stream))?;
        group.selected().0.is_attached = true;
        Some(group)
    }

    fn loan(&mut self, bytes: usize) -> Option<Loan> {
        self.reactor.busiest_queue()?.loan(bytes)
    }

    fn close(&mut self, stream: StreamId) {
        self.reactor.close(ChannelId(channel_of(stream)));
    }

    #[inline]
    fn poll(&mut self, now: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        self.reactor.turn(now)?;
        // A stream must be announced before it is readable.
        if !(self.reactor.reports.events.is_empty() && self.withdrawn.is_empty()) {
            self.translate(events);
        }
        for &channel in &self.reactor.reports.readable {
            events.push(StreamEvent::Readable(stream_of(channel)));
        }
        Ok(())
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.withdrawn.is_empty() { self.reactor.prepare_wait() } else { Wait::PollAgain }
    }

    fn direct_access(&mut self) -> Option<&mut dyn DirectAccess> {
        Some(self)
    }

    fn has_direct_access(&mut self, stream: StreamId) -> bool {
        self.selected(stream).is_some_and(|(_, queue)| queue.lending_refusal().is_none())
    }
}

impl DirectAccess for FabricNetwork {
    fn expose(
        &mut self,
        stream: StreamId,
        region: &Region,
        ticket: DirectRequestId,
    ) -> Option<RemoteKey> {
        let (channel, queue) = self.selected(stream)?;
        let (exposure, window) = channel.expose(queue, region, ticket)?;
        self.windows.entry(ticket).or_default().through.push((channel_of(stream), exposure));
        Some(window)
    }

    /// A channel that has been closed gives its windows back when it is gone.
    fn withdraw(&mut self, ticket: DirectRequestId) {
        if let Some(exposed) = self.windows.get_mut(&ticket) {
            exposed.is_withdrawn = true;
            for &(id, exposure) in &exposed.through {
                if let Some((channel, queue)) = self.reactor.select(id).map(Group::selected) {
                    channel.withdraw(queue, exposure);
                }
            }
        }
        self.settle(ticket);
    }

    fn transfer(
        &mut self,
        stream: StreamId,
        window: RemoteKey,
        offset: u64,
        direction: Direction,
        ticket: DirectRequestId,
    ) {
        let Some((channel, queue)) = self.selected(stream) else { return };
        let place = RemoteKey { address: window.address.wrapping_add(offset), ..window };
        channel.transfer(queue, place, direction, ticket);
    }
}
