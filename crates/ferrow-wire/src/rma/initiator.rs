//! The side that starts transfers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use ferrow_core::{Access, Event, RegionHandle, RmaError, Token, Transfer};

use super::operation::{Operation, Stage};
use super::record::{COST_BYTES, Refusal};
use super::{Record, RmaContext, UNANSWERED_BYTES};
use crate::frame::{LinkError, MessageKind};
use crate::network::{DirectRequestId, RemoteKey, StreamId};

/// The most transfers under way on one connection.
const MAX_OPERATIONS: usize = 4096;
/// Past this many regions without a window, all are forgotten and asked about again.
const MAX_WINDOWLESS: usize = 4096;

#[derive(Debug, Default)]
pub(crate) struct Initiator {
    /// The transfers that have yet to complete, in the order in which they were started.
    operations: BTreeMap<DirectRequestId, Operation>,
    /// The operations that have something left to issue.
    waiting: VecDeque<DirectRequestId>,
    tickets: u64,
    held_bytes: u64,
    owes_writable: bool,
    /// Oldest first.
    unanswered: VecDeque<Unanswered>,
    unanswered_bytes: u64,
    windows: BTreeMap<RegionHandle, PeerWindow>,
    /// The regions for which the peer gave no window. A lookup holds up every later transfer.
    windowless: BTreeSet<RegionHandle>,
    /// The stream on which the latest lookup was made.
    asked_on: Option<StreamId>,
}

#[derive(Debug)]
struct Unanswered {
    ticket: DirectRequestId,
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
struct PeerWindow {
    window: RemoteKey,
    /// The only stream on which the window is good.
    stream: Option<StreamId>,
    access: Access,
    transfers: usize,
    revoked: bool,
}

impl Initiator {
    /// How many transfers have yet to complete.
    pub(crate) fn len(&self) -> u64 {
        self.operations.len() as u64
    }

    pub(crate) fn start(
        &mut self,
        cx: &mut RmaContext<'_>,
        transfer: &Transfer,
        token: Token,
    ) -> Result<(), RmaError> {
        if let Some(notice) = &transfer.notice {
            cx.link.check_notice(notice).map_err(RmaError::Notice)?;
        }
        let op = Operation::new(transfer, token, cx.direct.is_some())?;
        if self.operations.len() >= MAX_OPERATIONS || self.held_bytes >= cx.link.send_queue_bytes()
        {
            self.owes_writable = true;
            return Err(RmaError::Full);
        }
        self.tickets += 1;
        self.held_bytes += op.weight;
        self.operations.insert(DirectRequestId(self.tickets), op);
        self.waiting.push_back(DirectRequestId(self.tickets));
        cx.link.set_transferring(true);
        Ok(())
    }

    /// Issues what may go now.
    pub(crate) fn advance(&mut self, cx: &mut RmaContext<'_>) {
        while let Some(&ticket) = self.waiting.front()
            && self.unanswered_bytes < UNANSWERED_BYTES
        {
            let is_first = self.operations.keys().next() == Some(&ticket);
            let Some(op) = self.operations.get_mut(&ticket) else { return };
            match op.stage {
                _ if op.is_fenced() && !is_first => return,
                Stage::AwaitingWindow => return,
                Stage::NeedsWindow if cx.stream.is_none() => return,
                Stage::NeedsWindow => self.use_window(cx, ticket),
                Stage::Emulated => {
                    let (piece, data) = op.next_piece(&mut cx.context.pool);
                    let read = if piece.writes { 0 } else { piece.read_bytes() };
                    Record::Piece(piece).send(cx, &data);
                    self.expect(cx, ticket, Request::Work(read), read + data.len());
                    if piece.announces {
                        self.send_notice(cx, ticket);
                    }
                }
                Stage::Direct | Stage::Issued => {
                    self.waiting.pop_front();
                    self.finish_if_done(cx, ticket);
                }
            }
        }
    }

    fn use_window(&mut self, cx: &mut RmaContext<'_>, ticket: DirectRequestId) {
        let Some(op) = self.operations.get_mut(&ticket) else { return };
        let piece = op.piece();
        match (self.windows.get_mut(&piece.region), &mut cx.direct, cx.stream) {
            (Some(held), Some(direct), Some(stream))
                if !held.revoked
                    && held.stream == cx.stream
                    && piece.check(held.access).is_ok() =>
            {
                held.transfers += 1;
                op.start_direct(*direct, stream, held.window, ticket);
            }
            (Some(held), ..) if held.revoked || held.stream == cx.stream => {
                op.stage = Stage::Emulated;
            }
            _ if self.windowless.contains(&piece.region) => op.stage = Stage::Emulated,
            _ => {
                self.asked_on = cx.stream;
                op.stage = Stage::AwaitingWindow;
                Record::Lookup(piece.region).send(cx, &Bytes::new());
                self.expect(cx, ticket, Request::Lookup, 0);
            }
        }
    }

    fn send_notice(&mut self, cx: &mut RmaContext<'_>, ticket: DirectRequestId) {
        let Some(notice) = self.operations.get_mut(&ticket).and_then(Operation::take_notice) else {
            return;
        };
        let (tag, metadata, payload) = (notice.tag(), notice.metadata(), notice.payload());
        cx.link.send_control(cx.context, MessageKind::Notice, tag, metadata, payload);
        self.expect(cx, ticket, Request::Work(0), 0);
    }

    fn expect(
        &mut self,
        cx: &RmaContext<'_>,
        ticket: DirectRequestId,
        request: Request,
        data_bytes: usize,
    ) {
        let cost = COST_BYTES + data_bytes as u64;
        self.unanswered.push_back(Unanswered { ticket, request, cost, end: cx.link.queue_end() });
        self.unanswered_bytes += cost;
        self.operations.entry(ticket).and_modify(|op| op.unanswered += 1);
    }

