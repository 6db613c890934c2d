//! Listeners, dials and channels behind one descriptor.

mod connect;
mod events;
mod poller;
mod shutdown;
mod window;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io, vec};

use bytes::Bytes;
use ferrow_core::support::{PollSchedule, Timers};
use ferrow_core::{Address, Error};
use ferrow_os::{CloseOnFork, Notifier, Process, Resolver};
use slotmap::{SecondaryMap, SlotMap};
use socket2::Socket;

pub use self::events::{Data, ReactorEvent};
use self::window::Window;
use crate::channel::{Channel, ControlSocket, MAX_OFFER_BYTES, Piece, Queue};
use crate::group::{Attention, Group, Reports};
use crate::providers::Provider;
use crate::raw::{Seat, Watch};
use crate::watch::{EntryId, GroupId, Signal, Watcher};

/// A [`Reactor`]'s name for one connection. It is never used for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(pub(crate) EntryId);

enum Entry {
    Listener { _watch: Watch, socket: CloseOnFork<Socket>, provider: Arc<Provider> },
    Pending(Box<Pending>),
    Seated(GroupId, Seat),
}

/// A connection that has yet to come near the provider.
struct Pending {
    provider: Arc<Provider>,
    /// None while a dial has no address.
    control: Option<ControlSocket>,
    /// For a dial, the addresses that it has not tried.
    untried: Option<vec::IntoIter<SocketAddr>>,
    /// This side's address and the peer's, once that has sent its preamble.
    ends: Option<[SocketAddr; 2]>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Timer {
    Entry(EntryId),
    Group(GroupId),
}

/// Connections on libfabric, with nothing on top: no secret, no keepalive and no resuming. See the
/// [crate's example](crate).
///
/// It has one owner and never blocks, except that the first use of an address loads the library.
/// Messages on a channel arrive whole and in order. In a forked child every call fails.
pub struct Reactor {
    entries: SlotMap<EntryId, Entry>,
    groups: SlotMap<GroupId, Box<Group>>,
    /// The groups that get attention always, and those that get it in turn.
    active: Vec<GroupId>,
    dormant: VecDeque<GroupId>,
    pub(crate) reports: Reports,
    /// Whether a peer that has greeted waits to be [admitted](Self::admit). Until then the owner
    /// talks to it over the control socket.
    is_gated: bool,
    /// Those of them whose sockets may have something to read.
    readable_gates: Vec<EntryId>,
    /// Only without gates.
    windows: SecondaryMap<EntryId, Window>,
    /// The incoming connections that have yet to greet, oldest first.
    incoming: Vec<EntryId>,
    timers: Timers<Timer>,
    watcher: Watcher,
    signals: Vec<Signal>,
    /// When to ask the watcher.
    schedule: PollSchedule,
    _notifier_watch: Watch,
    notifier: Arc<Notifier>,
    resolver: Resolver<EntryId>,
    providers: BTreeMap<String, Arc<Provider>>,
    process: Process,
}

impl Reactor {
    /// The largest message.
    pub const MAX_MESSAGE_BYTES: usize = MAX_OFFER_BYTES;

    /// A reactor with no channels. It does not load the library yet.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new() -> io::Result<Self> {
        Self::with_gates(false)
    }

    pub(crate) fn with_gates(is_gated: bool) -> io::Result<Self> {
        let (notifier, watcher) = (Arc::new(Notifier::new()?), Watcher::new()?);
        let waker = notifier.clone();
        Ok(Self {
            entries: SlotMap::with_key(),
            groups: SlotMap::with_key(),
            active: Vec::new(),
            dormant: VecDeque::new(),
            reports: Reports::default(),
            is_gated,
            readable_gates: Vec::new(),
            windows: SecondaryMap::new(),
            incoming: Vec::new(),
            timers: Timers::default(),
            _notifier_watch: watcher.watch(notifier.as_fd(), Signal::Notifier)?,
            watcher,
            signals: Vec::new(),
            schedule: PollSchedule::new(poller::WATCH_EVERY),
            notifier,
            resolver: Resolver::new(Arc::new(ferrow_os::system_lookup), move || waker.notify()),
            providers: BTreeMap::new(),
            process: Process::current(),
        })
    }

