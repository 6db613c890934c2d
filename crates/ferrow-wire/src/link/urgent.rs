//! Urgent messages, which overtake what is queued before them.
//!
//! Such a message takes its place in the sequence like any other, and so is acknowledged, replayed
//! and given its outcome like any other. But a *copy* of it runs ahead, outside the sequence and its
//! credit. Both sides number urgent messages, and the receiver delivers each number once, from
//! whichever comes first. A copy that is lost with its stream costs only time.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes};
use ferrow_core::{Class, Event, Loan, Message, MessageRef, SendError, Token};

use super::{Context, Link, check_size};
use crate::frame::{Head, LinkError, MessageKind};

/// So many urgent messages may pass a full queue, and run ahead of their originals.
const MAX_AHEAD: usize = 256;
/// A copy starts again on each stream. On streams that all end before it does, it would keep the
/// sequence from ever moving.
const MAX_COPIES: u8 = 2;
/// Once a link has sent an urgent message, it writes no more at a time, so that the next finds a gap
/// between frames and the answer is read.
const SHORT_TURN_BYTES: usize = 512 << 10;
/// Once it has received one from its own machine, it lets no more wait in the socket or the ring.
/// A network may need a larger window to stay busy.
const SHORT_WINDOW_BYTES: u64 = 2 << 20;
/// The number, the tag, and the lengths of the metadata and the payload.
const COPY_HEADER_BYTES: usize = 20;

/// The urgent sends that have no outcome yet.
#[derive(Debug, Default)]
pub(super) struct UrgentSends {
    queued: VecDeque<UrgentSend>,
    /// The number of the first of them.
    settled: u64,
    /// How many of them this stream has had a copy of, or needs none of.
    copied: usize,
    /// The end of the last one of which any stream has carried a copy.
    pub(super) reach: u64,
}

#[derive(Debug)]
struct UrgentSend {
    start: u64,
    end: u64,
    /// Its copy, but for the number.
    copy: Vec<u8>,
    copies: u8,
}

impl UrgentSends {
    /// Whether one may need a copy.
    #[inline]
    pub(super) fn has_new(&self) -> bool {
        self.copied < self.queued.len().min(MAX_AHEAD)
    }

    /// The next copy to write, on a stream that has got to `cursor` and may go on to `credit`.
    pub(super) fn next_copy(&mut self, cursor: u64, credit: u64) -> Option<&[u8]> {
        let is_soon_written =
            |it: &UrgentSend| it.end <= cursor || it.start == cursor && it.end <= credit;
        let needs_none = |it: &UrgentSend| it.end <= cursor || it.copies == MAX_COPIES;
        while self.has_new() && needs_none(&self.queued[self.copied]) {
            self.copied += 1;
        }
        // Later ones are looked at again once this one has been written.
        if !self.has_new() || is_soon_written(&self.queued[self.copied]) {
            return None;
        }
        let UrgentSend { end, copy, .. } = &mut self.queued[self.copied];
        copy[..8].copy_from_slice(&(self.settled + self.copied as u64).to_le_bytes());
        self.reach = self.reach.max(*end);
        Some(copy)
    }

    pub(super) fn count_copy(&mut self) {
        self.queued[self.copied].copies += 1;
        self.copied += 1;
    }

    /// Copies that were on their way may be lost.
    pub(super) fn handle_lost_stream(&mut self) {
        self.copied = 0;
    }

    #[inline]
    pub(super) fn settle(&mut self, offset: u64) {
        while self.queued.pop_front_if(|it| it.end <= offset).is_some() {
            (self.settled, self.copied) = (self.settled + 1, self.copied.saturating_sub(1));
        }
    }

    /// Takes over the sends of `other`, whose offsets become those that `moved` gives.
    pub(super) fn append(&mut self, other: Self, moved: impl Fn(u64) -> u64) {
        let moved =
            |it: UrgentSend| UrgentSend { start: moved(it.start), end: moved(it.end), ..it };
        self.queued.extend(other.queued.into_iter().map(moved));
    }
}

/// How many urgent messages have arrived in the sequence, and how many have been delivered.
#[derive(Debug, Default)]
pub(super) struct UrgentArrivals {
    originals: u64,
    delivered: u64,
    /// Those that count as delivered, and follow the message that is arriving.
    pub(super) held: Vec<Event>,
}

