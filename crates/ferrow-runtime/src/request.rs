use ferrow_core::{Bytes, PeerInfo};

use crate::{Connection, Error};

/// A peer's request to connect. Dropping it rejects it.
#[derive(Debug)]
pub struct Request {
    pub(crate) connection: Connection,
    pub(crate) payload: Bytes,
    pub(crate) info: PeerInfo,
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
        let mut locked = self.connection.owner.shared.lock()?;
        let (state, id) = (&mut locked.state, self.connection.id);
        state.unflushed = true;
        if let Err(error) = state.accept(id) {
            return Err(state
                .mailboxes
                .get(&id)
                .and_then(|mailbox| mailbox.end())
                .unwrap_or(error.into()));
        }
        drop(locked);
        Ok(self.connection)
    }

    /// Turns the request down, and tells the peer why.
    pub fn reject(self, reason: &str) {
        if let Ok(mut locked) = self.connection.owner.shared.lock() {
            _ = locked.state.transport.reject(self.connection.id, reason);
        }
    }
}
