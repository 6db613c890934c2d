//! The owner's own RMA: windows on its regions, and reads and writes of the peer's.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use ferrow_core::{Direction, Region, RmaError};
use ferrow_wire::{DirectRequestId, RemoteKey};

use super::{Channel, ChannelEvent, Purpose, Queue};
use crate::raw::{Exposure, Memory, RegionPart, cut};

/// Transfers go in chunks, of which only a few are under way, so that on a provider with one
/// socket a heartbeat never waits behind a whole large one.
const CHUNK_BYTES: usize = 1 << 20;
const MAX_CHUNKS: usize = 8;
/// A smaller part of a write is cheaper to copy than to send as a chunk of its own, or to register.
const SMALL_PART_BYTES: usize = 32 << 10;

struct Chunk {
    memory: Memory,
    place: RemoteKey,
    tag: Purpose,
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
    /// Whether the peer has ever had a window.
    pub(super) has_exposed: bool,
}

impl Transfers {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    fn add(&mut self, ticket: DirectRequestId, mut place: RemoteKey, chunks: Vec<(Memory, usize)>) {
        self.jobs.insert(ticket, Job { chunks_left: chunks.len(), read: vec![None; chunks.len()] });
        for (index, (memory, bytes)) in chunks.into_iter().enumerate() {
            self.queued.push_back(Chunk { memory, place, tag: Purpose::Transfer(ticket, index) });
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

impl Channel {
    /// An empty buffer with a capacity of `bytes`, which costs no registration when it is reused.
    pub(crate) fn buffer(&self, queue: &mut Queue, bytes: usize) -> io::Result<BytesMut> {
        queue.sink(self.seat, bytes)
    }

    /// Joins each run of small parts into one.
    fn coalesce(&self, queue: &mut Queue, parts: Vec<Bytes>) -> io::Result<Vec<Bytes>> {
        let is_small = |part: &Bytes| part.len() < SMALL_PART_BYTES;
        let join = |run: &[Bytes]| match run {
            [only] if !(is_small(only) && self.provider.quirks.card_class.is_some()) => {
                Ok(only.clone())
            }
            _ => {
                let mut joined = self.buffer(queue, run.iter().map(Bytes::len).sum())?;
                run.iter().for_each(|part| joined.extend_from_slice(part));
                Ok(joined.freeze())
            }
        };
        parts.chunk_by(|left, right| is_small(left) && is_small(right)).map(join).collect()
    }

    /// [`ChannelEvent::Withdrawn`] follows a [`withdraw`](Self::withdraw), or the channel's end.
    pub(crate) fn expose(
        &mut self,
        queue: &mut Queue,
        region: &Region,
        ticket: DirectRequestId,
    ) -> Option<(Exposure, RemoteKey)> {
        if !(self.is_usable() && self.lends) || region.size() == 0 {
            return None;
        }
        let exposed = queue.expose_region(self.seat, region, Purpose::Window(ticket));
        self.transfers.has_exposed |= exposed.is_ok();
        exposed.inspect_err(|cause| tracing::warn!(%cause, "a region's RMA will be emulated")).ok()
    }

    /// Starts to read or write the peer's memory at `place`.
    pub(crate) fn transfer(
        &mut self,
        queue: &mut Queue,
        place: RemoteKey,
        direction: Direction,
        ticket: DirectRequestId,
    ) {
        match self.chunks(queue, direction) {
            Ok(chunks) if !chunks.is_empty() => {
                self.transfers.add(ticket, place, chunks);
                self.start_reads_and_writes(queue);
            }
            nothing => {
                self.events.push(ChannelEvent::Transferred(ticket, nothing.map(|_| Bytes::new())))
            }
        }
    }

    /// The memory of a transfer in chunks, each with its length.
    fn chunks(&self, queue: &mut Queue, direction: Direction) -> io::Result<Vec<(Memory, usize)>> {
        let ranges = |whole: Range<usize>| {
            whole
                .clone()
                .step_by(CHUNK_BYTES)
                .map(move |start| start..whole.end.min(start + CHUNK_BYTES))
        };
        let parts = |whole, part: &dyn Fn(Range<usize>) -> Result<RegionPart, RmaError>| {
            let chunk = |range: Range<usize>| {
                Ok((Memory::Part(part(range.clone()).map_err(io::Error::other)?), range.len()))
            };
            ranges(whole).map(chunk).collect()
        };
        match direction {
            Direction::Read(bytes) => {
                let mut buffer = self.buffer(queue, bytes)?;
                Ok(ranges(0..bytes)
                    .map(|it| (Memory::Sink(cut(&mut buffer, it.len())), it.len()))
                    .collect())
            }
            Direction::Write(parts) => {
                let chunks = self.coalesce(queue, parts)?.into_iter().flat_map(|part| {
                    ranges(0..part.len())
                        .map(move |it| (Memory::Source(part.slice(it.clone())), it.len()))
                });
                Ok(chunks.collect())
            }
            Direction::ReadInto(local, range) => parts(range, &|it| RegionPart::sink(&local, it)),
            Direction::WriteFrom(local, range) => {
                parts(range, &|it| RegionPart::source(&local, it))
            }
        }
    }

    pub(super) fn start_transfers(&mut self, queue: &mut Queue) -> io::Result<()> {
        while self.transfers.under_way < MAX_CHUNKS
            && self.is_usable()
            && let Some(Chunk { memory, place, tag }) = self.transfers.queued.front_mut()
        {
            let is_taken = queue.transfer(self.seat, memory, *place, *tag)?;
            self.stall.note(is_taken);
            if !is_taken {
                break;
            }
            self.transfers.queued.pop_front();
            self.transfers.under_way += 1;
        }
        Ok(())
    }
}
