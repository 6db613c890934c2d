//! What has arrived, in order, and pulling what the peer offers.

use std::collections::VecDeque;
use std::io;

use bytes::{Bytes, BytesMut};
use ferrow_wire::RemoteKey;
use zerocopy::FromBytes;

use super::header::{BARE, DATA, ECHO, GOODBYE, Header, OFFER, Offer, PROBE, VERSION};
use super::pool::cut;
use super::sender::{MAX_OFFER_BYTES, MAX_OFFERS};
use super::{Channel, OperationContext, Phase};
use crate::raw::{Memory, Packet, Slot};

/// No further pull starts while this much has been started and not yet taken.
const PULL_AHEAD_BYTES: usize = 2 << 20;

enum Arrival {
    /// The bytes of a packet, from `start` on.
    Packet { slot: Slot, start: usize, immediate: Option<u32> },
    /// The oldest pull.
    Pull,
}

struct Pull {
    offer: Offer,
    immediate: Option<u32>,
    /// Where it will land, if the provider has turned it down once.
    sink: Memory,
    data: Option<BytesMut>,
}

/// What comes next on a channel.
pub(crate) enum Next<'a> {
    Nothing,
    Packet(&'a [u8], Option<u32>),
    /// [`Channel::take_pulled`] has it.
    Pulled,
    /// Nothing more will come.
    End,
}

#[derive(Default)]
pub(super) struct Arrivals {
    order: VecDeque<Arrival>,
    pulls: VecDeque<Pull>,
    /// How many pulls have ever been taken, reported to the peer, finished in a row, and started.
    taken: u64,
    reported: u64,
    finished: u64,
    started: u64,
    ahead_bytes: usize,
    may_pull: bool,
    /// What is left of a buffer that several offers fill.
    landing: BytesMut,
    /// How many of the bytes to pull next get a buffer for each offer instead.
    apart_bytes: usize,
}

impl Arrivals {
    #[inline]
    pub(super) fn has_pulls(&self) -> bool {
        !self.pulls.is_empty()
    }

    pub(super) fn has_pull_to_start(&self) -> bool {
        self.may_pull
            && self.started < self.taken + self.pulls.len() as u64
            && self.ahead_bytes < PULL_AHEAD_BYTES
            && self.started - self.finished < MAX_OFFERS as u64 / 2
    }

    #[inline]
    pub(super) fn unreported(&self) -> u8 {
        (self.finished - self.reported) as u8
    }

    #[inline]
    pub(super) fn report(&mut self, pulls: u8) {
        self.reported += u64::from(pulls);
    }

    fn pull(&mut self, number: u64) -> Option<&mut Pull> {
        self.pulls.get_mut(number.checked_sub(self.taken)? as usize)
    }

    pub(super) fn finish_pull(&mut self, number: u64, data: Option<BytesMut>) {
        if let Some(pull) = self.pull(number) {
            pull.data = data;
        }
        while self.pull(self.finished).is_some_and(|pull| pull.data.is_some()) {
            self.finished += 1;
        }
    }
}

fn protocol_error(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer sent {what}"))
}

impl Channel {
    #[inline]
    pub(super) fn take_packets(&mut self) {
        while self.end.is_none()
            && let Some(packet) = self.endpoint.next_packet()
        {
            self.take_packet(packet).unwrap_or_else(|cause| self.fail(cause));
        }
    }

    #[inline]
    fn take_packet(&mut self, Packet { slot, immediate }: Packet) -> io::Result<()> {
        let bytes = self.endpoint.bytes(&slot);
        let Some((header, rest)) = Header::read_from_prefix(bytes)
            .ok()
            .filter(|(header, _)| header.token == self.tokens[0])
        else {
            // A stranger can send to a connectionless endpoint.
            self.endpoint.give_back(slot);
            return if self.has_control_socket() {
                Ok(())
            } else {
                Err(protocol_error("no header"))
            };
        };
        let Header { version, kind, credits, pulled, .. } = header;
        if version != VERSION {
            return Err(protocol_error(&format!(
                "a packet of version {version}, and not {VERSION}"
            )));
        }
        if kind != GOODBYE && !self.credits.receive(credits, matches!(kind, DATA | OFFER)) {
            return Err(protocol_error("more than it had credit for"));
        }
        let (offer, body) = match (kind, Offer::read_from_prefix(rest)) {
            (DATA, _) => (None, Some(rest)),
            (OFFER, Ok((offer, body))) => (Some(offer), Some(body).filter(|body| !body.is_empty())),
            (BARE | GOODBYE, _) => (None, None),
            (PROBE | ECHO, _) => {
                self.revocations
                    .receive(kind, rest)
                    .ok_or_else(|| protocol_error("a wrong probe or echo"))?;
                (None, None)
            }
            _ => return Err(protocol_error("a packet of no known kind")),
        };
        let is_wanted = self.phase == Phase::Open;
        match body.map(|body| bytes.len() - body.len()).filter(|_| is_wanted) {
            Some(start) => {
                self.arrivals.order.push_back(Arrival::Packet { slot, start, immediate })
            }
            None => self.endpoint.give_back(slot),
        }
        for _ in 0..pulled {
            let exposure =
                self.offers.pop_front().ok_or_else(|| protocol_error("word of no offer"))?;
            self.endpoint.withdraw(exposure);
        }
        if let Some((_, until)) = &mut self.suspected_loss {
            *until = None;
        }
        if let Some(files) = &mut self.shared_memory {
            files.unlink();
        }
        if kind == GOODBYE {
            self.end = Some(Ok(()));
        }
        offer.filter(|_| is_wanted).map_or(Ok(()), |offer| self.take_offer(offer, immediate))
    }

