//! Waiting for a call to succeed, as a future.
//!
//! A future cannot sleep on the transport, so the network thread or the executor's
//! [task](super::task) watches it. To spare them a wake-up, a lone call leaves the transport
//! [armed](Locked::arm) itself. Of the futures that are woken together, only the last polls it, so
//! that what they send leaves in one write. While others wait, the task writes the sends of calls that
//! are not lone, for the same reason.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use ferrow_core::Error;

use super::threads::{Leader, NetworkThread};
use super::waiters::Subscription;
use super::{Drive, Driver, Topic};

/// This many calls after a wake-up count as lone. More are a stream, for which arming each time
/// would cost more than one wake-up does.
const LONE_CALLS: u32 = 6;

impl<S: Drive> Driver<S> {
    /// [`block`](Self::block) without a timeout, as a future.
    pub(crate) fn block_async<T>(
        self: &Arc<Self>,
        topic: Topic,
        mut attempt: impl FnMut(&mut S) -> Option<Result<T, Error>>,
    ) -> impl Future<Output = Result<T, Error>> {
        let mut pending = Pending { driver: self, subscription: None };
        poll_fn(move |context| {
            // Moves all of it into the closure, so that it is dropped with the future.
            let pending = &mut pending;
            // Declared first, so that it is dropped after the lock is released.
            let _stale: Option<Waker>;
            let mut locked = self.lock_quietly()?;
            let has_waited = pending.subscription.is_some();
            _stale = pending.subscription.take().and_then(|it| locked.waiters().unsubscribe(it));
            let threads = locked.threads();
            if has_waited && _stale.is_none() {
                threads.futures_due = threads.futures_due.saturating_sub(1);
            }
            threads.async_calls = threads.async_calls.saturating_add(1);
            threads.has_served_futures = true;
            let has_leader = threads.leader != Leader::None;
            let is_last = threads.futures_due == 0;
            let is_lone = threads.async_calls <= LONE_CALLS && !has_leader && is_last;
            let may_arm = is_lone && threads.is_watched();
            threads.called |= !is_lone;

            let is_in_crowd = !is_lone && !has_leader && threads.task_watches();
            locked.waiters().task_writes = is_in_crowd && !locked.waiters().is_empty();
            let mut result = attempt(&mut locked);
            locked.waiters().task_writes = false;
            if result.is_none() && !has_leader && !(may_arm && locked.ensure_armed()) {
                if is_last {
                    locked.turn();
                    result = attempt(&mut locked);
                } else {
                    // Whoever watches the transport steps in, should the others never be polled.
                    locked.waiters().armed = false;
                }
            }
            if result.is_none() {
                let waker = context.waker().clone();
                pending.subscription = Some(self.follow(&mut locked, topic, waker)?);
                // This takes the network thread off the descriptor, now that no reply waits for it.
                locked.threads().called |= locked.threads().task_watches();
            }
            if may_arm
                && (!locked.waiters().is_empty()
                    || matches!(locked.threads().network, NetworkThread::Asleep(_)))
            {
                locked.ensure_armed();
            }
            result.map_or(Poll::Pending, Poll::Ready)
        })
    }
}

/// Takes a dropped future's waker off the list.
struct Pending<'a, S: Drive> {
    driver: &'a Driver<S>,
    subscription: Option<Subscription>,
}

impl<S: Drive> Drop for Pending<'_, S> {
    #[inline]
    fn drop(&mut self) {
        let unsubscribe = |it| self.driver.lock_quietly().ok()?.waiters().unsubscribe(it);
        drop(self.subscription.and_then(unsubscribe));
    }
}
