//! Connections over byte streams.
//!
//! ```text
//! connect -> Connecting --.                 .-- stream breaks --> Detached --> ends
//!                          >--> Attached <-<                         |
//! listen  -> Requested  --'        |        '------- resumes --------'
//!                                  '--> ends
//! ```

mod accept;
mod backoff;
mod channels;
mod connect;
mod connection;
mod handshakes;
mod lifecycle;
mod peers;
mod rma;
mod stream_io;
mod timers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use ferrow_core::support::{Activity, Connections, Timers};
use ferrow_core::{
    Address, ConnectOptions, ConnectionId, Counters, Error, Event, Loan, Message, MessageRef,
    PeerInfo, Rma, Secret, SendError, Token, Transport, Wait,
};

use self::connection::{Connection, Phase};
use self::handshakes::PendingStream;
use self::peers::Peers;
use self::timers::Timer;
use crate::entropy::Entropy;
use crate::handshake::{Incarnation, LinkKey};
use crate::link::{Context, ZERO_COPY_BYTES};
use crate::network::{Network, StreamEvent, StreamId};
use crate::rma::Regions;
use crate::settings::Settings;

/// A poll reads no further stream once it has this many events, or bytes.
const EVENTS_PER_POLL: usize = 1024;
const BYTES_PER_POLL: usize = 1 << 20;

/// A whole [`Transport`] over any [`Network`]. Real sockets and the simulator run this same code.
pub struct StreamTransport<N: Network> {
    network: N,
    settings: Settings,
    secret: Option<Secret>,
    plaintext: bool,
    entropy: Entropy,
    incarnation: Incarnation,
    requests_made: u64,
    context: Context,
    connections: Connections<Connection>,
    peers: Peers,
    regions: Regions,
    /// The connections that peers asked for, as their requests name them.
    accepted: BTreeMap<(Incarnation, LinkKey), ConnectionId>,
    /// Each stream is in one of these three, as it is dialled, shakes hands and carries a link.
    dials: BTreeMap<StreamId, ConnectionId>,
    handshakes: BTreeMap<StreamId, PendingStream>,
    attached: BTreeMap<StreamId, ConnectionId>,
    /// The attached streams from which a local channel has taken over, in the order of their turns.
    channels: Vec<(ConnectionId, StreamId)>,
    channel_activity: Activity,
    /// Whether the last poll handed over a channel's messages without looking at the clock.
    skipped_clock: bool,
    /// The handshakes that belong to no connection, oldest first.
    anonymous: BTreeSet<(Instant, StreamId)>,
    /// What the network reported and a poll has yet to handle, last first.
    backlog: Vec<StreamEvent>,
    backlog_as_of: Instant,
    dirty: VecDeque<ConnectionId>,
    timers: Timers<Timer>,
    shrink_scheduled: bool,
    failure: Option<String>,
}

impl<N: Network> StreamTransport<N> {
    /// A transport that makes [remote](crate::Origin::Remote) peers prove `secret`, if there is
    /// one, and then encrypts their connections. All its ids and keys come from `seed`, which must be
    /// fresh and unpredictable.
    ///
    /// # Errors
    /// [`Error::Limit`] when a setting is out of range.
    pub fn new(
        network: N,
        settings: Settings,
        secret: Option<&Secret>,
        seed: [u8; 32],
    ) -> Result<Self, Error> {
        settings.check()?;
        let mut entropy = Entropy::new(seed);
        Ok(Self {
            context: Context::new(network.now()),
            backlog_as_of: network.now(),
            network,
            settings,
            secret: secret.cloned(),
            plaintext: false,
            incarnation: Incarnation(entropy.bytes()),
            entropy,
            requests_made: 0,
            connections: Connections::default(),
            peers: Peers::default(),
            regions: Regions::default(),
            accepted: BTreeMap::new(),
            dials: BTreeMap::new(),
            handshakes: BTreeMap::new(),
            attached: BTreeMap::new(),
            channels: Vec::new(),
            channel_activity: Activity::default(),
            skipped_clock: false,
            anonymous: BTreeSet::new(),
            backlog: Vec::new(),
            dirty: VecDeque::new(),
            timers: Timers::default(),
            shrink_scheduled: false,
            failure: None,
        })
    }

