//! Listening and dialling, up to the moment that a channel is open.

use std::io;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Error};
use ferrow_os::{Answer, tcp_connect, tcp_listen};
use ferrow_wire::listen_on_first;

use super::{Entry, EntryId, Reactor, Resource};
use crate::channel::{Channel, ChannelEvent, ControlSocket};
use crate::providers::Provider;
use crate::raw::{Kind, PassiveEndpoint};

const OPEN_WITHIN: Duration = Duration::from_secs(10);
/// The most incoming connections that have yet to open. One more displaces the oldest.
const MAX_INCOMING: usize = 256;
/// The most listeners, dials and channels. Each channel has a domain of its own.
const MAX_ENTRIES: usize = 4096;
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

    fn insert(&mut self, provider: &Arc<Provider>) -> EntryId {
        self.entries.insert(Entry {
            resource: Resource::Unresolved,
            provider: provider.clone(),
            untried: None,
            is_known: false,
            fault: None,
            is_active: false,
            was_busy: false,
            is_watched: false,
        })
    }

    /// Makes `resource` what `id` stands for, and watches it.
    fn install(&mut self, id: EntryId, resource: Resource) -> io::Result<()> {
        self.entries[id].resource = resource;
        self.poller.watch(id, &self.entries[id].resource)
    }

    /// Takes back what [`install`](Self::install) was given.
    pub(super) fn uninstall(&mut self, id: EntryId) -> Resource {
        let resource = mem::replace(&mut self.entries[id].resource, Resource::Unresolved);
        self.poller.unwatch(&resource);
        resource
    }

    pub(crate) fn add_listener(
        &mut self,
        address: &Address,
        anywhere: bool,
    ) -> Result<Address, Error> {
        let (provider, host, port) = self.provider(address)?;
        let resolved = (self.resolver.lookup)(host, port);
        listen_on_first(address, resolved, anywhere, |place| {
            let (listener, bound) = bind(&provider, place)?;
            let id = self.insert(&provider);
            self.install(id, listener).inspect_err(|_| _ = self.entries.remove(id))?;
            Ok(provider.address(bound))
        })
    }

    pub(crate) fn add_dial(&mut self, address: &Address) -> Result<EntryId, Error> {
        let (provider, host, port) = self.provider(address)?;
        let id = self.insert(&provider);
        self.entries[id].is_known = true;
        match host.parse::<IpAddr>() {
            Ok(ip) => self.begin_dial(id, Ok(vec![(ip, port).into()])),
            Err(_) => self.resolver.ask(id, host, port),
        }
        Ok(id)
    }

    pub(super) fn begin_dial(&mut self, id: EntryId, answer: Answer) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        entry.untried = Some(answer.clone().unwrap_or_default().into_iter());
        let problem = answer.err().unwrap_or("the name has no address".into());
        self.fail_connect(id, io::Error::other(problem));
    }

    /// Ends an opening that has failed. A dial goes on to its next address, if it has one.
    pub(super) fn fail_connect(&mut self, id: EntryId, mut cause: io::Error) {
        loop {
            let Some(entry) = self.entries.get_mut(id) else { return };
            // A peer that has had a hello has answered, and may be using the endpoint.
            let has_spoken = entry.provider.kind == Kind::Connectionless
                && matches!(entry.resource, Resource::Channel(_));
            let next = entry.untried.as_mut().filter(|_| !has_spoken).and_then(Iterator::next);
            let Some(place) = next else {
                tracing::debug!(%cause, "a channel did not open");
                self.events.extend(
                    mem::take(&mut entry.is_known).then_some((id, ChannelEvent::Failed(cause))),
                );
                return self.end(id, Instant::now());
            };
            let provider = entry.provider.clone();
            self.uninstall(id);
            self.timers.set(id, Instant::now() + OPEN_WITHIN);
            let started = match provider.kind {
                Kind::Connected => {
                    Channel::connect(&provider, place, &self.notifier).map(Resource::Channel)
                }
                Kind::Connectionless => {
                    tcp_connect(place).map(ControlSocket::new).map(Resource::Handshake)
                }
            };
            match started.and_then(|resource| self.install(id, resource)) {
                Ok(()) => return,
                Err(error) => cause = error,
            }
        }
    }

    /// Takes the incoming connections that wait at a listener.
    pub(super) fn handle_listener(&mut self, id: EntryId, now: Instant) {
        for _ in 0..MAX_INCOMING {
            match self.accept_next(id) {
                Ok(Some(resource)) => self.add_incoming(id, resource, now),
                Ok(None) => return,
                Err(cause) => {
                    tracing::warn!(%cause, "a call was not taken");
                    self.timers.set(id, now + PAUSE);
                    return;
                }
            }
        }
        self.timers.set(id, now);
    }

    fn accept_next(&mut self, id: EntryId) -> io::Result<Option<Resource>> {
        let has_room = self.entries.len() < MAX_ENTRIES;
        let is_full = || io::Error::other("the limit of fabric connections is reached");
        let Entry { resource, provider, .. } = &mut self.entries[id];
        match resource {
            Resource::Listener(listener) => {
                let Some(request) = listener.next_request()? else { return Ok(None) };
                if !has_room {
                    listener.reject(request);
                    return Err(is_full());
                }
                let channel = Channel::accept(provider, listener, request, &self.notifier)?;
                Ok(Some(Resource::Channel(channel)))
            }
            Resource::ControlListener(listener) => match ferrow_os::accept(listener) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
                Ok(_) if !has_room => Err(is_full()),
                accepted => accepted
                    .map(|(socket, _)| Some(Resource::Handshake(ControlSocket::new(socket)))),
            },
            _ => Ok(None),
        }
    }

    fn add_incoming(&mut self, listener: EntryId, resource: Resource, now: Instant) {
        if self.incoming.len() >= MAX_INCOMING {
            self.end(self.incoming[0], now);
        }
        let id = self.insert(&self.entries[listener].provider.clone());
        self.incoming.push(id);
        self.timers.set(id, now + OPEN_WITHIN);
        self.install(id, resource).unwrap_or_else(|cause| self.fail_connect(id, cause));
    }

    /// Gives a control socket its endpoint: when it has connected, or when the caller has said
    /// hello.
    pub(super) fn handle_handshake(&mut self, id: EntryId) -> io::Result<()> {
        let Entry { resource: Resource::Handshake(control), provider, untried, .. } =
            &mut self.entries[id]
        else {
            return Ok(());
        };
        let (provider, is_incoming) = (provider.clone(), untried.is_none());
        if is_incoming && control.receive(&provider)?.is_none() {
            return Ok(());
        }
        if let Some(ends) = control.ends()?
            && let Resource::Handshake(control) = self.uninstall(id)
        {
            let channel =
                Channel::connectionless(&provider, control, ends, is_incoming, &self.notifier)?;
            self.install(id, Resource::Channel(channel))?;
            self.handle_channel(id)?;
        }
        Ok(())
    }

    pub(super) fn handle_channel(&mut self, id: EntryId) -> io::Result<()> {
        let channel = self.channel(id)?;
        let was_opening = channel.is_opening();
        channel.handle_ready()?;
        if was_opening && !channel.is_opening() {
            self.entries[id].untried = None;
            self.timers.cancel(id);
            self.incoming.retain(|caller| *caller != id);
            self.entries[id].is_known = true;
        }
        Ok(())
    }

    /// Closes a channel, or drops whatever else `id` stands for.
    pub(super) fn end(&mut self, id: EntryId, now: Instant) {
        self.incoming.retain(|caller| *caller != id);
        self.timers.cancel(id);
        if let Ok(channel) = self.channel(id) {
            channel.close(now);
            if !channel.may_be_dropped() {
                return;
            }
        }
        self.remove(id);
    }
}

fn bind(provider: &Provider, place: SocketAddr) -> io::Result<(Resource, SocketAddr)> {
    if provider.kind == Kind::Connectionless {
        let (listener, bound) = tcp_listen(place)?;
        return Ok((Resource::ControlListener(listener), bound));
    }
    let listener = PassiveEndpoint::listen(provider.info(place, None)?)
        // The sockets provider gives one error for every cause. The kernel tells them apart.
        .map_err(|cause| tcp_listen(place).err().unwrap_or(cause))?;
    let bound = SocketAddr::new(place.ip(), listener.address()?.port());
    Ok((Resource::Listener(listener), bound))
}
