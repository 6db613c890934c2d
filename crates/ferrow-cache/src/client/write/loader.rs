//! Filling a cache whose ids the server assigns.

use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::Bytes;

use super::upload::{Rows, Upload, rows_per_put};
use crate::client::connection::{
    Attached, CLOSE_TIMEOUT, Exchange, expect_done, expect_info, unexpected_reply,
};
use crate::client::pool::{Load, Owners, Pool, Positions, in_parallel};
use crate::model::{CacheInfo, Cookie, Error, Key, Layout, Result, Row, Schema};
use crate::protocol::{MAX_IDS, Operation, PUT_BYTES, Reply, Scope};

/// Fills a new cache with the rows 0, 1, 2... in the order pushed, in constant memory.
///
/// The cache is whole or absent: it is removed if any call here fails, or if the loader is
/// dropped or its process dies before [`finish`](Self::finish). Rows are sent in the background
/// of later calls, so any call may report [`Error::Full`], [`Error::Dropped`], or
/// [`Error::Rejected`] for a row that contradicts the schema. A load does not outlive its
/// connection, or in a pool any one of them.
#[must_use = "the cache is removed unless the loader is finished"]
pub struct Loader {
    /// One for each server.
    targets: Vec<Target>,
    owners: Owners,
    /// The pool that the rows are spread over. The loader then gives the ids, since they say where
    /// the rows go.
    pool: Option<Arc<Pool>>,
    cookie: Cookie,
    /// The memory for what is read from a source.
    chunk: Vec<u8>,
    rows: u64,
    is_over: bool,
}

/// The load on one server.
struct Target {
    share: Attached,
    upload: Upload,
}

