//! A cache's two files that only grow: its rows, and the extents that say where they are.
//!
//! A restart reads only the extents. Each stands alone, so damage to one costs just its rows.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use ferrow_shm::VolatileSlice;
use parking_lot::Mutex;

use super::budget::{Account, Need, Resource, as_many_as_fit};
use super::directory::{Directory, EXTENTS, ROWS, file_name};
use crate::format::checksum::{RowDigest, checksum};
use crate::format::spilled::{CHECKSUM_BYTES, SpilledRows};
use crate::format::view::Place;
use crate::model::Decline;
use crate::protocol::MAX_IDS;

const EXTENT_BYTES: usize = 32;
const EXTENTS_AT_ONCE: usize = 2048;
/// No put has more rows, and 32 bytes of a file must not cause unbounded work.
const MAX_EXTENT_ROWS: u32 = 64 << 10;
const _: () = assert!(MAX_IDS <= MAX_EXTENT_ROWS as usize);
const DESCRIPTORS: u64 = 3;

/// Rows of one size with consecutive ids, whose records lie end to end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub(super) first_id: u64,
    pub(super) offset: u64,
    pub(super) rows: u32,
    pub(super) preamble_bytes: u32,
    pub(super) row_bytes: u32,
}

impl Extent {
    pub(super) fn record_bytes(self) -> u64 {
        u64::from(self.preamble_bytes) + u64::from(self.row_bytes) + CHECKSUM_BYTES as u64
    }

    pub(super) fn end(self) -> u64 {
        self.offset + u64::from(self.rows) * self.record_bytes()
    }

    /// Each row's id and place.
    pub(super) fn places(self) -> impl Iterator<Item = (u64, Place)> {
        (0..u64::from(self.rows)).map(move |row| {
            let offset = self.offset + row * self.record_bytes();
            (self.first_id + row, Place::on_disk(offset, self.preamble_bytes > 0))
        })
    }

    /// The extents of `ids`, whose records lie end to end from this one's offset on.
    fn split(self, ids: &[u64]) -> impl Iterator<Item = Self> {
        let runs = ids.chunk_by(|id, next| id.checked_add(1) == Some(*next));
        runs.scan(Self { rows: 0, ..self }, move |last, run| {
            *last = Self { first_id: run[0], offset: last.end(), rows: run.len() as u32, ..self };
            Some(*last)
        })
    }

    /// What those extents and their records take on disk.
    fn cost(self, ids: &[u64]) -> u64 {
        ids.len() as u64 * self.record_bytes() + (self.split(ids).count() * EXTENT_BYTES) as u64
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
pub(super) struct LogFiles {
    rows: File,
    extents: File,
    /// The kernel reports lost writes only once, so the failure is remembered here.
    sync_failure: Mutex<Option<String>>,
}

impl LogFiles {
    pub(super) fn sync(&self) -> io::Result<()> {
        let mut failure = self.sync_failure.lock();
        if let Err(cause) = self.rows.sync_data().and_then(|()| self.extents.sync_data()) {
            *failure = Some(cause.to_string());
        }
        failure.clone().map_or(Ok(()), |cause| Err(io::Error::other(cause)))
    }
}

/// Room in the file of rows for the records of one batch.
pub(super) struct Reservation {
    /// Its ids mean nothing, since the batch's need not be consecutive, or known yet.
    records: Extent,
    /// What the records and their extents are charged to the disk budget.
    cost: u64,
    /// Of the row that was written last, as far as it goes.
    pub(super) digest: RowDigest,
}

impl Reservation {
    pub(super) fn rows(&self) -> usize {
        self.records.rows as usize
    }

    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        self.records.places().map(|(_, place)| place)
    }
}

pub(super) struct Log {
    pub(super) files: Arc<LogFiles>,
    pub(super) reader: SpilledRows,
    pub(super) directory: Arc<Directory>,
    account: Arc<Account>,
    rows_end: u64,
    extents_end: u64,
    /// Whether the file of extents ended inside one when it was opened.
    pub(super) was_cut: bool,
}

impl Log {
    /// Opens the files of a cache, and makes those that are missing.
    pub(super) fn open(
        directory: &Arc<Directory>,
        generation: u64,
        account: &Arc<Account>,
        need: Need,
    ) -> Result<Self, Decline> {
        let open = || {
            let rows = directory.open_file(&file_name(generation, ROWS))?;
            let extents = directory.open_file(&file_name(generation, EXTENTS))?;
            let reader = File::open(directory.path.join(file_name(generation, ROWS)))?;
            let reader = SpilledRows::new(reader.into(), generation);
            let (rows_end, extents_bytes) = (rows.metadata()?.len(), extents.metadata()?.len());
            let extents_end = extents_bytes - extents_bytes % EXTENT_BYTES as u64;
            account.force_charge(Resource::Disk, rows_end + extents_end);
            let files = Arc::new(LogFiles { rows, extents, sync_failure: Mutex::default() });
            let (directory, account) = (directory.clone(), account.clone());
            let was_cut = extents_end < extents_bytes;
            Ok(Self { files, reader, directory, account, rows_end, extents_end, was_cut })
        };
        account.charge_for(Resource::Descriptors, DESCRIPTORS, need, || directory.track(open()))
    }

