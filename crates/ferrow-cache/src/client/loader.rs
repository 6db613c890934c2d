//! Filling a cache.

use std::collections::VecDeque;
use std::io::{self, Read};

use super::Client;
use crate::protocol::Request;
use crate::row_stream::Packer;
use crate::{CacheInfo, Error, Layout};

/// How many parts travel ahead of their replies. This bounds the loader's memory.
const WINDOW_PARTS: usize = 16;

/// Fills a new cache with the rows 0, 1, 2... in the order pushed, in constant memory.
///
/// The cache is whole or absent: it is removed if any call here fails, or if the loader is
/// dropped or its process dies before [`finish`](Self::finish). Rows are sent in the background
/// of later calls, so any call may report [`Error::BudgetReached`] or [`Error::Dropped`].
#[derive(Debug)]
#[must_use = "the cache is removed unless the loader is finished"]
pub struct Loader {
    client: Client,
    name: String,
    generation: u64,
    packer: Packer,
    /// The numbers of the parts whose replies have not been waited for.
    in_flight: VecDeque<u64>,
    rows: u64,
    is_over: bool,
}

impl Loader {
    pub(super) fn new(client: Client, CacheInfo { name, generation, .. }: CacheInfo) -> Self {
        let (packer, in_flight) = Default::default();
        Self { client, name, generation, packer, in_flight, rows: 0, is_over: false }
    }

    /// How many rows have been pushed, which is the id of the next.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Adds one row, from the bytes of each of its columns.
    ///
    /// # Errors
    /// [`Error::Invalid`] when `columns` are not of the sizes that `layout` says.
    pub fn push(&mut self, layout: &Layout, columns: &[&[u8]]) -> Result<(), Error> {
        self.or_abandon(|loader| {
            let given = columns.iter().map(|bytes| bytes.len());
            if !given.clone().eq(layout.ranges().iter().map(ExactSizeIterator::len)) {
                let given: Vec<_> = given.collect();
                return Err(loader.misfit(format!("columns of {given:?} bytes"), layout));
            }
            loader.begin(layout, 1)?;
            let mut end = 0;
            for (range, &(mut bytes)) in layout.ranges().iter().zip(columns) {
                loader.copy(layout, &mut io::repeat(0), range.start - end)?;
                loader.copy(layout, &mut bytes, range.len())?;
                end = range.end;
            }
            loader.copy(layout, &mut io::repeat(0), layout.row_bytes() - end)?;
            loader.rows += 1;
            Ok(())
        })
    }

    /// Adds `rows` rows of one layout, which lie end to end in `bytes`.
    ///
    /// # Errors
    /// [`Error::Invalid`] when `bytes` is not of the size that they take.
    pub fn push_rows(&mut self, layout: &Layout, rows: u64, bytes: &[u8]) -> Result<(), Error> {
        if rows.checked_mul(layout.row_bytes() as u64) != Some(bytes.len() as u64) {
            let given = format!("{} bytes, as {rows} rows,", bytes.len());
            return self.or_abandon(|loader| Err(loader.misfit(given, layout)));
        }
        self.push_from(layout, rows, bytes)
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
            let mut left = rows;
            while left > 0 {
                let begun = loader.begin(layout, left)?;
                loader.copy(layout, &mut source, begun * layout.row_bytes())?;
                loader.rows += begun as u64;
                left -= begun as u64;
            }
            Ok(())
        })
    }

    /// Waits until the server has every row, and makes the cache readable.
    ///
    /// # Errors
    /// When the last rows could not be stored, or an earlier call had failed.
    pub fn finish(mut self) -> Result<CacheInfo, Error> {
        let info = self.or_abandon(|loader| {
            loader.send_part()?;
            let request = Request::Finish { generation: loader.generation, rows: loader.rows };
            loader.client.describe(&loader.name, request)
        })?;
        self.is_over = true;
        Ok(info)
    }

    /// Announces as many of `wanted` rows as fit in the current part, and at least one.
    fn begin(&mut self, layout: &Layout, wanted: u64) -> Result<usize, Error> {
        if self.packer.room_for_rows() == 0 || self.packer.room_for_bytes() == 0 {
            self.send_part()?;
        }
        let fitting = self.packer.room_for_bytes().checked_div(layout.row_bytes());
        let room = fitting.unwrap_or(usize::MAX).clamp(1, self.packer.room_for_rows());
        let rows = wanted.min(room as u64) as usize;
        self.packer.begin(Some(layout.encoded()), rows);
        Ok(rows)
    }

    /// Moves `bytes` bytes of the rows just begun from `source` into the stream.
    fn copy(&mut self, layout: &Layout, source: &mut impl Read, bytes: usize) -> Result<(), Error> {
        let mut copied = 0;
        while copied < bytes {
            if self.packer.room_for_bytes() == 0 {
                self.send_part()?;
            }
            let start = self.packer.payload.len();
            self.packer.payload.resize(start + self.packer.room_for_bytes().min(bytes - copied), 0);
            fill(source, &mut self.packer.payload[start..], &mut copied).map_err(|cause| {
                Error::Source { row: self.rows + (copied / layout.row_bytes()) as u64, cause }
            })?;
        }
        Ok(())
    }

    fn send_part(&mut self) -> Result<(), Error> {
        let (runs, payload) = self.packer.take();
        let request = Request::Append { generation: self.generation, runs };
        self.client.link.exchange(&self.name, |exchange| {
            if self.in_flight.len() == WINDOW_PARTS {
                self.in_flight.pop_front().map_or(Ok(()), |oldest| exchange.catch_up(oldest))?;
            }
            self.in_flight.push_back(exchange.send(&request, payload)?);
            Ok(())
        })
    }

    fn misfit(&self, given: String, layout: &Layout) -> Error {
        let Self { name, rows, .. } = self;
        Error::Invalid(format!("cannot load row {rows} of {name:?}: {given} do not fit {layout}"))
    }

    fn or_abandon<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.is_over {
            return Err(Error::Invalid(format!("the load of {:?} has already failed", self.name)));
        }
        step(self).inspect_err(|_| self.abandon())
    }

    fn abandon(&mut self) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.client.link.notify(&Request::Abandon { generation: self.generation }, 0);
            self.client.link.drain();
        }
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
