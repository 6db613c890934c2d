//! How a channel comes to be open, and how it learns that its peer has gone.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_wire::Receipt;

use super::control::Hello;
use super::{Channel, ChannelEvent, ControlSocket, Phase, Queue, lost};
use crate::providers::{Place, Provider};
use crate::raw::{
    Change, ConnectionRequest, Kind, Name, PassiveEndpoint, SMALLEST_PACKET_BYTES, Seat,
    SharedMemory, socket_address,
};
use crate::watch::EntryId;

/// How long a peer has to greet, and again to open its endpoint.
pub(crate) const OPEN_WITHIN: Duration = Duration::from_secs(10);

/// A peer that has been admitted.
pub(crate) struct Call {
    pub(crate) id: EntryId,
    pub(crate) control: ControlSocket,
    /// This side's address on that socket, and the peer's.
    pub(crate) ends: [SocketAddr; 2],
    pub(crate) is_incoming: bool,
    /// What to report once the channel is open.
    pub(crate) announcement: ChannelEvent,
}

/// Where a channel will be, and what its peer needs to reach that.
pub(crate) struct Reservation {
    pub(crate) seat: Seat,
    pub(crate) token: u64,
    pub(crate) name: Name,
}

pub(super) struct Opening {
    pub(super) until: Instant,
    announcement: ChannelEvent,
    own_name: Name,
    peer: SocketAddr,
    is_incoming: bool,
    has_hello: bool,
    /// Whether a connected endpoint has been made, and whether this side may send.
    has_endpoint: bool,
    pub(super) is_reached: bool,
    /// Whether it is the peer's first packet that shows that.
    pub(super) awaits_packet: bool,
}

/// A token that cannot be guessed, and that names `seat`.
pub(crate) fn new_token(seat: Seat) -> io::Result<u64> {
    Ok(getrandom::u64()? << 16 | seat as u64)
}

#[inline]
pub(crate) fn seat_of(token: u64) -> Seat {
    (token as u16).into()
}

