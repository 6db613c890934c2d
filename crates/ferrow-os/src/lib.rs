//! Safe wrappers over the Linux calls that Ferrow's other crates need.
//!
//! Two of them serve anybody who writes a transport, which has to leave its parent's connections
//! alone in a forked child:
//!
//! ```
//! use ferrow_os::{CloseOnFork, Process};
//!
//! let owner = Process::current();
//! let listener = CloseOnFork::new(std::net::TcpListener::bind("127.0.0.1:0")?);
//! if owner.is_current() {
//!     println!("listening at {}", listener.local_addr()?);
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! The rest is hidden, and may change in any release.

mod bell;
mod clock;
mod credentials;
mod directory;
mod fork;
mod fork_delay;
mod inherited;
mod memory;
mod reap;
mod resolver;
mod signals;
mod spawn;
mod spawner;
mod stream;
mod wait_set;

pub use fork::{CloseOnFork, Process};
#[doc(hidden)]
pub use {
    bell::{Bell, wait_readable},
    clock::{Clock, coarse_tick},
    credentials::{own_groups, peer_groups},
    directory::{default_directory, ensure_private_directory, local_directory},
    fork_delay::ForkDelay,
    inherited::inherited_socket,
    memory::proportional_memory,
    reap::{Reaped, reap},
    resolver::{Answer, Lookup, Resolver, system_lookup},
    signals::keeping_signal_handlers,
    spawn::die_with_parent,
    spawner::Spawner,
    stream::{Received, receive, send},
    wait_set::{Interest, WaitSet},
};
