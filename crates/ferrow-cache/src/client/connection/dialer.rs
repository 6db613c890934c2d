//! The endpoint that a client's connections share, so that a pool costs one thread.

use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrow_core::{Address, TransportFactory};
use ferrow_runtime::Endpoint;
use parking_lot::Mutex;

use super::{CLOSE_TIMEOUT, PerProcess};

pub(crate) struct Dialer {
    transports: Arc<dyn TransportFactory>,
    /// Only a network needs heartbeats, and so a thread to keep them going between calls.
    has_thread: bool,
    /// Several servers on TCP answer later than a spin lasts, and one on this machine needs the core.
    spins: bool,
    pub(super) rma_bytes: usize,
    endpoint: PerProcess<Mutex<Weak<Endpoint>>>,
}

impl Dialer {
    pub(crate) fn new(
        transports: Arc<dyn TransportFactory>,
        addresses: &[Address],
        rma_bytes: usize,
    ) -> Self {
        let has_thread = addresses.iter().any(|address| address.path().is_none());
        let spins =
            addresses.len() == 1 || addresses.iter().any(|address| address.scheme() != "tcp");
        Self { transports, has_thread, spins, rma_bytes, endpoint: PerProcess::default() }
    }

    /// This process's endpoint, which lasts as long as any of its connections.
    pub(super) fn endpoint(&self) -> Result<Arc<Endpoint>, ferrow_core::Error> {
        let mut current = self.endpoint.get().lock();
        if let Some(endpoint) = current.upgrade() {
            return Ok(endpoint);
        }
        let builder = Endpoint::builder().linger(CLOSE_TIMEOUT);
        let builder = if self.has_thread { builder } else { builder.caller_driven() };
        let builder = if self.spins { builder } else { builder.spin(Duration::ZERO) };
        let endpoint = Arc::new(builder.build(self.transports.create()?)?);
        *current = Arc::downgrade(&endpoint);
        Ok(endpoint)
    }
}
