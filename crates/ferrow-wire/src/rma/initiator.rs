//! The side that starts transfers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use ferrow_core::{Access, Event, RegionHandle, RmaError, Token, Transfer};

use super::job::{Job, Stage};
use super::record::{COST_BYTES, Refusal};
use super::{Record, Ticket, UNANSWERED_BYTES, Window, Wire};
use crate::frame::MessageKind;
use crate::{LinkError, StreamId};

/// The most transfers under way on one connection.
const MAX_JOBS: usize = 4096;
/// Past this many regions without a window, all are forgotten and asked about again.
const MAX_WINDOWLESS: usize = 4096;

#[derive(Debug, Default)]
pub(crate) struct Initiator {
    /// The transfers that have yet to complete, in the order in which they were started.
    jobs: BTreeMap<Ticket, Job>,
    /// The jobs that have something left to issue.
    waiting: VecDeque<Ticket>,
    tickets: u64,
    held_bytes: u64,
    owes_writable: bool,
    /// Oldest first.
    unanswered: VecDeque<Unanswered>,
    unanswered_bytes: u64,
    windows: BTreeMap<RegionHandle, Held>,
    /// The regions for which the peer gave no window. A lookup holds up every later transfer.
    windowless: BTreeSet<RegionHandle>,
    /// The stream on which the latest lookup was made.
    asked_on: Option<StreamId>,
}

#[derive(Debug)]
struct Unanswered {
    ticket: Ticket,
    request: Request,
    cost: u64,
    /// Where it ends in the link's sequence.
    end: u64,
}

#[derive(Clone, Copy, Debug)]
enum Request {
    Lookup,
    /// A piece or a notice, whose answer brings this many bytes.
    Work(usize),
}

#[derive(Debug)]
struct Held {
    window: Window,
    /// The only stream on which the window is good.
    stream: Option<StreamId>,
    access: Access,
    transfers: usize,
    revoked: bool,
}

impl Initiator {
    /// How many transfers have yet to complete.
    pub(crate) fn len(&self) -> u64 {
        self.jobs.len() as u64
    }

    pub(crate) fn start(
        &mut self,
        wire: &mut Wire<'_>,
        transfer: &Transfer,
        token: Token,
    ) -> Result<(), RmaError> {
        if let Some(notice) = &transfer.notice {
            wire.link.check_notice(notice).map_err(RmaError::Notice)?;
        }
        let job = Job::new(transfer, token, wire.direct.is_some())?;
        if self.jobs.len() >= MAX_JOBS || self.held_bytes >= wire.link.send_queue_bytes() {
            self.owes_writable = true;
            return Err(RmaError::Full);
        }
        self.tickets += 1;
        self.held_bytes += job.weight;
        self.jobs.insert(Ticket(self.tickets), job);
        self.waiting.push_back(Ticket(self.tickets));
        wire.link.set_transferring(true);
        Ok(())
    }

    /// Issues what may go now.
    pub(crate) fn advance(&mut self, wire: &mut Wire<'_>) {
        while let Some(&ticket) = self.waiting.front()
            && self.unanswered_bytes < UNANSWERED_BYTES
        {
            let is_first = self.jobs.keys().next() == Some(&ticket);
            let Some(job) = self.jobs.get_mut(&ticket) else { return };
            match job.stage {
                _ if job.is_fenced() && !is_first => return,
                Stage::Asking => return,
                Stage::Unasked if wire.stream.is_none() => return,
                Stage::Unasked => self.use_window(wire, ticket),
                Stage::Cutting => {
                    let (piece, data) = job.cut_piece();
                    let read = if piece.writes { 0 } else { piece.read_bytes() };
                    Record::Piece(piece).send(wire, &data);
                    self.expect(wire, ticket, Request::Work(read), read + data.len());
                    if piece.announces {
                        self.send_notice(wire, ticket);
                    }
                }
                Stage::Direct | Stage::Issued => {
                    self.waiting.pop_front();
                    self.sweep(wire, ticket);
                }
            }
        }
    }

    fn use_window(&mut self, wire: &mut Wire<'_>, ticket: Ticket) {
        let Some(job) = self.jobs.get_mut(&ticket) else { return };
        let piece = job.piece();
        match (self.windows.get_mut(&piece.region), &mut wire.direct, wire.stream) {
            (Some(held), Some(direct), Some(stream))
                if !held.revoked
                    && held.stream == wire.stream
                    && piece.check(held.access).is_ok() =>
            {
                held.transfers += 1;
                job.hand_over(*direct, stream, held.window, ticket);
            }
            (Some(held), ..) if held.revoked || held.stream == wire.stream => {
                job.stage = Stage::Cutting;
            }
            _ if self.windowless.contains(&piece.region) => job.stage = Stage::Cutting,
            _ => {
                self.asked_on = wire.stream;
                job.stage = Stage::Asking;
                Record::Lookup(piece.region).send(wire, &Bytes::new());
                self.expect(wire, ticket, Request::Lookup, 0);
            }
        }
    }

    fn send_notice(&mut self, wire: &mut Wire<'_>, ticket: Ticket) {
        let Some(notice) = self.jobs.get_mut(&ticket).and_then(Job::take_notice) else { return };
        let (tag, metadata, payload) = (notice.tag(), notice.metadata(), notice.payload());
        wire.link.send_control(wire.context, MessageKind::Notice, tag, metadata, payload);
        self.expect(wire, ticket, Request::Work(0), 0);
    }

    fn expect(&mut self, wire: &Wire<'_>, ticket: Ticket, request: Request, data_bytes: usize) {
        let cost = COST_BYTES + data_bytes as u64;
        self.unanswered.push_back(Unanswered { ticket, request, cost, end: wire.link.queue_end() });
        self.unanswered_bytes += cost;
        self.jobs.entry(ticket).and_modify(|job| job.unanswered += 1);
    }

