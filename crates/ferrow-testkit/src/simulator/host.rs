use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use ferrow_core::{Address, Direction, Error, Loan, Region, Secret, Transport, Wait};
use ferrow_wire::{
    DirectAccess, DirectRequestId, Network, PacketChannel, ReadBuffers, RemoteKey, Settings,
    StreamEvent, StreamId, StreamTransport,
};

use super::Simulator;
use super::channel::{Channel, Loans};
use super::windows::InFlight;
use super::world::HostId;

/// A simulated process, for a test that wants to choose its settings or kill it.
#[derive(Clone)]
pub struct Host {
    pub(super) simulator: Simulator,
    pub(super) id: HostId,
    pub(super) crashed: Arc<AtomicBool>,
    pub(super) direct_rma: bool,
    pub(super) shares_memory: bool,
    pub(super) plaintext: bool,
    /// What a scenario has its transports prove, unless they are given a secret of their own.
    pub(crate) secret: Option<Secret>,
}

impl Host {
    /// Gives the host's network RMA of its own, as a fabric has. Such transfers overtake each
    /// other, and are interrupted when their stream breaks.
    pub fn with_direct_rma(self) -> Self {
        Self { direct_rma: true, ..self }
    }

    /// Has the connections that the host dials carry packets and loans, as `shm://` does. They
    /// ask for no secret, and end when their stream is cut.
    pub fn with_shared_memory(self) -> Self {
        Self { shares_memory: true, ..self }
    }

    /// Has the host prove its secret without encrypting.
    pub fn with_plaintext(self) -> Self {
        Self { plaintext: true, ..self }
    }

    /// The host's one transport, which serves `sim://NAME:PORT`.
    ///
    /// # Errors
    /// When a setting is out of range.
    pub fn transport(
        &self,
        settings: Settings,
        secret: Option<&Secret>,
    ) -> Result<Box<dyn Transport>, Error> {
        let (secret, mut seed) = (secret.or(self.secret.as_ref()), [0; 32]);
        self.simulator.world().random.fill(&mut seed);
        let interface =
            Interface { host: self.clone(), channels: BTreeMap::new(), loans: Loans::default() };
        Ok(Box::new(
            StreamTransport::new(interface, settings, secret, seed)?.with_plaintext(self.plaintext),
        ))
    }

    /// Kills the process. Its streams close without a word, and its addresses are free for a
    /// successor. If its transport is polled again, it finds that its network has failed.
    pub fn crash(&self) {
        self.crashed.store(true, Relaxed);
        self.simulator.world().remove_host(self.id);
    }
}

struct Interface {
    host: Host,
    channels: BTreeMap<StreamId, Channel>,
    loans: Loans,
}

impl Drop for Interface {
    fn drop(&mut self) {
        self.host.crash();
    }
}

fn host_and_port(address: &Address) -> Result<(&str, u16), Error> {
    let place = address.host_and_port().filter(|_| address.scheme() == "sim");
    place.ok_or_else(|| Error::UnsupportedScheme { address: address.clone(), served: "sim".into() })
}

fn sim_address(host: &str, port: u64) -> Address {
    format!("sim://{host}:{}", port % 65_536).parse().expect("the host came from an address")
}

impl Network for Interface {
    fn fresh_randomness(&self) -> Option<Secret> {
        None
    }

    fn now(&self) -> Instant {
        self.host.simulator.world().now
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        let mut world = self.host.simulator.world();
        let address = match host_and_port(address)? {
            (host, 0) => sim_address(host, world.next_id()),
            _ => address.clone(),
        };
        if world.listeners.contains_key(&address) {
            return Err(Error::AddressInUse(address));
        }
        world.listeners.insert(address.clone(), self.host.id);
        Ok(address)
    }

    fn dial(&mut self, address: &Address) -> Result<StreamId, Error> {
        host_and_port(address)?;
        let Host { id, shares_memory, .. } = self.host;
        Ok(self.host.simulator.world().dial(id, sim_address("host", id), address, shares_memory))
    }

    fn read(
        &mut self,
        stream: StreamId,
        buffers: ReadBuffers<'_>,
        _: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        self.host.simulator.world().read(stream, buffers)
    }

    fn write(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        _: &[OwnedFd],
    ) -> io::Result<usize> {
        self.host.simulator.world().write(stream, parts)
    }

    fn channel(&mut self, stream: StreamId) -> Option<&mut dyn PacketChannel> {
        let simulator = &self.host.simulator;
        if let Some(rings) = simulator.world().take_rings(stream) {
            let channel = Channel::new(simulator.clone(), stream, rings, self.loans.clone());
            self.channels.insert(stream, channel);
        }
        let channel =
            self.channels.get_mut(&stream).filter(|_| !self.host.crashed.load(Relaxed))?;
        channel.read_stream();
        Some(channel)
    }

    fn loan(&mut self, bytes: usize) -> Option<Loan> {
        self.loans.take(bytes)
    }

    fn close(&mut self, stream: StreamId) {
        self.channels.remove(&stream);
        self.host.simulator.world().close(stream);
    }

    fn poll(&mut self, _: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        if self.host.crashed.load(Relaxed) {
            return Err(io::Error::other("the host has crashed"));
        }
        self.host.simulator.world().poll(self.host.id, events);
        Ok(())
    }

    fn prepare_wait(&mut self) -> Wait {
        let mut world = self.host.simulator.world();
        world.waiting.push(self.host.id);
        Wait::NoDescriptor { deadline: None }
    }

    fn direct_access(&mut self) -> Option<&mut dyn DirectAccess> {
        if self.host.direct_rma { Some(self) } else { None }
    }
}

impl DirectAccess for Interface {
    fn expose(
        &mut self,
        _: StreamId,
        region: &Region,
        ticket: DirectRequestId,
    ) -> Option<RemoteKey> {
        Some(self.host.simulator.world().windows.expose(self.host.id, region, ticket))
    }

    fn withdraw(&mut self, ticket: DirectRequestId) {
        self.host.simulator.world().windows.withdraw(self.host.id, ticket);
    }

    fn transfer(
        &mut self,
        stream: StreamId,
        window: RemoteKey,
        offset: u64,
        direction: Direction,
        ticket: DirectRequestId,
    ) {
        let (mut world, host) = (self.host.simulator.world(), self.host.id);
        let lands_at = world.soon();
        let transfer = InFlight { host, lands_at, stream, ticket, window, offset, direction };
        world.windows.launch(transfer);
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("crashed", &self.crashed).finish_non_exhaustive()
    }
}
