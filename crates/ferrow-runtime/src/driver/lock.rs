//! The lock, and the rule for whom to wake when it is released.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferrow_core::Error;
use ferrow_os::Process;
use parking_lot::{Mutex, MutexGuard};

use super::{Drive, Sleeper};

/// What the one caller that drives the transport is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Leader {
    #[default]
    None,
    Polling,
    Asleep,
}

/// What the network thread is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum NetworkThread {
    #[default]
    NotStarted,
    /// It is about to look.
    Awake,
    /// Callers are active, and it looks again within a tick.
    Ticking,
    /// It waits on the transport, or behind a leader, for as long as it takes.
    Asleep,
    Stopped,
}

/// Who is doing what.
#[derive(Default)]
pub(super) struct Threads {
    pub(super) leader: Leader,
    pub(super) network: NetworkThread,
    handle: Option<JoinHandle<()>>,
    /// Whether a caller took the lock since the network thread last looked.
    pub(super) called: bool,
    /// Whether the last wait was short enough that spinning is likely to pay.
    pub(super) spins: bool,
    /// Whether an [`EventLoop`](super::EventLoop) was told that it may sleep.
    pub(super) event_loop_sleeps: bool,
}

/// Shares a transport's state `S` among any number of callers. See the [module](super).
pub struct Driver<S> {
    pub(super) mutex: Mutex<(S, Threads)>,
    pub(super) leader: Sleeper,
    pub(super) network: Sleeper,
    pub(super) spin: Duration,
    process: Process,
}

impl<S: Drive> Driver<S> {
    /// A driver whose leader polls for `spin` before it sleeps. The network thread starts when a
    /// future or a second caller has to wait. It holds the driver until [`stop`](Self::stop).
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new(state: S, spin: Duration) -> Result<Arc<Self>, Error> {
        let sleeper = || Sleeper::new().map_err(|cause| Error::io("make an endpoint", cause));
        let (leader, network) = (sleeper()?, sleeper()?);
        let mutex = Mutex::new((state, Threads::default()));
        Ok(Arc::new(Self { mutex, leader, network, spin, process: Process::current() }))
    }

    /// Takes the lock.
    ///
    /// # Errors
    /// [`Error::Forked`], since in a forked child the lock's holder may not exist.
    #[inline]
    pub fn lock(&self) -> Result<Locked<'_, S>, Error> {
        if !self.process.is_current() {
            return Err(Error::Forked);
        }
        let mut guard = self.mutex.lock();
        guard.1.called = true;
        Ok(Locked::new(self, guard))
    }

    pub(crate) fn start_thread(self: &Arc<Self>, locked: &mut Locked<'_, S>) -> Result<(), Error> {
        if locked.threads().network == NetworkThread::NotStarted {
            let driver = self.clone();
            let thread = thread::Builder::new().name("ferrow-network".into());
            let spawned = thread.spawn(move || driver.run_network_thread());
            let handle = spawned.map_err(|cause| Error::io("start the network thread", cause))?;
            locked.threads().handle = Some(handle);
            locked.threads().network = NetworkThread::Awake;
            locked.waiters().has_thread = true;
        }
        Ok(())
    }

    /// Ends the network thread, and waits for it. A single caller can still wait afterwards.
    pub fn stop(self: &Arc<Self>) {
        let Ok(mut locked) = self.lock() else {
            // The transport may have been in the middle of a call when the process forked.
            return std::mem::forget(self.clone());
        };
        locked.threads().network = NetworkThread::Stopped;
        let handle = locked.threads().handle.take();
        drop(locked);
        self.network.wake();
        // The caller may be a waker that the network thread itself has called.
        if let Some(handle) = handle.filter(|it| it.thread().id() != thread::current().id()) {
            _ = handle.join();
        }
    }
}

/// The lock, held. Releasing it wakes whoever has to act on what was done under it.
pub struct Locked<'a, S: Drive> {
    driver: &'a Driver<S>,
    guard: Option<MutexGuard<'a, (S, Threads)>>,
    /// Whether a sleeping leader has to look again now, and not within a tick.
    pub(super) wakes_leader: bool,
}

impl<'a, S: Drive> Locked<'a, S> {
    #[inline]
    pub(super) fn new(driver: &'a Driver<S>, guard: MutexGuard<'a, (S, Threads)>) -> Self {
        Self { driver, guard: Some(guard), wakes_leader: false }
    }

    #[inline]
    pub(super) fn threads(&mut self) -> &mut Threads {
        &mut self.guard.as_mut().expect("the guard is taken only on drop").1
    }
}

impl<S: Drive> Drop for Locked<'_, S> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut guard) = self.guard.take() else { return };
        let (state, threads) = &mut *guard;
        let (waiters, has_leader) = (state.waiters(), threads.leader != Leader::None);
        let wake_leader = threads.leader == Leader::Asleep
            && (self.wakes_leader || !waiters.has_thread && waiters.unflushed);
        let wake_network = match threads.network {
            // A leader that only woke for an acknowledgement needs no help.
            NetworkThread::Asleep => threads.called && (!has_leader || waiters.unflushed),
            NetworkThread::Ticking => !has_leader && !waiters.is_empty(),
            _ => false,
        };
        if !wake_leader && !wake_network && waiters.woken.is_empty() {
            return;
        }
        if wake_leader {
            threads.leader = Leader::Polling;
        }
        if wake_network {
            threads.network = NetworkThread::Awake;
        }
        let woken = std::mem::take(&mut waiters.woken);
        drop(guard);
        woken.into_iter().for_each(Waker::wake);
        if wake_leader {
            self.driver.leader.wake();
        }
        if wake_network {
            self.driver.network.wake();
        }
    }
}

impl<S: Drive> Deref for Locked<'_, S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        &self.guard.as_ref().expect("the guard is taken only on drop").0
    }
}

impl<S: Drive> DerefMut for Locked<'_, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut S {
        &mut self.guard.as_mut().expect("the guard is taken only on drop").0
    }
}