    /// The oldest request, which has now been answered.
    fn answered(&mut self, wire: &Wire<'_>) -> Result<(Ticket, Request, &mut Job), LinkError> {
        // A peer that answered without acknowledging would make the link keep every request.
        let oldest = self.unanswered.pop_front_if(|oldest| oldest.end <= wire.link.settled());
        let Unanswered { ticket, request, cost, .. } = oldest.ok_or(LinkError::Unasked)?;
        self.unanswered_bytes -= cost;
        let job = self.jobs.get_mut(&ticket).ok_or(LinkError::Unasked)?;
        job.unanswered -= 1;
        Ok((ticket, request, job))
    }

    pub(crate) fn handle_answer(
        &mut self,
        wire: &mut Wire<'_>,
        refusal: Option<Refusal>,
        data: Bytes,
    ) -> Result<(), LinkError> {
        let (ticket, request, job) = self.answered(wire)?;
        match (request, refusal) {
            (Request::Lookup, _) => {
                job.stage = Stage::Cutting;
                let region = job.piece().region;
                // An unknown region may yet be registered, and another stream may give a window.
                if refusal.is_none() && self.asked_on == wire.stream {
                    self.note_windowless(region);
                }
            }
            (_, Some(refusal)) => job.fail(refusal.into()),
            (Request::Work(bytes), None) if bytes != data.len() => return Err(LinkError::Unasked),
            (_, None) => job.collect(&mut wire.context.pool, data),
        }
        self.sweep(wire, ticket);
        Ok(())
    }

    fn note_windowless(&mut self, region: RegionHandle) {
        if self.windowless.len() == MAX_WINDOWLESS {
            self.windowless.clear();
        }
        self.windowless.insert(region);
    }

    pub(crate) fn handle_grant(
        &mut self,
        wire: &Wire<'_>,
        region: RegionHandle,
        access: Access,
        window: Window,
    ) -> Result<(), LinkError> {
        // Asking until one stream outlasts a lookup could take for ever. Pieces outlast streams.
        let next = if self.asked_on == wire.stream { Stage::Unasked } else { Stage::Cutting };
        match self.answered(wire)? {
            (_, Request::Lookup, job) if job.piece().region == region => job.stage = next,
            _ => return Err(LinkError::Unasked),
        }
        let stream = self.asked_on;
        self.windows.insert(region, Held { window, stream, access, transfers: 0, revoked: false });
        Ok(())
    }

    pub(crate) fn handle_revoke(&mut self, wire: &mut Wire<'_>, region: RegionHandle) {
        self.update_window(wire, region, |held| held.revoked = true);
    }

    /// Changes a window, and gives it back if that is due.
    fn update_window(
        &mut self,
        wire: &mut Wire<'_>,
        region: RegionHandle,
        change: impl FnOnce(&mut Held),
    ) {
        let Some(held) = self.windows.get_mut(&region) else { return };
        change(held);
        if held.revoked && held.transfers == 0 {
            self.windows.remove(&region);
            Record::Release(region).send(wire, &Bytes::new());
        }
    }

    /// The network has finished a transfer.
    pub(crate) fn handle_direct(
        &mut self,
        wire: &mut Wire<'_>,
        ticket: Ticket,
        result: Result<Bytes, RmaError>,
    ) {
        let Some(job) = self.jobs.get_mut(&ticket).filter(|job| job.stage == Stage::Direct) else {
            return;
        };
        job.stage = Stage::Issued;
        match result {
            Ok(data) => job.collect(&mut wire.context.pool, data),
            Err(error) => job.fail(error),
        }
        let region = job.piece().region;
        self.send_notice(wire, ticket);
        self.update_window(wire, region, |held| held.transfers -= 1);
        self.sweep(wire, ticket);
    }

    /// The network's own transfers do not outlive their stream.
    pub(crate) fn handle_lost_stream(&mut self, wire: &mut Wire<'_>) {
        self.windowless.clear();
        let direct = self.jobs.iter().filter(|(_, job)| job.stage == Stage::Direct);
        for ticket in direct.map(|(ticket, _)| *ticket).collect::<Vec<_>>() {
            let error = RmaError::Interrupted("the path to the peer was closed".into());
            self.handle_direct(wire, ticket, Err(error));
        }
    }

    /// Completes the job, if nothing more will happen to it.
    fn sweep(&mut self, wire: &mut Wire<'_>, ticket: Ticket) {
        let is_over = |job: &Job| job.stage == Stage::Issued && job.unanswered == 0;
        if self.jobs.get(&ticket).is_some_and(is_over)
            && let Some(job) = self.jobs.remove(&ticket)
        {
            self.waiting.pop_front_if(|first| *first == ticket);
            self.held_bytes -= job.weight;
            job.complete(wire);
        }
        wire.link.set_transferring(!self.jobs.is_empty());
        let has_room = self.jobs.len() <= MAX_JOBS / 2
            && self.held_bytes < wire.link.send_queue_bytes().div_ceil(2);
        if has_room && !wire.link.is_closing() && std::mem::take(&mut self.owes_writable) {
            wire.context.events.push(Event::Writable { connection: wire.connection });
        }
    }

    /// Gives up every transfer, because no more answers will come.
    pub(crate) fn interrupt(&mut self, wire: &mut Wire<'_>, why: &dyn ToString) {
        for mut job in std::mem::take(self).jobs.into_values() {
            job.fail(RmaError::Interrupted(why.to_string()));
            job.complete(wire);
        }
        wire.link.set_transferring(false);
    }
}
