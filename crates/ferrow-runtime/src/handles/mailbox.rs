use std::collections::VecDeque;

use ferrow_core::{ConnectionId, EndReason, Error, Event, Message, Outcomes, PeerInfo};
use nix::sys::resource::{Resource, getrlimit};

use super::envelope::is_enveloped;
use super::subscriber::{MAX_QUEUE_BYTES, Subscribed};

/// With this much unread, a connection is paused. It goes on at half.
const PAUSE_AT_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(super) enum Status {
    Connecting,
    /// Waiting for the owner's answer, under this number in the queue of requests.
    Requested(u64),
    Open,
    Merged(ConnectionId),
    Ended(EndReason, Outcomes),
}

/// What the runtime holds for one connection. It outlives the connection while it is of use.
#[derive(Debug)]
pub(super) struct Mailbox {
    pub(super) status: Status,
    pub(super) info: PeerInfo,
    /// Whether it was ever open.
    pub(super) opened: bool,
    pub(super) handles: usize,
    /// Whether the endpoint keeps it open, and its messages, without any handle.
    pub(super) kept: bool,
    /// Whether it is in the endpoint's queue of connections with messages.
    pub(super) is_queued: bool,
    /// How many of its own calls wait for a message.
    pub(super) receivers: usize,
    /// Whether it was dialled for its handles' own use.
    pub(super) is_call: bool,
    /// The burst in which it last sent, and how many sends it made in it.
    pub(super) sends: (u64, u32),
    /// Whether a transfer was interrupted, since the close began if it has.
    pub(super) interrupted: bool,
    pub(super) reads_in_place: bool,
    /// Whether its last receive brought a buffer, so that the transport may expect another.
    pub(super) had_buffer: bool,
    /// Whether `incoming` reports it.
    pub(super) is_client: bool,
    /// Whether it serves a topic, and so is nothing to the endpoint's own receives.
    pub(super) is_hidden: bool,
    pub(super) subscribed: Option<Box<Subscribed>>,
    /// How many of its calls are in the endpoint's queue. They count as unread.
    pub(super) queued_calls: usize,
    /// The latest cancellations of calls that were not known.
    pub(super) early_cancels: VecDeque<u64>,
    paused: bool,
    /// Every one is an [`Event::Message`]. As events, a poll's messages can come without a move.
    messages: VecDeque<Event>,
    pub(super) unread_bytes: usize,
    unread_descriptors: usize,
    /// Why the runtime gave the connection up, which its transport cannot know.
    pub(super) abort_reason: Option<EndReason>,
    /// What was unread when the connection ended.
    pub(super) orphaned_bytes: usize,
}

impl Mailbox {
    pub(super) fn new(status: Status, info: PeerInfo) -> Self {
        Self {
            status,
            kept: false,
            info,
            opened: false,
            handles: 0,
            is_queued: false,
            receivers: 0,
            is_call: false,
            sends: (0, 0),
            interrupted: false,
            reads_in_place: false,
            had_buffer: false,
            is_client: false,
            is_hidden: false,
            subscribed: None,
            queued_calls: 0,
            early_cancels: VecDeque::new(),
            paused: false,
            messages: VecDeque::new(),
            unread_bytes: 0,
            unread_descriptors: 0,
            abort_reason: None,
            orphaned_bytes: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Whether anybody can still receive from it.
    pub(super) fn is_wanted(&self) -> bool {
        self.handles > 0 || self.kept
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.status, Status::Ended(..) | Status::Merged(_))
    }

    /// Whether there is nothing to do but wait for a message.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.is_empty() && !matches!(self.status, Status::Ended(..))
    }

