//! The lock, and what is done when it is released.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Waker;
use std::thread;
use std::time::Duration;

use ferrow_core::support::earliest;
use ferrow_core::{Error, Wait};
use ferrow_os::Process;
use parking_lot::{Mutex, MutexGuard};

use super::spin::Spin;
use super::threads::{Leader, NetworkThread, Threads};
use super::{Drive, Sleeper};

/// How often a leader that has stepped aside looks whether the others have had the lock.
const GIVE_WAY_SPINS: u32 = 32;

type Guard<'a, S> = MutexGuard<'a, (S, Threads)>;

/// Shares a transport's state `S` among any number of callers. See the [module](super).
pub struct Driver<S> {
    mutex: Mutex<(S, Threads)>,
    /// How many threads wait for the lock. A leader that spins keeps it until one does.
    contenders: AtomicU32,
    pub(super) leader: Sleeper,
    pub(super) network: Sleeper,
    process: Process,
}

impl<S: Drive> Driver<S> {
    /// A driver whose leader polls for up to `spin` before it sleeps. The network thread starts when
    /// a future or a second caller has to wait. It holds the driver until [`stop`](Self::stop).
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new(state: S, spin: Duration) -> Result<Arc<Self>, Error> {
        let sleeper = || Sleeper::new().map_err(|cause| Error::io("make an endpoint", cause));
        let (leader, network) = (sleeper()?, sleeper()?);
        let mutex = Mutex::new((state, Threads { spin: Spin::new(spin), ..Threads::default() }));
        let (contenders, process) = (AtomicU32::new(0), Process::current());
        Ok(Arc::new(Self { mutex, contenders, leader, network, process }))
    }

    /// Takes the lock.
    ///
    /// # Errors
    /// [`Error::Forked`], since in a forked child the lock's holder may not exist.
    #[inline(always)]
    pub fn lock(&self) -> Result<Locked<'_, S>, Error> {
        let mut locked = self.lock_quietly()?;
        locked.threads().called = true;
        Ok(locked)
    }

    /// Takes the lock for a caller that leaves the network thread asleep, unless it marks the
    /// transport as unflushed or polls it.
    #[inline(always)]
    pub(crate) fn lock_quietly(&self) -> Result<Locked<'_, S>, Error> {
        if self.process.is_current() { Ok(self.acquire()) } else { Err(Error::Forked) }
    }

    #[inline(always)]
    pub(super) fn acquire(&self) -> Locked<'_, S> {
        Locked::new(self, self.mutex.try_lock().unwrap_or_else(|| self.contend()))
    }

    pub(super) fn try_acquire(&self) -> Option<Locked<'_, S>> {
        self.mutex.try_lock().map(|guard| Locked::new(self, guard))
    }

    #[cold]
    fn contend(&self) -> Guard<'_, S> {
        self.contenders.fetch_add(1, Relaxed);
        let guard = self.mutex.lock();
        self.contenders.fetch_sub(1, Relaxed);
        guard
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    /// Gives those who wait for the lock, which has just been released, a moment to take it.
    pub(super) fn give_way(&self) {
        (0..GIVE_WAY_SPINS)
            .take_while(|_| self.is_contended())
            .for_each(|_| std::hint::spin_loop());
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
        let (handle, task) = (locked.threads().handle.take(), locked.threads().task.take());
        drop(locked);
        self.network.wake();
        task.into_iter().for_each(|task| task.waker.wake());
        // The caller may be a waker that the network thread itself has called.
        if let Some(handle) = handle.filter(|it| it.thread().id() != thread::current().id()) {
            _ = handle.join();
        }
    }
}

/// The lock, held. Releasing it wakes whoever has to act on what was done under it.
pub struct Locked<'a, S: Drive> {
    driver: &'a Driver<S>,
    guard: Option<Guard<'a, S>>,
    /// Whether a sleeping leader has to look again now, and not within a tick.
    pub(super) wakes_leader: bool,
}

