//! A cache's two files that only grow: its rows, and the extents that say where they are.
//!
//! A restart reads only the extents. Each stands alone, so damage to one costs just its rows.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use parking_lot::Mutex;

use super::{Directory, EXTENTS, ROWS, name};
use crate::Decline;
use crate::format::checksum::checksum;
use crate::format::spilled::{SEAL_BYTES, SpilledRows};
use crate::format::view::Place;
use crate::protocol::MAX_IDS;
use crate::server::budget::{Account, Need, Resource, as_many_as_fit};

const EXTENT_BYTES: usize = 32;
const EXTENTS_AT_ONCE: usize = 2048;
/// A put brings no more, and 32 bytes of a file must not stand for work without end.
const MAX_EXTENT_ROWS: u32 = 64 << 10;
const _: () = assert!(MAX_IDS <= MAX_EXTENT_ROWS as usize);
const DESCRIPTORS: u64 = 3;

/// Rows of one size with consecutive ids, whose records lie end to end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) first_id: u64,
    pub(crate) offset: u64,
    pub(crate) rows: u32,
    pub(crate) preamble_bytes: u32,
    pub(crate) row_bytes: u32,
}

impl Extent {
    pub(crate) fn record_bytes(self) -> u64 {
        u64::from(self.preamble_bytes) + u64::from(self.row_bytes) + SEAL_BYTES as u64
    }

    pub(crate) fn end(self) -> u64 {
        self.offset + u64::from(self.rows) * self.record_bytes()
    }

    /// Each row's id and place.
    pub(crate) fn places(self) -> impl Iterator<Item = (u64, Place)> {
        (0..u64::from(self.rows)).map(move |row| {
            let offset = self.offset + row * self.record_bytes();
            (self.first_id + row, Place::on_disk(offset, self.preamble_bytes > 0))
        })
    }

    fn encode(self, salt: u32, out: &mut Vec<u8>) {
        let start = out.len();
        [self.first_id, self.offset].into_iter().for_each(|word| out.put_u64_le(word));
        [self.rows, self.preamble_bytes, self.row_bytes]
            .into_iter()
            .for_each(|n| out.put_u32_le(n));
        out.put_u32_le(checksum(&out[start..]) ^ salt);
    }

    fn decode(encoded: &[u8; EXTENT_BYTES], salt: u32) -> Option<Self> {
        let mut input = &encoded[..];
        let [first_id, offset] = [(); 2].map(|()| input.get_u64_le());
        let [rows, preamble_bytes, row_bytes, found] = [(); 4].map(|()| input.get_u32_le());
        let extent = Self { first_id, offset, rows, preamble_bytes, row_bytes };
        first_id
            .checked_add(u64::from(rows.checked_sub(1).filter(|&last| last < MAX_EXTENT_ROWS)?))?;
        let end = offset.checked_add(extent.record_bytes().checked_mul(rows.into())?)?;
        (end < Place::MAX_DISK_OFFSET && found == checksum(&encoded[..EXTENT_BYTES - 4]) ^ salt)
            .then_some(extent)
    }
}

/// The files, for making them durable while others write.
#[derive(Debug)]
pub(crate) struct LogFiles {
    rows: File,
    extents: File,
    /// The kernel reports lost writes once, and forgets. This does not.
    sync_failure: Mutex<Option<String>>,
}

impl LogFiles {
    pub(crate) fn sync(&self) -> io::Result<()> {
        let mut failure = self.sync_failure.lock();
        if let Err(cause) = self.rows.sync_data().and_then(|()| self.extents.sync_data()) {
            *failure = Some(cause.to_string());
        }
        failure.clone().map_or(Ok(()), |cause| Err(io::Error::other(cause)))
    }
}

pub(crate) struct Log {
    pub(crate) files: Arc<LogFiles>,
    pub(crate) reader: SpilledRows,
    directory: Arc<Directory>,
    account: Arc<Account>,
    rows_end: u64,
    extents_end: u64,
    /// Whether the file of extents ended inside one when it was opened.
    pub(crate) was_cut: bool,
}

impl Log {
    /// Opens the files of a cache, and makes those that are missing.
    pub(crate) fn open(
        directory: &Arc<Directory>,
        generation: u64,
        account: &Arc<Account>,
        need: Need,
    ) -> Result<Self, Decline> {
        let open = || {
            let rows = directory.open_file(&name(generation, ROWS))?;
            let extents = directory.open_file(&name(generation, EXTENTS))?;
            let reader = File::open(directory.path.join(name(generation, ROWS)))?;
            let reader = SpilledRows::new(reader.into(), generation);
            let (rows_end, extents_bytes) = (rows.metadata()?.len(), extents.metadata()?.len());
            let extents_end = extents_bytes - extents_bytes % EXTENT_BYTES as u64;
            account.inherit(Resource::Disk, rows_end + extents_end);
            let files = Arc::new(LogFiles { rows, extents, sync_failure: Mutex::default() });
            let (directory, account) = (directory.clone(), account.clone());
            let was_cut = extents_end < extents_bytes;
            Ok(Self { files, reader, directory, account, rows_end, extents_end, was_cut })
        };
        account.paying(Resource::Descriptors, DESCRIPTORS, need, || directory.watch(open()))
    }

