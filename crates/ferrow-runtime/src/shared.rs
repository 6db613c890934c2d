//! The lock, and the rule for whom to wake when it is released.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use ferrow_core::Transport;
use ferrow_os::Process;
use parking_lot::{Mutex, MutexGuard};

use crate::state::State;
use crate::{Error, Sleeper, network_thread};

/// What the one caller that drives the transport is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    None,
    Polling,
    Asleep,
}

/// What the network thread is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Helper {
    NotStarted,
    /// It is about to look.
    Awake,
    /// Callers are active, and it looks again within a tick.
    Napping,
    /// It waits on the transport, or behind a driver, for as long as it takes.
    Asleep,
    Stopped,
}

pub(crate) struct Guarded {
    pub(crate) state: State,
    pub(crate) driver: Driver,
    pub(crate) helper: Helper,
    pub(crate) thread: Option<JoinHandle<()>>,
    /// Whether any handle was used since the network thread last looked.
    pub(crate) called: bool,
    /// Whether the last wait was short enough that spinning is likely to pay.
    pub(crate) spins: bool,
}

pub(crate) struct Shared {
    pub(crate) guarded: Mutex<Guarded>,
    pub(crate) driver: Sleeper,
    pub(crate) helper: Sleeper,
    pub(crate) spin: Duration,
    pub(crate) process: Process,
}

impl Shared {
    pub(crate) fn new(transport: Box<dyn Transport>, spin: Duration) -> Result<Self, Error> {
        let sleeper =
            || Sleeper::new().map_err(|cause| ferrow_core::Error::io("make an endpoint", cause));
        let guarded = Guarded {
            state: State::new(transport),
            driver: Driver::None,
            helper: Helper::NotStarted,
            thread: None,
            called: false,
            spins: false,
        };
        Ok(Self {
            guarded: Mutex::new(guarded),
            driver: sleeper()?,
            helper: sleeper()?,
            spin,
            process: Process::current(),
        })
    }

    /// Takes the lock for a caller. In a forked child its holder may not exist.
    #[inline]
    pub(crate) fn lock(&self) -> Result<Locked<'_>, Error> {
        if !self.process.is_current() {
            return Err(Error::Forked);
        }
        let mut guard = self.guarded.lock();
        guard.called = true;
        Ok(Locked::new(self, guard))
    }

    pub(crate) fn start_thread(self: &Arc<Self>, guarded: &mut Guarded) -> Result<(), Error> {
        if guarded.helper == Helper::NotStarted {
            let thread = network_thread::spawn(self.clone());
            guarded.thread = Some(
                thread
                    .map_err(|cause| ferrow_core::Error::io("start the network thread", cause))?,
            );
            guarded.helper = Helper::Awake;
        }
        Ok(())
    }
}

/// The lock, held. Releasing it wakes whoever has to act on what was done under it.
pub(crate) struct Locked<'a> {
    shared: &'a Shared,
    guard: Option<MutexGuard<'a, Guarded>>,
    /// Whether a sleeping driver has to look again now, and not within a tick.
    pub(crate) disturbs: bool,
}

impl<'a> Locked<'a> {
    #[inline]
    pub(crate) fn new(shared: &'a Shared, guard: MutexGuard<'a, Guarded>) -> Self {
        Self { shared, guard: Some(guard), disturbs: false }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut guard) = self.guard.take() else { return };
        let wake_driver = guard.driver == Driver::Asleep
            && (self.disturbs || guard.helper == Helper::NotStarted && guard.state.unflushed);
        let wake_helper = match guard.helper {
            // A driver that only woke for an acknowledgement needs no help.
            Helper::Asleep => {
                guard.called && (guard.driver == Driver::None || guard.state.unflushed)
            }
            Helper::Napping => guard.driver == Driver::None && guard.state.waiting > 0,
            _ => false,
        };
        if !wake_driver && !wake_helper && guard.state.woken.is_empty() {
            return;
        }
        if wake_driver {
            guard.driver = Driver::Polling;
        }
        if wake_helper {
            guard.helper = Helper::Awake;
        }
        let woken = std::mem::take(&mut guard.state.woken);
        drop(guard);
        woken.into_iter().for_each(std::task::Waker::wake);
        if wake_driver {
            self.shared.driver.wake();
        }
        if wake_helper {
            self.shared.helper.wake();
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Guarded;

    #[inline]
    fn deref(&self) -> &Guarded {
        self.guard.as_ref().expect("the guard is taken only on drop")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Guarded {
        self.guard.as_mut().expect("the guard is taken only on drop")
    }
}
