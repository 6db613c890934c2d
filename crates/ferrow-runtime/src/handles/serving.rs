//! The server's side of a call.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use ferrow_core::{ConnectionId, Error, Message, Outgoing, SendError};

use super::alarms::time_until;
use super::envelope::{Envelope, Kind};
use super::state::{Attempt, FOREVER, State};
use super::{Connection, Endpoint};

/// A cancellation is urgent, so this many can arrive before their calls.
const MAX_EARLY_CANCELS: usize = 512;
const DROPPED: &str = "it dropped the call without a reply";

/// The calls that have come to an endpoint.
#[derive(Default)]
pub(super) struct Served {
    /// Those that nobody has taken, oldest first. They count as their mailboxes' unread bytes.
    queue: VecDeque<Arrived>,
    /// Those whose callers wait, whether queued or taken.
    wanted: BTreeSet<(ConnectionId, u64)>,
}

struct Arrived {
    key: (ConnectionId, u64),
    deadline: Option<Instant>,
    request: Message,
}

/// A peer's request, which waits for a reply. Dropping it fails the call.
#[derive(Debug)]
pub struct Call {
    connection: Connection,
    number: u64,
    deadline: Option<Instant>,
    request: Message,
    is_answered: bool,
}

impl Endpoint {
    /// Waits for a [call](Connection::call) on any connection. One that was cancelled, or whose
    /// time ran out while it was queued, is passed over.
    ///
    /// # Errors
    /// When the transport has failed, or the endpoint has been [shut down](Self::shutdown).
    pub fn recv_call(&self) -> Result<Call, Error> {
        self.recv_call_timeout(FOREVER)
    }

    /// [`recv_call`](Self::recv_call), or [`Error::TimedOut`].
    pub fn recv_call_timeout(&self, timeout: Duration) -> Result<Call, Error> {
        self.0.driver.block(None, timeout, self.try_recv_call())?.private()
    }

    /// [`recv_call`](Self::recv_call), as a future. It is cancel-safe.
    pub async fn recv_call_async(&self) -> Result<Call, Error> {
        self.0.driver.block_async(None, self.try_recv_call()).await?.private()
    }

    pub(super) fn try_recv_call(&self) -> impl Attempt<Call> {
        |state: &mut State| {
            state.drop_stale_calls();
            let Some(Arrived { key: (id, number), deadline, request }) = state.pop_call() else {
                return state.failure();
            };
            let connection = Connection::new(&self.0, state, id);
            Some(Ok(Call { connection, number, deadline, request, is_answered: false }))
        }
    }
}

impl Call {
    /// What the caller sent.
    pub fn request(&self) -> &Message {
        &self.request
    }

    /// The connection to the caller.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// About how much longer the caller will wait. The time that the call travelled is not counted.
    pub fn time_left(&self) -> Duration {
        time_until(self.deadline)
    }

    /// Whether the caller no longer waits, because it gave up or its connection has ended.
    pub fn is_cancelled(&self) -> bool {
        self.connection.block(Duration::ZERO, self.try_cancelled()).is_ok()
    }

    /// Ends once the call [is cancelled](Self::is_cancelled).
    pub async fn cancelled(&self) {
        _ = self.connection.block_async(self.try_cancelled()).await;
    }