    /// With `plaintext`, peers still prove the secret, but nothing after the handshake is encrypted
    /// or guarded against changes. They must say the same.
    #[must_use]
    pub fn with_plaintext(mut self, plaintext: bool) -> Self {
        self.plaintext = plaintext;
        self
    }

    fn check_usable(&self) -> Result<(), Error> {
        let Some(reason) = self.failure.clone() else { return Ok(()) };
        Err(Error::io("use a transport that has failed", io::Error::other(reason)))
    }

    fn check_room(&self) -> Result<(), String> {
        let limit = self.settings.max_connections;
        if self.connections.count() < limit {
            Ok(())
        } else {
            Err(format!("the limit of {limit} connections is reached"))
        }
    }

    /// The connection that the owner means by `id`, at the present time.
    fn find(&mut self, id: ConnectionId) -> Result<(ConnectionId, &mut Connection), Error> {
        self.context.now = self.network.now();
        let found = self.resolve(id);
        Ok((found, self.connections.get_mut(found).ok_or(Error::UnknownConnection(id))?))
    }

    #[inline(never)]
    fn poll_fully(&mut self, events: &mut Vec<Event>) {
        self.context.now = self.network.now();
        self.with_events(events, |transport| {
            if transport.failure.is_none() {
                transport.write_dirty(true);
                transport.poll_channels();
                transport.handle_network();
            }
        });
    }

    /// Hands over the events so far, and has `work` put its own straight into the caller's vector.
    #[inline]
    fn with_events(&mut self, events: &mut Vec<Event>, work: impl FnOnce(&mut Self)) {
        events.append(&mut self.context.events);
        mem::swap(events, &mut self.context.events);
        work(self);
        self.regions.forget_reported();
        mem::swap(events, &mut self.context.events);
    }

    fn handle_network(&mut self) {
        if self.backlog.is_empty() {
            if let Err(error) = self.network.poll(self.context.now, &mut self.backlog) {
                self.backlog.clear();
                return self.fail(error.to_string());
            }
            self.backlog.reverse();
            self.backlog_as_of = self.context.now;
        }
        let mut bytes = 0;
        while let Some(event) = self.backlog.pop() {
            match event {
                StreamEvent::Accepted { stream, from, origin } => {
                    self.handle_accepted(stream, from, origin)
                }
                StreamEvent::Connected { stream, origin } => self.handle_connected(stream, origin),
                StreamEvent::Failed { stream, cause } => self.handle_failed_dial(stream, &cause),
                StreamEvent::Readable(stream) => match self.attached.get(&stream) {
                    Some(&id) => bytes += self.read(id, stream),
                    None => self.read_handshake(stream),
                },
                StreamEvent::Writable(stream) => match self.attached.get(&stream) {
                    Some(&id) => self.unblock(id),
                    None => self.write_handshake(stream),
                },
                StreamEvent::Transferred { stream, ticket, result } => {
                    self.handle_transferred(stream, ticket, result)
                }
                StreamEvent::Withdrawn(ticket) => {
                    self.regions.handle_withdrawn(ticket, &mut self.context.events)
                }
            }
            let has_enough =
                self.context.events.len() >= EVENTS_PER_POLL || bytes >= BYTES_PER_POLL;
            if has_enough && !self.backlog.is_empty() {
                return;
            }
        }
        // Silence is judged only as of a time up to which everything has been heard. Otherwise an
        // owner that was slow to poll would blame its peers.
        let now = mem::replace(&mut self.context.now, self.backlog_as_of);
        self.fire_timers();
        self.context.now = now;
    }
}

