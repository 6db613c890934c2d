//! Rows on their way from a server.

use std::sync::atomic::Ordering::Relaxed;

use super::attachment::Attachment;
use super::landing::Landing;
use super::line::{Exchange, unexpected_reply};
use super::visitors::Visitor;
use crate::Error;
use crate::protocol::{self, Operation, Reply, Request};
use crate::row_stream::{Piece, Unpacker};

/// One fetch, which is given up if it is dropped before its last row.
pub(super) struct Incoming<'a> {
    exchange: Exchange<'a>,
    attachment: &'a Attachment,
    number: u64,
    /// Where the parts are, if they come by RMA.
    landing: Option<Landing>,
    unpacker: Unpacker,
    rows_left: usize,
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
    /// Asks for the rows of `ids`, of which there must be some.
    pub(super) fn request(
        mut exchange: Exchange<'a>,
        attachment: &'a Attachment,
        ids: &[u64],
    ) -> Result<Self, Error> {
        let region = exchange.region_for(ids.len(), attachment.row_bytes.load(Relaxed));
        let handle = region.as_ref().map(|region| region.handle().to_bytes());
        let request = attachment.request(handle.map_or(Operation::Fetch, Operation::FetchInto));
        let number = exchange.send(&request, protocol::pack_ids(ids).into())?;
        let (landing, unpacker) = (region.map(Landing::new), Unpacker::default());
        Ok(Self { exchange, attachment, number, landing, unpacker, rows_left: ids.len() })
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
        loop {
            self.wait()?;
            if self.visit_piece(id, visitor)? {
                self.rows_left -= 1;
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
            return match landing.next(&mut self.exchange, self.number)? {
                (Reply::Rows(runs), bytes) => self.unpacker.accept_elsewhere(runs, bytes),
                _ => Err(unexpected_reply()),
            };
        }
        match self.exchange.receive(self.number)? {
            (Reply::Rows(runs), message) => self.unpacker.accept(runs, message.payload().clone()),
            _ => Err(unexpected_reply()),
        }
    }
}

impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        if self.rows_left > 0 {
            self.exchange.notify(&Request::Cancel, self.number);
        }
        self.unpacker.row_bytes().inspect(|&it| self.attachment.row_bytes.store(it, Relaxed));
    }
}