    /// Answers the call, as [`Connection::send`] sends. If the caller has gone, that is no error.
    ///
    /// # Errors
    /// [`Error::Send`] when `reply` is too large, which fails the call.
    pub fn reply<'a>(mut self, reply: impl Into<Outgoing<'a>>) -> Result<(), Error> {
        let sent = self.connection.block(self.time_left(), self.try_reply(reply.into()));
        self.finish(sent)
    }

    /// [`reply`](Self::reply), as a future.
    pub async fn reply_async<'a>(mut self, reply: impl Into<Outgoing<'a>>) -> Result<(), Error> {
        let (Connection { owner, id }, attempt) = (&self.connection, self.try_reply(reply.into()));
        let sent = owner.block_until(Some(*id), self.deadline, attempt).await;
        self.finish(sent)
    }

    /// Gives the caller [`Error::Failed`] with the first 1,000 bytes of `reason`. It never waits.
    pub fn fail(mut self, reason: &str) {
        self.give_up(&reason[..reason.floor_char_boundary(1000)]);
    }

    pub(super) fn private(mut self) -> Result<Self, Error> {
        self.request.make_private().map(|()| self)
    }

    fn key(&self) -> (ConnectionId, u64) {
        (self.connection.id, self.number)
    }

    fn try_cancelled(&self) -> impl Attempt<()> {
        |state: &mut State| (!state.served.wanted.contains(&self.key())).then_some(Ok(()))
    }

    fn try_reply(&self, reply: Outgoing<'_>) -> impl Attempt<()> {
        move |state: &mut State| {
            if state.served.wanted.contains(&self.key()) {
                let sent = state.send_in(
                    self.connection.id,
                    Envelope::new(Kind::Reply, self.number),
                    reply,
                );
                if let Err(error) = sent? {
                    return Some(Err(error));
                }
                state.served.wanted.remove(&self.key());
            }
            Some(Ok(()))
        }
    }

    fn finish(&mut self, sent: Result<(), Error>) -> Result<(), Error> {
        self.is_answered = sent.is_ok();
        match sent {
            Ok(())
            | Err(Error::TimedOut | Error::Ended { .. } | Error::Send(SendError::Closed)) => Ok(()),
            Err(error) => {
                self.give_up(&format!("it could not send its reply: {error}"));
                Err(error)
            }
        }
    }

    fn give_up(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.is_answered, true)
            && let Ok(mut state) = self.connection.owner.driver.lock()
            && state.served.wanted.remove(&self.key())
        {
            state.notify(self.connection.id, Kind::Failure, self.number, reason);
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.give_up(DROPPED);
    }
}

impl State {
    pub(super) fn handle_call(&mut self, id: ConnectionId, envelope: Envelope, request: Message) {
        let Some(mailbox) = self.mailboxes.get_mut(&id).filter(|it| it.is_wanted()) else { return };
        if mailbox.early_cancels.contains(&envelope.number) {
            return;
        }
        mailbox.count_call(&request, true);
        let deadline = Instant::now().checked_add(Duration::from_micros(envelope.timeout_micros));
        let key = (id, envelope.number);
        self.served.wanted.insert(key);
        self.served.queue.push_back(Arrived { key, deadline, request });
        // An endpoint that serves no calls must not fill up with them.
        if !mailbox.has_room() {
            self.announce(id);
            self.drop_stale_calls();
        }
        self.waiters.wake(None);
    }

    pub(super) fn handle_cancel(&mut self, id: ConnectionId, number: u64) {
        if self.served.wanted.remove(&(id, number)) {
            self.drop_stale_calls();
            self.waiters.wake(Some(id));
        } else if let Some(mailbox) = self.mailboxes.get_mut(&id) {
            if mailbox.early_cancels.len() == MAX_EARLY_CANCELS {
                mailbox.early_cancels.pop_front();
            }
            mailbox.early_cancels.push_back(number);
        }
    }

    /// Cancels the calls of a connection that has ended.
    pub(super) fn cancel_calls(&mut self, id: ConnectionId) {
        self.served.wanted.extract_if((id, 0)..=(id, u64::MAX), |_| true).for_each(drop);
        if let Some(mailbox) = self.mailboxes.get_mut(&id).filter(|it| it.queued_calls > 0) {
            let own = |call: &Arrived| call.key.0 == id;
            self.served
                .queue
                .iter()
                .filter(|it| own(it))
                .for_each(|it| mailbox.count_call(&it.request, false));
            self.served.queue.retain(|call| !own(call));
        }
    }

    fn drop_stale_calls(&mut self) {
        while let Some(&Arrived { key, deadline, .. }) = self.served.queue.front()
            && (!self.served.wanted.contains(&key) || time_until(deadline).is_zero())
        {
            self.served.wanted.remove(&key);
            self.pop_call();
        }
    }

    fn pop_call(&mut self) -> Option<Arrived> {
        let call = self.served.queue.pop_front()?;
        if let Some(mailbox) = self.mailboxes.get_mut(&call.key.0) {
            mailbox.count_call(&call.request, false);
            let paused = mailbox.pressure_change();
            self.apply_pressure(call.key.0, paused);
        }
        Some(call)
    }
}
