//! A link on a [`PacketChannel`]. The sequence of messages is the same as on a stream, but a send
//! goes straight into the channel, and the outbox holds only what has to wait or may have to be
//! sent again.

mod landing;
mod receive;
mod send;

use self::landing::Landing;
use super::{Context, Link};
use crate::frame::LinkError;
use crate::network::{PacketChannel, Receipt};

/// A longer message is cut into packets of this size, so that both sides copy at once.
const PACKET_BYTES: usize = 8 << 10;
/// An acknowledgement that nobody waits for is looked for after this many polls without a send.
/// A reply comes sooner than that, so a round trip never touches the peer's receipt.
const RECEIPT_AFTER_POLLS: u8 = 64;

const HEARTBEAT: u16 = 0;
const END: u16 = 1;
/// The next message is the copy of an urgent one.
const COPY: u16 = 2;
/// The cause is in the low byte.
const ABORT: u16 = 0x100;

/// What a link remembers between its turns on a channel.
#[derive(Debug, Default)]
pub(super) struct Pace {
    /// On a remote channel each packet has a price, so a burst is gathered and receipts are few.
    is_remote: bool,
    /// How much of what was written has yet to be written again, after a resume.
    behind: u64,
    /// How many messages had been delivered when a receipt was last shown.
    shown_messages: u64,
    /// Whether a message was sent since the last flush.
    in_burst: bool,
    polls_since_send: u8,
    /// Whether something waits for room or credit.
    is_stalled: bool,
    /// Whether a part of the oldest packet, which is lent, has been read.
    is_copying_loan: bool,
    /// Whether a copy has been announced and has yet to follow, from this side and from the peer.
    owes_copy: bool,
    expects_copy: bool,
    shown: Receipt,
    landing: Landing,
}

impl Link {
    /// Starts afresh for a stream that was just attached, and that may be a remote channel.
    pub(crate) fn reset_pace(&mut self, is_remote: bool) {
        self.pace =
            Pace { is_remote, landing: std::mem::take(&mut self.pace.landing), ..Pace::default() };
    }

    #[inline]
    pub(crate) fn is_on_remote_channel(&self) -> bool {
        self.pace.is_remote
    }

    /// Part of a message is worth no packet of its own: it settles no send.
    #[inline]
    fn owes_receipt(&self) -> bool {
        self.inbox.delivered != self.pace.shown_messages
            || self.owes_credit()
            || self.stream.as_ref().is_some_and(|stream| stream.writer.owes_frame)
    }

    #[inline]
    fn acknowledge(&mut self, channel: &mut dyn PacketChannel) {
        if self.pace.is_remote && !self.owes_receipt() {
            return;
        }
        self.pace.shown_messages = self.inbox.delivered;
        self.granted = self.credit_to_grant();
        let receipt = Receipt { acknowledged: self.received, credit: self.granted };
        if std::mem::replace(&mut self.pace.shown, receipt) != receipt {
            channel.acknowledge(receipt);
        }
    }

    /// Whether the peer's next receipt would change anything.
    #[inline]
    pub(crate) fn awaits_receipt(&self) -> bool {
        self.pace.is_stalled || !self.outbox.is_settled()
    }

    /// Counts one poll, and says whether it should look at the peer's receipt.
    #[inline]
    pub(crate) fn is_receipt_due(&mut self) -> bool {
        self.pace.polls_since_send = self.pace.polls_since_send.saturating_add(1);
        self.awaits_receipt()
            && (self.pace.polls_since_send >= RECEIPT_AFTER_POLLS
                || self.pace.is_stalled
                || self.owes_writable
                || self.closing
                || self.outbox.has_tokens())
    }

    /// Acts on the peer's receipt. Returns whether there may be more to send.
    pub(crate) fn take_receipt(
        &mut self,
        context: &mut Context,
        channel: &mut dyn PacketChannel,
    ) -> Result<bool, LinkError> {
        let receipt = channel.receipt().map_err(|_| LinkError::AcknowledgedUnsent)?;
        let Some(stream) = &mut self.stream else { return Ok(false) };
        if stream.reader.awaits_resume && receipt == Receipt::default() {
            return Ok(false);
        }
        stream.writer.cursor = self.written - self.pace.behind;
        if receipt.acknowledged > self.outbox.settled {
            stream.heartbeat.last_heard = context.now;
        }
        self.handle_receipt(context, receipt)?;
        self.pace.behind = self.stream.as_ref().map_or(0, |it| self.written - it.writer.cursor);
        Ok(self.pace.is_stalled || self.closing || self.pace.behind > 0)
    }

    pub(super) fn shrink_landing(&mut self, context: &mut Context) {
        self.pace.landing.shrink(&mut context.pool);
    }
}
