//! One connection: numbered requests, the replies that belong to them, and its staging block.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrow_core::{Address, ConnectOptions, EndReason, Message, Region, SendError};
use ferrow_os::Process;
use ferrow_runtime::{Connection, Endpoint};
use ferrow_shm::StagingWriter;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::dialler::Dialler;
use super::interrupt::in_parts;
use super::landing::Registered;
use crate::format::checksum::checksum;
use crate::protocol::{
    self, GREETING, HandleId, Operation, PUT_BYTES, PUT_WINDOW, Reply, Request, Staged,
};
use crate::{Error, Key};

/// How long the server may stay silent while a reply is due.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// The same for a reply that waits for the disk to take all that has been written.
const DURABLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// A member of a pool whose reply is this late is asked for a sign of life.
const LATE: Duration = Duration::from_millis(500);
/// How long it has to give one.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it has to accept a connection over TCP. A fabric's first takes longer to set up.
const MEMBER_CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// How long dropping a handle waits for a server that is behind.
pub(super) const PARTING_TIMEOUT: Duration = Duration::from_secs(1);
/// Shorter rows measure no faster by RMA than in messages.
const RMA_ROW_BYTES: usize = 128 << 10;
/// Fewer bytes than this travel in their message.
const STAGED_BYTES: usize = 32 << 10;

#[derive(Default)]
struct State {
    sent: u64,
    /// The latest request to which any reply has been read.
    answered: u64,
    landing: Option<Registered>,
    staging: Option<StagingWriter>,
    /// For each slot of the staging block, the request that last used it.
    slots: [u64; PUT_WINDOW],
}

/// Callers take turns on it.
pub(super) struct Line {
    pub(super) number: u64,
    pub(super) is_local: bool,
    address: Address,
    connection: Connection,
    endpoint: Arc<Endpoint>,
    /// From this size on a batch comes by RMA, if the network has its own.
    rma_bytes: Option<usize>,
    is_member: bool,
    process: Process,
    is_broken: AtomicBool,
    /// Whether a member has timed out, which those who wait for their turn need not find out again.
    is_silent: AtomicBool,
    /// Reentrant, so that a visitor which calls its own client gets an error and not a deadlock.
    state: ReentrantMutex<Cell<Option<State>>>,
}

