//! What a server reports.

use std::fmt;

use crate::Layout;

/// Whether a cache can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheState {
    /// A [`Loader`](crate::Loader) is filling it. It cannot be opened, and it goes if that fails.
    Loading,
    /// It is whole.
    Ready,
}

impl fmt::Display for CacheState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Loading => "loading",
            Self::Ready => "ready",
        })
    }
}

/// One cache, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheInfo {
    /// Its name.
    pub name: String,
    /// Tells this creation of the cache from any other with the same name.
    pub generation: u64,
    /// Whether it can be read.
    pub state: CacheState,
    /// How many rows it holds.
    pub rows: u64,
    /// The sum of their sizes.
    pub data_bytes: u64,
    /// What it counts against the budget, with its index.
    pub memory_bytes: u64,
    /// The layout of its first row.
    pub layout: Option<Layout>,
    /// Whether every row has that layout.
    pub uniform: bool,
}

/// A server, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerInfo {
    /// The most shared memory that it will hold.
    pub budget_bytes: u64,
    /// What it holds, with dropped caches that local clients still have open.
    pub used_bytes: u64,
    /// How many caches it has.
    pub caches: u64,
    /// How many clients are connected, with the one that asks.
    pub clients: u64,
}
