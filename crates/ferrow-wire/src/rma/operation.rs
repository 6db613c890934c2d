use bytes::{Bytes, BytesMut};
use ferrow_core::support::BufferPool;
use ferrow_core::{Direction, Event, Message, RmaError, Token, Transfer};

use super::RmaContext;
use super::record::{COST_BYTES, Piece};
use super::source::snapshot;
use crate::frame::PIECE_BYTES;
use crate::network::{DirectAccess, DirectRequestId, RemoteKey, StreamId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// It may go through a window.
    NeedsWindow,
    /// It waits to hear whether there is one.
    AwaitingWindow,
    /// It goes as pieces, of which some are left.
    Emulated,
    /// The network has it.
    Direct,
    /// Only answers remain.
    Issued,
}

/// One transfer, from its start to its completion.
#[derive(Debug)]
pub(super) struct Operation {
    pub(super) stage: Stage,
    /// How many of its requests have yet to be answered.
    pub(super) unanswered: usize,
    /// What it counts for against the connection's limit.
    pub(super) weight: u64,
    transfer: Transfer,
    token: Token,
    length: usize,
    /// How many bytes have been cut off as pieces, and how many parts that used up.
    position: usize,
    parts_cut: usize,
    result: Result<Collected, RmaError>,
}

/// What has been read so far.
#[derive(Debug)]
enum Collected {
    Whole(Bytes),
    Growing(BytesMut),
    /// This many bytes are in the caller's region.
    Landed(usize),
}

impl Operation {
    pub(super) fn new(transfer: &Transfer, token: Token, direct: bool) -> Result<Self, RmaError> {
        transfer.direction.check()?;
        let length = transfer.bytes();
        let parts = match &transfer.direction {
            Direction::Read(_) | Direction::ReadInto(..) | Direction::WriteFrom(..) => 1,
            Direction::Write(parts) => parts.len(),
        };
        for (what, count, limit) in
            [("bytes", length, Transfer::MAX_BYTES), ("parts", parts, Transfer::MAX_PARTS)]
        {
            if count > limit {
                let problem =
                    format!("the transfer has {count} {what}, where the limit is {limit}");
                return Err(RmaError::Limit(problem));
            }
        }
        let notice = transfer.notice.as_ref().map_or(0, Message::footprint);
        Ok(Self {
            stage: if direct && length > 0 { Stage::NeedsWindow } else { Stage::Emulated },
            unanswered: 0,
            weight: (length + notice) as u64 + parts as u64 * COST_BYTES,
            transfer: transfer.clone(),
            token,
            length,
            position: 0,
            parts_cut: 0,
            result: Ok(match transfer.direction {
                Direction::ReadInto(..) => Collected::Landed(0),
                _ => Collected::Whole(Bytes::new()),
            }),
        })
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.transfer.fenced
    }

    /// The request for the bytes that come next.
    pub(super) fn piece(&self) -> Piece {
        Piece {
            region: self.transfer.region,
            writes: matches!(
                self.transfer.direction,
                Direction::Write(_) | Direction::WriteFrom(..)
            ),
            offset: self.transfer.offset,
            length: self.length as u64,
            position: self.position as u64,
            announces: false,
        }
    }

    /// The next request, with its data.
    pub(super) fn next_piece(&mut self, pool: &mut BufferPool) -> (Piece, Bytes) {
        let (mut piece, mut data) = (self.piece(), Bytes::new());
        match &mut self.transfer.direction {
            Direction::Read(_) | Direction::ReadInto(..) => self.position += piece.read_bytes(),
            Direction::WriteFrom(local, range) => {
                let bytes = (self.length - self.position).min(PIECE_BYTES);
                data = snapshot(pool, local, range.start + self.position, bytes)
                    .expect("the range was checked at the start");
                self.position += bytes;
            }
            Direction::Write(parts) => {
                while data.is_empty()
                    && let Some(part) = parts.get_mut(self.parts_cut)
                {
                    data = part.split_to(part.len().min(PIECE_BYTES));
                    self.parts_cut += usize::from(part.is_empty());
                }
                self.position += data.len();
            }
        }
        if self.position == self.length {
            self.stage = Stage::Issued;
            piece.announces = self.transfer.notice.is_some();
        }
        (piece, data)
    }

    /// Gives the whole transfer to the network.
    pub(super) fn start_direct(
        &mut self,
        network: &mut dyn DirectAccess,
        stream: StreamId,
        window: RemoteKey,
        ticket: DirectRequestId,
    ) {
        let direction = match &mut self.transfer.direction {
            Direction::Write(parts) => Direction::Write(std::mem::take(parts)),
            other => other.clone(),
        };
        network.transfer(stream, window, self.transfer.offset, direction, ticket);
        self.stage = Stage::Direct;
    }

    pub(super) fn take_notice(&mut self) -> Option<Message> {
        self.transfer.notice.take()
    }

    /// Adds to what has been read.
    pub(super) fn collect(&mut self, pool: &mut BufferPool, data: Bytes) {
        let length = self.length;
        match &mut self.result {
            Err(_) => {}
            Ok(_) if data.is_empty() => {}
            Ok(Collected::Landed(landed)) => {
                if let Direction::ReadInto(local, range) = &self.transfer.direction
                    && let Err(error) = local.write(range.start + *landed, &data)
                {
                    return self.fail(error);
                }
                *landed += data.len();
            }
            Ok(Collected::Growing(buffer)) => buffer.extend_from_slice(&data),
            Ok(whole) if data.len() == length => *whole = Collected::Whole(data),
            Ok(first) => {
                let mut buffer = pool.reuse(length).unwrap_or_default();
                if buffer.capacity() < length && BufferPool::grow(&mut buffer, length).is_err() {
                    let problem = format!("there is no memory for a read of {length} bytes");
                    return self.fail(RmaError::Limit(problem));
                }
                buffer.extend_from_slice(&data);
                *first = Collected::Growing(buffer);
            }
        }
    }

    /// Issues nothing more. The first error stands.
    pub(super) fn fail(&mut self, error: RmaError) {
        (self.stage, self.transfer.notice) = (Stage::Issued, None);
        if self.result.is_ok() {
            self.result = Err(error);
        }
    }

    pub(super) fn complete(self, cx: &mut RmaContext<'_>) {
        let result = self.result.map(|collected| match collected {
            Collected::Whole(data) => data,
            Collected::Landed(_) => Bytes::new(),
            Collected::Growing(mut buffer) => {
                let data = buffer.split().freeze();
                cx.context.pool.give_back(buffer, self.length);
                data
            }
        });
        let (connection, token) = (cx.connection, self.token);
        cx.context.events.push(Event::Transferred { connection, token, result });
    }
}
