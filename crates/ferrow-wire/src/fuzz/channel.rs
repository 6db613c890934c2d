//! A channel whose packets and receipts are in the hands of a harness.

use std::collections::VecDeque;
use std::io;

use bytes::{Bytes, BytesMut};

use super::rig::Scripted;
use crate::network::{Packet, PacketChannel, Receipt};

pub(super) enum Queued {
    Message(u64, Bytes),
    Written(Bytes),
    Lent(Bytes),
    Signal(u16),
}

/// What the peer has put into the channel of the first stream.
#[derive(Default)]
pub(super) struct Channel {
    pub(super) unread: VecDeque<Queued>,
    pub(super) receipt: Receipt,
}

impl Scripted {
    fn with_channel<T>(&self, work: impl FnOnce(&mut Channel) -> T) -> T {
        work(self.world().channel.as_mut().expect("it was asked for its channel"))
    }
}

impl PacketChannel for Scripted {
    fn send(&mut self, _: u64, payload: &[u8]) -> bool {
        self.write(payload).is_ok()
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.world().streams[0].written.extend(bytes);
        Ok(())
    }

    fn signal(&mut self, _: u16) -> io::Result<()> {
        Ok(())
    }

    fn is_idle(&self) -> bool {
        let has_ended = self.world().streams[0].has_ended;
        !has_ended && self.with_channel(|channel| channel.unread.is_empty())
    }

    fn receive(&mut self, buffer: &mut BytesMut, below: usize) -> Option<u64> {
        let fits = |it: &mut Queued| matches!(it, Queued::Message(_, it) if it.len() < below);
        let Queued::Message(tag, payload) = self.with_channel(|it| it.unread.pop_front_if(fits))?
        else {
            return None;
        };
        buffer.extend_from_slice(&payload);
        Some(tag)
    }

    fn peek(&mut self) -> io::Result<Option<Packet>> {
        let has_ended = self.world().streams[0].has_ended;
        self.with_channel(|Channel { unread, .. }| match unread.front() {
            Some(Queued::Message(_, payload)) => Ok(Some(Packet::Message(payload.len()))),
            Some(Queued::Written(bytes)) => Ok(Some(Packet::Written(bytes.len()))),
            Some(Queued::Lent(bytes)) => Ok(Some(Packet::Lent(bytes.len()))),
            Some(&Queued::Signal(signal)) => Ok(unread.pop_front().map(|_| Packet::Signal(signal))),
            None if has_ended => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Ok(None),
        })
    }

    fn read(&mut self, buffer: &mut BytesMut, bytes: usize) {
        self.with_channel(|Channel { unread, .. }| {
            let Some(Queued::Written(left) | Queued::Lent(left)) = unread.front_mut() else {
                panic!("no packet was there to read")
            };
            buffer.extend_from_slice(&left.split_to(bytes));
            if left.is_empty() {
                unread.pop_front();
            }
        });
    }

    fn read_in_place(&mut self) -> Option<Bytes> {
        match self.with_channel(|channel| channel.unread.pop_front()) {
            Some(Queued::Lent(payload)) => Some(payload),
            _ => panic!("no loan was there to take"),
        }
    }

    fn acknowledge(&mut self, _: Receipt) {}

    fn receipt(&mut self) -> io::Result<Receipt> {
        Ok(self.with_channel(|channel| channel.receipt))
    }

    fn flush(&mut self) {}

    fn may_sleep(&mut self, _: bool) -> bool {
        self.with_channel(|channel| channel.unread.is_empty())
    }
}
