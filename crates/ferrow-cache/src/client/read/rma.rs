//! Receiving a large batch that the server writes into the connection's region by RMA.

use std::collections::{BTreeMap, VecDeque};

use ferrow_core::Region;

use crate::client::connection::{Exchange, unexpected_reply};
use crate::model::Result;
use crate::protocol::{Reply, Request, RmaPart, SLOT_BYTES, SLOTS};

/// The parts of one fetch, as they are written.
pub(super) struct RmaReceiver {
    region: Region,
    /// The notices that came before their turn.
    early: BTreeMap<u64, Vec<RmaPart>>,
    /// How many slots have been begun, and the parts of the last that have not.
    begun: u64,
    parts: VecDeque<RmaPart>,
    /// Where the current part starts and ends in the region.
    start: usize,
    end: usize,
    /// For a sink that has no memory of its own to fill.
    scratch: Vec<u8>,
}

impl RmaReceiver {
    pub(super) fn new(region: Region) -> Self {
        let (early, parts, scratch) = Default::default();
        Self { region, early, begun: 0, parts, start: 0, end: 0, scratch }
    }

    /// Waits for the next part of the fetch `number`, and returns its reply and its length.
    pub(super) fn next(
        &mut self,
        exchange: &mut Exchange<'_>,
        number: u64,
    ) -> Result<(Reply, usize)> {
        loop {
            if let Some(RmaPart { reply, bytes }) = self.parts.pop_front() {
                (self.start, self.end) = (self.end, self.end + bytes as usize);
                return Ok((exchange.decode(&reply)?, bytes as usize));
            } else if self.begun > 0 {
                exchange.notify(&Request::FreeSlot, number);
            }
            while !self.early.contains_key(&self.begun) {
                match exchange.receive(number)?.0 {
                    Reply::RmaWritten { sequence, parts }
                        if (self.begun..self.begun + SLOTS).contains(&sequence) =>
                    {
                        self.early.insert(sequence, parts)
                    }
                    _ => return Err(unexpected_reply()),
                };
            }
            self.parts = self.early.remove(&self.begun).unwrap_or_default().into();
            if self.parts.iter().map(|it| u64::from(it.bytes)).sum::<u64>() > SLOT_BYTES as u64 {
                return Err(unexpected_reply());
            }
            self.end = (self.begun % SLOTS) as usize * SLOT_BYTES;
            self.begun += 1;
        }
    }

    /// Copies from `offset` in the current part, and says whether that worked.
    pub(super) fn read(&self, offset: usize, out: &mut [u8]) -> bool {
        self.region.read(self.start + offset, out).is_ok()
    }

    /// A copy of some bytes of the current part.
    pub(super) fn copy(&mut self, offset: usize, bytes: usize) -> Result<&[u8]> {
        self.scratch.resize(self.scratch.len().max(bytes), 0);
        let copy = &mut self.scratch[..bytes];
        self.region.read(self.start + offset, copy).map_err(|_| unexpected_reply())?;
        Ok(copy)
    }
}