impl Target {
    fn send(
        &mut self,
        step: impl FnOnce(&mut Upload, &mut Exchange<'_>) -> Result<()>,
    ) -> Result<()> {
        step(&mut self.upload, &mut self.share.handle.exchange(&self.share.connection)?)
    }
}

pub(crate) fn only_one_loader() -> Error {
    Error::Invalid("a load into a pool has one loader; several can put rows by id".into())
}

impl Loader {
    pub(crate) fn new(Load { shares, pool }: Load) -> Self {
        let cookie = shares[0].cookie.unwrap_or(Cookie(0));
        let owners = match &shares[0].handle.info.share {
            Some(share) => {
                Owners::weighted(&Vec::from_iter(share.owners.iter().map(|&it| share.owner(it, 1))))
            }
            None => Owners::new(&[0]),
        };
        let targets = shares.into_iter().map(|share| Target { share, upload: Upload::default() });
        let targets = targets.collect();
        Self { targets, owners, pool, cookie, chunk: Vec::new(), rows: 0, is_over: false }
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
    pub fn set_schema(&mut self, schema: &Schema) -> Result<()> {
        self.or_abandon(|loader| {
            schema.check()?;
            loader.execute(|| Operation::SetSchema(schema.clone()))
        })
    }

    /// Adds one row, from the bytes of each of its columns.
    ///
    /// # Errors
    /// [`Error::Invalid`] when `columns` are not of the sizes that `layout` says.
    pub fn push(&mut self, layout: &Layout, columns: &[&[u8]]) -> Result<()> {
        let row = self.or_abandon(|_| Row::new(layout, columns))?;
        self.push_rows(layout, 1, row.bytes())
    }

    /// Adds `rows` rows of one layout, which lie end to end in `bytes`.
    ///
    /// # Errors
    /// [`Error::Invalid`] when `bytes` is not of the size that they take.
    pub fn push_rows(&mut self, layout: &Layout, rows: u64, bytes: &[u8]) -> Result<()> {
        self.or_abandon(|loader| {
            layout.check_rows(rows, bytes)?;
            loader.send_rows(layout, rows, bytes)
        })
    }

    /// Adds `rows` rows of one layout, and reads from `source` exactly the bytes that they take.
    ///
    /// # Errors
    /// [`Error::Io`] when it fails or ends early.
    pub fn push_from(&mut self, layout: &Layout, rows: u64, mut source: impl Read) -> Result<()> {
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
                        loader.send_piece(layout, offset, &chunk)?;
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
    pub fn finish(mut self) -> Result<CacheInfo> {
        let info = self.or_abandon(|loader| {
            let pool_rows = if loader.pool.is_some() { loader.rows } else { 0 };
            let shares =
                loader.call(|| Operation::Finish { pool_rows })?.into_iter().map(expect_info);
            CacheInfo::merge(shares.collect::<Result<Vec<_>, _>>()?).ok_or_else(unexpected_reply)
        })?;
        self.is_over = true;
        Ok(info)
    }

    /// Waits until the server has this loader's rows, and leaves the rest of the load to the other
    /// holders of its cookie. If none has joined, one must within the server's
    /// [time limit](crate::ServerBuilder::join_patience), or the cache is removed.
    ///
    /// # Errors
    /// As for [`finish`](Self::finish), and [`Error::Invalid`] in a pool.
    pub fn leave(mut self) -> Result<()> {
        self.or_abandon(|loader| match loader.pool {
            Some(_) => Err(only_one_loader()),
            None => loader.execute(|| Operation::Leave),
        })?;
        self.is_over = true;
        Ok(())
    }

    fn key(&self) -> &Key {
        self.targets[0].share.handle.key()
    }

    fn send_rows(&mut self, layout: &Layout, mut left: u64, mut bytes: &[u8]) -> Result<()> {
        let at_once = (rows_per_put(layout) * self.targets.len()).clamp(1, MAX_IDS);
        while left > 0 {
            let count = left.min(at_once as u64) as usize;
            let ids = self.next_ids(count);
            let rows = Rows { layout, count, ids: &ids, bytes };
            (self.rows, left) = (self.rows + count as u64, left - count as u64);
            if let [only] = &mut self.targets[..] {
                only.send(|upload, exchange| upload.push(exchange, rows.slice(0..count)))?;
            } else {
                let owned = self.owners.split(&ids, Positions::all(count));
                for (target, owned) in
                    self.targets.iter_mut().zip(owned).filter(|it| !it.1.is_empty())
                {
                    target.send(|upload, exchange| {
                        owned.runs().try_for_each(|run| upload.push(exchange, rows.slice(run)))
                    })?;
                }
            }
            bytes = &bytes[count * layout.row_bytes()..];
        }
        Ok(())
    }

    /// Sends the bytes from `offset` on of the next row.
    fn send_piece(&mut self, layout: &Layout, offset: usize, bytes: &[u8]) -> Result<()> {
        let row = Rows { layout, count: 1, ids: &self.next_ids(1), bytes };
        let owner = &mut self.targets[self.owners.of(self.rows)];
        owner.send(|upload, exchange| upload.push_piece(exchange, row, offset))
    }

    /// The ids of the next rows, unless the server assigns them.
    fn next_ids(&self, count: usize) -> Vec<u64> {
        (self.rows..).take(if self.pool.is_some() { count } else { 0 }).collect()
    }

    /// Makes a request of every server, once all of them have all the rows pushed so far.
    fn call(&mut self, operation: impl Fn() -> Operation + Sync) -> Result<Vec<Reply>> {
        for target in &mut self.targets {
            target.send(|upload, exchange| upload.finish(exchange).map(drop))?;
        }
        let call = |Target { share: Attached { handle, connection, .. }, .. }: &Target| {
            Ok(connection.call(handle.key(), &handle.request(operation()), Bytes::new())?.0)
        };
        in_parallel(&self.targets, call).into_iter().collect()
    }

    fn execute(&mut self, operation: impl Fn() -> Operation + Sync) -> Result<()> {
        self.call(operation)?.into_iter().try_for_each(expect_done)
    }

    /// Like `read_exact`, but its error names the row.
    fn read(
        &self,
        source: &mut impl Read,
        chunk: &mut Vec<u8>,
        bytes: usize,
        row_bytes: usize,
    ) -> Result<()> {
        chunk.resize(bytes, 0);
        let mut filled = 0;
        while filled < bytes {
            let cause = match source.read(&mut chunk[filled..]) {
                Ok(0) => io::ErrorKind::UnexpectedEof.into(),
                Ok(more) => {
                    filled += more;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            let row = self.rows + (filled / row_bytes) as u64;
            return Err(Error::io(format_args!("read row {row}"))(cause));
        }
        Ok(())
    }

    fn or_abandon<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.is_over {
            let key = self.key();
            return Err(Error::Invalid(format!("the load of {key} has already failed")));
        }
        step(self).map_err(|mut error| {
            if let (Error::Full { loaded_rows: Some(rows), .. }, Some(_)) = (&mut error, &self.pool)
            {
                // One member knows only its own rows, and the others have about as many.
                *rows = rows.saturating_mul(self.targets.len() as u64).min(self.rows);
            }
            self.abandon();
            error
        })
    }

    fn abandon(&mut self) {
        if std::mem::replace(&mut self.is_over, true) {
            return;
        }
        let close = |target: &&Target| target.share.handle.notify(Operation::Close, CLOSE_TIMEOUT);
        // After a fork there is none, and the load is still the parent's.
        let closed = Vec::from_iter(self.targets.iter().filter(close));
        match &self.pool {
            // Some members may have finished their shares.
            Some(pool) if !closed.is_empty() => {
                let generation = self.targets[0].share.handle.info.pool_generation();
                _ = pool.drop_scope(Scope::key(self.key()), generation);
            }
            _ => closed.iter().for_each(|target| target.share.connection.drain()),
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
