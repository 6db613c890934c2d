//! The node daemon. One thread runs it, and never waits for any one process.

mod builder;
mod fence;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod hub;
mod links;
mod parties;
mod ranks;
mod relay;

use std::ffi::OsString;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_core::internal::earliest;
use ferrow_core::{Address, Wait};
use ferrow_os::Bell;
use parking_lot::Mutex;

pub use self::builder::DaemonBuilder;
use self::hub::Hub;
use crate::channel::{DIRECTORY_VARIABLE, RANK_VARIABLE};
use crate::{Error, JobId, PeerState, Session};

/// How often a transport without a descriptor is polled.
const NAP: Duration = Duration::from_micros(500);

/// Serves some or all ranks of one job, at a socket in its [`Session`].
///
/// Dropping it removes the socket, and the directory if it made that. Unless it was
/// [shut down](DaemonHandle::shut_down), its processes lose their lifeline.
#[derive(Debug)]
pub struct Daemon {
    handle: DaemonHandle,
    made_directory: bool,
}

/// Asks and tells a [`Daemon`], from any thread.
#[derive(Clone)]
pub struct DaemonHandle(Arc<Shared>);

struct Shared {
    hub: Mutex<Hub>,
    bell: Bell,
    session: Session,
}

/// What a running daemon reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum News {
    /// A rank connected, left or exited.
    #[non_exhaustive]
    Changed {
        /// The rank.
        rank: u32,
        /// Its new state.
        state: PeerState,
    },
    /// A rank is about to close its connections to the others, and leave.
    #[non_exhaustive]
    Leaving {
        /// The rank.
        rank: u32,
    },
    /// A rank died. The other ranks have been told.
    #[non_exhaustive]
    CommunicationFailed {
        /// The rank.
        rank: u32,
        /// What happened to it, as in "was killed by SIGKILL".
        how: String,
    },
    /// Another daemon is linked.
    #[non_exhaustive]
    Linked {
        /// The ranks that it serves.
        ranks: std::ops::Range<u32>,
    },
    /// A link could not be made.
    #[non_exhaustive]
    LinkFailed {
        /// Why.
        reason: String,
    },
    /// A caller was refused or cut off.
    #[non_exhaustive]
    TurnedAway {
        /// Why.
        reason: String,
    },
}

/// Whether a daemon reaches a rank over its own socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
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
        let terms = &self.handle.0.hub.lock().terms;
        vec![
            (RANK_VARIABLE, rank.to_string().into()),
            ("FERROW_SIZE", terms.size.to_string().into()),
            ("FERROW_JOB", terms.job.to_string().into()),
            (DIRECTORY_VARIABLE, self.handle.0.session.path().into()),
        ]
    }

    /// Serves on this thread until it is shut down or aborted. `report` may use a handle.
    ///
    /// # Errors
    /// When its socket transport fails.
    pub fn run(self, mut report: impl FnMut(News)) -> Result<(), Error> {
        let Shared { hub, bell, .. } = &*self.handle.0;
        let mut events = Vec::new();
        loop {
            let (news, waits) = {
                let mut hub = hub.lock();
                hub.turn(&mut events)?;
                let waits = (!hub.is_over()).then(|| hub.parties.prepare_wait());
                (std::mem::take(&mut hub.news), waits)
            };
            news.into_iter().for_each(&mut report);
            let Some(waits) = waits else { return Ok(()) };
            sleep(bell, waits).map_err(|cause| Error::io("wait for the job's processes", cause))?;
        }
    }
}

fn sleep(bell: &Bell, waits: [Option<Wait>; 2]) -> std::io::Result<()> {
    // poll(2) skips a negative descriptor.
    let (mut descriptors, mut until) = ([-1, -1, bell.as_fd().as_raw_fd()], None);
    for (wait, place) in waits.into_iter().flatten().zip(&mut descriptors) {
        let deadline = match wait {
            Wait::PollAgain => return Ok(()),
            Wait::Sleep { descriptor, deadline } => {
                *place = descriptor;
                deadline
            }
            Wait::NoDescriptor { deadline } => earliest(deadline, Some(Instant::now() + NAP)),
        };
        until = earliest(until, deadline);
    }
    if let [.., true] = ferrow_os::wait_readable(descriptors, until)? {
        bell.wait(None, Some(Instant::now()))?;
    }
    Ok(())
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.handle.0.hub.lock().parties.drop_transports();
        if self.made_directory {
            self.handle.0.session.remove();
        }
    }
}

impl DaemonHandle {
    /// The state of each rank.
    pub fn peers(&self) -> Vec<PeerState> {
        self.0.hub.lock().ranks.iter().map(|rank| rank.state).collect()
    }

    /// Whether the daemon itself reaches `rank` on this channel.
    pub fn reach(&self, rank: u32) -> Reach {
        if self.0.hub.lock().terms.own.contains(&rank) { Reach::Own } else { Reach::NextTransport }
    }

    /// Starts a link to the daemon that listens at `address`, and waits for that to listen for up
    /// to a minute. [`News::Linked`] follows, or `LinkFailed`, or `TurnedAway` if that is a daemon
    /// of another job. Daemons do not forward for each other, so each pair of them needs a link,
    /// made from either side or both.
    ///
    /// # Errors
    /// When the daemon has no [transport for links](DaemonBuilder::links), or that refuses.
    pub fn link(&self, address: &Address) -> Result<(), Error> {
        self.tell(|hub| hub.parties.dial_link(address))
    }

    /// Says that the process of one of this daemon's ranks has ended well, so that nobody waits
    /// for it. A daemon cannot know this of a process that never connected.
    pub fn rank_exited(&self, rank: u32) {
        self.tell(|hub| hub.handle_exit(rank));
    }

    /// Says that the process of one of this daemon's ranks has failed. `how` follows "rank 3" in
    /// what the others are told.
    pub fn rank_failed(&self, rank: u32, how: &str) {
        self.tell(|hub| hub.handle_failure(rank, how));
    }

    /// Closes every connection in order, within two seconds. Nothing is a failure from now on.
    pub fn shut_down(&self) {
        self.tell(Hub::shut_down);
    }

    /// Stops at once, as if the daemon had been killed.
    pub fn abort(&self) {
        self.tell(|hub| hub.parties.drop_transports());
    }

    fn tell<T>(&self, change: impl FnOnce(&mut Hub) -> T) -> T {
        let result = change(&mut self.0.hub.lock());
        self.0.bell.ring();
        result
    }
}

impl fmt::Debug for DaemonHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DaemonHandle").field("session", &self.0.session).finish_non_exhaustive()
    }
}
