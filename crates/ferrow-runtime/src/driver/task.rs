//! A task that has its executor's reactor watch the transport, so that futures are woken without
//! a hop through the network thread.
//!
//! It only makes things faster. The network thread still keeps the timers, and within two ticks it
//! serves whatever an executor that is stalled, or gone, has left.

use std::future::poll_fn;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use ferrow_core::Error;

use super::threads::{Leader, NetworkThread, Task, TaskState};
use super::{Drive, Driver};

impl<S: Drive> Driver<S> {
    /// See [`Endpoint::drive`](crate::Endpoint::drive).
    pub(crate) fn task<R, F, P>(
        self: &Arc<Self>,
        register: F,
        mut poll_readable: P,
    ) -> impl Future<Output = Result<(), Error>> + use<S, R, F, P>
    where
        F: FnOnce(OwnedFd) -> io::Result<R>,
        P: FnMut(&R, &mut Context<'_>) -> Poll<io::Result<()>>,
    {
        // A task that its executor never polls again must not keep the transport's sockets open.
        let driver = Arc::downgrade(self);
        let failed = |cause| Error::io("have the executor watch the transport", cause);
        async move {
            let Some(role) = Role::take(driver)? else { return Ok(()) };
            let descriptor = poll_fn(|context| match role.serve(context.waker(), false) {
                Ok(Next::Watch(descriptor)) => Poll::Ready(Some(ferrow_os::duplicate(descriptor))),
                Ok(Next::Idle) => Poll::Pending,
                Ok(Next::End) | Err(_) => Poll::Ready(None),
            });
            let Some(descriptor) = descriptor.await else { return Ok(()) };
            let source = descriptor.and_then(register).map_err(failed)?;
            let mut is_watching = true;
            poll_fn(move |context| {
                let mut poll = |context: &mut Context<'_>| poll_readable(&source, context);
                // While the task was idle, a signal may have gone unanswered.
                let signalled = !is_watching || poll(context).map_err(failed)?.is_ready();
                is_watching = match role.serve(context.waker(), signalled)? {
                    Next::End => return Poll::Ready(Ok(())),
                    Next::Idle => false,
                    Next::Watch(_) => true,
                };
                // Only an answer of `Pending` has the reactor wake this task.
                if is_watching && signalled && poll(context).map_err(failed)?.is_ready() {
                    context.waker().wake_by_ref();
                }
                Poll::Pending
            })
            .await
        }
    }
}

enum Next {
    /// Wait for this descriptor, or for the waker.
    Watch(RawFd),
    /// Wait only for the waker. A level-triggered reactor would keep reporting what nobody reads.
    Idle,
    End,
}

/// Makes its holder the driver's one task.
struct Role<S: Drive>(Weak<Driver<S>>);

impl<S: Drive> Role<S> {
    fn take(weak: Weak<Driver<S>>) -> Result<Option<Self>, Error> {
        let Some(driver) = weak.upgrade() else { return Ok(None) };
        let mut locked = driver.lock_quietly()?;
        if locked.threads().task.is_some() {
            return Err(Error::Limit("another task drives this endpoint already".into()));
        }
        locked.threads().task = Some(Task { waker: Waker::noop().clone(), state: TaskState::Idle });
        Ok(Some(Self(weak)))
    }

    /// Polls the transport for those who wait, if it has `signalled` or has work.
    fn serve(&self, waker: &Waker, signalled: bool) -> Result<Next, Error> {
        let Some(driver) = self.0.upgrade() else { return Ok(Next::End) };
        // Declared first, so that it is dropped after the lock is released.
        let mut _stale = None;
        let mut locked = driver.lock_quietly()?;
        if locked.threads().network == NetworkThread::Stopped {
            return Ok(Next::End);
        }
        let is_needed = locked.threads().leader == Leader::None && !locked.waiters().is_empty();
        if is_needed && (signalled || !locked.ensure_armed()) {
            locked.turn_for_waiters();
            // Otherwise whoever waits next arms it, after any reply has left.
            if !locked.waiters().is_empty()
                || matches!(locked.threads().network, NetworkThread::Asleep(_))
            {
                locked.ensure_armed();
            }
        }
        let threads = locked.threads();
        let descriptor = threads.descriptor.filter(|_| is_needed);
        if let Some(task) = &mut threads.task {
            if !task.waker.will_wake(waker) {
                _stale = Some(std::mem::replace(&mut task.waker, waker.clone()));
            }
            task.state = descriptor.map_or(TaskState::Idle, |_| TaskState::Watching);
        }
        Ok(descriptor.map_or(Next::Idle, Next::Watch))
    }
}

impl<S: Drive> Drop for Role<S> {
    fn drop(&mut self) {
        let resign = |driver: Arc<Driver<S>>| driver.lock().ok()?.threads().task.take();
        drop(self.0.upgrade().and_then(resign));
    }
}
