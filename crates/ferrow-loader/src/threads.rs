//! The threads that work ahead of the training step.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, TryRecvError, bounded, unbounded};
use ferrow_cache::{Cache, interruptible};
use ferrow_os::Process;

use crate::gather::{Format, Gatherer, Outcome, Plan, Task};

thread_local! {
    static IS_STOPPED: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

/// Takes tasks in the order in which they were submitted. Dropping it ends its threads.
pub struct Threads<M> {
    queue: Option<Sender<(Task<M>, Sender<Outcome>)>>,
    is_stopped: Arc<AtomicBool>,
    handles: Vec<JoinHandle<()>>,
    process: Process,
}

impl<M: AsMut<[u8]> + Send + 'static> Threads<M> {
    /// Starts `count` threads, each with a clone of `cache`.
    pub fn start<F: Format>(count: usize, cache: &Cache, plan: &Arc<Plan<F>>) -> io::Result<Self> {
        let (queue, tasks) = unbounded();
        let mut threads = Self {
            queue: Some(queue),
            is_stopped: Arc::default(),
            handles: Vec::new(),
            process: Process::current(),
        };
        for _ in 0..count {
            let mut gatherer = Gatherer::new(cache.clone(), plan.clone());
            let (tasks, flag) = (tasks.clone(), threads.is_stopped.clone());
            let work = move || {
                _ = IS_STOPPED.with(|it| it.set(flag));
                for (task, reply) in tasks.iter().take_while(|_| !is_stopped()) {
                    _ = reply.send(interruptible(is_stopped, || gatherer.run(task)));
                }
            };
            threads.handles.push(thread::Builder::new().name("ferrow-loader".into()).spawn(work)?);
        }
        Ok(threads)
    }

    /// Queues `task`. It is for the caller to limit how many are under way.
    pub fn submit(&self, task: Task<M>) -> Pending {
        let (reply, outcome) = bounded(1);
        _ = self.queue.as_ref().map(|queue| queue.send((task, reply)));
        Pending(outcome)
    }
}

impl<M> Drop for Threads<M> {
    fn drop(&mut self) {
        let (queue, handles) = (self.queue.take(), mem::take(&mut self.handles));
        if !self.process.is_current() {
            // A forked child has none of the threads, and one of them may have held the queue.
            return mem::forget((queue, handles));
        }
        self.is_stopped.store(true, Relaxed);
        drop(queue);
        handles.into_iter().for_each(|handle| _ = handle.join());
    }
}

fn is_stopped() -> bool {
    IS_STOPPED.with(|flag| flag.get().is_some_and(|flag| flag.load(Relaxed)))
}

/// A task that has been submitted.
pub struct Pending(Receiver<Outcome>);

impl Pending {
    /// Its outcome, once. By then the task has let go of its memory. `None` after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Outcome> {
        // Even with no time to wait, the channel would first yield the core a few times.
        if timeout.is_zero() {
            return match self.0.try_recv() {
                Err(TryRecvError::Disconnected) => Some(Outcome::Unreadable),
                received => received.ok(),
            };
        }
        match self.0.recv_timeout(timeout) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Outcome::Unreadable),
        }
    }
}
