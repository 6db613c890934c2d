//! The simulated streams, and the time.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Bytes};
use ferrow_wire::{Origin, ReadBuffers, StreamEvent, StreamId};

use super::Faults;
use super::channel::Rings;
use super::windows::Windows;

pub(super) type HostId = u64;

/// One end of a stream.
#[derive(Default)]
struct End {
    host: HostId,
    /// `None` once bytes written here go nowhere.
    peer: Option<StreamId>,
    /// The event that announces it to its host, before which nothing else is reported.
    first_event: Option<(Instant, StreamEvent)>,
    incoming: VecDeque<(Instant, Bytes)>,
    incoming_bytes: usize,
    /// When the end of the stream shows, behind the incoming bytes.
    hangs_up_at: Option<Instant>,
    awaits_room: bool,
    bytes_until_cut: u64,
    bytes_until_stall: u64,
    bytes_until_altered: u64,
    /// Those of a local stream, until its host takes them.
    rings: Option<Rings>,
}

impl End {
    /// When a read will next get something.
    fn readable_at(&self) -> Option<Instant> {
        self.incoming.front().map(|(at, _)| *at).or(self.hangs_up_at)
    }

    fn next_event_at(&self) -> Option<Instant> {
        self.first_event.as_ref().map(|(at, _)| *at).or(self.readable_at())
    }
}

/// Alters `bytes` from `at` on. A whole write, which is often whole records, may be lost or repeated.
fn alter(bytes: &mut Vec<u8>, at: usize, random: &mut fastrand::Rng) {
    match random.u8(..5) {
        0 => bytes[at] ^= 1 << random.u8(..8),
        1 => bytes.truncate(at),
        2 => bytes.extend_from_within(at..),
        3 => bytes.clear(),
        _ => bytes.extend_from_within(..),
    }
}

