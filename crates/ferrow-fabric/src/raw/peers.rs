//! The seats of a queue: how a peer takes one, is reached, and leaves.

use std::net::SocketAddr;
use std::{io, mem, ptr};

use ferrow_os::ForkDelay;
use libfabric_sys::*;
use socket2::SockAddr;

use super::events::{Change, ConnectionRequest, Event};
use super::object::{Object, check};
use super::operations::Operation;
use super::pool::Pool;
use super::transfers::Loan;
use super::{Completion, Info, Kind, MAX_NAME_BYTES, Name, PassiveEndpoint, Queue, precautions};

/// No address leaves the table of a connectionless endpoint, since two seats may have the same.
/// So it takes no more peers after this many.
const MAX_JOINS: usize = 1024;
/// One for each channel that a killed process can have been opening, with room to spare.
const MAX_FILES_IN_THE_WAY: usize = 1024;

/// A peer's place on its queue.
pub(crate) type Seat = usize;

pub(super) struct Peer<T> {
    /// Unless it uses the shared one, or has yet to connect. The sockets provider goes on using
    /// what a connected one was made from.
    pub(super) endpoint: Option<Object<fid_ep>>,
    info: Option<Info>,
    pub(super) address: fi_addr_t,
    /// How many are under way.
    pub(super) sends: usize,
    pub(super) transfers: usize,
    /// How many sends in a row have had no completion.
    pub(super) injected: usize,
    /// No longer exposed, and waiting for a send to show that the provider is done with them.
    pub(super) retiring: Vec<Loan<T>>,
    pub(super) pool: Pool,
}

impl<T: Copy> Queue<T> {
    #[inline]
    pub(super) fn peer(&mut self, seat: Seat) -> &mut Peer<T> {
        self.peers[seat].as_mut().expect("the seat is taken")
    }

