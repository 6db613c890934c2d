//! Listening and dialling, up to the moment that a peer has a seat.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Error};
use ferrow_os::{Answer, CloseOnFork, tcp_connect, tcp_listen};
use ferrow_wire::listen_on_first;
use socket2::Socket;

use super::{Entry, Pending, Reactor, Timer, shutdown};
use crate::channel::{Call, ChannelEvent, ControlSocket, OPEN_WITHIN, Reservation};
use crate::group::Group;
use crate::providers::Provider;
use crate::watch::{EntryId, GroupId, Signal};

/// The most incoming connections that have yet to greet. One more displaces the oldest.
const MAX_INCOMING: usize = 1024;
/// The most listeners, dials and channels, and the most queues under them.
const MAX_ENTRIES: usize = 65_536;
const MAX_GROUPS: usize = 4096;
/// How long a listener pauses when the process is out of descriptors.
const PAUSE: Duration = Duration::from_millis(50);

impl Reactor {
    fn provider<'a>(
        &mut self,
        address: &'a Address,
    ) -> Result<(Arc<Provider>, &'a str, u16), Error> {
        if !self.process.is_current() {
            return Err(Error::Forked);
        }
        if self.entries.len() >= MAX_ENTRIES {
            return Err(Error::Limit(format!(
                "the limit of {MAX_ENTRIES} fabric connections is reached"
            )));
        }
        if !self.providers.contains_key(address.scheme()) {
            self.providers.insert(address.scheme().into(), Arc::new(Provider::of(address)?));
        }
        let (host, port) = address.host_and_port().ok_or_else(|| {
            let problem = format!("write {}://HOST:PORT", address.scheme());
            let cause = io::Error::new(io::ErrorKind::InvalidInput, problem);
            Error::io(format!("use {address}"), cause)
        })?;
        Ok((self.providers[address.scheme()].clone(), host, port))
    }

    pub(crate) fn add_listener(
        &mut self,
        address: &Address,
        anywhere: bool,
    ) -> Result<Address, Error> {
        let (provider, host, port) = self.provider(address)?;
        let resolved = (self.resolver.lookup)(host, port);
        listen_on_first(address, resolved, anywhere, |place| {
            let (socket, bound) = tcp_listen(place)?;
            self.entries.try_insert_with_key(|id| {
                let _watch = self.watcher.watch(socket.as_fd(), Signal::Socket(id))?;
                io::Result::Ok(Entry::Listener { _watch, socket, provider: provider.clone() })
            })?;
            Ok(provider.address(bound))
        })
    }

    pub(crate) fn add_dial(&mut self, address: &Address) -> Result<EntryId, Error> {
        let (provider, host, port) = self.provider(address)?;
        let pending =
            Pending { provider, control: None, untried: Some(Default::default()), ends: None };
        let id = self.entries.insert(Entry::Pending(pending.into()));
        match host.parse::<IpAddr>() {
            Ok(ip) => self.begin_dial(id, Ok(vec![(ip, port).into()])),
            Err(_) => self.resolver.ask(id, host, port),
        }
        Ok(id)
    }

    fn pending(&mut self, id: EntryId) -> Option<&mut Pending> {
        if let Entry::Pending(pending) = self.entries.get_mut(id)? { Some(pending) } else { None }
    }

    pub(super) fn begin_dial(&mut self, id: EntryId, answer: Answer) {
        let Some(pending) = self.pending(id) else { return };
        pending.untried = Some(answer.clone().unwrap_or_default().into_iter());
        let problem = answer.err().unwrap_or("the name has no address".into());
        self.fail_greeting(id, io::Error::other(problem));
    }

    /// A dial goes on to its next address, if it has one.
    pub(super) fn fail_greeting(&mut self, id: EntryId, mut cause: io::Error) {
        while let Some(place) = self.pending(id).and_then(|it| it.untried.as_mut()?.next()) {
            match tcp_connect(place).and_then(|socket| self.greet(id, socket)) {
                Ok(()) => return,
                Err(error) => cause = error,
            }
        }
        tracing::debug!(%cause, "a channel did not open");
        if self.forget(id) {
            self.reports.events.push((id, ChannelEvent::Failed(cause)));
        }
    }

    fn greet(&mut self, id: EntryId, socket: CloseOnFork<Socket>) -> io::Result<()> {
        if let Some(Entry::Pending(pending)) = self.entries.get_mut(id) {
            let watcher = (&self.watcher, id);
            pending.control =
                Some(ControlSocket::new(socket, watcher, &pending.provider, self.is_gated)?);
            self.timers.set(Timer::Entry(id), Instant::now() + OPEN_WITHIN);
            self.schedule.reset();
        }
        Ok(())
    }

    /// Drops an entry that has no seat. Returns whether the owner knows of it.
    fn forget(&mut self, id: EntryId) -> bool {
        self.incoming.retain(|caller| *caller != id);
        self.readable_gates.retain(|gate| *gate != id);
        self.timers.cancel(Timer::Entry(id));
        matches!(self.entries.remove(id), Some(Entry::Pending(pending))
            if pending.untried.is_some() || self.is_gated && pending.ends.is_some())
    }

    /// Takes the incoming connections that wait at a listener.
    pub(super) fn handle_listener(&mut self, id: EntryId, now: Instant) {
        for _ in 0..MAX_INCOMING / 4 {
            let Some(Entry::Listener { socket, provider, .. }) = self.entries.get(id) else {
                return;
            };
            let socket = match ferrow_os::accept(socket) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Ok((socket, _)) if self.entries.len() < MAX_ENTRIES => socket,
                refused => {
                    let cause = refused
                        .err()
                        .unwrap_or(io::Error::other("the limit of fabric connections is reached"));
                    tracing::warn!(%cause, "a call was not taken");
                    return self.timers.set(Timer::Entry(id), now + PAUSE);
                }
            };
            let pending =
                Pending { provider: provider.clone(), control: None, untried: None, ends: None };
            if self.incoming.len() >= MAX_INCOMING {
                self.forget(self.incoming[0]);
            }
            let id = self.entries.insert(Entry::Pending(pending.into()));
            self.incoming.push(id);
            self.greet(id, socket).unwrap_or_else(|cause| self.fail_greeting(id, cause));
        }
        self.timers.set(Timer::Entry(id), now);
    }

    /// Looks at the control socket of a connection that has no seat.
    pub(super) fn handle_pending(&mut self, id: EntryId) -> io::Result<()> {
        let is_gated = self.is_gated;
        let Some(Pending { provider, control: Some(control), untried, ends }) = self.pending(id)
        else {
            return Ok(());
        };
        if ends.is_none() {
            let Some(found) = control.ends()? else { return Ok(()) };
            control.flush();
            if !control.receive_preamble(provider, is_gated)? {
                return Ok(());
            }
            *ends = Some(found);
            let event = match untried {
                Some(_) => ChannelEvent::Connected,
                None => ChannelEvent::Accepted(provider.address(found[1])),
            };
            self.incoming.retain(|caller| *caller != id);
            self.timers.cancel(Timer::Entry(id));
            if !is_gated {
                self.seat(id, false, event);
                return Ok(());
            }
            self.reports.events.push((id, event));
        } else {
            control.flush();
        }
        if !self.readable_gates.contains(&id) {
            self.readable_gates.push(id);
        }
        Ok(())
    }

    /// The control socket of a peer that waits to be admitted.
    pub(crate) fn gate(&mut self, id: EntryId) -> io::Result<&mut ControlSocket> {
        let is_current = self.process.is_current();
        let pending = self.pending(id).filter(|pending| is_current && pending.ends.is_some());
        pending.and_then(|it| it.control.as_mut()).ok_or(io::ErrorKind::NotConnected.into())
    }

    pub(crate) fn read_gate(&mut self, id: EntryId, into: &mut [u8]) -> io::Result<usize> {
        let read = self.gate(id)?.read(into);
        if read.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock) {
            self.readable_gates.retain(|gate| *gate != id);
        }
        read
    }

    /// Lets the peer at a gate come near the provider. `Writable` or `Failed` follows.
    pub(crate) fn admit(&mut self, id: EntryId, encrypted: bool) {
        if self.gate(id).is_ok() {
            self.readable_gates.retain(|gate| *gate != id);
            self.seat(id, encrypted, ChannelEvent::Writable);
        }
    }

    fn seat(&mut self, id: EntryId, encrypted: bool, announcement: ChannelEvent) {
        let Some(pending) = self.pending(id) else { return };
        let (Some(control), Some(ends)) = (pending.control.take(), pending.ends) else { return };
        let (provider, is_incoming) = (pending.provider.clone(), pending.untried.is_none());
        let mut call = Call { id, control, ends, is_incoming, announcement };
        match self.reserve(&provider, &call, provider.shares(encrypted)) {
            Ok((group, reservation)) => {
                self.entries[id] = Entry::Seated(group, reservation.seat);
                self.groups[group].add(call, reservation);
                self.activate(group);
            }
            Err(cause) => {
                tracing::warn!(%cause, "a channel has no endpoint");
                call.control.refuse(&cause);
                if self.forget(id) {
                    self.reports.events.push((id, ChannelEvent::Failed(cause)));
                }
            }
        }
    }

    fn reserve(
        &mut self,
        provider: &Arc<Provider>,
        call: &Call,
        shares: bool,
    ) -> io::Result<(GroupId, Reservation)> {
        let own_ip = call.ends[0].ip();
        let id = match self
            .groups
            .iter()
            .find(|(_, group)| shares && group.has_seat_for(provider, own_ip))
        {
            Some((id, _)) => id,
            None if self.groups.len() >= MAX_GROUPS => {
                return Err(io::Error::other(format!(
                    "the limit of {MAX_GROUPS} completion queues is reached"
                )));
            }
            None => self.groups.try_insert_with_key(|id| {
                Group::open(id, provider, own_ip, shares, &self.watcher)
            })?,
        };
        let reservation = self.groups[id].reserve(call).inspect_err(|_| self.drop_if_empty(id))?;
        Ok((id, reservation))
    }

    fn drop_if_empty(&mut self, id: GroupId) {
        if self.groups[id].is_empty() {
            self.groups.remove(id);
            self.timers.cancel(Timer::Group(id));
            shutdown::sweep();
        }
    }

    /// Closes a channel, or drops whatever else `id` stands for.
    pub(super) fn end(&mut self, id: EntryId, now: Instant) {
        if let Some((channel, queue)) = self.select(id).map(Group::selected) {
            channel.close(queue, now);
            if channel.may_leave() {
                self.unseat(id);
            }
        } else if self.forget(id) {
            self.reports.events.push((id, ChannelEvent::Gone(None)));
        }
    }

    #[cold]
    pub(super) fn unseat(&mut self, id: EntryId) {
        if let Some(Entry::Seated(group, seat)) = self.entries.remove(id) {
            let events = self.groups[group].remove(seat);
            self.reports.events.extend(events.into_iter().map(|event| (id, event)));
            self.windows.remove(id);
            if !self.groups[group].queue().completed.is_empty() {
                self.activate(group);
            }
            self.drop_if_empty(group);
        }
    }
}
