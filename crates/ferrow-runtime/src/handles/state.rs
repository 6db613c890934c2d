//! The transport, and what its events have left for the handles. All of it is under one lock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::time::Duration;

use ferrow_core::{
    Bytes, ConnectionId, EndReason, Error, Event, Message, RegionHandle, RmaError, SendError,
    Token, Transport, Wait,
};

use super::alarms::Alarms;
use super::calling::Awaited;
use super::envelope::is_enveloped;
use super::incoming::News;
use super::mailbox::{Mailbox, Status};
use super::publisher::Publishing;
use super::receive_into::Fillings;
use super::serving::Served;
use super::subscriber::Subscription;
use crate::driver::{Drive, Waiters};

const MAX_ORPHANED_BYTES: usize = 256 << 20;
/// From this many messages in one poll, their mailbox takes the vector that they came in. With
/// fewer, every quiet connection would come to own a large one.
const STREAM_MESSAGES: usize = 16;

/// A timeout that never passes.
pub(super) const FOREVER: Duration = Duration::MAX;

/// A call, made under the lock, that has no effect until it returns a result.
pub(super) trait Attempt<T>: FnMut(&mut State) -> Option<Result<T, Error>> {}
impl<T, F: FnMut(&mut State) -> Option<Result<T, Error>>> Attempt<T> for F {}

pub(super) struct State {
    pub(super) transport: Box<dyn Transport>,
    pub(super) mailboxes: BTreeMap<ConnectionId, Mailbox>,
    /// Requests that nobody has taken, oldest first.
    pub(super) requests: BTreeMap<u64, (ConnectionId, Bytes)>,
    pub(super) listens: bool,
    pub(super) accepts_all: bool,
    /// Whether every connection, later ones included, has loans delivered in place.
    pub(super) reads_in_place: bool,
    pub(super) failure: Option<String>,
    /// Connections on which a flush waits, each with the number of sends that it waits for.
    pub(super) flushes: Vec<(ConnectionId, u64)>,
    /// The transfers whose results are wanted, each with its own once there is one.
    pub(super) transfers: BTreeMap<Token, Option<Result<Bytes, RmaError>>>,
    pub(super) deregistering: BTreeSet<RegionHandle>,
    pub(super) fillings: Fillings,
    pub(super) awaited: Awaited,
    pub(super) served: Served,
    pub(super) publishing: Publishing,
    pub(super) news: News,
    pub(super) alarms: Alarms,
    /// Whether a shutdown has begun, and whether it is over.
    pub(super) turns_away: bool,
    pub(super) is_shut_down: bool,
    /// Counts the pauses in sending: a burst lasts until somebody waits, or a tick passes.
    pub(super) bursts: u64,
    /// The last connection to pass its eager sends, and the burst in which it did.
    pub(super) coalescing: (ConnectionId, u64),
    pub(super) bytes_since_poll: usize,
    pub(super) waiters: Waiters,
    /// Connections that may have messages, in the order in which to serve them.
    pub(super) readable: VecDeque<ConnectionId>,
    events: Vec<Event>,
    numbers: u64,
    /// What ended connections left unread. They no longer count against the transport's limit.
    orphaned_bytes: usize,
}