    /// Gives back all that the files take, when the cache goes on without them.
    pub(super) fn give_up(self) {
        self.account.refund(Resource::Disk, self.account.held(Resource::Disk));
        self.account.refund(Resource::Descriptors, DESCRIPTORS);
    }

    /// Where the next record goes.
    pub(super) fn end(&self) -> u64 {
        self.rows_end
    }

    /// Keeps new records off a place that an extent names, though the file ends before it.
    pub(super) fn skip_to(&mut self, offset: u64) {
        self.rows_end = self.rows_end.max(offset);
    }

    /// Some of the extents from `position` on, which it moves past them. Damaged ones are `None`.
    pub(super) fn extents(&self, position: &mut u64) -> io::Result<Vec<Option<Extent>>> {
        let left = (self.extents_end - *position) as usize / EXTENT_BYTES;
        let mut encoded = vec![[0; EXTENT_BYTES]; left.min(EXTENTS_AT_ONCE)];
        self.files.extents.read_exact_at(encoded.as_flattened_mut(), *position)?;
        *position += encoded.as_flattened().len() as u64;
        Ok(encoded.iter().map(|it| Extent::decode(it, self.reader.salt)).collect())
    }

    /// Sets aside records for as many of `ids` as the budget allows.
    pub(super) fn reserve(
        &mut self,
        ids: &[u64],
        preamble_bytes: usize,
        row_bytes: usize,
    ) -> Result<Reservation, Decline> {
        let [preamble_bytes, row_bytes] = [preamble_bytes, row_bytes].map(|bytes| bytes as u32);
        let empty =
            Extent { first_id: 0, offset: self.rows_end, rows: 0, preamble_bytes, row_bytes };
        let charge = |n| self.account.charge(Resource::Disk, empty.cost(&ids[..n]), Need::Required);
        let rows = as_many_as_fit(ids.len(), charge)?;
        let records = Extent { rows: rows as u32, ..empty };
        self.rows_end = records.end();
        Ok(Reservation { records, cost: records.cost(&ids[..rows]), digest: RowDigest::default() })
    }

    /// Cuts the latest reservation down to `ids`, which are its first.
    pub(super) fn shorten(
        &mut self,
        Reservation { records, cost, .. }: &mut Reservation,
        ids: &[u64],
    ) {
        records.rows = ids.len() as u32;
        self.account.refund(Resource::Disk, std::mem::replace(cost, records.cost(ids)) - *cost);
        self.rows_end = records.end();
    }

    /// Gives back a reservation that was not committed, if none follows it.
    pub(super) fn cancel(&mut self, Reservation { records, cost, .. }: &Reservation) {
        if records.end() == self.rows_end {
            _ = self.files.rows.set_len(records.offset);
            self.rows_end = records.offset;
            self.account.refund(Resource::Disk, *cost);
        }
    }

    /// Writes the bytes in `range` of each row, which `piece` gives by the row's number. A row's
    /// first bytes bring its preamble, and its last bytes its checksum.
    pub(super) fn write<'a>(
        &self,
        Reservation { records, digest, .. }: &mut Reservation,
        ids: &[u64],
        preamble: &[u8],
        range: Range<usize>,
        piece: impl Fn(usize) -> VolatileSlice<'a>,
        buffer: &mut Vec<u8>,
    ) -> Result<(), Decline> {
        let (is_first, is_last) = (range.start == 0, range.end == records.row_bytes as usize);
        let head = if is_first { preamble } else { &[] };
        let stride = head.len() + range.len() + CHECKSUM_BYTES;
        buffer.resize(ids.len() * stride, 0);
        for (row, (record, &id)) in buffer.chunks_mut(stride).zip(ids).enumerate() {
            record[..head.len()].copy_from_slice(head);
            let (bytes, tail) = record[head.len()..].split_at_mut(range.len());
            piece(row).copy_to(bytes);
            digest.update(bytes, records.row_bytes as usize);
            tail.copy_from_slice(&self.reader.record_checksum(id, preamble, digest.value as u32));
        }
        let bytes = &buffer[..buffer.len() - if is_last { 0 } else { CHECKSUM_BYTES }];
        let offset = records.offset + (preamble.len() - head.len() + range.start) as u64;
        self.files
            .rows
            .write_all_at(bytes, offset)
            .or_else(|cause| self.directory.track(Err(cause)))
    }

    /// Appends the extents of records that are whole, so that a restart finds them.
    pub(super) fn commit(&mut self, reservation: &Reservation, ids: &[u64]) -> Result<(), Decline> {
        let (file, mut encoded) = (&self.files.extents, Vec::new());
        reservation.records.split(ids).for_each(|it| it.encode(self.reader.salt, &mut encoded));
        let written = file.write_all_at(&encoded, self.extents_end);
        self.directory.track(written.inspect_err(|_| _ = file.set_len(self.extents_end)))?;
        self.extents_end += encoded.len() as u64;
        Ok(())
    }
}
