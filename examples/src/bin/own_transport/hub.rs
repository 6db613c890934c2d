//! Where transports find each other.

use std::collections::HashMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard};

use ferrow_core::{Address, ConnectOptions, Error, Transport, TransportFactory};

use crate::channel::{Duplex, Notifier};
use crate::transport::ChannelTransport;

/// Makes transports that can reach each other.
#[derive(Clone, Default)]
pub(crate) struct Hub(Arc<Mutex<Listeners>>);

pub(crate) type Listeners = HashMap<Address, Listener>;

/// The way to a transport.
#[derive(Clone)]
pub(crate) struct Listener {
    pub(crate) requests: Sender<Request>,
    pub(crate) notifier: Notifier,
}

/// A request to connect.
pub(crate) struct Request {
    pub(crate) duplex: Duplex,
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
        let notifier = Notifier::new().map_err(|cause| Error::io("make a notifier", cause))?;
        Ok(Box::new(ChannelTransport::new(self.clone(), notifier)))
    }
}
