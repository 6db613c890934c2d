//! Closing a whole endpoint, and hearing whether everything was delivered.

use std::time::Duration;

use ferrow_core::Error;

use super::mailbox::Status;
use super::{Connection, Endpoint};

impl Endpoint {
    /// Turns new clients away, and [closes](Connection::close) every connection within `timeout`.
    /// Receives on the endpoint then give what is left, and after that an error that
    /// [is closed](Error::is_closed).
    ///
    /// # Errors
    /// That of the first connection that did not deliver everything. All are closed regardless.
    pub fn shutdown(&self, timeout: Duration) -> Result<(), Error> {
        let mut outcome = Ok(());
        for connection in self.begin_shutdown(timeout)? {
            outcome = outcome.and(connection.close(timeout));
        }
        self.finish_shutdown().and(outcome)
    }

    /// [`shutdown`](Self::shutdown), as a future.
    pub async fn shutdown_async(&self, timeout: Duration) -> Result<(), Error> {
        let mut outcome = Ok(());
        for connection in self.begin_shutdown(timeout)? {
            outcome = outcome.and(connection.close_async(timeout).await);
        }
        self.finish_shutdown().and(outcome)
    }

    fn begin_shutdown(&self, timeout: Duration) -> Result<Vec<Connection>, Error> {
        let mut state = self.0.driver.lock()?;
        (state.turns_away, state.waiters.unflushed) = (true, true);
        let live = state.mailboxes.iter().filter(|(_, it)| !it.is_over());
        let live = Vec::from_iter(live.map(|(id, it)| (*id, matches!(it.status, Status::Open))));
        let open = live.into_iter().filter_map(|(id, is_open)| {
            _ = state.transport.close(id, if is_open { timeout } else { Duration::ZERO });
            is_open.then(|| Connection::new(&self.0, &mut state, id))
        });
        Ok(open.collect())
    }

    fn finish_shutdown(&self) -> Result<(), Error> {
        let mut state = self.0.driver.lock()?;
        (state.is_shut_down, state.waiters.wakes_leader) = (true, true);
        state.waiters.wake(None);
        Ok(())
    }
}
