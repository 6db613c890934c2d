//! Filling packets and sending them, and offering what is too large for one.

use std::io::ErrorKind::{NotConnected, Unsupported, WouldBlock};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrow_wire::Receipt;
use zerocopy::IntoBytes;

use super::header::{
    BARE, DATA, GOODBYE, HEADER_BYTES, Header, MESSAGE, OFFER, Offer, SIGNAL, VERSION,
};
use super::{Channel, Phase, Purpose, Queue};
use crate::raw::Draft;

pub(crate) const MAX_OFFER_BYTES: usize = 128 << 20;
/// The most offers that the peer has yet to pull.
pub(super) const MAX_OFFERS: usize = 16;
/// No descriptor says when a provider that has turned something down is ready for it.
const RETRY_AFTER: Range<Duration> = Duration::from_micros(10)..Duration::from_millis(5);

/// What an offer is.
pub(crate) enum Piece {
    /// A part of a payload in a link's sequence.
    OfSequence(Range<usize>),
    /// All of the bytes, with their tag and the key to give back.
    Message { tag: u64, key: u64 },
}

#[derive(Default)]
pub(super) struct Outgoing {
    /// Bytes that wait for more to share their packet.
    draft: Option<Draft>,
    sequence: u32,
    receipt: Receipt,
    /// Whether the peer should get a packet even if there is nothing to put into it.
    pub(super) is_owed: bool,
}

impl Outgoing {
    pub(super) fn discard(&mut self, queue: &mut Queue) {
        self.draft.take().into_iter().for_each(|draft| queue.discard(draft));
    }
}

/// A pause after the provider has turned something down, which grows while it goes on doing so.
#[derive(Default)]
pub(super) struct Stall {
    is_on: bool,
    pause: Duration,
    pub(super) until: Option<Instant>,
}

impl Stall {
    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.is_on
    }

    #[inline]
    pub(super) fn note(&mut self, was_taken: bool) {
        if was_taken {
            self.pause = Duration::ZERO;
        } else if !std::mem::replace(&mut self.is_on, true) {
            self.pause = (2 * self.pause).clamp(RETRY_AFTER.start, RETRY_AFTER.end);
        }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if self.is_on && *self.until.get_or_insert(now + self.pause) <= now {
            (self.is_on, self.until) = (false, None);
        }
    }
}

#[inline]
fn append(queue: &Queue, draft: &mut Draft, bytes: &[u8]) {
    let start = draft.length;
    queue.room(draft)[start..][..bytes.len()].copy_from_slice(bytes);
    draft.length += bytes.len();
}

impl Channel {
    #[inline]
    pub(crate) fn is_usable(&self) -> bool {
        self.phase == Phase::Open && self.end.is_none() && self.suspected_loss.is_none()
    }

    #[inline]
    pub(super) fn has_room(&self, queue: &Queue) -> bool {
        self.is_usable() && queue.may_send(self.seat) && self.offers.len() < MAX_OFFERS
    }

    /// Says why nothing can be sent now. If that is for lack of room, `Writable` follows.
    #[cold]
    fn refusal(&mut self) -> io::Error {
        self.owes_writable = self.is_usable();
        if self.owes_writable || self.phase == Phase::Opening { WouldBlock } else { NotConnected }
            .into()
    }

    #[inline]
    fn check(&mut self, is_fine: bool) -> io::Result<()> {
        if is_fine { Ok(()) } else { Err(self.refusal()) }
    }

    /// The longest payload of a message in one packet.
    pub(crate) fn max_message_bytes(&self) -> usize {
        self.packet_bytes - HEADER_BYTES - size_of::<u64>()
    }

    /// Sends a whole message as one packet. `key` comes back once it has left.
    #[inline]
    pub(crate) fn send(
        &mut self,
        queue: &mut Queue,
        tag: u64,
        payload: &[u8],
        key: Option<u64>,
    ) -> io::Result<()> {
        let purpose = key.map(|key| Purpose::Send(Some(key)));
        let is_sent =
            self.is_usable() && self.post(queue, MESSAGE, [&tag.to_le_bytes(), payload], purpose);
        self.check(is_sent)
    }

