//! One client's turn: the order of its requests, and back-pressure in both directions.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrow_core::{ConnectionId, Message, Transport};

use super::net::{Listeners, Outbox, RmaWriter};
use super::ops::{Answer, Dispatcher, Fetch, Job, JobOutput, Workers, background};
use crate::protocol::row_stream::Packer;
use crate::protocol::{self, Operation, PUT_WINDOW, Refusal, Reply, Request};
use crate::store::Workspace;

/// How many requests or parts one client gets before the next has its turn.
const STEPS_PER_TURN: usize = 8;
/// How long a request waits for a better answer. Its client's other threads wait with it.
const WAIT: Duration = Duration::from_millis(50);
/// During a fetch by RMA the server must hear the client free its slots. So it pauses that client
/// only once this much waits in the inbox.
const UNPAUSED_BYTES: usize = 256 << 10;

/// What the network thread lends to each client for its turn.
pub(super) struct Context {
    pub(super) transport: Box<dyn Transport>,
    pub(super) workers: Workers,
    pub(super) listeners: Listeners,
    pub(super) packer: Packer,
    pub(super) workspace: Workspace,
    /// Whether a put has been stored on this thread, so that no worker will announce its rows.
    pub(super) has_stored: bool,
}

pub(super) struct Peer {
    dispatcher: Dispatcher,
    /// The connection is paused while requests wait here, so its credit bounds them.
    inbox: VecDeque<(Result<Request, Refusal>, Message)>,
    is_paused: bool,
    /// Nothing else is done for the client until its replies have left.
    pub(super) outbox: Outbox,
    fetch: Option<Fetch>,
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
    pub(super) fn new(connection: ConnectionId, dispatcher: Dispatcher) -> Self {
        Self {
            dispatcher,
            inbox: VecDeque::new(),
            is_paused: false,
            outbox: Outbox::new(connection),
            fetch: None,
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
                let rma = self.outbox.rma.iter_mut().filter(|it| it.number == message.tag());
                rma.for_each(|rma| rma.freed += 1);
            }
            // These must count even if their client leaves or waits before its next turn.
            Ok(report) if report.is_report() => _ = self.dispatcher.answer(report, &message),
            // A queue of descriptors would use up the server's, so only the first may have any.
            Ok(Request::Stage) if self.inbox.iter().all(|(_, it)| it.descriptors().is_empty()) => {
                self.inbox.push_back((request, message));
            }
            _ => self.inbox.push_back((request, message.with_descriptors(Vec::new()))),
        }
    }

    /// Takes the output of this client's oldest job.
    pub(super) fn complete(&mut self, output: JobOutput) {
        let number = self.in_flight.pop_front().unwrap_or_default();
        self.outbox.replies.extend(output.reply.map(|reply| reply.with_tag(number)));
        self.fetch = output.fetch;
    }

    /// Whether it waits for something that other clients and their jobs may bring about.
    pub(super) fn is_blocked(&self) -> bool {
        self.waits_until.is_some() || self.unsubmitted.is_some()
    }

    /// The client has gone. Returns the jobs that are still to be done for it, with its node.
    pub(super) fn end(self) -> impl Iterator<Item = (usize, Job)> {
        let node = self.dispatcher.node;
        self.unsubmitted.into_iter().chain(self.dispatcher.end()).map(move |job| (node, job))
    }

    /// Does a bounded amount of work, and says whether more can be done at once.
    pub(super) fn take_turn(&mut self, context: &mut Context) -> bool {
        let has_more = (0..STEPS_PER_TURN).all(|_| self.step(context));
        let waiting_bytes = || self.inbox.iter().map(|(_, it)| it.footprint()).sum::<usize>();
        let listens =
            self.inbox.is_empty() || self.outbox.rma.is_some() && waiting_bytes() < UNPAUSED_BYTES;
        if self.is_paused == listens {
            self.is_paused = !listens;
            _ = context.transport.set_paused(self.outbox.connection, self.is_paused);
        }
        has_more
    }

    /// Sends what replies the connection has room for, and says whether that was all.
    pub(super) fn send_replies(&mut self, transport: &mut dyn Transport) -> bool {
        if let Some(rma) = self.outbox.rma.as_mut().filter(|it| self.cancelled >= Some(it.number)) {
            self.fetch = None;
            self.outbox.replies.clear();
            rma.discard();
        }
        self.outbox.send(transport, self.fetch.is_some() || !self.in_flight.is_empty())
    }

    /// False when there is nothing to do until the next event.
    fn step(&mut self, context: &mut Context) -> bool {
        let waits_until = self.waits_until.take();
        if !self.send_replies(&mut *context.transport) {
            return false;
        }
        if let Some(job) = self.unsubmitted.take() {
            if self.in_flight.len() == 1 {
                self.worker = context.workers.least_busy(self.dispatcher.node);
            }
            let client = Some(self.outbox.connection);
            self.unsubmitted = context.workers.submit(self.worker, client, job).err();
            return self.unsubmitted.is_none();
        }
        if let Some(fetch) = self.fetch.take().filter(|it| Some(it.number) > self.cancelled) {
            self.continue_fetch(fetch, &mut context.packer);
            return true;
        }
        let is_put = matches!(self.inbox.front(), Some((Ok(Request::On(_, Operation::Put(_))), _)));
        if self.in_flight.len() >= if is_put && self.is_putting { PUT_WINDOW } else { 1 } {
            return false;
        }
        let Some((request, message)) = self.inbox.pop_front() else { return false };
        self.is_putting = is_put;
        match request.and_then(|it| self.dispatcher.answer(it, &message)).into() {
            Answer::Provisional(_) if waits_until.is_none_or(|end| Instant::now() < end) => {
                self.waits_until = waits_until.or_else(|| Some(Instant::now() + WAIT));
                self.inbox.push_front((protocol::decode_request(message.metadata()), message));
                return false;
            }
            answer => self.deliver(answer, message.tag(), context),
        }
        true
    }

    /// Starts whatever brings the reply to the request `number`.
    fn deliver(&mut self, answer: Answer, number: u64, context: &mut Context) {
        match answer {
            Answer::Now(reply) | Answer::Provisional(reply) => {
                self.outbox.replies.push_back(reply.with_tag(number));
            }
            Answer::Later(job) => self.begin(number, job),
            Answer::Put(put) => {
                let Context { workspace, workers, has_stored, .. } = context;
                workspace.node = self.dispatcher.node;
                // A put must not overtake those that are with a worker.
                let answer = put.answer(self.in_flight.is_empty().then_some(workspace));
                *has_stored |= matches!(answer, Answer::Now(_));
                let prefault = workspace.prefault.take().map(|run| background(|_| run()));
                workers.backlog.extend(prefault.map(|job| (workspace.node, job)));
                self.deliver(answer, number, context);
            }
            Answer::Fetch(fetch) => {
                self.outbox.rma = fetch.region.map(|region| RmaWriter::new(number, region));
                self.fetch = Some(fetch);
            }
            Answer::Listen(address) => {
                let reply = context.listeners.listen(&mut *context.transport, &address);
                self.deliver(reply.unwrap_or_else(Reply::Refused).into(), number, context);
            }
            Answer::Never => {}
        }
    }

    fn continue_fetch(&mut self, fetch: Fetch, packer: &mut Packer) {
        if fetch.needs_disk() {
            return self.begin(fetch.number, fetch.into_job());
        }
        let (part, rest) = fetch.advance(packer, None);
        self.outbox.replies.push_back(part);
        self.fetch = rest;
    }

    fn begin(&mut self, number: u64, job: Job) {
        self.in_flight.push_back(number);
        self.unsubmitted = Some(job);
    }
}
