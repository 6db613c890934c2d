//! Listening and dialling, up to the moment that a channel is open.

use std::io;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Error};
use ferrow_os::Answer;

use super::{Entry, EntryId, Reactor, Thing};
use crate::channel::{Channel, News};
use crate::lifeline::Lifeline;
use crate::provider::Provider;
use crate::raw::{Kind, PassiveEndpoint};

const OPEN_WITHIN: Duration = Duration::from_secs(10);
/// The most calls that have yet to open. One more displaces the oldest.
const MAX_CALLERS: usize = 256;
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
            Error::io(
                format!("use {address}"),
                io::Error::new(io::ErrorKind::InvalidInput, problem),
            )
        })?;
        Ok((self.providers[address.scheme()].clone(), host, port))
    }

    fn insert(&mut self, provider: &Arc<Provider>) -> EntryId {
        self.entries.insert(Entry {
            thing: Thing::Unresolved,
            provider: provider.clone(),
            untried: None,
            is_known: false,
            fault: None,
            is_active: false,
            was_busy: false,
            is_watched: false,
        })
    }

    /// Makes `thing` what `id` stands for, and watches it.
    fn install(&mut self, id: EntryId, thing: Thing) -> io::Result<()> {
        self.entries[id].thing = thing;
        self.poller.watch(id, &self.entries[id].thing)
    }

    /// Takes back what [`install`](Self::install) was given.
    pub(super) fn uninstall(&mut self, id: EntryId) -> Thing {
        let thing = mem::replace(&mut self.entries[id].thing, Thing::Unresolved);
        self.poller.unwatch(&thing);
        thing
    }

    pub(crate) fn add_listener(
        &mut self,
        address: &Address,
        anywhere: bool,
    ) -> Result<Address, Error> {
        let (provider, host, port) = self.provider(address)?;
        let explain = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AddrInUse => Error::AddressInUse(address.clone()),
            _ => Error::io(format!("listen on {address}"), cause),
        };
        let mut failure = io::Error::other("the name has no address");
        for place in (self.resolver.lookup)(host, port).map_err(explain)? {
            if !anywhere && !place.ip().to_canonical().is_loopback() {
                return Err(Error::SecretRequired(address.clone()));
            }
            let id = self.insert(&provider);
            match bind(&provider, place).and_then(|(it, at)| self.install(id, it).map(|()| at)) {
                Ok(bound) => return Ok(provider.address(bound)),
                Err(cause) => failure = cause,
            }
            self.entries.remove(id);
            // On another address it would be a second server under the same name.
            if failure.kind() == io::ErrorKind::AddrInUse {
                break;
            }
        }
        Err(explain(failure))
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
        self.give_up(
            id,
            io::Error::other(answer.err().unwrap_or("the name has no address".into())),
        );
    }

    /// Ends an opening that has failed. A dial goes on to its next address, if it has one.
    pub(super) fn give_up(&mut self, id: EntryId, mut cause: io::Error) {
        loop {
            let Some(entry) = self.entries.get_mut(id) else { return };
            // A peer that has had a hello has answered, and may be using the endpoint.
            let has_spoken = entry.provider.kind == Kind::Connectionless
                && matches!(entry.thing, Thing::Channel(_));
            let next = entry.untried.as_mut().filter(|_| !has_spoken).and_then(Iterator::next);
            let Some(place) = next else {
                tracing::debug!(%cause, "a channel did not open");
                self.news
                    .extend(mem::take(&mut entry.is_known).then_some((id, News::Failed(cause))));
                return self.end(id, Instant::now());
            };
            let provider = entry.provider.clone();
            self.uninstall(id);
            self.timers.set(id, Instant::now() + OPEN_WITHIN);
            let started = match provider.kind {
                Kind::Connected => {
                    Channel::connect(&provider, place, &self.bell).map(Thing::Channel)
                }
                Kind::Connectionless => Lifeline::dial(place).map(Thing::Call),
            };
            match started.and_then(|thing| self.install(id, thing)) {
                Ok(()) => return,
                Err(error) => cause = error,
            }
        }
    }

    /// Takes the calls that wait at a listener.
    pub(super) fn tend_listener(&mut self, id: EntryId, now: Instant) {
        for _ in 0..MAX_CALLERS {
            match self.next_call(id) {
                Ok(Some(thing)) => self.add_caller(id, thing, now),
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

    fn next_call(&mut self, id: EntryId) -> io::Result<Option<Thing>> {
        let has_room = self.entries.len() < MAX_ENTRIES;
        let is_full = || io::Error::other("the limit of fabric connections is reached");
        let Entry { thing, provider, .. } = &mut self.entries[id];
        match thing {
            Thing::Listener(listener) => {
                let Some(request) = listener.next_request()? else { return Ok(None) };
                if !has_room {
                    listener.reject(request);
                    return Err(is_full());
                }
                Ok(Some(Thing::Channel(Channel::accept(provider, listener, request, &self.bell)?)))
            }
            Thing::LifelineListener(listener) => match Lifeline::accept(listener) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
                Ok(_) if !has_room => Err(is_full()),
                accepted => accepted.map(|lifeline| Some(Thing::Call(lifeline))),
            },
            _ => Ok(None),
        }
    }

    fn add_caller(&mut self, listener: EntryId, thing: Thing, now: Instant) {
        if self.callers.len() >= MAX_CALLERS {
            self.end(self.callers[0], now);
        }
        let id = self.insert(&self.entries[listener].provider.clone());
        self.callers.push(id);
        self.timers.set(id, now + OPEN_WITHIN);
        self.install(id, thing).unwrap_or_else(|cause| self.give_up(id, cause));
    }

    /// Gives a lifeline its endpoint: when it has connected, or when the caller has said hello.
    pub(super) fn tend_call(&mut self, id: EntryId) -> io::Result<()> {
        let Entry { thing: Thing::Call(lifeline), provider, untried, .. } = &mut self.entries[id]
        else {
            return Ok(());
        };
        let (provider, was_called) = (provider.clone(), untried.is_none());
        if was_called && lifeline.hear(&provider)?.is_none() {
            return Ok(());
        }
        if let Some(ends) = lifeline.ends()?
            && let Thing::Call(lifeline) = self.uninstall(id)
        {
            let channel = Channel::beside(&provider, lifeline, ends, was_called, &self.bell)?;
            self.install(id, Thing::Channel(channel))?;
            self.tend_channel(id)?;
        }
        Ok(())
    }

    pub(super) fn tend_channel(&mut self, id: EntryId) -> io::Result<()> {
        let channel = self.channel(id)?;
        let was_opening = channel.is_opening();
        channel.tend()?;
        if was_opening && !channel.is_opening() {
            self.entries[id].untried = None;
            self.timers.cancel(id);
            self.callers.retain(|caller| *caller != id);
            self.entries[id].is_known = true;
        }
        Ok(())
    }

    /// Closes a channel, or drops whatever else `id` stands for.
    pub(super) fn end(&mut self, id: EntryId, now: Instant) {
        self.callers.retain(|caller| *caller != id);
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

fn bind(provider: &Provider, place: SocketAddr) -> io::Result<(Thing, SocketAddr)> {
    if provider.kind == Kind::Connectionless {
        let listener = Lifeline::listen(place)?;
        let bound = listener.local_addr()?.as_socket().unwrap_or(place);
        return Ok((Thing::LifelineListener(listener), bound));
    }
    let listener = PassiveEndpoint::listen(provider.info(place, None)?)
        // The sockets provider gives one error for every cause. The kernel tells them apart.
        .map_err(|cause| Lifeline::listen(place).err().unwrap_or(cause))?;
    let bound = SocketAddr::new(place.ip(), listener.address()?.port());
    Ok((Thing::Listener(listener), bound))
}
