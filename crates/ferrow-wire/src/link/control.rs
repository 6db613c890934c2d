//! What RMA needs of a link: messages in its sequence that are no sends.

use std::collections::VecDeque;

use bytes::Bytes;
use ferrow_core::{Message, MessageRef, SendError};

use super::{Context, Link};
use crate::frame::MessageKind;

impl Link {
    /// Queues a message that always has room, unless this side may have sent its end.
    pub(crate) fn send_control(
        &mut self,
        context: &mut Context,
        kind: MessageKind,
        tag: u64,
        metadata: &[u8],
        payload: &Bytes,
    ) {
        if !self.is_flushed() {
            let message = MessageRef::new(payload).with_tag(tag).with_metadata(metadata);
            self.outbox.push_control(&mut context.pool, kind, message, payload);
        }
    }

    /// A closing side stops answering, so that it can finish. But not while it has transfers of
    /// its own, or two such sides would wait for each other.
    pub(crate) fn answers_requests(&self) -> bool {
        !self.closing || self.transferring
    }

    /// Says whether this side has transfers under way, which a close waits for.
    pub(crate) fn set_transferring(&mut self, transferring: bool) {
        self.transferring = transferring;
    }

    /// The control messages that have arrived, oldest first.
    #[inline]
    pub(crate) fn controls(&mut self) -> &mut VecDeque<(MessageKind, Message)> {
        &mut self.inbox.controls
    }

    pub(crate) fn check_notice(&self, notice: &Message) -> Result<(), SendError> {
        if !notice.descriptors().is_empty() {
            return Err(SendError::CannotPassDescriptors);
        }
        self.check_sizes(notice.borrowed())
    }

    pub(crate) fn send_queue_bytes(&self) -> u64 {
        self.send_queue_bytes
    }

    /// The offset up to which the peer has acknowledged the sequence.
    pub(crate) fn settled(&self) -> u64 {
        self.outbox.settled
    }

    pub(crate) fn has_peer_ended(&self) -> bool {
        self.peer_ended
    }
}
