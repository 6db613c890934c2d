//! What a daemon and its processes share: names, control messages, limits and errors.

mod control;
mod error;
mod job;
mod outbox;
mod session;
pub(crate) mod values;

pub(crate) use self::control::*;
pub use self::error::Error;
pub use self::job::{JobId, MAX_RANKS, PeerState, Role};
pub(crate) use self::job::{JobInfo, out_of_range, random_bytes};
pub(crate) use self::outbox::Outbox;
pub use self::session::Session;
pub(crate) use self::session::{DIRECTORY_VARIABLE, RANK_VARIABLE};
