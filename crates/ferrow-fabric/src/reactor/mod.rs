//! Listeners, dials and channels behind one descriptor.

mod connect;
mod events;
mod poller;
mod shutdown;

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, vec};

use bytes::Bytes;
use ferrow_core::support::Timers;
use ferrow_core::{Address, Error};
use ferrow_os::{CloseOnFork, Notifier, Process, Resolver};
use slotmap::SlotMap;
use socket2::Socket;

pub use self::events::{Data, ReactorEvent};
use self::poller::Poller;
use crate::channel::{Channel, ChannelEvent, ControlSocket, MAX_OFFER_BYTES, MAX_PACKET_BYTES};
use crate::providers::Provider;
use crate::raw::PassiveEndpoint;

slotmap::new_key_type! {
    pub(crate) struct EntryId;
}

/// A [`Reactor`]'s name for one connection. It is never used for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(pub(crate) EntryId);

enum Resource {
    Listener(PassiveEndpoint),
    ControlListener(CloseOnFork<Socket>),
    /// A dial that has yet to get an address.
    Unresolved,
    /// A control socket that has yet to get an endpoint.
    Handshake(ControlSocket),
    Channel(Box<Channel>),
}

struct Entry {
    resource: Resource,
    provider: Arc<Provider>,
    /// For a dial that has yet to open, the addresses that it has not tried.
    untried: Option<vec::IntoIter<SocketAddr>>,
    /// Whether the owner knows of it, and waits to hear that it is gone.
    is_known: bool,
    /// What to report then.
    fault: Option<io::Error>,
    /// Whether it is in `active`, and whether it has done anything since that was last pruned.
    is_active: bool,
    was_busy: bool,
    /// Whether the descriptor of its completion queue is in the poller.
    is_watched: bool,
}

/// Connections on libfabric, with nothing on top: no secret, no keepalive and no resuming. See the
/// [crate's example](crate).
///
/// It has one owner and never blocks, except that the first use of an address loads the library.
/// Messages on a channel arrive whole and in order. In a forked child every call fails.
pub struct Reactor {
    entries: SlotMap<EntryId, Entry>,
    /// The channels that each poll looks at. The descriptors of the others will signal.
    active: Vec<EntryId>,
    readable: Vec<EntryId>,
    pub(crate) events: Vec<(EntryId, ChannelEvent)>,
    timers: Timers<EntryId>,
    /// The incoming connections that have yet to open, oldest first.
    incoming: Vec<EntryId>,
    poller: Poller,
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
        let notifier = Arc::new(Notifier::new()?);
        let waker = notifier.clone();
        Ok(Self {
            entries: SlotMap::with_key(),
            active: Vec::new(),
            readable: Vec::new(),
            events: Vec::new(),
            timers: Timers::default(),
            incoming: Vec::new(),
            poller: Poller::new(&notifier)?,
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

    /// Starts a channel. [`ReactorEvent::Connected`] or `Closed` follows, within 10 s an address.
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
    /// `WouldBlock` when the peer has no buffer posted; try again
    /// after [`ReactorEvent::Writable`]. `NotConnected` when the channel is not open.
    pub fn send(
        &mut self,
        channel: ChannelId,
        message: &[u8],
        key: u64,
        immediate: Option<u32>,
    ) -> io::Result<()> {
        if message.len() <= MAX_PACKET_BYTES {
            let channel = self.channel(channel.0)?;
            return channel.send(&[IoSlice::new(message)], immediate, Some(key)).map(drop);
        }
        check_size(message)?;
        let mut copy = self.channel(channel.0)?.buffers.take(message.len())?;
        copy.extend_from_slice(message);
        self.send_zero_copy(channel, &copy.freeze(), key, immediate)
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
        check_size(message)?;
        self.channel(channel.0)?.offer(&[], message.clone(), 0, immediate, Some(key))
    }

    /// Takes no more sends, and drops what arrives. Those made still go, unless the peer takes
    /// none of them for 2 s. [`ReactorEvent::Closed`] follows.
    pub fn close(&mut self, channel: ChannelId) {
        if self.process.is_current() {
            self.end(channel.0, Instant::now());
        }
    }

    /// The channel, which the next poll will look at.
    #[inline]
    pub(crate) fn channel(&mut self, id: EntryId) -> io::Result<&mut Channel> {
        match self.entries.get_mut(id) {
            Some(Entry { resource: Resource::Channel(channel), is_active, was_busy, .. })
                if self.process.is_current() =>
            {
                *was_busy = true;
                if !std::mem::replace(is_active, true) {
                    self.active.push(id);
                }
                Ok(channel)
            }
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

fn check_size(message: &[u8]) -> io::Result<()> {
    let (size, limit) = (message.len(), Reactor::MAX_MESSAGE_BYTES);
    let problem = || format!("a message of {size} bytes is over the limit of {limit}");
    if size <= limit { Ok(()) } else { Err(io::Error::new(io::ErrorKind::InvalidInput, problem())) }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reactor").field("entries", &self.entries.len()).finish_non_exhaustive()
    }
}
