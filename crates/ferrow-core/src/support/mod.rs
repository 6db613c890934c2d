//! Building blocks for writing a transport: a table of connections, timers, pooled buffers, a
//! polling schedule and fast copies. A program that only uses a transport needs none of them.

mod connections;
mod copy;
mod forward;
mod polling;
mod pool;
mod split_mix;
mod timers;

pub use self::connections::Connections;
pub use self::copy::{append, copy, copy_step};
pub use self::polling::{Activity, PollSchedule};
pub use self::pool::BufferPool;
pub use self::split_mix::split_mix;
pub use self::timers::{Timers, after, earliest};
