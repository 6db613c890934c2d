//! What is known of a cache on disk, apart from its rows.

use bincode::de::Decoder;
use bincode::error::DecodeError;

use crate::protocol::{Decode, Encode, Share};
use crate::{CacheOptions, CacheState, Key, Layout, Schema};

#[derive(Clone, Debug, Encode)]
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
    /// A record may end before this.
    pub(crate) share: Option<Share>,
}

impl Decode<()> for Manifest {
    fn decode<D: Decoder<Context = ()>>(decoder: &mut D) -> Result<Self, DecodeError> {
        let (generation, key, options, state, common, schema, loaded_rows) =
            Decode::decode(decoder)?;
        let share = match Decode::decode(decoder) {
            Err(DecodeError::UnexpectedEnd { .. }) => None,
            share => share?,
        };
        Ok(Self { generation, key, options, state, common, schema, loaded_rows, share })
    }
}
