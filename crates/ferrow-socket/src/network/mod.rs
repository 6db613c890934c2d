//! The mio driver: listeners, dials and streams behind one epoll descriptor.

mod dials;
mod guest;
mod listeners;
mod loans;
mod presence;
mod stream;
mod target;

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use ferrow_core::support::{Activity, PollSchedule, Timers};
use ferrow_core::{Address, Error, Loan, Wait};
use ferrow_os::{Clock, Lookup, Process, Resolver};
use ferrow_shm::LoanPool;
use ferrow_wire::{Network, PacketChannel, ReadBuffers, StreamEvent, StreamId};
use mio::Interest;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

pub(crate) use self::guest::{GuestFactory, SocketsAndGuest};
use self::listeners::Listener;
pub(crate) use self::listeners::Policy;
use self::stream::Stream;
use self::target::Target;
use crate::poller::{Poller, WAKE_UP};
use crate::shm::Doorbell;
use crate::tcp::Dial;

const EPOLL_BATCH: usize = 256;
/// After this many reads in a row from one socket, a spinning owner looks there
/// without asking epoll first, which takes a system call out of each message's latency.
const HOT_READS: u32 = 8;
/// After this many with no sleep between them, the socket leaves epoll until the next sleep, so
/// that the kernel has nobody to notify of each packet.
const UNWATCH_READS: u32 = 64;
/// How long the other sockets may then go unseen.
const EPOLL_EVERY: Duration = Duration::from_micros(20);
/// The kernel limits how many of a user's descriptors are in sockets, and signals nothing when a
/// reader has taken some. So a write that met the limit is tried again after this long.
const DESCRIPTORS_RETRY: Duration = Duration::from_millis(2);

enum Entry {
    Listener(Listener),
    Dial(Dial),
    Stream(Stream),
}

