use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use ferrow_core::{Error, Secret, Transport, TransportFactory, Wait};
use ferrow_os::Lookup;
use ferrow_wire::{Network, Settings, StreamTransport};

use crate::network::{GuestFactory, Policy, Sockets, SocketsAndGuest};

/// Connections over TCP, unix sockets and shared memory, driven by the thread that polls.
///
/// A TCP connection resumes when its socket breaks. The other two admit only this user, and end
/// with their socket; a unix one passes descriptors. In a forked child the transport has no
/// sockets, and reports [`EndpointFailed`](ferrow_core::Event::EndpointFailed).
#[derive(Debug)]
pub struct SocketTransport(StreamTransport<SocketsAndGuest>);

/// Configures a [`SocketTransport`]. It is also a [`TransportFactory`].
#[derive(Clone)]
pub struct SocketBuilder {
    settings: Settings,
    secret: Option<Secret>,
    plaintext: bool,
    policy: Policy,
    lookup: Lookup,
    guest: Option<GuestFactory>,
}

impl Default for SocketBuilder {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            secret: None,
            plaintext: false,
            policy: Policy::default(),
            lookup: Arc::new(ferrow_os::system_lookup),
            guest: None,
        }
    }
}

/// Whether `FERROW_PLAINTEXT` asks for [`SocketBuilder::plaintext`].
///
/// # Errors
/// When its value means neither yes nor no.
pub fn plaintext_from_environment() -> Result<bool, Error> {
    let value = std::env::var_os("FERROW_PLAINTEXT").unwrap_or_default();
    match &*value.to_string_lossy().trim().to_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(Error::Limit(format!("FERROW_PLAINTEXT is {value:?}, and must be 1 or 0"))),
    }
}

impl SocketBuilder {
    /// Sets the limits and timeouts.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Makes both sides of every TCP connection prove `secret`, and encrypts their traffic.
    pub fn secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self.admit_anyone() }
    }

    /// With `true`, peers still prove the secret, but traffic is neither encrypted nor guarded against
    /// changes. That is for a trusted network, and both sides must say it.
    pub fn plaintext(self, plaintext: bool) -> Self {
        Self { plaintext, ..self }
    }

    /// Allows listening beyond loopback without a secret, for anyone who can reach the port.
    pub fn admit_anyone(self) -> Self {
        Self { policy: Policy { beyond_loopback: true, ..self.policy }, ..self }
    }

    /// Admits the members of `group` at this transport's socket files, besides its own user. They
    /// must be able to enter the directory, and this process must be in the group too.
    pub fn share_with_group(self, group: u32) -> Self {
        Self { policy: Policy { group: Some(group), ..self.policy }, ..self }
    }

    /// Checks once a second that each socket file is there, and makes it and its directory again
    /// if not. This is for a server that may outlive a cleaning of `/tmp`.
    pub fn restore_socket_files(self) -> Self {
        Self { policy: Policy { restores_files: true, ..self.policy }, ..self }
    }

    /// Replaces the system's look-up of a host and port. For a dial, `lookup` runs on a thread of
    /// its own and may block.
    pub fn resolver(
        self,
        lookup: impl Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self { lookup: Arc::new(lookup), ..self }
    }

    /// Serves the schemes that start with `prefix` too, on a network that `make` makes when the
    /// first such address is used. Its streams must have the
    /// [`GUEST_BIT`](ferrow_wire::StreamId::GUEST_BIT).
    pub fn guest<N: Network + 'static>(
        self,
        prefix: &'static str,
        make: impl Fn() -> Result<N, Error> + Send + Sync + 'static,
    ) -> Self {
        let make = Arc::new(move || Ok(Box::new(make()?) as _));
        Self { guest: Some(GuestFactory { prefix, make }), ..self }
    }

    /// Makes a transport.
    ///
    /// # Errors
    /// When a setting is out of range, or the process is out of descriptors.
    pub fn build(&self) -> Result<SocketTransport, Error> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(|cause| Error::io("get random bytes", cause.into()))?;
        let sockets = Sockets::new(self.lookup.clone(), self.policy)
            .map_err(|cause| Error::io("make a socket transport", cause))?;
        let network = SocketsAndGuest::new(sockets, self.guest.clone());
        StreamTransport::new(network, self.settings.clone(), self.secret.as_ref(), seed)
            .map(|transport| SocketTransport(transport.with_plaintext(self.plaintext)))
    }
}

impl TransportFactory for SocketBuilder {
    fn create(&self) -> Result<Box<dyn Transport>, Error> {
        Ok(Box::new(self.build()?))
    }
}

impl fmt::Debug for SocketBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SocketBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}

impl SocketTransport {
    /// A transport with the default settings and no secret.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// Starts from the default settings and no secret.
    pub fn builder() -> SocketBuilder {
        SocketBuilder::default()
    }

    /// Sleeps until there is a reason to poll, or until `deadline`.
    ///
    /// # Errors
    /// When the kernel is out of memory, or the transport has failed.
    pub fn wait(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        match self.prepare_wait().until(deadline) {
            Wait::PollAgain => Ok(()),
            Wait::Sleep { descriptor, deadline } => {
                ferrow_os::wait_readable([descriptor], deadline).map(drop)
            }
            Wait::NoDescriptor { .. } => Err(io::Error::other("the transport has failed")),
        }
    }
}

impl Transport for SocketTransport {
    ferrow_core::forward_transport!(0);
}
