//! The least that runs a future: poll it, and sleep until it is woken.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ferrow::Error;

pub(super) struct Executor {
    waker: Waker,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Executor {
    /// An executor for the calling thread.
    pub(super) fn new() -> Self {
        Self { waker: Arc::new(Unpark(thread::current())).into() }
    }

    /// Runs `call`, or drops it with [`Error::TimedOut`].
    #[inline]
    pub(super) fn run<T>(
        &mut self,
        call: impl Future<Output = Result<T, Error>>,
        timeout: Duration,
    ) -> Result<T, Error> {
        let (mut call, mut start) = (pin!(call), None);
        loop {
            if let Poll::Ready(result) = call.as_mut().poll(&mut Context::from_waker(&self.waker)) {
                return result;
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            thread::park_timeout(timeout.checked_sub(waited).ok_or(Error::TimedOut)?);
        }
    }
}
