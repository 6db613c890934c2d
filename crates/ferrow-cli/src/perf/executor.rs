//! The least that runs an endpoint's futures well: one thread, which watches one descriptor.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ferrow::runtime::Sleeper;
use ferrow::{Endpoint, Error, Wait};

type Task = Pin<Box<dyn Future<Output = Result<(), Error>>>>;

pub(super) struct Executor {
    /// That of [`Endpoint::drive`], until it ends.
    task: Option<Task>,
    watch: Rc<Cell<Watch>>,
    sleeper: Sleeper,
    signal: Arc<Signal>,
    waker: Waker,
}

/// What the task has asked of the reactor.
#[derive(Clone, Copy)]
enum Watch {
    Nothing,
    Descriptor(RawFd),
    Readable,
}

struct Signal {
    is_woken: AtomicBool,
    executor: ThreadId,
    sleeper: Waker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Relaxed);
        // The executor's own thread is awake, and needs no system call.
        if thread::current().id() != self.executor {
            self.sleeper.wake_by_ref();
        }
    }
}

impl Executor {
    /// An executor for the calling thread, which drives `endpoint`.
    pub(super) fn new(endpoint: &Endpoint) -> anyhow::Result<Self> {
        let (watch, sleeper) = (Rc::new(Cell::new(Watch::Nothing)), Sleeper::new()?);
        let asked = watch.clone();
        let task = endpoint.drive(Ok, move |descriptor: &OwnedFd, _| {
            if let Watch::Readable = asked.replace(Watch::Descriptor(descriptor.as_raw_fd())) {
                return Poll::Ready(Ok(()));
            }
            Poll::Pending
        });
        let (is_woken, executor) = (AtomicBool::new(false), thread::current().id());
        let signal = Arc::new(Signal { is_woken, executor, sleeper: sleeper.waker() });
        let waker = signal.clone().into();
        Ok(Self { task: Some(Box::pin(task)), watch, sleeper, signal, waker })
    }

    /// Runs `call`, or drops it with [`Error::TimedOut`].
    #[inline]
    pub(super) fn run<T>(
        &mut self,
        call: impl Future<Output = Result<T, Error>>,
        timeout: Duration,
    ) -> Result<T, Error> {
        let (mut call, mut deadline) = (pin!(call), None);
        loop {
            if let Poll::Ready(result) = call.as_mut().poll(&mut Context::from_waker(&self.waker)) {
                return result;
            }
            let now = Instant::now();
            match *deadline.get_or_insert(now + timeout) {
                deadline if now < deadline => self.wait(deadline)?,
                _ => return Err(Error::TimedOut),
            }
        }
    }

    /// Runs the task, and sleeps unless that has woken something.
    fn wait(&mut self, deadline: Instant) -> Result<(), Error> {
        self.poll_task()?;
        if self.signal.is_woken.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        let wait = match self.watch.replace(Watch::Nothing) {
            Watch::Descriptor(descriptor) => Wait::Sleep { descriptor, deadline: None },
            _ => Wait::NoDescriptor { deadline: None },
        };
        if !self.sleeper.sleep(wait, Some(deadline)) {
            self.watch.set(Watch::Readable);
        }
        self.poll_task()?;
        // Both the call and the task are polled again before the next sleep.
        self.signal.is_woken.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn poll_task(&mut self) -> Result<(), Error> {
        let mut context = Context::from_waker(&self.waker);
        let Some(Poll::Ready(end)) = self.task.as_mut().map(|it| it.as_mut().poll(&mut context))
        else {
            return Ok(());
        };
        // Its descriptor closes with it.
        self.task = None;
        self.watch.set(Watch::Nothing);
        end
    }
}
