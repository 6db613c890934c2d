//! The two rings of a stream, as a channel of packets.

use std::io;

use bytes::{Bytes, BytesMut};
use ferrow_shm::{Borrowed, Borrower, Lender, LentRange, LoanPool, RingReader, RingWriter};
use ferrow_wire::{Packet, PacketChannel, Receipt};

use super::side_channel::SideChannel;

/// The kinds of packet.
const WRITTEN: u8 = 1;
const LENT: u8 = 2;
const SIGNAL: u8 = 3;
const MESSAGE: u8 = 4;
const TAG_BYTES: usize = size_of::<u64>();
/// The notice of a lent buffer comes within this many reads: one for each other buffer's.
const MAX_NOTICE_READS: usize = 256;

pub(crate) struct Rings {
    outgoing: RingWriter,
    incoming: RingReader,
    /// How much of the oldest incoming packet has been read.
    read_bytes: usize,
    /// What that packet lends.
    borrowed: Option<Borrowed>,
    /// Whether the peer has had a packet, or a receipt, since the last flush.
    has_written: bool,
    has_acknowledged: bool,
    /// Whether the peer was asked for a wake-up.
    is_asleep: bool,
    /// Why no more packets will come.
    end: Option<io::Error>,
    socket: SideChannel,
    /// Loans pass only between processes of one user.
    lender: Option<Lender>,
    borrower: Option<Borrower>,
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer put a malformed packet into the ring")
}

