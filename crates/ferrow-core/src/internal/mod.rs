//! The mechanisms that Ferrow's own crates share. They may change in any release.

mod connections;
mod copy;
mod forward;
mod pool;
mod timers;

pub use self::connections::Connections;
pub use self::copy::{append, copy, copy_step};
pub use self::pool::BufferPool;
pub use self::timers::{Timers, after, earliest};
