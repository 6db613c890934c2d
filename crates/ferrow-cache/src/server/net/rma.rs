//! A fetch whose parts are written into the client's memory, by RMA.

use bytes::Bytes;
use ferrow_core::{ConnectionId, Message, RegionHandle, RmaError, Token, Transfer, Transport};

use crate::protocol::{LIST_BYTES, Reply, RmaPart, SLOT_BYTES, SLOTS};

/// Fills the slots of the client's region in turn, each with as many parts as fit.
pub(crate) struct RmaWriter {
    /// The number of the fetch.
    pub(crate) number: u64,
    region: RegionHandle,
    /// What the next slot is to hold. Long rows are not copied out of their segment.
    parts: Vec<RmaPart>,
    payloads: Vec<Bytes>,
    /// Counts of slots: those whose writes have started, have ended, and have been read.
    pub(crate) started: u64,
    pub(crate) completed: u64,
    pub(crate) freed: u64,
}

impl RmaWriter {
    pub(crate) fn new(number: u64, region: RegionHandle) -> Self {
        let (parts, payloads) = Default::default();
        Self { number, region, parts, payloads, started: 0, completed: 0, freed: 0 }
    }

    pub(crate) fn has_room_for(&self, part: &Message) -> bool {
        let held =
            self.parts.iter().map(|it| (it.reply.len() + size_of::<u64>(), it.bytes as usize));
        let (reply_bytes, bytes) = held.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        self.parts.is_empty()
            || reply_bytes + part.metadata().len() <= LIST_BYTES
                && bytes + part.payload().len() <= SLOT_BYTES
    }

    pub(crate) fn push(&mut self, part: &Message) {
        let bytes = part.payload().len() as u32;
        self.parts.push(RmaPart { reply: part.metadata().to_vec(), bytes });
        self.payloads.extend((bytes > 0).then(|| part.payload().clone()));
    }

    pub(crate) fn discard(&mut self) {
        self.parts.clear();
        self.payloads.clear();
    }

    /// Writes what has been pushed. It is [`RmaError::Full`] until the client has freed a slot.
    pub(crate) fn write(
        &mut self,
        transport: &mut dyn Transport,
        connection: ConnectionId,
    ) -> Result<(), RmaError> {
        if self.parts.is_empty() {
            return Ok(());
        } else if self.started >= self.freed.saturating_add(SLOTS) {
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
}
