//! A group's selected channel, as the path under a link.

use std::io;
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use ferrow_wire::{Packet, PacketChannel, Receipt};

use super::Group;
use crate::channel::{Next, Piece};

/// A smaller payload is cheaper to copy than to pull.
const SMALLEST_OFFER_BYTES: usize = 128 << 10;
/// A payload is offered in pieces, so that a heartbeat never waits behind the whole of it.
const PIECE_BYTES: usize = 1 << 20;

impl PacketChannel for Group {
    #[inline]
    fn send(&mut self, tag: u64, payload: &[u8]) -> bool {
        let (channel, queue) = self.selected();
        channel.send(queue, tag, payload, None).is_ok()
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (channel, queue) = self.selected();
        channel.write(queue, bytes, bytes.len()).map(drop)
    }

    fn offer(&mut self, payload: &Bytes, range: Range<usize>) -> io::Result<usize> {
        if payload.len() < SMALLEST_OFFER_BYTES {
            return Ok(0);
        }
        let piece = range.start..range.end.min((range.start / PIECE_BYTES + 1) * PIECE_BYTES);
        let (channel, queue) = self.selected();
        match channel.offer(queue, payload, Piece::OfSequence(piece.clone())) {
            Ok(()) => Ok(piece.len()),
            Err(full) if full.kind() == io::ErrorKind::WouldBlock => Err(full),
            // Memory that cannot be registered can still be copied. Any other error comes again.
            Err(_) => Ok(0),
        }
    }

    fn signal(&mut self, signal: u16) -> io::Result<()> {
        let (channel, queue) = self.selected();
        channel.signal(queue, signal)
    }

    #[inline]
    fn receive(&mut self, buffer: &mut BytesMut, below: usize) -> Option<u64> {
        let (channel, queue) = self.selected();
        let Next::Message(tag, payload) = channel.peek(queue) else { return None };
        let length = Some(payload.len()).filter(|length| *length < below)?;
        buffer.extend_from_slice(payload);
        channel.advance(queue, length);
        Some(tag)
    }

    #[inline]
    fn peek(&mut self) -> io::Result<Option<Packet>> {
        let (channel, queue) = self.selected();
        Ok(Some(match channel.peek(queue) {
            Next::Nothing => return Ok(None),
            Next::Message(_, payload) => Packet::Message(payload.len()),
            Next::Written(bytes) => Packet::Written(bytes.len()),
            Next::Pulled(bytes) => Packet::Pulled(bytes),
            Next::Signal(signal) => {
                channel.advance(queue, 0);
                Packet::Signal(signal)
            }
            Next::End => {
                let closed =
                    || io::Error::new(io::ErrorKind::UnexpectedEof, "its endpoint was closed");
                return Err(channel.fault().unwrap_or_else(closed));
            }
        }))
    }

    #[inline]
    fn read(&mut self, buffer: &mut BytesMut, bytes: usize) {
        let (channel, queue) = self.selected();
        if let Next::Written(written) = channel.peek(queue) {
            buffer.extend_from_slice(&written[..bytes]);
            channel.advance(queue, bytes);
        }
    }

    fn take_pulled(&mut self) -> Option<BytesMut> {
        Some(self.selected().0.take_pulled()?.0)
    }

    fn pull_apart(&mut self, bytes: usize) {
        self.selected().0.pull_apart(bytes);
    }

    #[inline]
    fn acknowledge(&mut self, receipt: Receipt) {
        let channel = self.selected().0;
        channel.acknowledge(receipt, receipt != channel.own_receipt());
    }

    #[inline]
    fn receipt(&mut self) -> io::Result<Receipt> {
        Ok(self.selected().0.receipt())
    }

    #[inline]
    fn flush(&mut self) {
        let (channel, queue) = self.selected();
        channel.flush(queue);
    }
}
