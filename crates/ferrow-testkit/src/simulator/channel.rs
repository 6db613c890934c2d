//! Packets between two hosts that share memory. As with `shm://`, the stream beside them carries
//! only wake-ups, and its end is theirs.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use ferrow_core::{Loan, Message};
use ferrow_wire::{Packet, PacketChannel, Receipt, StreamId};
use parking_lot::Mutex;

use super::Simulator;

/// The most loans that the reader of one channel holds. Few, so that short runs get past it.
const MAX_HELD: usize = 8;
/// The room that a packet takes beside the bytes that were written.
const HEADER_BYTES: usize = 64;

enum Queued {
    Message(u64, Bytes),
    Written(Bytes),
    Lent(Bytes),
    Signal(u16),
}

/// One direction of a channel.
#[derive(Default)]
pub(super) struct Ring {
    packets: VecDeque<Queued>,
    /// The room that is taken, and how much of that the next receipt gives back.
    taken_bytes: usize,
    consumed_bytes: usize,
    receipt: Receipt,
    /// Whether a receipt has come that the writer has not looked at.
    has_news: bool,
    reader_sleeps: bool,
    writer_sleeps: bool,
}

/// The outgoing and the incoming ring of one end.
pub(super) type Rings = [Arc<Mutex<Ring>>; 2];

/// Where a host's loans start and end.
#[derive(Clone, Default)]
pub(super) struct Loans(Arc<Mutex<BTreeMap<usize, usize>>>);

struct Listed(Loan, Loans);

impl Loans {
    pub(super) fn take(&self, bytes: usize) -> Option<Loan> {
        let loan = Loan::private(bytes).ok()?;
        self.0.lock().insert(loan.as_ptr().addr(), loan.as_ptr_range().end.addr());
        Some(Loan::new(Listed(loan, self.clone())))
    }

    fn has_aligned(&self, payload: &[u8]) -> bool {
        let start = payload.as_ptr().addr();
        start.is_multiple_of(Message::LARGE_ALIGNMENT)
            && self.0.lock().range(..=start).next_back().is_some_and(|(_, end)| start < *end)
    }
}

impl AsRef<[u8]> for Listed {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Listed {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl From<Listed> for Bytes {
    fn from(loan: Listed) -> Self {
        Self::from_owner(loan)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.1.0.lock().remove(&self.0.as_ptr().addr());
    }
}

/// A payload that counts as held for as long as it lives.
struct Counted {
    payload: Bytes,
    _count: Arc<()>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.payload
    }
}

pub(super) struct Channel {
    simulator: Simulator,
    stream: StreamId,
    outgoing: Arc<Mutex<Ring>>,
    incoming: Arc<Mutex<Ring>>,
    loans: Loans,
    held: Arc<()>,
    has_written: bool,
    has_acknowledged: bool,
    has_ended: bool,
}

impl Channel {
    pub(super) fn new(simulator: Simulator, stream: StreamId, rings: Rings, loans: Loans) -> Self {
        let [outgoing, incoming] = rings;
        let (has_written, has_acknowledged, has_ended) = Default::default();
        let held = Arc::default();
        Self {
            simulator,
            stream,
            outgoing,
            incoming,
            loans,
            held,
            has_written,
            has_acknowledged,
            has_ended,
        }
    }

    /// Takes the wake-ups that have arrived, and notices the end of the stream.
    pub(super) fn read_stream(&mut self) {
        let (mut wake_ups, mut world) = (BytesMut::new(), self.simulator.world());
        while !self.has_ended {
            match world.read(self.stream, [(&mut BytesMut::new(), 0), (&mut wake_ups, 1)]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                read => self.has_ended = !matches!(read, Ok(1)),
            }
        }
    }

    fn push(&mut self, packet: Queued) -> io::Result<()> {
        let mut ring = self.outgoing.lock();
        if ring.taken_bytes >= self.simulator.world().faults.buffer_bytes {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        ring.taken_bytes += HEADER_BYTES;
        if let Queued::Message(_, bytes) | Queued::Written(bytes) = &packet {
            ring.taken_bytes += bytes.len();
        }
        ring.packets.push_back(packet);
        self.has_written = true;
        Ok(())
    }
}

impl Ring {
    fn consume(&mut self) -> Option<Queued> {
        self.consumed_bytes += HEADER_BYTES;
        self.packets.pop_front()
    }
}

impl PacketChannel for Channel {
    fn send(&mut self, tag: u64, payload: &[u8]) -> bool {
        self.push(Queued::Message(tag, Bytes::copy_from_slice(payload))).is_ok()
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.push(Queued::Written(Bytes::copy_from_slice(bytes)))
    }

