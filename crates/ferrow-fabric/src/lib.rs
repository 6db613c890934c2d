//! A completion reactor, reliable messages and RMA on libfabric.
//!
//! A [`FabricBuilder`] makes a transport for addresses such as `ofi+verbs://HOST:PORT`. The
//! [`Reactor`] under it can also be used alone:
//!
//! ```
//! use ferrow_fabric::{Reactor, ReactorEvent};
//!
//! let mut reactor = Reactor::new()?;
//! let address = reactor.listen(&"ofi+tcp://127.0.0.1:0".parse()?)?;
//! let channel = reactor.connect(&address)?;
//!
//! let (mut is_open, mut received) = (false, None);
//! while received.is_none() {
//!     reactor.poll(|_, event| match event {
//!         ReactorEvent::Connected => is_open = true,
//!         ReactorEvent::Received { data, immediate, .. } => {
//!             received = Some((data.to_vec(), immediate));
//!         }
//!         _ => {}
//!     })?;
//!     if std::mem::take(&mut is_open) {
//!         reactor.send(channel, b"hello", 1, Some(7))?;
//!     }
//! }
//! assert_eq!(received, Some((b"hello".to_vec(), Some(7))));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(unsafe_code)]

mod backend;
mod cards;
mod channel;
mod group;
mod providers;
mod quirks;
#[allow(unsafe_code)]
mod raw;
mod reactor;
mod watch;

pub use backend::FabricBuilder;
pub use ferrow_wire::Settings;
pub use providers::{ProviderInfo, SCHEME_PREFIX, Survey, survey};
pub use reactor::{ChannelId, Data, Reactor, ReactorEvent};
