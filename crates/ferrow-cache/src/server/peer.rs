//! One client's turn: the order of its requests, and back-pressure in both directions.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrow_core::{ConnectionId, Message, RmaError, SendError, Transport};

use super::answer::Answer;
use super::conversation::Conversation;
use super::entrances::Entrances;
use super::fetch::Fetch;
use super::landing::Landing;
use super::workers::{Done, Job, Workers};
use crate::protocol::row_stream::Packer;
use crate::protocol::{self, Operation, PUT_WINDOW, Refusal, Reply, Request};

/// How many requests or parts one client gets before the next has its turn.
const STEPS_PER_TURN: usize = 8;
/// How long a request waits for a better answer. Its client's other threads wait with it.
const WAIT: Duration = Duration::from_millis(50);

/// How much may wait in the inbox of a client that has to be heard to vacate its slots.
const UNPAUSED_BYTES: usize = 256 << 10;

/// What a turn has to hand.
pub(super) struct Turn<'a> {
    pub(super) transport: &'a mut dyn Transport,
    pub(super) workers: &'a mut Workers,
    pub(super) packer: &'a mut Packer,
    pub(super) entrances: &'a mut Entrances,
    /// Whether a put was stored without a worker, whose news would have ended the next sleep.
    pub(super) has_stored: bool,
}

pub(super) struct Peer {
    connection: ConnectionId,
    conversation: Conversation,
    /// The connection is paused while requests wait here, so its credit bounds them.
    inbox: VecDeque<(Result<Request, Refusal>, Message)>,
    paused: bool,
    /// Replies for which the connection had no room. Nothing else is done until they have left.
    outbox: VecDeque<Message>,
    fetch: Option<Fetch>,
    /// While there is one, the replies in the outbox are its parts.
    landing: Option<Landing>,
    /// The fetches up to this number have been given up.
    cancelled: Option<u64>,
    /// A job for which its worker had no room.
    unsubmitted: Option<Job>,
    /// The numbers of the requests that are with `worker`, or about to be.
    in_flight: VecDeque<u64>,
    worker: usize,
    /// Whether those are puts, which the next put may follow without waiting.
    is_putting: bool,
    /// When the first request in the inbox stops waiting for a better answer.
    pub(super) waits_until: Option<Instant>,
}

impl Peer {
    pub(super) fn new(connection: ConnectionId, conversation: Conversation) -> Self {
        Self {
            connection,
            conversation,
            inbox: VecDeque::new(),
            paused: false,
            outbox: VecDeque::new(),
            fetch: None,
            landing: None,
            cancelled: None,
            unsubmitted: None,
            in_flight: VecDeque::new(),
            worker: 0,
            is_putting: false,
            waits_until: None,
        }
    }

    pub(super) fn receive(&mut self, message: Message) {
        let request = protocol::decode_request(message.metadata());
        match request {
            Ok(Request::Cancel) => {
                self.cancelled = Some(message.tag());
                self.inbox.pop_back_if(|(_, waiting)| waiting.tag() == message.tag());
            }
            Ok(Request::FreeSlot) => {
                let landing = self.landing.as_mut().filter(|it| it.number == message.tag());
                landing.into_iter().for_each(|landing| landing.vacated += 1);
            }
            // These must count even if their client leaves or waits before its next turn.
            Ok(report) if report.is_report() => _ = self.conversation.answer(report, &message),
            // A queue of descriptors would use up the server's, so only the first may have any.
            Ok(Request::Stage) if self.inbox.iter().all(|(_, it)| it.descriptors().is_empty()) => {
                self.inbox.push_back((request, message));
            }
            _ => self.inbox.push_back((request, message.with_descriptors(Vec::new()))),
        }
    }

    /// Takes what came of this client's oldest job.
    pub(super) fn complete(&mut self, reply: Option<Message>, fetch: Option<Fetch>) {
        let number = self.in_flight.pop_front().unwrap_or_default();
        self.outbox.extend(reply.map(|reply| reply.with_tag(number)));
        self.fetch = fetch;
    }

    /// Whether it waits for something that other clients and their jobs may bring about.
    pub(super) fn is_stalled(&self) -> bool {
        self.waits_until.is_some() || self.unsubmitted.is_some()
    }

    /// The client has gone. Returns the jobs that are still to be done for it, with its node.
    pub(super) fn end(self) -> impl Iterator<Item = (usize, Job)> {
        let node = self.conversation.node;
        self.unsubmitted.into_iter().chain(self.conversation.end()).map(move |job| (node, job))
    }

    /// Does a bounded amount of work, and says whether more can be done at once.
    pub(super) fn take_turn(&mut self, turn: &mut Turn<'_>) -> bool {
        let has_more = (0..STEPS_PER_TURN).all(|_| self.step(turn));
        let waiting_bytes = || self.inbox.iter().map(|(_, it)| it.footprint()).sum::<usize>();
        let listens =
            self.inbox.is_empty() || self.landing.is_some() && waiting_bytes() < UNPAUSED_BYTES;
        if self.paused == listens {
            self.paused = !self.paused;
            _ = turn.transport.set_paused(self.connection, self.paused);
        }
        has_more
    }

