//! Where workers run.

mod processes;
mod simulated;

use std::time::{Duration, Instant};

use ferrow_core::Address;

pub(super) use self::processes::ChildProcesses;
pub use self::processes::{Launch, Processes};
pub(super) use self::simulated::{Make, Simulated};
use super::model::Conditions;
use super::text::{Command, Report, WorkerId};

#[derive(Debug)]
pub(super) enum Output {
    Listening,
    Report(Report),
    /// Any other line, such as one of a log.
    Log(String),
    /// The worker has gone, in the way described if it did not exit in order.
    Gone(Option<String>),
}

/// The workers of one scenario and their network. Dropping it ends them.
pub(super) trait Environment {
    fn conditions(&self) -> Conditions;

    fn now(&self) -> Instant;

    /// How long a worker may take over one command.
    fn deadline(&self) -> Duration;

    /// How much of a script's `sleep` to sleep.
    fn shorten(&self, sleep: Duration) -> Duration;

    /// Starts a worker that is not running. [`Output::Listening`] follows.
    fn start(&mut self, worker: WorkerId) -> Result<(), String>;

    /// Where to dial a worker that has listened.
    fn address(&self, worker: WorkerId) -> Address;

    fn tell(&mut self, worker: WorkerId, command: &Command<Address>);

    /// The next line of any worker, or `None` at `deadline`.
    fn next_output(&mut self, deadline: Instant) -> Option<(WorkerId, Output)>;

    /// [`Output::Gone`] follows.
    fn kill(&mut self, worker: WorkerId);

    /// Breaks every stream. Returns false if this network cannot.
    fn cut(&mut self) -> bool;

    /// Returns false if this network cannot.
    fn set_partitioned(&mut self, partitioned: bool) -> bool;
}
