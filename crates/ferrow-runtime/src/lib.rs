//! Blocking, timed and async handles over any [`Transport`](ferrow_core::Transport), and a
//! [`Router`] that makes one transport of several.
//!
//! ```
//! use ferrow_core::ConnectOptions;
//! use ferrow_runtime::Endpoint;
//! use ferrow_socket::SocketTransport;
//!
//! let server = Endpoint::new(Box::new(SocketTransport::new()?))?;
//! let address = server.listen(&"tcp://127.0.0.1:0".parse()?)?;
//! server.accept_all()?;
//!
//! let client = Endpoint::new(Box::new(SocketTransport::new()?))?;
//! let connection = client.connect(&address, &ConnectOptions::default())?;
//! connection.send("ping")?;
//!
//! let (caller, message) = server.recv()?;
//! caller.send_owned(&message)?;
//! assert_eq!(connection.recv()?.payload(), "ping");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Who drives the transport
//!
//! Waking a thread costs more than a round trip over loopback, so a caller that has to wait polls
//! the transport itself. One caller does so at a time, and wakes the others. The network thread
//! polls when nobody else does: it keeps heartbeats going while the program computes, writes
//! sends that were held for coalescing, and wakes async tasks, on any executor.
//!
//! # Fork
//!
//! In a forked child every call on an inherited handle returns [`Error::Forked`], and dropping
//! one does nothing to the parent. Make a new [`Endpoint`] there.

#![forbid(unsafe_code)]

mod connection;
mod endpoint;
mod error;
mod mailbox;
mod network_thread;
mod request;
mod rma;
mod router;
mod shared;
mod sleeper;
mod state;
mod waiting;

pub use connection::Connection;
pub use endpoint::{Endpoint, EndpointBuilder};
pub use error::Error;
pub use request::Request;
pub use rma::Completion;
pub use router::{Path, Paths, Route, Router};
pub use sleeper::Sleeper;
