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
    plaintext: bool,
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

    /// Makes both sides of every connection prove `secret`, and encrypts their traffic. A caller
    /// comes near the provider only after that.
    pub fn secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self.admit_anyone() }
    }

    /// With `true`, peers still prove the secret, but traffic is neither encrypted nor guarded against
    /// changes. That is for a trusted network, and both sides must say it. With a secret, only this
    /// lets RMA be the provider's own.
    pub fn plaintext(self, plaintext: bool) -> Self {
        Self { plaintext, ..self }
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
        let transport = StreamTransport::new(self.network()?, settings, secret, seed)?;
        Ok(Box::new(transport.with_plaintext(self.plaintext)))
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
