//! The mio driver: listeners, dials and streams behind one epoll descriptor.

use std::collections::BTreeSet;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use ferrow_core::{Address, Error, Wait};
use ferrow_os::{CloseOnFork, Process};
use ferrow_wire::{Network, ReadBuffers, StreamEvent, StreamId};
use mio::unix::SourceFd;
use mio::{Interest, Token};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use crate::dial::{self, Dial, Target};
use crate::listener::Listener;
use crate::resolver::{Answer, Lookup, Resolver};
use crate::stream::Stream;
use crate::unix;

/// No slot has this key.
const RESOLVER: Token = Token(0);
const EPOLL_BATCH: usize = 256;
const ACCEPTS_PER_POLL: usize = 64;
/// How long a listener rests when the system has no descriptor or memory for a caller.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// After this many reads in a row from one stream, a spinning owner reads it without asking epoll
/// first, which takes a system call out of each message's latency.
const FAVOURITE_READS: u32 = 8;
/// How long the other streams may then go unseen.
const EPOLL_EVERY: Duration = Duration::from_micros(20);

enum Entry {
    Listener(Listener),
    Dial(Dial),
    Stream(Stream),
}

pub(crate) struct Sockets {
    poll: CloseOnFork<mio::Poll>,
    edges: mio::Events,
    entries: SlotMap<DefaultKey, Entry>,
    /// Streams that may be readable.
    readable: Vec<StreamId>,
    /// Other news for the next poll.
    reports: Vec<StreamEvent>,
    /// Listeners to accept from again, and dials to move on.
    timers: BTreeSet<(Instant, StreamId)>,
    resolver: Resolver,
    /// The stream last read, and how many reads in a row it has had.
    favourite: (StreamId, u32),
    epoll_due: Option<Instant>,
    beyond_loopback: bool,
    process: Process,
}

fn slot(id: StreamId) -> DefaultKey {
    KeyData::from_ffi(id.0).into()
}

fn token(id: StreamId) -> Token {
    Token(id.0 as usize)
}

impl Sockets {
    pub(crate) fn new(lookup: Lookup, beyond_loopback: bool) -> io::Result<Self> {
        let poll = CloseOnFork::new(mio::Poll::new()?);
        Ok(Self {
            resolver: Resolver::new(lookup, mio::Waker::new(poll.registry(), RESOLVER)?),
            poll,
            edges: mio::Events::with_capacity(EPOLL_BATCH),
            entries: SlotMap::new(),
            readable: Vec::new(),
            reports: Vec::new(),
            timers: BTreeSet::new(),
            favourite: (StreamId(0), 0),
            epoll_due: None,
            beyond_loopback,
            process: Process::current(),
        })
    }

    fn check_process(&self) -> Result<(), Error> {
        if self.process.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    fn insert(&mut self, entry: Entry) -> StreamId {
        StreamId(self.entries.insert(entry).data().as_ffi())
    }

    fn stream(&mut self, id: StreamId) -> io::Result<&mut Stream> {
        match self.entries.get_mut(slot(id)) {
            Some(Entry::Stream(stream)) if self.process.is_current() => Ok(stream),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn register(&self, descriptor: i32, id: StreamId, interest: Interest) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&descriptor), token(id), interest)
    }

