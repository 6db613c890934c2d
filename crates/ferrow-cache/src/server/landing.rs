//! A fetch whose parts are written into the client's memory, by RMA.

use bytes::Bytes;
use ferrow_core::{ConnectionId, Message, RegionHandle, RmaError, Token, Transfer, Transport};

use crate::protocol::{LIST_BYTES, Reply, RmaPart, SLOT_BYTES, SLOTS};

/// Fills the slots of the client's region in turn, each with as many parts as fit.
pub(super) struct Landing {
    pub(super) number: u64,
    region: RegionHandle,
    /// What the next slot is to hold. Rows that lie in a segment are still there.
    parts: Vec<RmaPart>,
    payloads: Vec<Bytes>,
    /// Counts of slots: those whose writes have started, have ended, and have been read.
    started: u64,
    pub(super) landed: u64,
    pub(super) vacated: u64,
}

impl Landing {
    pub(super) fn new(number: u64, region: RegionHandle) -> Self {
        let (parts, payloads) = Default::default();
        Self { number, region, parts, payloads, started: 0, landed: 0, vacated: 0 }
    }

    pub(super) fn has_room_for(&self, part: &Message) -> bool {
        let held =
            self.parts.iter().map(|it| (it.reply.len() + size_of::<u64>(), it.bytes as usize));
        let (reply_bytes, bytes) = held.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        self.parts.is_empty()
            || reply_bytes + part.metadata().len() <= LIST_BYTES
                && bytes + part.payload().len() <= SLOT_BYTES
    }

    pub(super) fn push(&mut self, part: &Message) {
        let bytes = part.payload().len() as u32;
        self.parts.push(RmaPart { reply: part.metadata().to_vec(), bytes });
        self.payloads.extend((bytes > 0).then(|| part.payload().clone()));
    }

    pub(super) fn discard(&mut self) {
        self.parts.clear();
        self.payloads.clear();
    }

    /// Writes what has been pushed. It is [`RmaError::Full`] until the client has vacated a slot.
    pub(super) fn write(
        &mut self,
        transport: &mut dyn Transport,
        connection: ConnectionId,
    ) -> Result<(), RmaError> {
        if self.parts.is_empty() {
            return Ok(());
        } else if self.started >= self.vacated.saturating_add(SLOTS) {
            return Err(RmaError::Full);
        }
        let notice = Reply::RmaWritten { sequence: self.started, parts: self.parts.clone() };
        let offset = self.started % SLOTS * SLOT_BYTES as u64;
        let transfer = Transfer::gather(self.region, offset, self.payloads.iter().cloned());
        let transfer = transfer.with_notice(Message::from(notice).with_tag(self.number));
        transport.rma().ok_or(RmaError::Unsupported)?.transfer(connection, &transfer, Token(0))?;
        self.started += 1;
        self.discard();
        Ok(())
    }

    /// Until then a later reply could overtake a notice.
    pub(super) fn has_settled(&self) -> bool {
        self.landed >= self.started
    }
}