    pub(crate) fn signal(&mut self, queue: &mut Queue, signal: u16) -> io::Result<()> {
        let is_sent =
            self.is_usable() && self.post(queue, SIGNAL, [&signal.to_le_bytes(), &[]], None);
        self.check(is_sent)
    }

    /// Takes as many of `bytes` as the packet that is being filled has room for, but no fewer than
    /// `at_least`. They go with the next packet or [`flush`](Self::flush).
    #[inline]
    pub(crate) fn write(
        &mut self,
        queue: &mut Queue,
        bytes: &[u8],
        at_least: usize,
    ) -> io::Result<usize> {
        // An offer may come to end the packet.
        let limit = self.packet_bytes - size_of::<Offer>();
        let is_full = self.outgoing.draft.as_ref().is_some_and(|it| it.length + at_least > limit);
        let has_room = self.is_usable() && (!is_full || self.post_draft(queue));
        self.check(has_room)?;
        let draft = match &mut self.outgoing.draft {
            Some(draft) => draft,
            none => match queue.draft(HEADER_BYTES) {
                Ok(draft) => none.insert(draft),
                Err(cause) => {
                    self.suspect_peer(cause);
                    return Err(NotConnected.into());
                }
            },
        };
        let fitting = bytes.len().min(limit - draft.length);
        append(queue, draft, &bytes[..fitting]);
        Ok(fitting)
    }

    /// Sends as much of `parts` as there is room for, and returns how much that was.
    pub(crate) fn write_stream(
        &mut self,
        queue: &mut Queue,
        parts: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let mut total = 0;
        for mut rest in parts.iter().map(|part| &**part) {
            while !rest.is_empty() {
                match self.write(queue, rest, 1) {
                    Ok(taken) => (total, rest) = (total + taken, &rest[taken..]),
                    Err(cause) => return if total == 0 { Err(cause) } else { Ok(total) },
                }
            }
        }
        self.post_draft(queue);
        Ok(total)
    }

    /// Lets the peer pull a `piece` of `bytes`, which must not be empty.
    pub(crate) fn offer(
        &mut self,
        queue: &mut Queue,
        bytes: &Bytes,
        piece: Piece,
    ) -> io::Result<()> {
        self.check(self.has_room(queue))?;
        if !self.lends {
            let problem = queue.lending_refusal().unwrap_or("the peer's provider lends no memory");
            return Err(io::Error::new(Unsupported, problem));
        }
        let (range, tag, key) = match piece {
            Piece::OfSequence(range) => (range, 0, None),
            Piece::Message { tag, key } => (0..bytes.len(), tag, Some(key)),
        };
        let mut draft = self.outgoing.draft.take().map_or_else(|| queue.draft(HEADER_BYTES), Ok)?;
        let written = draft.length;
        // A key says that its buffer is free.
        let exposed =
            queue.expose_bytes(self.seat, bytes, range.clone(), key.is_none(), Purpose::Send(key));
        if let Ok((_, window)) = &exposed {
            let offer = Offer {
                key: window.key.into(),
                address: window.address.into(),
                bytes: (range.len() as u32).into(),
                following: ((bytes.len() - range.end).min(MAX_OFFER_BYTES) as u32).into(),
                tag: tag.into(),
            };
            append(queue, &mut draft, offer.as_bytes());
        }
        let mut draft = Some(draft);
        let is_sent = exposed.is_ok() && self.transmit(queue, OFFER, &mut draft, None);
        if let Some(mut draft) = draft {
            draft.length = written;
            self.outgoing.draft = Some(draft);
            if written == HEADER_BYTES {
                self.outgoing.discard(queue);
            }
        }
        match exposed? {
            (exposure, _) if is_sent => self.offers.push_back(exposure),
            (exposure, _) => queue.retract(exposure),
        }
        self.check(is_sent)
    }

