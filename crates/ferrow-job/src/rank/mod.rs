//! A rank's side of a job.

mod bootstrap;
mod interfaces;
mod job;
mod pmi;
mod routes;

pub use self::job::{Job, JobError};

/// An environment variable without surrounding spaces. It is empty if it is not set.
fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned()
}