    fn take_offer(&mut self, offer: Offer, immediate: Option<u32>) -> io::Result<()> {
        let Arrivals { order, pulls, taken, reported, .. } = &mut self.arrivals;
        if !(1..=MAX_OFFER_BYTES).contains(&(offer.bytes.get() as usize))
            || *taken + pulls.len() as u64 - *reported >= MAX_OFFERS as u64
        {
            return Err(protocol_error("an offer beyond the limits"));
        }
        order.push_back(Arrival::Pull);
        pulls.push_back(Pull { offer, immediate, sink: Memory::None, data: None });
        Ok(())
    }

    /// Until this is called offers wait, so that a caller who has yet to prove itself costs no
    /// memory.
    #[inline]
    pub(crate) fn allow_pulls(&mut self) {
        self.arrivals.may_pull = true;
    }

    /// Gives each offer among the next `bytes` a buffer of its own, whatever follows it.
    pub(crate) fn pull_apart(&mut self, bytes: usize) {
        let arrivals = &mut self.arrivals;
        arrivals.apart_bytes = bytes.saturating_sub(arrivals.ahead_bytes);
        if arrivals.apart_bytes > 0 {
            arrivals.landing = BytesMut::new();
        }
    }

    pub(super) fn start_pulls(&mut self) -> io::Result<()> {
        let arrivals = &mut self.arrivals;
        while arrivals.has_pull_to_start() {
            let pull = &mut arrivals.pulls[(arrivals.started - arrivals.taken) as usize];
            let Offer { key, address, bytes, following } = pull.offer;
            let bytes = bytes.get() as usize;
            if matches!(pull.sink, Memory::None) {
                if arrivals.landing.capacity() < bytes {
                    let following = if arrivals.apart_bytes > 0 { 0 } else { following.get() };
                    let whole = bytes + following as usize;
                    arrivals.landing = self.buffers.take(whole.min(MAX_OFFER_BYTES))?;
                }
                arrivals.apart_bytes = arrivals.apart_bytes.saturating_sub(bytes);
                pull.sink = Memory::Sink(cut(&mut arrivals.landing, bytes));
                if arrivals.landing.capacity() == 0 {
                    arrivals.landing = BytesMut::new();
                }
            }
            let place = RemoteKey { key: key.get(), address: address.get() };
            if !self.endpoint.transfer(
                &mut pull.sink,
                place,
                OperationContext::Pull(arrivals.started),
            )? {
                self.is_stalled = true;
                break;
            }
            arrivals.started += 1;
            arrivals.ahead_bytes += bytes;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_readable(&self) -> bool {
        !matches!(self.peek(), Next::Nothing)
    }

    #[inline]
    pub(crate) fn peek(&self) -> Next<'_> {
        match self.arrivals.order.front() {
            _ if self.phase != Phase::Open => Next::Nothing,
            Some(Arrival::Packet { slot, start, immediate }) => {
                Next::Packet(&self.endpoint.bytes(slot)[*start..], *immediate)
            }
            Some(Arrival::Pull) if self.arrivals.finished > self.arrivals.taken => Next::Pulled,
            _ if self.end.is_some() => Next::End,
            _ => Next::Nothing,
        }
    }

    /// Moves past `bytes` of the next packet, and gives its buffer back if that is all of it.
    #[inline]
    pub(crate) fn advance(&mut self, bytes: usize) {
        let is_used_up = |arrival: &mut Arrival| match arrival {
            Arrival::Packet { slot, start, .. } => {
                *start += bytes;
                *start >= self.endpoint.bytes(slot).len()
            }
            Arrival::Pull => false,
        };
        if let Some(Arrival::Packet { slot, .. }) = self.arrivals.order.pop_front_if(is_used_up) {
            self.endpoint.give_back(slot);
        }
    }

    /// Takes the next packet, whose buffer is posted again once its last view is dropped.
    pub(crate) fn keep_packet(&mut self) -> Bytes {
        match self.arrivals.order.pop_front_if(|next| matches!(next, Arrival::Packet { .. })) {
            Some(Arrival::Packet { slot, start, .. }) => self.endpoint.keep(slot).slice(start..),
            _ => Bytes::new(),
        }
    }

    /// What was pulled, with its immediate data, if that comes next.
    #[inline]
    pub(crate) fn take_pulled(&mut self) -> Option<(BytesMut, Option<u32>)> {
        if !(self.arrivals.has_pulls() && matches!(self.peek(), Next::Pulled)) {
            return None;
        }
        let arrivals = &mut self.arrivals;
        arrivals.order.pop_front();
        let Pull { data, immediate, .. } = arrivals.pulls.pop_front()?;
        let data = data?;
        arrivals.taken += 1;
        arrivals.ahead_bytes -= data.len();
        Some((data, immediate))
    }

    /// Why nothing more will come, if that is a fault.
    pub(crate) fn fault(&self) -> Option<io::Error> {
        let cause = self.end.as_ref()?.as_ref().err()?;
        Some(io::Error::new(cause.kind(), cause.to_string()))
    }

    pub(super) fn discard_arrivals(&mut self) {
        self.arrivals.pulls.clear();
        for arrival in self.arrivals.order.drain(..) {
            if let Arrival::Packet { slot, .. } = arrival {
                self.endpoint.give_back(slot);
            }
        }
    }
}
