//! Receiving into a caller's buffer.
//!
//! Only the call itself can reach its buffer. So whoever polls wakes it as a long payload arrives,
//! and it moves the bytes out of the transport. If it gives up, the endpoint carries on for it.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};
use std::time::Duration;

use ferrow_core::support::copy;
use ferrow_core::{Bytes, ConnectionId, Counters, EndReason, Error, Loan, Message};

use super::Connection;
use super::mailbox::Status;
use super::receivers::Receiver;
use super::state::{FOREVER, State};

/// A call is woken once this much has arrived since it last looked, and its connection is paused
/// while it is further behind than that.
const WAKE_AT_BYTES: u64 = 256 << 10;
const PAUSE_AT_BYTES: u64 = 4 << 20;
/// One poll looks after this many connections, which take turns.
const CONNECTIONS_PER_POLL: usize = 64;

impl Connection {
    /// Waits for the next message, and puts its payload at the start of `buffer`. Returns the
    /// payload's length, and the message without it.
    ///
    /// A long payload goes to `buffer` as it arrives, so it takes no second buffer of its size.
    /// Whatever came before the call is copied.
    ///
    /// # Errors
    /// [`Error::BufferTooSmall`], which says how much is needed. The message stays the next one.
    /// [`Error::Ended`], as for [`recv`](Self::recv).
    pub fn recv_into(&self, buffer: &mut [u8]) -> Result<(usize, Message), Error> {
        self.recv_into_timeout(buffer, FOREVER)
    }

    /// [`recv_into`](Self::recv_into), or [`Error::TimedOut`]. If a part of the payload is in
    /// `buffer` by then, the endpoint takes a copy, so that any later receive gets all of it.
    pub fn recv_into_timeout(
        &self,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<(usize, Message), Error> {
        let mut call = Call::new(self, buffer);
        let message = self.block(timeout, |state: &mut State| call.attempt(state))?;
        call.finish(message)
    }

    /// [`recv_into`](Self::recv_into), as a future. Dropping it loses nothing, as with a timeout.
    /// One that is kept but no longer polled holds up the connection.
    pub async fn recv_into_async(&self, buffer: &mut [u8]) -> Result<(usize, Message), Error> {
        let mut call = Call::new(self, buffer);
        let message = self.block_async(|state: &mut State| call.attempt(state)).await?;
        call.finish(message)
    }
}

/// The calls that wait with a buffer, and the payloads that such calls have left behind.
#[derive(Default)]
pub(super) struct Fillings {
    /// Who takes each connection's next payload as it arrives. That mailbox is empty.
    by_connection: BTreeMap<ConnectionId, Filling>,
    /// The messages that a call has the start of, by its number.
    rests: BTreeMap<u64, Message>,
    served_last: Option<ConnectionId>,
}

enum Filling {
    /// The call with this number, which last looked when the connection had received `seen_bytes`.
    Call { number: u64, seen_bytes: u64, paused: bool },
    /// The endpoint, for a call that gave up.
    Endpoint(Loan),
    /// Nobody, since there was no memory to carry on. The connection is ending.
    Lost,
}

impl Fillings {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.by_connection.is_empty()
    }

    /// The connection after the one served last, going round.
    fn next_turn(&mut self) -> Option<ConnectionId> {
        let after = self.served_last.map_or(Bound::Unbounded, Bound::Excluded);
        let later = self.by_connection.range((after, Bound::Unbounded));
        self.served_last = later.chain(&self.by_connection).next().map(|(id, _)| *id);
        self.served_last
    }
}

struct Call<'a> {
    connection: &'a Connection,
    receiver: Receiver<'a>,
    buffer: &'a mut [u8],
    /// Its name in [`Fillings`], while it may have something there.
    number: Option<u64>,
    /// What the buffer lacks of a payload. It has all that comes before.
    missing: Range<usize>,
}

