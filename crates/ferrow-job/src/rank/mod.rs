//! A rank's side of a job.

mod bootstrap;
mod interfaces;
mod job;
mod pmi;
mod routes;

use ferrow_core::{Secret, Transport, TransportFactory};
use ferrow_socket::SocketTransport;

pub use self::job::{Job, JobError};

/// A transport between the processes of a job.
fn transport(secret: &Secret, plaintext: bool) -> Result<Box<dyn Transport>, ferrow_core::Error> {
    SocketTransport::builder().secret(secret.clone()).plaintext(plaintext).create()
}

/// An environment variable without surrounding spaces. It is empty if it is not set.
fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned()
}
