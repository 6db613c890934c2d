//! One-sided access through the handles.

use std::time::Duration;

use ferrow_core::{Bytes, Error, Region, Rma, RmaError, Token, Transfer};

use super::state::{Attempt, FOREVER, State};
use super::{Connection, Endpoint};

/// A transfer that is under way. Dropping this leaves it to go on, and discards its result.
#[derive(Debug)]
#[must_use = "only waiting shows whether the transfer worked"]
pub struct Completion {
    connection: Connection,
    token: Token,
}

fn rma(state: &mut State) -> Result<&mut dyn Rma, RmaError> {
    state.waiters.unflushed = true;
    state.transport.rma().ok_or(RmaError::Unsupported)
}

impl Endpoint {
    /// Opens `region` to the peers that get its handle, as [`Rma::register`] does. The endpoint
    /// keeps it until it is [deregistered](Self::deregister).
    ///
    /// # Errors
    /// [`Error::Rma`].
    pub fn register(&self, region: &Region) -> Result<(), Error> {
        Ok(rma(&mut *self.0.driver.lock()?)?.register(region)?)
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
        self.0.driver.block(None, timeout, try_deregister(region))
    }

    /// [`deregister`](Self::deregister), as a future. Once polled, it goes on if it is dropped.
    pub async fn deregister_async(&self, region: &Region) -> Result<(), Error> {
        self.0.driver.block_async(None, try_deregister(region)).await
    }
}

fn try_deregister(region: &Region) -> impl Attempt<()> {
    let (handle, mut begun) = (region.handle(), false);
    move |state: &mut State| {
        if !std::mem::replace(&mut begun, true) && !state.deregistering.contains(&handle) {
            if let Err(error) = rma(state).and_then(|rma| rma.deregister(handle)) {
                return Some(Err(error.into()));
            }
            state.deregistering.insert(handle);
        }
        if state.deregistering.contains(&handle) { state.failure() } else { Some(Ok(())) }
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
        self.block(timeout, self.try_transfer(transfer))
    }

    /// [`transfer`](Self::transfer), as a future.
    pub async fn transfer_async(&self, transfer: &Transfer) -> Result<Completion, Error> {
        self.block_async(self.try_transfer(transfer)).await
    }

    fn try_transfer(&self, transfer: &Transfer) -> impl Attempt<Completion> {
        |state: &mut State| {
            let token = Token(state.next_number());
            match rma(state).and_then(|rma| rma.transfer(self.id, transfer, token)) {
                Ok(()) => state.transport.flush(),
                Err(RmaError::Full) => return None,
                Err(error) => return Some(Err(self.end(state).unwrap_or(error.into()))),
            }
            state.transfers.insert(token, None);
            Some(Ok(Completion { connection: Self::new(&self.owner, state, self.id), token }))
        }
    }
}

impl Completion {
    /// Waits until the transfer is over, and returns what it read. A write gives no bytes, and
    /// nor does a [read into a region](Transfer::read_into).
    ///
    /// # Errors
    /// [`Error::Rma`].
    pub fn wait(&self) -> Result<Bytes, Error> {
        self.wait_timeout(FOREVER)
    }

    /// [`wait`](Self::wait), or [`Error::TimedOut`].
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Bytes, Error> {
        self.connection.block(timeout, self.try_wait())
    }

    /// [`wait`](Self::wait), as a future. It is cancel-safe.
    pub async fn wait_async(&self) -> Result<Bytes, Error> {
        self.connection.block_async(self.try_wait()).await
    }

    fn try_wait(&self) -> impl Attempt<Bytes> {
        |state: &mut State| Some(state.transfers.get(&self.token)?.clone()?.map_err(Error::from))
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Ok(mut locked) = self.connection.owner.driver.lock() {
            locked.transfers.remove(&self.token);
        }
    }
}
