//! Filling a cache whose ids the server assigns.

use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::Bytes;

use super::attachment::{Attachment, described, done};
use super::line::{Line, PARTING_TIMEOUT};
use super::upload::{Outlet, Upload, rows_per_put};
use crate::protocol::{Operation, PUT_BYTES, Reply};
use crate::{CacheInfo, Cookie, Error, Layout, Row, Schema};

/// Fills a new cache with the rows 0, 1, 2... in the order pushed, in constant memory.
///
/// The cache is whole or absent: it is removed if any call here fails, or if the loader is
/// dropped or its process dies before [`finish`](Self::finish). Rows are sent in the background
/// of later calls, so any call may report [`Error::Declined`], [`Error::SchemaMismatch`] or
/// [`Error::Dropped`]. A load does not outlive its connection.
#[must_use = "the cache is removed unless the loader is finished"]
pub struct Loader {
    attachment: Box<Attachment>,
    line: Arc<Line>,
    cookie: Cookie,
    upload: Upload,
    /// What was read last from a source.
    chunk: Vec<u8>,
    rows: u64,
    is_over: bool,
}

impl Loader {
    pub(super) fn new(attachment: Attachment, line: Arc<Line>, cookie: Cookie) -> Self {
        let (upload, chunk) = Default::default();
        Self { attachment: attachment.into(), line, cookie, upload, chunk, rows: 0, is_over: false }
    }

    /// How many rows this loader has pushed. Unless others have joined, it is the id of the next.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// What another client needs to [join](crate::Client::join_load) this load.
    pub fn cookie(&self) -> Cookie {
        self.cookie
    }

    /// As [`Cache::set_schema`](crate::Cache::set_schema).
    pub fn set_schema(&mut self, schema: &Schema) -> Result<(), Error> {
        self.or_abandon(|loader| {
            schema.check()?;
            done(loader.call(Operation::SetSchema(schema.clone()))?)
        })
    }

    /// Adds one row, from the bytes of each of its columns.
    ///
    /// # Errors
    /// [`Error::Invalid`] when `columns` are not of the sizes that `layout` says.
    pub fn push(&mut self, layout: &Layout, columns: &[&[u8]]) -> Result<(), Error> {
        let row = self.or_abandon(|_| Row::new(layout, columns))?;
        self.push_rows(layout, 1, row.bytes())
    }

    /// Adds `rows` rows of one layout, which lie end to end in `bytes`.
    ///
    /// # Errors
    /// [`Error::Invalid`] when `bytes` is not of the size that they take.
    pub fn push_rows(&mut self, layout: &Layout, rows: u64, bytes: &[u8]) -> Result<(), Error> {
        self.or_abandon(|loader| {
            layout.check_rows(rows, bytes)?;
            loader.send(|upload, outlet, _| upload.push(outlet, layout, (rows, &[]), bytes))?;
            loader.rows += rows;
            Ok(())
        })
    }

    /// Adds `rows` rows of one layout, and reads from `source` exactly the bytes that they take.
    ///
    /// # Errors
    /// [`Error::Source`] when it fails or ends early.
    pub fn push_from(
        &mut self,
        layout: &Layout,
        rows: u64,
        mut source: impl Read,
    ) -> Result<(), Error> {
        self.or_abandon(|loader| {
            let (row_bytes, mut left) = (layout.row_bytes(), rows);
            while left > 0 {
                let whole = left.min(rows_per_put(layout) as u64);
                if whole > 0 {
                    loader.read(&mut source, whole as usize * row_bytes, row_bytes)?;
                    loader.send(|upload, outlet, chunk| {
                        upload.push(outlet, layout, (whole, &[]), chunk)
                    })?;
                } else {
                    for offset in (0..row_bytes).step_by(PUT_BYTES) {
                        loader.read(&mut source, PUT_BYTES.min(row_bytes - offset), row_bytes)?;
                        loader.send(|upload, outlet, chunk| {
                            upload.push_piece(outlet, layout, &[], offset as u64, chunk)
                        })?;
                    }
                }
                loader.rows += whole.max(1);
                left -= whole.max(1);
            }
            Ok(())
        })
    }

    /// Waits until the server has every row, durably if the cache spills, and makes it readable.
    ///
    /// # Errors
    /// When the last rows could not be stored, or an earlier call had failed. While other loaders
    /// have not left it is [`Error::Invalid`], and the load goes on for the last of them to finish.
    pub fn finish(mut self) -> Result<CacheInfo, Error> {
        let info = self.or_abandon(|loader| described(loader.call(Operation::Finish)?))?;
        self.is_over = true;
        Ok(info)
    }

    /// Waits until the server has this loader's rows, and leaves the rest of the load to the other
    /// holders of its cookie. If none has joined, one must within the server's
    /// [patience](crate::ServerBuilder::join_patience), or the cache is removed.
    ///
    /// # Errors
    /// As for [`finish`](Self::finish).
    pub fn leave(mut self) -> Result<(), Error> {
        self.or_abandon(|loader| done(loader.call(Operation::Leave)?))?;
        self.is_over = true;
        Ok(())
    }

    fn send(
        &mut self,
        step: impl FnOnce(&mut Upload, &mut Outlet<'_, '_>, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let attachment = &*self.attachment;
        self.line.exchange(attachment.key(), |exchange| {
            step(&mut self.upload, &mut Outlet { attachment, exchange }, &self.chunk)
        })
    }

    /// Makes a request behind all the rows pushed so far.
    fn call(&mut self, operation: Operation) -> Result<Reply, Error> {
        self.send(|upload, outlet, _| upload.finish(outlet).map(drop))?;
        let request = self.attachment.request(operation);
        Ok(self.line.call(self.attachment.key(), &request, Bytes::new())?.0)
    }

    fn read(
        &mut self,
        source: &mut impl Read,
        bytes: usize,
        row_bytes: usize,
    ) -> Result<(), Error> {
        self.chunk.resize(bytes, 0);
        let mut progress = 0;
        let filled = fill(source, &mut self.chunk, &mut progress);
        filled.map_err(|cause| Error::Source {
            row: self.rows + (progress / row_bytes) as u64,
            cause,
        })
    }

    fn or_abandon<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.is_over {
            let key = self.attachment.key();
            return Err(Error::Invalid(format!("the load of {key} has already failed")));
        }
        step(self).inspect_err(|_| self.abandon())
    }

    fn abandon(&mut self) {
        if !std::mem::replace(&mut self.is_over, true)
            && self.attachment.notify(Operation::Close, PARTING_TIMEOUT)
        {
            self.line.drain();
        }
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader")
            .field("key", self.attachment.key())
            .field("rows", &self.rows)
            .finish()
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// Like `read_exact`, but adds to `progress` what it read, even if it then fails.
fn fill(source: &mut impl Read, mut space: &mut [u8], progress: &mut usize) -> io::Result<()> {
    while !space.is_empty() {
        match source.read(space) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(bytes) => {
                *progress += bytes;
                space = &mut space[bytes..];
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
