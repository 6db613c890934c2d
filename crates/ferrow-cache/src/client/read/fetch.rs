//! Rows on their way from a server.

use std::slice::Chunks;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::rma::RmaReceiver;
use super::sink::Sink;
use crate::client::connection::{Exchange, Handle, unexpected_reply};
use crate::model::{Error, Result};
use crate::protocol::row_stream::{IN_PLACE_BYTES, Piece, Unpacker};
use crate::protocol::{self, MAX_IDS, Operation, Reply, Request, Run};

/// The rows of some ids, which are given up if this is dropped before the last.
pub(super) struct Fetch<'a> {
    exchange: Exchange<'a>,
    handle: &'a Handle,
    /// The fetch that is being read, and the one that has been sent to follow it.
    current: Step,
    next: Option<Step>,
    /// The ids of later fetches.
    unasked: Chunks<'a, u64>,
    /// Where the parts are, if they come by RMA.
    rma: Option<RmaReceiver>,
    unpacker: Unpacker,
}

/// One request for some of the ids.
struct Step {
    number: u64,
    rows_left: usize,
}

impl Step {
    fn send(exchange: &mut Exchange<'_>, operation: Operation, ids: &[u64]) -> Result<Self> {
        let number = exchange.send(operation, protocol::pack_ids(ids))?;
        Ok(Self { number, rows_left: ids.len() })
    }
}

/// Why a row was not read.
pub(super) enum ReadError<E> {
    Server(Error),
    Sink(E),
}

impl<E> From<Error> for ReadError<E> {
    fn from(error: Error) -> Self {
        Self::Server(error)
    }
}

/// Asks one server for rows, and gives `sink` their pieces as they arrive.
pub(super) fn fetch<V: Sink>(handle: &Handle, ids: &[u64], sink: &mut V) -> Result<(), V::Error> {
    for ids in ids.chunks(MAX_IDS) {
        let read = handle.with_retry(|connection| {
            let mut fetch = Fetch::start(handle.exchange(connection)?, handle, ids, usize::MAX)?;
            // Up to here the sink has had nothing, so the fetch can be made again.
            fetch.wait()?;
            Ok(ids.iter().try_for_each(|&id| fetch.visit(id, sink)))
        });
        read?.map_err(|error| match error {
            ReadError::Server(error) => error.into(),
            ReadError::Sink(error) => error,
        })?;
    }
    Ok(())
}

impl<'a> Fetch<'a> {
    /// Asks for the rows of `ids`, of which there must be some, in fetches of about `step_bytes`.
    pub(super) fn start(
        mut exchange: Exchange<'a>,
        handle: &'a Handle,
        ids: &'a [u64],
        step_bytes: usize,
    ) -> Result<Self> {
        let row_bytes = handle.row_bytes.load(Relaxed);
        let region = exchange.region_for(ids.len(), row_bytes);
        // The slots of a region bound what is on its way already.
        let step_rows = step_bytes.checked_div(row_bytes).filter(|_| region.is_none());
        let mut unasked = ids.chunks(step_rows.unwrap_or(usize::MAX).max(1));
        let into = region.as_ref().map(|it| Operation::FetchInto(it.handle().to_bytes()));
        let first = unasked.next().unwrap_or_default();
        let current = Step::send(&mut exchange, into.unwrap_or(Operation::Fetch), first)?;
        let (rma, unpacker) = (region.map(RmaReceiver::new), Unpacker::default());
        let mut fetch = Self { exchange, handle, current, next: None, unasked, rma, unpacker };
        fetch.ask_ahead().map(|()| fetch)
    }

    #[inline]
    fn ask_ahead(&mut self) -> Result<()> {
        if let Some(ids) = self.unasked.next() {
            self.next = Some(Step::send(&mut self.exchange, Operation::Fetch, ids)?);
        }
        Ok(())
    }

    /// Waits until some of the next row is here.
    #[inline]
    pub(super) fn wait(&mut self) -> Result<()> {
        while !self.unpacker.has_piece()? {
            self.receive()?;
        }
        Ok(())
    }

