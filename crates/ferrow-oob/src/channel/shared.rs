//! One lifeline under one lock, polled by whoever waits: the transport's owner, or any caller of
//! the channel. So whoever polls wakes the others, for whom it may have read something.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use ferrow_core::Wait;
use ferrow_core::internal::earliest;
use ferrow_os::{Bell, Process, WaitSet};
use parking_lot::{Mutex, MutexGuard};

use super::lifeline::Lifeline;
use crate::Error;

/// How long a process that leaves waits for its daemon to take note.
pub(super) const FAREWELL: Duration = Duration::from_secs(10);

pub(super) struct Shared {
    guarded: Mutex<Guarded>,
    /// Whether the lifeline has a failure. It is read on every poll of a faster transport.
    failed: AtomicBool,
    /// Wakes the transport's owner.
    bell: Bell,
    /// What the transport's owner sleeps on: the bell, and the socket.
    either: WaitSet,
    process: Process,
}

pub(super) struct Guarded {
    pub(super) lifeline: Lifeline,
    sleepers: Vec<Arc<Bell>>,
    /// Whether the transport's owner was told that it may sleep, and has not been woken.
    owner_sleeps: bool,
    rung: bool,
    watches_socket: bool,
}

impl Shared {
    pub(super) fn new(lifeline: Lifeline) -> Result<Self, Error> {
        let wakers = || -> io::Result<_> {
            let (bell, either) = (Bell::new()?, WaitSet::new()?);
            either.add(bell.as_fd().as_raw_fd())?;
            Ok((bell, either))
        };
        let (bell, either) = wakers().map_err(|cause| Error::io("open the channel", cause))?;
        let guarded = Mutex::new(Guarded {
            lifeline,
            sleepers: Vec::new(),
            owner_sleeps: false,
            rung: false,
            watches_socket: false,
        });
        Ok(Self { guarded, failed: false.into(), bell, either, process: Process::current() })
    }

    /// In a forked child the lock's holder may not exist.
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, Guarded>, ferrow_core::Error> {
        if self.process.is_current() {
            Ok(self.guarded.lock())
        } else {
            Err(ferrow_core::Error::Forked)
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// Polls, and sleeps between polls, until `attempt` has a result.
    pub(super) fn wait<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Lifeline) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let deadline = Instant::now().checked_add(timeout);
        let mut guarded = self.lock()?;
        let mut own_bell = None;
        let result = loop {
            let eventful = self.turn(&mut guarded);
            if eventful && (guarded.lifeline.streams.has_news() || self.has_failed()) {
                self.wake_owner(&mut guarded);
            }
            if let Some(result) = attempt(&mut guarded.lifeline).transpose() {
                break result;
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                break Err(Error::TimedOut);
            }
            let Wait::Sleep { descriptor, deadline: timer } = guarded.lifeline.prepare_wait()
            else {
                continue;
            };
            let failed = |cause| Error::io("wait for the daemon", cause);
            let bell: &Arc<Bell> = match &own_bell {
                Some(bell) => bell,
                None => own_bell.insert(Arc::new(Bell::new().map_err(failed)?)),
            };
            guarded.sleepers.push(bell.clone());
            let until = earliest(timer, deadline);
            let slept = MutexGuard::unlocked(&mut guarded, || bell.wait(Some(descriptor), until));
            guarded.sleepers.retain(|other| !Arc::ptr_eq(other, bell));
            slept.map_err(failed)?;
        };
        if guarded.owner_sleeps || !guarded.sleepers.is_empty() {
            // What this caller saw on the socket, and left there, will not signal again.
            if Self::prepare_wait(&mut guarded) == Wait::PollAgain {
                self.wake_owner(&mut guarded);
            }
        }
        result
    }

    /// A poll by the transport's owner.
    pub(super) fn owner_turn(&self, guarded: &mut Guarded) {
        guarded.owner_sleeps = false;
        if mem::take(&mut guarded.rung) {
            _ = self.bell.wait(None, Some(Instant::now()));
        }
        self.turn(guarded);
        if !guarded.sleepers.is_empty() {
            Self::prepare_wait(guarded);
        }
    }

    /// What the transport's owner may sleep on.
    pub(super) fn owner_wait(&self, guarded: &mut Guarded) -> Wait {
        let Wait::Sleep { descriptor, deadline } = Self::prepare_wait(guarded) else {
            return Wait::PollAgain;
        };
        if guarded.rung || guarded.lifeline.streams.has_news() {
            return Wait::PollAgain;
        }
        guarded.watches_socket = guarded.watches_socket || self.either.add(descriptor).is_ok();
        if !guarded.watches_socket {
            return Wait::NoDescriptor { deadline };
        }
        guarded.owner_sleeps = true;
        Wait::Sleep { descriptor: self.either.as_raw_fd(), deadline }
    }

    fn turn(&self, guarded: &mut Guarded) -> bool {
        let eventful = guarded.lifeline.turn();
        if eventful {
            self.failed.store(guarded.lifeline.failure().is_some(), Relaxed);
            guarded.wake_sleepers();
        }
        eventful
    }

    fn prepare_wait(guarded: &mut Guarded) -> Wait {
        let wait = guarded.lifeline.prepare_wait();
        if wait == Wait::PollAgain {
            guarded.wake_sleepers();
        }
        wait
    }

    fn wake_owner(&self, guarded: &mut Guarded) {
        if mem::take(&mut guarded.owner_sleeps) {
            guarded.rung = true;
            self.bell.ring();
        }
    }
}

impl Guarded {
    fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).for_each(|bell| bell.ring());
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A panic is a failure, and the daemon takes a socket that just closes for one.
        if !thread::panicking() {
            _ = self.wait(FAREWELL, |lifeline| {
                lifeline.leave(FAREWELL);
                Ok(lifeline.end.as_ref().map(drop))
            });
        }
    }
}
