//! The mio driver: listeners, dials and streams behind one epoll descriptor.

mod dials;
mod guest;
mod listeners;
mod stream;
mod target;

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use ferrow_core::support::{PollSchedule, Timers};
use ferrow_core::{Address, Error, Wait};
use ferrow_os::{Clock, Lookup, Process, Resolver};
use ferrow_wire::{Network, ReadBuffers, StreamEvent, StreamId};
use mio::Interest;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

pub(crate) use self::guest::{GuestFactory, SocketsAndGuest};
use self::listeners::Listener;
pub(crate) use self::listeners::Policy;
use self::stream::Stream;
use self::target::Target;
use crate::poller::{Poller, WAKE_UP};
use crate::tcp::Dial;

const EPOLL_BATCH: usize = 256;
/// After this many reads in a row from one socket, or from rings, a spinning owner looks there
/// without asking epoll first, which takes a system call out of each message's latency.
const HOT_READS: u32 = 8;
/// After this many with no sleep between them, the socket leaves epoll until the next sleep, so
/// that the kernel has nobody to notify of each packet.
const UNWATCH_READS: u32 = 64;
/// How long the other sockets may then go unseen.
const EPOLL_EVERY: Duration = Duration::from_micros(20);

enum Entry {
    Listener(Listener),
    Dial(Dial),
    Stream(Stream),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Socket(StreamId),
    Rings,
}

pub(crate) struct Sockets {
    poller: Poller,
    edges: mio::Events,
    entries: SlotMap<DefaultKey, Entry>,
    /// Streams whose sockets may be readable.
    readable: Vec<StreamId>,
    /// Streams with rings. Every poll looks at each, since a peer signals only a sleeper.
    with_rings: Vec<StreamId>,
    /// Whether the rings' peers have been asked for a wake-up.
    asleep: bool,
    /// Other events for the next poll.
    reports: Vec<StreamEvent>,
    /// When to serve a listener again, or move a dial on. Few entries have one.
    timers: Timers<StreamId>,
    resolver: Resolver<StreamId>,
    /// What was last read, and how many reads in a row it has had.
    hot: (Source, u32),
    /// The hot socket, if it was taken out of epoll, and so has to be tried on every poll.
    unwatched: Option<StreamId>,
    /// When to ask epoll about the other sockets.
    schedule: PollSchedule,
    clock: Clock,
    policy: Policy,
    process: Process,
}

#[inline]
fn slot(id: StreamId) -> DefaultKey {
    KeyData::from_ffi(id.0).into()
}

