//! One caller's turn on a connection, and the memory that the connection shares with its server.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferrow_core::{Access, Message, Region};
use ferrow_runtime::Endpoint;
use ferrow_shm::StagingWriter;
use parking_lot::ReentrantMutexGuard;

use super::timeouts::{CLOSE_TIMEOUT, REPLY_TIMEOUT};
use super::{Connection, called_from_a_visitor, unexpected_reply, wait_interruptibly};
use crate::model::{Error, Key, Result};
use crate::protocol::{
    self, HandleId, Operation, PUT_BYTES, PUT_WINDOW, Reply, Request, SLOT_BYTES, SLOTS, Staged,
};

/// Shorter rows measure no faster by RMA than in messages.
const RMA_ROW_BYTES: usize = 128 << 10;
/// Fewer bytes than this travel in their message.
const STAGED_BYTES: usize = 32 << 10;

/// What passes from one turn to the next.
#[derive(Default)]
pub(super) struct State {
    sent: u64,
    /// The latest request to which any reply has been read.
    answered: u64,
    rma: Option<Registration>,
    staging: Option<StagingWriter>,
    /// For each slot of the staging block, the request that last used it.
    slots: [u64; PUT_WINDOW],
}

/// A region that is registered for as long as this lives.
struct Registration(Region, Arc<Endpoint>);

impl Drop for Registration {
    fn drop(&mut self) {
        _ = self.1.deregister_timeout(&self.0, Duration::ZERO);
    }
}

/// Exclusive use of a connection. Refusals become errors about the cache `key`.
pub(crate) struct Exchange<'a> {
    connection: &'a Connection,
    turn: ReentrantMutexGuard<'a, Cell<Option<State>>>,
    /// It goes back when the turn ends.
    state: State,
    key: &'a Key,
    handle: HandleId,
    pub(super) timeout: Duration,
}

impl<'a> Exchange<'a> {
    /// Waits for a turn on the connection. Operations go to `handle`.
    pub(super) fn begin(
        connection: &'a Connection,
        key: &'a Key,
        handle: Option<HandleId>,
    ) -> Result<Self> {
        if !connection.process.is_current() {
            return Err(Error::Invalid("this load was inherited across a fork".into()));
        }
        let turn = wait_interruptibly(Duration::MAX, |part| connection.state.try_lock_for(part))?;
        let turn = turn.unwrap_or_else(|| connection.state.lock());
        connection.check_responsive()?;
        let state = turn.take().ok_or_else(called_from_a_visitor)?;
        let handle = handle.unwrap_or(HandleId(0));
        Ok(Self { connection, turn, state, key, handle, timeout: REPLY_TIMEOUT })
    }

    pub(crate) fn is_local(&self) -> bool {
        self.connection.is_local
    }

    /// Sends an operation on the cache, and returns the number of the request.
    pub(crate) fn send(&mut self, operation: Operation, payload: Vec<u8>) -> Result<u64> {
        self.send_request(&Request::On(self.handle, operation), payload.into())
    }

    pub(super) fn send_request(&mut self, request: &Request, payload: Bytes) -> Result<u64> {
        self.send_message(Message::new(payload).with_metadata(protocol::encode(request)))
    }

    /// Sends a request about the fetch that has this number. It has no reply.
    pub(crate) fn notify(&self, request: &Request, number: u64) {
        self.connection.notify(request, number, CLOSE_TIMEOUT);
    }

    /// The next reply to request `number`. Replies to earlier ones, which their callers gave up
    /// or did not wait for, are skipped.
    pub(crate) fn receive(&mut self, number: u64) -> Result<(Reply, Message)> {
        let message = self.receive_message(number)?;
        Ok((self.decode(message.metadata())?, message))
    }

    /// A further reply to request `number`, with its payload at the start of `buffer`, and how long
    /// that is. It is `None`, and nothing is taken, if the payload does not fit.
    pub(crate) fn receive_into(
        &mut self,
        number: u64,
        buffer: &mut [u8],
    ) -> Result<Option<(Reply, usize)>> {
        let connection = self.connection;
        let receive = |part| match connection.inner.recv_into_timeout(buffer, part) {
            Err(ferrow_core::Error::BufferTooSmall { .. }) => Ok(None),
            received => received.map(Some),
        };
        match connection.wait(self.timeout, receive)? {
            Some((_, head)) if head.tag() != number => Err(unexpected_reply()),
            Some((bytes, head)) => Ok(Some((self.decode(head.metadata())?, bytes))),
            None => Ok(None),
        }
    }

