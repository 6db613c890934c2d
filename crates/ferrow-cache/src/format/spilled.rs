//! A row as it lies on disk, and the read path that server and local clients share.
//!
//! A record is the row's preamble if it has one, its bytes, and a checksum that also covers its
//! id and its cache's generation. The file is read and never mapped, so that cutting it short
//! makes misses and no signal.

use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use nix::sys::stat::fstat;
use nix::sys::uio::{pread, preadv};

use crate::format::checksum::{RowDigest, checksum};
use crate::format::view::{Place, SIZES_BYTES, preamble_bytes};
use crate::model::{Layout, RowRef};

pub(crate) const CHECKSUM_BYTES: usize = 4;
/// Up to this size a second buffer costs the system call more than a copy does.
const COPIED_BYTES: usize = 4 << 10;
const KEPT_BYTES: usize = 4 << 20;
/// The most of a row that a scan holds at once.
const PIECE_BYTES: usize = 1 << 20;

/// Holds the row that was read last.
#[derive(Debug, Default)]
pub(crate) struct Scratch {
    bytes: Vec<u8>,
    layout: Option<Layout>,
}

impl Scratch {
    /// Lets go of the memory that an unusually long row took.
    pub(crate) fn shrink(&mut self) {
        if self.bytes.capacity() > KEPT_BYTES {
            self.bytes = Vec::new();
        }
    }

    /// Gives up the row that was read last, which has `row_bytes`.
    pub(crate) fn take_row(&mut self, row_bytes: usize) -> Bytes {
        let end = self.bytes.len() - CHECKSUM_BYTES;
        Bytes::from(std::mem::take(&mut self.bytes)).slice(end - row_bytes..end)
    }
}

/// A cache's file of rows, open for reading only.
#[derive(Clone, Debug)]
pub(crate) struct SpilledRows {
    pub(crate) file: Arc<OwnedFd>,
    /// Mixed into every checksum, so that another cache's files do not pass for this one's.
    pub(crate) salt: u32,
}

/// What is known of a record before its row is read. Only a scan shows whether it is true.
pub(crate) struct Head {
    pub(crate) layout: Layout,
    pub(crate) preamble: Vec<u8>,
    offset: u64,
}

impl SpilledRows {
    pub(crate) fn new(file: OwnedFd, generation: u64) -> Self {
        let salt = (generation.wrapping_mul(0xc2b2_ae3d_27d4_eb4f) >> 32) as u32;
        Self { file: file.into(), salt }
    }

