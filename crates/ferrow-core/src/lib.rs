//! The [`Transport`] trait and its vocabulary. This crate does no I/O.
//!
//! An echo server, for any transport:
//!
//! ```
//! use ferrow_core::{Event, Transport};
//! use std::time::Duration;
//!
//! fn echo(transport: &mut dyn Transport, events: &mut Vec<Event>) {
//!     transport.poll(events);
//!     for event in events.drain(..) {
//!         match event {
//!             Event::Requested { connection, .. } => _ = transport.accept(connection),
//!             Event::Message { connection, message } => {
//!                 if transport.send_owned(connection, &message, None).is_err() {
//!                     _ = transport.close(connection, Duration::from_secs(1));
//!                 }
//!             }
//!             _ => {}
//!         }
//!     }
//! }
//! ```

#![forbid(unsafe_code)]

mod address;
mod connection;
mod error;
mod event;
mod loan;
mod message;
mod rma;
mod secret;
pub mod support;
pub mod text;
mod transport;

pub use address::{Address, AddressError};
pub use bytes::Bytes;
pub use connection::{Class, ConnectOptions, ConnectionId, Counters, PeerInfo};
pub use error::Error;
pub use event::{EndReason, Event, Outcome, Outcomes};
pub use loan::Loan;
pub use message::{Message, MessageRef, Outgoing, SendError, Token};
pub use rma::{Access, Direction, Number, Region, RegionHandle, Rma, RmaError, Transfer};
pub use secret::Secret;
pub use transport::{Transport, TransportFactory, Wait};
