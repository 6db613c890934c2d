//! How a channel comes to be open, and how it learns that its peer has gone.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use ferrow_os::Notifier;

use super::control::{ControlSocket, Hello, mismatch};
use super::{
    Arrivals, Channel, ChannelEvent, Credits, OperationContext, Phase, Revocations, Transfers,
    ZeroedPool, lost,
};
use crate::providers::Provider;
use crate::raw::{
    ConnectionEvent, Endpoint, Fabric, Info, PassiveEndpoint, SharedMemory, socket_address,
};

/// One for each channel that a killed process can have been opening, with room to spare.
const MAX_FILES_IN_THE_WAY: usize = 1024;

/// The address from which this machine reaches `peer`. Connecting a UDP socket sends nothing.
fn source_for(peer: SocketAddr) -> io::Result<SocketAddr> {
    let anywhere: SocketAddr =
        if peer.is_ipv4() { ([0; 4], 0).into() } else { ([0u16; 8], 0).into() };
    let probe = UdpSocket::bind(anywhere)?;
    probe.connect(peer)?;
    probe.local_addr()
}

/// Whether a dial failed after something had answered it.
fn was_cut_off(cause: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, TimedOut};
    !matches!(cause.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable | TimedOut)
}

fn open_endpoint(
    provider: &Provider,
    mut source: SocketAddr,
    destination: Option<SocketAddr>,
    notifier: &Arc<Notifier>,
) -> io::Result<Endpoint<OperationContext>> {
    source.set_port(0);
    let open = || {
        let info = provider.info(source, destination)?;
        let domain = provider.domain(Fabric::open(&info)?, &info)?;
        Endpoint::open(domain, info, notifier.clone(), drop)
    };
    if !provider.quirks.shares_memory {
        return open();
    }
    // shm installs handlers of its own with its first endpoint.
    ferrow_os::keeping_signal_handlers(|| {
        // It names an endpoint's file for the process and a count, so a process that was killed
        // under the same id may have left one in the way. It then removes that, and says "busy".
        for _ in 0..MAX_FILES_IN_THE_WAY {
            match open() {
                Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => {}
                result => return result,
            }
        }
        open()
    })
}

impl Channel {
    fn new(mut endpoint: Endpoint<OperationContext>, provider: &Arc<Provider>) -> Box<Self> {
        if provider.quirks.must_be_polled {
            endpoint.never_inject();
        }
        Box::new(Self {
            endpoint,
            shared_memory: None,
            control: None,
            provider: provider.clone(),
            phase: Phase::Opening,
            caller: None,
            tokens: [0; 2],
            credits: Credits::EVEN,
            arrivals: Arrivals::default(),
            offers: VecDeque::new(),
            transfers: Transfers::default(),
            buffers: ZeroedPool::default(),
            revocations: Revocations::default(),
            has_sent_name: false,
            owes_writable: false,
            is_stalled: false,
            retry_at: None,
            suspected_loss: None,
            end: None,
            events: Vec::new(),
        })
    }

    /// Starts to connect a connected endpoint.
    pub(crate) fn connect(
        provider: &Arc<Provider>,
        to: SocketAddr,
        notifier: &Arc<Notifier>,
    ) -> io::Result<Box<Self>> {
        let mut endpoint = open_endpoint(provider, source_for(to)?, Some(to), notifier)?;
        endpoint.connect(to)?;
        Ok(Self::new(endpoint, provider))
    }

    /// Accepts a `request` of `listener`, or else rejects it.
    pub(crate) fn accept(
        provider: &Arc<Provider>,
        listener: &mut PassiveEndpoint,
        request: Info,
        notifier: &Arc<Notifier>,
    ) -> io::Result<Box<Self>> {
        let caller = request.destination().unwrap_or(([0; 4], 0).into());
        let endpoint = match provider.domain(listener.fabric(), &request) {
            Ok(domain) => {
                Endpoint::open(domain, request, notifier.clone(), |it| listener.reject(it))?
            }
            Err(cause) => {
                listener.reject(request);
                return Err(cause);
            }
        };
        let mut channel = Self::new(endpoint, provider);
        channel.caller = Some(caller);
        channel.endpoint.accept()?;
        Ok(channel)
    }