impl UrgentArrivals {
    /// Counts one in the sequence, and says whether it has yet to be delivered.
    pub(super) fn take_original(&mut self) -> bool {
        self.originals += 1;
        let is_new = self.originals > self.delivered;
        self.delivered += u64::from(is_new);
        is_new
    }

    pub(super) fn ahead(&self) -> u64 {
        self.delivered - self.originals
    }
}

impl Link {
    /// How much to write before the stream is read again, if there is a limit.
    #[inline]
    pub(crate) fn write_turn_bytes(&self) -> Option<usize> {
        let UrgentSends { queued, settled, .. } = &self.outbox.urgent;
        (*settled > 0 || !queued.is_empty()).then_some(SHORT_TURN_BYTES)
    }

    /// How far beyond what it has received the link gives credit.
    #[inline]
    pub(super) fn window(&self) -> u64 {
        match self.inbox.urgent.delivered > 0 && self.is_near {
            true => self.window_bytes.min(SHORT_WINDOW_BYTES),
            false => self.window_bytes,
        }
    }

    #[cold]
    pub(super) fn send_urgent(
        &mut self,
        context: &mut Context,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        let MessageRef { tag, metadata, payload, .. } = message;
        let bytes = metadata.len() + payload.len();
        check_size("urgent content in bytes", bytes, Message::MAX_URGENT_BYTES)?;
        self.check_sizes(message)?;
        // Without a replay, the two sides could lose count.
        let is_counted = self.class != Class::Unreliable;
        let may_pass = is_counted && !self.closing && self.outbox.urgent.queued.len() < MAX_AHEAD;
        if !(may_pass || self.admit(context, message, token)?) {
            return Ok(());
        } else if !is_counted {
            self.outbox.push(&mut context.pool, message, token);
            return Ok(());
        }
        let start = self.outbox.bytes.end();
        self.outbox.push_head(&mut context.pool, Head::new(MessageKind::Urgent, message, 0, start));
        self.outbox.bytes.copy(&mut context.pool, payload);
        self.outbox.finish_message(token);

        let mut copy = vec![0; 8];
        copy.put_u64_le(tag);
        copy.put_u16_le(metadata.len() as u16);
        copy.put_u16_le(payload.len() as u16);
        copy.extend([metadata, payload].into_iter().flatten());
        // What follows it on a stream stays as aligned as it was.
        copy.resize(copy.len().next_multiple_of(Message::LARGE_ALIGNMENT), 0);
        self.outbox.urgent.queued.push_back(UrgentSend {
            start,
            end: self.outbox.bytes.end(),
            copy,
            copies: 0,
        });
        Ok(())
    }

    /// Delivers the message of which `copy` is one, if it is the next that is due.
    #[cold]
    pub(super) fn handle_copy(
        &mut self,
        context: &mut Context,
        copy: &[u8],
    ) -> Result<(), LinkError> {
        let (mut header, body) =
            copy.split_at_checked(COPY_HEADER_BYTES).ok_or(LinkError::Malformed)?;
        let (number, tag) = (header.get_u64_le(), header.get_u64_le());
        let (metadata, rest) =
            body.split_at_checked(header.get_u16_le().into()).ok_or(LinkError::Malformed)?;
        let payload = rest.get(..header.get_u16_le().into()).ok_or(LinkError::Malformed)?;
        if number != self.inbox.urgent.delivered {
            return Ok(());
        } else if self.peer_ended {
            return Err(LinkError::MisplacedEnd);
        } else if self.class == Class::Unreliable || self.inbox.urgent.ahead() >= MAX_AHEAD as u64 {
            return Err(LinkError::CreditExceeded);
        } else if payload.len() > self.own.max_payload_bytes {
            return Err(LinkError::PayloadTooLarge(payload.len() as u32));
        }
        let mut aligned =
            Loan::private(payload.len()).map_err(|_| LinkError::OutOfMemory(payload.len()))?;
        aligned.copy_from_slice(payload);
        let message = Message::new(aligned).with_metadata(Bytes::copy_from_slice(metadata));
        self.inbox.urgent.delivered += 1;
        // An owner that has been given a part of a message expects the rest of it next.
        let is_held = self.inbox.has_moved_bytes();
        let events = if is_held { &mut self.inbox.urgent.held } else { &mut context.events };
        events.push(Event::Message {
            connection: self.connection,
            message: message.with_tag(tag).urgent(),
        });
        Ok(())
    }
}
