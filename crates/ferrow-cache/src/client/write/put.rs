//! Putting rows under ids of the caller's choice, and a cache's other changes.

use std::slice;
use std::time::Duration;

use super::upload::{Rows, Upload};
use crate::client::connection::Exchange;
use crate::client::pool::Positions;
use crate::client::read::Cache;
use crate::model::{Decline, Layout, Result, RowRef, Schema, Stored, Usage};
use crate::protocol::Operation;

impl Cache {
    /// Offers one row. A cache that has no room declines it, which is no error.
    ///
    /// # Errors
    /// [`Error::Conflict`](crate::Error::Conflict), and [`Error::Rejected`](crate::Error::Rejected) when the row contradicts the schema, or the
    /// cache is filled by a load or is another user's. [`Error::NotFound`](crate::Error::NotFound)
    /// when the row cannot be recomputed and its owner in a pool is away.
    pub fn put(&self, id: u64, row: RowRef<'_>) -> Result<Stored> {
        self.put_batch(&[(id, row)])
    }

    /// Offers rows of any layouts.
    ///
    /// # Errors
    /// As for [`put`](Self::put). Other rows of the batch may have been stored.
    pub fn put_batch(&self, rows: &[(u64, RowRef<'_>)]) -> Result<Stored> {
        self.offer(rows).and_then(|stored| self.check_owners_took(stored))
    }

    /// Like [`put_batch`](Self::put_batch), but rows whose owner is away are only declined.
    pub(super) fn offer(&self, rows: &[(u64, RowRef<'_>)]) -> Result<Stored> {
        let row = |position: usize| {
            let (id, RowRef { layout, bytes }) = &rows[position];
            Rows { layout, count: 1, ids: slice::from_ref(id), bytes }
        };
        let ids = Vec::from_iter(rows.iter().map(|(id, _)| *id));
        self.upload(&ids, |exchange, owned| Upload::start(exchange, owned.iter().map(row)))
    }

    /// Offers a row of `layout` for each id. They lie end to end in `bytes`.
    ///
    /// # Errors
    /// As for [`put_batch`](Self::put_batch), and [`Error::Invalid`](crate::Error::Invalid) when `bytes` is not of the
    /// size that they take.
    pub fn put_rows(&self, ids: &[u64], layout: &Layout, bytes: &[u8]) -> Result<Stored> {
        layout.check_rows(ids.len() as u64, bytes)?;
        let rows = Rows { layout, count: ids.len(), ids, bytes };
        let stored = self.upload(ids, |exchange, owned| {
            Upload::start(exchange, owned.runs().map(|run| rows.slice(run)))
        });
        self.check_owners_took(stored?)
    }

    /// Has the server refuse rows that do not fit `schema`. The first schema stays.
    ///
    /// # Errors
    /// [`Error::Rejected`](crate::Error::Rejected) when there is another, or the cache already has a row that does not
    /// fit, or rows of several layouts.
    pub fn set_schema(&self, schema: &Schema) -> Result<()> {
        schema.check()?;
        self.shared.execute(|| Operation::SetSchema(schema.clone()))
    }

    /// Switches writing off or on, for every client. While it is off, new rows are declined.
    ///
    /// # Errors
    /// [`Error::Rejected`](crate::Error::Rejected) for a cache that was loaded, or as for [`stat_whole`](Self::stat_whole).
    pub fn set_writable(&self, is_writable: bool) -> Result<()> {
        self.shared.execute(|| Operation::SetWritable(is_writable))?;
        self.stat_whole().map(drop)
    }

    /// Returns once every row that the cache has stored would outlive a power cut. For a cache
    /// that does not spill it does nothing.
    ///
    /// # Errors
    /// [`Error::Io`](crate::Error::Io) when the server's disk fails or had no room for some rows, or as for
    /// [`stat_whole`](Self::stat_whole).
    pub fn flush(&self) -> Result<()> {
        self.shared.execute(|| Operation::Flush)?;
        self.stat_whole().map(drop)
    }

    /// Says which program the cache is for, and how many rows it has when it is full.
    ///
    /// The first `program` that is not empty stays, cut to 255 bytes. A later `total_rows` replaces
    /// an earlier one, unless it is `None`. Both are only shown, in [`CacheInfo`](crate::CacheInfo).
    pub fn describe(&self, program: &str, total_rows: Option<u64>) -> Result<()> {
        let program = Usage::truncate(program);
        self.shared.execute(|| Operation::Describe { program: program.into(), total_rows })
    }

    /// Reports that computing `rows` rows took `time`, from which the server estimates
    /// [the time saved](crate::CacheInfo::time_saved).
    ///
    /// It never waits. The report is left out if the connection has no room for it, or if this
    /// process has not used the cache's connection since a fork or a restart.
    pub fn report_compute_time(&self, rows: u64, time: Duration) {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        self.shared.notify(|| Operation::Computed { rows, nanos });
    }

    /// A row that cannot be recomputed must not be taken for stored.
    fn check_owners_took(&self, stored: Stored) -> Result<Stored> {
        match stored.reason {
            Some(Decline::OwnerAway) if !self.info().recomputable => Err(self.shared.owner_away()),
            _ => Ok(stored),
        }
    }

    /// Offering a row twice does no harm, so all of it is done again after a lost connection.
    fn upload(
        &self,
        ids: &[u64],
        start: impl FnMut(&mut Exchange<'_>, &Positions) -> Result<Upload>,
    ) -> Result<Stored> {
        self.shared.renew_claims()?;
        let mut stored = Stored::default();
        let unserved = match self.shared.has_stand_in() {
            true => ids.len(),
            false => self.shared.scatter(ids, start, |exchange, _, mut upload| {
                upload.finish(exchange).map(|it| stored.absorb(it))
            })?,
        };
        let unserved = if self.shared.has_stand_in() { ids.len() } else { unserved };
        if unserved > 0 {
            stored.decline(unserved, self.shared.decline()?);
        }
        Ok(stored)
    }
}
