//! Safe wrappers over the Linux calls that Ferrow's other crates need.
//!
//! ```
//! let bell = ferrow_os::Bell::new()?;
//! bell.ring();
//! assert!(bell.wait(None, None)?, "a ring is kept until somebody waits");
//! # Ok::<(), std::io::Error>(())
//! ```

mod bell;
mod clock;
mod credentials;
mod directory;
mod fork;
mod inherited;
mod memory;
mod reap;
mod resolver;
mod signals;
mod spawn;
mod spawner;
mod stream;
mod wait_set;

pub use bell::{Bell, wait_readable};
pub use clock::{Clock, coarse_tick};
pub use credentials::{own_groups, peer_groups};
pub use directory::{default_directory, ensure_private_directory, local_directory};
pub use fork::{CloseOnFork, Process};
pub use inherited::inherited_socket;
pub use memory::proportional_memory;
pub use reap::{Reaped, reap};
pub use resolver::{Answer, Lookup, Resolver, system_lookup};
pub use signals::keeping_signal_handlers;
pub use spawn::die_with_parent;
pub use spawner::Spawner;
pub use stream::{Received, receive, send};
pub use wait_set::{Interest, WaitSet};
