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

mod cgroup;
mod clock;
mod credentials;
mod directory;
mod duplicate;
mod exit;
mod fork;
mod inherited_socket;
mod library;
mod memory;
mod notifier;
mod numa;
mod parent_death;
mod reap;
mod resolver;
mod shared_server;
mod signals;
mod spawner;
mod stream;
mod tcp;
mod terminal;

pub use cgroup::{MemoryLimits, memory_limit};
pub use clock::{Clock, coarse_tick};
pub use credentials::{listening_process, own_groups, peer_groups};
pub use directory::{default_directory, ensure_private_directory, local_directory};
pub use duplicate::duplicate;
pub use exit::finish_before_exit;
pub use fork::{CloseOnFork, ForkDelay, ForkWatch, Process};
pub use inherited_socket::inherited_socket;
pub use library::SharedLibrary;
pub use memory::proportional_memory;
pub use notifier::{Notifier, wait_readable};
pub use numa::{is_near, numa_nodes, pin_thread};
pub use parent_death::die_with_parent;
pub use reap::{Reaped, reap};
pub use resolver::{Answer, Lookup, Resolver, system_lookup};
pub use shared_server::{detach_as_shared_server, is_shared_server};
pub use signals::keeping_signal_handlers;
pub use spawner::Spawner;
pub use stream::{Received, receive, receive_into, send};
pub use tcp::{LISTEN_BACKLOG, accept, tcp_connect, tcp_listen};
pub use terminal::raw_terminal;
