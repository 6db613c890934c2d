//! Rows on their way from a server.

use super::attachment::Attachment;
use super::line::{Exchange, unexpected_reply};
use super::visitors::Visitor;
use crate::Error;
use crate::protocol::{self, Operation, Reply};
use crate::row_stream::Unpacker;

/// One fetch, which is given up if it is dropped before its last row.
pub(super) struct Incoming<'a> {
    exchange: Exchange<'a>,
    number: u64,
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
        attachment: &Attachment,
        ids: &[u64],
    ) -> Result<Self, Error> {
        let request = attachment.request(Operation::Fetch);
        let number = exchange.send(&request, protocol::pack_ids(ids).into())?;
        Ok(Self { exchange, number, unpacker: Unpacker::default(), rows_left: ids.len() })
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
            let piece = self.unpacker.piece();
            let is_last = piece.is_none_or(|piece| piece.is_last);
            visitor.piece(id, piece).map_err(Fault::Visitor)?;
            if is_last {
                self.rows_left -= 1;
                return match self.rows_left == 0 && self.unpacker.has_piece()? {
                    true => Err(unexpected_reply().into()),
                    false => Ok(()),
                };
            }
        }
    }

    fn receive(&mut self) -> Result<(), Error> {
        match self.exchange.receive(self.number)? {
            (Reply::Rows(runs), message) => self.unpacker.accept(runs, message.payload().clone()),
            _ => Err(unexpected_reply()),
        }
    }
}

impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        if self.rows_left > 0 {
            self.exchange.cancel(self.number);
        }
    }
}
