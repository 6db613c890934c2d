//! A reactor's channels as the byte streams of a transport.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::time::Instant;

use bytes::BytesMut;
use ferrow_core::{Address, Direction, Error, Region, Wait};
use ferrow_os::Clock;
use ferrow_wire::{
    DirectAccess, DirectRequestId, Network, Origin, ReadBuffers, RemoteKey, StreamEvent, StreamId,
    ZeroCopyPart,
};
use slotmap::{Key, KeyData};

use crate::channel::{ChannelEvent, MAX_PACKET_BYTES, Next};
use crate::raw::Exposure;
use crate::raw::RegionPart;
use crate::reactor::{ChannelId, EntryId, Reactor};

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
        Ok(Self { reactor: Reactor::new()?, clock, beyond_loopback, windows, withdrawn })
    }

    fn settle(&mut self, ticket: DirectRequestId) {
        if self.windows.get(&ticket).is_none_or(|it| it.is_withdrawn && it.through.is_empty()) {
            self.windows.remove(&ticket);
            self.withdrawn.push(ticket);
        }
    }

    fn translate(&mut self, events: &mut Vec<StreamEvent>) {
        let mut all = std::mem::take(&mut self.reactor.events);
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
        self.reactor.events = all;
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
        let (channel, mut total) = (self.reactor.channel(channel_of(stream))?, 0);
        for (buffer, mut room) in buffers {
            while room > 0
                && let Next::Packet(bytes, _) = channel.peek()
            {
                let taken = bytes.len().min(room);
                buffer.extend_from_slice(&bytes[..taken]);
                channel.advance(taken);
                (room, total) = (room - taken, total + taken);
            }
        }
        match channel.peek() {
            _ if total > 0 => Ok(total),
            Next::End => channel.fault().map_or(Ok(0), Err),
            _ => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    #[inline]
    fn read_zero_copy(&mut self, stream: StreamId) -> Option<BytesMut> {
        let channel = self.reactor.channel(channel_of(stream)).ok()?;
        // Only a link asks, so the handshake is over. Its first offer comes behind a frame's
        // header.
        channel.allow_pulls();
        Some(channel.take_pulled()?.0)
    }

    fn read_in_pieces(&mut self, stream: StreamId, bytes: usize) {
        _ = self.reactor.channel(channel_of(stream)).map(|channel| channel.pull_apart(bytes));
    }

    #[inline]
    fn write(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        _: &[OwnedFd],
    ) -> io::Result<usize> {
        self.reactor.channel(channel_of(stream))?.send(parts, None, None)
    }

    fn write_zero_copy(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        held: ZeroCopyPart<'_>,
    ) -> io::Result<usize> {
        let channel = self.reactor.channel(channel_of(stream))?;
        let (prefix, part) = (&parts[..held.index], &*parts[held.index]);
        let prefix_bytes = prefix.iter().map(|part| part.len()).sum::<usize>();
        if prefix_bytes > MAX_PACKET_BYTES {
            return channel.send(prefix, None, None);
        }
        let following = held.whole.as_ptr_range().end.addr() - part.as_ptr_range().end.addr();
        match channel.offer(prefix, held.whole.slice_ref(part), following, None, None) {
            Ok(()) => Ok(prefix_bytes + part.len()),
            Err(full) if full.kind() == io::ErrorKind::WouldBlock => Err(full),
            // Memory that cannot be registered can still be copied. Any other error comes again.
            Err(_) => channel.send(parts, None, None),
        }
    }

    fn close(&mut self, stream: StreamId) {
        self.reactor.close(ChannelId(channel_of(stream)));
    }

    #[inline]
    fn poll(&mut self, now: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        let start = events.len();
        self.reactor.turn(now, |channel| events.push(StreamEvent::Readable(stream_of(channel))))?;
        if !(self.reactor.events.is_empty() && self.withdrawn.is_empty()) {
            // A stream must be announced before it is readable.
            let readable = events.len() - start;
            self.translate(events);
            events[start..].rotate_left(readable);
        }
        Ok(())
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.withdrawn.is_empty() { self.reactor.prepare_wait() } else { Wait::PollAgain }
    }

    fn direct_access(&mut self) -> Option<&mut dyn DirectAccess> {
        Some(self)
    }
}

impl DirectAccess for FabricNetwork {
    fn expose(
        &mut self,
        stream: StreamId,
        region: &Region,
        ticket: DirectRequestId,
    ) -> Option<RemoteKey> {
        let id = channel_of(stream);
        let (exposure, window) = self.reactor.channel(id).ok()?.expose(region, ticket)?;
        self.windows.entry(ticket).or_default().through.push((id, exposure));
        Some(window)
    }

    /// A channel that has been closed gives its windows back when it is gone.
    fn withdraw(&mut self, ticket: DirectRequestId) {
        if let Some(exposed) = self.windows.get_mut(&ticket) {
            exposed.is_withdrawn = true;
            for &(id, exposure) in &exposed.through {
                _ = self.reactor.channel(id).map(|channel| channel.withdraw(exposure));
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
        let Ok(channel) = self.reactor.channel(channel_of(stream)) else { return };
        let place = RemoteKey { address: window.address.wrapping_add(offset), ..window };
        match direction {
            Direction::Read(bytes) => channel.read(place, bytes, ticket),
            Direction::Write(parts) => channel.write(place, parts, ticket),
            Direction::ReadInto(local, range) => {
                channel.transfer_region(place, range, ticket, |it| RegionPart::sink(&local, it))
            }
            Direction::WriteFrom(local, range) => {
                channel.transfer_region(place, range, ticket, |it| RegionPart::source(&local, it))
            }
        }
    }
}