    /// The oldest request, which has now been answered.
    fn answered(
        &mut self,
        cx: &RmaContext<'_>,
    ) -> Result<(DirectRequestId, Request, &mut Operation), LinkError> {
        // A peer that answered without acknowledging would make the link keep every request.
        let oldest = self.unanswered.pop_front_if(|oldest| oldest.end <= cx.link.settled());
        let Unanswered { ticket, request, cost, .. } = oldest.ok_or(LinkError::UnexpectedAnswer)?;
        self.unanswered_bytes -= cost;
        let op = self.operations.get_mut(&ticket).ok_or(LinkError::UnexpectedAnswer)?;
        op.unanswered -= 1;
        Ok((ticket, request, op))
    }

    pub(crate) fn handle_answer(
        &mut self,
        cx: &mut RmaContext<'_>,
        refusal: Option<Refusal>,
        data: Bytes,
    ) -> Result<(), LinkError> {
        let (ticket, request, op) = self.answered(cx)?;
        match (request, refusal) {
            (Request::Lookup, _) => {
                op.stage = Stage::Emulated;
                let region = op.piece().region;
                // An unknown region may yet be registered, and another stream may give a window.
                if refusal.is_none() && self.asked_on == cx.stream {
                    self.note_windowless(region);
                }
            }
            (_, Some(refusal)) => op.fail(refusal.into()),
            (Request::Work(bytes), None) if bytes != data.len() => {
                return Err(LinkError::UnexpectedAnswer);
            }
            (_, None) => op.collect(&mut cx.context.pool, data),
        }
        self.finish_if_done(cx, ticket);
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
        cx: &RmaContext<'_>,
        region: RegionHandle,
        access: Access,
        window: RemoteKey,
    ) -> Result<(), LinkError> {
        // Asking until one stream outlasts a lookup could take for ever. Pieces outlast streams.
        let next = if self.asked_on == cx.stream { Stage::NeedsWindow } else { Stage::Emulated };
        match self.answered(cx)? {
            (_, Request::Lookup, op) if op.piece().region == region => op.stage = next,
            _ => return Err(LinkError::UnexpectedAnswer),
        }
        let stream = self.asked_on;
        self.windows
            .insert(region, PeerWindow { window, stream, access, transfers: 0, revoked: false });
        Ok(())
    }

    pub(crate) fn handle_revoke(&mut self, cx: &mut RmaContext<'_>, region: RegionHandle) {
        self.update_window(cx, region, |held| held.revoked = true);
    }

    /// Changes a window, and gives it back if that is due.
    fn update_window(
        &mut self,
        cx: &mut RmaContext<'_>,
        region: RegionHandle,
        change: impl FnOnce(&mut PeerWindow),
    ) {
        let Some(held) = self.windows.get_mut(&region) else { return };
        change(held);
        if held.revoked && held.transfers == 0 {
            self.windows.remove(&region);
            Record::Release(region).send(cx, &Bytes::new());
        }
    }

    /// The network has finished a transfer.
    pub(crate) fn handle_direct(
        &mut self,
        cx: &mut RmaContext<'_>,
        ticket: DirectRequestId,
        result: Result<Bytes, RmaError>,
    ) {
        let Some(op) = self.operations.get_mut(&ticket).filter(|op| op.stage == Stage::Direct)
        else {
            return;
        };
        op.stage = Stage::Issued;
        match result {
            Ok(data) => op.collect(&mut cx.context.pool, data),
            Err(error) => op.fail(error),
        }
        let region = op.piece().region;
        self.send_notice(cx, ticket);
        self.update_window(cx, region, |held| held.transfers -= 1);
        self.finish_if_done(cx, ticket);
    }

    /// The network's own transfers do not outlive their stream.
    pub(crate) fn handle_lost_stream(&mut self, cx: &mut RmaContext<'_>) {
        self.windowless.clear();
        let direct = self.operations.iter().filter(|(_, op)| op.stage == Stage::Direct);
        for ticket in direct.map(|(ticket, _)| *ticket).collect::<Vec<_>>() {
            let error = RmaError::Interrupted("the path to the peer was closed".into());
            self.handle_direct(cx, ticket, Err(error));
        }
    }

    /// Completes the operation, if nothing more will happen to it.
    fn finish_if_done(&mut self, cx: &mut RmaContext<'_>, ticket: DirectRequestId) {
        let is_over = |op: &Operation| op.stage == Stage::Issued && op.unanswered == 0;
        if self.operations.get(&ticket).is_some_and(is_over)
            && let Some(op) = self.operations.remove(&ticket)
        {
            self.waiting.pop_front_if(|first| *first == ticket);
            self.held_bytes -= op.weight;
            op.complete(cx);
        }
        cx.link.set_transferring(!self.operations.is_empty());
        let has_room = self.operations.len() <= MAX_OPERATIONS / 2
            && self.held_bytes < cx.link.send_queue_bytes().div_ceil(2);
        if has_room && !cx.link.is_closing() && std::mem::take(&mut self.owes_writable) {
            cx.context.events.push(Event::Writable { connection: cx.connection });
        }
    }

    /// Gives up every transfer, because no more answers will come.
    pub(crate) fn interrupt(&mut self, cx: &mut RmaContext<'_>, why: &dyn ToString) {
        for mut op in std::mem::take(self).operations.into_values() {
            op.fail(RmaError::Interrupted(why.to_string()));
            op.complete(cx);
        }
        cx.link.set_transferring(false);
    }
}