impl Sockets {
    pub(crate) fn new(lookup: Lookup, policy: Policy) -> io::Result<Self> {
        let (poller, waker) = Poller::new()?;
        Ok(Self {
            resolver: Resolver::new(lookup, move || _ = waker.wake()),
            poller,
            edges: mio::Events::with_capacity(EPOLL_BATCH),
            entries: SlotMap::new(),
            readable: Vec::new(),
            with_rings: Vec::new(),
            asleep: false,
            reports: Vec::new(),
            timers: Timers::default(),
            hot: (Source::Rings, 0),
            unwatched: None,
            schedule: PollSchedule::new(EPOLL_EVERY),
            clock: Clock::default(),
            policy,
            process: Process::current(),
        })
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<(), Error> {
        if self.process.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    fn insert(&mut self, entry: Entry) -> StreamId {
        StreamId(self.entries.insert(entry).data().as_ffi())
    }

    #[inline]
    fn stream(&mut self, id: StreamId) -> io::Result<&mut Stream> {
        match self.entries.get_mut(slot(id)) {
            Some(Entry::Stream(stream)) if self.process.is_current() => Ok(stream),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    /// Puts `stream` in the place of the dial that `id` names.
    fn start_stream(&mut self, id: StreamId, stream: Stream) -> io::Result<()> {
        self.poller.add(stream.socket.as_raw_fd(), id, Interest::READABLE)?;
        self.with_rings.extend(stream.rings.is_some().then_some(id));
        self.entries[slot(id)] = Entry::Stream(stream);
        Ok(())
    }

    /// Watches for room only while a write waits for it. A unix socket would otherwise wake its
    /// sleeping owner each time the peer reads.
    fn watch_for_room(&mut self, id: StreamId, awaits_room: bool) -> io::Result<()> {
        self.cool_down();
        let stream = self.stream(id)?;
        if std::mem::replace(&mut stream.awaits_room, awaits_room) == awaits_room
            || stream.rings.is_some()
        {
            return Ok(());
        }
        let descriptor = stream.socket.as_raw_fd();
        let interest =
            if awaits_room { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        self.poller.modify(descriptor, id, interest)
    }

    fn unwatch(&mut self, id: StreamId) {
        if let Ok(Stream { socket, awaits_room: false, .. }) = self.stream(id) {
            let descriptor = socket.as_raw_fd();
            self.unwatched = self.poller.remove(descriptor).ok().map(|()| id);
        }
    }

    /// Puts the socket back into epoll, which then reports whatever it holds.
    #[inline]
    fn rewatch(&mut self) {
        if let Some(id) = self.unwatched.take()
            && let Ok(descriptor) = self.stream(id).map(|stream| stream.socket.as_raw_fd())
            && let Err(cause) = self.poller.add(descriptor, id, Interest::READABLE)
        {
            self.fail_stream(id, cause);
        }
    }

    /// Notes that the owner is not spinning on its hot source without a break.
    fn cool_down(&mut self) {
        self.rewatch();
        self.hot.1 = self.hot.1.min(HOT_READS);
    }

    fn mark_readable(&mut self, id: StreamId) {
        if self.stream(id).is_ok_and(|stream| !std::mem::replace(&mut stream.readable, true)) {
            self.readable.push(id);
        }
    }

    fn fail_stream(&mut self, id: StreamId, cause: io::Error) {
        if let Ok(stream) = self.stream(id) {
            stream.fail(cause);
        }
        self.mark_readable(id);
    }

    /// Forgets the streams that were read dry or closed.
    #[inline]
    fn prune_readable(&mut self) {
        let entries = &self.entries;
        self.readable.retain(
            |id| matches!(entries.get(slot(*id)), Some(Entry::Stream(stream)) if stream.readable),
        );
    }

    fn poll_sockets(&mut self, now: Instant) -> io::Result<()> {
        self.schedule.polled(now);
        let mut edges = std::mem::replace(&mut self.edges, mio::Events::with_capacity(0));
        // Enough rounds for every entry to have its turn, and no more.
        for _ in 0..=self.entries.len() / EPOLL_BATCH + 1 {
            match self.poller.poll(&mut edges) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            edges.iter().for_each(|edge| self.handle_edge(now, edge));
            if edges.iter().count() < EPOLL_BATCH {
                break;
            }
        }
        self.edges = edges;
        while let Some(id) = self.timers.pop_due(now) {
            match self.entries.get(slot(id)) {
                Some(Entry::Listener(_)) => self.serve_listener(now, id),
                _ => self.advance_dial(id, io::ErrorKind::TimedOut.into()),
            }
        }
        Ok(())
    }

    fn handle_edge(&mut self, now: Instant, edge: &mio::event::Event) {
        let id = StreamId(edge.token().0 as u64);
        if id == WAKE_UP {
            while let Some((dials, answer)) = self.resolver.next_answer() {
                dials.into_iter().for_each(|id| self.begin_dial(id, answer.clone()));
            }
            return;
        }
        match self.entries.get_mut(slot(id)) {
            Some(Entry::Listener(_)) => self.serve_listener(now, id),
            Some(Entry::Dial(_)) => self.check_dial(id),
            Some(Entry::Stream(stream)) => {
                stream.hung_up |= edge.is_read_closed() || edge.is_error();
                let has_room = edge.is_writable() && stream.awaits_room;
                if edge.is_readable() || stream.hung_up {
                    self.mark_readable(id);
                }
                if has_room {
                    self.watch_for_room(id, false)
                        .unwrap_or_else(|cause| self.fail_stream(id, cause));
                    self.reports.push(StreamEvent::Writable(id));
                }
            }
            None => {}
        }
    }

    #[inline]
    fn poll_rings(&mut self, events: &mut Vec<StreamEvent>) {
        let was_asleep = std::mem::take(&mut self.asleep);
        for id in &self.with_rings {
            let Some(Entry::Stream(Stream { rings: Some(rings), readable, awaits_room, .. })) =
                self.entries.get_mut(slot(*id))
            else {
                continue;
            };
            if was_asleep {
                rings.stay_awake();
            }
            if !*readable && rings.incoming.as_ref().is_some_and(|ring| ring.is_ready()) {
                events.push(StreamEvent::Readable(*id));
            }
            if *awaits_room && rings.outgoing.is_ready() {
                *awaits_room = false;
                events.push(StreamEvent::Writable(*id));
            }
        }
    }

    fn rings_may_sleep(&mut self) -> bool {
        self.asleep = true;
        self.with_rings.iter().all(|id| match self.entries.get(slot(*id)) {
            Some(Entry::Stream(Stream { rings: Some(rings), awaits_room, .. })) => {
                rings.may_sleep(*awaits_room)
            }
            _ => true,
        })
    }
}

impl Network for Sockets {
    #[inline]
    fn now(&self) -> Instant {
        self.clock.read(matches!(self.hot, (Source::Rings, HOT_READS..)) && !self.asleep)
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        self.check_process()?;
        self.add_listener(address)
    }

    fn dial(&mut self, address: &Address) -> Result<StreamId, Error> {
        self.check_process()?;
        Ok(self.add_dial(Target::of(address)?))
    }

    #[inline]
    fn read(
        &mut self,
        id: StreamId,
        buffers: ReadBuffers<'_>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        let stream = self.stream(id)?;
        let source = if stream.rings.is_some() { Source::Rings } else { Source::Socket(id) };
        let bytes = stream.read(buffers, descriptors)?;
        let (last, reads) = self.hot;
        self.hot = (source, if last == source { reads.saturating_add(1) } else { 1 });
        if last != source {
            self.rewatch();
        }
        Ok(bytes)
    }

    #[inline]
    fn write(
        &mut self,
        id: StreamId,
        parts: &[IoSlice<'_>],
        descriptors: &[OwnedFd],
    ) -> io::Result<usize> {
        let cause = match self.stream(id)?.write(parts, descriptors) {
            Ok(bytes) => return Ok(bytes),
            Err(full) if full.kind() == io::ErrorKind::WouldBlock => {
                match self.watch_for_room(id, true) {
                    Ok(()) => return Err(full),
                    Err(cause) => cause,
                }
            }
            Err(cause) => cause,
        };
        let kind = cause.kind();
        self.fail_stream(id, cause);
        Err(kind.into())
    }

    fn close(&mut self, id: StreamId) {
        // Closing the descriptor takes it out of epoll.
        if let Some(Entry::Stream(Stream { rings: Some(_), .. })) = self.entries.remove(slot(id)) {
            self.with_rings.retain(|other| *other != id);
        }
        self.timers.cancel(id);
    }

    #[inline]
    fn poll(&mut self, now: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        self.check_process().map_err(io::Error::other)?;
        self.prune_readable();
        match self.hot {
            (Source::Socket(id), UNWATCH_READS..) if self.unwatched.is_none() => {
                self.unwatch(id);
                self.mark_readable(id);
            }
            (Source::Socket(id), HOT_READS..) => self.mark_readable(id),
            _ => {}
        }
        if self.schedule.is_due(now, self.hot.1 >= HOT_READS) {
            self.poll_sockets(now)?;
        }
        events.append(&mut self.reports);
        events.extend(self.readable.iter().copied().map(StreamEvent::Readable));
        self.poll_rings(events);
        Ok(())
    }

    fn prepare_wait(&mut self) -> Wait {
        self.cool_down();
        self.prune_readable();
        let is_idle = |sockets: &Self| sockets.readable.is_empty() && sockets.reports.is_empty();
        let may_sleep = self.process.is_current()
            && is_idle(self)
            // An owner with an edge-triggered loop is not woken for what epoll already holds.
            && self.poll_sockets(Instant::now()).is_ok()
            && is_idle(self)
            && self.rings_may_sleep();
        self.schedule.reset();
        if !may_sleep {
            return Wait::PollAgain;
        }
        Wait::Sleep { descriptor: self.poller.descriptor(), deadline: self.timers.next() }
    }
}
