use std::io;
use std::ops::Range;

use bytes::{Bytes, BytesMut};

/// How far one side has got with the other's messages. Both numbers count bytes, and never fall.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// How many have arrived.
    pub acknowledged: u64,
    /// How many may be sent, in all.
    pub credit: u64,
}

/// What a [`PacketChannel`] has next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    /// A message that was [sent](PacketChannel::send), with a payload of this many bytes.
    Message(usize),
    /// This many bytes are left of what was [written](PacketChannel::write).
    Written(usize),
    /// This many bytes are left of what was [lent](PacketChannel::lend).
    Lent(usize),
    /// This many bytes that were [offered](PacketChannel::offer) have arrived.
    Pulled(usize),
    /// A [signal](PacketChannel::signal), which is taken by being reported.
    Signal(u16),
}

/// A path that delivers packets whole and in order.
///
/// Once its stream's handshake is over, a connection that is not encrypted uses this in place of the
/// stream's bytes. It then needs no frames, and its receipts are the only credit. Most messages are a packet each. A burst of small ones, a
/// part of a long one and whatever has metadata are written as the bytes that a stream would carry.
///
/// Every poll looks at every local channel, so looking has to be cheap. A [remote](crate::Origin::Remote)
/// one is looked at when its stream is reported as readable, for a packet or a receipt, or as writable.
/// When it breaks, the connection resumes on another.
///
/// `WouldBlock` says that there is no room, and that nothing was sent. Any other error is final,
/// and [`peek`](Self::peek) reports it once it has given all that had arrived.
pub trait PacketChannel {
    /// Sends a message with a payload of at most 8 KiB. Returns false if it cannot just now.
    fn send(&mut self, tag: u64, payload: &[u8]) -> bool;

    /// Sends `bytes`, at most 8 KiB. Until the next flush it may wait for more to share its packet.
    ///
    /// # Errors
    /// As above.
    fn write(&mut self, bytes: &[u8]) -> io::Result<()>;

    /// Sends `payload` as one packet without copying it, if it can. Returns whether it did.
    ///
    /// # Errors
    /// As above.
    fn lend(&mut self, _payload: &Bytes) -> io::Result<bool> {
        Ok(false)
    }

    /// Lets the peer pull the first bytes of `range` from where they lie in `payload`, if it can.
    /// Returns how many that is. The rest of the payload comes next.
    ///
    /// # Errors
    /// As above.
    fn offer(&mut self, _payload: &Bytes, _range: Range<usize>) -> io::Result<usize> {
        Ok(0)
    }

    /// Sends a number, in order with the other packets.
    ///
    /// # Errors
    /// As above.
    fn signal(&mut self, signal: u16) -> io::Result<()>;

    /// Whether [`peek`](Self::peek) would have nothing to do. A poll of a local channel spins on this.
    fn is_idle(&self) -> bool {
        false
    }

    /// If the oldest packet is a message whose payload is shorter than `below`, this takes it,
    /// appends the payload to `buffer` and returns the tag.
    fn receive(&mut self, buffer: &mut BytesMut, below: usize) -> Option<u64>;

    /// The oldest packet that has not been read to its end.
    ///
    /// # Errors
    /// When the peer has gone. `InvalidData` says that it is at fault.
    fn peek(&mut self) -> io::Result<Option<Packet>>;

    /// Appends the next `bytes` of that packet, which is no message, to `buffer`.
    fn read(&mut self, buffer: &mut BytesMut, bytes: usize);

    /// Takes the whole of a [lent](Packet::Lent) packet where it lies, in the peer's memory.
    fn read_in_place(&mut self) -> Option<Bytes> {
        None
    }

    /// Takes a [pulled](Packet::Pulled) packet. A payload is not copied again if its pieces are
    /// adjacent parts of one buffer.
    fn take_pulled(&mut self) -> Option<BytesMut> {
        None
    }

    /// Says that the next `bytes` will be copied away as they come. So they should be pulled into
    /// small buffers that are reused, and not side by side into a large one.
    fn pull_apart(&mut self, _bytes: usize) {}

    /// Shows the peer `receipt`, before any later packet, and makes room for more.
    fn acknowledge(&mut self, receipt: Receipt);

    /// The peer's latest receipt, or the default until one has come. Asking may slow the peer down, so it is done only when needed.
    ///
    /// # Errors
    /// `InvalidData` when the peer is at fault.
    fn receipt(&mut self) -> io::Result<Receipt>;

    /// Sees to it that the peer hears of all that was sent or acknowledged.
    fn flush(&mut self);

    /// Has the network's descriptor signal the next packet and, with `awaits_receipt`, the next
    /// receipt. Returns false if one has come already. Only a local channel is asked.
    fn may_sleep(&mut self, _awaits_receipt: bool) -> bool {
        false
    }
}
