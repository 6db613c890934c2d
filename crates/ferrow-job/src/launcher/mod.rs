//! The launcher: two processes, each of which ends the job if the other is killed.
//!
//! ```text
//! launcher ── daemon ─┬─ rank 0 ── its children
//!                     └─ rank 1
//! ```
//!
//! The launcher is the process that the user started. It only passes on signals. The daemon starts
//! the ranks, serves their channel, forwards their output and adopts their orphans. The ranks are
//! in the launcher's process group, so a terminal treats them as it does any command. The daemon
//! is in one of its own, so that it survives a SIGKILL to that group.

mod daemon;
mod error;
mod forwarder;
mod line_merger;
mod process_tree;
mod ranks;
mod signals;
mod supervisor;
mod watchdog;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub use self::error::LaunchError;

/// Starts and supervises a job on this machine, as `ferrow run` does.
///
/// It takes two processes. The first calls [`run`](Self::run), and the one that this starts calls
/// [`run_daemon`](Self::run_daemon) with the same settings. Each call takes over its process's
/// signals and children, so the process should exit when the call returns.
#[derive(Clone, Debug)]
#[must_use]
pub struct Launcher {
    ranks: u32,
    command: Vec<OsString>,
    directory: PathBuf,
    tag_output: bool,
    grace: Duration,
    restarts: Option<u32>,
}

impl Launcher {
    /// A job of `ranks` copies of `command`, with its sockets under the absolute path `directory`.
    pub fn new(ranks: u32, command: Vec<OsString>, directory: PathBuf) -> Self {
        Self {
            ranks,
            command,
            directory,
            tag_output: false,
            grace: Duration::from_secs(5),
            restarts: None,
        }
    }

    /// Whether each line of output starts with its rank: no by default.
    pub fn tag_output(self, tag_output: bool) -> Self {
        Self { tag_output, ..self }
    }

    /// Lets the job go on when a rank fails, and starts each rank again up to `restarts` times. By
    /// default the first failure ends the job.
    pub fn restart(self, restarts: u32) -> Self {
        Self { restarts: Some(restarts), ..self }
    }

    /// The time between asking processes to end and killing them: 5 seconds by default.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }
}
