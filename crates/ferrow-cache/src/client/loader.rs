//! Filling a cache whose ids the server assigns.

use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::Bytes;

use super::attachment::{Attached, Attachment, described, done};
use super::line::{Line, PARTING_TIMEOUT, unexpected_reply};
use super::pool::{Owners, Pool, in_parallel, merge};
use super::upload::{Outlet, Upload, rows_per_put};
use crate::protocol::{MAX_IDS, Operation, PUT_BYTES, Reply, Scope};
use crate::{CacheInfo, Cookie, Error, Key, Layout, Row, Schema};

/// Fills a new cache with the rows 0, 1, 2... in the order pushed, in constant memory.
///
/// The cache is whole or absent: it is removed if any call here fails, or if the loader is
/// dropped or its process dies before [`finish`](Self::finish). Rows are sent in the background
/// of later calls, so any call may report [`Error::Declined`], [`Error::SchemaMismatch`] or
/// [`Error::Dropped`]. A load does not outlive its connection, or in a pool any one of them.
#[must_use = "the cache is removed unless the loader is finished"]
pub struct Loader {
    /// One for each server.
    lanes: Vec<Lane>,
    spread: Option<Spread>,
    cookie: Cookie,
    /// The memory for what is read from a source.
    chunk: Vec<u8>,
    rows: u64,
    is_over: bool,
}

struct Lane {
    attachment: Attachment,
    line: Arc<Line>,
    upload: Upload,
}

