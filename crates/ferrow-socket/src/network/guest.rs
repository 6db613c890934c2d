//! Another network beside the sockets, which costs nothing until an address asks for it.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use ferrow_core::support::{Activity, PollSchedule};
use ferrow_core::{Address, Error, Loan, Wait};
use ferrow_wire::{DirectAccess, Network, PacketChannel, ReadBuffers, StreamEvent, StreamId};
use mio::Interest;

use super::Sockets;
use crate::poller::WAKE_UP;

/// While only one network is in use, the other is polled this often.
const IDLE_POLL_EVERY: Duration = Duration::from_micros(100);

/// How to make the network for the schemes that start with `prefix`.
#[derive(Clone)]
pub(crate) struct GuestFactory {
    pub(crate) prefix: &'static str,
    pub(crate) make: Arc<dyn Fn() -> Result<Box<dyn Network>, Error> + Send + Sync>,
}

struct Guest {
    network: Box<dyn Network>,
    is_watched: bool,
    /// That of the sockets, and that of the guest.
    activity: [Activity; 2],
    schedule: PollSchedule,
}

pub(crate) struct SocketsAndGuest {
    sockets: Sockets,
    factory: Option<GuestFactory>,
    guest: Option<Guest>,
}

/// Calls a method of whichever network has `stream`.
macro_rules! on_its_network {
    ($self:ident.$method:ident($stream:ident $(, $argument:ident)*)) => {
        match &mut $self.guest {
            Some(guest) if $stream.is_guest() => guest.network.$method($stream $(, $argument)*),
            _ => $self.sockets.$method($stream $(, $argument)*),
        }
    };
}

impl SocketsAndGuest {
    pub(crate) fn new(sockets: Sockets, factory: Option<GuestFactory>) -> Self {
        Self { sockets, factory, guest: None }
    }

    fn at<T>(
        &mut self,
        address: &Address,
        call: impl FnOnce(&mut dyn Network) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Some(GuestFactory { prefix, make }) = &self.factory else {
            return call(&mut self.sockets);
        };
        if !address.scheme().starts_with(prefix) {
            return call(&mut self.sockets).map_err(|mut error| {
                if let Error::UnsupportedScheme { served, .. } = &mut error {
                    *served += &format!(", and those that start with {prefix}");
                }
                error
            });
        }
        self.sockets.check_process()?;
        let guest = match &mut self.guest {
            Some(guest) => guest,
            none => none.insert(Guest {
                network: make()?,
                is_watched: false,
                activity: Default::default(),
                schedule: PollSchedule::new(IDLE_POLL_EVERY),
            }),
        };
        call(&mut *guest.network)
    }
}

impl Guest {
    fn poll_with(
        &mut self,
        sockets: &mut Sockets,
        now: Instant,
        events: &mut Vec<StreamEvent>,
    ) -> io::Result<()> {
        let in_use = self.activity.each_mut().map(Activity::tick);
        let polls_both = self.schedule.is_due(now, in_use.contains(&true));
        if polls_both {
            self.schedule.polled(now);
        }
        for (index, network) in [sockets, &mut *self.network].into_iter().enumerate() {
            let before = events.len();
            if polls_both || in_use[index] {
                network.poll(now, events)?;
            }
            if events.len() > before {
                self.activity[index].mark();
            }
        }
        Ok(())
    }
}

impl Network for SocketsAndGuest {
    fn announce(&mut self, name: u128) {
        self.sockets.announce(name);
    }

    fn is_present(&mut self, name: u128) -> Option<bool> {
        self.sockets.is_present(name)
    }

    #[inline]
    fn now(&self) -> Instant {
        match &self.guest {
            Some(guest) => guest.network.now(),
            None => self.sockets.now(),
        }
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        self.at(address, |network| network.listen(address))
    }

    fn dial(&mut self, address: &Address) -> Result<StreamId, Error> {
        self.at(address, |network| network.dial(address))
    }

    #[inline]
    fn read(
        &mut self,
        stream: StreamId,
        buffers: ReadBuffers<'_>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        on_its_network!(self.read(stream, buffers, descriptors))
    }

    #[inline]
    fn put_off(&mut self, stream: StreamId, is_put_off: bool) -> bool {
        on_its_network!(self.put_off(stream, is_put_off))
    }

    fn read_into(
        &mut self,
        stream: StreamId,
        first: &mut [u8],
        rest: (&mut BytesMut, usize),
    ) -> io::Result<usize> {
        on_its_network!(self.read_into(stream, first, rest))
    }

    fn write(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        descriptors: &[OwnedFd],
    ) -> io::Result<usize> {
        on_its_network!(self.write(stream, parts, descriptors))
    }

    fn admit(&mut self, stream: StreamId, encrypted: bool) {
        on_its_network!(self.admit(stream, encrypted))
    }

    #[inline(always)]
    fn channel(&mut self, stream: StreamId) -> Option<&mut dyn PacketChannel> {
        on_its_network!(self.channel(stream))
    }

    #[inline]
    fn may_skip_poll(&mut self) -> bool {
        self.guest.is_none() && self.sockets.may_skip_poll()
    }

    fn loan(&mut self, bytes: usize) -> Option<Loan> {
        // A peer on shared memory reads only the sockets' loans in place.
        let guest = self.guest.as_mut().filter(|_| self.sockets.with_rings.is_empty());
        guest.and_then(|guest| guest.network.loan(bytes)).or_else(|| self.sockets.loan(bytes))
    }

    fn close(&mut self, stream: StreamId) {
        on_its_network!(self.close(stream))
    }

    #[inline]
    fn poll(&mut self, now: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        match &mut self.guest {
            Some(guest) => guest.poll_with(&mut self.sockets, now, events),
            None => self.sockets.poll(now, events),
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        // The sockets go first, since they use up any signal that the guest has given so far.
        let wait = self.sockets.prepare_wait();
        let Some(guest) = &mut self.guest else { return wait };
        guest.schedule.reset();
        let Wait::Sleep { descriptor, deadline } = wait else { return wait };
        match guest.network.prepare_wait().until(deadline) {
            Wait::PollAgain => Wait::PollAgain,
            Wait::Sleep { descriptor: inner, deadline }
                if guest.is_watched
                    || self.sockets.poller.add(inner, WAKE_UP, Interest::READABLE).is_ok() =>
            {
                guest.is_watched = true;
                Wait::Sleep { descriptor, deadline }
            }
            Wait::Sleep { deadline, .. } | Wait::NoDescriptor { deadline } => {
                Wait::NoDescriptor { deadline }
            }
        }
    }

    fn direct_access(&mut self) -> Option<&mut dyn DirectAccess> {
        self.guest.as_mut()?.network.direct_access()
    }

    fn peer_user(&mut self, stream: StreamId) -> Option<u32> {
        on_its_network!(self.peer_user(stream))
    }

    fn has_direct_access(&mut self, stream: StreamId) -> bool {
        on_its_network!(self.has_direct_access(stream))
    }
}
