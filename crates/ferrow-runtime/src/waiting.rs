//! The two ways to wait for a call to succeed: on a thread, and as a future.
//!
//! A call is an `attempt`, made under the lock, which has no effect until it returns a result.
//! So giving up on one, by timeout or by dropping its future, loses nothing.

use std::future::poll_fn;
use std::sync::{Arc, LazyLock};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use crate::Error;
use crate::shared::{Driver, Guarded, Locked, Shared};
use crate::state::Topic;

pub(crate) trait Attempt<T>: FnMut(&mut Guarded) -> Option<Result<T, Error>> {}
impl<T, F: FnMut(&mut Guarded) -> Option<Result<T, Error>>> Attempt<T> for F {}

/// A timeout that never passes.
pub(crate) const FOREVER: Duration = Duration::MAX;

static HAS_SPARE_CPU: LazyLock<bool> =
    LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1));

impl Shared {
    #[inline]
    pub(crate) fn block<T>(
        self: &Arc<Self>,
        topic: Topic,
        timeout: Duration,
        mut attempt: impl Attempt<T>,
    ) -> Result<T, Error> {
        let mut locked = self.lock()?;
        match attempt(&mut locked) {
            Some(result) => result,
            None => self.wait(locked, topic, timeout, &mut attempt),
        }
    }

    fn wait<'a, T>(
        self: &'a Arc<Self>,
        mut locked: Locked<'a>,
        topic: Topic,
        timeout: Duration,
        attempt: &mut dyn Attempt<T>,
    ) -> Result<T, Error> {
        let deadline = Instant::now().checked_add(timeout);
        while locked.driver != Driver::None {
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Err(Error::TimedOut);
            }
            // The driver may leave first, and then the network thread takes over.
            self.start_thread(&mut locked)?;
            let (waker, signal) = Doorbell::of_this_thread();
            let ticket = locked.state.subscribe(topic, waker);
            locked.disturbs = locked.state.unflushed;
            drop(locked);
            _ = deadline.map_or_else(
                || signal.recv().is_ok(),
                |deadline| signal.recv_deadline(deadline).is_ok(),
            );
            locked = self.lock()?;
            locked.state.unsubscribe(topic, ticket);
            if let Some(result) = attempt(&mut locked) {
                return result;
            }
        }
        self.drive(locked, deadline, attempt)
    }

    /// Polls the transport on this thread until `attempt` succeeds.
    fn drive<'a, T>(
        &'a self,
        mut locked: Locked<'a>,
        deadline: Option<Instant>,
        attempt: &mut dyn Attempt<T>,
    ) -> Result<T, Error> {
        let started = Instant::now();
        let spin = if locked.spins && *HAS_SPARE_CPU { self.spin } else { Duration::ZERO };
        let mut slept = false;
        let result = loop {
            locked.driver = Driver::Polling;
            locked.state.turn();
            if let Some(result) = attempt(&mut locked) {
                break result;
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                break Err(Error::TimedOut);
            }
            let wait = (now - started >= spin).then(|| locked.state.transport.prepare_wait());
            if wait.is_some() {
                (locked.driver, locked.state.unflushed, slept) = (Driver::Asleep, false, true);
            }
            drop(locked);
            if let Some(wait) = wait {
                self.driver.sleep(wait, deadline);
            }
            locked = self.lock()?;
        };
        locked.driver = Driver::None;
        locked.spins = !slept || started.elapsed() < self.spin.saturating_mul(4);
        result
    }

    pub(crate) async fn pend<T>(
        self: &Arc<Self>,
        topic: Topic,
        mut attempt: impl Attempt<T>,
    ) -> Result<T, Error> {
        let mut subscription = Subscription { shared: self, topic, ticket: None };
        poll_fn(|context| {
            // Declared first, so that it is dropped after the lock is released.
            let _stale: Option<Waker>;
            let mut locked = self.lock()?;
            _stale = subscription
                .ticket
                .take()
                .and_then(|ticket| locked.state.unsubscribe(topic, ticket));
            let mut result = attempt(&mut locked);
            if result.is_none() && locked.driver == Driver::None {
                locked.state.turn();
                result = attempt(&mut locked);
            }
            if let Some(result) = result {
                return Poll::Ready(result);
            }
            self.start_thread(&mut locked)?;
            subscription.ticket = Some(locked.state.subscribe(topic, context.waker().clone()));
            locked.disturbs = locked.state.unflushed;
            Poll::Pending
        })
        .await
    }
}

/// Takes a dropped future's waker off the list.
struct Subscription<'a> {
    shared: &'a Shared,
    topic: Topic,
    ticket: Option<u64>,
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let waker = self
            .shared
            .lock()
            .ok()
            .and_then(|mut locked| locked.state.unsubscribe(self.topic, ticket));
        drop(waker);
    }
}

/// Wakes a thread that waits behind the driver.
struct Doorbell(Sender<()>);

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        _ = self.0.try_send(());
    }
}

impl Doorbell {
    fn pair() -> (Waker, Receiver<()>) {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        (Arc::new(Self(sender)).into(), receiver)
    }

    fn of_this_thread() -> (Waker, Receiver<()>) {
        thread_local!(static PAIR: (Waker, Receiver<()>) = Doorbell::pair());
        PAIR.try_with(Clone::clone).unwrap_or_else(|_| Self::pair())
    }
}
