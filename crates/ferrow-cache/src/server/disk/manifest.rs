//! What is known of a cache on disk, apart from its rows.

use crate::protocol::{Decode, Encode, Share};
use crate::{CacheOptions, CacheState, Key, Layout, Schema};

#[derive(Clone, Debug, Encode, Decode)]
pub(crate) struct Manifest {
    pub(crate) generation: u64,
    pub(crate) key: Key,
    pub(crate) options: CacheOptions,
    /// A cache that is loading is not saved, so a crash leaves nothing of it.
    pub(crate) state: CacheState,
    /// The layout of rows without a preamble.
    pub(crate) common: Option<Layout>,
    pub(crate) schema: Option<Schema>,
    /// How many rows its load gave it.
    pub(crate) loaded_rows: u64,
    pub(crate) share: Option<Share>,
}
