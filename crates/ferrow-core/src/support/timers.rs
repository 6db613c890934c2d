use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// Longer waits are cut to this, so that adding one to the time cannot overflow.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// The time at which `wait` is over, however long it is.
pub fn after(now: Instant, wait: Duration) -> Instant {
    now + wait.min(FOREVER)
}

/// The first of two deadlines, either of which may be missing.
pub fn earliest(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}

/// At most one deadline for each key. It reads no clock.
#[derive(Debug)]
pub struct Timers<K> {
    by_key: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
    /// The first of `by_time`, which every poll asks for.
    next: Option<Instant>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new(), next: None }
    }
}

impl<K: Copy + Ord> Timers<K> {
    /// Sets the deadline of `key`, in place of any that it had.
    pub fn set(&mut self, key: K, due: Instant) {
        self.cancel(key);
        self.by_key.insert(key, due);
        self.by_time.insert((due, key));
        self.next = earliest(self.next, Some(due));
    }

    /// Takes the deadline of `key` away, and returns it.
    pub fn cancel(&mut self, key: K) -> Option<Instant> {
        let due = self.by_key.remove(&key)?;
        self.by_time.remove(&(due, key));
        self.next = self.by_time.first().map(|(due, _)| *due);
        Some(due)
    }

    /// The deadline of `key`.
    pub fn get(&self, key: K) -> Option<Instant> {
        self.by_key.get(&key).copied()
    }

    /// The first deadline.
    #[inline]
    pub fn next(&self) -> Option<Instant> {
        self.next
    }

    /// Takes the key whose deadline is first, if that has come by `now`.
    #[inline]
    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        self.next.filter(|due| *due <= now)?;
        let &(_, key) = self.by_time.first()?;
        self.cancel(key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_due_once_in_the_order_of_their_latest_deadlines() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut timers = Timers::default();
        for (key, seconds) in [('a', 1), ('b', 2), ('c', 3), ('d', 9), ('a', 4)] {
            timers.set(key, at(seconds));
        }
        assert_eq!(timers.cancel('b'), Some(at(2)));
        assert_eq!(timers.next(), Some(at(3)));
        assert_eq!(std::iter::from_fn(|| timers.pop_due(at(4))).collect::<String>(), "ca");
        assert_eq!((timers.next(), timers.get('a')), (Some(at(9)), None));
    }

    #[test]
    fn the_longest_wait_has_an_end() {
        let now = Instant::now();
        assert!(after(now, Duration::MAX) > now);
    }
}
