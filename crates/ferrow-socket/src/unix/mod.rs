//! `unix://` sockets, which also set up `shm://` streams.

mod credentials;
mod file;

pub(crate) use self::credentials::{explain_denial, is_same_user, origin, peer_user, shared_group};
pub(crate) use self::file::{SocketFile, connect, listen, needs_restoring};
