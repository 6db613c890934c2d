//! Waiting for a call to succeed, on a thread.
//!
//! A call is an `attempt`, made under the lock, which has no effect until it returns a result.
//! So giving up on one, by timeout or by dropping its future, loses nothing.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use ferrow_core::{Error, Wait};

use super::threads::Leader;
use super::waiters::Subscription;
use super::{Drive, Driver, Locked, Topic};

/// Reading the clock takes longer than an idle poll, so a spinning caller does it once in this many.
const POLLS_PER_CLOCK_READ: u32 = 8;

impl<S: Drive> Driver<S> {
    /// Calls `attempt` under the lock until it has a result: now, and after each event on `topic`.
    /// It must have no effect until then.
    ///
    /// # Errors
    /// Those of `attempt`, [`Error::TimedOut`] and [`Error::Forked`].
    #[inline(always)]
    pub fn block<T, E: From<Error>>(
        self: &Arc<Self>,
        topic: Topic,
        timeout: Duration,
        mut attempt: impl FnMut(&mut S) -> Option<Result<T, E>>,
    ) -> Result<T, E> {
        let mut locked = self.lock()?;
        if let Some(result) = attempt(&mut locked) {
            return result;
        }
        let mut result = None;
        self.wait(locked, topic, timeout, &mut |state| {
            result = attempt(state);
            result.is_some()
        })?;
        result.unwrap_or_else(|| Err(Error::TimedOut.into()))
    }

    /// Waits until the state `is_ready`, which it was not just now, or until `timeout` has passed.
    /// Returns the lock, which has been held since the last look.
    pub(crate) fn wait<'a>(
        self: &'a Arc<Self>,
        mut locked: Locked<'a, S>,
        topic: Topic,
        timeout: Duration,
        is_ready: &mut dyn FnMut(&mut S) -> bool,
    ) -> Result<Locked<'a, S>, Error> {
        let mut timer = Timer { timeout, started: None };
        while locked.threads().leader != Leader::None {
            if timer.elapsed() >= timeout {
                return Ok(locked);
            }
            let (waker, signal) = ThreadWaker::of_this_thread();
            let subscription = self.follow(&mut locked, topic, waker)?;
            drop(locked);
            match timer.deadline() {
                Some(deadline) => _ = signal.recv_deadline(deadline),
                None => _ = signal.recv(),
            }
            locked = self.lock()?;
            locked.waiters().unsubscribe(subscription);
            if is_ready(&mut locked) {
                return Ok(locked);
            }
        }
        // What has arrived already is taken without a look at the clock, and says nothing of spins.
        locked.turn();
        if !is_ready(&mut locked) {
            locked = self.lead(locked, timer, is_ready)?;
        }
        // What this caller saw on the transport, and left there, will not signal again.
        if locked.threads().event_loop_sleeps && locked.prepare_wait() == Wait::PollAgain {
            locked.waiters().wake(None);
        }
        Ok(locked)
    }

    /// Leaves the polling to the leader, and to the network thread whenever there is none.
    pub(super) fn follow(
        self: &Arc<Self>,
        locked: &mut Locked<'_, S>,
        topic: Topic,
        waker: Waker,
    ) -> Result<Subscription, Error> {
        self.start_thread(locked)?;
        locked.wakes_leader = locked.waiters().unflushed;
        Ok(locked.waiters().subscribe(topic, waker))
    }

    /// Polls the transport on this thread until the state `is_ready`, or the time is up.
    #[inline(always)]
    fn lead<'a>(
        &'a self,
        mut locked: Locked<'a, S>,
        mut timer: Timer,
        is_ready: &mut dyn FnMut(&mut S) -> bool,
    ) -> Result<Locked<'a, S>, Error> {
        let began = timer.elapsed();
        if began >= timer.timeout {
            return Ok(locked);
        }
        let spin = locked.threads().spin.begin();
        let (mut elapsed, mut fell_asleep) = (began, None);
        locked.threads().leader = Leader::Polling;
        'waiting: while elapsed < timer.timeout {
            let wait = (elapsed - began >= spin).then(|| locked.prepare_wait());
            if let Some(wait) = wait {
                if wait != Wait::PollAgain {
                    fell_asleep.get_or_insert(elapsed);
                }
                locked.threads().leader = Leader::Asleep;
                locked.waiters().unflushed = false;
                drop(locked);
                self.leader.sleep(wait, timer.deadline());
                locked = self.lock()?;
                locked.threads().leader = Leader::Polling;
            }
            for _ in 0..if wait.is_some() { 1 } else { POLLS_PER_CLOCK_READ } {
                if self.is_contended() && wait.is_none() || !locked.waiters().woken.is_empty() {
                    drop(locked);
                    self.give_way();
                    locked = self.lock()?;
                }
                locked.turn();
                if is_ready(&mut locked) {
                    break 'waiting;
                }
            }
            elapsed = timer.elapsed();
        }
        locked.threads().leader = Leader::None;
        locked.threads().spin.end(spin, fell_asleep.map(|at| timer.elapsed() - at));
        Ok(locked)
    }
}

/// A call's timeout. It runs from the first look at it.
struct Timer {
    timeout: Duration,
    started: Option<Instant>,
}

impl Timer {
    fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        now - *self.started.get_or_insert(now)
    }

    fn deadline(&self) -> Option<Instant> {
        self.started?.checked_add(self.timeout)
    }
}

/// Wakes a thread that waits behind the leader.
struct ThreadWaker(Sender<()>);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        _ = self.0.try_send(());
    }
}

impl ThreadWaker {
    fn pair() -> (Waker, Receiver<()>) {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        (Arc::new(Self(sender)).into(), receiver)
    }

    fn of_this_thread() -> (Waker, Receiver<()>) {
        thread_local!(static PAIR: (Waker, Receiver<()>) = ThreadWaker::pair());
        PAIR.try_with(Clone::clone).unwrap_or_else(|_| Self::pair())
    }
}
