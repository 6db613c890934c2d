//! `unix://` sockets, which also set up `shm://` streams.

mod credentials;
mod file;

pub(crate) use self::credentials::{explain_denial, is_same_user, origin, shared_group};
pub(crate) use self::file::{SocketFile, connect, listen, needs_restoring};
