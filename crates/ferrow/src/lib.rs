//! Fast, reliable transports, and a cache that many training processes share.
//!
//! ```
//! use ferrow::{ConnectOptions, Transports};
//!
//! let server = Transports::new().endpoint()?;
//! let address = server.listen(&"tcp://127.0.0.1:0".parse()?)?;
//! server.accept_all()?;
//!
//! let client = Transports::new().endpoint()?;
//! client.connect(&address, &ConnectOptions::default())?.send("hello")?;
//!
//! let (_, message) = server.recv()?;
//! assert_eq!(message.payload(), "hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This crate re-exports the others, each behind a feature of its module's name.

#![forbid(unsafe_code)]

#[cfg(feature = "oob")]
mod job;
#[cfg(feature = "socket")]
mod transports;

#[cfg(feature = "cache")]
pub use ferrow_cache as cache;
pub use ferrow_core::*;
#[cfg(feature = "fabric")]
pub use ferrow_fabric as fabric;
#[cfg(feature = "oob")]
pub use ferrow_oob as oob;
#[cfg(feature = "runtime")]
pub use ferrow_runtime as runtime;
#[cfg(feature = "socket")]
pub use ferrow_socket as socket;
#[cfg(feature = "oob")]
pub use job::{Job, JobError};
#[cfg(feature = "socket")]
pub use transports::Transports;

/// Runs the README's example as a test.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rma.md")]
struct RmaPage;