impl<'a, S: Drive> Locked<'a, S> {
    #[inline(always)]
    fn new(driver: &'a Driver<S>, guard: Guard<'a, S>) -> Self {
        Self { driver, guard: Some(guard), wakes_leader: false }
    }

    #[inline(always)]
    pub(super) fn threads(&mut self) -> &mut Threads {
        &mut self.guard.as_mut().expect("the guard is taken only on drop").1
    }

    pub(crate) fn has_served_futures(&mut self) -> bool {
        self.threads().has_served_futures
    }

    /// As [`Drive::turn`].
    #[inline]
    pub(super) fn turn(&mut self) -> bool {
        self.waiters().armed = false;
        S::turn(self)
    }

    /// The turn of one who polls for others. Returns whether any of them is to be woken.
    pub(super) fn turn_for_waiters(&mut self) -> bool {
        self.turn();
        let wakes = !self.waiters().woken.is_empty();
        if wakes {
            self.threads().async_calls = 0;
        }
        wakes
    }

    /// Has the transport signal its next work to whoever watches it, unless it has work now.
    pub(super) fn arm(&mut self) -> Wait {
        let wait = self.prepare_wait();
        self.waiters().armed = wait != Wait::PollAgain;
        self.threads().descriptor = match wait {
            Wait::PollAgain => return wait,
            Wait::Sleep { descriptor: descriptor @ 0.., .. } => Some(descriptor),
            _ => None,
        };
        self.waiters().unflushed = false;
        if let NetworkThread::Asleep(Some(sleep)) = self.threads().network {
            self.threads().called |= !ends_in_time(sleep, wait);
        }
        wait
    }

    /// [Arms](Self::arm) the transport if it was used since it last was. Returns whether it is.
    pub(super) fn ensure_armed(&mut self) -> bool {
        self.waiters().armed && !self.waiters().unflushed || self.arm() != Wait::PollAgain
    }
}

/// Whether a thread that began to wait as `sleep` said will look no later than `wanted` asks.
fn ends_in_time(sleep: Wait, wanted: Wait) -> bool {
    match (sleep, wanted) {
        (Wait::Sleep { deadline: own, .. }, Wait::Sleep { deadline, .. }) => {
            earliest(own, deadline) == own
        }
        (sleep, _) => matches!(sleep, Wait::NoDescriptor { .. }),
    }
}

impl<S: Drive> Drop for Locked<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some((state, threads)) = self.guard.as_deref_mut()
            && !threads.are_content(state.waiters())
            && let Some(guard) = self.guard.take()
        {
            release_and_wake(self.driver, guard, self.wakes_leader);
        }
    }
}

#[inline(never)]
fn release_and_wake<S: Drive>(driver: &Driver<S>, mut guard: Guard<'_, S>, wakes_leader: bool) {
    let (state, threads) = &mut *guard;
    let waiters = state.waiters();
    let wakes_network = threads.take_network_wake(waiters);
    let wakes_leader = std::mem::take(&mut waiters.wakes_leader) || wakes_leader;
    let wakes_leader = threads.leader == Leader::Asleep
        && (wakes_leader || !waiters.has_thread && waiters.unflushed);
    if wakes_leader {
        threads.leader = Leader::Polling;
    }
    let task = threads.take_task_wake(waiters);
    let woken = std::mem::take(&mut waiters.woken);
    if !woken.is_empty() {
        threads.futures_due = woken.len();
    }
    drop(guard);
    woken.into_iter().chain(task).for_each(Waker::wake);
    if wakes_leader {
        driver.leader.wake();
    }
    if wakes_network {
        driver.network.wake();
    }
}

impl<S: Drive> Deref for Locked<'_, S> {
    type Target = S;

    #[inline(always)]
    fn deref(&self) -> &S {
        &self.guard.as_ref().expect("the guard is taken only on drop").0
    }
}

impl<S: Drive> DerefMut for Locked<'_, S> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut S {
        &mut self.guard.as_mut().expect("the guard is taken only on drop").0
    }
}
