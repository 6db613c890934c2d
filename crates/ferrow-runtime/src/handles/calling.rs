//! The caller's side of a call.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use ferrow_core::{Class, ConnectionId, Error, Message, Outgoing, text};

use super::Connection;
use super::alarms::time_until;
use super::envelope::{Envelope, Kind};
use super::state::{Attempt, State};
use crate::driver::Topic;

/// The calls that wait for an answer, by their connection and number.
pub(super) type Awaited = BTreeMap<(ConnectionId, u64), Option<Result<Message, Error>>>;

/// Why a call has no reply, and whether it is safe to make again.
#[derive(Debug)]
pub struct CallError {
    cause: Error,
    may_have_run: bool,
}

impl CallError {
    /// The cause: [`Error::TimedOut`], [`Error::Ended`], or [`Error::Failed`] from the server.
    pub fn cause(&self) -> &Error {
        &self.cause
    }

    /// Whether the server can have been given the call. If not, making it again cannot repeat it.
    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }

    pub(super) fn not_sent(cause: Error) -> Self {
        Self { cause, may_have_run: false }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.cause, self.may_have_run) {
            (Error::Failed(_), _) => self.cause.fmt(f),
            (Error::TimedOut, true) => f.write_str("no reply came in time; the call may have run"),
            (cause, true) => write!(f, "{cause}; the call may have run"),
            (cause, false) => write!(f, "{cause}; the call has not run"),
        }
    }
}

impl std::error::Error for CallError {}

/// A call that has been sent. Dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping it cancels the call"]
pub struct PendingCall {
    connection: Connection,
    number: u64,
    /// How many sends came before it on a reliable connection.
    earlier_sends: Option<u64>,
    deadline: Option<Instant>,
    is_answered: bool,
}

impl Connection {
    /// Sends `request` to the peer's [`recv_call`](crate::Endpoint::recv_call), and waits for the
    /// reply. Any number of calls may be under way, and each gets its own reply in any order.
    ///
    /// # Errors
    /// When `timeout` passes, which cancels the call, the connection ends, or the server fails it.
    pub fn call<'a>(
        &self,
        request: impl Into<Outgoing<'a>>,
        timeout: Duration,
    ) -> Result<Message, CallError> {
        self.start_call(request, timeout)?.wait()
    }

    /// [`call`](Self::call), as a future. Dropping it cancels the call.
    pub async fn call_async<'a>(
        &self,
        request: impl Into<Outgoing<'a>>,
        timeout: Duration,
    ) -> Result<Message, CallError> {
        let deadline = Instant::now().checked_add(timeout);
        let started = self.owner.block_until(
            Some(self.id),
            deadline,
            self.try_call(request.into(), timeout, deadline),
        );
        let mut call = started.await.map_err(CallError::not_sent)?;
        let answer = self.owner.block_until(topic(call.number), deadline, call.try_wait()).await;
        call.finish(answer)
    }

    /// The first half of a [`call`](Self::call), so that one thread can have many under way.
    ///
    /// # Errors
    /// As [`send_timeout`](Self::send_timeout).
    pub fn start_call<'a>(
        &self,
        request: impl Into<Outgoing<'a>>,
        timeout: Duration,
    ) -> Result<PendingCall, CallError> {
        self.start_call_within(request, timeout, timeout)
    }

    /// [`start_call`](Self::start_call), which waits at most `patience` for room in the queue.
    pub fn start_call_within<'a>(
        &self,
        request: impl Into<Outgoing<'a>>,
        timeout: Duration,
        patience: Duration,
    ) -> Result<PendingCall, CallError> {
        let deadline = Instant::now().checked_add(timeout);
        self.block(timeout.min(patience), self.try_call(request.into(), timeout, deadline))
            .map_err(CallError::not_sent)
    }

    fn try_call(
        &self,
        request: Outgoing<'_>,
        timeout: Duration,
        deadline: Option<Instant>,
    ) -> impl Attempt<PendingCall> {
        let mut has_waited = false;
        move |state: &mut State| {
            let left = if std::mem::replace(&mut has_waited, true) {
                time_until(deadline)
            } else {
                timeout
            };
            let (id, number) = (self.id, state.next_number());
            let is_reliable =
                state.mailboxes.get(&id).is_some_and(|it| it.info.class != Class::Unreliable);
            let earlier_sends =
                state.transport.counters(id).filter(|_| is_reliable).map(|it| it.messages_sent);
            let timeout_micros = left.as_micros().try_into().unwrap_or(u64::MAX);
            // A send may poll, and so bring the answer.
            state.awaited.insert((id, number), None);
            let sent =
                state.send_in(id, Envelope { kind: Kind::Call, number, timeout_micros }, request);
            if !matches!(sent, Some(Ok(()))) {
                state.awaited.remove(&(id, number));
            }
            Some(sent?.map(|()| {
                let connection = Self::new(&self.owner, state, id);
                PendingCall { connection, number, earlier_sends, deadline, is_answered: false }
            }))
        }
    }
}

