use std::collections::VecDeque;

use bytes::Bytes;
use ferrow_core::support::BufferPool;
use ferrow_core::{Message, MessageRef, Outcome, Outcomes, Token};

use super::Unacknowledged;
use super::replay::ReplayBuffer;
use super::urgent::UrgentSends;
use crate::frame::{Head, MESSAGE_HEADER_BYTES, MessageKind};

/// A smaller payload is cheaper to copy than to write as a part of its own.
pub(crate) const ZERO_COPY_BYTES: usize = 16 << 10;
/// The most queued messages that hold descriptors open.
const MAX_WITH_DESCRIPTORS: usize = 64;

/// The sends that have no outcome yet. Each is known by the offset at which its bytes end.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    pub(super) bytes: ReplayBuffer,
    /// The offset before which every byte has its outcome.
    pub(super) settled: u64,
    /// The end of the last send that has its outcome.
    pub(super) last_settled_end: u64,
    pub(super) outcomes: Outcomes,
    ends: VecDeque<u64>,
    tokens: VecDeque<(u64, Token)>,
    /// Messages whose descriptors have not left, each with the offset at which it starts.
    pub(super) with_descriptors: VecDeque<(u64, Message)>,
    /// RMA has its own limits, so its messages take no room from sends.
    controls: Unacknowledged,
    pub(super) urgent: UrgentSends,
}

impl Outbox {
    #[inline]
    pub(super) fn queued_bytes(&self) -> u64 {
        (self.bytes.end() - self.settled).saturating_sub(self.controls.bytes())
    }

    /// Whether the whole sequence has its outcome.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.settled == self.bytes.end()
    }

    #[inline]
    pub(super) fn has_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }

    pub(super) fn queued_messages(&self) -> u64 {
        self.ends.len() as u64
    }

    #[inline]
    pub(super) fn is_full(&self, limit_bytes: u64) -> bool {
        self.queued_bytes() >= limit_bytes || self.with_descriptors.len() >= MAX_WITH_DESCRIPTORS
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        pool: &mut BufferPool,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) {
        self.push_head(pool, Head::new(MessageKind::Send, message, 0, self.bytes.end()));
        self.bytes.copy(pool, message.payload);
        self.finish_message(token);
    }

    #[inline(always)]
    pub(super) fn push_plain(&mut self, message: MessageRef<'_>) -> bool {
        let head = Head::new(MessageKind::Send, message, 0, self.bytes.end());
        let fits = self.bytes.copy_plain(head, message.payload);
        if fits {
            self.finish_message(None);
        }
        fits
    }

    /// Queues a message that went as one packet, and so without padding. There must be room.
    #[inline]
    pub(super) fn push_sent(&mut self, tag: u64, payload: &[u8]) {
        let message = MessageRef::new(payload).with_tag(tag);
        let unpadded =
            (MESSAGE_HEADER_BYTES as u64).wrapping_neg() % Message::LARGE_ALIGNMENT as u64;
        self.bytes.copy_plain(Head::new(MessageKind::Send, message, 0, unpadded), payload);
    }

    #[inline]
    pub(super) fn push_owned(
        &mut self,
        pool: &mut BufferPool,
        message: &Message,
        token: Option<Token>,
    ) {
        if !message.descriptors().is_empty() {
            self.with_descriptors.push_back((self.bytes.end(), message.clone()));
        }
        let descriptors = message.descriptors().len();
        self.push_head(
            pool,
            Head::new(MessageKind::Send, message.borrowed(), descriptors, self.bytes.end()),
        );
        self.push_payload(pool, message.payload());
        self.finish_message(token);
    }

    /// `payload` is that of `message`.
    pub(super) fn push_control(
        &mut self,
        pool: &mut BufferPool,
        kind: MessageKind,
        message: MessageRef<'_>,
        payload: &Bytes,
    ) {
        let start = self.bytes.end();
        self.push_head(pool, Head::new(kind, message, 0, self.bytes.end()));
        self.push_payload(pool, payload);
        self.controls.push(self.bytes.end(), self.bytes.end() - start);
    }

    #[inline]
    fn push_payload(&mut self, pool: &mut BufferPool, payload: &Bytes) {
        if payload.len() < ZERO_COPY_BYTES {
            self.bytes.copy(pool, payload);
        } else {
            self.bytes.hold(payload.clone());
        }
    }

    pub(super) fn push_head(&mut self, pool: &mut BufferPool, head: Head<'_>) {
        for part in [&head.header(), head.metadata, head.padding()] {
            self.bytes.copy(pool, part);
        }
    }

    #[inline]
    pub(super) fn finish_message(&mut self, token: Option<Token>) {
        self.ends.push_back(self.bytes.end());
        if let Some(token) = token {
            self.tokens.push_back((self.bytes.end(), token));
        }
    }

    /// Gives `outcome` to every send that ends at or before `offset`, and reports their tokens.
    pub(super) fn settle(&mut self, offset: u64, outcome: Outcome, mut report: impl FnMut(Token)) {
        let mut count = self.ends.len();
        if let Some(&last) = self.ends.back().filter(|last| **last <= offset) {
            self.last_settled_end = last;
            self.ends.clear();
        } else {
            count = self.ends.partition_point(|end| *end <= offset);
            self.last_settled_end =
                self.ends.drain(..count).next_back().unwrap_or(self.last_settled_end);
        }
        *match outcome {
            Outcome::Acknowledged => &mut self.outcomes.acknowledged,
            Outcome::Unknown => &mut self.outcomes.unknown,
            Outcome::NotSent => &mut self.outcomes.not_sent,
        } += count as u64;
        while let Some((_, token)) = self.tokens.pop_front_if(|(end, _)| *end <= offset) {
            report(token);
        }
        self.controls.settle(offset);
        self.urgent.settle(offset);
        self.settled = self.settled.max(offset);
        self.bytes.release(offset);
    }

    /// The end of the last queued message that lies wholly before `offset`.
    pub(super) fn last_end_before(&self, offset: u64) -> Option<u64> {
        let count = self.ends.partition_point(|end| *end <= offset);
        self.ends.get(count.checked_sub(1)?).copied()
    }

    /// The end of the oldest queued message.
    pub(super) fn first_end(&self) -> Option<u64> {
        self.ends.front().copied()
    }

    /// Queues the unsettled sends of `other`, which must start with a whole message.
    pub(super) fn append(&mut self, other: Self) {
        let start = self.bytes.end();
        let moved = |offset: u64| offset - other.settled + start;
        self.ends.extend(other.ends.into_iter().map(moved));
        self.tokens.extend(other.tokens.into_iter().map(|(end, token)| (moved(end), token)));
        let attached = other.with_descriptors.into_iter().filter(|(at, _)| *at >= other.settled);
        self.with_descriptors.extend(attached.map(|(at, message)| (moved(at), message)));
        self.urgent.append(other.urgent, moved);
        self.bytes.append(other.bytes, other.settled);
    }

    pub(super) fn shrink(&mut self, pool: &mut BufferPool) {
        self.bytes.shrink(pool);
        self.ends.shrink_to(16);
        self.tokens.shrink_to(16);
    }
}
