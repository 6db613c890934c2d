//! Rows on their way to one server, for a load and for a put alike.

use std::collections::VecDeque;
use std::ops::Range;

use crate::client::connection::{Exchange, unexpected_reply};
use crate::model::{Layout, Result, Stored};
use crate::protocol::row_stream::Runs;
use crate::protocol::{self, MAX_IDS, Operation, PUT_BYTES, PUT_WINDOW, Put, PutRows, Reply};

/// A load sends this many bytes of rows as they are, and buffers fewer until a put is full.
const UNBUFFERED_BYTES: usize = 64 << 10;
/// A local call that waits for its rows cuts them into this many puts, so that the server stores
/// one while the client stages the next.
const PIPELINE_PUTS: usize = 3;
/// Below this size one more put costs more than that overlap saves.
const MIN_PIPELINE_BYTES: usize = 48 << 10;

/// Rows of one layout that lie end to end.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub(super) layout: &'a Layout,
    pub(super) count: usize,
    /// There are none if the server assigns them.
    pub(super) ids: &'a [u64],
    pub(super) bytes: &'a [u8],
}

impl Rows<'_> {
    pub(super) fn slice(self, rows: Range<usize>) -> Self {
        let (ids, row_bytes) = (self.ids.get(rows.clone()), self.layout.row_bytes());
        let bytes = &self.bytes[rows.start * row_bytes..rows.end * row_bytes];
        Self { count: rows.len(), ids: ids.unwrap_or_default(), bytes, ..self }
    }
}

/// How many whole rows of `layout` one put holds. It is zero for a row that goes in pieces.
pub(super) fn rows_per_put(layout: &Layout) -> usize {
    PUT_BYTES.checked_div(layout.row_bytes()).map_or(MAX_IDS, |rows| rows.min(MAX_IDS))
}

/// Gathers small rows into puts and cuts long ones into pieces. A few puts travel at once.
#[derive(Debug, Default)]
pub(super) struct Upload {
    /// The layouts, ids and size of the rows of the next put.
    runs: Runs,
    ids: Vec<u64>,
    bytes: usize,
    /// Those of its bytes that a load has kept from earlier calls.
    buffer: Vec<u8>,
    /// The numbers of the puts whose replies have not been waited for.
    in_flight: VecDeque<u64>,
    stored: Stored,
}