pub(crate) struct Sockets {
    poller: Poller,
    edges: mio::Events,
    entries: SlotMap<DefaultKey, Entry>,
    /// Streams whose sockets may be readable.
    readable: Vec<StreamId>,
    loans: LoanPool,
    doorbell: Doorbell,
    /// The streams that may have loans out.
    with_rings: Vec<StreamId>,
    /// Other events for the next poll.
    reports: Vec<StreamEvent>,
    /// When to serve a listener or write again, move a dial on or, under [`WAKE_UP`], free unused loans.
    timers: Timers<StreamId>,
    resolver: Resolver<StreamId>,
    /// The socket that was last read, and how many reads in a row it has had.
    hot: (StreamId, u32),
    activity: Activity,
    /// The hot socket, if it was taken out of epoll, and so has to be tried on every poll.
    unwatched: Option<StreamId>,
    /// When to ask epoll about the other sockets.
    schedule: PollSchedule,
    clock: Clock,
    policy: Policy,
    presence: Option<UnixDatagram>,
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
            doorbell: Doorbell::new(waker.clone()),
            resolver: Resolver::new(lookup, move || waker.notify()),
            poller,
            edges: mio::Events::with_capacity(EPOLL_BATCH),
            entries: SlotMap::new(),
            readable: Vec::new(),
            with_rings: Vec::new(),
            loans: LoanPool::default(),
            reports: Vec::new(),
            timers: Timers::default(),
            hot: (WAKE_UP, 0),
            activity: Activity::default(),
            unwatched: None,
            schedule: PollSchedule::new(EPOLL_EVERY),
            clock: Clock::default(),
            policy,
            presence: None,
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
        self.with_rings.extend(stream.is_shm().then_some(id));
        self.entries[slot(id)] = Entry::Stream(stream);
        Ok(())
    }

    /// Watches for room only while a write waits for it. A unix socket would otherwise wake its
    /// sleeping owner each time the peer reads.
    fn watch_for_room(&mut self, id: StreamId, awaits_room: bool) -> io::Result<()> {
        self.cool_down();
        let stream = self.stream(id)?;
        if std::mem::replace(&mut stream.awaits_room, awaits_room) == awaits_room {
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
                _ if id == WAKE_UP => self.shrink_loans(now),
                Some(Entry::Listener(_)) => self.serve_listener(now, id),
                Some(Entry::Stream(_)) => self.reports.push(StreamEvent::Writable(id)),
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
}

impl Network for Sockets {
    fn announce(&mut self, name: u128) {
        if self.presence.is_none() {
            self.presence = presence::announce(name).ok();
        }
    }

    fn is_present(&mut self, name: u128) -> Option<bool> {
        presence::is_present(name)
    }

    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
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
        let bytes = self.stream(id)?.read(buffers, descriptors)?;
        let (last, reads) = self.hot;
        self.hot = (id, if last == id { reads.saturating_add(1) } else { 1 });
        self.activity.mark();
        if last != id {
            self.rewatch();
        }
        Ok(bytes)
    }

    fn put_off(&mut self, id: StreamId, is_put_off: bool) -> bool {
        let Some(stream) = self.stream(id).ok().filter(|it| it.can_read_into()) else {
            return false;
        };
        stream.readable = !is_put_off;
        if !is_put_off && !self.readable.contains(&id) {
            self.readable.push(id);
        }
        true
    }

    fn read_into(
        &mut self,
        id: StreamId,
        first: &mut [u8],
        rest: (&mut BytesMut, usize),
    ) -> io::Result<usize> {
        self.activity.mark();
        self.stream(id)?.read_into(first, rest)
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
            Err(cause) if cause.raw_os_error() == Some(nix::libc::ETOOMANYREFS) => {
                self.timers.set(id, Instant::now() + DESCRIPTORS_RETRY);
                return Err(io::ErrorKind::WouldBlock.into());
            }
            Err(cause) => cause,
        };
        let kind = cause.kind();
        self.fail_stream(id, cause);
        Err(kind.into())
    }

    fn peer_user(&mut self, id: StreamId) -> Option<u32> {
        self.stream(id).ok()?.peer_user()
    }

    #[inline(always)]
    fn channel(&mut self, id: StreamId) -> Option<&mut dyn PacketChannel> {
        match self.entries.get_mut(slot(id)) {
            Some(Entry::Stream(stream)) if self.process.is_current() => Some(stream.channel()?),
            _ => None,
        }
    }

    #[inline]
    fn may_skip_poll(&mut self) -> bool {
        !self.activity.tick()
            && self.process.is_current()
            && self.readable.is_empty()
            && self.reports.is_empty()
            && !self.schedule.is_due(self.clock.read(true), true)
    }

    fn loan(&mut self, bytes: usize) -> Option<Loan> {
        self.take_loan(bytes)
    }

    fn close(&mut self, id: StreamId) {
        // Closing the descriptor takes it out of epoll.
        if matches!(self.entries.remove(slot(id)), Some(Entry::Stream(stream)) if stream.is_shm()) {
            self.with_rings.retain(|other| *other != id);
        }
        self.timers.cancel(id);
    }

    #[inline]
    fn poll(&mut self, now: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        self.check_process().map_err(io::Error::other)?;
        self.prune_readable();
        match self.hot {
            // Its handshake may have made it hot, but from then on its packets come by the rings.
            (id, HOT_READS..) if self.with_rings.contains(&id) => self.hot.1 = 0,
            (id, UNWATCH_READS..) if self.unwatched.is_none() => {
                self.unwatch(id);
                self.mark_readable(id);
            }
            (id, HOT_READS..) => self.mark_readable(id),
            _ => {}
        }
        if self.schedule.is_due(now, self.hot.1 >= HOT_READS) {
            self.poll_sockets(now)?;
        }
        events.append(&mut self.reports);
        events.extend(self.readable.iter().copied().map(StreamEvent::Readable));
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
            && is_idle(self);
        self.schedule.reset();
        if !may_sleep {
            return Wait::PollAgain;
        }
        Wait::Sleep { descriptor: self.poller.descriptor(), deadline: self.timers.next() }
    }
}
