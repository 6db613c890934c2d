//! The out-of-band channel: the processes of a job find and reach each other through a daemon.
//!
//! ```
//! use ferrow_oob::{Channel, Daemon, JobId, Session};
//!
//! let root = tempfile::tempdir()?;
//! let job = JobId::random()?;
//! let session = Session::new(root.path(), &job);
//! let daemon = Daemon::builder(job, 2).bind(&session)?;
//! let handle = daemon.handle();
//!
//! let rank = |rank: u32| {
//!     let (channel, _transport) = Channel::builder().session(session.clone()).rank(rank).open()?;
//!     channel.put("host", format!("node-{rank}").as_bytes())?;
//!     channel.fence()?;
//!     Ok::<_, ferrow_oob::Error>(channel.get(1 - rank, "host"))
//! };
//! std::thread::scope(|scope| {
//!     scope.spawn(|| daemon.run(|_event| {}));
//!     scope.spawn(|| rank(1));
//!     assert_eq!(rank(0).unwrap().unwrap(), "node-1");
//!     handle.shut_down();
//! });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! ```text
//! rank 0 ──unix──┐                        ┌──unix── rank 2
//!              Daemon ── any transport ── Daemon
//! rank 1 ──unix──┘                        └──unix── rank 3
//! ```
//!
//! A process holds one connection to its [`Daemon`]. The [`Channel`] uses it for put, fence, get,
//! pings and reports of failures. The transport that comes with the channel uses it for byte streams,
//! which the daemons relay without looking inside. Ferrow's own protocol runs over those streams,
//! so an acknowledgement comes from the destination rank, and never from a daemon.

#![forbid(unsafe_code)]

mod channel;
mod daemon;
mod protocol;

pub use channel::{Channel, ChannelBuilder};
#[cfg(any(test, fuzzing))]
pub use daemon::fuzz;
pub use daemon::{Daemon, DaemonBuilder, DaemonEvent, DaemonHandle, RankRoute};
pub use ferrow_wire::Settings;
pub use protocol::{Error, JobId, MAX_RANKS, PeerState, Role, Session};
