//! One-sided access through the handles.

use std::time::Duration;

use ferrow_core::{Bytes, Region, Rma, RmaError, Token, Transfer};

use crate::endpoint::failure;
use crate::shared::Guarded;
use crate::waiting::{Attempt, FOREVER};
use crate::{Connection, Endpoint, Error};

/// A transfer that is under way. Dropping this leaves it to go on, and discards its result.
#[derive(Debug)]
#[must_use = "only waiting shows whether the transfer worked"]
pub struct Completion {
    connection: Connection,
    token: Token,
}

fn rma(guarded: &mut Guarded) -> Result<&mut dyn Rma, RmaError> {
    guarded.state.unflushed = true;
    guarded.state.transport.rma().ok_or(RmaError::Unsupported)
}

impl Endpoint {
    /// Opens `region` to the peers that get its handle, as [`Rma::register`] does. The endpoint
    /// keeps it until it is [deregistered](Self::deregister).
    ///
    /// # Errors
    /// [`Error::Rma`].
    pub fn register(&self, region: &Region) -> Result<(), Error> {
        Ok(rma(&mut *self.0.shared.lock()?)?.register(region)?)
    }

    /// Takes `region` back, and waits until no peer can reach it.
    ///
    /// # Errors
    /// [`Error::Rma`] when it is not registered.
    pub fn deregister(&self, region: &Region) -> Result<(), Error> {
        self.deregister_timeout(region, FOREVER)
    }

    /// [`deregister`](Self::deregister), or [`Error::TimedOut`]. It goes on regardless.
    pub fn deregister_timeout(&self, region: &Region, timeout: Duration) -> Result<(), Error> {
        self.0.shared.block(None, timeout, deregistering(region))
    }

    /// [`deregister`](Self::deregister), as a future. Once polled, it goes on if it is dropped.
    pub async fn deregister_async(&self, region: &Region) -> Result<(), Error> {
        self.0.shared.pend(None, deregistering(region)).await
    }
}

fn deregistering(region: &Region) -> impl Attempt<()> {
    let (handle, mut begun) = (region.handle(), false);
    move |guarded: &mut Guarded| {
        if !std::mem::replace(&mut begun, true) && !guarded.state.deregistering.contains(&handle) {
            if let Err(error) = rma(guarded).and_then(|rma| rma.deregister(handle)) {
                return Some(Err(error.into()));
            }
            guarded.state.deregistering.insert(handle);
        }
        if guarded.state.deregistering.contains(&handle) { failure(guarded) } else { Some(Ok(())) }
    }
}

impl Connection {
    /// Starts to read or write a region of the peer, and waits only if too much is under way.
    /// The data of a write is held as a [`send_owned`](Self::send_owned) holds its payload.
    ///
    /// # Errors
    /// [`Error::Ended`], or [`Error::Rma`] for what can be told at once.
    pub fn transfer(&self, transfer: &Transfer) -> Result<Completion, Error> {
        self.transfer_timeout(transfer, FOREVER)
    }

    /// [`transfer`](Self::transfer), or [`Error::TimedOut`].
    pub fn transfer_timeout(
        &self,
        transfer: &Transfer,
        timeout: Duration,
    ) -> Result<Completion, Error> {
        self.block(timeout, self.transferring(transfer))
    }

    /// [`transfer`](Self::transfer), as a future.
    pub async fn transfer_async(&self, transfer: &Transfer) -> Result<Completion, Error> {
        self.pend(self.transferring(transfer)).await
    }

    fn transferring(&self, transfer: &Transfer) -> impl Attempt<Completion> {
        |guarded: &mut Guarded| {
            let token = Token(guarded.state.ticket());
            match rma(guarded).and_then(|rma| rma.transfer(self.id, transfer, token)) {
                Ok(()) => guarded.state.transport.flush(),
                Err(RmaError::Full) => return None,
                Err(error) => return Some(Err(self.end(guarded).unwrap_or(error.into()))),
            }
            guarded.state.transfers.insert(token, None);
            Some(Ok(Completion { connection: Self::new(&self.owner, guarded, self.id), token }))
        }
    }
}

impl Completion {
    /// Waits until the transfer is over, and returns what it read. A write gives no bytes.
    ///
    /// # Errors
    /// [`Error::Rma`].
    pub fn wait(&self) -> Result<Bytes, Error> {
        self.wait_timeout(FOREVER)
    }

    /// [`wait`](Self::wait), or [`Error::TimedOut`].
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Bytes, Error> {
        self.connection.block(timeout, self.completing())
    }

    /// [`wait`](Self::wait), as a future. It is cancel-safe.
    pub async fn wait_async(&self) -> Result<Bytes, Error> {
        self.connection.pend(self.completing()).await
    }

    fn completing(&self) -> impl Attempt<Bytes> {
        |guarded: &mut Guarded| {
            Some(guarded.state.transfers.get(&self.token)?.clone()?.map_err(Error::from))
        }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Ok(mut locked) = self.connection.owner.shared.lock() {
            locked.state.transfers.remove(&self.token);
        }
    }
}
