use std::collections::BTreeMap;
use std::task::Waker;

use ferrow_core::ConnectionId;
use smallvec::SmallVec;

/// What a caller waits for: an event on one connection, or with `None` one on the whole transport.
pub type Topic = Option<ConnectionId>;

/// Names one registered waker.
pub(super) type Subscription = (Topic, u64);

/// The callers that wait, and what the driver has to know to serve them.
#[derive(Debug, Default)]
pub struct Waiters {
    wakers: BTreeMap<Subscription, Waker>,
    subscriptions: u64,
    /// Wakers to call once the lock is released, since a waker may run any code.
    pub(super) woken: SmallVec<[Waker; 4]>,
    /// Whether the transport may have something to write.
    pub(crate) unflushed: bool,
    /// Whether the transport will signal its next work, which a poll undoes.
    pub(crate) armed: bool,
    /// Whether a caller has polled since the network thread last looked.
    pub(crate) polled: bool,
    /// Whether something other than a poll has made a message available. A leader is no subscriber.
    pub(crate) wakes_leader: bool,
    /// Whether the executor's task is about to write what the caller at work sends.
    pub(crate) task_writes: bool,
    /// Whether a network thread was started, which writes the sends that are held back.
    pub(crate) has_thread: bool,
}

impl Waiters {
    /// Wakes the callers that wait for `topic`, once the lock is released.
    #[inline]
    pub fn wake(&mut self, topic: Topic) {
        if !self.is_empty() {
            self.wake_subscribers(topic);
        }
    }

    #[inline(never)]
    fn wake_subscribers(&mut self, topic: Topic) {
        let due = self.wakers.extract_if((topic, 0)..=(topic, u64::MAX), |_, _| true);
        self.woken.extend(due.map(|(_, waker)| waker));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.wakers.is_empty()
    }

    /// Has `waker` called on the topic's next event.
    pub(super) fn subscribe(&mut self, topic: Topic, waker: Waker) -> Subscription {
        self.subscriptions += 1;
        self.wakers.insert((topic, self.subscriptions), waker);
        (topic, self.subscriptions)
    }

    pub(super) fn is_subscribed(&self, subscription: Subscription) -> bool {
        self.wakers.contains_key(&subscription)
    }

    /// Returns the waker, if it was not called, for dropping once the lock is released.
    pub(super) fn unsubscribe(&mut self, subscription: Subscription) -> Option<Waker> {
        self.wakers.remove(&subscription)
    }
}