    /// The reply to request `number`, unless it has been skipped.
    pub(crate) fn receive_unless_skipped(&mut self, number: u64) -> Result<Option<Reply>> {
        (self.state.answered < number).then(|| Ok(self.receive(number)?.0)).transpose()
    }

    pub(crate) fn decode(&self, reply: &[u8]) -> Result<Reply> {
        match protocol::decode(reply)? {
            Reply::Refused(refusal) => Err(refusal.about(self.key)),
            reply => Ok(reply),
        }
    }

    /// The region to fetch `rows` rows of about `row_bytes` into, if that is worth it and there is
    /// memory for one.
    pub(crate) fn region_for(&mut self, rows: usize, row_bytes: usize) -> Option<Region> {
        let Connection { endpoint, rma_bytes, .. } = self.connection;
        if row_bytes < RMA_ROW_BYTES || rows.saturating_mul(row_bytes) < (*rma_bytes)? {
            return None;
        } else if self.state.rma.is_none() {
            let region = Region::new(SLOTS as usize * SLOT_BYTES, Access::Write).ok()?;
            endpoint.register(&region).ok()?;
            self.state.rma = Some(Registration(region, endpoint.clone()));
        }
        self.state.rma.as_ref().map(|Registration(region, _)| region.clone())
    }

    /// Copies `parts` end to end into the staging block for the next request, if that is worth it.
    pub(crate) fn stage(&mut self, parts: &[&[u8]]) -> Result<Option<Staged>> {
        let bytes = parts.iter().map(|part| part.len()).sum();
        if !self.is_local() || bytes < STAGED_BYTES {
            return Ok(None);
        }
        if self.state.staging.is_none() {
            self.state.staging = Some(self.offer_staging()?);
        }
        // A request that was interrupted before it left has no reply to free its slot.
        let slots = self.state.slots.map(|user| if user > self.state.sent { 0 } else { user });
        self.state.slots = slots;
        let oldest = slots.into_iter().min().unwrap_or_default();
        if oldest > self.state.answered {
            self.receive_message(oldest)?;
        }
        // The first that is free, so that a client which waits for its puts touches few.
        let slot = slots.iter().position(|&user| user <= self.state.answered).unwrap_or_default();
        self.state.slots[slot] = self.state.sent + 1;
        let mut offset = slot * PUT_BYTES;
        for part in parts {
            self.state.staging.iter_mut().for_each(|block| block.write(offset, part));
            offset += part.len();
        }
        Ok(Some(Staged::new(slot * PUT_BYTES, bytes)))
    }

    /// Its reply is not waited for, which would skip those to earlier puts. If the server cannot
    /// map the block, it refuses the put.
    fn offer_staging(&mut self) -> Result<StagingWriter> {
        let create = || {
            let block = StagingWriter::create(PUT_WINDOW * PUT_BYTES)?;
            Ok((block.descriptor().try_clone_to_owned()?, block))
        };
        let (descriptor, block) = create().map_err(Error::io("make a staging block"))?;
        let offer = Message::default().with_metadata(protocol::encode(&Request::Stage));
        self.send_message(offer.with_descriptors(vec![descriptor])).map(|_| block)
    }

    fn send_message(&mut self, message: Message) -> Result<u64> {
        let (connection, message) = (self.connection, message.with_tag(self.state.sent + 1));
        connection
            .wait(self.timeout, |part| connection.inner.send_owned_timeout(&message, part))?;
        self.state.sent += 1;
        Ok(self.state.sent)
    }

    fn receive_message(&mut self, number: u64) -> Result<Message> {
        let connection = self.connection;
        loop {
            let message =
                connection.wait(self.timeout, |part| connection.inner.recv_timeout(part))?;
            self.state.answered = self.state.answered.max(message.tag());
            if message.tag() > number {
                return Err(unexpected_reply());
            } else if message.tag() == number {
                return Ok(message);
            }
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.turn.set(Some(std::mem::take(&mut self.state)));
    }
}