impl<'a> Call<'a> {
    fn new(connection: &'a Connection, buffer: &'a mut [u8]) -> Self {
        Self {
            connection,
            receiver: Receiver::new(connection),
            buffer,
            number: None,
            missing: 0..0,
        }
    }

    fn attempt(&mut self, state: &mut State) -> Option<Result<Message, Error>> {
        let outcome = self.advance(state);
        self.receiver.after(state, outcome)
    }

    fn advance(&mut self, state: &mut State) -> Option<Result<Message, Error>> {
        let id = self.connection.id;
        let rest = self.number.and_then(|number| state.fillings.rests.remove(&number));
        let has_begun = self.missing.start > 0 && self.is_filling(state);
        if let Some(message) = rest.or_else(|| (!has_begun).then(|| state.take_message(id))?) {
            self.leave(state);
            let (needed, given) =
                (message.payload_offset() + message.payload().len(), self.buffer.len());
            if needed > given {
                state.put_back(id, message);
                return Some(Err(Error::BufferTooSmall { needed, given }));
            }
            return Some(Ok(message));
        }
        let error = self.connection.end(state).or_else(|| self.take_arrived(state).err())?;
        self.leave(state);
        Some(Err(error))
    }

    fn is_filling(&self, state: &State) -> bool {
        let filling = state.fillings.by_connection.get(&self.connection.id);
        matches!(filling, Some(Filling::Call { number, .. }) if self.number == Some(*number))
    }

    /// Moves what has come of the next payload to the buffer, unless another has begun to.
    fn take_arrived(&mut self, state: &mut State) -> Result<(), Error> {
        let id = self.connection.id;
        if state.fillings.by_connection.contains_key(&id) && !self.is_filling(state) {
            return Ok(());
        }
        // A connection that is unknown has ended, and the event that says so is on its way.
        let Some(counters) = state.transport.counters(id) else { return Ok(()) };
        state.mailboxes.get_mut(&id).into_iter().for_each(|it| it.had_buffer = true);
        let missing = state.transport.receive_into(id, self.buffer)?;
        // A transport that has read for this call may have work for a leader that sleeps.
        let has_read = |it: Counters| it.bytes_received > counters.bytes_received;
        state.waiters.unflushed |= counters.awaits_buffer
            || missing.start > 0 && state.transport.counters(id).is_some_and(has_read);
        if missing.start > 0 {
            self.missing = missing;
        }
        let number = *self.number.get_or_insert_with(|| state.next_number());
        let filling = Filling::Call { number, seen_bytes: counters.bytes_received, paused: false };
        let before = state.fillings.by_connection.insert(id, filling);
        state.resume_after(id, before.as_ref());
        Ok(())
    }

    /// Lets another call take the connection's next payload.
    fn leave(&mut self, state: &mut State) {
        let id = self.connection.id;
        if self.is_filling(state) {
            let filling = state.fillings.by_connection.remove(&id);
            state.resume_after(id, filling.as_ref());
            state.waiters.wake(Some(id));
        }
        self.number = None;
    }

    /// The last copy may be long, so it is made without the lock.
    fn finish(self, message: Message) -> Result<(usize, Message), Error> {
        Ok((message.copy_into(self.buffer)?, message.with_payload(Bytes::new())))
    }

    /// Room for the whole payload, with a copy of what the buffer has of it.
    fn rescue(&self) -> Result<Loan, Error> {
        let mut own = Loan::private(self.missing.end)?;
        copy(&mut own[..self.missing.start], &self.buffer[..self.missing.start]);
        Ok(own)
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let Some(number) = self.number else { return };
        let (id, own) = (self.connection.id, (self.missing.start > 0).then(|| self.rescue()));
        let Ok(mut state) = self.connection.owner.driver.lock() else { return };
        let (rest, was_filling) = (state.fillings.rests.remove(&number), self.is_filling(&state));
        self.leave(&mut state);
        match (own, rest) {
            (Some(Ok(own)), Some(rest)) => state.put_back(id, join(own, rest)),
            (Some(Ok(own)), None) if was_filling => {
                state.fillings.by_connection.insert(id, Filling::Endpoint(own));
            }
            (Some(Err(error)), rest) if was_filling || rest.is_some() => state.give_up(id, &error),
            _ => {}
        }
    }
}