    fn lend(&mut self, payload: &Bytes) -> io::Result<bool> {
        if !self.loans.has_aligned(payload) || Arc::strong_count(&self.held) > MAX_HELD {
            return Ok(false);
        }
        let counted = Counted { payload: payload.clone(), _count: self.held.clone() };
        self.push(Queued::Lent(Bytes::from_owner(counted))).map(|()| true)
    }

    fn signal(&mut self, signal: u16) -> io::Result<()> {
        self.push(Queued::Signal(signal))
    }

    fn is_idle(&self) -> bool {
        let (outgoing, incoming) = (self.outgoing.lock(), self.incoming.lock());
        incoming.packets.is_empty()
            && !(self.has_ended || incoming.reader_sleeps || outgoing.writer_sleeps)
    }

    fn receive(&mut self, buffer: &mut BytesMut, below: usize) -> Option<u64> {
        let ring = &mut *self.incoming.lock();
        let &Queued::Message(tag, ref payload) = ring.packets.front()? else { return None };
        if payload.len() >= below {
            return None;
        }
        buffer.extend_from_slice(payload);
        ring.consumed_bytes += payload.len();
        ring.consume();
        Some(tag)
    }

    fn peek(&mut self) -> io::Result<Option<Packet>> {
        self.outgoing.lock().writer_sleeps = false;
        let mut ring = self.incoming.lock();
        ring.reader_sleeps = false;
        Ok(Some(match ring.packets.front() {
            Some(Queued::Message(_, payload)) => Packet::Message(payload.len()),
            Some(Queued::Written(bytes)) => Packet::Written(bytes.len()),
            Some(Queued::Lent(bytes)) => Packet::Lent(bytes.len()),
            Some(&Queued::Signal(signal)) => {
                ring.consume();
                Packet::Signal(signal)
            }
            None if self.has_ended => return Err(io::Error::other("its stream was closed")),
            None => return Ok(None),
        }))
    }

    fn read(&mut self, buffer: &mut BytesMut, bytes: usize) {
        let ring = &mut *self.incoming.lock();
        let left = match ring.packets.front_mut() {
            Some(Queued::Written(left)) => {
                ring.consumed_bytes += bytes;
                left
            }
            Some(Queued::Lent(left)) => left,
            _ => panic!("no packet was there to read"),
        };
        buffer.extend_from_slice(&left.split_to(bytes));
        if left.is_empty() {
            ring.consume();
        }
    }

    fn read_in_place(&mut self) -> Option<Bytes> {
        match self.incoming.lock().consume() {
            Some(Queued::Lent(payload)) => Some(payload),
            _ => panic!("no loan was there to take"),
        }
    }

    fn acknowledge(&mut self, receipt: Receipt) {
        let ring = &mut *self.incoming.lock();
        ring.taken_bytes -= std::mem::take(&mut ring.consumed_bytes);
        (ring.receipt, ring.has_news, self.has_acknowledged) = (receipt, true, true);
    }

    fn receipt(&mut self) -> io::Result<Receipt> {
        let mut ring = self.outgoing.lock();
        ring.has_news = false;
        Ok(ring.receipt)
    }

    fn flush(&mut self) {
        use std::mem::take;
        let reader = take(&mut self.has_written) && take(&mut self.outgoing.lock().reader_sleeps);
        let writer =
            take(&mut self.has_acknowledged) && take(&mut self.incoming.lock().writer_sleeps);
        if reader || writer {
            // A stream that is full wakes the peer anyway.
            _ = self.simulator.world().write(self.stream, &[IoSlice::new(&[0])]);
        }
    }

    fn may_sleep(&mut self, awaits_receipt: bool) -> bool {
        let (mut outgoing, mut incoming) = (self.outgoing.lock(), self.incoming.lock());
        (incoming.reader_sleeps, outgoing.writer_sleeps) = (true, awaits_receipt);
        incoming.packets.is_empty() && !(awaits_receipt && outgoing.has_news)
    }
}
