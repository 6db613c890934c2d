//! What has arrived, in the order in which it was sent.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use bytes::BytesMut;
use ferrow_wire::Receipt;
use zerocopy::FromBytes;

use super::header::{
    BARE, DATA, ECHO, GOODBYE, HEADER_BYTES, Header, MESSAGE, OFFER, Offer, PROBE, SIGNAL, VERSION,
};
use super::pulls::Pulls;
use super::{Channel, Phase, Queue};
use crate::raw::Packet;

/// The most that may wait to be taken. A peer that keeps to its credit stays far below.
const MAX_WAITING_BYTES: usize = 256 << 20;
/// What a packet that waits costs beside its bytes.
const PACKET_COST: usize = 128;

enum Arrival {
    /// What is left of written bytes, or else the payload of a message with this tag.
    Packet {
        packet: Packet,
        range: Range<usize>,
        tag: Option<u64>,
    },
    Signal(u16),
    /// The oldest pull.
    Pull,
}

/// What comes next on a channel.
pub(crate) enum Next<'a> {
    Nothing,
    Written(&'a [u8]),
    Message(u64, &'a [u8]),
    Signal(u16),
    /// [`Channel::take_pulled`] has this many bytes.
    Pulled(usize),
    /// Nothing more will come.
    End,
}

#[derive(Default)]
pub(super) struct Arrivals {
    order: VecDeque<Arrival>,
    /// That of the next packet, and the later ones that have overtaken it.
    sequence: u32,
    early: BTreeMap<u32, Packet>,
    waiting_bytes: usize,
    pub(super) pulls: Pulls,
}

impl Arrivals {
    #[inline]
    fn give_back(&mut self, queue: &mut Queue, packet: Packet) {
        self.waiting_bytes -= queue.bytes(&packet).len() + PACKET_COST;
        queue.give_back(packet);
    }

    #[inline]
    fn pop(&mut self, queue: &mut Queue) {
        match self.order.pop_front() {
            Some(Arrival::Packet { packet, .. }) => self.give_back(queue, packet),
            Some(Arrival::Signal(_)) => self.waiting_bytes -= PACKET_COST,
            Some(Arrival::Pull) | None => {}
        }
    }

    pub(super) fn discard(&mut self, queue: &mut Queue) {
        self.pulls.discard();
        while !self.order.is_empty() {
            self.pop(queue);
        }
    }

    pub(super) fn discard_early(&mut self, queue: &mut Queue) {
        while let Some((_, packet)) = self.early.pop_first() {
            self.give_back(queue, packet);
        }
    }
}

/// What says whose `packet` is.
#[inline]
pub(crate) fn token_of(packet: &[u8]) -> Option<u64> {
    Header::ref_from_prefix(packet).ok().map(|(header, _)| header.token.get())
}

#[cold]
fn protocol_error(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer sent {what}"))
}

impl Channel {
    /// Takes a packet that names this channel's seat. Anybody may have sent it.
    #[inline]
    pub(crate) fn handle_packet(&mut self, queue: &mut Queue, packet: Packet) {
        let bytes = queue.bytes(&packet);
        let header = Header::ref_from_prefix(bytes).ok().map(|(header, _)| header);
        let Some(header) = header.filter(|it| it.token == self.tokens[0] && self.is_working())
        else {
            return queue.give_back(packet);
        };
        self.arrivals.waiting_bytes += bytes.len() + PACKET_COST;
        if self.arrivals.waiting_bytes > MAX_WAITING_BYTES {
            self.fail(protocol_error("more than it had credit for"));
        }
        let sequence = header.sequence.get();
        if sequence != self.arrivals.sequence {
            if let Some(earlier) = self.arrivals.early.insert(sequence, packet) {
                self.arrivals.give_back(queue, earlier);
                self.fail(protocol_error("a packet twice"));
            }
            return;
        }
        self.take_in_order(queue, packet);
        while !self.arrivals.early.is_empty()
            && self.end.is_none()
            && let Some(packet) = self.arrivals.early.remove(&self.arrivals.sequence)
        {
            self.take_in_order(queue, packet);
        }
    }

    #[inline]
    fn take_in_order(&mut self, queue: &mut Queue, packet: Packet) {
        self.arrivals.sequence = self.arrivals.sequence.wrapping_add(1);
        let mut packet = Some(packet);
        self.take_apart(queue, &mut packet).unwrap_or_else(|cause| self.fail(cause));
        if let Some(packet) = packet {
            self.arrivals.give_back(queue, packet);
        }
        if let Some((_, until)) = &mut self.suspected_loss {
            *until = None;
        }
        if let Some(files) = &mut self.shared_memory {
            files.unlink();
        }
        if let Some(opening) = self.opening.as_mut().filter(|it| it.awaits_packet) {
            opening.is_reached = true;
            self.open_if_ready();
        }
    }

    /// Takes the `packet` if it has bytes for the owner.
    #[inline]
    fn take_apart(&mut self, queue: &mut Queue, packet: &mut Option<Packet>) -> io::Result<()> {
        let bytes = packet.as_ref().map_or(&[][..], |packet| queue.bytes(packet));
        let Ok((header, body)) = Header::read_from_prefix(bytes) else { return Ok(()) };
        if header.version != VERSION {
            let version = header.version;
            return Err(protocol_error(&format!(
                "a packet of version {version}, and not {VERSION}"
            )));
        }
        let is_wanted = matches!(self.phase, Phase::Opening | Phase::Open);
        let (mut range, mut tag, mut offer) = (HEADER_BYTES..bytes.len(), None, None);
        match header.kind {
            MESSAGE => {
                let first =
                    body.first_chunk().ok_or_else(|| protocol_error("a message with no tag"))?;
                (tag, range.start) = (Some(u64::from_le_bytes(*first)), range.start + first.len());
            }
            DATA => {}
            OFFER => {
                let (_, last) =
                    Offer::read_from_suffix(body).map_err(|_| protocol_error("half an offer"))?;
                (offer, range.end) = (Some(last), range.end - size_of::<Offer>());
            }
            kind => {
                self.take_other(kind, body, is_wanted)?;
                range = 0..0;
            }
        }
        if let Some(packet) = packet.take_if(|_| is_wanted && (tag.is_some() || !range.is_empty()))
        {
            self.arrivals.order.push_back(Arrival::Packet { packet, range, tag });
        }
        if let Some(offer) = offer.filter(|_| is_wanted) {
            if !(self.lends && self.arrivals.pulls.add(offer)) {
                return Err(protocol_error("an offer beyond the limits"));
            }
            self.arrivals.order.push_back(Arrival::Pull);
        }
        let receipt =
            Receipt { acknowledged: header.acknowledged.get(), credit: header.credit.get() };
        self.has_new_receipt |= std::mem::replace(&mut self.peers_receipt, receipt) != receipt;
        for _ in 0..header.pulled {
            queue.withdraw(
                self.offers.pop_front().ok_or_else(|| protocol_error("word of no offer"))?,
            );
        }
        Ok(())
    }

    fn take_other(&mut self, kind: u8, body: &[u8], is_wanted: bool) -> io::Result<()> {
        match (kind, body) {
            (BARE, _) => {}
            (GOODBYE, _) => self.end = Some(Ok(())),
            (SIGNAL, &[low, high]) if is_wanted => {
                self.arrivals.waiting_bytes += PACKET_COST;
                self.arrivals.order.push_back(Arrival::Signal(u16::from_le_bytes([low, high])));
            }
            (SIGNAL, [_, _]) => {}
            (PROBE | ECHO, _) => self
                .revocations
                .receive(kind, body)
                .ok_or_else(|| protocol_error("a wrong probe or echo"))?,
            _ => return Err(protocol_error("a packet of no known kind")),
        }
        Ok(())
    }

    /// Whether the owner has something to take, or a receipt to look at.
    #[inline]
    pub(crate) fn is_readable(&self) -> bool {
        self.phase == Phase::Open
            && (self.end.is_some()
                || self.has_new_receipt && self.is_attached
                || self.arrivals.order.front().is_some_and(|next| {
                    !(matches!(next, Arrival::Pull) && self.is_attached)
                        || self.arrivals.pulls.peek().is_some()
                }))
    }

    #[inline]
    pub(crate) fn receipt(&mut self) -> Receipt {
        self.has_new_receipt = false;
        self.peers_receipt
    }

    #[inline]
    pub(crate) fn peek<'a>(&'a self, queue: &'a Queue) -> Next<'a> {
        let ended = if self.end.is_some() { Next::End } else { Next::Nothing };
        match self.arrivals.order.front() {
            _ if self.phase != Phase::Open => Next::Nothing,
            Some(Arrival::Packet { packet, range, tag }) => {
                let bytes = &queue.bytes(packet)[range.clone()];
                tag.map_or(Next::Written(bytes), |tag| Next::Message(tag, bytes))
            }
            Some(&Arrival::Signal(signal)) => Next::Signal(signal),
            Some(Arrival::Pull) if !self.is_attached => Next::Pulled(0),
            Some(Arrival::Pull) => self.arrivals.pulls.peek().map_or(ended, Next::Pulled),
            None => ended,
        }
    }

    /// Moves past `bytes` of what is next, and past the packet or signal if that is all of it.
    #[inline]
    pub(crate) fn advance(&mut self, queue: &mut Queue, bytes: usize) {
        match self.arrivals.order.front_mut() {
            Some(Arrival::Packet { range, .. }) if bytes < range.len() => range.start += bytes,
            Some(Arrival::Pull) | None => {}
            Some(_) => self.arrivals.pop(queue),
        }
    }

    /// What was pulled, with its tag, if that comes next.
    pub(crate) fn take_pulled(&mut self) -> Option<(BytesMut, u64)> {
        let Arrivals { order, pulls, .. } = &mut self.arrivals;
        order.pop_front_if(|next| matches!(next, Arrival::Pull) && pulls.peek().is_some())?;
        pulls.take()
    }

    /// Ends the channel, since the owner has no use for what is next.
    pub(crate) fn reject_next(&mut self, queue: &mut Queue) -> io::Error {
        self.arrivals.discard(queue);
        self.end = Some(Err(protocol_error("a packet of the wrong kind")));
        protocol_error("a packet of the wrong kind")
    }

    /// Why nothing more will come, if that is a fault.
    pub(crate) fn fault(&self) -> Option<io::Error> {
        let cause = self.end.as_ref()?.as_ref().err()?;
        Some(io::Error::new(cause.kind(), cause.to_string()))
    }
}