    /// The checksum that ends a record, from that of its row's bytes.
    #[inline]
    pub(crate) fn record_checksum(
        &self,
        id: u64,
        preamble: &[u8],
        row_checksum: u32,
    ) -> [u8; CHECKSUM_BYTES] {
        let id = (id.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        let preamble = if preamble.is_empty() { 0 } else { checksum(preamble).rotate_left(16) };
        (row_checksum ^ preamble ^ id ^ self.salt).to_le_bytes()
    }

    /// The row at `place`, if it is whole.
    pub(crate) fn read<'a>(
        &self,
        id: u64,
        place: Place,
        common: Option<&Layout>,
        scratch: &'a mut Scratch,
    ) -> Option<RowRef<'a>> {
        let offset = place.disk_offset()?;
        if !place.has_preamble() {
            let bytes = self.record(id, offset, 0, common?.row_bytes(), &mut scratch.bytes)?;
            return Some(RowRef { layout: scratch.layout.insert(common?.clone()), bytes });
        }
        let [row_bytes, layout_bytes] = self.sizes(offset)?;
        let start = preamble_bytes(layout_bytes);
        let record = self.record(id, offset, start, row_bytes, &mut scratch.bytes)?;
        let layout = Layout::decode(&record[SIZES_BYTES..][..layout_bytes]).ok()?;
        RowRef::new(scratch.layout.insert(layout), &record[start..]).ok()
    }

    /// Reads a row without a preamble, which is as long as `out`. Says whether it was whole.
    #[inline]
    pub(crate) fn read_into(
        &self,
        id: u64,
        offset: u64,
        out: &mut [u8],
        scratch: &mut Scratch,
    ) -> bool {
        if out.len() > COPIED_BYTES {
            let mut found = [0; CHECKSUM_BYTES];
            let buffers = &mut [IoSliceMut::new(out), IoSliceMut::new(&mut found)];
            if preadv(&self.file, buffers, offset as i64) == Ok(out.len() + CHECKSUM_BYTES) {
                return found == self.record_checksum(id, &[], checksum(out));
            }
        }
        let row = self.record(id, offset, 0, out.len(), &mut scratch.bytes);
        row.map(|row| out.copy_from_slice(row)).is_some()
    }

    /// Reads no more of the record at `place` than its preamble.
    pub(crate) fn head(&self, place: Place, common: Option<&Layout>) -> Option<Head> {
        let offset = place.disk_offset()?;
        if !place.has_preamble() {
            return Some(Head { layout: common?.clone(), preamble: Vec::new(), offset });
        }
        let [row_bytes, layout_bytes] = self.sizes(offset)?;
        let mut preamble = vec![0; preamble_bytes(layout_bytes)];
        self.fill(&mut preamble, offset)?;
        let layout = Layout::decode(&preamble[SIZES_BYTES..][..layout_bytes]).ok()?;
        (layout.row_bytes() == row_bytes).then_some(Head { layout, preamble, offset })
    }

    /// Shows `visit` a row piece by piece, in bounded memory. It is `None` if the row then turns
    /// out not to be whole.
    pub(crate) fn scan(
        &self,
        id: u64,
        Head { layout, preamble, offset }: &Head,
        scratch: &mut Scratch,
        mut visit: impl FnMut(&[u8]),
    ) -> Option<()> {
        let (start, row_bytes, buffer) = (preamble.len(), layout.row_bytes(), &mut scratch.bytes);
        if row_bytes <= PIECE_BYTES {
            return self
                .record(id, *offset, start, row_bytes, buffer)
                .map(|it| visit(&it[start..]));
        }
        let (mut sum, mut found) = (RowDigest::default(), [0; CHECKSUM_BYTES]);
        for done in (0..row_bytes).step_by(PIECE_BYTES) {
            buffer.resize(PIECE_BYTES.min(row_bytes - done), 0);
            self.fill(buffer, offset + (start + done) as u64)?;
            sum.update(buffer, row_bytes);
            visit(buffer);
        }
        self.fill(&mut found, offset + (start + row_bytes) as u64)?;
        (found == self.record_checksum(id, preamble, sum.value as u32)).then_some(())
    }

    /// The sizes of the row and of the layout in the preamble at `offset`, if they can be true.
    fn sizes(&self, offset: u64) -> Option<[usize; 2]> {
        let mut sizes = [0; SIZES_BYTES];
        self.fill(&mut sizes, offset)?;
        let [row_bytes, layout_bytes] = [0, 4].map(|at| (&sizes[at..]).get_u32_le() as usize);
        // A damaged size must not be allocated.
        let is_damaged = layout_bytes > Layout::MAX_ENCODED_BYTES
            || row_bytes > Layout::MAX_ROW_BYTES
            || row_bytes > 1 << 20 && row_bytes as i64 > fstat(&self.file).ok()?.st_size;
        (!is_damaged).then_some([row_bytes, layout_bytes])
    }

    /// A record's preamble of `start` bytes and its row, if they match its checksum.
    #[inline]
    fn record<'a>(
        &self,
        id: u64,
        offset: u64,
        start: usize,
        row_bytes: usize,
        buffer: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        buffer.resize(start + row_bytes + CHECKSUM_BYTES, 0);
        self.fill(buffer, offset)?;
        let (record, found) = buffer.split_last_chunk()?;
        (*found == self.record_checksum(id, &record[..start], checksum(&record[start..])))
            .then_some(record)
    }

    #[inline]
    fn fill(&self, mut out: &mut [u8], mut offset: u64) -> Option<()> {
        while !out.is_empty() {
            match pread(&self.file, out, offset as i64) {
                Err(nix::Error::EINTR) => {}
                Ok(0) | Err(_) => return None,
                Ok(read) => (out, offset) = (&mut out[read..], offset + read as u64),
            }
        }
        Some(())
    }
}
