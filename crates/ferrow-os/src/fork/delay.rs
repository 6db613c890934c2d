//! Keeping a fork out of the moments in which another thread holds a C library's lock. The child
//! would have the lock, and not the thread that opens it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// A fork goes ahead after this long, since the library may itself be waiting for it.
const LONGEST_DELAY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_micros(50);

/// How many threads have a [`ForkDelay`], and how many are about to fork.
static DELAYING: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// How many this thread has.
    static OWN: Cell<usize> = const { Cell::new(0) };
}

/// While this lives, a fork on another thread waits, for up to two seconds.
#[derive(Debug)]
#[must_use]
pub struct ForkDelay(PhantomData<*const ()>);

impl ForkDelay {
    /// Waits for any fork that has begun.
    pub fn begin() -> Self {
        super::watch_forks();
        if OWN.replace(OWN.get() + 1) == 0 {
            DELAYING.fetch_add(1, SeqCst);
            while FORKING.load(SeqCst) > 0 {
                DELAYING.fetch_sub(1, SeqCst);
                thread::sleep(RETRY_AFTER);
                DELAYING.fetch_add(1, SeqCst);
            }
        }
        Self(PhantomData)
    }
}

impl Drop for ForkDelay {
    fn drop(&mut self) {
        if OWN.replace(OWN.get() - 1) == 1 {
            DELAYING.fetch_sub(1, SeqCst);
        }
    }
}

pub(crate) fn before_fork() {
    FORKING.fetch_add(1, SeqCst);
    let start = Instant::now();
    while DELAYING.load(SeqCst) > OWN.get().min(1) && start.elapsed() < LONGEST_DELAY {
        thread::sleep(RETRY_AFTER);
    }
}

pub(crate) fn resume_parent() {
    FORKING.fetch_sub(1, SeqCst);
}

pub(crate) fn forget_other_threads() {
    FORKING.store(0, SeqCst);
    DELAYING.store(OWN.get().min(1), SeqCst);
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::sync::mpsc::channel;

    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    #[test]
    fn a_child_does_not_inherit_a_lock_that_was_held_under_a_delay() {
        static LOCK: Mutex<()> = Mutex::new(());
        let (tell, told) = channel();
        let holder = thread::spawn(move || {
            let _delay = ForkDelay::begin();
            let _held = LOCK.lock();
            tell.send(()).unwrap();
            while FORKING.load(SeqCst) == 0 {
                thread::yield_now();
            }
            drop(ForkDelay::begin());
        });
        told.recv().unwrap();
        // SAFETY: the child only tries a lock, and leaves by `_exit`.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            // SAFETY: it only ends the process.
            unsafe { nix::libc::_exit(LOCK.try_lock().is_err().into()) }
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        holder.join().unwrap();
    }
}