    /// A connectionless endpoint beside a `control` with these `ends`. The side that was called
    /// has had the other's whole hello.
    pub(crate) fn connectionless(
        provider: &Arc<Provider>,
        control: ControlSocket,
        [own, peer]: [SocketAddr; 2],
        is_incoming: bool,
        notifier: &Arc<Notifier>,
    ) -> io::Result<Box<Self>> {
        if provider.quirks.shares_memory && own.ip() != peer.ip() && !peer.ip().is_loopback() {
            let problem = "shm reaches only this machine";
            return Err(io::Error::new(io::ErrorKind::HostUnreachable, problem));
        }
        let mut channel = Self::new(open_endpoint(provider, own, None, notifier)?, provider);
        channel.tokens[0] = getrandom::u32()?;
        if !provider.quirks.shares_memory {
            // A provider that connects on the first send then makes one connection, and not two.
            channel.credits = if is_incoming { Credits::SECOND } else { Credits::FIRST };
        }
        if is_incoming {
            channel.caller = Some(peer);
        } else {
            control.send(&channel.hello()?)?;
            channel.has_sent_name = true;
        }
        channel.control = Some(control);
        Ok(channel)
    }

    fn hello(&self) -> io::Result<Hello> {
        Ok(Hello::new(&self.provider, self.tokens[0], self.endpoint.name()?))
    }

    /// Looks at the control socket or the event queue.
    ///
    /// # Errors
    /// When the channel will never open.
    pub(crate) fn handle_ready(&mut self) -> io::Result<()> {
        if self.control.is_some() { self.handle_control() } else { self.handle_event_queue() }
    }

    fn handle_event_queue(&mut self) -> io::Result<()> {
        loop {
            match (self.endpoint.next_event(), self.phase) {
                (Ok(None), _) => return Ok(()),
                (Ok(Some(ConnectionEvent::Connected)), Phase::Opening) => self.open(),
                (Ok(Some(_)), Phase::Opening) => return Err(mismatch()),
                (Err(cause), Phase::Opening) if was_cut_off(&cause) => return Err(mismatch()),
                (Err(cause), Phase::Opening) => return Err(cause),
                (Ok(Some(_)), _) => self.suspect_peer(lost()),
                (Err(cause), _) => {
                    self.suspect_peer(cause);
                    return Ok(());
                }
            }
        }
    }

    fn handle_control(&mut self) -> io::Result<()> {
        if self.is_opening() {
            self.exchange_names()?;
        }
        if !self.is_opening() && self.control.as_mut().is_some_and(ControlSocket::has_ended) {
            self.suspect_peer(lost());
        }
        Ok(())
    }

    fn exchange_names(&mut self) -> io::Result<()> {
        let own = self.hello()?;
        let Some(control) = &mut self.control else { return Ok(()) };
        let Some(peer) = control.receive(&self.provider)? else { return Ok(()) };
        if self.provider.uses_ip {
            // Otherwise a caller could have this process send to any other machine.
            let named = socket_address(&peer.name).map(|named| named.ip());
            let calling = control.ends()?.map(|[_, peer]| peer.ip());
            let is_local = |ip: Option<std::net::IpAddr>| ip.is_some_and(|ip| ip.is_loopback());
            if named != calling && !(is_local(named) && is_local(calling)) {
                let problem = "the peer's endpoint is at another address than its TCP connection";
                return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
            }
        } else if self.provider.quirks.shares_memory {
            let socket = control.socket.clone();
            self.shared_memory = Some(SharedMemory::watch(&own.name, &peer.name, socket)?);
        }
        self.endpoint.insert_peer(&peer.name)?;
        self.tokens[1] = peer.token.get();
        if self.provider.quirks.shares_memory {
            // In libfabric 2, two endpoints of one process work only if each has sent first.
            self.send_credits();
        }
        if let Some(control) = self.control.as_ref().filter(|_| self.caller.is_some()) {
            control.send(&own)?;
            self.has_sent_name = true;
        }
        self.open();
        Ok(())
    }

    fn open(&mut self) {
        self.phase = Phase::Open;
        let accepted = |caller| ChannelEvent::Accepted(self.provider.address(caller));
        self.events.push(self.caller.map_or(ChannelEvent::Connected, accepted));
    }
}