fn write(ring: &mut RingWriter, kind: u8, bytes: &[u8]) -> io::Result<()> {
    if ring.write(kind, [], bytes)? { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
}

impl Rings {
    pub(super) fn new(
        socket: SideChannel,
        outgoing: RingWriter,
        incoming: RingReader,
        loans: Option<LoanPool>,
    ) -> Self {
        Self {
            borrower: loans.is_some().then(|| Borrower::new(&incoming)),
            lender: loans.map(|pool| Lender::new(pool, &outgoing)),
            outgoing,
            incoming,
            read_bytes: 0,
            borrowed: None,
            has_written: false,
            has_acknowledged: false,
            is_asleep: false,
            end: None,
            socket,
        }
    }

    /// Reads the socket, and returns whether it needs another look.
    #[cold]
    pub(crate) fn read_socket(&mut self, hung_up: bool) -> bool {
        if self.end.is_none() {
            match self.socket.read(self.borrower.as_mut()) {
                Ok(false) if hung_up => self.end = Some(io::Error::other("its socket was closed")),
                Ok(more) => return more,
                Err(error) => self.end = Some(error),
            }
        }
        true
    }

    /// Lets the pool have the buffers that the peer is done with.
    pub(crate) fn reclaim_loans(&mut self) {
        self.lender.iter_mut().for_each(Lender::reclaim);
    }

    /// Has the peer unmap the buffers that are gone. Returns whether it still maps any.
    pub(crate) fn shrink_loans(&mut self) -> bool {
        self.lender.as_mut().is_some_and(|lender| lender.shrink(|notice| self.socket.tell(notice)))
    }

    /// What [`peek`](PacketChannel::peek) does for anything but bytes in the ring.
    #[cold]
    fn peek_other(&mut self) -> io::Result<Option<Packet>> {
        let Some((kind, bytes)) = self.incoming.peek()? else { return Ok(None) };
        match (kind, bytes.bytes()) {
            (SIGNAL, 2) => {
                let mut signal = [0; 2];
                bytes.copy_to(&mut signal);
                self.incoming.consume();
                Ok(Some(Packet::Signal(u16::from_le_bytes(signal))))
            }
            (LENT, LentRange::BYTES) => {
                let mut range = [0; LentRange::BYTES];
                bytes.copy_to(&mut range);
                let bytes = self.borrow(LentRange::from_bytes(range))?.bytes().bytes();
                Ok(Some(Packet::Lent(bytes - self.read_bytes)))
            }
            _ => Err(malformed()),
        }
    }

    fn borrow(&mut self, range: LentRange) -> io::Result<&Borrowed> {
        let borrower = self.borrower.as_mut().ok_or_else(malformed)?;
        // If reading the socket failed, as it does without a free descriptor, that is the cause.
        if let Some(error) = self.end.take_if(|_| borrower.awaits_notice(range)) {
            return Err(error);
        }
        for _ in 0..MAX_NOTICE_READS {
            if !borrower.awaits_notice(range) || !self.socket.read(Some(borrower))? {
                break;
            }
        }
        let borrowed = self.borrowed.take().map_or_else(|| borrower.borrow(range), Ok)?;
        Ok(self.borrowed.insert(borrowed))
    }

    #[cold]
    fn stay_awake(&mut self) {
        self.is_asleep = false;
        self.incoming.stay_awake();
        self.outgoing.stay_awake();
    }
}

impl PacketChannel for Rings {
    fn send(&mut self, tag: u64, payload: &[u8]) -> bool {
        self.has_written = true;
        self.outgoing.write(MESSAGE, tag.to_le_bytes(), payload).unwrap_or(false)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.has_written = true;
        write(&mut self.outgoing, WRITTEN, bytes)
    }

    fn lend(&mut self, payload: &Bytes) -> io::Result<bool> {
        let Some(lender) = &mut self.lender else { return Ok(false) };
        self.has_written = true;
        let write = |range: &[u8]| write(&mut self.outgoing, LENT, range);
        lender.lend(payload, |notice| self.socket.tell(notice), write)
    }

    fn signal(&mut self, signal: u16) -> io::Result<()> {
        self.has_written = true;
        write(&mut self.outgoing, SIGNAL, &signal.to_le_bytes())
    }

    fn is_idle(&self) -> bool {
        !(self.incoming.is_ready() || self.is_asleep || self.end.is_some())
    }

    fn receive(&mut self, buffer: &mut BytesMut, below: usize) -> Option<u64> {
        self.incoming.take_if(|kind, mut packet| {
            (kind == MESSAGE && packet.bytes().wrapping_sub(TAG_BYTES) < below).then(|| {
                let mut tag = [0; TAG_BYTES];
                packet.split_off(TAG_BYTES).copy_to(&mut tag);
                packet.append_to(buffer);
                u64::from_le_bytes(tag)
            })
        })
    }

    fn peek(&mut self) -> io::Result<Option<Packet>> {
        if self.is_asleep {
            self.stay_awake();
        }
        match self.incoming.peek()? {
            Some((MESSAGE, bytes)) if bytes.bytes() >= TAG_BYTES => {
                Ok(Some(Packet::Message(bytes.bytes() - TAG_BYTES)))
            }
            Some((WRITTEN, bytes)) if bytes.bytes() > 0 => {
                Ok(Some(Packet::Written(bytes.bytes() - self.read_bytes)))
            }
            Some(_) => self.peek_other(),
            None if self.end.is_none() => Ok(None),
            None => self.end.take().map_or(Ok(None), Err),
        }
    }

    #[inline]
    fn read(&mut self, buffer: &mut BytesMut, bytes: usize) {
        let packet = match (&self.borrowed, self.incoming.peek()) {
            (Some(borrowed), _) => borrowed.bytes(),
            (None, Ok(Some((_, packet)))) => packet,
            _ => return,
        };
        packet.slice(self.read_bytes, bytes).append_to(buffer);
        self.read_bytes += bytes;
        if self.read_bytes == packet.bytes() {
            (self.read_bytes, self.borrowed) = (0, None);
            self.incoming.consume();
        }
    }

    fn read_in_place(&mut self) -> Option<Bytes> {
        let view = self.borrowed.take()?.into_view();
        self.incoming.consume();
        Some(view)
    }

    #[inline]
    fn acknowledge(&mut self, Receipt { acknowledged, credit }: Receipt) {
        self.has_acknowledged = true;
        self.incoming.publish([acknowledged, credit]);
    }

    fn receipt(&mut self) -> io::Result<Receipt> {
        self.outgoing.receipt().map(|[acknowledged, credit]| Receipt { acknowledged, credit })
    }

    #[inline]
    fn flush(&mut self) {
        let reader_sleeps = std::mem::take(&mut self.has_written) && self.outgoing.take_sleeper();
        let writer_sleeps =
            std::mem::take(&mut self.has_acknowledged) && self.incoming.take_sleeper();
        if reader_sleeps || writer_sleeps {
            self.socket.wake();
        }
    }

    fn may_sleep(&mut self, awaits_receipt: bool) -> bool {
        self.is_asleep = true;
        self.incoming.may_sleep() && (!awaits_receipt || self.outgoing.may_sleep())
    }
}
