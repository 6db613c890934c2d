use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{io, thread};

use ferrow_core::Wait;
use ferrow_core::support::earliest;
use ferrow_os::Notifier;

/// How often a transport without a descriptor is polled, and a failed sleep tried again.
const RETRY_AFTER: Duration = Duration::from_micros(200);

/// Puts a thread that polls a transport to sleep, as [`Wait`] says, until there is work or
/// another thread wakes it.
#[derive(Debug)]
pub struct Sleeper(Arc<Notifier>);

impl Sleeper {
    /// A sleeper that has not been woken.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Notifier::new()?)))
    }

    /// Sleeps as `wait` says, and at most until `deadline`. It may return early. Returns whether
    /// it was woken.
    pub fn sleep(&self, wait: Wait, deadline: Option<Instant>) -> bool {
        let (descriptor, deadline) = match wait.until(deadline) {
            Wait::PollAgain => return false,
            Wait::Sleep { descriptor, deadline } => (Some(descriptor), deadline),
            Wait::NoDescriptor { deadline } => {
                (None, earliest(deadline, Some(Instant::now() + RETRY_AFTER)))
            }
        };
        self.0.wait(descriptor, deadline).unwrap_or_else(|_| {
            thread::sleep(RETRY_AFTER);
            false
        })
    }

    /// A waker that ends the current sleep, or else the next one.
    pub fn waker(&self) -> Waker {
        self.0.clone().into()
    }

    /// Sleeps until woken, or until `deadline`. Returns whether it was woken.
    pub(crate) fn park(&self, deadline: Option<Instant>) -> bool {
        // poll(2) skips a negative descriptor.
        self.sleep(Wait::Sleep { descriptor: -1, deadline }, None)
    }

    pub(crate) fn wake(&self) {
        self.0.notify();
    }

    /// Forgets a wake-up that no sleep has taken.
    pub(super) fn clear(&self) {
        self.0.clear();
    }

    /// Readable from a wake-up until a sleep takes it.
    pub(super) fn descriptor(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}