impl Lane {
    fn send(
        &mut self,
        step: impl FnOnce(&mut Upload, &mut Outlet<'_, '_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { attachment, line, upload } = self;
        step(upload, &mut Outlet { attachment, exchange: &mut line.exchange(attachment.key())? })
    }
}

/// In a pool the loader gives the ids, since they say where the rows go.
pub(super) struct Spread {
    pub(super) pool: Arc<Pool>,
    pub(super) generation: u64,
    pub(super) owners: Owners,
}

pub(super) fn only_one_loader() -> Error {
    Error::Invalid("a load into a pool has one loader; several can put rows by id".into())
}

impl Loader {
    pub(super) fn new(attached: Vec<Attached>, spread: Option<Spread>) -> Self {
        let cookie = attached[0].cookie.unwrap_or(Cookie(0));
        let lane = |Attached { attachment, line, .. }| Lane {
            attachment,
            line,
            upload: Upload::default(),
        };
        let lanes = attached.into_iter().map(lane).collect();
        Self { lanes, spread, cookie, chunk: Vec::new(), rows: 0, is_over: false }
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
            loader.call(|| Operation::SetSchema(schema.clone()))?.into_iter().try_for_each(done)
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
            loader.send_rows(layout, rows, bytes)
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
            let mut chunk = std::mem::take(&mut loader.chunk);
            while left > 0 {
                let whole = left.min(rows_per_put(layout) as u64);
                if whole > 0 {
                    loader.read(&mut source, &mut chunk, whole as usize * row_bytes, row_bytes)?;
                    loader.send_rows(layout, whole, &chunk)?;
                } else {
                    for offset in (0..row_bytes).step_by(PUT_BYTES) {
                        let bytes = PUT_BYTES.min(row_bytes - offset);
                        loader.read(&mut source, &mut chunk, bytes, row_bytes)?;
                        loader.send_piece(layout, offset as u64, &chunk)?;
                    }
                    loader.rows += 1;
                }
                left -= whole.max(1);
            }
            loader.chunk = chunk;
            Ok(())
        })
    }

    /// Waits until the server has every row, durably if the cache spills, and makes it readable.
    ///
    /// # Errors
    /// When the last rows could not be stored, or an earlier call had failed. While other loaders
    /// have not left it is [`Error::Invalid`], and the load goes on for the last of them to finish.
    pub fn finish(mut self) -> Result<CacheInfo, Error> {
        let info = self.or_abandon(|loader| {
            let pool_rows = if loader.spread.is_some() { loader.rows } else { 0 };
            let finish = || Operation::Finish { pool_rows };
            let parts: Result<Vec<_>, _> =
                loader.call(finish)?.into_iter().map(described).collect();
            merge(parts?).ok_or_else(unexpected_reply)
        })?;
        self.is_over = true;
        Ok(info)
    }

    /// Waits until the server has this loader's rows, and leaves the rest of the load to the other
    /// holders of its cookie. If none has joined, one must within the server's
    /// [patience](crate::ServerBuilder::join_patience), or the cache is removed.
    ///
    /// # Errors
    /// As for [`finish`](Self::finish), and [`Error::Invalid`] in a pool.
    pub fn leave(mut self) -> Result<(), Error> {
        self.or_abandon(|loader| match loader.spread {
            Some(_) => Err(only_one_loader()),
            None => loader.call(|| Operation::Leave)?.into_iter().try_for_each(done),
        })?;
        self.is_over = true;
        Ok(())
    }

    fn key(&self) -> &Key {
        self.lanes[0].attachment.key()
    }

    fn send_rows(&mut self, layout: &Layout, rows: u64, mut bytes: &[u8]) -> Result<(), Error> {
        let (first, end) = (self.rows, self.rows.saturating_add(rows));
        self.rows = end;
        let Some(Spread { owners, .. }) = &self.spread else {
            return self.lanes[0]
                .send(|upload, outlet| upload.push(outlet, layout, (rows, &[]), bytes));
        };
        let at_once = (rows_per_put(layout) * self.lanes.len()).clamp(1, MAX_IDS);
        for start in (first..end).step_by(at_once) {
            let ids = Vec::from_iter((start..end).take(at_once));
            let shares = self.lanes.iter_mut().zip(owners.split(&ids, 0..ids.len()));
            for (lane, owned) in shares.filter(|(_, owned)| !owned.is_empty()) {
                lane.send(|upload, outlet| {
                    upload.push_some(outlet, layout, (&ids, bytes), &owned)
                })?;
            }
            bytes = &bytes[ids.len() * layout.row_bytes()..];
        }
        Ok(())
    }

    /// Sends the bytes from `offset` on of the next row.
    fn send_piece(&mut self, layout: &Layout, offset: u64, piece: &[u8]) -> Result<(), Error> {
        let owner = self.spread.as_ref().map(|spread| spread.owners.of(self.rows));
        let id = owner.map(|_| self.rows);
        self.lanes[owner.unwrap_or(0)]
            .send(|upload, outlet| upload.push_piece(outlet, layout, id.as_slice(), offset, piece))
    }

    /// Makes a request of every server, once all of them have all the rows pushed so far.
    fn call(&mut self, operation: impl Fn() -> Operation + Sync) -> Result<Vec<Reply>, Error> {
        for lane in &mut self.lanes {
            lane.send(|upload, outlet| upload.finish(outlet).map(drop))?;
        }
        let ask = |Lane { attachment, line, .. }: &Lane| {
            Ok(line.call(attachment.key(), &attachment.request(operation()), Bytes::new())?.0)
        };
        in_parallel(&self.lanes, ask).into_iter().collect()
    }

    fn read(
        &self,
        source: &mut impl Read,
        chunk: &mut Vec<u8>,
        bytes: usize,
        row_bytes: usize,
    ) -> Result<(), Error> {
        chunk.resize(bytes, 0);
        let mut progress = 0;
        let filled = fill(source, chunk, &mut progress);
        filled.map_err(|cause| {
            Error::io(format_args!("read row {}", self.rows + (progress / row_bytes) as u64))(cause)
        })
    }

    fn or_abandon<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.is_over {
            let key = self.key();
            return Err(Error::Invalid(format!("the load of {key} has already failed")));
        }
        let outcome = step(self).map_err(|error| match (error, &self.spread) {
            (Error::Full { key, reason, loaded_rows: Some(rows), largest }, Some(_)) => {
                // One member knows only its own rows, and the others have about as many.
                let rows = rows.saturating_mul(self.lanes.len() as u64).min(self.rows);
                Error::Full { key, reason, loaded_rows: Some(rows), largest }
            }
            (error, _) => error,
        });
        outcome.inspect_err(|_| self.abandon())
    }

    fn abandon(&mut self) {
        if std::mem::replace(&mut self.is_over, true) {
            return;
        }
        let close = |lane: &&Lane| lane.attachment.notify(Operation::Close, PARTING_TIMEOUT);
        // After a fork there is none, and the load is still the parent's.
        let closed = Vec::from_iter(self.lanes.iter().filter(close));
        match &self.spread {
            // Some members may have finished their shares.
            Some(Spread { pool, generation, .. }) if !closed.is_empty() => {
                _ = pool.retire(Scope::key(self.key()), *generation);
            }
            _ => closed.iter().for_each(|lane| lane.line.drain()),
        }
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("key", self.key()).field("rows", &self.rows).finish()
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
