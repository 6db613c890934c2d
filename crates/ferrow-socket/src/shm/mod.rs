//! An `shm://` stream: a unix socket, and a ring each way.
//!
//! Each side first offers the ring that it writes, and the handshake follows on the socket. From
//! then on packets go through the rings. The socket carries only wake-ups and the descriptors of
//! loans, and its end is the end of the stream.

mod channel;
mod doorbell;
mod side_channel;

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use bytes::BytesMut;
use ferrow_os::CloseOnFork;
use ferrow_shm::{LoanPool, RingReader, RingWriter};
use socket2::Socket;

pub(crate) use self::channel::Rings;
pub(crate) use self::doorbell::Doorbell;
use self::side_channel::SideChannel;
use crate::unix;

/// It takes memory only as far as bytes have passed through it. With less, the two sides of a
/// stream of large messages keep waiting for each other.
const RING_BYTES: usize = 2 << 20;
/// Sent with a ring's descriptor, and then `+` or `-` for whether this side exchanges loans with
/// the peer. A `unix://` peer quotes it in its error.
const OFFER: &[u8] = b"shm:// 2";

/// This side's ring, until the peer has offered its own.
pub(crate) struct Offer {
    ring: RingWriter,
    /// Only for a peer of the same user. Both sides have to say so, since a process that has
    /// changed its user looks to the peer as it was.
    loans: Option<LoanPool>,
    doorbell: Doorbell,
}

/// What the peer has offered.
pub(crate) struct PeerOffer {
    ring: RingReader,
    takes_loans: bool,
    doorbell: Option<OwnedFd>,
}

impl Offer {
    pub(crate) fn send(socket: &Socket, loans: &LoanPool, doorbell: &Doorbell) -> io::Result<Self> {
        let (ring, descriptor) = RingWriter::create(RING_BYTES)?;
        let loans = unix::is_same_user(socket).then(|| loans.clone());
        let parts = [OFFER, if loans.is_some() { b"+" } else { b"-" }].map(IoSlice::new);
        let mut descriptors = vec![descriptor];
        descriptors.extend(loans.as_ref().and_then(|_| doorbell.share().ok()));
        ferrow_os::send(socket.as_fd(), &parts, &descriptors)?;
        Ok(Self { ring, loans, doorbell: doorbell.clone() })
    }

    /// Reads the peer's offer. There is none at the end of the stream.
    pub(crate) fn receive(socket: &Socket) -> io::Result<Option<PeerOffer>> {
        let (mut text, mut descriptors) = (BytesMut::with_capacity(OFFER.len() + 1), Vec::new());
        let buffers = [(&mut BytesMut::new(), 0), (&mut text, OFFER.len() + 1)];
        ferrow_os::receive(socket.as_fd(), buffers, Some(&mut descriptors))?;
        let doorbell = (descriptors.len() == 2).then(|| descriptors.remove(1));
        let problem = match (&descriptors[..], text.strip_prefix(OFFER)) {
            _ if text.is_empty() => return Ok(None),
            ([ring], Some(sign)) => {
                let ring = RingReader::open(ring.as_fd())?;
                return Ok(Some(PeerOffer { ring, takes_loans: sign == b"+", doorbell }));
            }
            ([_], None) => format!(
                "the peer is of another release: it speaks \"{}\", and this side \"{}\"",
                text.escape_ascii(),
                OFFER.escape_ascii()
            ),
            _ => "the peer offered no ring; it may be using unix:// where this side uses shm://"
                .into(),
        };
        Err(io::Error::new(io::ErrorKind::InvalidData, problem))
    }

    pub(crate) fn pair(self, socket: &Arc<CloseOnFork<Socket>>, peer: PeerOffer) -> Rings {
        let loans = self.loans.filter(|_| peer.takes_loans);
        let doorbell = loans.as_ref().and(peer.doorbell).and_then(|it| self.doorbell.keep(it));
        Rings::new(SideChannel::new(socket.clone(), doorbell), self.ring, peer.ring, loans)
    }
}
