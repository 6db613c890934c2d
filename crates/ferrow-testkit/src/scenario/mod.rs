//! Generated runs that try to break a transport, and replay from a seed.
//!
//! A [`Driver`] plays a [`Script`] to several workers, and holds their reports to a model of the
//! delivery promise. In the simulator:
//!
//! ```
//! ferrow_testkit::scenario::Driver::simulated().check(0..20).unwrap();
//! ```
//!
//! For a transport of your own, write a program that calls [`serve`], and tell the driver how to
//! start it:
//!
//! ```no_run
//! use ferrow_testkit::scenario::{Driver, Processes};
//!
//! let processes = Processes::new(|launch| {
//!     let mut command = std::process::Command::new("target/debug/my-worker");
//!     command.arg(format!("mine:///tmp/worker-{}", launch.worker));
//!     command.arg(launch.tuning.to_string());
//!     Ok(command)
//! });
//! Driver::processes(processes.without_rma()).check(0..200).unwrap();
//! ```

mod driver;
mod environment;
mod generator;
mod model;
mod runner;
mod shrink;
mod text;
mod trace;
mod worker;

pub use self::driver::{Driver, Failure};
pub use self::environment::{Launch, Processes};
pub use self::text::{Script, ScriptError, Tuning};
pub use self::trace::{Coverage, Trace};
pub use self::worker::serve;