impl State {
    pub(super) fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            transport,
            mailboxes: BTreeMap::new(),
            requests: BTreeMap::new(),
            listens: false,
            accepts_all: false,
            reads_in_place: false,
            failure: None,
            flushes: Vec::new(),
            transfers: BTreeMap::new(),
            deregistering: BTreeSet::new(),
            fillings: Fillings::default(),
            awaited: Awaited::new(),
            served: Served::default(),
            publishing: Publishing::default(),
            news: News::default(),
            alarms: Alarms::new(),
            turns_away: false,
            is_shut_down: false,
            bursts: 0,
            coalescing: (ConnectionId::default(), u64::MAX),
            bytes_since_poll: 0,
            orphaned_bytes: 0,
            readable: VecDeque::new(),
            waiters: Waiters::default(),
            events: Vec::new(),
            numbers: 0,
        }
    }

    /// Polls the transport once, and records what happened.
    #[inline]
    pub(super) fn poll(&mut self) -> bool {
        self.transport.poll(&mut self.events);
        (self.bytes_since_poll, self.waiters.polled, self.waiters.armed) = (0, true, false);
        let had_events = !self.events.is_empty();
        self.waiters.unflushed = had_events;
        if had_events {
            self.handle_events();
        }
        if !self.fillings.is_empty() {
            self.follow_fillings();
        }
        if !self.flushes.is_empty() {
            self.wake_flushes();
        }
        if !self.alarms.is_empty() {
            self.ring_alarms();
        }
        had_events
    }

    fn handle_events(&mut self) {
        if let Some(&Event::Message { connection, .. }) = self.events.get(STREAM_MESSAGES - 1)
            && self.fillings.is_empty()
            && let Some(mailbox) = self.mailboxes.get_mut(&connection)
            && mailbox.is_wanted()
            && mailbox.take_over(connection, &mut self.events)
        {
            return self.announce(connection);
        }
        let mut events = std::mem::take(&mut self.events);
        for event in events.drain(..) {
            match event {
                Event::Message { connection, message } if self.fillings.is_empty() => {
                    self.deliver(connection, message)
                }
                other => self.handle(other),
            }
        }
        self.events = events;
    }

    /// An acknowledgement is no event, so those who wait for one are looked after here.
    fn wake_flushes(&mut self) {
        for index in (0..self.flushes.len()).rev() {
            let (id, sends) = self.flushes[index];
            if self.has_settled(id, sends) {
                self.flushes.swap_remove(index);
                self.waiters.wake(Some(id));
            }
        }
    }

    /// Whether the connection's first `sends` sends have their outcomes.
    pub(super) fn has_settled(&self, id: ConnectionId, sends: u64) -> bool {
        self.transport
            .counters(id)
            .is_none_or(|counters| counters.messages_sent - counters.queued_messages >= sends)
    }

    #[inline(never)]
    fn handle(&mut self, event: Event) {
        match event {
            Event::Message { connection, message } => {
                if let Some(whole) = self.end_filling(connection, message) {
                    self.deliver(connection, whole);
                }
            }
            Event::Requested { connection, payload } => self.queue_request(connection, payload),
            Event::Connected { connection } => self.set_status(connection, Status::Open),
            Event::Merged { connection, into } => {
                if let Some(mailbox) = self.mailboxes.get_mut(&into) {
                    mailbox.kept = true;
                }
                self.set_status(connection, Status::Merged(into));
            }
            Event::Ended { connection, reason, outcomes } => {
                let own = self.mailboxes.get(&connection).and_then(|it| it.abort_reason.clone());
                let reason = own.unwrap_or(reason);
                self.set_status(connection, Status::Ended(reason, outcomes))
            }
            Event::Writable { connection } => {
                self.drain_backlog(connection);
                self.waiters.wake(Some(connection));
            }
            Event::Transferred { connection, token, result } => {
                if let Some(mailbox) = self.mailboxes.get_mut(&connection) {
                    mailbox.interrupted |= matches!(result, Err(RmaError::Interrupted(_)));
                }
                self.transfers.entry(token).and_modify(|wanted| *wanted = Some(result));
                self.waiters.wake(Some(connection));
            }
            Event::Deregistered { region } => {
                self.deregistering.remove(&region);
                self.waiters.wake(None);
            }
            Event::EndpointFailed { reason } => {
                self.failure = Some(reason);
                self.waiters.wake(None);
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn deliver(&mut self, id: ConnectionId, message: Message) {
        if is_enveloped(&message) && self.handle_enveloped(id, &message) {
            return;
        }
        let Some(mailbox) = self.mailboxes.get_mut(&id).filter(|mailbox| mailbox.is_wanted())
        else {
            return;
        };
        match message.is_urgent() {
            true => mailbox.push_urgent(id, message),
            false => mailbox.push(id, message),
        }
        if !(mailbox.is_queued && mailbox.has_room() && self.waiters.is_empty()) {
            self.announce(id);
        }
    }

    /// Acts on a message that has been put into the connection's mailbox.
    #[inline(never)]
    pub(super) fn announce(&mut self, id: ConnectionId) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        mailbox.trim();
        if mailbox.is_flooded() {
            _ = self.transport.close(id, Duration::ZERO);
        }
        if let Some(paused) = mailbox.pressure_change() {
            _ = self.transport.set_paused(id, paused);
        }
        if !std::mem::replace(&mut mailbox.is_queued, true) {
            self.readable.push_back(id);
        }
        self.waiters.wake(Some(id));
        self.waiters.wake(None);
    }

    /// The error for a call on a connection that has ended.
    pub(super) fn end(&self, id: ConnectionId) -> Option<Error> {
        self.mailboxes.get(&id).map_or(Some(SendError::Closed.into()), Mailbox::end)
    }

    /// The error for every call, once the transport has failed or has been shut down.
    pub(super) fn failure<T>(&self) -> Option<Result<T, Error>> {
        if self.is_shut_down {
            return Some(Err(Error::Ended {
                reason: EndReason::Closed,
                outcomes: Default::default(),
            }));
        }
        let cause = io::Error::other(self.failure.clone()?);
        Some(Err(Error::io("use a transport that has failed", cause)))
    }

    /// A number higher than any given before.
    pub(super) fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    fn queue_request(&mut self, id: ConnectionId, payload: Bytes) {
        let number = self.next_number();
        if !self.open_mailbox(id, Status::Requested(number)) {
            return;
        }
        if self.turns_away {
            return drop(self.transport.reject(id, "it is shutting down"));
        } else if let Some(subscription) = Subscription::decode(&payload) {
            return self.add_subscriber(id, subscription);
        }
        self.requests.insert(number, (id, payload));
        self.accept_queued();
        self.waiters.wake(None);
    }

    /// Accepts the waiting requests, if the owner asked for that and keeps up with its reading.
    pub(super) fn accept_queued(&mut self) {
        while self.accepts_all
            && self.orphaned_bytes < MAX_ORPHANED_BYTES
            && let Some((_, (id, _))) = self.requests.pop_first()
        {
            self.waiters.unflushed = true;
            if let (Ok(()), Some(mailbox)) = (self.accept(id), self.mailboxes.get_mut(&id)) {
                mailbox.kept = true;
                self.add_client(id);
            }
        }
    }

    pub(super) fn dial(
        &mut self,
        start: impl FnOnce(&mut dyn Transport) -> Result<ConnectionId, Error>,
    ) -> Result<ConnectionId, Error> {
        let id = start(&mut *self.transport)?;
        self.waiters.unflushed = true;
        self.open_mailbox(id, Status::Connecting);
        self.mailboxes.entry(id).and_modify(|it| it.is_call = !it.info.shared);
        Ok(id)
    }

    pub(super) fn accept(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.transport.accept(id)?;
        self.set_status(id, Status::Open);
        Ok(())
    }

    /// Makes sure that the connection has a mailbox. Returns false if it has already ended.
    pub(super) fn open_mailbox(&mut self, id: ConnectionId, status: Status) -> bool {
        let Some(info) = self.transport.peer_info(id) else { return false };
        // Another caller may be handed the same dial, so one that gives up must not end it.
        let kept = info.shared && matches!(status, Status::Connecting);
        self.mailboxes.entry(id).or_insert_with(|| Mailbox::new(status, info)).kept |= kept;
        if self.reads_in_place {
            self.read_in_place(id);
        }
        true
    }

    fn set_status(&mut self, id: ConnectionId, status: Status) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        if let Status::Requested(number) = std::mem::replace(&mut mailbox.status, status) {
            self.requests.remove(&number);
        }
        if matches!(mailbox.status, Status::Open) && !std::mem::replace(&mut mailbox.opened, true) {
            mailbox.info = self.transport.peer_info(id).unwrap_or_else(|| mailbox.info.clone());
            if mailbox.info.shared && mailbox.kept {
                self.add_client(id);
            }
        } else if mailbox.is_over() {
            self.handle_end(id);
        }
        self.waiters.wake(Some(id));
        self.sweep(id);
    }

    fn handle_end(&mut self, id: ConnectionId) {
        self.cancel_calls(id);
        self.wake_callers(id);
        self.remove_subscriber(id);
        self.note_client(id, false);
        self.waiters.wake(None);
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        if mailbox.is_hidden && mailbox.handles == 0 {
            mailbox.clear();
        }
        if !mailbox.is_empty() || mailbox.is_client {
            mailbox.orphaned_bytes = mailbox.unread_bytes + size_of::<Mailbox>();
            self.orphaned_bytes += mailbox.orphaned_bytes;
        }
    }

    /// Notes that a handle was dropped. With the last, a private connection is closed.
    #[inline]
    pub(super) fn release(&mut self, id: ConnectionId, linger: Duration) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        mailbox.handles -= 1;
        if !mailbox.is_wanted() {
            self.abandon(id, linger);
            self.waiters.unflushed = true;
        } else if !mailbox.is_over() {
            return;
        }
        self.sweep(id);
    }

    /// Closes a connection from which nobody will receive again.
    pub(super) fn abandon(&mut self, id: ConnectionId, linger: Duration) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        mailbox.kept = false;
        mailbox.clear();
        let linger =
            if matches!(mailbox.status, Status::Connecting) { Duration::ZERO } else { linger };
        // The id of a merged connection would close the one that it stands for.
        if !mailbox.is_over() {
            _ = self.transport.set_paused(id, false);
            _ = self.transport.close(id, linger);
            self.transport.flush();
        }
    }

    /// Forgets a connection that has ended, once nothing can be asked of it.
    pub(super) fn sweep(&mut self, id: ConnectionId) {
        let is_unused =
            |mailbox: &Mailbox| mailbox.is_over() && mailbox.handles == 0 && mailbox.is_empty();
        if self.mailboxes.get(&id).is_some_and(is_unused)
            && let Some(mailbox) = self.mailboxes.remove(&id)
        {
            self.orphaned_bytes -= mailbox.orphaned_bytes;
            self.accept_queued();
        }
        if self.readable.len() > 2 * self.mailboxes.len() {
            self.readable.retain(|id| self.mailboxes.contains_key(id));
        }
    }
}

impl Drive for State {
    /// Also ends the current burst of sends, as `flush` does.
    #[inline]
    fn turn(&mut self) -> bool {
        self.bursts += 1;
        self.poll()
    }

    fn flush(&mut self) {
        self.bursts += 1;
        self.transport.flush();
    }

    fn prepare_wait(&mut self) -> Wait {
        // A transport that has failed has nothing more to report, and poll(2) skips -1.
        let forever = Wait::Sleep { descriptor: -1, deadline: None };
        if self.failure.is_some() {
            forever
        } else {
            self.transport.prepare_wait().until(self.alarms.first().map(|it| it.0))
        }
    }

    #[inline]
    fn waiters(&mut self) -> &mut Waiters {
        &mut self.waiters
    }
}
