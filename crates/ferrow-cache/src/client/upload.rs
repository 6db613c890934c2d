//! Rows on their way to the server, for a load and for a put alike.

use std::collections::VecDeque;

use super::attachment::Attachment;
use super::line::{Exchange, unexpected_reply};
use crate::protocol::row_stream::Runs;
use crate::protocol::{self, MAX_IDS, Operation, PUT_BYTES, PUT_WINDOW, Put, PutRows, Reply, Run};
use crate::{Error, Layout, Stored};

/// From this size on, rows that lie together are sent from where they lie.
const DIRECT_BYTES: usize = 64 << 10;

/// Gathers small rows into puts and cuts long ones into pieces. A few puts travel at once.
#[derive(Debug, Default)]
pub(super) struct Upload {
    runs: Runs,
    ids: Vec<u64>,
    bytes: Vec<u8>,
    /// The numbers of the puts whose replies have not been waited for.
    in_flight: VecDeque<u64>,
    stored: Stored,
}

/// Where puts go.
pub(super) struct Outlet<'a, 'b> {
    pub(super) attachment: &'a Attachment,
    pub(super) exchange: &'a mut Exchange<'b>,
}

impl Outlet<'_, '_> {
    /// Sends a request about `ids`, and returns its number.
    pub(super) fn send(&mut self, operation: Operation, ids: &[u64]) -> Result<u64, Error> {
        self.exchange.send(&self.attachment.request(operation), protocol::pack_ids(ids).into())
    }
}

/// How many whole rows of `layout` one put holds. It is zero for a row that goes in pieces.
pub(super) fn rows_per_put(layout: &Layout) -> usize {
    PUT_BYTES.checked_div(layout.row_bytes()).map_or(MAX_IDS, |rows| rows.min(MAX_IDS))
}

impl Upload {
    /// Adds `rows` rows, which lie end to end in `bytes`. They have no `ids` if the server assigns them.
    pub(super) fn push(
        &mut self,
        outlet: &mut Outlet<'_, '_>,
        layout: &Layout,
        (mut rows, mut ids): (u64, &[u64]),
        mut bytes: &[u8],
    ) -> Result<(), Error> {
        while rows > 0 {
            let count = rows.min(rows_per_put(layout).max(1) as u64) as usize;
            let (these_ids, these);
            (these_ids, ids) = ids.split_at(count.min(ids.len()));
            (these, bytes) = bytes.split_at(count * layout.row_bytes());
            rows -= count as u64;
            if these.len() > PUT_BYTES {
                for (offset, piece) in (0..).step_by(PUT_BYTES).zip(these.chunks(PUT_BYTES)) {
                    self.push_piece(outlet, layout, these_ids, offset, piece)?;
                }
            } else if these.len() >= DIRECT_BYTES {
                self.send_gathered(outlet)?;
                let run = Run { rows: count as u32, layout: Some(layout.encoded().into()) };
                self.send(outlet, PutRows::Whole(vec![run]), these_ids, these)?;
            } else {
                self.gather(outlet, layout, (count, these_ids), these)?;
            }
        }
        Ok(())
    }

    /// Adds those at `positions`, of the rows of `ids` that lie end to end in `bytes`.
    pub(super) fn push_some(
        &mut self,
        outlet: &mut Outlet<'_, '_>,
        layout: &Layout,
        (ids, bytes): (&[u64], &[u8]),
        positions: &[usize],
    ) -> Result<(), Error> {
        positions.chunk_by(|position, next| position + 1 == *next).try_for_each(|run| {
            let bytes = &bytes[run[0] * layout.row_bytes()..][..run.len() * layout.row_bytes()];
            self.push(outlet, layout, (run.len() as u64, &ids[run[0]..][..run.len()]), bytes)
        })
    }

    /// Adds the bytes from `offset` on of a row that no put holds whole.
    pub(super) fn push_piece(
        &mut self,
        outlet: &mut Outlet<'_, '_>,
        layout: &Layout,
        id: &[u64],
        offset: u64,
        piece: &[u8],
    ) -> Result<(), Error> {
        self.send_gathered(outlet)?;
        self.send(outlet, PutRows::Piece { layout: layout.clone(), offset }, id, piece)
    }

    /// Sends what is left, and waits for every reply.
    pub(super) fn finish(&mut self, outlet: &mut Outlet<'_, '_>) -> Result<Stored, Error> {
        self.send_gathered(outlet)?;
        self.wait_until(outlet, 0)?;
        Ok(std::mem::take(&mut self.stored))
    }

    fn gather(
        &mut self,
        outlet: &mut Outlet<'_, '_>,
        layout: &Layout,
        (rows, ids): (usize, &[u64]),
        bytes: &[u8],
    ) -> Result<(), Error> {
        if rows > self.runs.room() || self.bytes.len() + bytes.len() > PUT_BYTES {
            self.send_gathered(outlet)?;
        }
        self.runs.push(Some(layout.encoded()), rows);
        self.ids.extend_from_slice(ids);
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    pub(super) fn send_gathered(&mut self, outlet: &mut Outlet<'_, '_>) -> Result<(), Error> {
        if self.runs.is_empty() {
            return Ok(());
        }
        let (runs, ids) = (self.runs.take(), std::mem::take(&mut self.ids));
        let mut bytes = std::mem::take(&mut self.bytes);
        let sent = self.send(outlet, PutRows::Whole(runs), &ids, &bytes);
        bytes.clear();
        self.bytes = bytes;
        sent
    }

    fn send(
        &mut self,
        outlet: &mut Outlet<'_, '_>,
        rows: PutRows,
        ids: &[u64],
        bytes: &[u8],
    ) -> Result<(), Error> {
        self.wait_until(outlet, PUT_WINDOW - 1)?;
        let staged = outlet.exchange.stage(bytes)?;
        let mut payload = protocol::pack_ids(ids);
        if staged.is_none() {
            payload.extend_from_slice(bytes);
        }
        let request = outlet.attachment.request(Operation::Put(Put { rows, staged }));
        self.in_flight.push_back(outlet.exchange.send(&request, payload.into())?);
        Ok(())
    }

    fn wait_until(&mut self, outlet: &mut Outlet<'_, '_>, in_flight: usize) -> Result<(), Error> {
        while self.in_flight.len() > in_flight {
            let oldest = self.in_flight.pop_front().unwrap_or_default();
            match outlet.exchange.catch_up(oldest)? {
                Some(Reply::Stored(stored)) => self.stored.absorb(stored),
                Some(_) => return Err(unexpected_reply()),
                // Another caller passed it over, which happens only to a load. Its failure lasts.
                None => {}
            }
        }
        Ok(())
    }
}