impl<N: Network> Transport for StreamTransport<N> {
    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        self.check_usable()?;
        self.network.listen(address)
    }

    fn connect(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<ConnectionId, Error> {
        self.begin_connect(address, options.clone())
    }

    fn peer(&mut self, address: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error> {
        self.find_or_dial(address, options)
    }

    fn accept(&mut self, connection: ConnectionId) -> Result<(), Error> {
        let (id, found) = self.find(connection)?;
        if found.dialler.is_some() {
            return Err(Error::NotRequested(connection));
        }
        self.open_requested(id);
        Ok(())
    }

    fn reject(&mut self, connection: ConnectionId, reason: &str) -> Result<(), Error> {
        let (id, found) = self.find(connection)?;
        if found.phase != Phase::Requested {
            return Err(Error::NotRequested(connection));
        }
        self.reject_request(id, reason);
        Ok(())
    }

    #[inline]
    fn send(
        &mut self,
        connection: ConnectionId,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        if token.is_none() && self.send_plain(connection, message) {
            return Ok(());
        }
        self.send_with(connection, move |connection, context, channel| match channel {
            Some(channel) => connection.link.send_on(context, channel, message, token),
            None => connection.link.send(context, message, token),
        })
    }

    #[inline]
    fn send_owned(
        &mut self,
        connection: ConnectionId,
        message: &Message,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        if token.is_none()
            && message.descriptors().is_empty()
            && message.payload().len() < ZERO_COPY_BYTES
            && self.send_plain(connection, message.borrowed())
        {
            return Ok(());
        }
        self.send_with(connection, move |connection, context, channel| {
            if !message.descriptors().is_empty() && !connection.info.passes_descriptors {
                return Err(SendError::CannotPassDescriptors);
            }
            match channel {
                Some(channel) => connection.link.send_owned_on(context, channel, message, token),
                None => connection.link.send_owned(context, message, token),
            }
        })
    }

    fn loan(&mut self, bytes: usize) -> Result<Loan, Error> {
        let limit = self.settings.max_payload_bytes;
        if bytes > limit {
            let problem = format!("a loan of {bytes} bytes is over the largest payload, {limit}");
            return Err(Error::Limit(problem));
        }
        self.network.loan(bytes).map_or_else(|| Loan::private(bytes), Ok)
    }

    fn set_in_place(&mut self, connection: ConnectionId, in_place: bool) -> Result<(), Error> {
        self.find(connection).map(|(_, found)| found.link.set_in_place(in_place))
    }

    fn receive_into(
        &mut self,
        connection: ConnectionId,
        buffer: &mut [u8],
    ) -> Result<Range<usize>, Error> {
        self.fill(self.resolve(connection), buffer)
    }

    fn flush(&mut self) {
        self.write_dirty(false);
    }

    fn set_paused(&mut self, connection: ConnectionId, paused: bool) -> Result<(), Error> {
        let (id, found) = self.find(connection)?;
        found.link.set_paused(paused);
        self.mark_dirty(id);
        Ok(())
    }

    fn close(&mut self, connection: ConnectionId, timeout: Duration) -> Result<(), Error> {
        let (id, _) = self.find(connection)?;
        self.begin_close(id, timeout);
        Ok(())
    }

    #[inline]
    fn poll(&mut self, events: &mut Vec<Event>) {
        if self.channels.is_empty() || self.poll_channels_briefly(events) {
            self.poll_fully(events);
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        self.flush();
        if !(self.context.events.is_empty() && self.backlog.is_empty() && self.dirty.is_empty()) {
            return Wait::PollAgain;
        }
        if self.failure.is_some() {
            return Wait::NoDescriptor { deadline: None };
        }
        let wait = self.network.prepare_wait().until(self.timers.next());
        if wait == Wait::PollAgain || !self.channels_may_sleep() {
            return Wait::PollAgain;
        }
        // With nothing due, the message that ends the sleep need not wait for the clock.
        self.skipped_clock &= !matches!(wait, Wait::Sleep { deadline, .. }
            if deadline.is_none_or(|due| due > self.network.now()));
        wait
    }

    fn peer_info(&self, connection: ConnectionId) -> Option<PeerInfo> {
        let connection = self.connections.get(self.resolve(connection))?;
        let mut info = connection.info.clone();
        info.shared = connection.aliases.is_some();
        info.direct_rma &= connection.phase != Phase::Loopback;
        Some(info)
    }

    fn counters(&self, connection: ConnectionId) -> Option<Counters> {
        let connection = self.connections.get(self.resolve(connection))?;
        let mut counters = connection.link.counters();
        counters.reconnects = connection.streams_attached.saturating_sub(1);
        counters.queued_transfers = connection.rma.as_ref().map_or(0, |rma| rma.initiator.len());
        Some(counters)
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }
}

impl<N: Network> fmt::Debug for StreamTransport<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamTransport")
            .field("connections", &self.connections.count())
            .finish_non_exhaustive()
    }
}
