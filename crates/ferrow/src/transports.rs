//! From an address to the transport that serves it.

#[cfg(feature = "runtime")]
use std::time::Duration;

use ferrow_core::{Error, Secret, Transport, TransportFactory};
#[cfg(feature = "runtime")]
use ferrow_runtime::{Endpoint, EndpointBuilder};
use ferrow_socket::{Settings, SocketBuilder};

/// Makes transports that serve every kind of address: `tcp://`, `unix://` and `shm://`, and with
/// the feature `fabric`, `ofi+PROVIDER://`. libfabric is loaded only when such an address is used.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Transports {
    socket: SocketBuilder,
    beyond_loopback: bool,
    #[cfg(feature = "runtime")]
    endpoint: EndpointBuilder,
}

impl Transports {
    /// The default settings, and no secret.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes both sides of every network connection prove `secret`, and encrypts their traffic.
    pub fn secret(self, secret: Secret) -> Self {
        Self { socket: self.socket.secret(secret), beyond_loopback: true, ..self }
    }

    /// With `true`, peers still prove the secret, but traffic is neither encrypted nor guarded against
    /// changes. That is for a trusted network, and both sides must say it. With a secret, only this
    /// lets a fabric's RMA be its provider's own.
    pub fn plaintext(self, plaintext: bool) -> Self {
        Self { socket: self.socket.plaintext(plaintext), ..self }
    }

    /// Allows listening beyond loopback without a secret, for anyone who can reach the port.
    pub fn admit_anyone(self) -> Self {
        Self { socket: self.socket.admit_anyone(), beyond_loopback: true, ..self }
    }

    /// Admits the members of `group` at socket files: see [`SocketBuilder::share_with_group`].
    pub fn share_with_group(self, group: u32) -> Self {
        Self { socket: self.socket.share_with_group(group), ..self }
    }

    /// Makes deleted socket files again: see [`SocketBuilder::restore_socket_files`].
    pub fn restore_socket_files(self) -> Self {
        Self { socket: self.socket.restore_socket_files(), ..self }
    }

    /// Sets the limits and timeouts.
    pub fn settings(self, settings: Settings) -> Self {
        Self { socket: self.socket.settings(settings), ..self }
    }
}

#[cfg(feature = "runtime")]
impl Transports {
    /// How long a blocking call polls before it sleeps: see [`EndpointBuilder::spin`].
    pub fn spin(self, spin: Duration) -> Self {
        Self { endpoint: self.endpoint.spin(spin), ..self }
    }

    /// How long a drop waits for queued messages: see [`EndpointBuilder::linger`].
    pub fn linger(self, linger: Duration) -> Self {
        Self { endpoint: self.endpoint.linger(linger), ..self }
    }

    /// A new transport behind blocking and async handles, with a network thread.
    ///
    /// # Errors
    /// When a setting is out of range, or the process is out of descriptors or threads.
    pub fn endpoint(&self) -> Result<Endpoint, Error> {
        self.endpoint.build(self.create()?)
    }
}

impl TransportFactory for Transports {
    fn create(&self) -> Result<Box<dyn Transport>, Error> {
        let socket = self.socket.clone();
        #[cfg(feature = "fabric")]
        let socket = {
            let fabric = ferrow_fabric::FabricBuilder::new();
            let fabric = if self.beyond_loopback { fabric.admit_anyone() } else { fabric };
            socket.guest(ferrow_fabric::SCHEME_PREFIX, move || fabric.network())
        };
        socket.create()
    }
}
