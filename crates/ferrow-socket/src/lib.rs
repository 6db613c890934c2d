//! A [`Transport`](ferrow_core::Transport) for `tcp://`, `unix://` and `shm://` addresses.
//!
//! ```
//! use ferrow_core::{ConnectOptions, Event, Transport};
//! use ferrow_socket::SocketTransport;
//!
//! let mut transport = SocketTransport::new()?;
//! let address = transport.listen(&"tcp://127.0.0.1:0".parse()?)?;
//! let connection = transport.connect(&address, &ConnectOptions::default())?;
//! transport.send(connection, "hello".into(), None)?;
//!
//! let mut events = Vec::new();
//! 'received: loop {
//!     transport.wait(None)?;
//!     transport.poll(&mut events);
//!     for event in events.drain(..) {
//!         match event {
//!             Event::Requested { connection, .. } => transport.accept(connection)?,
//!             Event::Message { message, .. } if message.payload() == "hello" => break 'received,
//!             Event::Ended { reason, .. } => return Err(reason.into()),
//!             _ => {}
//!         }
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Addresses, messages and events are those of `ferrow-core`, so depend on that crate too.

#![forbid(unsafe_code)]

mod network;
mod poller;
mod shm;
mod tcp;
mod transport;
mod unix;

pub use ferrow_wire::{KeyPair, Settings};
pub use transport::{SocketBuilder, SocketTransport, plaintext_from_environment};
