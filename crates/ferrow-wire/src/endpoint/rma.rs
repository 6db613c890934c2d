//! Joins the two roles of RMA to their connections.

use std::io;

use bytes::Bytes;
use ferrow_core::{
    Class, ConnectionId, EndReason, Message, Region, RegionHandle, Rma, RmaError, Token, Transfer,
};

use super::StreamTransport;
use super::connection::{Connection, Phase};
use crate::frame::{LinkError, MessageKind};
use crate::link::Context;
use crate::network::{DirectRequestId, Network, StreamId};
use crate::rma::{Initiator, Record, Regions, RmaContext, Target};

/// A connection's RMA, from its first use on.
#[derive(Debug, Default)]
pub(super) struct RmaState {
    pub(super) initiator: Initiator,
    pub(super) target: Target,
}

impl Connection {
    /// Whether the link has taken in something that RMA must act on.
    #[inline]
    pub(super) fn has_rma_input(&mut self) -> bool {
        !self.link.controls().is_empty() || self.rma.is_some() && self.link.has_peer_ended()
    }

    pub(super) fn rma_parts<'a>(
        &'a mut self,
        id: ConnectionId,
        context: &'a mut Context,
        network: &'a mut impl Network,
    ) -> (&'a mut RmaState, RmaContext<'a>) {
        let is_direct = self.info.direct_rma && self.phase != Phase::Loopback;
        let direct = network.direct_access().filter(|_| is_direct);
        let stream = if let Phase::Attached(stream) = self.phase { Some(stream) } else { None };
        let cx = RmaContext { connection: id, link: &mut self.link, context, direct, stream };
        (self.rma.get_or_insert_default(), cx)
    }
}

impl RmaState {
    fn handle(
        &mut self,
        cx: &mut RmaContext<'_>,
        regions: &mut Regions,
        (kind, message): (MessageKind, Message),
    ) -> Result<(), LinkError> {
        let Self { initiator, target } = self;
        // What cannot be answered is not done. The initiator learns that from the end.
        let serves = cx.link.answers_requests();
        if kind == MessageKind::Notice {
            return if serves { target.handle_notice(cx, message) } else { Ok(()) };
        }
        if message.tag() != 0 {
            return Err(LinkError::Malformed);
        }
        let data = message.payload();
        match Record::decode(message.metadata(), data.len())? {
            Record::Piece(_) | Record::Lookup(_) if !serves => {}
            Record::Piece(piece) => target.handle_piece(cx, regions, piece, data)?,
            Record::Lookup(region) => target.handle_lookup(cx, regions, region)?,
            Record::Release(region) => target.handle_release(cx, region)?,
            Record::Answer(refusal) => initiator.handle_answer(cx, refusal, data.clone())?,
            Record::Grant(region, access, window) => {
                initiator.handle_grant(cx, region, access, window)?;
            }
            Record::Revoke(region) => initiator.handle_revoke(cx, region),
        }
        Ok(())
    }
}

impl<N: Network> StreamTransport<N> {
    /// Does `work` on the connection's RMA, and then issues whatever may go.
    pub(super) fn with_rma<T>(
        &mut self,
        id: ConnectionId,
        work: impl FnOnce(&mut RmaState, &mut RmaContext<'_>, &mut Regions) -> T,
    ) -> Option<T> {
        let connection = self.connections.get_mut(id)?;
        connection.busy = true;
        let (rma, mut cx) = connection.rma_parts(id, &mut self.context, &mut self.network);
        let result = work(rma, &mut cx, &mut self.regions);
        if cx.link.has_peer_ended() {
            rma.initiator.interrupt(&mut cx, &EndReason::PeerClosed);
        }
        rma.initiator.advance(&mut cx);
        self.mark_dirty(id);
        self.schedule_shrink();
        Some(result)
    }

    /// Acts on what the link has just taken in.
    #[cold]
    pub(super) fn handle_controls(&mut self, id: ConnectionId) {
        let handled = self.with_rma(id, |rma, cx, regions| {
            while let Some(control) = cx.link.controls().pop_front() {
                rma.handle(cx, regions, control)?;
            }
            Ok(())
        });
        if let Some(Err(error)) = handled {
            self.fail_link(id, error);
        }
    }

    pub(super) fn handle_transferred(
        &mut self,
        stream: StreamId,
        ticket: DirectRequestId,
        result: io::Result<Bytes>,
    ) {
        let Some(&id) = self.attached.get(&stream) else { return };
        let result = result.map_err(|cause| RmaError::Interrupted(cause.to_string()));
        self.with_rma(id, |rma, cx, _| rma.initiator.handle_direct(cx, ticket, result));
    }

    /// Completes the transfers of a connection that is over, and takes its windows away.
    pub(super) fn end_rma(&mut self, id: ConnectionId, ended: &mut Connection, reason: &EndReason) {
        if ended.rma.is_some() {
            let (rma, mut cx) = ended.rma_parts(id, &mut self.context, &mut self.network);
            rma.initiator.interrupt(&mut cx, reason);
            if let Some(direct) = cx.direct {
                std::mem::take(&mut rma.target).end(direct);
            }
        }
    }
}

impl<N: Network> Rma for StreamTransport<N> {
    fn register(&mut self, region: &Region) -> Result<(), RmaError> {
        self.regions.register(region)
    }

    fn deregister(&mut self, region: RegionHandle) -> Result<(), RmaError> {
        self.context.now = self.network.now();
        for id in self.regions.deregister(region, &mut self.context.events)? {
            self.with_rma(id, |rma, cx, _| rma.target.revoke(cx, region));
            self.arm_timer(id);
        }
        Ok(())
    }

    fn transfer(
        &mut self,
        connection: ConnectionId,
        transfer: &Transfer,
        token: Token,
    ) -> Result<(), RmaError> {
        let id = self.resolve(connection);
        let connection = self.connections.get(id).ok_or(RmaError::NotOpen)?;
        if connection.info.class == Class::Unreliable {
            return Err(RmaError::Unsupported);
        }
        let is_opening = matches!(connection.phase, Phase::Connecting | Phase::Requested);
        if is_opening || connection.link.is_closing() {
            return Err(RmaError::NotOpen);
        }
        self.with_rma(id, |rma, cx, _| rma.initiator.start(cx, transfer, token))
            .unwrap_or(Err(RmaError::NotOpen))
    }
}
