//! The memory that a server writes large batches into, by RMA.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ferrow_core::{Access, Region};
use ferrow_runtime::Endpoint;

use super::line::{Exchange, unexpected_reply};
use crate::Error;
use crate::protocol::{Reply, Request, RmaPart, SLOT_BYTES, SLOTS};

/// One connection's region, which is registered for as long as this lives.
pub(super) struct Registered {
    pub(super) region: Region,
    endpoint: Arc<Endpoint>,
}

impl Registered {
    pub(super) fn new(endpoint: &Arc<Endpoint>) -> Result<Self, ferrow_runtime::Error> {
        let region = Region::new(SLOTS as usize * SLOT_BYTES, Access::Write)?;
        endpoint.register(&region).map(|()| Self { region, endpoint: endpoint.clone() })
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        _ = self.endpoint.deregister_timeout(&self.region, Duration::ZERO);
    }
}

/// The parts of one fetch, as they land.
pub(super) struct Landing {
    region: Region,
    /// The notices that came before their turn.
    early: BTreeMap<u64, Vec<RmaPart>>,
    /// How many slots have been begun, and the parts of the last that have not.
    begun: u64,
    parts: VecDeque<RmaPart>,
    /// Where the current part starts and ends in the region.
    start: usize,
    end: usize,
    /// For a visitor that has no memory of its own to fill.
    scratch: Vec<u8>,
}

impl Landing {
    pub(super) fn new(region: Region) -> Self {
        let (early, parts, scratch) = Default::default();
        Self { region, early, begun: 0, parts, start: 0, end: 0, scratch }
    }

    /// Waits for the next part of the fetch `number`, and returns its reply and its length.
    pub(super) fn next(
        &mut self,
        exchange: &mut Exchange<'_>,
        number: u64,
    ) -> Result<(Reply, usize), Error> {
        loop {
            if let Some(RmaPart { reply, bytes }) = self.parts.pop_front() {
                (self.start, self.end) = (self.end, self.end + bytes as usize);
                return Ok((exchange.interpret(&reply)?, bytes as usize));
            } else if self.begun > 0 {
                exchange.notify(&Request::FreeSlot, number);
            }
            self.parts = self.await_slot(exchange, number)?.into();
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
    pub(super) fn copy(&mut self, offset: usize, bytes: usize) -> Result<&[u8], Error> {
        self.scratch.resize(self.scratch.len().max(bytes), 0);
        let copy = &mut self.scratch[..bytes];
        self.region.read(self.start + offset, copy).map_err(|_| unexpected_reply())?;
        Ok(copy)
    }

    fn await_slot(
        &mut self,
        exchange: &mut Exchange<'_>,
        number: u64,
    ) -> Result<Vec<RmaPart>, Error> {
        loop {
            if let Some(parts) = self.early.remove(&self.begun) {
                return Ok(parts);
            }
            match exchange.receive(number)?.0 {
                Reply::RmaWritten { sequence, parts }
                    if (self.begun..self.begun + SLOTS).contains(&sequence) =>
                {
                    self.early.insert(sequence, parts);
                }
                _ => return Err(unexpected_reply()),
            }
        }
    }
}
