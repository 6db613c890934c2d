//! Whose a message is, when a connection's handle and its endpoint both receive.

use ferrow_core::{ConnectionId, Error};

use super::Connection;
use super::mailbox::Mailbox;
use super::state::State;

impl Connection {
    /// Lets [`Endpoint::recv`](crate::Endpoint::recv) return this connection's messages, although
    /// it was made by `connect` on an endpoint that listens.
    ///
    /// # Errors
    /// [`Error::Forked`].
    pub fn deliver_to_endpoint(&self) -> Result<(), Error> {
        let mut state = self.owner.driver.lock()?;
        state.change_receivers(self.id, |mailbox| mailbox.is_call = false);
        Ok(())
    }
}

/// Keeps a connection's messages from the endpoint while one of its own calls waits for one. It must
/// not be dropped under the lock.
pub(super) struct Receiver<'a> {
    connection: &'a Connection,
    waits: bool,
}

impl<'a> Receiver<'a> {
    pub(super) fn new(connection: &'a Connection) -> Self {
        Self { connection, waits: false }
    }

    /// Passes on the outcome of an attempt. Without one, the call waits.
    #[inline]
    pub(super) fn after<T>(&mut self, state: &mut State, outcome: Option<T>) -> Option<T> {
        match (std::mem::replace(&mut self.waits, outcome.is_none()), self.waits) {
            (false, true) => state.change_receivers(self.connection.id, |it| it.receivers += 1),
            (true, false) => state.stop_receiving(self.connection.id),
            _ => {}
        }
        outcome
    }
}

impl Drop for Receiver<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.waits
            && let Ok(mut state) = self.connection.owner.driver.lock_quietly()
        {
            state.stop_receiving(self.connection.id);
        }
    }
}

impl State {
    #[inline]
    pub(super) fn stop_receiving(&mut self, id: ConnectionId) {
        self.change_receivers(id, |mailbox| mailbox.receivers -= 1);
    }

    /// The endpoint may have passed over what the mailbox holds, and is told of it again.
    #[inline]
    fn change_receivers(&mut self, id: ConnectionId, change: impl FnOnce(&mut Mailbox)) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        change(mailbox);
        if !mailbox.is_queued && !mailbox.is_empty() {
            self.announce(id);
            self.waiters.wakes_leader = true;
        }
    }
}
