//! What the different ways of reading do with each row, wherever it comes from.

use std::sync::Arc;

use bytes::Bytes;
use ferrow_core::support::copy;
use ferrow_shm::PrivateBytes;

use super::batch::Batch;
use crate::client::connection::{Handle, is_interruption};
use crate::format::sequence::Sequence;
use crate::format::view::{Record, View};
use crate::model::{Error, Key, Layout, Missing, Rejection, Result, Row, RowRef};
use crate::protocol::Operation;
use crate::protocol::row_stream::Piece;

/// A private row is mapped from this size on. Below it a copy costs less.
const MAPPED_BYTES: usize = 64 << 10;

/// The cache that a row in shared memory is of.
pub(super) type Origin<'a> = (&'a Arc<Handle>, &'a View);

/// Takes the rows of a read, in order.
pub(super) trait Sink {
    type Error: From<Error>;
    /// Otherwise a miss is an error.
    const TAKES_MISSES: bool;

    /// Takes a row or a piece of one, or `None` for a miss, which may cut a row short.
    fn piece(&mut self, id: u64, piece: Option<Piece<'_>>) -> Result<(), Self::Error>;

    /// Takes a row in shared memory.
    #[inline]
    fn record(
        &mut self,
        id: u64,
        (_, view): Origin<'_>,
        record: Record<'_>,
    ) -> Result<(), Self::Error> {
        let layout = &*view.layout_of(&record)?;
        self.piece(id, Some(RowRef { layout, bytes: record.bytes }.into()))
    }

    /// May take the rows of the first few `ids` from shared memory together. Says how many.
    fn take_first(&mut self, _view: &View, _sequence: &Sequence, _ids: &[u64]) -> usize {
        0
    }

    /// May have `read` put the next bytes of a row straight where they go. Says whether it did.
    fn fill(&mut self, _: &Layout, _bytes: usize, _read: impl FnOnce(&mut [u8]) -> bool) -> bool {
        false
    }

    /// The memory that [`fill`](Self::fill) would use next, if it has any.
    fn space(&mut self) -> Option<&mut [u8]> {
        None
    }
}

#[cold]
pub(super) fn no_such_row(key: &Key, id: u64) -> Error {
    Missing::Row(key.clone(), id).into()
}

/// Copies rows end to end, and goes on counting when they no longer fit.
pub(super) struct BufferSink<'a> {
    pub(super) key: &'a Key,
    /// What every row must have, if anything.
    pub(super) layout: Option<&'a Layout>,
    pub(super) out: &'a mut [u8],
    pub(super) end: usize,
}

impl BufferSink<'_> {
    #[inline]
    fn takes(&self, layout: &Layout) -> bool {
        self.layout.is_none_or(|due| due == layout)
    }

    #[inline]
    fn append(&mut self, bytes: &[u8]) {
        if let Some(space) = self.out.get_mut(self.end..self.end + bytes.len()) {
            copy(space, bytes);
        }
        self.end += bytes.len();
    }

    #[cold]
    fn other_layout(&self, id: u64, layout: &Layout) -> Error {
        Rejection::Layout(id, layout.clone()).about(self.key)
    }
}

impl Sink for BufferSink<'_> {
    type Error = Error;
    const TAKES_MISSES: bool = false;

    #[inline]
    fn piece(&mut self, id: u64, piece: Option<Piece<'_>>) -> Result<()> {
        let Piece { layout, bytes, .. } = piece.ok_or_else(|| no_such_row(self.key, id))?;
        if !self.takes(layout) {
            return Err(self.other_layout(id, layout));
        }
        self.append(bytes);
        Ok(())
    }

    fn take_first(&mut self, view: &View, sequence: &Sequence, ids: &[u64]) -> usize {
        let Some(common) = view.common.as_ref().filter(|common| self.takes(common)) else {
            return 0;
        };
        let out = self.out.get_mut(self.end..).unwrap_or_default();
        let rows = sequence.gather(view, ids, common.row_bytes(), out);
        self.end += rows * common.row_bytes();
        rows
    }

    /// Unlike the default, this decodes no layout that nobody looks at.
    #[inline]
    fn record(&mut self, id: u64, (_, view): Origin<'_>, record: Record<'_>) -> Result<()> {
        if self.layout.is_some_and(|due| due.encoded() != record.encoded_layout) {
            return Err(self.other_layout(id, &*view.layout_of(&record)?));
        }
        self.append(record.bytes);
        Ok(())
    }

    #[inline]
    fn fill(
        &mut self,
        layout: &Layout,
        bytes: usize,
        read: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        let is_filled =
            self.takes(layout) && self.out.get_mut(self.end..self.end + bytes).is_some_and(read);
        self.end += if is_filled { bytes } else { 0 };
        is_filled
    }

    fn space(&mut self) -> Option<&mut [u8]> {
        self.out.get_mut(self.end..)
    }
}

