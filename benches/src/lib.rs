//! The benchmarks behind `cargo xtask bench`.
//!
//! A [`Suite`] lists pieces of [`Work`]. Each has contenders, which take turns for several rounds.
//! A contender starts its processes, each a [`Child`], and returns what they measured.
//!
//! ```
//! use ferrow_benches::{Child, Effort, Metric, Sample, Suite, Target, Work};
//!
//! const SUITE: Suite = Suite { name: "copy", works, roles: &[("copier", copier)] };
//!
//! fn works(effort: Effort) -> Vec<Work> {
//!     let size = effort.pick(1 << 20, 1 << 30);
//!     vec![
//!         Work::new("Copy a buffer")
//!             .contender("whole", move || Child::role("copier", &size)?.result())
//!             .contender("half", move || Child::role("copier", &(size / 2))?.result())
//!             .target(Target::at_least(Metric::BYTES, "whole", 0.9).times("half")),
//!     ]
//! }
//!
//! /// Runs in a process of its own.
//! fn copier() -> anyhow::Result<()> {
//!     let source = vec![1u8; ferrow_benches::hear()?];
//!     let start = std::time::Instant::now();
//!     let copy = std::hint::black_box(source.clone());
//!     let rate = copy.len() as f64 / start.elapsed().as_secs_f64();
//!     ferrow_benches::tell(&Sample::new().with(Metric::BYTES, rate))
//! }
//! ```

#![forbid(unsafe_code)]

mod child;
mod compiler;
mod cores;
mod distance;
mod plot;
mod report;
mod rounds;
mod run;
mod sample;
mod suites;
mod work;

pub use child::{Child, Missing, cpu_time, hear, tell};
pub use run::main;
pub use sample::{Metric, Sample};
pub use work::{Effort, Role, Suite, Target, Work};
