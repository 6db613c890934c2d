//! What is known of a cache, apart from its rows. The order of all fields is part of format 1.

use bincode::{Decode, Encode};

use crate::model::{CacheOptions, CacheState, Key, Layout, Owner, Schema, Share};

#[derive(Clone, Debug, Encode, Decode)]
pub(crate) struct Manifest<S = Option<Share>> {
    pub(crate) generation: u64,
    pub(crate) key: Key,
    pub(crate) options: CacheOptions,
    /// A cache that is loading is not saved, so a crash leaves nothing of it.
    pub(crate) state: CacheState,
    /// The layout of rows without a preamble.
    pub(crate) common: Option<Layout>,
    pub(crate) schema: Option<Schema>,
    /// How many rows its load gave it, once that has finished.
    pub(crate) loaded_rows: u64,
    pub(crate) share: S,
}

impl<S> Manifest<S> {
    pub(super) fn convert<T: From<S>>(self) -> Manifest<T> {
        let Self { generation, key, options, state, common, schema, loaded_rows, share } = self;
        let share = share.into();
        Manifest { generation, key, options, state, common, schema, loaded_rows, share }
    }
}

/// A manifest's share on disk.
#[derive(Encode, Decode)]
pub(super) enum StoredShare {
    None,
    Equal { generation: u64, owners: Vec<u64>, rows: u64 },
    Weighted { generation: u64, owners: Vec<u64>, rows: u64, weights: Vec<Owner> },
}

impl From<Option<Share>> for StoredShare {
    fn from(share: Option<Share>) -> Self {
        let Some(Share { generation, owners, rows, weights }) = share else { return Self::None };
        match weights.is_empty() {
            true => Self::Equal { generation, owners, rows },
            false => Self::Weighted { generation, owners, rows, weights },
        }
    }
}

impl From<StoredShare> for Option<Share> {
    fn from(stored: StoredShare) -> Self {
        match stored {
            StoredShare::None => None,
            StoredShare::Equal { generation, owners, rows } => {
                Some(Share { generation, owners, rows, weights: Vec::new() })
            }
            StoredShare::Weighted { generation, owners, rows, weights } => {
                Some(Share { generation, owners, rows, weights })
            }
        }
    }
}
