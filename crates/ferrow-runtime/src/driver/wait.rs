//! The two ways to wait for a call to succeed: on a thread, and as a future.
//!
//! A call is an `attempt`, made under the lock, which has no effect until it returns a result.
//! So giving up on one, by timeout or by dropping its future, loses nothing.

use std::future::poll_fn;
use std::sync::{Arc, LazyLock};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use ferrow_core::{Error, Wait};

use super::lock::Leader;
use super::waiters::Subscription;
use super::{Drive, Driver, Locked, Topic};

static HAS_SPARE_CPU: LazyLock<bool> =
    LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1));

impl<S: Drive> Driver<S> {
    /// Calls `attempt` under the lock until it has a result: now, and after each event on `topic`.
    /// It must have no effect until then.
    ///
    /// # Errors
    /// Those of `attempt`, [`Error::TimedOut`] and [`Error::Forked`].
    #[inline]
    pub fn block<T, E: From<Error>>(
        self: &Arc<Self>,
        topic: Topic,
        timeout: Duration,
        mut attempt: impl FnMut(&mut S) -> Option<Result<T, E>>,
    ) -> Result<T, E> {
        let mut locked = self.lock()?;
        match attempt(&mut locked) {
            Some(result) => result,
            None => self.wait(locked, topic, timeout, &mut attempt),
        }
    }

    fn wait<'a, T, E: From<Error>>(
        self: &'a Arc<Self>,
        mut locked: Locked<'a, S>,
        topic: Topic,
        timeout: Duration,
        attempt: &mut dyn FnMut(&mut S) -> Option<Result<T, E>>,
    ) -> Result<T, E> {
        let deadline = Instant::now().checked_add(timeout);
        while locked.threads().leader != Leader::None {
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Err(Error::TimedOut.into());
            }
            let (waker, signal) = ThreadWaker::of_this_thread();
            let subscription = self.follow(&mut locked, topic, waker)?;
            drop(locked);
            match deadline {
                Some(deadline) => _ = signal.recv_deadline(deadline),
                None => _ = signal.recv(),
            }
            locked = self.lock()?;
            locked.waiters().unsubscribe(subscription);
            if let Some(result) = attempt(&mut locked) {
                return result;
            }
        }
        self.lead(locked, deadline, attempt)
    }

    /// Leaves the polling to the leader, and to the network thread whenever there is none.
    fn follow(
        self: &Arc<Self>,
        locked: &mut Locked<'_, S>,
        topic: Topic,
        waker: Waker,
    ) -> Result<Subscription, Error> {
        self.start_thread(locked)?;
        locked.wakes_leader = locked.waiters().unflushed;
        Ok(locked.waiters().subscribe(topic, waker))
    }

    /// Polls the transport on this thread until `attempt` succeeds.
    fn lead<'a, T, E: From<Error>>(
        &'a self,
        mut locked: Locked<'a, S>,
        deadline: Option<Instant>,
        attempt: &mut dyn FnMut(&mut S) -> Option<Result<T, E>>,
    ) -> Result<T, E> {
        let started = Instant::now();
        let spins = locked.threads().spins && !self.spin.is_zero() && *HAS_SPARE_CPU;
        let mut slept = false;
        let result = loop {
            locked.threads().leader = Leader::Polling;
            locked.turn();
            if let Some(result) = attempt(&mut locked) {
                break result;
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                break Err(Error::TimedOut.into());
            }
            let wait = (!spins || now - started >= self.spin).then(|| locked.prepare_wait());
            if wait.is_some() {
                (locked.threads().leader, slept) = (Leader::Asleep, true);
                locked.waiters().unflushed = false;
            }
            drop(locked);
            if let Some(wait) = wait {
                self.leader.sleep(wait, deadline);
            }
            locked = self.lock()?;
        };
        locked.threads().leader = Leader::None;
        locked.threads().spins = !slept || started.elapsed() < self.spin.saturating_mul(4);
        // What this caller saw on the transport, and left there, will not signal again.
        if locked.threads().event_loop_sleeps && locked.prepare_wait() == Wait::PollAgain {
            locked.waiters().wake(None);
        }
        result
    }

    /// [`block`](Self::block) without a timeout, as a future.
    pub(crate) async fn block_async<T>(
        self: &Arc<Self>,
        topic: Topic,
        mut attempt: impl FnMut(&mut S) -> Option<Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut pending = Pending { driver: self, subscription: None };
        poll_fn(|context| {
            // Declared first, so that it is dropped after the lock is released.
            let _stale: Option<Waker>;
            let mut locked = self.lock()?;
            _stale = pending.subscription.take().and_then(|it| locked.waiters().unsubscribe(it));
            let mut result = attempt(&mut locked);
            if result.is_none() && locked.threads().leader == Leader::None {
                locked.turn();
                result = attempt(&mut locked);
            }
            if let Some(result) = result {
                return Poll::Ready(result);
            }
            pending.subscription =
                Some(self.follow(&mut locked, topic, context.waker().clone())?);
            Poll::Pending
        })
        .await
    }
}

/// Takes a dropped future's waker off the list.
struct Pending<'a, S: Drive> {
    driver: &'a Driver<S>,
    subscription: Option<Subscription>,
}

impl<S: Drive> Drop for Pending<'_, S> {
    fn drop(&mut self) {
        let unsubscribe = |it| self.driver.lock().ok()?.waiters().unsubscribe(it);
        drop(self.subscription.and_then(unsubscribe));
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
