//! The transport, and what its events have left for the handles. All of it is under one lock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;
use std::time::Duration;

use ferrow_core::{Bytes, ConnectionId, Event, Message, RegionHandle, RmaError, Token, Transport};
use smallvec::SmallVec;

use crate::mailbox::{Mailbox, Status, Waiters};

const MAX_ORPHANED_BYTES: usize = 256 << 20;

/// Whose news a caller waits for: one connection's, or with `None` the endpoint's.
pub(crate) type Topic = Option<ConnectionId>;

pub(crate) struct State {
    pub(crate) transport: Box<dyn Transport>,
    pub(crate) mailboxes: BTreeMap<ConnectionId, Mailbox>,
    /// Requests that nobody has taken, oldest first.
    pub(crate) requests: BTreeMap<u64, (ConnectionId, Bytes)>,
    pub(crate) accepts_all: bool,
    pub(crate) failure: Option<String>,
    /// Connections on which a flush waits, each with the number of sends that it waits for.
    pub(crate) flushes: Vec<(ConnectionId, u64)>,
    /// The transfers whose results are wanted, each with its own once there is one.
    pub(crate) transfers: BTreeMap<Token, Option<Result<Bytes, RmaError>>>,
    pub(crate) deregistering: BTreeSet<RegionHandle>,
    /// Counts the pauses in sending: a burst lasts until somebody waits, or a tick passes.
    pub(crate) bursts: u64,
    pub(crate) bytes_since_poll: usize,
    /// Whether a caller has polled since the network thread last looked.
    pub(crate) polled: bool,
    /// Whether the transport may have something to write.
    pub(crate) unflushed: bool,
    /// How many wakers are registered.
    pub(crate) waiting: usize,
    /// Wakers to call once the lock is released, since a waker may run any code.
    pub(crate) woken: SmallVec<[Waker; 4]>,
    /// Connections that may have messages, in the order in which to serve them.
    round: VecDeque<ConnectionId>,
    waiters: Waiters,
    events: Vec<Event>,
    tickets: u64,
    /// What ended connections left unread. They no longer count against the transport's limit.
    orphaned_bytes: usize,
}