fn invalid(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

impl Channel {
    /// Says hello to the peer.
    pub(crate) fn new(
        call: Call,
        Reservation { seat, token, name }: Reservation,
        provider: &Arc<Provider>,
        queue: &Queue,
    ) -> Box<Self> {
        let Call { id, mut control, ends: [_, peer], is_incoming, announcement } = call;
        let (packet_bytes, lends) = (queue.packet_bytes(), queue.lending_refusal().is_none());
        control.send_hello(&Hello {
            token: token.into(),
            packet_bytes: (packet_bytes as u32).into(),
            lends: u32::from(lends).into(),
            name,
        });
        // A provider that connects on the first send then makes one connection, and not two. But in
        // libfabric 2, two endpoints of shm in one process work only if each has sent first.
        let speaks_first = !is_incoming || provider.quirks.shares_memory;
        Box::new(Self {
            id,
            seat,
            is_listed: false,
            is_known: !matches!(announcement, ChannelEvent::Accepted(_)),
            phase: Phase::Opening,
            opening: Some(Box::new(Opening {
                until: Instant::now() + OPEN_WITHIN,
                announcement,
                own_name: name,
                peer,
                is_incoming,
                has_hello: false,
                has_endpoint: false,
                is_reached: provider.kind == Kind::Connectionless && speaks_first,
                awaits_packet: provider.kind == Kind::Connectionless && !speaks_first,
            })),
            shared_memory: None,
            control: Some(control),
            provider: provider.clone(),
            tokens: [token, 0],
            packet_bytes,
            lends,
            outgoing: Default::default(),
            offers: VecDeque::new(),
            arrivals: Default::default(),
            peers_receipt: Receipt::default(),
            has_new_receipt: false,
            is_attached: false,
            transfers: Default::default(),
            revocations: Default::default(),
            owes_writable: false,
            stall: Default::default(),
            suspected_loss: None,
            end: None,
            events: Vec::new(),
        })
    }

    /// Whether it waits for a request at a passive endpoint.
    pub(crate) fn needs_listener(&self) -> bool {
        self.opening.as_ref().is_some_and(|opening| opening.is_incoming)
    }

    /// Looks at the control socket.
    pub(crate) fn handle_control(&mut self, queue: &mut Queue, place: &Place) {
        let Some(control) = &mut self.control else { return };
        control.flush();
        if self.end.is_none() && self.opening.as_ref().is_some_and(|opening| !opening.has_hello) {
            match control.receive_hello() {
                Ok(None) => return,
                Ok(Some(hello)) => self.meet(queue, place, &hello),
                Err(cause) => Err(cause),
            }
            .unwrap_or_else(|cause| self.fail(cause));
        }
        // A connected endpoint reports its peer's end itself, and that peer lets go of the socket.
        if !self.opening.as_ref().is_some_and(|opening| opening.has_endpoint)
            && self.control.as_mut().is_some_and(ControlSocket::has_ended)
        {
            self.suspect_peer(lost());
        }
    }

    fn meet(&mut self, queue: &mut Queue, place: &Place, hello: &Hello) -> io::Result<()> {
        let (Some(opening), Some(control)) = (&mut self.opening, &self.control) else {
            return Ok(());
        };
        let (provider, quirks) = (&self.provider, &self.provider.quirks);
        self.tokens[1] = hello.token.get();
        self.packet_bytes = self.packet_bytes.min(hello.packet_bytes.get() as usize);
        self.lends &= hello.lends == 1;
        if self.packet_bytes < SMALLEST_PACKET_BYTES {
            return Err(invalid("the peer's buffers are too small"));
        }
        let named = socket_address(&hello.name).filter(|_| provider.uses_ip);
        if provider.uses_ip && (provider.kind == Kind::Connectionless || !opening.is_incoming) {
            let ip = named.ok_or_else(|| invalid("the peer's endpoint has no address"))?.ip();
            // Otherwise a peer could have this process send to any other machine. A card has an
            // address of its own, and reaches only other cards.
            let is_peer =
                ip == opening.peer.ip() || ip.is_loopback() && opening.peer.ip().is_loopback();
            if !is_peer && quirks.card_class.is_none() {
                return Err(invalid(
                    "the peer's endpoint is at another address than its TCP connection",
                ));
            }
        }
        if quirks.shares_memory {
            let (own, socket) = (&opening.own_name, control.socket.clone());
            self.shared_memory =
                Some(SharedMemory::watch(own, &hello.name, socket, quirks.locked_layout)?);
        }
        if provider.kind == Kind::Connectionless {
            queue.insert_peer(self.seat, &hello.name)?;
            self.outgoing.is_owed = opening.is_reached;
        } else if let Some(to) = named.filter(|_| !opening.is_incoming) {
            opening.has_endpoint = true;
            queue.connect(self.seat, provider.info(place, Some(to))?, to, self.tokens[1])?;
        }
        opening.has_hello = true;
        self.open_if_ready();
        Ok(())
    }

    /// Accepts a `request` if it is the one that this channel waits for.
    pub(crate) fn handle_request(
        &mut self,
        queue: &mut Queue,
        listener: &mut PassiveEndpoint,
        request: ConnectionRequest,
    ) {
        match &mut self.opening {
            Some(opening)
                if request.token == self.tokens[0]
                    && opening.is_incoming
                    && !opening.has_endpoint =>
            {
                opening.has_endpoint = true;
                queue.accept(self.seat, listener, request).unwrap_or_else(|cause| self.fail(cause));
            }
            _ => listener.reject(request),
        }
    }

    pub(crate) fn handle_change(&mut self, change: Change) {
        match (change, &mut self.opening) {
            (Change::Connected, Some(opening)) => opening.is_reached = true,
            (Change::Failed(cause), Some(_)) => {
                let problem =
                    format!("its listener answered, but the provider did not connect: {cause}");
                self.fail(io::Error::new(cause.kind(), problem));
            }
            (Change::Failed(cause), None) => self.suspect_peer(cause),
            (Change::Connected | Change::ShutDown, _) => self.suspect_peer(lost()),
        }
        self.open_if_ready();
    }

    pub(super) fn open_if_ready(&mut self) {
        let is_ready = |opening: &mut Box<Opening>| opening.has_hello && opening.is_reached;
        if let Some(opening) = self.opening.take_if(is_ready) {
            (self.phase, self.is_known) = (Phase::Open, true);
            self.events.push(opening.announcement);
            self.control.take_if(|_| self.provider.kind == Kind::Connected);
        }
    }

    /// Ends an opening that has failed, or that has taken too long. A peer's last packets may come
    /// before word that it is connected.
    pub(super) fn check_opening(&mut self, now: Instant) {
        let cause = match self.end.take_if(|end| end.is_err()).and_then(Result::err) {
            Some(cause) => cause,
            None if self.opening.as_ref().is_some_and(|opening| opening.until <= now) => {
                let problem = "its listener answered, but the provider did not connect in time; is its own port blocked?";
                io::Error::new(io::ErrorKind::HostUnreachable, problem)
            }
            None => return,
        };
        tracing::debug!(%cause, "a channel did not open");
        if std::mem::take(&mut self.is_known) {
            self.events.push(ChannelEvent::Failed(cause));
        }
        self.stop();
    }
}
