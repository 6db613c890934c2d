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
//! A caller that has to wait polls the transport itself; [`driver`] says how.
//!
//! # Fork
//!
//! In a forked child every call on an inherited handle returns [`Error::Forked`], and dropping
//! one does nothing to the parent. Make a new [`Endpoint`] there.

#![forbid(unsafe_code)]

pub mod driver;
mod handles;
mod router;

pub use driver::Sleeper;
pub use ferrow_core::Error;
pub use handles::{
    Call, CallError, Completion, Connection, Endpoint, EndpointBuilder, Incoming, PendingCall,
    Publisher, Redial, Request, Sample, Subscriber, Subscription,
};
pub use router::{Path, Paths, Route, Router};
