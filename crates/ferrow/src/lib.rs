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
//! The traits and their vocabulary are always here. Each feature adds the module of its name, and
//! all are on by default. Every one brings `socket`, so each has `Transports` and works alone.
//!
//! | Feature | Adds |
//! |---|---|
//! | `socket` | `Transports`, for `tcp://`, `unix://` and `shm://` addresses, to be polled |
//! | `runtime` | `Endpoint` and `Connection`, the blocking and async handles, and `Router` |
//! | `fabric` | `ofi+PROVIDER://` addresses, and the completion reactor |
//! | `oob` | `Job`, and the module `job` with the launcher. It brings `runtime` |
//! | `cache` | The cache's server and client |

#![forbid(unsafe_code)]

#[cfg(feature = "socket")]
mod transports;

#[cfg(feature = "cache")]
pub use ferrow_cache as cache;
pub use ferrow_core::{
    Access, Address, AddressError, Bytes, Class, ConnectOptions, ConnectionId, Counters, Direction,
    EndReason, Error, Event, Loan, Message, MessageRef, Number, Outcome, Outcomes, Outgoing,
    PeerInfo, Region, RegionHandle, Rma, RmaError, Secret, SendError, Token, Transfer, Transport,
    TransportFactory, Wait, forward_transport, text,
};
#[cfg(feature = "fabric")]
pub use ferrow_fabric as fabric;
#[cfg(feature = "oob")]
pub use ferrow_job::{self as job, Job, JobError};
#[cfg(feature = "oob")]
pub use ferrow_oob as oob;
#[cfg(feature = "runtime")]
pub use ferrow_runtime::{
    self as runtime, Call, CallError, Completion, Connection, Endpoint, EndpointBuilder, Incoming,
    PendingCall, Publisher, Redial, Request, Route, Router, Sample, Subscriber, Subscription,
};
#[cfg(feature = "socket")]
pub use ferrow_socket::{self as socket, Settings};
#[cfg(feature = "socket")]
pub use transports::Transports;