/// The whole message, of whose payload `own` has the start. All of it fits there.
fn join(mut own: Loan, rest: Message) -> Message {
    match rest.copy_into(&mut own) {
        Ok(bytes) => rest.with_payload(Bytes::from(own).slice(..bytes)),
        Err(_) => rest,
    }
}

impl State {
    /// Follows the payloads that are arriving, after a poll. A part of one is no event.
    #[inline(never)]
    pub(super) fn follow_fillings(&mut self) {
        for _ in 0..CONNECTIONS_PER_POLL.min(self.fillings.by_connection.len()) {
            let Some(id) = self.fillings.next_turn() else { return };
            if self.mailboxes.get(&id).is_none_or(|mailbox| mailbox.is_over()) {
                self.fillings.by_connection.remove(&id);
            }
            match self.fillings.by_connection.get_mut(&id) {
                Some(Filling::Endpoint(own)) => _ = self.transport.receive_into(id, own),
                Some(Filling::Call { seen_bytes, paused, .. }) => {
                    let counters = self.transport.counters(id).unwrap_or_default();
                    let behind = counters.bytes_received.saturating_sub(*seen_bytes);
                    if behind >= WAKE_AT_BYTES || counters.awaits_buffer {
                        self.waiters.wake(Some(id));
                    }
                    if behind >= PAUSE_AT_BYTES && !std::mem::replace(paused, true) {
                        _ = self.transport.set_paused(id, true);
                    }
                }
                Some(Filling::Lost) | None => {}
            }
        }
    }

    /// Ends the filling on a connection whose message has come. Returns the whole message, unless
    /// a call has the start of it.
    #[inline(never)]
    pub(super) fn end_filling(&mut self, id: ConnectionId, message: Message) -> Option<Message> {
        let filling = self.fillings.by_connection.remove(&id);
        self.resume_after(id, filling.as_ref());
        match filling {
            Some(Filling::Lost) => {
                self.fillings.by_connection.insert(id, Filling::Lost);
                None
            }
            None => Some(message),
            Some(_) if message.payload_offset() == 0 => Some(message),
            Some(Filling::Endpoint(own)) => Some(join(own, message)),
            Some(Filling::Call { number, .. }) => {
                self.fillings.rests.insert(number, message);
                self.waiters.wake(Some(id));
                None
            }
        }
    }

    /// Has the transport read a payload that it may have left in the socket for a buffer.
    #[inline]
    pub(super) fn expect_no_buffer(&mut self, id: ConnectionId) {
        if self.mailboxes.get_mut(&id).is_some_and(|it| std::mem::take(&mut it.had_buffer)) {
            _ = self.transport.receive_into(id, &mut []);
            self.waiters.unflushed = true;
        }
    }

    fn resume_after(&mut self, id: ConnectionId, filling: Option<&Filling>) {
        if let Some(Filling::Call { paused: true, .. }) = filling {
            self.apply_pressure(id, Some(false));
        }
    }

    /// Ends a connection that has lost a message, so that none behind it is received.
    fn give_up(&mut self, id: ConnectionId, cause: &Error) {
        if let Some(mailbox) = self.mailboxes.get_mut(&id) {
            mailbox.clear();
            let reason = EndReason::EndpointFailed(format!("a message was lost: {cause}"));
            match &mut mailbox.status {
                Status::Ended(ended, _) => *ended = reason,
                _ => mailbox.abort_reason = Some(reason),
            }
        }
        self.fillings.by_connection.insert(id, Filling::Lost);
        _ = self.transport.close(id, Duration::ZERO);
        self.waiters.unflushed = true;
    }
}
