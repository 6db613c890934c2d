//! How a group opens, and how channels join it and leave it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::{Attention, Group};
use crate::channel::{Call, Channel, ChannelEvent, Reservation, new_token, seat_of};
use crate::providers::Provider;
use crate::raw::{Kind, MAX_NAME_BYTES, Name, Seat};
use crate::watch::{GroupId, Signal, Watcher};

/// The most requests and changes in one turn. A queue with more stays readable.
const EVENTS_PER_TURN: usize = 256;

impl Group {
    pub(crate) fn open(
        id: GroupId,
        provider: &Arc<Provider>,
        own_ip: IpAddr,
        is_shared: bool,
        watcher: &Watcher,
    ) -> io::Result<Box<Self>> {
        let place = provider.place(own_ip, is_shared)?;
        let queue = provider.open_queue(&place)?;
        let watch = |events| watcher.watch(events, Signal::Events(id));
        Ok(Box::new(Self {
            listener: None,
            completions_watch: None,
            _events_watch: queue.event_descriptor().map(watch).transpose()?,
            queue,
            channels: Vec::new(),
            listed: Vec::new(),
            selected: 0,
            id,
            watcher: watcher.clone(),
            provider: provider.clone(),
            own_ip,
            place,
            attention: Attention::OnSignal,
            has_turn: false,
            was_used: false,
            uses: 0,
            warm_until: Instant::now(),
            tidy_at: None,
        }))
    }

    /// Whether it can take a further channel of `provider`, whose control socket is at `own_ip`.
    pub(crate) fn has_seat_for(&self, provider: &Arc<Provider>, own_ip: IpAddr) -> bool {
        Arc::ptr_eq(&self.provider, provider) && self.own_ip == own_ip && self.queue.has_free_seat()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.channels.iter().all(Option::is_none)
    }

    /// Takes a seat for `call`, which must then be [added](Self::add).
    pub(crate) fn reserve(&mut self, call: &Call) -> io::Result<Reservation> {
        let seat = self.queue.join()?;
        let reservation = self.check_reach(call.ends).and_then(|()| {
            Ok(Reservation { seat, token: new_token(seat)?, name: self.name(call.is_incoming)? })
        });
        reservation.inspect_err(|_| drop(self.queue.leave(seat, true)))
    }

    fn check_reach(&self, [own, peer]: [SocketAddr; 2]) -> io::Result<()> {
        let problem = match own.ip() == peer.ip() || peer.ip().is_loopback() {
            false if self.provider.quirks.shares_memory => "shm reaches only this machine",
            true if self.queue.has_hidden_shm => {
                "this version of efa reaches its own machine safely only with FI_EFA_ENABLE_SHM_TRANSFER=0"
            }
            _ => return Ok(()),
        };
        Err(io::Error::new(io::ErrorKind::HostUnreachable, problem))
    }

    /// What the peer needs to reach this side.
    fn name(&mut self, is_incoming: bool) -> io::Result<Name> {
        match (self.provider.kind, &self.listener) {
            (Kind::Connectionless, _) => self.queue.name(),
            (Kind::Connected, _) if !is_incoming => Ok([0; MAX_NAME_BYTES]),
            (Kind::Connected, Some((_, listener))) => listener.name(),
            (Kind::Connected, None) => {
                let listener = self.queue.listen(self.provider.info(&self.place, None)?)?;
                let (name, descriptor) =
                    (listener.name()?, listener.descriptor().ok_or(io::ErrorKind::Unsupported)?);
                self.listener =
                    Some((self.watcher.watch(descriptor, Signal::Events(self.id))?, listener));
                Ok(name)
            }
        }
    }

    pub(crate) fn add(&mut self, call: Call, reservation: Reservation) {
        let seat = reservation.seat;
        self.channels.resize_with(self.channels.len().max(seat + 1), || None);
        self.channels[seat] = Some(Channel::new(call, reservation, &self.provider, &self.queue));
        self.handle_control(seat);
    }

    pub(crate) fn handle_control(&mut self, seat: Seat) {
        if self.select(seat)
            && let Some(channel) = &mut self.channels[seat]
        {
            channel.handle_control(&mut self.queue, &self.place);
        }
    }

    /// Looks at the event queues.
    pub(crate) fn handle_events(&mut self) {
        for _ in 0..EVENTS_PER_TURN {
            let Some((_, listener)) = &mut self.listener else { break };
            let Ok(Some(request)) = listener.next_request() else { break };
            // Its channel is listed, since it is opening.
            match self.channels.get_mut(seat_of(request.token)) {
                Some(Some(channel)) => channel.handle_request(&mut self.queue, listener, request),
                _ => listener.reject(request),
            }
        }
        for _ in 0..EVENTS_PER_TURN {
            let Some((seat, change)) = self.queue.next_change() else { break };
            if self.select(seat) {
                self.selected().0.handle_change(change);
            }
        }
    }

    pub(super) fn close_listener_if_idle(&mut self) {
        let mut listed = self.listed.iter().filter_map(|&seat| self.channels[seat].as_ref());
        if !listed.any(|channel| channel.needs_listener()) {
            self.listener = None;
        }
    }

    /// Takes out a channel that may leave, and returns the last of its events.
    pub(crate) fn remove(&mut self, seat: Seat) -> Vec<ChannelEvent> {
        self.listed.retain(|listed| *listed != seat);
        let events = self.channels[seat].take().map(|channel| channel.leave(&mut self.queue));
        self.close_listener_if_idle();
        events.unwrap_or_default()
    }
}
