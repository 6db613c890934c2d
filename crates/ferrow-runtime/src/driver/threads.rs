//! Who is doing what: the leader, the network thread and the executor's task.

use std::os::fd::RawFd;
use std::task::Waker;
use std::thread::JoinHandle;

use ferrow_core::Wait;

use super::Waiters;
use super::spin::Spin;

/// What the one caller that drives the transport is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Leader {
    #[default]
    None,
    Polling,
    Asleep,
}

/// What the network thread is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum NetworkThread {
    #[default]
    NotStarted,
    /// It is about to look.
    Awake,
    /// Callers are active, and it looks again within a tick, or when the transport signals if it
    /// `watches` that.
    Ticking {
        watches: bool,
    },
    /// It waits as the transport said, or with `None` behind a leader, for as long as it takes.
    Asleep(Option<Wait>),
    Stopped,
}

/// The executor's [task](super::task).
pub(super) struct Task {
    pub(super) waker: Waker,
    pub(super) state: TaskState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TaskState {
    Idle,
    Watching,
    Woken,
}

#[derive(Default)]
pub(super) struct Threads {
    pub(super) leader: Leader,
    pub(super) network: NetworkThread,
    pub(super) handle: Option<JoinHandle<()>>,
    pub(super) task: Option<Task>,
    /// The transport's descriptor, if it gave one when it was last armed.
    pub(super) descriptor: Option<RawFd>,
    /// Whether a caller took the lock since the network thread last looked.
    pub(super) called: bool,
    /// How often futures were polled since the network thread or the task last woke anyone.
    pub(super) async_calls: u32,
    /// How many of the futures that were last woken together have yet to be polled.
    pub(super) futures_due: usize,
    pub(super) has_served_futures: bool,
    pub(super) spin: Spin,
    /// Whether an [`EventLoop`](super::EventLoop) was told that it may sleep.
    pub(super) event_loop_sleeps: bool,
}

impl Threads {
    #[inline]
    pub(super) fn task_watches(&self) -> bool {
        self.task.is_some() && self.descriptor.is_some()
    }

    /// Whether a signal from the transport gets it polled, leaders apart.
    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        use NetworkThread::{Asleep, Ticking};
        self.task_watches() || matches!(self.network, Asleep(Some(_)) | Ticking { watches: true })
    }

    /// Whether it is plain that nobody needs waking, as it is between most calls.
    #[inline(always)]
    pub(super) fn are_content(&self, waiters: &Waiters) -> bool {
        self.leader != Leader::Asleep
            && !matches!(self.network, NetworkThread::Asleep(_))
            && waiters.is_empty()
            && waiters.woken.is_empty()
    }

    /// Whether the network thread has to look now. It then counts as awake.
    pub(super) fn take_network_wake(&mut self, waiters: &Waiters) -> bool {
        let has_leader = self.leader != Leader::None;
        let wakes = match self.network {
            // A leader that only woke for an acknowledgement needs no help.
            NetworkThread::Asleep(_) => {
                waiters.unflushed || !has_leader && (self.called || !waiters.armed)
            }
            NetworkThread::Ticking { watches } => {
                let is_served = has_leader || self.task_watches() || watches && waiters.armed;
                !is_served && !waiters.is_empty()
            }
            _ => false,
        };
        if wakes {
            self.network = NetworkThread::Awake;
        }
        wakes
    }

    /// The task's waker, if it has to look now. It then counts as woken.
    pub(super) fn take_task_wake(&mut self, waiters: &Waiters) -> Option<Waker> {
        let task = self.task.as_mut()?;
        let is_behind = match task.state {
            TaskState::Idle => self.descriptor.is_some() || !waiters.armed,
            TaskState::Watching => !waiters.armed || waiters.unflushed,
            TaskState::Woken => false,
        };
        (is_behind && self.leader == Leader::None && !waiters.is_empty()).then(|| {
            task.state = TaskState::Woken;
            task.waker.clone()
        })
    }
}