impl Sink for Batch {
    type Error = Error;
    const TAKES_MISSES: bool = true;

    fn piece(&mut self, _: u64, piece: Option<Piece<'_>>) -> Result<()> {
        self.push(piece);
        Ok(())
    }
}

/// Shows a function each row whole and aligned, or `None` for a miss.
pub(super) struct CallbackSink<F> {
    pub(super) visit: F,
    pub(super) assembled: Batch,
}

impl<E: From<Error>, F: FnMut(u64, Option<RowRef<'_>>) -> Result<(), E>> Sink for CallbackSink<F> {
    type Error = E;
    const TAKES_MISSES: bool = false;

    #[inline]
    fn piece(&mut self, id: u64, piece: Option<Piece<'_>>) -> Result<(), E> {
        let Some(piece @ Piece { layout, bytes, .. }) = piece else {
            return (self.visit)(id, None);
        };
        let is_aligned = bytes.as_ptr().addr().is_multiple_of(layout.alignment());
        if piece.is_first && piece.is_last && is_aligned {
            return (self.visit)(id, Some(RowRef { layout, bytes }));
        }
        if piece.is_first {
            self.assembled.clear();
        }
        self.assembled.push(Some(piece));
        self.assembled.get(0).map_or(Ok(()), |row| (self.visit)(id, Some(row)))
    }

    /// Such a row is whole and aligned already.
    #[inline(always)]
    fn record(&mut self, id: u64, (_, view): Origin<'_>, record: Record<'_>) -> Result<(), E> {
        (self.visit)(id, Some(RowRef { layout: &*view.layout_of(&record)?, bytes: record.bytes }))
    }
}

/// Collects rows to keep. Those in shared memory stay there.
pub(super) struct RowSink {
    pub(super) rows: Vec<Option<Row>>,
    pub(super) assembled: Batch,
    /// Whether a write to a row's bytes must reach no other read.
    pub(super) is_private: bool,
}

impl Sink for RowSink {
    type Error = Error;
    const TAKES_MISSES: bool = true;

    fn piece(&mut self, _: u64, piece: Option<Piece<'_>>) -> Result<()> {
        self.assembled.push(piece);
        if !self.assembled.is_empty() {
            let batch = std::mem::take(&mut self.assembled);
            let layout = batch.get(0).map(|row| row.layout().clone());
            let bytes = Bytes::from_owner(OnlyRow(batch));
            self.rows.push(layout.map(|layout| Row { layout, bytes }));
        }
        Ok(())
    }

    fn record(&mut self, id: u64, (handle, view): Origin<'_>, record: Record<'_>) -> Result<()> {
        let (layout, _handle) = (view.layout_of(&record)?.into_owned(), handle.clone());
        let bytes = if !self.is_private {
            Bytes::from_owner(SharedRow { bytes: record.pin(), _handle })
        } else if let Some(bytes) = map_private(handle, view, record)? {
            Bytes::from_owner(SharedRow { bytes, _handle })
        } else {
            return self.piece(id, Some(RowRef { layout: &layout, bytes: record.bytes }.into()));
        };
        self.rows.push(Some(Row { layout, bytes }));
        Ok(())
    }
}

/// It is `None` if the row is to be copied instead, as when its server has gone.
fn map_private(handle: &Handle, view: &View, record: Record<'_>) -> Result<Option<PrivateBytes>> {
    let mut interruption = None;
    let descriptor = |number| match handle.call(Operation::Segment(number)) {
        Ok((_, reply)) => reply.descriptors().first()?.try_clone().ok(),
        Err(error) => {
            interruption = Some(error).filter(is_interruption);
            None
        }
    };
    let is_large = record.bytes.len() >= MAPPED_BYTES;
    let mapped = if is_large { record.map_private(view, descriptor) } else { None };
    interruption.map_or(Ok(mapped), Err)
}

/// A batch that stands for the bytes of its only row.
struct OnlyRow(Batch);

impl AsRef<[u8]> for OnlyRow {
    fn as_ref(&self) -> &[u8] {
        self.0.get(0).map_or(&[], RowRef::bytes)
    }
}

/// A row in shared memory, which counts against the server's budget while it is held.
struct SharedRow<B> {
    bytes: B,
    _handle: Arc<Handle>,
}

impl<B: AsRef<[u8]>> AsRef<[u8]> for SharedRow<B> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}
