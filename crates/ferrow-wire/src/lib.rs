//! Ferrow's protocol, with no I/O and no clock.
//!
//! A [`Link`] turns messages into bytes and back, and survives the loss of the stream that
//! carries them:
//!
//! ```
//! use ferrow_core::{Class, ConnectionId, Event};
//! use ferrow_wire::{Context, Link, Settings};
//!
//! let mut context = Context::new(std::time::Instant::now());
//! let [mut left, mut right] = [1, 2].map(|id| {
//!     Link::new(ConnectionId::from_raw(id), Class::ReliableOrdered, &Settings::default())
//! });
//! left.attach(&context);
//! right.attach(&context);
//! left.send(&mut context, "hello".into(), None)?;
//!
//! let data = left.poll_output(&mut context).unwrap();
//! right.handle_input(&mut context, data)?;
//!
//! assert!(matches!(&context.events[..], [Event::Message { message, .. }] if message.payload() == "hello"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`StreamTransport`] adds the handshake, encryption, reconnection and peers by name, and is a whole
//! [`Transport`](ferrow_core::Transport) over any [`Network`] of byte streams. A network whose
//! paths keep packets in order and never resume can offer a [`PacketChannel`] beside each stream.
//!
//! Addresses, messages and events are those of `ferrow-core`, so depend on that crate too.

#![forbid(unsafe_code)]

mod crypto;
mod endpoint;
mod entropy;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod link;
mod network;
mod rma;
mod settings;

pub use crypto::KeyPair;
pub use endpoint::StreamTransport;
pub use frame::LinkError;
pub use link::{Context, Link};
pub use network::{
    DirectAccess, DirectRequestId, Network, Origin, Packet, PacketChannel, ReadBuffers, Receipt,
    RemoteKey, StreamEvent, StreamId, listen_on_first,
};
pub use settings::Settings;