impl Line {
    pub(super) fn connect(
        dialler: &Dialler,
        address: &Address,
        number: u64,
        is_member: bool,
    ) -> Result<Self, Error> {
        let failed = |error| match translate(address, error, REPLY_TIMEOUT) {
            Error::Disconnected { address, reason } => Error::Connect { address, reason },
            other => other,
        };
        let endpoint = dialler.endpoint().map_err(failed)?;
        let options = ConnectOptions::default().with_payload(GREETING);
        let options = if is_member && matches!(address.scheme(), "tcp" | "unix" | "shm") {
            options.with_timeout(MEMBER_CONNECT_TIMEOUT)
        } else {
            options
        };
        let connection = endpoint.connect(address, &options).map_err(failed)?;
        let peer = connection.peer_info().map_err(failed)?;
        Ok(Self {
            number,
            is_local: peer.passes_descriptors,
            address: address.clone(),
            connection,
            endpoint,
            rma_bytes: peer.direct_rma.then_some(dialler.rma_bytes),
            is_member,
            process: Process::current(),
            is_broken: AtomicBool::new(false),
            is_silent: AtomicBool::new(false),
            state: ReentrantMutex::new(Cell::new(Some(State::default()))),
        })
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    pub(super) fn is_this_threads_turn(&self) -> bool {
        self.state.is_owned_by_current_thread()
    }

    /// Waits for a turn on the connection. Refusals become errors about the cache `key`.
    pub(super) fn exchange<'a>(&'a self, key: &'a Key) -> Result<Exchange<'a>, Error> {
        if !self.process.is_current() {
            return Err(Error::Invalid("this load was inherited across a fork".into()));
        }
        let turn = in_parts(Duration::MAX, |part| self.state.try_lock_for(part))?;
        let turn = turn.unwrap_or_else(|| self.state.lock());
        self.check_not_silent()?;
        let state = turn.take().ok_or_else(called_from_a_visitor)?;
        Ok(Exchange { line: self, turn, state, key, timeout: REPLY_TIMEOUT })
    }

    /// Sends a request about the cache `key`, and waits for its one reply.
    pub(super) fn call(
        &self,
        key: &Key,
        request: &Request,
        payload: Bytes,
    ) -> Result<(Reply, Message), Error> {
        let mut exchange = self.exchange(key)?;
        if request.waits_for_disk() {
            exchange.timeout = DURABLE_TIMEOUT;
        }
        let number = exchange.send(request, payload)?;
        exchange.receive(number)
    }

    /// Sends a request that has no reply, and so needs no turn. If the connection is over, the
    /// server has already done what these requests ask.
    pub(super) fn notify(&self, request: &Request, number: u64, timeout: Duration) {
        let message = Message::default().with_metadata(protocol::encode(request)).with_tag(number);
        _ = self
            .connection
            .send_owned_timeout(&message, timeout)
            .map_err(|it| self.failed(it, timeout));
    }

    /// Waits briefly for what is queued to leave. Locally nothing moves between calls.
    pub(super) fn drain(&self) {
        _ = self.connection.flush_timeout(PARTING_TIMEOUT);
    }

    /// Waits for the server to end the connection.
    pub(super) fn await_end(&self) -> Result<(), Error> {
        loop {
            match self
                .connection
                .recv_timeout(DURABLE_TIMEOUT)
                .map_err(|it| self.failed(it, DURABLE_TIMEOUT))
            {
                Err(Error::Disconnected { .. }) => return Ok(()),
                received => received.map(drop)?,
            }
        }
    }

    /// Asks a member of a pool for a sign of life. Without one, no call waits for it again.
    pub(super) fn sound_out(&self) -> Result<(), Error> {
        if !self.is_silent.load(Relaxed) && !self.is_alive()? {
            self.is_silent.store(true, Relaxed);
        }
        self.check_not_silent()
    }

    fn check_not_silent(&self) -> Result<(), Error> {
        if !self.is_silent.load(Relaxed) {
            return Ok(());
        }
        Err(Error::TimedOut { address: self.address.clone(), timeout: LATE + MEMBER_TIMEOUT })
    }

    /// A member of a pool gets all of `timeout` only while it shows signs of life.
    fn wait<T>(
        &self,
        timeout: Duration,
        mut call: impl FnMut(&Connection, Duration) -> Result<T, ferrow_runtime::Error>,
    ) -> Result<T, Error> {
        if !self.is_member {
            return self.wait_for(timeout, call);
        }
        let start = Instant::now();
        loop {
            self.check_not_silent()?;
            match self.wait_for(LATE, &mut call) {
                Err(Error::TimedOut { .. }) if start.elapsed() < timeout && self.is_alive()? => {}
                Err(Error::TimedOut { address, .. }) => {
                    self.is_silent.store(true, Relaxed);
                    return Err(Error::TimedOut { address, timeout: start.elapsed() });
                }
                outcome => return outcome,
            }
        }
    }

    /// The server's transport acknowledges a message even while its workers are behind.
    fn is_alive(&self) -> Result<bool, Error> {
        let heard = || {
            self.connection.counters().ok().map(|it| (it.messages_acknowledged, it.bytes_received))
        };
        let before = heard();
        self.notify(&Request::On(HandleId(0), Operation::Progress), 0, Duration::ZERO);
        match self.wait_for(MEMBER_TIMEOUT, Connection::flush_timeout) {
            Err(Error::TimedOut { .. }) => Ok(heard() != before),
            flushed => flushed.map(|()| true),
        }
    }

    fn wait_for<T>(
        &self,
        timeout: Duration,
        mut call: impl FnMut(&Connection, Duration) -> Result<T, ferrow_runtime::Error>,
    ) -> Result<T, Error> {
        let outcome = in_parts(timeout, |part| match call(&self.connection, part) {
            Err(ferrow_runtime::Error::TimedOut) => None,
            outcome => Some(outcome),
        });
        outcome?
            .unwrap_or(Err(ferrow_runtime::Error::TimedOut))
            .map_err(|it| self.failed(it, timeout))
    }

    fn failed(&self, error: ferrow_runtime::Error, timeout: Duration) -> Error {
        let error = translate(&self.address, error, timeout);
        self.is_broken.fetch_or(matches!(error, Error::Disconnected { .. }), Relaxed);
        error
    }
}

/// One caller's turn on the connection.
pub(super) struct Exchange<'a> {
    line: &'a Line,
    turn: ReentrantMutexGuard<'a, Cell<Option<State>>>,
    /// It goes back when the turn ends.
    state: State,
    key: &'a Key,
    timeout: Duration,
}

