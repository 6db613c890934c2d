//! The node daemon. One thread runs it, and never waits for any one process.

mod builder;
mod connections;
mod event;
mod fence;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod links;
mod ranks;
mod relay;
mod state;
mod survival;

use std::ffi::OsString;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_core::support::earliest;
use ferrow_core::{Address, Wait};
use ferrow_os::Notifier;
use parking_lot::Mutex;

pub use self::builder::DaemonBuilder;
pub use self::event::DaemonEvent;
use self::state::State;
use crate::protocol::{DIRECTORY_VARIABLE, Error, JobId, PeerState, RANK_VARIABLE, Session};

/// How often a transport without a descriptor is polled.
const POLL_INTERVAL: Duration = Duration::from_micros(500);

/// Serves some or all ranks of one job, at a socket in its [`Session`].
///
/// Dropping it removes the socket, and the directory if it made that. Unless it was
/// [shut down](DaemonHandle::shut_down), its processes get [`Error::LifelineLost`].
#[derive(Debug)]
pub struct Daemon {
    handle: DaemonHandle,
    made_directory: bool,
}

/// Queries and controls a [`Daemon`], from any thread.
#[derive(Clone)]
pub struct DaemonHandle(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    notifier: Notifier,
    session: Session,
}

/// Whether a daemon reaches a rank over its own socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankRoute {
    /// The rank is one of its own.
    Own,
    /// Try the next transport.
    NextTransport,
}

impl Daemon {
    /// Starts from a daemon that serves all `size` ranks of `job`.
    pub fn builder(job: JobId, size: u32) -> DaemonBuilder {
        DaemonBuilder::new(job, size)
    }

    /// A handle that outlives the daemon.
    pub fn handle(&self) -> DaemonHandle {
        self.handle.clone()
    }

    /// The environment variables with which a process joins as `rank`.
    pub fn environment(&self, rank: u32) -> Vec<(&'static str, OsString)> {
        let info = &self.handle.0.state.lock().info;
        vec![
            (RANK_VARIABLE, rank.to_string().into()),
            ("FERROW_SIZE", info.size.to_string().into()),
            ("FERROW_JOB", info.job.to_string().into()),
            (DIRECTORY_VARIABLE, self.handle.0.session.path().into()),
        ]
    }

    /// Serves on this thread until it is shut down or aborted. `report` may use a handle.
    ///
    /// # Errors
    /// When its socket transport fails.
    pub fn run(self, mut report: impl FnMut(DaemonEvent)) -> Result<(), Error> {
        let Shared { state, notifier, .. } = &*self.handle.0;
        let mut events = Vec::new();
        loop {
            let (reports, waits) = {
                let mut state = state.lock();
                state.poll(&mut events)?;
                let waits = (!state.is_over()).then(|| state.connections.prepare_wait());
                (std::mem::take(&mut state.reports), waits)
            };
            reports.into_iter().for_each(&mut report);
            let Some(waits) = waits else { return Ok(()) };
            sleep(notifier, waits)
                .map_err(|cause| Error::io("wait for the job's processes", cause))?;
        }
    }
}

fn sleep(notifier: &Notifier, waits: [Option<Wait>; 2]) -> std::io::Result<()> {
    // poll(2) skips a negative descriptor.
    let (mut descriptors, mut until) = ([-1, -1, notifier.as_fd().as_raw_fd()], None);
    for (wait, place) in waits.into_iter().flatten().zip(&mut descriptors) {
        let deadline = match wait {
            Wait::PollAgain => return Ok(()),
            Wait::Sleep { descriptor, deadline } => {
                *place = descriptor;
                deadline
            }
            Wait::NoDescriptor { deadline } => {
                earliest(deadline, Some(Instant::now() + POLL_INTERVAL))
            }
        };
        until = earliest(until, deadline);
    }
    if let [.., true] = ferrow_os::wait_readable(descriptors, until)? {
        notifier.wait(None, Some(Instant::now()))?;
    }
    Ok(())
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.handle.0.state.lock().connections.drop_transports();
        if self.made_directory {
            self.handle.0.session.remove();
        }
    }
}

impl DaemonHandle {
    /// The state of each rank.
    pub fn peers(&self) -> Vec<PeerState> {
        self.0.state.lock().ranks.iter().map(|rank| rank.state).collect()
    }

    /// Whether the daemon itself reaches `rank` on this channel.
    pub fn reach(&self, rank: u32) -> RankRoute {
        if self.0.state.lock().info.local.contains(&rank) {
            RankRoute::Own
        } else {
            RankRoute::NextTransport
        }
    }

    /// Starts a link to the daemon that listens at `address`, and waits for that to listen for up
    /// to a minute. [`DaemonEvent::Linked`] follows, or `LinkFailed`, or `TurnedAway` if that is a daemon
    /// of another job. Daemons do not forward for each other, so each pair of them needs a link,
    /// made from either side or both.
    ///
    /// # Errors
    /// When the daemon has no [transport for links](DaemonBuilder::links), or that refuses.
    pub fn link(&self, address: &Address) -> Result<(), Error> {
        self.update(|state| state.connections.dial_link(address))
    }

    /// Says that the process of one of this daemon's ranks has ended well, so that nobody waits
    /// for it. A daemon cannot know this of a process that never connected.
    pub fn rank_exited(&self, rank: u32) {
        self.update(|state| state.handle_exit(rank));
    }

    /// Says that the process of one of this daemon's ranks has failed. `how` follows "rank 3" in
    /// what the others are told.
    pub fn rank_failed(&self, rank: u32, how: &str) {
        self.update(|state| state.handle_failure(rank, how));
    }

    /// Says that a rank which has [failed](Self::rank_failed) is about to be started again. It
    /// returns false unless the job [survives](DaemonBuilder::surviving) and the rank has a restart left.
    pub fn restart(&self, rank: u32) -> bool {
        self.update(|state| state.handle_restart(rank))
    }

    /// Closes every connection in order, within two seconds. Nothing is a failure from now on.
    pub fn shut_down(&self) {
        self.update(State::shut_down);
    }

    /// Stops at once, as if the daemon had been killed.
    pub fn abort(&self) {
        self.update(|state| state.connections.drop_transports());
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.0.state.lock());
        self.0.notifier.notify();
        result
    }
}

impl fmt::Debug for DaemonHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DaemonHandle").field("session", &self.0.session).finish_non_exhaustive()
    }
}
