//! Rows on their way from a server.

use std::slice::Chunks;
use std::sync::atomic::Ordering::Relaxed;

use super::attachment::Attachment;
use super::landing::Landing;
use super::line::{Exchange, unexpected_reply};
use super::visitors::Visitor;
use crate::Error;
use crate::protocol::row_stream::{Piece, Unpacker};
use crate::protocol::{self, Operation, Reply, Request};

/// The rows of some ids, which are given up if this is dropped before the last.
pub(super) struct Incoming<'a> {
    exchange: Exchange<'a>,
    attachment: &'a Attachment,
    /// The fetch that is being read, and the one that has been sent to follow it.
    current: Step,
    next: Option<Step>,
    /// The ids of later fetches.
    unasked: Chunks<'a, u64>,
    /// Where the parts are, if they come by RMA.
    landing: Option<Landing>,
    unpacker: Unpacker,
}

struct Step {
    number: u64,
    rows_left: usize,
}

impl Step {
    fn send(exchange: &mut Exchange<'_>, request: &Request, ids: &[u64]) -> Result<Self, Error> {
        let number = exchange.send(request, protocol::pack_ids(ids).into())?;
        Ok(Self { number, rows_left: ids.len() })
    }
}

/// Whose fault it is that a row was not visited.
pub(super) enum Fault<E> {
    Server(Error),
    Visitor(E),
}

impl<E> From<Error> for Fault<E> {
    fn from(error: Error) -> Self {
        Self::Server(error)
    }
}

impl<E: From<Error>> Fault<E> {
    pub(super) fn into_error(self) -> E {
        match self {
            Self::Server(error) => error.into(),
            Self::Visitor(error) => error,
        }
    }
}

impl<'a> Incoming<'a> {
    /// Asks for the rows of `ids`, of which there must be some, in fetches of about `step_bytes`.
    pub(super) fn request(
        mut exchange: Exchange<'a>,
        attachment: &'a Attachment,
        ids: &'a [u64],
        step_bytes: usize,
    ) -> Result<Self, Error> {
        let row_bytes = attachment.row_bytes.load(Relaxed);
        let region = exchange.region_for(ids.len(), row_bytes);
        // The slots of a region bound what is on its way already.
        let step_rows = step_bytes.checked_div(row_bytes).filter(|_| region.is_none());
        let mut unasked = ids.chunks(step_rows.unwrap_or(usize::MAX).max(1));
        let handle = region.as_ref().map(|region| region.handle().to_bytes());
        let request = attachment.request(handle.map_or(Operation::Fetch, Operation::FetchInto));
        let current = Step::send(&mut exchange, &request, unasked.next().unwrap_or_default())?;
        let (landing, unpacker) = (region.map(Landing::new), Unpacker::default());
        let mut incoming =
            Self { exchange, attachment, current, next: None, unasked, landing, unpacker };
        incoming.ask_ahead().map(|()| incoming)
    }

    #[inline]
    fn ask_ahead(&mut self) -> Result<(), Error> {
        if let Some(ids) = self.unasked.next() {
            let request = self.attachment.request(Operation::Fetch);
            self.next = Some(Step::send(&mut self.exchange, &request, ids)?);
        }
        Ok(())
    }

    /// Waits until some of the next row is here.
    #[inline]
    pub(super) fn wait(&mut self) -> Result<(), Error> {
        while !self.unpacker.has_piece()? {
            self.receive()?;
        }
        Ok(())
    }

    /// Shows `visitor` the next row, piece by piece.
    #[inline]
    pub(super) fn visit<V: Visitor>(
        &mut self,
        id: u64,
        visitor: &mut V,
    ) -> Result<(), Fault<V::Error>> {
        if self.next.is_none() {
            self.ask_ahead()?;
        }
        loop {
            self.wait()?;
            if self.visit_piece(id, visitor)? {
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

    /// Says whether that was the row's last piece.
    #[inline]
    fn visit_piece<V: Visitor>(
        &mut self,
        id: u64,
        visitor: &mut V,
    ) -> Result<bool, Fault<V::Error>> {
        let piece = match &mut self.landing {
            None => self.unpacker.piece(),
            Some(landing) => match self.unpacker.span() {
                Some((piece, at))
                    if visitor.fill(piece.layout, at.len(), |out| landing.read(at.start, out)) =>
                {
                    return Ok(piece.is_last);
                }
                Some((piece, at)) => {
                    Some(Piece { bytes: landing.copy(at.start, at.len())?, ..piece })
                }
                None => None,
            },
        };
        visitor.piece(id, piece).map_err(Fault::Visitor)?;
        Ok(piece.is_none_or(|piece| piece.is_last))
    }

    fn receive(&mut self) -> Result<(), Error> {
        if let Some(landing) = &mut self.landing {
            return match landing.next(&mut self.exchange, self.current.number)? {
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

impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        if self.current.rows_left > 0 {
            self.exchange
                .notify(&Request::Cancel, self.next.as_ref().unwrap_or(&self.current).number);
        }
        self.unpacker.row_bytes().inspect(|&it| self.attachment.row_bytes.store(it, Relaxed));
    }
}
