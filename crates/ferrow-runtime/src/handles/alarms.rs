//! Wakes futures at their deadlines, which takes no timer of the executor's.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ferrow_core::Error;

use super::endpoint::EndpointInner;
use super::state::{Attempt, State};
use crate::driver::Topic;

/// Each has a deadline, a number of its own, and the topic to wake.
pub(super) type Alarms = BTreeSet<(Instant, u64, Topic)>;

/// What is left until `deadline`, which may be never.
pub(super) fn time_until(deadline: Option<Instant>) -> Duration {
    deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()))
}

impl State {
    #[inline(never)]
    pub(super) fn ring_alarms(&mut self) {
        let now = Instant::now();
        while let Some(&(_, _, topic)) = self.alarms.first().filter(|alarm| alarm.0 <= now) {
            self.alarms.pop_first();
            self.waiters.wake(topic);
        }
    }
}

impl EndpointInner {
    /// Makes `attempt` as a future that fails with [`Error::TimedOut`] at `deadline`.
    pub(super) async fn block_until<T>(
        &self,
        topic: Topic,
        deadline: Option<Instant>,
        mut attempt: impl Attempt<T>,
    ) -> Result<T, Error> {
        let mut alarm = Alarm { owner: self, key: None };
        let timed = |state: &mut State| {
            let outcome = attempt(state);
            match (&outcome, deadline, alarm.key) {
                (Some(_), _, Some(key)) => {
                    state.alarms.remove(&key);
                    alarm.key = None;
                }
                (None, Some(_), Some(key)) if !state.alarms.contains(&key) => {
                    return Some(Err(Error::TimedOut));
                }
                (None, Some(deadline), None) => {
                    let key = *alarm.key.insert((deadline, state.next_number(), topic));
                    // Whoever sleeps has to hear of an earlier deadline.
                    state.waiters.unflushed |=
                        state.alarms.first().is_none_or(|first| key < *first);
                    state.alarms.insert(key);
                }
                _ => {}
            }
            outcome
        };
        self.driver.block_async(topic, timed).await
    }
}

/// Takes a dropped future's alarm off the list.
struct Alarm<'a> {
    owner: &'a EndpointInner,
    key: Option<(Instant, u64, Topic)>,
}

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key
            && let Ok(mut state) = self.owner.driver.lock_quietly()
        {
            state.alarms.remove(&key);
        }
    }
}