impl State {
    pub(crate) fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            transport,
            mailboxes: BTreeMap::new(),
            requests: BTreeMap::new(),
            accepts_all: false,
            failure: None,
            flushes: Vec::new(),
            transfers: BTreeMap::new(),
            deregistering: BTreeSet::new(),
            bursts: 0,
            bytes_since_poll: 0,
            polled: false,
            orphaned_bytes: 0,
            unflushed: false,
            waiting: 0,
            woken: SmallVec::new(),
            round: VecDeque::new(),
            waiters: Vec::new(),
            events: Vec::new(),
            tickets: 0,
        }
    }

    /// Ends the current burst of sends, and polls.
    pub(crate) fn turn(&mut self) {
        self.bursts += 1;
        self.poll();
    }

    /// Polls the transport once, and files what happened.
    pub(crate) fn poll(&mut self) {
        let mut events = std::mem::take(&mut self.events);
        self.transport.poll(&mut events);
        (self.bytes_since_poll, self.polled) = (0, true);
        self.unflushed = !events.is_empty();
        for event in events.drain(..) {
            self.handle(event);
        }
        self.events = events;
        // An acknowledgement is no event, so those who wait for one are looked after here.
        for index in (0..self.flushes.len()).rev() {
            let (id, sends) = self.flushes[index];
            if self.has_settled(id, sends) {
                self.flushes.swap_remove(index);
                self.wake(Some(id));
            }
        }
    }

    /// Whether the connection's first `sends` sends have their outcomes.
    pub(crate) fn has_settled(&self, id: ConnectionId, sends: u64) -> bool {
        self.transport
            .counters(id)
            .is_none_or(|counters| counters.messages_sent - counters.queued_messages >= sends)
    }

    #[inline]
    fn handle(&mut self, event: Event) {
        match event {
            Event::Message { connection, message } => self.file(connection, message),
            Event::Requested { connection, payload } => self.queue_request(connection, payload),
            Event::Connected { connection } => self.set_status(connection, Status::Open),
            Event::Merged { connection, into } => {
                if let Some(mailbox) = self.mailboxes.get_mut(&into) {
                    mailbox.kept = true;
                }
                self.set_status(connection, Status::Merged(into));
            }
            Event::Ended { connection, reason, outcomes } => {
                let own = self.mailboxes.get(&connection).and_then(|it| it.given_up.clone());
                let reason = own.unwrap_or(reason);
                self.set_status(connection, Status::Ended(reason, outcomes))
            }
            Event::Writable { connection } => self.wake(Some(connection)),
            Event::Transferred { connection, token, result } => {
                if let Some(mailbox) = self.mailboxes.get_mut(&connection) {
                    mailbox.interrupted |= matches!(result, Err(RmaError::Interrupted(_)));
                }
                self.transfers.entry(token).and_modify(|wanted| *wanted = Some(result));
                self.wake(Some(connection));
            }
            Event::Deregistered { region } => {
                self.deregistering.remove(&region);
                self.wake(None);
            }
            Event::EndpointFailed { reason } => {
                self.failure = Some(reason);
                self.wake(None);
            }
            _ => {}
        }
    }

    #[inline]
    fn file(&mut self, id: ConnectionId, message: Message) {
        let Some(mailbox) = self.mailboxes.get_mut(&id).filter(|mailbox| mailbox.is_wanted())
        else {
            return;
        };
        mailbox.push(message);
        if mailbox.is_flooded() {
            _ = self.transport.close(id, Duration::ZERO);
        }
        if let Some(paused) = mailbox.pressure_change() {
            _ = self.transport.set_paused(id, paused);
        }
        if !std::mem::replace(&mut mailbox.in_round, true) {
            self.round.push_back(id);
        }
        if self.waiting > 0 {
            self.wake(Some(id));
            self.wake(None);
        }
    }

    /// A number higher than any given before.
    pub(crate) fn ticket(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    fn queue_request(&mut self, id: ConnectionId, payload: Bytes) {
        let ticket = self.ticket();
        if !self.open_mailbox(id, Status::Requested(ticket)) {
            return;
        }
        self.requests.insert(ticket, (id, payload));
        self.accept_queued();
        self.wake(None);
    }

    /// Accepts the waiting requests, if the owner asked for that and keeps up with its reading.
    pub(crate) fn accept_queued(&mut self) {
        while self.accepts_all
            && self.orphaned_bytes < MAX_ORPHANED_BYTES
            && let Some((_, (id, _))) = self.requests.pop_first()
        {
            self.unflushed = true;
            if let (Ok(()), Some(mailbox)) = (self.accept(id), self.mailboxes.get_mut(&id)) {
                mailbox.kept = true;
            }
        }
    }

    pub(crate) fn accept(&mut self, id: ConnectionId) -> Result<(), ferrow_core::Error> {
        self.transport.accept(id)?;
        self.set_status(id, Status::Open);
        Ok(())
    }

    /// Makes sure that the connection has a mailbox. Returns false if it has already ended.
    pub(crate) fn open_mailbox(&mut self, id: ConnectionId, status: Status) -> bool {
        let Some(info) = self.transport.peer_info(id) else { return false };
        // Another caller may be handed the same dial, so one that gives up must not end it.
        let kept = info.shared && matches!(status, Status::Connecting);
        self.mailboxes.entry(id).or_insert_with(|| Mailbox::new(status, info)).kept |= kept;
        true
    }

    fn set_status(&mut self, id: ConnectionId, status: Status) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        if let Status::Requested(number) = std::mem::replace(&mut mailbox.status, status) {
            self.requests.remove(&number);
        }
        if matches!(mailbox.status, Status::Open) && !std::mem::replace(&mut mailbox.opened, true) {
            mailbox.info = self.transport.peer_info(id).unwrap_or_else(|| mailbox.info.clone());
        }
        if mailbox.is_over() && !mailbox.is_empty() {
            mailbox.orphaned_bytes = mailbox.unread_bytes + size_of::<Mailbox>();
            self.orphaned_bytes += mailbox.orphaned_bytes;
        }
        self.wake(Some(id));
        self.sweep(id);
    }

    /// The connection's next message.
    #[inline]
    pub(crate) fn take_message(&mut self, id: ConnectionId) -> Option<Message> {
        let mailbox = self.mailboxes.get_mut(&id)?;
        let message = mailbox.pop()?;
        let paused = mailbox.pressure_change();
        self.relieve(id, paused);
        Some(message)
    }

    /// A message from whichever connection's turn it is, and the count of a handle to go with it.
    #[inline]
    pub(crate) fn take_any_message(&mut self) -> Option<(ConnectionId, Message)> {
        while let Some(id) = self.round.pop_front() {
            let Some(mailbox) = self.mailboxes.get_mut(&id) else { continue };
            let message = mailbox.pop();
            mailbox.in_round = !mailbox.is_empty();
            self.round.extend(mailbox.in_round.then_some(id));
            if let Some(message) = message {
                mailbox.handles += 1;
                let paused = mailbox.pressure_change();
                self.relieve(id, paused);
                return Some((id, message));
            }
        }
        None
    }

    /// Passes on a change in back-pressure that taking a message has made.
    #[inline]
    fn relieve(&mut self, id: ConnectionId, paused: Option<bool>) {
        if let Some(paused) = paused {
            _ = self.transport.set_paused(id, paused);
            self.transport.flush();
            self.unflushed = true;
        }
    }

    /// Notes that a handle was dropped. With the last, a private connection is closed.
    #[inline]
    pub(crate) fn release(&mut self, id: ConnectionId, linger: Duration) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        mailbox.handles -= 1;
        if !mailbox.is_wanted() {
            self.abandon(id, linger);
            self.unflushed = true;
        } else if !mailbox.is_over() {
            return;
        }
        self.sweep(id);
    }

    /// Closes a connection from which nobody will receive again.
    pub(crate) fn abandon(&mut self, id: ConnectionId, linger: Duration) {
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
    fn sweep(&mut self, id: ConnectionId) {
        let is_spent =
            |mailbox: &Mailbox| mailbox.is_over() && mailbox.handles == 0 && mailbox.is_empty();
        if self.mailboxes.get(&id).is_some_and(is_spent)
            && let Some(mailbox) = self.mailboxes.remove(&id)
        {
            self.orphaned_bytes -= mailbox.orphaned_bytes;
            self.accept_queued();
        }
        if self.round.len() > 2 * self.mailboxes.len() {
            self.round.retain(|id| self.mailboxes.contains_key(id));
        }
    }

    fn waiters(&mut self, topic: Topic) -> Option<&mut Waiters> {
        match topic {
            Some(id) => self.mailboxes.get_mut(&id).map(|mailbox| &mut mailbox.waiters),
            None => Some(&mut self.waiters),
        }
    }

    /// Has `waker` called on the topic's next news, and returns the ticket to cancel that with.
    pub(crate) fn subscribe(&mut self, topic: Topic, waker: Waker) -> u64 {
        let ticket = self.ticket();
        if let Some(waiters) = self.waiters(topic) {
            waiters.push((ticket, waker));
            self.waiting += 1;
        }
        ticket
    }

    /// Returns the waker, if it was not called, for dropping once the lock is released.
    pub(crate) fn unsubscribe(&mut self, topic: Topic, ticket: u64) -> Option<Waker> {
        let waiters = self.waiters(topic)?;
        let (_, waker) = waiters.swap_remove(waiters.iter().position(|(own, _)| *own == ticket)?);
        self.waiting -= 1;
        Some(waker)
    }

    fn wake(&mut self, topic: Topic) {
        let waiters = match topic {
            Some(id) => self.mailboxes.get_mut(&id).map(|mailbox| &mut mailbox.waiters),
            None => Some(&mut self.waiters),
        };
        if let Some(waiters) = waiters {
            self.waiting -= waiters.len();
            self.woken.extend(waiters.drain(..).map(|(_, waker)| waker));
        }
    }
}
