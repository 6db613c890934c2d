use ferrow_core::{Error, Secret, Transport, TransportFactory};
use ferrow_socket::{Settings, SocketBuilder};

/// Makes transports that serve every kind of address: `tcp://`, `unix://` and `shm://`.
#[derive(Clone, Debug, Default)]
pub struct Transports {
    socket: SocketBuilder,
}

impl Transports {
    /// The default settings, and no secret.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes both sides of every network connection prove `secret`. Traffic is not encrypted.
    pub fn secret(self, secret: Secret) -> Self {
        Self { socket: self.socket.secret(secret) }
    }

    /// Allows listening beyond loopback without a secret, for anyone who can reach the port.
    pub fn admit_anyone(self) -> Self {
        Self { socket: self.socket.admit_anyone() }
    }

    /// Admits the members of `group` at socket files: see [`SocketBuilder::share_with_group`].
    pub fn share_with_group(self, group: u32) -> Self {
        Self { socket: self.socket.share_with_group(group) }
    }

    /// Makes deleted socket files again: see [`SocketBuilder::restore_socket_files`].
    pub fn restore_socket_files(self) -> Self {
        Self { socket: self.socket.restore_socket_files() }
    }

    /// Sets the limits and timeouts.
    pub fn settings(self, settings: Settings) -> Self {
        Self { socket: self.socket.settings(settings) }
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
        self.socket.create()
    }
}