    /// Accepts everybody at `address`, and returns the address as bound.
    ///
    /// # Errors
    /// [`Error::AddressInUse`]; or the library or the provider is missing.
    pub fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        self.add_listener(address, true)
    }

    /// Starts a channel. [`ReactorEvent::Connected`] or `Closed` follows, within 20 s an address.
    ///
    /// # Errors
    /// When the library or the provider is missing.
    pub fn connect(&mut self, address: &Address) -> Result<ChannelId, Error> {
        self.add_dial(address).map(ChannelId)
    }

    /// Copies `message` into registered memory and sends it. `key` comes back as
    /// [`ReactorEvent::Sent`], and `immediate` arrives beside the message.
    ///
    /// # Errors
    /// `WouldBlock` when the peer has yet to take 16 earlier messages, or the provider has no
    /// room; try again after [`ReactorEvent::Writable`]. `NotConnected` when the channel is not open.
    pub fn send(
        &mut self,
        channel: ChannelId,
        message: &[u8],
        key: u64,
        immediate: Option<u32>,
    ) -> io::Result<()> {
        let tag = events::tag_for(immediate);
        self.send_with(channel, message.len(), |channel, queue| {
            if message.len() <= channel.max_message_bytes() {
                return channel.send(queue, tag, message, Some(key));
            }
            let mut copy = channel.buffer(queue, message.len())?;
            copy.extend_from_slice(message);
            channel.offer(queue, &copy.freeze(), Piece::Message { tag, key })
        })
    }

    /// Like [`send`](Self::send), but registers `message` where it is, for the peer to read from
    /// there. It is held until `key` comes back.
    ///
    /// # Errors
    /// As for `send`, or the memory cannot be registered.
    pub fn send_zero_copy(
        &mut self,
        channel: ChannelId,
        message: &Bytes,
        key: u64,
        immediate: Option<u32>,
    ) -> io::Result<()> {
        if message.is_empty() {
            return self.send(channel, message, key, immediate);
        }
        let piece = Piece::Message { tag: events::tag_for(immediate), key };
        self.send_with(channel, message.len(), |channel, queue| {
            channel.offer(queue, message, piece)
        })
    }

    fn send_with(
        &mut self,
        ChannelId(id): ChannelId,
        size: usize,
        send: impl FnOnce(&mut Channel, &mut Queue) -> io::Result<()>,
    ) -> io::Result<()> {
        let limit = Self::MAX_MESSAGE_BYTES;
        if size > limit {
            let problem = format!("a message of {size} bytes is over the limit of {limit}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let (window, group) = self.window(id).ok_or(io::ErrorKind::NotConnected)?;
        let (channel, queue) = group.selected();
        window.send(channel, |channel| send(channel, queue))
    }

    /// Takes no more sends, and drops what arrives. Those made still go, unless the peer takes
    /// none of them for 2 s. [`ReactorEvent::Closed`] follows.
    pub fn close(&mut self, channel: ChannelId) {
        if self.process.is_current() {
            self.end(channel.0, Instant::now());
        }
    }

    /// The group of a channel, with that selected. The next poll will look at it.
    #[inline]
    pub(crate) fn select(&mut self, id: EntryId) -> Option<&mut Group> {
        let &Entry::Seated(group, seat) = self.entries.get(id)? else { return None };
        let group = self.process.is_current().then(|| self.activate(group))??;
        group.select(seat).then_some(group)
    }

    #[inline]
    fn activate(&mut self, id: GroupId) -> Option<&mut Group> {
        let group = self.groups.get_mut(id)?;
        if std::mem::replace(&mut group.attention, Attention::Always) != Attention::Always {
            self.active.push(id);
        }
        Some(group)
    }

    /// That of an open channel, and its group.
    fn window(&mut self, id: EntryId) -> Option<(&mut Window, &mut Group)> {
        self.select(id)?;
        let &Entry::Seated(group, _) = self.entries.get(id)? else { return None };
        Some((self.windows.get_mut(id)?, self.groups.get_mut(group)?))
    }

    /// The queue that the next large send is likeliest to use.
    pub(crate) fn busiest_queue(&mut self) -> Option<&mut Queue> {
        let id = self.active.first().copied().or_else(|| self.groups.keys().next())?;
        Some(self.process.is_current().then(|| self.activate(id))??.queue())
    }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reactor").field("entries", &self.entries.len()).finish_non_exhaustive()
    }
}
