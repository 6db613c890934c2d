use ferrow_core::{Error, Secret, Transport, TransportFactory};
use ferrow_socket::{Settings, SocketBuilder};

/// Makes transports that serve every kind of address: `tcp://`, `unix://` and `shm://`, and with
/// the feature `fabric`, `ofi+PROVIDER://`. libfabric is loaded only when such an address is used.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Transports {
    socket: SocketBuilder,
    beyond_loopback: bool,
}

impl Transports {
    /// The default settings, and no secret.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes both sides of every network connection prove `secret`. Traffic is not encrypted.
    pub fn secret(self, secret: Secret) -> Self {
        Self { socket: self.socket.secret(secret), beyond_loopback: true }
    }

    /// Allows listening beyond loopback without a secret, for anyone who can reach the port.
    pub fn admit_anyone(self) -> Self {
        Self { socket: self.socket.admit_anyone(), beyond_loopback: true }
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

    /// A new transport behind blocking and async handles, with a network thread.
    ///
    /// # Errors
    /// When a setting is out of range, or the process is out of descriptors or threads.
    #[cfg(feature = "runtime")]
    pub fn endpoint(&self) -> Result<ferrow_runtime::Endpoint, ferrow_runtime::Error> {
        ferrow_runtime::Endpoint::new(self.create()?)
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
