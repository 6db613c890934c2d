use std::collections::VecDeque;

use ferrow_core::{ConnectionId, EndReason, Error, Event, Message, Outcomes, PeerInfo};
use nix::sys::resource::{Resource, getrlimit};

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
        self.unread_bytes < PAUSE_AT_BYTES && self.unread_descriptors == 0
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
            Event::Message { connection, message } if *connection == id => {
                Some((bytes + message.footprint(), descriptors + message.descriptors().len()))
            }
            _ => None,
        };
        let Some(unread) = self.is_empty().then(|| events.iter().try_fold((0, 0), add)).flatten()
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

    /// Undoes a [`pop`](Self::pop).
    pub(super) fn put_back(&mut self, connection: ConnectionId, message: Message) {
        self.push(connection, message);
        self.messages.rotate_right(1);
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
        self.messages = VecDeque::new();
        (self.unread_bytes, self.unread_descriptors) = (0, 0);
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
        let paused = self.unread_bytes >= limit;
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