impl Upload {
    /// Sends all of `rows`, straight from where they lie, for a caller that will wait for them.
    pub(super) fn start<'a>(
        exchange: &mut Exchange<'_>,
        rows: impl Iterator<Item = Rows<'a>> + Clone,
    ) -> Result<Self> {
        let total: usize = rows.clone().map(|rows| rows.bytes.len()).sum();
        let puts = if exchange.is_local() { total / MIN_PIPELINE_BYTES } else { 1 };
        let put_bytes =
            total.div_ceil(puts.clamp(1, PIPELINE_PUTS)).clamp(MIN_PIPELINE_BYTES, PUT_BYTES);
        let (mut upload, mut parts) = (Self::default(), Vec::new());
        for rows in rows.flat_map(|rows| chunks(rows, put_bytes)) {
            if upload.add(exchange, rows, &mut parts)? {
                parts.push(rows.bytes);
            }
            if upload.bytes >= put_bytes {
                upload.flush(exchange, &mut parts)?;
            }
        }
        upload.flush(exchange, &mut parts).map(|()| upload)
    }

    /// Adds rows of a load. Small ones are copied, and sent with a later call.
    pub(super) fn push(&mut self, exchange: &mut Exchange<'_>, rows: Rows<'_>) -> Result<()> {
        for rows in chunks(rows, PUT_BYTES) {
            match self.add(exchange, rows, &mut Vec::new())? {
                true if rows.bytes.len() < UNBUFFERED_BYTES => self.buffer.extend(rows.bytes),
                true => self.flush(exchange, &mut vec![rows.bytes])?,
                false => {}
            }
        }
        Ok(())
    }

    /// Sends the bytes from `offset` on of a row that no put holds whole.
    pub(super) fn push_piece(
        &mut self,
        exchange: &mut Exchange<'_>,
        row: Rows<'_>,
        offset: usize,
    ) -> Result<()> {
        self.flush(exchange, &mut Vec::new())?;
        let piece = PutRows::Piece { layout: row.layout.clone(), offset: offset as u64 };
        self.send(exchange, piece, protocol::pack_ids(row.ids), &[row.bytes])
    }

    /// Sends what is left, and waits for every reply.
    pub(super) fn finish(&mut self, exchange: &mut Exchange<'_>) -> Result<Stored> {
        self.flush(exchange, &mut Vec::new())?;
        self.wait_until(exchange, 0)?;
        Ok(std::mem::take(&mut self.stored))
    }

    /// Lists `rows` in the next put, whose bytes so far are the buffer and `parts`, and says that
    /// the caller is to add theirs. A row that no put holds is sent in pieces instead.
    fn add(
        &mut self,
        exchange: &mut Exchange<'_>,
        rows: Rows<'_>,
        parts: &mut Vec<&[u8]>,
    ) -> Result<bool> {
        if rows.count > self.runs.room() || self.bytes + rows.bytes.len() > PUT_BYTES {
            self.flush(exchange, parts)?;
        }
        if rows.bytes.len() > PUT_BYTES {
            for (offset, bytes) in (0..).step_by(PUT_BYTES).zip(rows.bytes.chunks(PUT_BYTES)) {
                self.push_piece(exchange, Rows { bytes, ..rows }, offset)?;
            }
            return Ok(false);
        }
        self.runs.push(Some(rows.layout.encoded()), rows.count);
        self.ids.extend_from_slice(rows.ids);
        self.bytes += rows.bytes.len();
        Ok(true)
    }

    /// Sends the next put, if it has any rows, and empties `parts`.
    fn flush(&mut self, exchange: &mut Exchange<'_>, parts: &mut Vec<&[u8]>) -> Result<()> {
        if self.runs.is_empty() {
            return Ok(());
        }
        let (rows, ids) = (PutRows::Whole(self.runs.take()), protocol::pack_ids(&self.ids));
        let mut buffer = std::mem::take(&mut self.buffer);
        let sent = self.send(exchange, rows, ids, &[&[&buffer[..]], &parts[..]].concat());
        buffer.clear();
        parts.clear();
        self.ids.clear();
        (self.buffer, self.bytes) = (buffer, 0);
        sent
    }

    fn send(
        &mut self,
        exchange: &mut Exchange<'_>,
        rows: PutRows,
        mut payload: Vec<u8>,
        parts: &[&[u8]],
    ) -> Result<()> {
        self.wait_until(exchange, PUT_WINDOW - 1)?;
        let staged = exchange.stage(parts)?;
        if staged.is_none() {
            payload.reserve_exact(parts.iter().map(|part| part.len()).sum());
            parts.iter().for_each(|part| payload.extend_from_slice(part));
        }
        self.in_flight.push_back(exchange.send(Operation::Put(Put { rows, staged }), payload)?);
        Ok(())
    }

    fn wait_until(&mut self, exchange: &mut Exchange<'_>, in_flight: usize) -> Result<()> {
        while self.in_flight.len() > in_flight {
            let oldest = self.in_flight.pop_front().unwrap_or_default();
            match exchange.receive_unless_skipped(oldest)? {
                Some(Reply::Stored(stored)) => self.stored.absorb(stored),
                Some(_) => return Err(unexpected_reply()),
                // Another caller skipped it, which happens only to a load. Its failure lasts.
                None => {}
            }
        }
        Ok(())
    }
}

/// Cuts `rows` into runs of about `bytes`, each of which is one row or fits in a put.
fn chunks(rows: Rows<'_>, bytes: usize) -> impl Iterator<Item = Rows<'_>> {
    let step = match rows.count {
        ..=1 => 1,
        _ => bytes.div_ceil(rows.layout.row_bytes().max(1)).min(rows_per_put(rows.layout)).max(1),
    };
    (0..rows.count).step_by(step).map(move |start| rows.slice(start..rows.count.min(start + step)))
}
