//! Lending buffers, and reading a peer's loans where they lie.

use std::time::Duration;

use ferrow_core::{ConnectionId, Error, Loan, Message};

use super::state::{Attempt, FOREVER, State};
use super::{Connection, Endpoint};

impl Endpoint {
    /// Lends a buffer of `bytes`, to fill and then [send](Connection::send) as the payload of a
    /// [`Message`], on any number of this endpoint's connections. It never waits for a peer.
    ///
    /// # Errors
    /// As [`Transport::loan`](ferrow_core::Transport::loan).
    pub fn loan(&self, bytes: usize) -> Result<Loan, Error> {
        self.0.driver.lock()?.transport.loan(bytes)
    }

    /// Like [`recv`](Self::recv), but as [`Connection::recv_in_place`] reads. From the first call
    /// on, that holds for all connections, and so trusts every peer of the same user.
    pub fn recv_in_place(&self) -> Result<(Connection, Message), Error> {
        self.recv_in_place_timeout(FOREVER)
    }

    /// [`recv_in_place`](Self::recv_in_place), or [`Error::TimedOut`].
    pub fn recv_in_place_timeout(&self, timeout: Duration) -> Result<(Connection, Message), Error> {
        self.0.driver.block(None, timeout, self.try_recv_in_place())
    }

    /// [`recv_in_place`](Self::recv_in_place), as a future. It is cancel-safe.
    pub async fn recv_in_place_async(&self) -> Result<(Connection, Message), Error> {
        self.0.driver.block_async(None, self.try_recv_in_place()).await
    }

    fn try_recv_in_place(&self) -> impl Attempt<(Connection, Message)> {
        let mut try_recv = self.try_recv();
        move |state: &mut State| {
            if !std::mem::replace(&mut state.reads_in_place, true) {
                let ids: Vec<_> = state.mailboxes.keys().copied().collect();
                ids.into_iter().for_each(|id| state.read_in_place(id));
            }
            try_recv(state)
        }
    }
}

impl Connection {
    /// Lends a buffer, as [`Endpoint::loan`] does. It can be sent on other connections too.
    ///
    /// # Errors
    /// As [`Transport::loan`](ferrow_core::Transport::loan).
    pub fn loan(&self, bytes: usize) -> Result<Loan, Error> {
        self.owner.driver.lock()?.transport.loan(bytes)
    }

    /// Like [`recv`](Self::recv), but leaves a payload that the peer has [lent](Self::loan) through
    /// shared memory [where it lies](Message::is_in_place). What arrived before the first such call
    /// has been copied already.
    ///
    /// The sender can still write those pages. So this trusts it, a process of the same user, to
    /// use this library and not to change what it has sent.
    pub fn recv_in_place(&self) -> Result<Message, Error> {
        self.recv_in_place_timeout(FOREVER)
    }

    /// [`recv_in_place`](Self::recv_in_place), or [`Error::TimedOut`].
    pub fn recv_in_place_timeout(&self, timeout: Duration) -> Result<Message, Error> {
        self.block(timeout, self.try_recv_in_place())
    }

    /// [`recv_in_place`](Self::recv_in_place), as a future. It is cancel-safe.
    pub async fn recv_in_place_async(&self) -> Result<Message, Error> {
        self.block_async(self.try_recv_in_place()).await
    }

    fn try_recv_in_place(&self) -> impl Attempt<Message> {
        let mut try_recv = self.try_recv();
        move |state: &mut State| {
            state.read_in_place(self.id);
            try_recv(state)
        }
    }

    /// Copies a received payload out of its sender's memory, which is too slow to do under the
    /// lock. Without memory for that, the message goes back to be received again.
    #[cold]
    pub(super) fn make_private(&self, message: &mut Message) -> Result<(), Error> {
        message.make_private().or_else(|error| {
            self.owner.driver.lock()?.put_back(self.id, std::mem::take(message));
            Err(error)
        })
    }
}

impl State {
    pub(super) fn read_in_place(&mut self, id: ConnectionId) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        if !std::mem::replace(&mut mailbox.reads_in_place, true) && !mailbox.is_over() {
            _ = self.transport.set_in_place(id, true);
            self.waiters.unflushed = true;
        }
    }
}
