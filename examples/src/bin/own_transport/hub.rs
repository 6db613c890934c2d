//! Where transports find each other.

use std::collections::HashMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard};

use ferrow_core::{Address, ConnectOptions, Error, Transport, TransportFactory};

use crate::line::{Bell, Line};
use crate::transport::ChannelTransport;

/// Makes transports that can reach each other.
#[derive(Clone, Default)]
pub(crate) struct Hub(Arc<Mutex<Listeners>>);

pub(crate) type Listeners = HashMap<Address, Door>;

/// The way to a transport.
#[derive(Clone)]
pub(crate) struct Door {
    pub(crate) calls: Sender<Call>,
    pub(crate) bell: Bell,
}

/// A request to connect.
pub(crate) struct Call {
    pub(crate) line: Line,
    pub(crate) address: Address,
    pub(crate) options: ConnectOptions,
    pub(crate) is_shared: bool,
}

impl Hub {
    /// Dials are made under this lock, so two of them never cross.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Listeners> {
        self.0.lock().expect("no transport panics")
    }
}

impl TransportFactory for Hub {
    fn create(&self) -> Result<Box<dyn Transport>, Error> {
        let bell = Bell::new().map_err(|cause| Error::io("make a bell", cause))?;
        Ok(Box::new(ChannelTransport::new(self.clone(), bell)))
    }
}
