//! The generations of a pool's caches, and the scopes in which they are dropped.

use std::time::{SystemTime, UNIX_EPOCH};

use twox_hash::XxHash3_64;

use super::{Decode, Encode, encode};
use crate::model::Key;

/// The most servers in a pool.
pub(crate) const MAX_MEMBERS: usize = 1024;
/// No generation is larger, so each is exact in JSON and has a successor.
pub(crate) const LAST_GENERATION: u64 = (1 << 53) - 1;

/// Generations follow the time in microseconds, wherever nothing says that they must be later.
pub(crate) fn generation_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

/// Stands for the caches that one drop is about: those of a session, of a name, or of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct Scope(pub(crate) u64);

impl Scope {
    pub(crate) fn session(name: &str) -> Self {
        Self::key(&Key::new("").in_session(name))
    }

    /// Without a fingerprint it covers every cache of the name.
    pub(crate) fn key(key: &Key) -> Self {
        Self(XxHash3_64::oneshot(&encode(key)))
    }

    /// Every scope that the cache `key` lies in. A companion lies in those of its owner too.
    pub(crate) fn around(key: &Key) -> [Self; 4] {
        let owner = key.owner();
        let name = Key::new(owner.name()).in_session(owner.session());
        [Self::session(owner.session()), Self::key(&name), Self::key(&owner), Self::key(key)]
    }
}