    /// The endpoint that reaches the peer at `seat`, and that peer's address.
    #[inline]
    pub(super) fn route(&self, seat: Seat) -> io::Result<(*mut fid_ep, fi_addr_t)> {
        match (&self.peers[seat], &self.shared) {
            (Some(Peer { endpoint: Some(own), address, .. }), _) => Ok((own.get(), *address)),
            (Some(Peer { address, .. }), Some(shared)) if *address != FI_ADDR_UNSPEC => {
                Ok((shared.get(), *address))
            }
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    /// Where receives are posted.
    #[inline]
    pub(super) fn receiver(&self) -> Option<&Object<fid_ep>> {
        self.shared.as_ref().or_else(|| self.peers.first()?.as_ref()?.endpoint.as_ref())
    }

    pub(crate) fn has_free_seat(&self) -> bool {
        let max_joins = match self.info.kind() {
            _ if !self.is_shared() => 1,
            Kind::Connectionless => MAX_JOINS,
            Kind::Connected => usize::MAX,
        };
        self.taken < self.seats && self.joins < max_joins
    }

    /// Takes a [free seat](Self::has_free_seat).
    pub(crate) fn join(&mut self) -> io::Result<Seat> {
        let has_own = !self.is_shared() && self.info.kind() == Kind::Connectionless;
        let endpoint = has_own.then(|| self.open_connectionless()).transpose()?;
        let seat = self.peers.iter().position(Option::is_none).unwrap_or(self.peers.len());
        self.peers.resize_with(self.peers.len().max(seat + 1), || None);
        self.peers[seat] = Some(Peer {
            endpoint,
            info: None,
            address: FI_ADDR_UNSPEC,
            sends: 0,
            transfers: 0,
            injected: 0,
            retiring: Vec::new(),
            pool: Pool::default(),
        });
        (self.taken, self.joins) = (self.taken + 1, self.joins + 1);
        self.try_post_receives().inspect_err(|_| drop(self.leave(seat, true)))?;
        Ok(seat)
    }

    fn create_endpoint(&self, info: &Info) -> io::Result<Object<fid_ep>> {
        let domain = self.domain.object.get();
        // SAFETY: the endpoint is dropped before its domain.
        unsafe {
            Object::open("fi_endpoint", |endpoint| {
                call!(domain, ops.endpoint(info.as_ptr(), endpoint, ptr::null_mut()))
            })
        }
    }

    fn enable(&self, endpoint: &Object<fid_ep>) -> io::Result<()> {
        endpoint.bind(&self.domain.completions.object, FI_TRANSMIT | FI_RECV)?;
        self.domain.events.iter().try_for_each(|events| endpoint.bind(&events.object, 0))?;
        self.domain.addresses.iter().try_for_each(|addresses| endpoint.bind(addresses, 0))?;
        self.shared.iter().try_for_each(|receives| endpoint.bind(receives, 0))?;
        endpoint.enable()
    }

    pub(super) fn open_connectionless(&mut self) -> io::Result<Object<fid_ep>> {
        let quirks = self.quirks;
        let mut open = || {
            let endpoint = self.create_endpoint(&self.info)?;
            self.has_hidden_shm = quirks.hides_shm && !precautions::forbid_shm(&endpoint);
            self.enable(&endpoint).map(|()| endpoint)
        };
        if !(quirks.shares_memory || quirks.hides_shm) {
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

    /// Gives `seat` a connected endpoint, with receives posted.
    fn install(
        &mut self,
        seat: Seat,
        endpoint: Object<fid_ep>,
        info: Info,
    ) -> io::Result<*mut fid_ep> {
        let (enabled, pointer, peer) = (self.enable(&endpoint), endpoint.get(), self.peer(seat));
        assert!(peer.endpoint.is_none(), "a seat connects once");
        (peer.endpoint, peer.info) = (Some(endpoint), Some(info));
        enabled.and_then(|()| self.try_post_receives()).map(|()| pointer)
    }

    /// Starts to connect `seat` to a passive endpoint, and shows that `token`.
    pub(crate) fn connect(
        &mut self,
        seat: Seat,
        info: Info,
        to: SocketAddr,
        token: u64,
    ) -> io::Result<()> {
        let endpoint = self.install(seat, self.create_endpoint(&info)?, info)?;
        let (to, token) = (SockAddr::from(to), token.to_le_bytes());
        // SAFETY: connected endpoints are asked for by IP address, so this is their format.
        let code = unsafe {
            call!(endpoint, cm.connect(to.as_ptr().cast(), token.as_ptr().cast(), token.len()))
        };
        check("fi_connect", code).map(drop)
    }

    /// Listens, at a port that the provider chooses. `info` must be like the queue's own.
    pub(crate) fn listen(&self, info: Info) -> io::Result<PassiveEndpoint> {
        PassiveEndpoint::listen(self.domain.fabric.clone(), info)
    }

    /// Accepts a `request` of `listener` for `seat`, or else rejects it.
    pub(crate) fn accept(
        &mut self,
        seat: Seat,
        listener: &mut PassiveEndpoint,
        mut request: ConnectionRequest,
    ) -> io::Result<()> {
        request.info.share_receives(self.is_shared());
        // An endpoint owns its request, and ends that by closing.
        let endpoint = match self.create_endpoint(&request.info) {
            Ok(endpoint) => self.install(seat, endpoint, request.info)?,
            Err(cause) => {
                listener.reject(request);
                return Err(cause);
            }
        };
        // SAFETY: the endpoint is open, and was made from a request.
        check("fi_accept", unsafe { call!(endpoint, cm.accept(ptr::null(), 0)) }).map(drop)
    }

    /// The next change to a connection. After `None`, the descriptor signals when to ask again.
    pub(crate) fn next_change(&mut self) -> Option<(Seat, Change)> {
        loop {
            let (subject, change) = match self.domain.events.as_mut()?.next() {
                Ok(Some(Event::Changed(subject, change))) => (subject, change),
                Ok(_) => return None,
                Err(cause) => {
                    self.fail_all(&cause);
                    return None;
                }
            };
            let is_subject = |peer: &Option<Peer<T>>| {
                let endpoint = peer.as_ref().and_then(|peer| peer.endpoint.as_ref());
                endpoint.is_some_and(|it| it.fid() == subject || !self.is_shared())
            };
            if let Some(seat) = self.peers.iter().position(is_subject) {
                return Some((seat, change));
            }
        }
    }

    /// What a connectionless peer needs to reach this queue.
    pub(crate) fn name(&self) -> io::Result<Name> {
        let endpoint = self.receiver().ok_or(io::ErrorKind::NotConnected)?.get();
        let (mut name, mut length) = ([0; MAX_NAME_BYTES], MAX_NAME_BYTES);
        let place = name.as_mut_ptr().cast();
        // SAFETY: the endpoint is open, and `length` is the room at `place`.
        check("fi_getname", unsafe { call!(endpoint, cm.getname(place, &mut length)) })?;
        Ok(name)
    }

    /// Makes the connectionless endpoint with that [`name`](Self::name) the peer at `seat`.
    pub(crate) fn insert_peer(&mut self, seat: Seat, name: &Name) -> io::Result<()> {
        let table = self.domain.addresses.as_ref().ok_or(io::ErrorKind::Unsupported)?.get();
        let mut aligned = [0u64; MAX_NAME_BYTES / 8];
        zerocopy::IntoBytes::as_mut_bytes(&mut aligned)[..name.len() - 1]
            .copy_from_slice(&name[..name.len() - 1]);
        let (name, address) = (aligned.as_ptr().cast(), &raw mut self.peer(seat).address);
        let _delay = ForkDelay::begin();
        // SAFETY: no format is longer than the buffer, and a string ends within it. shm takes the
        // string itself, though fi_av(3) speaks of a pointer to one.
        let code = unsafe { call!(table, ops.insert(name, 1, address, 0, ptr::null_mut())) };
        match check("fi_av_insert", code)? {
            1 => Ok(()),
            _ => Err(io::Error::other("the provider does not take the peer's address")),
        }
    }

    /// Frees `seat`, and returns the tags that have yet to come back, each with whether it had
    /// finished. An end that is not `orderly` may have cost a card buffers that it never reports.
    pub(crate) fn leave(&mut self, seat: Seat, orderly: bool) -> Vec<(T, bool)> {
        self.drain(seat);
        let Some(peer) = &mut self.peers[seat] else { return Vec::new() };
        let (endpoint, mut tags) = (peer.endpoint.take(), Vec::new());
        let is_closed = endpoint.is_some_and(|endpoint| self.close_endpoint(endpoint));
        self.completed.retain(|completion| match completion {
            Completion::Finished(whose, tag, _) if *whose == seat => {
                tags.push((*tag, true));
                false
            }
            Completion::Failed(whose, _) => *whose != seat,
            _ => true,
        });
        let mut is_whole = orderly || self.quirks.card_class.is_none();
        for index in 0..self.lent.operations.all.len() {
            let Operation::Outgoing(outgoing) = &mut self.lent.operations.all[index] else {
                continue;
            };
            if outgoing.seat.take_if(|whose| *whose == seat).is_none() {
                continue;
            }
            tags.extend(outgoing.loans.iter().map(|loan| (loan.tag, false)));
            if is_closed || outgoing.has_failed && !self.is_stuck {
                outgoing.buffer.take().into_iter().for_each(|it| self.lent.buffers.give_back(it));
                self.lent.operations.discard(index);
            } else {
                is_whole = false;
            }
        }
        let mut loans = mem::take(&mut self.peer(seat).retiring);
        let exposures = self.lent.exposed.iter().filter(|(_, exposed)| exposed.seat == seat);
        for exposure in Vec::from_iter(exposures.map(|(exposure, _)| exposure)) {
            loans.extend(self.lent.exposed.remove(exposure).map(|exposed| exposed.loan));
        }
        for mut loan in loans {
            tags.push((loan.tag, false));
            let is_revoked = loan.revoke();
            if !(is_closed || is_revoked && self.quirks.close_ends_access) {
                self.lent.abandoned.push(loan);
            }
        }
        self.peers[seat] = None;
        self.taken -= usize::from(is_whole);
        tags
    }
}
