//! Putting rows under ids of the caller's choice.

use super::Cache;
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
        self.upload(|upload, outlet| {
            rows.iter()
                .try_for_each(|(id, row)| upload.push(outlet, row.layout, (1, &[*id]), row.bytes))
        })
    }

    /// Offers a row of `layout` for each id. They lie end to end in `bytes`.
    ///
    /// # Errors
    /// As for [`put_batch`](Self::put_batch), and [`Error::Invalid`] when `bytes` is not of the
    /// size that they take.
    pub fn put_rows(&self, ids: &[u64], layout: &Layout, bytes: &[u8]) -> Result<Stored, Error> {
        layout.check_rows(ids.len() as u64, bytes)?;
        self.upload(|upload, outlet| upload.push(outlet, layout, (ids.len() as u64, ids), bytes))
    }

    /// Has the server refuse rows that do not fit `schema`. The first schema stays.
    ///
    /// # Errors
    /// [`Error::SchemaMismatch`] when there is another, or the cache already has a row that does
    /// not fit, or rows of several layouts.
    pub fn set_schema(&self, schema: &Schema) -> Result<(), Error> {
        schema.check()?;
        self.attachment.order(Operation::SetSchema(schema.clone()), &[])
    }

    /// Switches writing off or on, for every client. While it is off, new rows are declined.
    ///
    /// # Errors
    /// [`Error::WrongKind`] for a cache that was loaded.
    pub fn set_writable(&self, is_writable: bool) -> Result<(), Error> {
        self.attachment.order(Operation::SetWritable(is_writable), &[])
    }

    /// Returns once every row that the cache has stored would outlive a power cut. For a cache
    /// that does not spill it does nothing.
    ///
    /// # Errors
    /// [`Error::Disk`].
    pub fn flush(&self) -> Result<(), Error> {
        self.attachment.order(Operation::Flush, &[])
    }

    /// Offering a row twice does no harm, so all of it is done again after a lost connection.
    fn upload(
        &self,
        push: impl Fn(&mut Upload, &mut Outlet<'_, '_>) -> Result<(), Error>,
    ) -> Result<Stored, Error> {
        let attachment = &*self.attachment;
        attachment.persist(|line| {
            line.exchange(attachment.key(), |exchange| {
                let (mut upload, outlet) =
                    (Upload::default(), &mut Outlet { attachment, exchange });
                push(&mut upload, outlet)?;
                upload.finish(outlet)
            })
        })
    }
}
