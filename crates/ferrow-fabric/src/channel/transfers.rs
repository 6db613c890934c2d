//! The owner's own RMA: windows on its regions, and reads and writes of the peer's.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use ferrow_core::{Region, RmaError};
use ferrow_wire::{DirectRequestId, RemoteKey};

use super::pool::{ZeroedPool, cut};
use super::{Channel, ChannelEvent, OperationContext};
use crate::raw::{Exposure, Memory, RegionPart};

/// Transfers go in chunks, of which only a few are under way, so that on a provider with one
/// socket a heartbeat never waits behind a whole large one.
const CHUNK_BYTES: usize = 1 << 20;
const MAX_CHUNKS: usize = 8;
/// A smaller part of a write is cheaper to copy than to send as a chunk of its own.
const SMALL_PART_BYTES: usize = 32 << 10;

struct Chunk {
    memory: Memory,
    place: RemoteKey,
    tag: OperationContext,
}

struct Job {
    chunks_left: usize,
    /// What each chunk has read.
    read: Vec<Option<BytesMut>>,
}

#[derive(Default)]
pub(super) struct Transfers {
    jobs: BTreeMap<DirectRequestId, Job>,
    queued: VecDeque<Chunk>,
    under_way: usize,
}

impl Transfers {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    fn add(&mut self, ticket: DirectRequestId, mut place: RemoteKey, chunks: Vec<(Memory, usize)>) {
        self.jobs.insert(ticket, Job { chunks_left: chunks.len(), read: vec![None; chunks.len()] });
        for (index, (memory, bytes)) in chunks.into_iter().enumerate() {
            self.queued.push_back(Chunk {
                memory,
                place,
                tag: OperationContext::Transfer(ticket, index),
            });
            place.address = place.address.wrapping_add(bytes as u64);
        }
    }

    pub(super) fn finish(
        &mut self,
        ticket: DirectRequestId,
        index: usize,
        data: Option<BytesMut>,
    ) -> Option<ChannelEvent> {
        self.under_way -= 1;
        let job = self.jobs.get_mut(&ticket)?;
        (job.read[index], job.chunks_left) = (data, job.chunks_left - 1);
        if job.chunks_left > 0 {
            return None;
        }
        // The chunks were cut from one buffer, so joining them copies nothing.
        let mut whole = BytesMut::new();
        self.jobs.remove(&ticket)?.read.into_iter().flatten().for_each(|part| whole.unsplit(part));
        Some(ChannelEvent::Transferred(ticket, Ok(whole.freeze())))
    }
}

/// Joins each run of small parts into one.
fn coalesce(parts: Vec<Bytes>, buffers: &mut ZeroedPool) -> io::Result<Vec<Bytes>> {
    let is_small = |part: &Bytes| part.len() < SMALL_PART_BYTES;
    let join = |run: &[Bytes]| match run {
        [only] => Ok(only.clone()),
        _ => {
            let mut joined = buffers.take(run.iter().map(Bytes::len).sum())?;
            run.iter().for_each(|part| joined.extend_from_slice(part));
            Ok(joined.freeze())
        }
    };
    parts.chunk_by(|left, right| is_small(left) && is_small(right)).map(join).collect()
}

impl Channel {
    /// [`ChannelEvent::Withdrawn`] follows a [`withdraw`](Self::withdraw), or the channel's end.
    pub(crate) fn expose(
        &mut self,
        region: &Region,
        ticket: DirectRequestId,
    ) -> Option<(Exposure, RemoteKey)> {
        if !self.is_usable() || self.provider.check_lending().is_err() || region.size() == 0 {
            return None;
        }
        let exposed = self
            .endpoint
            .expose(Memory::Region(region.clone()), OperationContext::RemoteKey(ticket));
        exposed.inspect_err(|cause| tracing::warn!(%cause, "a region's RMA will be emulated")).ok()
    }

    pub(crate) fn write(&mut self, place: RemoteKey, parts: Vec<Bytes>, ticket: DirectRequestId) {
        let chunks = coalesce(parts, &mut self.buffers).map(|parts| {
            let pieces =
                parts.iter().flat_map(|part| part.chunks(CHUNK_BYTES).map(move |it| (part, it)));
            pieces.map(|(part, it)| (Memory::Source(part.slice_ref(it)), it.len())).collect()
        });
        self.begin(ticket, place, chunks);
    }

    pub(crate) fn read(&mut self, place: RemoteKey, bytes: usize, ticket: DirectRequestId) {
        let chunks = self.buffers.take(bytes).map(|mut buffer| {
            let sizes = (0..bytes).step_by(CHUNK_BYTES).map(|start| CHUNK_BYTES.min(bytes - start));
            sizes.map(|size| (Memory::Sink(cut(&mut buffer, size)), size)).collect()
        });
        self.begin(ticket, place, chunks);
    }

    /// Has the provider itself fill or read `range` of a region, in the chunks that `part` makes.
    pub(crate) fn transfer_region(
        &mut self,
        place: RemoteKey,
        range: Range<usize>,
        ticket: DirectRequestId,
        part: impl Fn(Range<usize>) -> Result<RegionPart, RmaError>,
    ) {
        let chunk = |start: usize| {
            let bytes = CHUNK_BYTES.min(range.end - start);
            let part = part(start..start + bytes).map_err(io::Error::other)?;
            Ok((Memory::Part(part), bytes))
        };
        self.begin(ticket, place, range.clone().step_by(CHUNK_BYTES).map(chunk).collect());
    }

    fn begin(
        &mut self,
        ticket: DirectRequestId,
        place: RemoteKey,
        chunks: io::Result<Vec<(Memory, usize)>>,
    ) {
        match chunks {
            Ok(chunks) if !chunks.is_empty() => {
                self.transfers.add(ticket, place, chunks);
                self.start_reads_and_writes();
            }
            nothing => {
                self.events.push(ChannelEvent::Transferred(ticket, nothing.map(|_| Bytes::new())))
            }
        }
    }

    pub(super) fn start_transfers(&mut self) -> io::Result<()> {
        while self.transfers.under_way < MAX_CHUNKS
            && self.is_usable()
            && let Some(Chunk { memory, place, tag }) = self.transfers.queued.front_mut()
        {
            if !self.endpoint.transfer(memory, *place, *tag)? {
                self.is_stalled = true;
                break;
            }
            self.transfers.queued.pop_front();
            self.transfers.under_way += 1;
        }
        Ok(())
    }
}