    /// Whether it is plain that it need be neither paused nor given up.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.unread_bytes < PAUSE_AT_BYTES
            && self.unread_descriptors == 0
            && self.subscribed.is_none()
    }

    /// Whether there is a next message that takes no more than a [`pop`](Self::pop) to receive.
    #[inline]
    pub(super) fn has_plain_message(&self) -> bool {
        !self.paused && self.next().is_some_and(|message| !message.is_in_place())
    }

    #[inline(always)]
    fn next(&self) -> Option<&Message> {
        let Event::Message { message, .. } = self.messages.front()? else { return None };
        Some(message)
    }

    /// Takes all of `events` in exchange for its own storage, if it is empty and they are nothing
    /// but messages for it, which is connection `id`. Returns whether it did.
    pub(super) fn take_over(&mut self, id: ConnectionId, events: &mut Vec<Event>) -> bool {
        let add = |(bytes, descriptors), event: &Event| match event {
            Event::Message { connection, message }
                if *connection == id && !(message.is_urgent() || is_enveloped(message)) =>
            {
                Some((bytes + message.footprint(), descriptors + message.descriptors().len()))
            }
            _ => None,
        };
        let unread = (self.unread_bytes, self.unread_descriptors);
        let Some(unread) = self.is_empty().then(|| events.iter().try_fold(unread, add)).flatten()
        else {
            return false;
        };
        (self.unread_bytes, self.unread_descriptors) = unread;
        *events = std::mem::replace(&mut self.messages, std::mem::take(events).into()).into();
        true
    }

    #[inline(always)]
    pub(super) fn push(&mut self, connection: ConnectionId, message: Message) {
        self.unread_bytes += message.footprint();
        self.unread_descriptors += message.descriptors().len();
        self.messages.push_back(Event::Message { connection, message });
    }

    /// Puts `message` before all but the urgent ones that came earlier.
    #[cold]
    pub(super) fn push_urgent(&mut self, connection: ConnectionId, message: Message) {
        let place = self.leading_urgent();
        self.push(connection, message);
        self.move_to(self.messages.len() - 1, place);
    }

    fn leading_urgent(&self) -> usize {
        let is_urgent =
            |it: &&Event| matches!(it, Event::Message { message, .. } if message.is_urgent());
        self.messages.iter().take_while(is_urgent).count()
    }

    /// Makes the first message with `tag` the next one. Returns whether there is one.
    pub(super) fn bring_forward(&mut self, tag: u64) -> bool {
        let has_tag =
            |it: &Event| matches!(it, Event::Message { message, .. } if message.tag() == tag);
        self.messages.iter().position(has_tag).inspect(|&at| self.move_to(at, 0)).is_some()
    }

    fn move_to(&mut self, from: usize, to: usize) {
        if let Some(event) = self.messages.remove(from) {
            self.messages.insert(to, event);
        }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused
    }

    /// Counts the request of a call that joins the endpoint's queue, or leaves it.
    pub(super) fn count_call(&mut self, request: &Message, joins: bool) {
        let count = |total: &mut usize, by| *total = if joins { *total + by } else { *total - by };
        count(&mut self.queued_calls, 1);
        count(&mut self.unread_bytes, request.footprint());
        count(&mut self.unread_descriptors, request.descriptors().len());
    }

    /// Drops the oldest samples of a subscriber that keeps the newest, until the rest fit.
    pub(super) fn trim(&mut self) {
        while self.subscribed.as_ref().is_some_and(|it| it.queue.keeps_newest) && self.is_overfull()
        {
            self.pop();
            self.subscribed.iter_mut().for_each(|it| it.dropped_here += 1);
        }
    }

    fn is_overfull(&self) -> bool {
        let (samples, most) =
            (self.messages.len(), self.subscribed.as_ref().map_or(0, |it| it.queue.samples));
        samples > most || samples > 1 && self.unread_bytes > MAX_QUEUE_BYTES
    }

    /// Undoes a [`pop`](Self::pop). Urgent messages that have come since then overtake it.
    pub(super) fn put_back(&mut self, connection: ConnectionId, message: Message) {
        let place = if message.is_urgent() { 0 } else { self.leading_urgent() };
        self.push(connection, message);
        self.move_to(self.messages.len() - 1, place);
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Message> {
        let (bytes, descriptors) =
            self.next().map(|it| (it.footprint(), it.descriptors().len()))?;
        self.unread_bytes -= bytes;
        self.unread_descriptors -= descriptors;
        let Event::Message { message, .. } = self.messages.pop_front()? else { return None };
        Some(message)
    }

    pub(super) fn clear(&mut self) {
        while self.pop().is_some() {}
        self.messages = VecDeque::new();
    }

    /// Whether it has just come to hold too many descriptors. Pausing would not stop them: the
    /// peer's credit counts bytes, and what it has already covers more than any process may open.
    #[inline]
    pub(super) fn is_flooded(&mut self) -> bool {
        let held = self.unread_descriptors as u64;
        let is_flooded = held > 0
            && self.abort_reason.is_none()
            && getrlimit(Resource::RLIMIT_NOFILE).is_ok_and(|(limit, _)| held > limit / 2);
        if is_flooded {
            self.abort_reason = Some(EndReason::EndpointFailed(format!(
                "unread messages hold {held} descriptors, over half of what this process may open"
            )));
        }
        is_flooded
    }

    /// Whether the connection should now be paused, if that has changed.
    pub(super) fn pressure_change(&mut self) -> Option<bool> {
        let limit = if self.paused { PAUSE_AT_BYTES / 2 } else { PAUSE_AT_BYTES };
        let paused =
            if self.subscribed.is_some() { self.is_overfull() } else { self.unread_bytes >= limit };
        (std::mem::replace(&mut self.paused, paused) != paused).then_some(paused)
    }

    /// The error for a call on a connection that has ended.
    pub(super) fn end(&self) -> Option<Error> {
        match &self.status {
            Status::Ended(reason, outcomes) => {
                Some(Error::Ended { reason: reason.clone(), outcomes: *outcomes })
            }
            _ => None,
        }
    }
}