    /// Sends what replies the connection has room for, and says whether that was all.
    pub(super) fn send_replies(&mut self, transport: &mut dyn Transport) -> bool {
        match self.land(transport) {
            Ok(()) => {}
            Err(RmaError::Full | RmaError::NotOpen) => return false,
            Err(error) => return self.give_up(transport, &error),
        }
        while let Some(reply) = self.outbox.front() {
            match transport.send_owned(self.connection, reply, None) {
                Ok(()) => _ = self.outbox.pop_front(),
                Err(SendError::Full | SendError::Closed) => return false,
                Err(error) => return self.give_up(transport, &error),
            }
        }
        true
    }

    /// A write into the client's memory is over.
    pub(super) fn transferred(&mut self, transport: &mut dyn Transport, failure: Option<RmaError>) {
        match (failure, &mut self.landing) {
            (Some(error), _) => _ = self.give_up(transport, &error),
            (None, Some(landing)) => landing.landed += 1,
            (None, None) => {}
        }
    }

    /// Moves the outbox to the landing, if there is one, and ends that after its last part.
    fn land(&mut self, transport: &mut dyn Transport) -> Result<(), RmaError> {
        let Some(landing) = &mut self.landing else { return Ok(()) };
        if self.cancelled >= Some(landing.number) {
            self.fetch = None;
            self.outbox.clear();
            landing.discard();
        }
        while let Some(part) = self.outbox.front() {
            if !landing.has_room_for(part) {
                landing.write(transport, self.connection)?;
            }
            landing.push(part);
            self.outbox.pop_front();
        }
        if self.fetch.is_none() && self.in_flight.is_empty() {
            landing.write(transport, self.connection)?;
            self.landing.take_if(|landing| landing.has_settled()).ok_or(RmaError::Full)?;
        }
        Ok(())
    }

    /// Ends the connection, so that the client does not wait for a reply that cannot come.
    fn give_up(&self, transport: &mut dyn Transport, error: &dyn std::error::Error) -> bool {
        if transport.close(self.connection, super::CLOSE_TIMEOUT).is_ok() {
            tracing::warn!(client = %self.connection, %error, "cannot reply");
        }
        false
    }

    /// False when there is nothing to do until the next event.
    fn step(&mut self, turn: &mut Turn<'_>) -> bool {
        let waits_until = self.waits_until.take();
        if !self.send_replies(turn.transport) {
            return false;
        }
        if let Some(job) = self.unsubmitted.take() {
            if self.in_flight.len() == 1 {
                self.worker = turn.workers.least_busy(self.conversation.node);
            }
            self.unsubmitted = turn.workers.submit(self.worker, Some(self.connection), job).err();
            return self.unsubmitted.is_none();
        }
        if let Some(fetch) = self.fetch.take().filter(|it| Some(it.number) > self.cancelled) {
            self.continue_fetch(fetch, turn.packer);
            return true;
        }
        let is_put = matches!(self.inbox.front(), Some((Ok(Request::On(_, Operation::Put(_))), _)));
        let window = if is_put && self.is_putting { PUT_WINDOW } else { 1 };
        if self.in_flight.len() >= window {
            return false;
        }
        let Some((request, message)) = self.inbox.pop_front() else { return false };
        self.is_putting = is_put;
        let answer = request.and_then(|it| self.conversation.answer(it, &message));
        match answer.unwrap_or_else(|refusal| Reply::Refused(refusal).into()) {
            Answer::Provisional(_) if waits_until.is_none_or(|end| Instant::now() < end) => {
                self.waits_until = waits_until.or_else(|| Some(Instant::now() + WAIT));
                self.inbox.push_front((protocol::decode_request(message.metadata()), message));
                return false;
            }
            Answer::Now(reply) | Answer::Provisional(reply) => {
                self.outbox.push_back(reply.with_tag(message.tag()))
            }
            Answer::Later(job) => self.begin(message.tag(), job),
            Answer::Storing(put) => {
                let is_next = self.in_flight.is_empty();
                match is_next.then(|| put.store_at_once(self.conversation.node)).flatten() {
                    Some(stored) => {
                        turn.has_stored = true;
                        self.outbox.push_back(
                            Message::from(Reply::Stored(stored)).with_tag(message.tag()),
                        );
                    }
                    None => self.begin(message.tag(), put.into_job()),
                }
            }
            Answer::InParts(fetch) => {
                self.landing = fetch.region.map(|region| Landing::new(fetch.number, region));
                self.fetch = Some(fetch);
            }
            Answer::Listening(address) => {
                let reply = turn.entrances.open(turn.transport, &address);
                let reply = Message::from(reply.unwrap_or_else(Reply::Refused));
                self.outbox.push_back(reply.with_tag(message.tag()));
            }
            Answer::Never => {}
        }
        true
    }

    fn continue_fetch(&mut self, fetch: Fetch, packer: &mut Packer) {
        if fetch.needs_disk() {
            let number = fetch.number;
            let read: Job = Box::new(|worker| {
                let (part, fetch) =
                    fetch.advance(&mut worker.packer, Some(&mut worker.workspace.scratch));
                Done { fetch, ..part.into() }
            });
            return self.begin(number, read);
        }
        let (part, rest) = fetch.advance(packer, None);
        self.outbox.push_back(part);
        self.fetch = rest;
    }

    fn begin(&mut self, number: u64, job: Job) {
        self.in_flight.push_back(number);
        self.unsubmitted = Some(job);
    }
}