    #[inline]
    pub(crate) fn own_receipt(&self) -> Receipt {
        self.outgoing.receipt
    }

    /// Puts `receipt` into every later packet. If it `is_due`, one goes with the next flush.
    #[inline]
    pub(crate) fn acknowledge(&mut self, receipt: Receipt, is_due: bool) {
        self.outgoing.receipt = receipt;
        self.outgoing.is_owed |= is_due;
    }

    #[inline]
    pub(super) fn owes_packet(&self, queue: &Queue) -> bool {
        self.outgoing.draft.is_some()
            || self.outgoing.is_owed
            || self.arrivals.pulls.unreported() > 0
            || queue.needs_send(self.seat)
    }

    /// Sends what the peer should not have to wait for. What does not go stays due.
    #[inline]
    pub(crate) fn flush(&mut self, queue: &mut Queue) {
        if self.revocations.is_busy() {
            self.advance_revocations(queue);
        }
        if self.owes_packet(queue)
            && matches!(self.phase, Phase::Open | Phase::Closing { sent_goodbye: false, .. })
            && self.end.is_none()
            && self.suspected_loss.is_none()
        {
            match self.outgoing.draft {
                Some(_) => self.post_draft(queue),
                None => self.post(queue, BARE, [&[]; 2], None),
            };
        }
    }

    /// Returns whether it went. Its completion shows that all before it has left too.
    pub(super) fn send_goodbye(&mut self, queue: &mut Queue) -> bool {
        self.post(queue, GOODBYE, [&[]; 2], Some(Purpose::Send(None)))
    }

    /// Returns whether nothing is left waiting.
    #[inline]
    fn post_draft(&mut self, queue: &mut Queue) -> bool {
        self.outgoing.draft.is_none() || {
            let mut draft = self.outgoing.draft.take();
            let is_sent = self.transmit(queue, DATA, &mut draft, None);
            self.outgoing.draft = draft;
            is_sent
        }
    }

    /// Sends a packet of its own, behind what was written. Returns whether it went.
    #[inline]
    pub(super) fn post(
        &mut self,
        queue: &mut Queue,
        kind: u8,
        body: [&[u8]; 2],
        purpose: Option<Purpose>,
    ) -> bool {
        if !(self.post_draft(queue) && queue.may_send(self.seat)) {
            return false;
        }
        let Ok(mut draft) = queue.draft(HEADER_BYTES).map_err(|cause| self.suspect_peer(cause))
        else {
            return false;
        };
        body.iter().for_each(|part| append(queue, &mut draft, part));
        let mut draft = Some(draft);
        let is_sent = self.transmit(queue, kind, &mut draft, purpose);
        draft.into_iter().for_each(|draft| queue.discard(draft));
        is_sent
    }

    /// Takes the `draft` if it goes, and returns whether it did.
    #[inline]
    fn transmit(
        &mut self,
        queue: &mut Queue,
        kind: u8,
        draft: &mut Option<Draft>,
        purpose: Option<Purpose>,
    ) -> bool {
        let Some(unsent) = draft.as_mut().filter(|_| queue.may_send(self.seat)) else {
            return false;
        };
        let (Receipt { acknowledged, credit }, pulled) =
            (self.outgoing.receipt, self.arrivals.pulls.unreported());
        let header = Header {
            version: VERSION,
            kind,
            pulled,
            reserved: 0,
            sequence: self.outgoing.sequence.into(),
            token: self.tokens[1].into(),
            acknowledged: acknowledged.into(),
            credit: credit.into(),
        };
        queue.room(unsent)[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        match queue.send(self.seat, draft, purpose) {
            Ok(()) => self.stall.note(draft.is_none()),
            Err(cause) => self.suspect_peer(cause),
        }
        if draft.is_none() {
            self.outgoing.sequence = self.outgoing.sequence.wrapping_add(1);
            self.outgoing.is_owed = false;
            self.arrivals.pulls.report(pulled);
        }
        draft.is_none()
    }
}
