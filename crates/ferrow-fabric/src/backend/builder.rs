use ferrow_core::{Error, Secret, Transport, TransportFactory};
use ferrow_wire::{Network, Settings, StreamTransport};

use super::network::FabricNetwork;

/// Makes transports for connections and RMA at `ofi+` addresses, on any number of providers at
/// once. It is also a [`TransportFactory`].
///
/// A connection resumes when its endpoint fails. In a forked child a transport touches nothing of
/// its parent's, and reports [`Event::EndpointFailed`](ferrow_core::Event::EndpointFailed).
#[must_use]
#[derive(Clone, Debug, Default)]
pub struct FabricBuilder {
    settings: Settings,
    secret: Option<Secret>,
    beyond_loopback: bool,
}

impl FabricBuilder {
    /// The default settings, and no secret.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the limits and timeouts.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Makes both sides of every connection prove `secret`. Traffic is not encrypted, and the
    /// provider handles a caller before the secret does, so the network has to be a trusted one.
    pub fn secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self.admit_anyone() }
    }

    /// Allows listening beyond loopback without a secret, for anyone who can reach the port.
    pub fn admit_anyone(self) -> Self {
        Self { beyond_loopback: true, ..self }
    }

    /// Makes a transport. The library is loaded when it first meets an address.
    ///
    /// # Errors
    /// When a setting is out of range, or the process is out of descriptors.
    pub fn build(&self) -> Result<Box<dyn Transport>, Error> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(|cause| Error::io("get random bytes", cause.into()))?;
        let (settings, secret) = (self.settings.clone(), self.secret.as_ref());
        Ok(Box::new(StreamTransport::new(self.network()?, settings, secret, seed)?))
    }

    /// Makes only the network, for a transport that has its own settings and secret.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn network(&self) -> Result<impl Network + use<>, Error> {
        FabricNetwork::new(self.beyond_loopback)
            .map_err(|cause| Error::io("make a fabric transport", cause))
    }
}

impl TransportFactory for FabricBuilder {
    fn create(&self) -> Result<Box<dyn Transport>, Error> {
        self.build()
    }
}
