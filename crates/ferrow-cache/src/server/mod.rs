//! The server. One thread owns the transport and gives clients turns. Whatever takes more than a
//! short copy, or may wait, is a job for a worker.
//!
//! ```text
//! network thread   transport ─▶ Peer ─▶ Dispatcher ─▶ Store: look-ups, claims, short puts
//!                                ▲          │
//!                                └─ replies ▼ jobs, on bounded queues
//! workers                                 Store: other puts, the disk, page faults ahead of need
//! metrics thread   HTTP ─▶ Store
//! ```

mod builder;
mod event_loop;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod http;
mod metrics;
mod net;
mod ops;
mod peer;

pub use self::builder::ServerBuilder;
pub use self::event_loop::Server;
pub use self::net::StopHandle;
