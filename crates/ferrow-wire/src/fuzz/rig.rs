//! A transport whose streams and clock are in the hands of a harness.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ferrow_core::{
    Address, ConnectionId, Direction, Error, Event, Region, Secret, Transport, Wait,
};

use super::channel::Channel;
use crate::endpoint::StreamTransport;
use crate::network::{
    DirectAccess, DirectRequestId, Network, Origin, PacketChannel, ReadBuffers, RemoteKey,
    StreamEvent, StreamId,
};
use crate::settings::Settings;

/// Splits an input into steps. Each is a byte that says what to do, a length, and that many bytes.
pub(super) fn steps(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let &[action, length] = input.split_off(..2)? else { return None };
        Some((action, input.split_off(..input.len().min(length.into()))?))
    })
}

pub(super) fn step(action: u8, bytes: &[u8]) -> Vec<u8> {
    [&[action, bytes.len().try_into().unwrap()], bytes].concat()
}

pub(super) fn hello(incarnation: u8) -> Vec<u8> {
    [&b"FERROW\x02\0"[..], &[0; 8], &[incarnation; 16], &[0x22; 16]].concat()
}

/// A keepalive of 10 s, a largest payload of 1 MiB and a first credit of 4 KiB.
pub(super) const PARAMETERS: &[u8] = b"\x10\x27\0\0\0\0\x10\0\0\x10\0\0";

/// Asks for a reliable connection, with the payload "hi".
pub(super) fn request(intent: u8, attempt: u64) -> Vec<u8> {
    let start = [&[2, 0, intent, 1], PARAMETERS, b"\x10\x27\0\0"].concat();
    [&start[..], &attempt.to_le_bytes(), &[0x33; 16], b"hi"].concat()
}

#[derive(Default)]
pub(super) struct Stream {
    pub(super) unread: VecDeque<u8>,
    pub(super) written: Vec<u8>,
    pub(super) has_ended: bool,
    pub(super) is_closed: bool,
}

pub(super) struct World {
    pub(super) now: Instant,
    pub(super) streams: Vec<Stream>,
    /// The most that one read gets.
    pub(super) read_bytes: usize,
    pub(super) origin: Origin,
    pub(super) has_direct_access: bool,
    /// What takes over from the first stream after its handshake.
    pub(super) channel: Option<Channel>,
    pending: Vec<StreamEvent>,
    windows: BTreeSet<DirectRequestId>,
}

pub(super) struct Harness {
    pub(super) transport: StreamTransport<Scripted>,
    pub(super) events: Vec<Event>,
    network: Scripted,
}

impl Harness {
    pub(super) fn new(settings: Settings, secret: Option<&Secret>) -> Self {
        Self::seeded(settings, secret, 7)
    }

    pub(super) fn seeded(settings: Settings, secret: Option<&Secret>, seed: u8) -> Self {
        let network = Scripted(Arc::new(Mutex::new(World {
            now: Instant::now(),
            streams: Vec::new(),
            read_bytes: usize::MAX,
            origin: Origin::Remote,
            has_direct_access: false,
            channel: None,
            pending: Vec::new(),
            windows: BTreeSet::new(),
        })));
        let transport =
            StreamTransport::new(network.clone(), settings, secret, [seed; 32]).unwrap();
        Self { transport, events: Vec::new(), network }
    }

    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.network.world()
    }

    /// A caller arrives, on a stream that is now the last.
    pub(super) fn call(&mut self) {
        let mut world = self.world();
        let (stream, origin) = world.add_stream();
        world.pending.push(StreamEvent::Accepted { stream, from: address(0), origin });
    }

    /// Polls until the transport has nothing to do. It must come to rest.
    pub(super) fn settle(&mut self) {
        for _ in 0..10_000 {
            self.transport.poll(&mut self.events);
            self.transport.flush();
            if self.transport.prepare_wait() != Wait::PollAgain {
                return;
            }
        }
        panic!("the transport spins");
    }

    /// The peer dies. Checks that each connection had its events in order, and that none is left,
    /// nor any stream or window.
    pub(super) fn finish(&mut self) {
        for _ in 0..4 {
            self.world().streams.iter_mut().for_each(|stream| stream.has_ended = true);
            self.settle();
            self.world().now += Duration::from_secs(700);
            self.settle();
        }
        let mut stages = BTreeMap::<ConnectionId, u8>::new();
        for event in &self.events {
            let (connection, before, after) = match event {
                Event::Requested { connection, .. } => (connection, 0..=0, 1),
                Event::Connected { connection } => (connection, 0..=1, 2),
                Event::Message { connection, .. } | Event::Transferred { connection, .. } => {
                    (connection, 2..=2, 2)
                }
                Event::Ended { connection, .. } | Event::Merged { connection, .. } => {
                    (connection, 0..=2, 3)
                }
                _ => continue,
            };
            let stage = stages.insert(*connection, after).unwrap_or(0);
            assert!(before.contains(&stage), "{event:?} is out of place");
        }
        assert!(stages.values().all(|&stage| stage == 3), "a connection never ended");
        assert!(self.world().streams.iter().all(|it| it.is_closed), "a stream was left open");
        assert!(self.world().windows.is_empty(), "a window was left open");
    }
}

