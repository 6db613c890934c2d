//! An `shm://` stream: a ring each way, and the unix socket that set them up.
//!
//! Each side first sends the ring that it writes. From then on the socket carries only a byte to
//! wake a sleeper, and its end is the end of the stream.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};

use bytes::BytesMut;
use ferrow_shm::{RingReader, RingWriter};
use ferrow_wire::ReadBuffers;

/// It takes memory only as far as bytes have passed through it. With less, the two sides of a
/// stream of large messages keep waiting for each other.
const RING_BYTES: usize = 2 << 20;
/// Sent with a ring's descriptor. A `unix://` peer quotes it in its error.
const OFFER: &[u8] = b"shm:// 1";

pub(crate) struct Rings {
    pub(crate) outgoing: RingWriter,
    pub(crate) incoming: Option<RingReader>,
    /// Where the bytes of the socket land.
    scratch: BytesMut,
}

impl Rings {
    pub(crate) fn offer(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let (outgoing, descriptor) = RingWriter::create(RING_BYTES)?;
        ferrow_os::send(socket, &[IoSlice::new(OFFER)], &[descriptor])?;
        Ok(Self { outgoing, incoming: None, scratch: BytesMut::with_capacity(OFFER.len()) })
    }

    /// Reads the socket: the peer's offer, or wake-ups. Returns whether it may hold more.
    pub(crate) fn read_socket(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        let mut descriptors = Vec::new();
        self.scratch.clear();
        let buffers = [(&mut BytesMut::new(), 0), (&mut self.scratch, OFFER.len())];
        let received = ferrow_os::receive(socket, buffers, Some(&mut descriptors))?;
        if self.incoming.is_none() && received.bytes > 0 {
            let ([descriptor], OFFER) = (&descriptors[..], &self.scratch[..]) else {
                let problem =
                    "the peer offered no ring; it may be using unix:// where this side uses shm://";
                return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
            };
            self.incoming = Some(RingReader::open(descriptor.as_fd())?);
        }
        Ok(!received.drained)
    }

    #[inline]
    pub(crate) fn read(
        &mut self,
        socket: BorrowedFd<'_>,
        buffers: ReadBuffers<'_>,
    ) -> io::Result<usize> {
        let Some(ring) = &mut self.incoming else { return Ok(0) };
        let [(first, first_most), (second, second_most)] = buffers;
        let mut bytes = if first_most > 0 { ring.read(first, first_most)? } else { 0 };
        if bytes == first_most {
            bytes += ring.read(second, second_most)?;
        }
        if bytes > 0 && ring.take_sleeper() {
            wake(socket);
        }
        Ok(bytes)
    }

    #[inline]
    pub(crate) fn write(
        &mut self,
        socket: BorrowedFd<'_>,
        parts: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let bytes = self.outgoing.write(parts)?;
        if bytes == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        if self.outgoing.take_sleeper() {
            wake(socket);
        }
        Ok(bytes)
    }

    /// Asks the peer for a wake-up, and says whether it is safe to sleep until then.
    pub(crate) fn may_sleep(&self, awaits_room: bool) -> bool {
        self.incoming.as_ref().is_none_or(RingReader::may_sleep)
            && (!awaits_room || self.outgoing.may_sleep())
    }

    pub(crate) fn stay_awake(&self) {
        self.incoming.iter().for_each(RingReader::stay_awake);
        self.outgoing.stay_awake();
    }
}

#[cold]
fn wake(socket: BorrowedFd<'_>) {
    // A socket that is full already wakes the peer, and one that is broken shows in epoll.
    _ = ferrow_os::send(socket, &[IoSlice::new(&[0])], &[]);
}
