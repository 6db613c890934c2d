//! Values as bytes, and back.

use bincode::config::{self, Config};
use bincode::error::DecodeError;

use super::{Decode, Encode, MAX_IDS, Refusal, Request};
use crate::model::Error;

const DECODE_LIMIT_BYTES: usize = 4 << 20;

pub(super) fn settings() -> impl Config {
    config::standard().with_limit::<DECODE_LIMIT_BYTES>()
}

pub(crate) fn encode(value: &impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(value, settings()).expect("writing to a vector cannot fail")
}

pub(crate) fn decode<T: Decode<()>>(bytes: &[u8]) -> Result<T, Error> {
    decode_whole(bytes).map_err(explain)
}

/// Tells a request of a later release from one that is malformed.
pub(crate) fn decode_request(bytes: &[u8]) -> Result<Request, Refusal> {
    decode_whole(bytes).map_err(|error| match error {
        DecodeError::UnexpectedVariant {
            type_name: "Request" | "Operation" | "Target", ..
        } => Refusal::Unsupported,
        error => explain(error).into(),
    })
}

fn decode_whole<T: Decode<()>>(bytes: &[u8]) -> Result<T, DecodeError> {
    let (value, used) = bincode::decode_from_slice(bytes, settings())?;
    if used == bytes.len() { Ok(value) } else { Err(DecodeError::Other("bytes are left over")) }
}

fn explain(error: DecodeError) -> Error {
    match error {
        DecodeError::OtherString(problem) => Error::Invalid(problem),
        _ => Error::Protocol("a message is malformed".into()),
    }
}

pub(crate) fn pack_ids(ids: &[u64]) -> Vec<u8> {
    ids.iter().map(|id| id.to_le_bytes()).collect::<Vec<_>>().into_flattened()
}

pub(crate) fn unpack_ids(payload: &[u8]) -> Result<Vec<u64>, Error> {
    match payload.as_chunks() {
        (ids, []) if ids.len() <= MAX_IDS => {
            Ok(ids.iter().copied().map(u64::from_le_bytes).collect())
        }
        _ => Err(Error::Invalid(format!("a request takes up to {MAX_IDS} whole ids"))),
    }
}
