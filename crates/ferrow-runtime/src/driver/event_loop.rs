use std::os::fd::AsRawFd;

use ferrow_core::{Error, Wait};
use mio::unix::SourceFd;
use mio::{Interest, Token};

use super::threads::Leader;
use super::waiters::Subscription;
use super::{Drive, Locked, Sleeper};

/// Lets one event loop poll a [`Driver`](super::Driver)'s transport beside the callers that wait
/// on it. The loop is woken by the transport, and by events on the topic `None` that others read.
#[derive(Debug)]
pub struct EventLoop {
    sleeper: Sleeper,
    /// Readable when the sleeper has been woken, or the transport's descriptor is readable.
    either: mio::Poll,
    watches_transport: bool,
    subscription: Option<Subscription>,
}

impl EventLoop {
    /// One that is awake.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new() -> Result<Self, Error> {
        let make = || {
            let (sleeper, either) = (Sleeper::new()?, mio::Poll::new()?);
            let source = &mut SourceFd(&sleeper.descriptor());
            either.registry().register(source, Token(0), Interest::READABLE)?;
            Ok(Self { sleeper, either, watches_transport: false, subscription: None })
        };
        make().map_err(|cause| Error::io("make an event loop", cause))
    }

    /// Polls the transport once.
    pub fn poll<S: Drive>(&mut self, locked: &mut Locked<'_, S>) {
        locked.threads().event_loop_sleeps = false;
        self.subscription.take().and_then(|it| locked.waiters().unsubscribe(it));
        self.sleeper.clear();
        let had_events = locked.turn();
        // This poll may have read what a sleeping leader waits for, or taken its signal away.
        if locked.threads().leader == Leader::Asleep {
            locked.wakes_leader = had_events || locked.prepare_wait() == Wait::PollAgain;
        }
    }

    /// What the loop may sleep on. Check first, under the same lock, that no other caller's poll
    /// has left work for it.
    pub fn prepare_wait<S: Drive>(&mut self, locked: &mut Locked<'_, S>) -> Wait {
        let was_woken = self.subscription.is_some_and(|it| !locked.waiters().is_subscribed(it));
        let wait = if was_woken { Wait::PollAgain } else { locked.prepare_wait() };
        let Wait::Sleep { descriptor, deadline } = wait else {
            locked.wakes_leader = true;
            return wait;
        };
        let (registry, source) = (self.either.registry(), &mut SourceFd(&descriptor));
        self.watches_transport = self.watches_transport
            || registry.register(source, Token(0), Interest::READABLE).is_ok();
        if !self.watches_transport {
            return Wait::NoDescriptor { deadline };
        }
        locked.threads().event_loop_sleeps = true;
        let waiters = locked.waiters();
        self.subscription.get_or_insert_with(|| waiters.subscribe(None, self.sleeper.waker()));
        Wait::Sleep { descriptor: self.either.as_raw_fd(), deadline }
    }
}
