//! The side whose memory is read and written.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrow_core::{Event, Message, RegionHandle};

use super::record::{COST_BYTES, Piece, Refusal};
use super::source::snapshot;
use super::{Record, Regions, RmaContext, UNANSWERED_BYTES};
use crate::frame::LinkError;
use crate::link::Unacknowledged;
use crate::network::{DirectAccess, DirectRequestId, RemoteKey, StreamId};

/// How long a peer has to give a window back, before it loses its connection.
const RELEASE_WITHIN: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Target {
    /// Why an earlier piece of the current transfer was refused.
    refusal: Option<Refusal>,
    withholds_notice: bool,
    answers: Unacknowledged,
    granted: BTreeMap<RegionHandle, Granted>,
    revoked: BTreeSet<(Instant, RegionHandle)>,
}

#[derive(Clone, Copy, Debug)]
struct Granted {
    window: RemoteKey,
    stream: StreamId,
    ticket: DirectRequestId,
    release_by: Option<Instant>,
}

impl Target {
    pub(crate) fn handle_piece(
        &mut self,
        cx: &mut RmaContext<'_>,
        regions: &Regions,
        piece: Piece,
        data: &[u8],
    ) -> Result<(), LinkError> {
        let result = match self.refusal.filter(|_| piece.position > 0) {
            Some(refusal) => Err(refusal),
            None => copy(cx, regions, piece, data),
        };
        self.refusal = result.as_ref().err().copied();
        self.withholds_notice = piece.announces && result.is_err();
        self.answer(cx, Record::Answer(self.refusal), &result.unwrap_or_default())
    }

    pub(crate) fn handle_notice(
        &mut self,
        cx: &mut RmaContext<'_>,
        message: Message,
    ) -> Result<(), LinkError> {
        if !std::mem::take(&mut self.withholds_notice) {
            cx.context.events.push(Event::Message { connection: cx.connection, message });
        }
        self.answer(cx, Record::Answer(None), &Bytes::new())
    }

    pub(crate) fn handle_lookup(
        &mut self,
        cx: &mut RmaContext<'_>,
        regions: &mut Regions,
        handle: RegionHandle,
    ) -> Result<(), LinkError> {
        if !self.granted.contains_key(&handle)
            && let (Some(direct), Some(stream)) = (&mut cx.direct, cx.stream)
        {
            let granted = regions.open_window(handle, cx.connection, |region, ticket| {
                let window = direct.expose(stream, region, ticket)?;
                Some((handle, Granted { window, stream, ticket, release_by: None }))
            });
            self.granted.extend(granted);
        }
        let grant =
            regions.get(handle).zip(self.granted.get_mut(&handle)).and_then(|(region, it)| {
                if let Some(stream) = cx.stream.filter(|stream| *stream != it.stream) {
                    it.window = cx.direct.as_mut()?.expose(stream, region, it.ticket)?;
                    it.stream = stream;
                }
                Some(Record::Grant(handle, region.access(), it.window))
            });
        let refusal = regions.get(handle).is_none().then_some(Refusal::UnknownRegion);
        self.answer(cx, grant.unwrap_or(Record::Answer(refusal)), &Bytes::new())
    }

    fn answer(
        &mut self,
        cx: &mut RmaContext<'_>,
        answer: Record,
        data: &Bytes,
    ) -> Result<(), LinkError> {
        answer.send(cx, data);
        self.answers.push(cx.link.queue_end(), COST_BYTES + data.len() as u64);
        self.answers.settle(cx.link.settled());
        // The frame of a request acknowledges the answers that made room for it.
        if self.answers.bytes() > 2 * UNANSWERED_BYTES {
            return Err(LinkError::CreditExceeded);
        }
        Ok(())
    }

    /// Asks for the window on a region back.
    pub(crate) fn revoke(&mut self, cx: &mut RmaContext<'_>, handle: RegionHandle) {
        let Some(granted) = self.granted.get_mut(&handle) else { return };
        if granted.release_by.is_none() {
            let due = *granted.release_by.insert(cx.context.now + RELEASE_WITHIN);
            self.revoked.insert((due, handle));
            Record::Revoke(handle).send(cx, &Bytes::new());
        }
    }

    /// When the peer will have kept a revoked window for too long.
    pub(crate) fn release_by(&self) -> Option<Instant> {
        self.revoked.first().map(|(due, _)| *due)
    }

    pub(crate) fn handle_release(
        &mut self,
        cx: &mut RmaContext<'_>,
        handle: RegionHandle,
    ) -> Result<(), LinkError> {
        let granted = self.granted.get(&handle).copied();
        let Some(Granted { ticket, release_by: Some(due), .. }) = granted else {
            return Err(LinkError::UnexpectedAnswer);
        };
        self.granted.remove(&handle);
        self.revoked.remove(&(due, handle));
        if let Some(direct) = &mut cx.direct {
            direct.withdraw(ticket);
        }
        Ok(())
    }

    /// The connection is over, and its streams are closed.
    pub(crate) fn end(self, direct: &mut dyn DirectAccess) {
        self.granted.values().for_each(|granted| direct.withdraw(granted.ticket));
    }
}

/// Does what `piece` asks, and returns what it read.
fn copy(
    cx: &mut RmaContext<'_>,
    regions: &Regions,
    piece: Piece,
    data: &[u8],
) -> Result<Bytes, Refusal> {
    let region = regions.get(piece.region).ok_or(Refusal::UnknownRegion)?;
    piece.check(region.access())?;
    let at = (piece.offset + piece.position) as usize;
    let copied = if piece.writes {
        region.write(at, data).map(|()| Bytes::new())
    } else {
        snapshot(&mut cx.context.pool, region, at, piece.read_bytes())
    };
    copied.map_err(|_| Refusal::OutOfBounds)
}
