//! The `ferrow` program: `cargo install ferrow-cli`, and then `ferrow --help`.
//!
//! Its flags and JSON keys are stable. This library is not: it exists so that Ferrow's Python
//! module can bring the program in its one binary.
//!
//! ```
//! let status = ferrow_cli::run(&["ferrow".into()], ["--version".into()]);
//! assert_eq!(status, 0);
//! ```

#![forbid(unsafe_code)]

mod cache;
mod commands;
mod demo;
mod doctor;
mod duration;
mod failure;
mod interrupt;
mod launch;
mod output;
mod peers;
mod perf;
mod pipe;
mod progress;
mod secret;
mod signals;
mod size;
mod source;

pub use commands::run;
#[cfg(any(test, fuzzing))]
pub use source::fuzz;
