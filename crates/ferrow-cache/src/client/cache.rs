//! Reading a cache.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use ferrow_shm::IndexState;

use super::attachment::Attachment;
use super::batch::{Batch, OnlyRow};
use super::link::Link;
use crate::lookahead::Lookahead;
use crate::row_stream::Piece;
use crate::view::{Pinned, View};
use crate::{CacheInfo, Error, Row, RowRef};

/// An open cache. Give each thread a clone.
///
/// On the server's machine a read takes no lock and makes no system call, so it goes on working
/// after a fork, and after the server has died. Elsewhere it is a request. Once the cache has been
/// dropped, every read fails with [`Error::Dropped`].
#[derive(Clone)]
pub struct Cache {
    /// The shared memory, on the server's machine. It is unmapped before the server is told.
    view: Option<View>,
    attachment: Arc<Attachment>,
}

impl Cache {
    pub(super) fn attach(link: Arc<Link>, info: CacheInfo) -> Result<Self, Error> {
        let attachment = Arc::new(Attachment { link, info });
        let view = attachment.link.is_local.then(|| attachment.map()).transpose()?;
        Ok(Self { view, attachment })
    }

    /// The cache as it was when it was opened.
    pub fn info(&self) -> &CacheInfo {
        &self.attachment.info
    }

    /// Whether rows are read from shared memory.
    pub fn is_local(&self) -> bool {
        self.view.is_some()
    }

    /// One row. Locally, nothing is copied.
    ///
    /// # Errors
    /// [`Error::NoSuchRow`].
    pub fn get(&mut self, id: u64) -> Result<Row, Error> {
        if let Some(view) = self.live_view()? {
            let record = view.record(view.place(id))?.ok_or_else(|| self.no_such_row(id))?;
            let owner = SharedRow { bytes: record.pin(), _attachment: self.attachment.clone() };
            return Ok(Row { layout: view.layout_of(&record)?, bytes: Bytes::from_owner(owner) });
        }
        let mut batch = Batch::new();
        self.gather_batch(&[id], &mut batch)?;
        let layout = batch.get(0).ok_or_else(|| self.no_such_row(id))?.layout().clone();
        Ok(Row { layout, bytes: Bytes::from_owner(OnlyRow(batch)) })
    }

    /// Copies the rows into `out`, end to end, and returns how many bytes they took. This is the
    /// fastest way to read. Rows may differ in size, and ids may repeat.
    ///
    /// # Errors
    /// [`Error::NoSuchRow`], [`Error::BufferTooSmall`]. Some of `out` may have been written.
    pub fn gather(&mut self, ids: &[u64], out: &mut [u8]) -> Result<usize, Error> {
        let mut end = 0;
        let mut append = |id, bytes: Option<&[u8]>| {
            let bytes = bytes.ok_or_else(|| self.no_such_row(id))?;
            if let Some(space) = out.get_mut(end..end + bytes.len()) {
                space.copy_from_slice(bytes);
            }
            end += bytes.len();
            Ok::<_, Error>(())
        };
        if let Some(view) = self.live_view()? {
            for (&id, record) in ids.iter().zip(Lookahead::new(view, ids)) {
                append(id, record?.map(|record| record.bytes))?;
            }
        } else {
            self.attachment.fetch(ids, |id, piece| append(id, piece.map(|piece| piece.bytes)))?;
        }
        if end > out.len() {
            return Err(Error::BufferTooSmall { needed_bytes: end, buffer_bytes: out.len() });
        }
        Ok(end)
    }

    /// Replaces the contents of `batch` with copies of the rows and their layouts. An id that the
    /// cache lacks is marked there, and is no error.
    ///
    /// # Errors
    /// Only those of every read. The batch then holds the rows that came first.
    pub fn gather_batch(&mut self, ids: &[u64], batch: &mut Batch) -> Result<(), Error> {
        batch.clear();
        self.each_piece(ids, |_, piece| {
            batch.push(piece);
            Ok(())
        })
    }

    /// Shows `visit` each id and its row, in order. Locally nothing is copied; remotely one row is
    /// held at a time, and `visit` cannot use this cache's client.
    ///
    /// # Errors
    /// [`Error::NoSuchRow`], or the first error of `visit`.
    pub fn for_each<E: From<Error>>(
        &mut self,
        ids: &[u64],
        mut visit: impl FnMut(u64, RowRef<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut assembled = Batch::new();
        self.each_piece(ids, |id, piece| {
            let piece @ Piece { layout, bytes, .. } = piece.ok_or_else(|| self.no_such_row(id))?;
            let is_aligned = bytes.as_ptr().addr().is_multiple_of(layout.alignment());
            if piece.is_first && piece.is_last && is_aligned {
                return visit(id, RowRef { layout, bytes });
            }
            if piece.is_first {
                assembled.clear();
            }
            assembled.push(Some(piece));
            assembled.get(0).map_or(Ok(()), |row| visit(id, row))
        })
    }

    fn each_piece<E: From<Error>>(
        &self,
        ids: &[u64],
        mut visit: impl FnMut(u64, Option<Piece<'_>>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(view) = self.live_view()? else { return self.attachment.fetch(ids, visit) };
        ids.iter().zip(Lookahead::new(view, ids)).try_for_each(|(&id, record)| {
            let Some(record) = record? else { return visit(id, None) };
            let (layout, bytes) = (&view.layout_of(&record)?, record.bytes);
            visit(id, Some(Piece { layout, bytes, is_first: true, is_last: true }))
        })
    }

    /// The shared memory, or `None` for a remote cache.
    fn live_view(&self) -> Result<Option<&View>, Error> {
        match &self.view {
            Some(view) if view.index.state() == IndexState::Dropped => {
                Err(Error::Dropped { name: self.info().name.clone() })
            }
            view => Ok(view.as_ref()),
        }
    }

    #[cold]
    fn no_such_row(&self, id: u64) -> Error {
        Error::NoSuchRow { name: self.info().name.clone(), id }
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("info", self.info()).field("local", &self.is_local()).finish()
    }
}

/// A row in shared memory, which counts against the server's budget while it is held.
struct SharedRow {
    bytes: Pinned,
    _attachment: Arc<Attachment>,
}

impl AsRef<[u8]> for SharedRow {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}