    /// Watches a registered stream for bytes, and for room only while a write waits for it. A
    /// unix socket would otherwise wake its sleeping owner each time the peer reads.
    fn watch(&mut self, id: StreamId, awaits_room: bool) -> io::Result<()> {
        let stream = self.stream(id)?;
        stream.awaits_room = awaits_room;
        let descriptor = stream.socket.as_raw_fd();
        let interest =
            if awaits_room { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        self.poll.registry().reregister(&mut SourceFd(&descriptor), token(id), interest)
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
    fn prune_readable(&mut self) {
        let entries = &self.entries;
        self.readable.retain(
            |id| matches!(entries.get(slot(*id)), Some(Entry::Stream(stream)) if stream.readable),
        );
    }

    fn ask_epoll(&mut self, now: Instant) -> io::Result<()> {
        self.epoll_due = Some(now + EPOLL_EVERY);
        let mut edges = std::mem::replace(&mut self.edges, mio::Events::with_capacity(0));
        // Enough rounds for every entry to have its turn, and no more.
        for _ in 0..=self.entries.len() / EPOLL_BATCH + 1 {
            match self.poll.poll(&mut edges, Some(Duration::ZERO)) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            if edges.iter().map(|edge| self.handle_edge(now, edge)).count() < EPOLL_BATCH {
                break;
            }
        }
        self.edges = edges;
        while let Some(&(due, id)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            match self.entries.get(slot(id)) {
                Some(Entry::Listener(_)) => self.accept(now, id),
                _ => self.advance_dial(id, io::ErrorKind::TimedOut.into()),
            }
        }
        Ok(())
    }

    fn handle_edge(&mut self, now: Instant, edge: &mio::event::Event) {
        if edge.token() == RESOLVER {
            while let Some((dials, answer)) = self.resolver.next_answer() {
                dials.into_iter().for_each(|id| self.begin_dial(id, answer.clone()));
            }
            return;
        }
        let id = StreamId(edge.token().0 as u64);
        match self.entries.get_mut(slot(id)) {
            Some(Entry::Listener(_)) => self.accept(now, id),
            Some(Entry::Dial(_)) => self.check_dial(id),
            Some(Entry::Stream(stream)) => {
                stream.hung_up |= edge.is_read_closed() || edge.is_error();
                let (has_input, has_room) = (
                    edge.is_readable() || stream.hung_up,
                    edge.is_writable() && stream.awaits_room,
                );
                if has_input {
                    self.mark_readable(id);
                }
                if has_room {
                    self.watch(id, false).unwrap_or_else(|cause| self.fail_stream(id, cause));
                    self.reports.push(StreamEvent::Writable(id));
                }
            }
            None => {}
        }
    }

    fn accept(&mut self, now: Instant, id: StreamId) {
        let mut again = now;
        for _ in 0..ACCEPTS_PER_POLL {
            let Some(Entry::Listener(listener)) = self.entries.get(slot(id)) else { return };
            match listener.accept() {
                Ok((stream, from)) => {
                    let (descriptor, origin) = (stream.socket.as_raw_fd(), stream.origin());
                    let stream = self.insert(Entry::Stream(stream));
                    match self.register(descriptor, stream, Interest::READABLE) {
                        Ok(()) => self.reports.push(StreamEvent::Accepted { stream, from, origin }),
                        Err(_) => self.close(stream),
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) => {
                    again += ACCEPT_PAUSE;
                    break;
                }
            }
        }
        // Callers may be left, and they will make no new edge.
        self.set_timer(id, again + Duration::from_nanos(1));
    }

    fn set_timer(&mut self, id: StreamId, due: Instant) {
        self.timers.retain(|(_, other)| *other != id);
        self.timers.insert((due, id));
    }

    fn begin_dial(&mut self, id: StreamId, addresses: Answer) {
        let Some(Entry::Dial(dial)) = self.entries.get_mut(slot(id)) else { return };
        let cause = addresses.as_ref().err().map_or("the name has no address", String::as_str);
        let cause = io::Error::other(cause);
        dial.untried = addresses.unwrap_or_default().into_iter();
        self.advance_dial(id, cause);
    }

    fn advance_dial(&mut self, id: StreamId, cause: io::Error) {
        let Some(Entry::Dial(dial)) = self.entries.get_mut(slot(id)) else { return };
        let started = dial.advance(cause).map(AsRawFd::as_raw_fd);
        if dial.untried.len() > 0 {
            self.set_timer(id, Instant::now() + dial::TURN);
        } else {
            self.timers.retain(|(_, other)| *other != id);
        }
        if let Err(cause) =
            started.and_then(|descriptor| self.register(descriptor, id, Interest::WRITABLE))
        {
            self.reports.push(StreamEvent::Failed { stream: id, cause });
        }
    }

    fn check_dial(&mut self, id: StreamId) {
        let Some(Entry::Dial(dial)) = self.entries.get_mut(slot(id)) else { return };
        match dial.finish() {
            Ok(None) => {}
            Ok(Some(socket)) => {
                self.entries[slot(id)] = Entry::Stream(Stream::new(socket, false));
                let watched = self.watch(id, false);
                self.report_dial(id, watched);
            }
            Err(cause) => self.advance_dial(id, cause),
        }
    }

    fn report_dial(&mut self, id: StreamId, result: io::Result<()>) {
        let report = match result.and_then(|()| self.stream(id)) {
            Ok(stream) => StreamEvent::Connected { stream: id, origin: stream.origin() },
            Err(cause) => StreamEvent::Failed { stream: id, cause },
        };
        self.reports.push(report);
    }
}

impl Network for Sockets {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        self.check_process()?;
        let listener = Listener::bind(address, &self.resolver.lookup, self.beyond_loopback)?;
        let (descriptor, bound) = (listener.socket.as_raw_fd(), listener.address.clone());
        let id = self.insert(Entry::Listener(listener));
        self.register(descriptor, id, Interest::READABLE).map_err(|cause| {
            self.close(id);
            Error::io(format!("listen on {address}"), cause)
        })?;
        Ok(bound)
    }

    fn dial(&mut self, address: &Address) -> Result<StreamId, Error> {
        self.check_process()?;
        let target = Target::of(address)?;
        let id = self.insert(Entry::Dial(Dial::default()));
        match target {
            Target::Ip(ip) => self.begin_dial(id, Ok(vec![ip])),
            Target::Name(host, port) => self.resolver.ask(id, host, port),
            Target::Path(path) => {
                let connected = unix::connect(path).and_then(|socket| {
                    self.register(socket.as_raw_fd(), id, Interest::READABLE)?;
                    self.entries[slot(id)] =
                        Entry::Stream(Stream::new(CloseOnFork::new(socket), true));
                    Ok(())
                });
                self.report_dial(id, connected);
            }
        }
        Ok(id)
    }

    fn read(
        &mut self,
        id: StreamId,
        buffers: ReadBuffers<'_>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        let bytes = self.stream(id)?.read(buffers, descriptors)?;
        let (last, reads) = self.favourite;
        self.favourite = (id, if last == id { reads.saturating_add(1) } else { 1 });
        Ok(bytes)
    }

    fn write(
        &mut self,
        id: StreamId,
        parts: &[IoSlice<'_>],
        descriptors: &[OwnedFd],
    ) -> io::Result<usize> {
        let cause = match self.stream(id)?.write(parts, descriptors) {
            Ok(bytes) => return Ok(bytes),
            Err(full) if full.kind() == io::ErrorKind::WouldBlock => match self.watch(id, true) {
                Ok(()) => return Err(full),
                Err(cause) => cause,
            },
            Err(cause) => cause,
        };
        let kind = cause.kind();
        self.fail_stream(id, cause);
        Err(kind.into())
    }

    fn close(&mut self, id: StreamId) {
        // Closing the descriptor takes it out of epoll.
        self.entries.remove(slot(id));
    }

    fn poll(&mut self, now: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        self.check_process().map_err(io::Error::other)?;
        self.prune_readable();
        match self.favourite {
            (id, FAVOURITE_READS..) if self.epoll_due.is_some_and(|due| now < due) => {
                self.mark_readable(id)
            }
            _ => self.ask_epoll(now)?,
        }
        events.append(&mut self.reports);
        events.extend(self.readable.iter().copied().map(StreamEvent::Readable));
        Ok(())
    }

    fn prepare_wait(&mut self) -> Wait {
        self.prune_readable();
        let is_idle = |sockets: &Self| sockets.readable.is_empty() && sockets.reports.is_empty();
        // An owner with an edge-triggered loop is not woken for what epoll already holds.
        let may_sleep = self.process.is_current()
            && is_idle(self)
            && self.ask_epoll(Instant::now()).is_ok()
            && is_idle(self);
        self.epoll_due = None;
        if !may_sleep {
            return Wait::PollAgain;
        }
        Wait::Sleep {
            descriptor: self.poll.as_raw_fd(),
            deadline: self.timers.first().map(|(due, _)| *due),
        }
    }
}