/// Each call has a topic of its own, so that a reply wakes one caller. If it should equal a
/// connection's, somebody is only woken in vain.
fn topic(number: u64) -> Topic {
    Some(ConnectionId::from_raw(!number))
}

impl PendingCall {
    /// Waits for the reply, until the call's timeout has passed.
    ///
    /// # Errors
    /// As [`Connection::call`].
    pub fn wait(mut self) -> Result<Message, CallError> {
        let driver = &self.connection.owner.driver;
        let answer = driver.block(topic(self.number), time_until(self.deadline), self.try_wait());
        self.finish(answer)
    }

    /// Waits at most `patience` until [`wait`](Self::wait) would return at once, and says whether
    /// it would.
    pub fn is_done_within(&self, patience: Duration) -> bool {
        let (left, key) = (time_until(self.deadline), (self.connection.id, self.number));
        let is_done = |state: &mut State| {
            let is_answered = state.awaited.get(&key).is_none_or(Option::is_some);
            (is_answered || self.connection.end(state).is_some()).then_some(Ok::<_, Error>(()))
        };
        let waited =
            self.connection.owner.driver.block(topic(self.number), patience.min(left), is_done);
        left <= patience || !matches!(waited, Err(Error::TimedOut))
    }

    fn try_wait(&self) -> impl Attempt<Message> {
        |state: &mut State| {
            let key = (self.connection.id, self.number);
            let answer = state.awaited.get_mut(&key)?.take();
            answer
                .or_else(|| self.connection.end(state).map(Err))
                .inspect(|_| _ = state.awaited.remove(&key))
        }
    }

    fn finish(&mut self, answer: Result<Message, Error>) -> Result<Message, CallError> {
        self.is_answered = !matches!(answer, Err(Error::TimedOut));
        answer.and_then(|mut reply| reply.make_private().map(|()| reply)).map_err(|cause| {
            let may_have_run = match (&cause, self.earlier_sends) {
                (Error::Ended { outcomes, .. }, Some(earlier)) => {
                    earlier < outcomes.acknowledged + outcomes.unknown
                }
                _ => true,
            };
            CallError { cause, may_have_run }
        })
    }
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        if !self.is_answered
            && let Ok(mut state) = self.connection.owner.driver.lock()
            && let Some(None) = state.awaited.remove(&(self.connection.id, self.number))
        {
            state.notify(self.connection.id, Kind::Cancel, self.number, "");
        }
    }
}

impl State {
    pub(super) fn handle_answer(&mut self, id: ConnectionId, envelope: Envelope, message: Message) {
        let Some(answer) = self.awaited.get_mut(&(id, envelope.number)) else { return };
        *answer = Some(match envelope.kind {
            Kind::Reply => Ok(message),
            _ => Err(Error::Failed(text::printable(&String::from_utf8_lossy(message.payload())))),
        });
        self.waiters.wake(topic(envelope.number));
    }

    pub(super) fn wake_callers(&mut self, id: ConnectionId) {
        for &(_, number) in self.awaited.range((id, 0)..=(id, u64::MAX)).map(|it| it.0) {
            self.waiters.wake(topic(number));
        }
    }
}
