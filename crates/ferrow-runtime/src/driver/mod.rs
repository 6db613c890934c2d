//! One lock around a transport, under which whoever waits drives it.
//!
//! Waking a thread costs more than a round trip over loopback, so a caller that has to wait polls
//! the transport itself. One caller, the *leader*, does so at a time, and wakes the others. The
//! network thread polls when nobody else does: it keeps heartbeats going while the program
//! computes, writes sends that were held for coalescing, and wakes async tasks, on any executor.
//! An executor that runs [`Endpoint::drive`](crate::Endpoint::drive) wakes its tasks itself.
//!
//! An [`Endpoint`](crate::Endpoint) is built on this. Use it directly only to put handles of
//! another kind on a transport.

mod event_loop;
mod future;
mod lock;
mod network_thread;
mod sleeper;
mod spin;
mod task;
mod threads;
mod wait;
mod waiters;

use ferrow_core::Wait;

pub use self::event_loop::EventLoop;
pub use self::lock::{Driver, Locked};
pub use self::sleeper::Sleeper;
pub use self::waiters::{Topic, Waiters};

/// A transport together with what its events have left for callers.
pub trait Drive: Send + 'static {
    /// Polls the transport once, and [wakes](Waiters::wake) the callers whom the events concern.
    /// Returns whether there were any events.
    fn turn(&mut self) -> bool;

    /// Writes what is queued, without reading.
    fn flush(&mut self);

    /// As [`Transport::prepare_wait`](ferrow_core::Transport::prepare_wait).
    fn prepare_wait(&mut self) -> Wait;

    /// The callers that wait. It is the same list every time.
    fn waiters(&mut self) -> &mut Waiters;
}
