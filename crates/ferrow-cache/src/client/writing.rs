//! Putting rows under ids of the caller's choice.

use super::Cache;
use super::source::Source;
use super::upload::{Outlet, Upload};
use crate::protocol::Operation;
use crate::{Error, Layout, RowRef, Schema, Stored};

impl Cache {
    /// Offers one row. A cache that has no room declines it, which is no error.
    ///
    /// # Errors
    /// [`Error::Conflict`], [`Error::SchemaMismatch`], [`Error::WrongKind`] for a cache that was
    /// loaded, and [`Error::WrongCookie`] for one that is loading.
    pub fn put(&self, id: u64, row: RowRef<'_>) -> Result<Stored, Error> {
        self.put_batch(&[(id, row)])
    }

    /// Offers rows of any layouts.
    ///
    /// # Errors
    /// As for [`put`](Self::put). Other rows of the batch may have been stored.
    pub fn put_batch(&self, rows: &[(u64, RowRef<'_>)]) -> Result<Stored, Error> {
        self.upload(&Vec::from_iter(rows.iter().map(|(id, _)| *id)), |upload, outlet, owned| {
            let mut rows = owned.iter().map(|&position| rows[position]);
            rows.try_for_each(|(id, row)| upload.push(outlet, row.layout, (1, &[id]), row.bytes))
        })
    }

    /// Offers a row of `layout` for each id. They lie end to end in `bytes`.
    ///
    /// # Errors
    /// As for [`put_batch`](Self::put_batch), and [`Error::Invalid`] when `bytes` is not of the
    /// size that they take.
    pub fn put_rows(&self, ids: &[u64], layout: &Layout, bytes: &[u8]) -> Result<Stored, Error> {
        layout.check_rows(ids.len() as u64, bytes)?;
        self.upload(ids, |upload, outlet, owned| {
            upload.push_some(outlet, layout, (ids, bytes), owned)
        })
    }

    /// Has the server refuse rows that do not fit `schema`. The first schema stays.
    ///
    /// # Errors
    /// [`Error::SchemaMismatch`] when there is another, or the cache already has a row that does
    /// not fit, or rows of several layouts.
    pub fn set_schema(&self, schema: &Schema) -> Result<(), Error> {
        schema.check()?;
        self.order(|| Operation::SetSchema(schema.clone()))
    }

    /// Switches writing off or on, for every client. While it is off, new rows are declined.
    ///
    /// # Errors
    /// [`Error::WrongKind`] for a cache that was loaded, or as for
    /// [`stat_whole`](Self::stat_whole).
    pub fn set_writable(&self, is_writable: bool) -> Result<(), Error> {
        self.order(|| Operation::SetWritable(is_writable)).and_then(|()| self.check_whole())
    }

    /// Returns once every row that the cache has stored would outlive a power cut. For a cache
    /// that does not spill it does nothing.
    ///
    /// # Errors
    /// [`Error::Disk`], or as for [`stat_whole`](Self::stat_whole).
    pub fn flush(&self) -> Result<(), Error> {
        self.order(|| Operation::Flush).and_then(|()| self.check_whole())
    }

    fn check_whole(&self) -> Result<(), Error> {
        if let Source::Pool(shares) = &self.source { shares.stat_whole().map(drop) } else { Ok(()) }
    }

    pub(super) fn order(&self, operation: impl Fn() -> Operation + Sync) -> Result<(), Error> {
        self.source.on_each(|attachment| attachment.order(operation(), &[])).map(drop)
    }

    /// Offering a row twice does no harm, so all of it is done again after a lost connection.
    fn upload(
        &self,
        ids: &[u64],
        push: impl Fn(&mut Upload, &mut Outlet<'_, '_>, &[usize]) -> Result<(), Error>,
    ) -> Result<Stored, Error> {
        if let Source::Pool(shares) = &self.source {
            shares.show_progress()?;
        }
        let mut stored = Stored::default();
        let unserved = self.source.scatter(
            ids,
            |outlet, owned| {
                let mut upload = Upload::default();
                push(&mut upload, outlet, owned)?;
                upload.send_gathered(outlet).map(|()| upload)
            },
            |outlet, _, mut upload| upload.finish(outlet).map(|it| stored.absorb(it)),
        )?;
        if let (Source::Pool(shares), false) = (&self.source, unserved.is_empty()) {
            stored.decline(unserved.len(), shares.decline()?);
        }
        Ok(stored)
    }
}