pub(super) fn address(port: u8) -> Address {
    format!("script://peer:{port}").parse().unwrap()
}

impl World {
    fn add_stream(&mut self) -> (StreamId, Origin) {
        self.streams.push(Stream::default());
        (StreamId(self.streams.len() as u64 - 1), self.origin.clone())
    }

    fn open(&mut self, stream: StreamId) -> &mut Stream {
        let stream = &mut self.streams[stream.0 as usize];
        assert!(!stream.is_closed, "a closed stream was used");
        stream
    }

    fn readable(&self) -> impl Iterator<Item = StreamId> {
        let is_readable = |it: &Stream| !it.is_closed && (it.has_ended || !it.unread.is_empty());
        (0..).zip(&self.streams).filter(move |(_, it)| is_readable(it)).map(|(id, _)| StreamId(id))
    }
}

#[derive(Clone)]
pub(super) struct Scripted(Arc<Mutex<World>>);

impl Scripted {
    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Network for Scripted {
    fn fresh_randomness(&self) -> Option<Secret> {
        None
    }

    fn now(&self) -> Instant {
        self.world().now
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        Ok(address.clone())
    }

    fn dial(&mut self, _: &Address) -> Result<StreamId, Error> {
        let mut world = self.world();
        let (stream, origin) = world.add_stream();
        world.pending.push(StreamEvent::Connected { stream, origin });
        Ok(stream)
    }

    fn read(
        &mut self,
        stream: StreamId,
        buffers: ReadBuffers<'_>,
        _: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        let mut world = self.world();
        let (most, stream, mut total) = (world.read_bytes, world.open(stream), 0);
        for (buffer, room) in buffers {
            let count = room.min(most - total).min(stream.unread.len());
            buffer.extend(stream.unread.drain(..count));
            total += count;
        }
        if total > 0 || stream.has_ended {
            Ok(total)
        } else {
            Err(io::ErrorKind::WouldBlock.into())
        }
    }

    fn write(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        _: &[OwnedFd],
    ) -> io::Result<usize> {
        io::Write::write_vectored(&mut self.world().open(stream).written, parts)
    }

    fn channel(&mut self, stream: StreamId) -> Option<&mut dyn PacketChannel> {
        let has_channel = stream.0 == 0 && self.world().channel.is_some();
        has_channel.then_some(self)
    }

    fn close(&mut self, stream: StreamId) {
        self.world().open(stream).is_closed = true;
    }

    fn poll(&mut self, _: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        let mut world = self.world();
        events.append(&mut world.pending);
        events.extend(world.readable().map(StreamEvent::Readable));
        Ok(())
    }

    fn prepare_wait(&mut self) -> Wait {
        let world = self.world();
        let is_idle = world.pending.is_empty() && world.readable().next().is_none();
        if is_idle { Wait::NoDescriptor { deadline: None } } else { Wait::PollAgain }
    }

    fn direct_access(&mut self) -> Option<&mut dyn DirectAccess> {
        let has_direct_access = self.world().has_direct_access;
        has_direct_access.then_some(self)
    }
}

/// Every transfer works at once, and reads zeros.
impl DirectAccess for Scripted {
    fn expose(&mut self, _: StreamId, _: &Region, ticket: DirectRequestId) -> Option<RemoteKey> {
        self.world().windows.insert(ticket);
        Some(RemoteKey { key: ticket.0, address: 0 })
    }

    fn withdraw(&mut self, ticket: DirectRequestId) {
        assert!(self.world().windows.remove(&ticket), "a window was withdrawn twice");
        self.world().pending.push(StreamEvent::Withdrawn(ticket));
    }

    fn transfer(
        &mut self,
        stream: StreamId,
        _: RemoteKey,
        _: u64,
        way: Direction,
        ticket: DirectRequestId,
    ) {
        let bytes = if let Direction::Read(bytes) = way { bytes } else { 0 };
        let result = Ok(vec![0; bytes].into());
        self.world().pending.push(StreamEvent::Transferred { stream, ticket, result });
    }
}