impl Exchange<'_> {
    /// Sends a request, and returns its number.
    pub(super) fn send(&mut self, request: &Request, payload: Bytes) -> Result<u64, Error> {
        self.send_message(Message::new(payload).with_metadata(protocol::encode(request)))
    }

    /// The next reply to request `number`. Replies to earlier ones, which their callers gave up
    /// or did not wait for, are passed over.
    pub(super) fn receive(&mut self, number: u64) -> Result<(Reply, Message), Error> {
        let message = self.receive_message(number)?;
        Ok((self.interpret(message.metadata())?, message))
    }

    pub(super) fn interpret(&self, reply: &[u8]) -> Result<Reply, Error> {
        match protocol::decode(reply)? {
            Reply::Refused(refusal) => Err(refusal.about(self.key).renewed()),
            reply => Ok(reply),
        }
    }

    /// The region to fetch `rows` rows of about `row_bytes` into, if that is worth it and there is
    /// memory for one.
    pub(super) fn region_for(&mut self, rows: usize, row_bytes: usize) -> Option<Region> {
        if row_bytes < RMA_ROW_BYTES || rows.saturating_mul(row_bytes) < self.line.rma_bytes? {
            return None;
        } else if self.state.landing.is_none() {
            self.state.landing = Registered::new(&self.line.endpoint).ok();
        }
        self.state.landing.as_ref().map(|landing| landing.region.clone())
    }

    /// Sends a word about the fetch that has this number.
    pub(super) fn notify(&self, request: &Request, number: u64) {
        self.line.notify(request, number, PARTING_TIMEOUT);
    }

    /// The reply to request `number`, unless it has been passed over.
    pub(super) fn catch_up(&mut self, number: u64) -> Result<Option<Reply>, Error> {
        (self.state.answered < number).then(|| Ok(self.receive(number)?.0)).transpose()
    }

    /// Puts `bytes` where the server finds them for the next request, if that is worth it.
    pub(super) fn stage(&mut self, bytes: &[u8]) -> Result<Option<Staged>, Error> {
        if !self.line.is_local || bytes.len() < STAGED_BYTES {
            return Ok(None);
        }
        if self.state.staging.is_none() {
            self.state.staging = Some(self.offer_staging()?);
        }
        let slots = self.state.slots;
        let oldest = slots.into_iter().min().unwrap_or_default();
        if oldest > self.state.answered {
            self.receive_message(oldest)?;
        }
        // The first that is free, so that a client which waits for each put touches only one.
        let slot = slots.iter().position(|&user| user <= self.state.answered).unwrap_or_default();
        self.state.slots[slot] = self.state.sent + 1;
        self.state.staging.iter_mut().for_each(|block| block.write(slot * PUT_BYTES, bytes));
        let [offset, length] = [slot * PUT_BYTES, bytes.len()].map(|n| n as u64);
        Ok(Some(Staged { offset, bytes: length, checksum: checksum(bytes) }))
    }

    /// Its reply is not waited for, which would pass over those to earlier puts. If the server
    /// cannot map the block, it refuses the put.
    fn offer_staging(&mut self) -> Result<StagingWriter, Error> {
        let create = || {
            let block = StagingWriter::create(PUT_WINDOW * PUT_BYTES)?;
            Ok((block.descriptor().try_clone_to_owned()?, block))
        };
        let (descriptor, block) = create().map_err(Error::io("make a staging block"))?;
        let offer = Message::default().with_metadata(protocol::encode(&Request::Stage));
        self.send_message(offer.with_descriptors(vec![descriptor])).map(|_| block)
    }

    fn send_message(&mut self, message: Message) -> Result<u64, Error> {
        let message = message.with_tag(self.state.sent + 1);
        self.line.wait(self.timeout, |it, part| it.send_owned_timeout(&message, part))?;
        self.state.sent += 1;
        Ok(self.state.sent)
    }

    fn receive_message(&mut self, number: u64) -> Result<Message, Error> {
        loop {
            let message = self.line.wait(self.timeout, Connection::recv_timeout)?;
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

pub(super) fn called_from_a_visitor() -> Error {
    Error::Invalid("a visitor cannot use the client whose rows it is visiting".into())
}

pub(super) fn unexpected_reply() -> Error {
    Error::Protocol("the server's reply does not fit the request".into())
}

fn translate(address: &Address, error: ferrow_runtime::Error, timeout: Duration) -> Error {
    let address = address.clone();
    match error {
        ferrow_runtime::Error::Ended { reason, .. } => Error::Disconnected { address, reason },
        ferrow_runtime::Error::Send(SendError::Closed) => {
            Error::Disconnected { address, reason: EndReason::PeerClosed }
        }
        ferrow_runtime::Error::TimedOut => Error::TimedOut { address, timeout },
        ferrow_runtime::Error::Forked => {
            Error::Invalid("this load was inherited across a fork".into())
        }
        other => Error::Transport(other.into()),
    }
}
