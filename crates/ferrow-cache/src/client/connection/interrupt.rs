//! Letting a caller break off its waits, as an interpreter must on Ctrl-C.

use std::cell::Cell;
use std::io::ErrorKind::Interrupted;
use std::time::{Duration, Instant};

use crate::model::{Error, Result};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct InterruptCheck {
    should_stop: fn() -> bool,
    /// When it is asked next. The clock is not read until something waits.
    due: Option<Instant>,
}

thread_local! {
    static WATCH: Cell<Option<InterruptCheck>> = const { Cell::new(None) };
}

/// Runs `calls`. While they wait for a server, `should_stop` is asked ten times a second on this
/// thread, and if it says so they fail with an [`Error::Io`] of the kind `Interrupted`. The client
/// stays usable, and the server may still carry out what it was sent. Making a connection is not
/// interrupted.
pub fn interruptible<T>(should_stop: fn() -> bool, calls: impl FnOnce() -> T) -> T {
    struct Restore(Option<InterruptCheck>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }
    let _outer = Restore(WATCH.replace(Some(InterruptCheck { should_stop, due: None })));
    calls()
}

/// Lets `wait` take `timeout` in all, in as many parts as it takes to stay interruptible. It gives
/// `None` when its time is up, and so does this.
pub(crate) fn wait_interruptibly<T>(
    mut timeout: Duration,
    mut wait: impl FnMut(Duration) -> Option<T>,
) -> Result<Option<T>> {
    let Some(mut watch) = WATCH.get() else { return Ok(wait(timeout)) };
    loop {
        let now = Instant::now();
        let is_due = watch.due.is_some_and(|due| due <= now);
        if is_due || watch.due.is_none() {
            watch.due = Some(now + CHECK_INTERVAL);
            WATCH.set(Some(watch));
        }
        if is_due && (watch.should_stop)() {
            return Err(Error::io("wait for the cache server")(Interrupted.into()));
        }
        let part = timeout.min(CHECK_INTERVAL);
        timeout -= part;
        match wait(part) {
            None if !timeout.is_zero() => {}
            outcome => return Ok(outcome),
        }
    }
}

pub(crate) fn is_interruption(error: &Error) -> bool {
    matches!(error, Error::Io { source, .. } if source.kind() == Interrupted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_broken_off_only_inside_interruptible() {
        let endless = || wait_interruptibly(Duration::MAX, |_| None::<()>);
        assert!(is_interruption(&interruptible(|| true, endless).unwrap_err()));
        assert!(matches!(endless(), Ok(None)));
    }

    #[test]
    fn the_parts_of_a_wait_add_up_to_its_timeout() {
        let (timeout, mut waited) = (Duration::from_millis(1234), Duration::ZERO);
        let wait = |part| {
            waited += part;
            None::<()>
        };
        assert!(matches!(interruptible(|| false, || wait_interruptibly(timeout, wait)), Ok(None)));
        assert_eq!(waited, timeout);
    }
}