    /// Where the next record goes.
    pub(crate) fn end(&self) -> u64 {
        self.rows_end
    }

    /// Keeps new records off a place that an extent names, though the file ends before it.
    pub(crate) fn skip_to(&mut self, offset: u64) {
        self.rows_end = self.rows_end.max(offset);
    }

    /// Some of the extents from `position` on, which it moves past them. Damaged ones are `None`.
    pub(crate) fn extents(&self, position: &mut u64) -> io::Result<Vec<Option<Extent>>> {
        let left = (self.extents_end - *position) as usize / EXTENT_BYTES;
        let mut encoded = vec![[0; EXTENT_BYTES]; left.min(EXTENTS_AT_ONCE)];
        self.files.extents.read_exact_at(encoded.as_flattened_mut(), *position)?;
        *position += encoded.as_flattened().len() as u64;
        Ok(encoded.iter().map(|it| Extent::decode(it, self.reader.salt)).collect())
    }

    /// Writes as many of the rows in `bytes` as the budget allows, and returns their extents.
    pub(crate) fn append(
        &mut self,
        ids: &[u64],
        preamble: &[u8],
        bytes: &[u8],
        buffer: &mut Vec<u8>,
    ) -> Result<Vec<Extent>, Decline> {
        let row_bytes = bytes.len() / ids.len();
        let (count, (extents, cost)) = as_many_as_fit(ids.len(), |count| {
            let extents = self.lay_out(&ids[..count], preamble.len(), row_bytes);
            let cost =
                count as u64 * extents[0].record_bytes() + (extents.len() * EXTENT_BYTES) as u64;
            self.account.add(Resource::Disk, cost, Need::Pressing).map(|()| (extents, cost))
        })?;
        buffer.clear();
        for (position, &id) in ids[..count].iter().enumerate() {
            let row = &bytes[position * row_bytes..][..row_bytes];
            for part in [preamble, row, &self.reader.seal(id, preamble, checksum(row))] {
                buffer.extend_from_slice(part);
            }
        }
        let written = self.files.rows.write_all_at(buffer, self.rows_end);
        let recorded = written.and_then(|()| self.write_extents(&extents));
        self.directory.watch(recorded).inspect_err(|_| {
            _ = self.files.rows.set_len(self.rows_end);
            self.account.refund(Resource::Disk, cost);
        })?;
        self.rows_end += buffer.len() as u64;
        Ok(extents)
    }

    /// Sets aside the record of one row, to [`write`](Self::write) and then [`record`](Self::record).
    pub(crate) fn reserve(&mut self, preamble: &[u8], row_bytes: usize) -> Result<Extent, Decline> {
        let extent = self.lay_out(&[0], preamble.len(), row_bytes)[0];
        let cost = extent.record_bytes() + EXTENT_BYTES as u64;
        self.account
            .paying(Resource::Disk, cost, Need::Pressing, || self.write(extent.offset, preamble))?;
        self.rows_end = extent.end();
        Ok(extent)
    }

    /// Gives back a record that was set aside and not recorded, if none follows it.
    pub(crate) fn unreserve(&mut self, extent: Extent) {
        if extent.end() == self.rows_end && self.files.rows.set_len(extent.offset).is_ok() {
            self.rows_end = extent.offset;
            self.account.refund(Resource::Disk, extent.record_bytes() + EXTENT_BYTES as u64);
        }
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Decline> {
        self.directory.watch(self.files.rows.write_all_at(bytes, offset))
    }

    pub(crate) fn record(&mut self, extent: Extent, seal: [u8; SEAL_BYTES]) -> Result<(), Decline> {
        self.write(extent.end() - SEAL_BYTES as u64, &seal)?;
        let recorded = self.write_extents(&[extent]);
        self.directory.watch(recorded)
    }

    fn lay_out(&self, ids: &[u64], preamble_bytes: usize, row_bytes: usize) -> Vec<Extent> {
        let mut offset = self.rows_end;
        let (preamble_bytes, row_bytes) = (preamble_bytes as u32, row_bytes as u32);
        let runs = ids.chunk_by(|id, next| id.checked_add(1) == Some(*next)).map(|run| {
            let rows = run.len() as u32;
            let extent = Extent { first_id: run[0], offset, rows, preamble_bytes, row_bytes };
            offset = extent.end();
            extent
        });
        runs.collect()
    }

    fn write_extents(&mut self, extents: &[Extent]) -> io::Result<()> {
        let mut encoded = Vec::with_capacity(extents.len() * EXTENT_BYTES);
        extents.iter().for_each(|extent| extent.encode(self.reader.salt, &mut encoded));
        let file = &self.files.extents;
        file.write_all_at(&encoded, self.extents_end)
            .inspect_err(|_| _ = file.set_len(self.extents_end))?;
        self.extents_end += encoded.len() as u64;
        Ok(())
    }
}
