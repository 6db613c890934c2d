use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrow_core::{ConnectionId, Counters, Error, Message, Outgoing, PeerInfo, SendError};

use super::endpoint::EndpointInner;
use super::mailbox::{Mailbox, Status};
use super::receivers::Receiver;
use super::state::{Attempt, FOREVER, State};
use crate::driver::Locked;

/// A handle to an open connection. Clones share it, on any thread.
///
/// A call that can wait comes in three forms: blocking, with a timeout, and async. One that times
/// out, or whose future is dropped, has had no effect.
///
/// Dropping the last handle closes the connection, unless the endpoint keeps it: see
/// [`peer`](crate::Endpoint::peer) and [`accept_all`](crate::Endpoint::accept_all).
pub struct Connection {
    pub(super) owner: Arc<EndpointInner>,
    pub(super) id: ConnectionId,
}

impl Connection {
    /// A new handle to a connection that has a mailbox.
    pub(super) fn new(owner: &Arc<EndpointInner>, state: &mut State, id: ConnectionId) -> Self {
        if let Some(mailbox) = state.mailboxes.get_mut(&id) {
            mailbox.handles += 1;
        }
        Self { owner: owner.clone(), id }
    }

    /// Tells this connection from the endpoint's others.
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// Queues `message`, and waits only if the queue is full. Bytes and text are copied, and a
    /// `&Message` goes as with [`send_owned`](Self::send_owned).
    ///
    /// A lone message is written at once. Within a burst, messages are coalesced, and the last
    /// leave when any call waits or within a millisecond.
    ///
    /// # Errors
    /// [`Error::Ended`], or [`Error::Send`] when the message is too large or the connection is
    /// closing.
    pub fn send<'a>(&self, message: impl Into<Outgoing<'a>>) -> Result<(), Error> {
        self.send_timeout(message, FOREVER)
    }

    /// [`send`](Self::send), or [`Error::TimedOut`].
    pub fn send_timeout<'a>(
        &self,
        message: impl Into<Outgoing<'a>>,
        timeout: Duration,
    ) -> Result<(), Error> {
        let message = message.into();
        self.block(
            timeout,
            #[inline(always)]
            move |state: &mut State| state.send(self.id, message),
        )
    }

    /// [`send`](Self::send), as a future.
    pub async fn send_async<'a>(&self, message: impl Into<Outgoing<'a>>) -> Result<(), Error> {
        let message = message.into();
        self.block_async(move |state: &mut State| state.send(self.id, message)).await
    }

    /// Like [`send`](Self::send), without copying a large payload, and with descriptors.
    ///
    /// The payload may be dropped under the endpoint's lock, on any thread. If it has an owner of
    /// its own, as from `Bytes::from_owner`, dropping that must not use or drop a handle.
    pub fn send_owned(&self, message: &Message) -> Result<(), Error> {
        self.send_owned_timeout(message, FOREVER)
    }

    /// [`send_owned`](Self::send_owned), or [`Error::TimedOut`].
    pub fn send_owned_timeout(&self, message: &Message, timeout: Duration) -> Result<(), Error> {
        self.send_timeout(message, timeout)
    }

    /// [`send_owned`](Self::send_owned), as a future.
    pub async fn send_owned_async(&self, message: &Message) -> Result<(), Error> {
        self.send_async(message).await
    }

    /// Waits for the next message. No peer can reach its payload.
    ///
    /// # Errors
    /// [`Error::Ended`], once every message that arrived has been returned. [`Error::Limit`] when
    /// there is no memory to copy one that arrived [in place](Self::recv_in_place); it stays next.
    #[inline]
    pub fn recv(&self) -> Result<Message, Error> {
        self.recv_timeout(FOREVER)
    }

    /// [`recv`](Self::recv), or [`Error::TimedOut`]. A timeout of zero never sleeps.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message, Error> {
        // Not an attempt, through whose result the message would be moved several times.
        let (driver, mut has_waited) = (&self.owner.driver, false);
        let mut locked = driver.lock()?;
        while let Some(mailbox) = locked.mailboxes.get_mut(&self.id) {
            if mailbox.has_plain_message()
                && let Some(message) = mailbox.pop()
            {
                return Ok(message);
            }
            if !mailbox.is_waiting() || std::mem::replace(&mut has_waited, true) {
                break;
            }
            mailbox.receivers += 1;
            if mailbox.had_buffer {
                locked.expect_no_buffer(self.id);
            }
            let waited = driver.wait(locked, Some(self.id), timeout, &mut |state| {
                !state.mailboxes.get(&self.id).is_some_and(Mailbox::is_waiting)
            });
            locked = waited
                .inspect_err(|_| _ = driver.lock().map(|mut it| it.stop_receiving(self.id)))?;
            locked.stop_receiving(self.id);
        }
        self.finish_recv(locked)
    }

    #[inline(never)]
    fn finish_recv(&self, mut locked: Locked<'_, State>) -> Result<Message, Error> {
        let received = self.take_message(&mut locked);
        drop(locked);
        self.private(received.unwrap_or(Err(Error::TimedOut)))
    }

    /// [`recv`](Self::recv), as a future. It is cancel-safe.
    pub async fn recv_async(&self) -> Result<Message, Error> {
        self.private(self.block_async(self.try_recv()).await)
    }

    /// Waits for the next message that has `tag`. Others stay queued, in their order.
    ///
    /// # Errors
    /// As [`recv_timeout`](Self::recv_timeout), and [`Error::Limit`] when others fill the mailbox, so
    /// that it could never come.
    pub fn recv_tagged(&self, tag: u64, timeout: Duration) -> Result<Message, Error> {
        self.private(self.block(timeout, self.try_recv_tagged(tag)))
    }

    /// [`recv_tagged`](Self::recv_tagged), as a future. It is cancel-safe.
    pub async fn recv_tagged_async(&self, tag: u64) -> Result<Message, Error> {
        self.private(self.block_async(self.try_recv_tagged(tag)).await)
    }

    fn try_recv_tagged(&self, tag: u64) -> impl Attempt<Message> {
        let mut receiver = Receiver::new(self);
        move |state: &mut State| {
            let mailbox = state.mailboxes.get_mut(&self.id)?;
            let outcome = match mailbox.bring_forward(tag) {
                true => self.take_message(state),
                false if mailbox.is_paused() && !mailbox.is_over() => {
                    Some(Err(Error::Limit(format!(
                        "unread messages with other tags than {tag} fill the mailbox; receive those first"
                    ))))
                }
                false => self.end(state).map(Err),
            };
            receiver.after(state, outcome)
        }
    }

    /// The error of a connection that is closing, once it has ended.
    pub(super) fn wait_for_end(&self) -> Error {
        let ended = self.block(FOREVER, |state: &mut State| self.end(state).map(Ok));
        ended.unwrap_or_else(|error| error)
    }

    #[inline(always)]
    fn private(&self, mut received: Result<Message, Error>) -> Result<Message, Error> {
        if let Ok(message) = &mut received
            && message.is_in_place()
        {
            self.make_private(message)?;
        }
        received
    }

    /// Waits until the peer's transport has every message sent so far. On an unreliable
    /// connection, those that were dropped or lost are not waited for.
    ///
    /// # Errors
    /// [`Error::Ended`], whose outcomes say which messages it has.
    pub fn flush(&self) -> Result<(), Error> {
        self.flush_timeout(FOREVER)
    }

    /// [`flush`](Self::flush), or [`Error::TimedOut`].
    pub fn flush_timeout(&self, timeout: Duration) -> Result<(), Error> {
        self.block(timeout, self.try_flush())
    }

    /// [`flush`](Self::flush), as a future.
    pub async fn flush_async(&self) -> Result<(), Error> {
        self.block_async(self.try_flush()).await
    }

    /// Delivers what is queued and ends the connection, for every handle, within `timeout`. What
    /// was received stays readable.
    ///
    /// # Errors
    /// [`Error::Ended`] unless every message ever sent was acknowledged, and no transfer was cut
    /// short by the end.
    pub fn close(&self, timeout: Duration) -> Result<(), Error> {
        self.block(FOREVER, self.try_close(timeout))
    }

    /// [`close`](Self::close), as a future. Once polled, the close goes on if it is dropped.
    pub async fn close_async(&self, timeout: Duration) -> Result<(), Error> {
        self.block_async(self.try_close(timeout)).await
    }

    /// What is known of the other side.
    ///
    /// # Errors
    /// [`Error::Forked`].
    pub fn peer_info(&self) -> Result<PeerInfo, Error> {
        let locked = self.owner.driver.lock()?;
        let mailbox = locked.mailboxes.get(&self.id).ok_or(SendError::Closed)?;
        Ok(mailbox.info.clone())
    }

    /// The connection's running totals.
    ///
    /// # Errors
    /// [`Error::Ended`], which has the final outcomes.
    pub fn counters(&self) -> Result<Counters, Error> {
        self.block(FOREVER, |state: &mut State| {
            state.transport.counters(self.id).map(Ok).or_else(|| self.end(state).map(Err))
        })
    }

    #[inline(always)]
    pub(super) fn block<T>(&self, timeout: Duration, attempt: impl Attempt<T>) -> Result<T, Error> {
        self.owner.driver.block(Some(self.id), timeout, attempt)
    }

    pub(super) async fn block_async<T>(&self, attempt: impl Attempt<T>) -> Result<T, Error> {
        self.owner.driver.block_async(Some(self.id), attempt).await
    }

    pub(super) fn end(&self, state: &State) -> Option<Error> {
        state.end(self.id)
    }

    #[inline]
    pub(super) fn try_recv(&self) -> impl Attempt<Message> {
        let mut receiver = Receiver::new(self);
        move |state: &mut State| {
            let outcome = self.take_message(state);
            if outcome.is_none() {
                state.expect_no_buffer(self.id);
            }
            receiver.after(state, outcome)
        }
    }

    #[inline]
    fn take_message(&self, state: &mut State) -> Option<Result<Message, Error>> {
        state.take_message(self.id).map(Ok).or_else(|| self.end(state).map(Err))
    }

    fn try_flush(&self) -> impl Attempt<()> {
        let mut wanted = None;
        move |state: &mut State| {
            let Some(counters) = state.transport.counters(self.id) else {
                let end = self.end(state)?;
                let Error::Ended { outcomes, .. } = end else { return Some(Err(end)) };
                let is_flushed = wanted
                    .map_or(outcomes.all_acknowledged(), |sends| outcomes.acknowledged >= sends);
                return Some(if is_flushed { Ok(()) } else { Err(end) });
            };
            let sends = *wanted.get_or_insert(counters.messages_sent);
            if state.has_settled(self.id, sends) {
                return Some(Ok(()));
            }
            if !state.flushes.contains(&(self.id, sends)) {
                state.flushes.push((self.id, sends));
            }
            None
        }
    }

    fn try_close(&self, timeout: Duration) -> impl Attempt<()> {
        let mut begun = false;
        move |state: &mut State| {
            let Some(mailbox) = state.mailboxes.get_mut(&self.id) else {
                return Some(Err(SendError::Closed.into()));
            };
            if !std::mem::replace(&mut begun, true) {
                mailbox.interrupted &= state.transport.close(self.id, timeout).is_err();
                state.waiters.unflushed = true;
            }
            let end = mailbox.end()?;
            let is_whole =
                matches!(end, Error::Ended { outcomes, .. } if outcomes.all_acknowledged());
            Some(if is_whole && !mailbox.interrupted { Ok(()) } else { Err(end) })
        }
    }

    /// Waits until this dial, or the connection that it merges into, is open.
    pub(super) fn opened(mut self) -> Result<Self, Error> {
        while let Some(merged) = self.block(FOREVER, self.try_open())? {
            self = merged;
        }
        Ok(self)
    }

    pub(super) async fn opened_async(mut self) -> Result<Self, Error> {
        while let Some(merged) = self.block_async(self.try_open()).await? {
            self = merged;
        }
        Ok(self)
    }

    fn try_open(&self) -> impl Attempt<Option<Self>> {
        |state: &mut State| match state.mailboxes.get(&self.id) {
            Some(Mailbox { status: Status::Connecting, .. }) => None,
            Some(&Mailbox { status: Status::Merged(into), .. }) => {
                Some(Ok(Some(Self::new(&self.owner, state, into))))
            }
            // Messages that came before an end are the caller's to read.
            None | Some(Mailbox { status: Status::Ended(..), opened: false, .. }) => {
                self.end(state).map(Err)
            }
            Some(_) => Some(Ok(None)),
        }
    }
}

impl Clone for Connection {
    fn clone(&self) -> Self {
        match self.owner.driver.lock_quietly() {
            Ok(mut locked) => Self::new(&self.owner, &mut locked, self.id),
            Err(_) => Self { owner: self.owner.clone(), id: self.id },
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Ok(mut locked) = self.owner.driver.lock_quietly() {
            locked.release(self.id, self.owner.linger);
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.id)
    }
}