pub(super) struct World {
    pub(super) now: Instant,
    pub(super) random: fastrand::Rng,
    pub(super) faults: Faults,
    pub(super) listeners: BTreeMap<Address, HostId>,
    pub(super) partitioned: bool,
    /// The hosts whose news ends the next passage of time.
    pub(super) waiting: Vec<HostId>,
    pub(super) windows: Windows,
    ends: BTreeMap<StreamId, End>,
    ids: u64,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            now: Instant::now(),
            random: fastrand::Rng::with_seed(seed),
            faults: Faults::default(),
            listeners: BTreeMap::new(),
            partitioned: false,
            waiting: Vec::new(),
            windows: Windows::default(),
            ends: BTreeMap::new(),
            ids: 0,
        }
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    fn within(&mut self, longest: Duration) -> Instant {
        self.now + longest.mul_f64(self.random.f64())
    }

    pub(super) fn soon(&mut self) -> Instant {
        self.within(self.faults.longest_delay)
    }

    fn add_end(
        &mut self,
        id: StreamId,
        host: HostId,
        peer: Option<StreamId>,
        first_event: Option<StreamEvent>,
    ) {
        let first_event = first_event.map(|event| (self.soon(), event));
        let Faults { cut_every, stall_every, alter_every, .. } = self.faults.clone();
        let bytes_until_cut = cut_every.map_or(u64::MAX, |bytes| self.random.u64(bytes).max(1));
        let bytes_until_stall = stall_every.map_or(u64::MAX, |(bytes, _)| self.random.u64(bytes));
        let bytes_until_altered = alter_every.map_or(u64::MAX, |bytes| self.random.u64(bytes));
        let end = End {
            host,
            peer,
            first_event,
            bytes_until_cut,
            bytes_until_stall,
            bytes_until_altered,
            ..End::default()
        };
        self.ends.insert(id, end);
    }

    pub(super) fn dial(
        &mut self,
        host: HostId,
        from: Address,
        address: &Address,
        is_local: bool,
    ) -> StreamId {
        let (stream, far) = (StreamId(self.next_id()), StreamId(self.next_id()));
        let origin =
            if is_local { Origin::Local { passes_descriptors: false } } else { Origin::Remote };
        let connected = StreamEvent::Connected { stream, origin: origin.clone() };
        match self.listeners.get(address) {
            _ if self.partitioned => self.add_end(stream, host, None, Some(connected)),
            Some(&server) => {
                self.add_end(stream, host, Some(far), Some(connected));
                let accepted = StreamEvent::Accepted { stream: far, from, origin };
                self.add_end(far, server, Some(stream), Some(accepted));
                let [there, back] = Rings::default();
                for (id, rings) in [(stream, [there.clone(), back.clone()]), (far, [back, there])] {
                    self.ends.entry(id).and_modify(|end| end.rings = is_local.then_some(rings));
                }
            }
            None => {
                let cause = io::ErrorKind::ConnectionRefused.into();
                self.add_end(stream, host, None, Some(StreamEvent::Failed { stream, cause }));
            }
        }
        stream
    }

    pub(super) fn take_rings(&mut self, stream: StreamId) -> Option<Rings> {
        self.ends.get_mut(&stream)?.rings.take()
    }

    fn some_of(&mut self, bytes: usize) -> usize {
        if self.faults.partial_io && bytes > 1 && self.random.bool() {
            self.random.usize(1..bytes)
        } else {
            bytes
        }
    }

    fn room(&self, end: &End) -> usize {
        let held =
            end.peer.and_then(|peer| self.ends.get(&peer)).map_or(0, |peer| peer.incoming_bytes);
        self.faults.buffer_bytes.saturating_sub(held)
    }

    pub(super) fn write(
        &mut self,
        stream: StreamId,
        parts: &[io::IoSlice<'_>],
    ) -> io::Result<usize> {
        let end = self.ends.get(&stream).ok_or(io::ErrorKind::NotConnected)?;
        if end.hangs_up_at.is_some_and(|at| at <= self.now) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let offered: usize = parts.iter().map(|part| part.len()).sum();
        let count = self.some_of(offered.min(self.room(end)));
        let end = self.ends.get_mut(&stream).ok_or(io::ErrorKind::NotConnected)?;
        if count == 0 {
            end.awaits_room = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let Some(peer) = end.peer else { return Ok(count) };
        let carried = end.bytes_until_cut.min(count as u64);
        end.bytes_until_cut -= carried;
        end.bytes_until_stall = end.bytes_until_stall.saturating_sub(carried);
        let cuts = end.bytes_until_cut == 0;
        let mut longest = self.faults.longest_delay;
        if let (0, Some((bytes, stall))) = (end.bytes_until_stall, self.faults.stall_every.clone())
        {
            (end.bytes_until_stall, longest) = (self.random.u64(bytes), stall);
        }

        let mut bytes = Vec::with_capacity(carried as usize);
        for part in parts {
            bytes.extend_from_slice(&part[..part.len().min(carried as usize - bytes.len())]);
        }
        match end.bytes_until_altered.checked_sub(carried) {
            Some(left) => end.bytes_until_altered = left,
            None => {
                alter(&mut bytes, end.bytes_until_altered as usize, &mut self.random);
                let next = self.faults.alter_every.clone();
                end.bytes_until_altered = next.map_or(u64::MAX, |bytes| self.random.u64(bytes));
            }
        }
        let arrives = self.within(longest);
        if let Some(far) = self.ends.get_mut(&peer).filter(|_| !bytes.is_empty()) {
            far.incoming_bytes += bytes.len();
            far.incoming.push_back((arrives, bytes.into()));
        }
        if cuts {
            self.cut(stream, peer);
        }
        Ok(count)
    }

    fn cut(&mut self, writer: StreamId, reader: StreamId) {
        let (untold, loses_replies) = (self.random.u8(..16), self.random.bool());
        self.sever(writer, untold != 0);
        self.sever(reader, untold != 1);
        if let Some(end) = self.ends.get_mut(&writer).filter(|_| loses_replies) {
            end.incoming
                .truncate(end.incoming.iter().take_while(|(at, _)| *at <= self.now).count());
        }
    }

    /// Parts this end from its peer, and lets it see the end of the stream if `tell`.
    fn sever(&mut self, stream: StreamId, tell: bool) {
        let at = self.soon();
        if let Some(end) = self.ends.get_mut(&stream) {
            end.peer = None;
            end.hangs_up_at = end.hangs_up_at.or(tell.then_some(at));
        }
    }

    pub(super) fn sever_all(&mut self, tell: bool) {
        for stream in self.ends.keys().copied().collect::<Vec<_>>() {
            self.sever(stream, tell);
        }
    }

    pub(super) fn read(&mut self, stream: StreamId, buffers: ReadBuffers<'_>) -> io::Result<usize> {
        let mut left = self.some_of(buffers.iter().map(|(_, most)| most).sum());
        let end = self.ends.get_mut(&stream).ok_or(io::ErrorKind::NotConnected)?;
        if end.readable_at().is_none_or(|at| at > self.now) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let before = end.incoming_bytes;
        for (buffer, mut most) in buffers {
            while left.min(most) > 0
                && let Some((_, bytes)) = end.incoming.front_mut().filter(|(at, _)| *at <= self.now)
            {
                let taken = bytes.split_to(bytes.len().min(left).min(most));
                buffer.extend_from_slice(&taken);
                (left, most) = (left - taken.len(), most - taken.len());
                end.incoming_bytes -= taken.len();
                end.incoming.pop_front_if(|(_, bytes)| bytes.is_empty());
            }
        }
        Ok(before - end.incoming_bytes)
    }

    pub(super) fn close(&mut self, stream: StreamId) {
        if let Some(peer) = self.ends.remove(&stream).and_then(|end| end.peer) {
            self.sever(peer, true);
        }
    }

    /// Closes all that the host has open, as the kernel does for a dead process.
    pub(super) fn remove_host(&mut self, host: HostId) {
        self.listeners.retain(|_, owner| *owner != host);
        self.windows.remove_host(host);
        self.streams_of(host).into_iter().for_each(|stream| self.close(stream));
    }

    fn streams_of(&self, host: HostId) -> Vec<StreamId> {
        self.ends.iter().filter(|(_, end)| end.host == host).map(|(id, _)| *id).collect()
    }

    pub(super) fn poll(&mut self, host: HostId, events: &mut Vec<StreamEvent>) {
        let intact = |stream| self.ends.get(&stream).is_some_and(|end| end.peer.is_some());
        self.windows.poll(host, self.now, intact, events);
        let mut streams = self.streams_of(host);
        self.random.shuffle(&mut streams);
        for stream in streams {
            let has_room = self.room(&self.ends[&stream]) > 0;
            let Some(end) = self.ends.get_mut(&stream) else { continue };
            if end.next_event_at().is_some_and(|at| at <= self.now) {
                let first = end.first_event.take().map(|(_, event)| event);
                events.push(first.unwrap_or(StreamEvent::Readable(stream)));
            }
            if has_room && std::mem::take(&mut end.awaits_room) {
                events.push(StreamEvent::Writable(stream));
            }
        }
    }

    /// When the host next has something to poll for.
    pub(super) fn next_event_at(&self, host: HostId) -> Option<Instant> {
        let at = |end: &End| {
            if end.awaits_room && self.room(end) > 0 { Some(self.now) } else { end.next_event_at() }
        };
        let streams = self.ends.values().filter(|end| end.host == host).filter_map(at);
        streams.chain(self.windows.next_event_at(host, self.now)).min()
    }
}
