use ferrow_core::{Bytes, Error, PeerInfo};

use super::Connection;
use super::mailbox::Mailbox;

/// A peer's request to connect. Dropping it rejects it.
#[derive(Debug)]
pub struct Request {
    pub(super) connection: Connection,
    pub(super) payload: Bytes,
    pub(super) info: PeerInfo,
}

impl Request {
    /// What the peer gave to `connect`.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// Who is asking.
    pub fn peer_info(&self) -> &PeerInfo {
        &self.info
    }

    /// Opens the connection.
    ///
    /// # Errors
    /// When the request has expired, or the peer has left.
    pub fn accept(self) -> Result<Connection, Error> {
        let mut locked = self.connection.owner.driver.lock()?;
        locked.waiters.unflushed = true;
        locked.accept(self.connection.id).map_err(|error| {
            locked.mailboxes.get(&self.connection.id).and_then(Mailbox::end).unwrap_or(error)
        })?;
        drop(locked);
        Ok(self.connection)
    }

    /// Turns the request down, and tells the peer why.
    pub fn reject(self, reason: &str) {
        if let Ok(mut locked) = self.connection.owner.driver.lock() {
            _ = locked.transport.reject(self.connection.id, reason);
        }
    }
}