    /// Shows `sink` the next row, piece by piece.
    #[inline]
    pub(super) fn visit<V: Sink>(
        &mut self,
        id: u64,
        sink: &mut V,
    ) -> Result<(), ReadError<V::Error>> {
        if self.next.is_none() {
            self.ask_ahead()?;
        }
        loop {
            let is_last = match self.receive_in_place(id, sink)? {
                Some(is_last) => is_last,
                None => self
                    .wait()
                    .map_err(ReadError::Server)
                    .and_then(|()| self.visit_piece(id, sink))?,
            };
            if is_last {
                self.current.rows_left -= 1;
                if self.current.rows_left == 0
                    && let Some(next) = self.next.take()
                {
                    self.current = next;
                }
                return Ok(());
            }
        }
    }

    /// Among long rows, receives the next part where the sink would copy it to. If the part is one
    /// piece, this says whether that was the row's last.
    #[inline]
    fn receive_in_place<V: Sink>(
        &mut self,
        id: u64,
        sink: &mut V,
    ) -> Result<Option<bool>, ReadError<V::Error>> {
        // A row has come before, so no reply to an earlier request will.
        let is_long = self.unpacker.row_bytes().is_some_and(|it| it >= IN_PLACE_BYTES);
        if !is_long || self.rma.is_some() || self.unpacker.has_piece()? {
            return Ok(None);
        }
        let Some(space) = sink.space() else { return Ok(None) };
        let (runs, bytes) = match self.exchange.receive_into(self.current.number, space)? {
            Some((Reply::Rows(runs), bytes)) => (runs, bytes),
            Some(_) => return Err(unexpected_reply().into()),
            None => return Ok(None),
        };
        if bytes == 0 || !matches!(runs[..], [] | [Run { rows: 1, layout: Some(_) }]) {
            self.unpacker.accept(runs, Bytes::copy_from_slice(&space[..bytes]))?;
            return Ok(None);
        }
        self.unpacker.accept_elsewhere(runs, bytes)?;
        let span = self.unpacker.has_piece()?.then(|| self.unpacker.span()).flatten();
        let (piece, _) = span.filter(|(_, at)| at.len() == bytes).ok_or_else(unexpected_reply)?;
        if !sink.fill(piece.layout, bytes, |_| true) {
            // It has room, so it refuses the layout.
            sink.piece(id, Some(piece)).map_err(ReadError::Sink)?;
        }
        Ok(Some(piece.is_last))
    }

    /// Says whether that was the row's last piece.
    #[inline]
    fn visit_piece<V: Sink>(&mut self, id: u64, sink: &mut V) -> Result<bool, ReadError<V::Error>> {
        let piece = match &mut self.rma {
            None => self.unpacker.piece(),
            Some(rma) => match self.unpacker.span() {
                Some((piece, at))
                    if sink.fill(piece.layout, at.len(), |out| rma.read(at.start, out)) =>
                {
                    return Ok(piece.is_last);
                }
                Some((piece, at)) => Some(Piece { bytes: rma.copy(at.start, at.len())?, ..piece }),
                None => None,
            },
        };
        sink.piece(id, piece).map_err(ReadError::Sink)?;
        Ok(piece.is_none_or(|piece| piece.is_last))
    }

    fn receive(&mut self) -> Result<()> {
        if let Some(rma) = &mut self.rma {
            return match rma.next(&mut self.exchange, self.current.number)? {
                (Reply::Rows(runs), bytes) => self.unpacker.accept_elsewhere(runs, bytes),
                _ => Err(unexpected_reply()),
            };
        }
        match self.exchange.receive(self.current.number)? {
            (Reply::Rows(runs), message) => self.unpacker.accept(runs, message.payload().clone()),
            _ => Err(unexpected_reply()),
        }
    }
}

impl Drop for Fetch<'_> {
    fn drop(&mut self) {
        if self.current.rows_left > 0 {
            let last = self.next.as_ref().unwrap_or(&self.current);
            self.exchange.notify(&Request::Cancel, last.number);
        }
        self.unpacker.row_bytes().inspect(|&it| self.handle.row_bytes.store(it, Relaxed));
    }
}
