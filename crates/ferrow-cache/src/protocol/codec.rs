//! Values as bytes, and back.

use bincode::config::{self, Config};
use bincode::de::Decoder;
use bincode::enc::Encoder;
use bincode::error::{DecodeError, EncodeError};

use super::{Decode, Encode, MAX_IDS};
use crate::{ElementType, Error, Layout};

const DECODE_LIMIT_BYTES: usize = 4 << 20;

fn settings() -> impl Config {
    config::standard().with_limit::<DECODE_LIMIT_BYTES>()
}

pub(crate) fn encode(value: &impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(value, settings()).expect("writing to a vector cannot fail")
}

pub(crate) fn decode<T: Decode<()>>(bytes: &[u8]) -> Result<T, Error> {
    match bincode::decode_from_slice(bytes, settings()) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Err(DecodeError::OtherString(problem)) => Err(Error::Invalid(problem)),
        _ => Err(Error::Protocol("a message is malformed, or from a newer version".into())),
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

impl Encode for Layout {
    fn encode<E: Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        self.encoded().encode(encoder)
    }
}

impl<Context> Decode<Context> for Layout {
    fn decode<D: Decoder<Context = Context>>(decoder: &mut D) -> Result<Self, DecodeError> {
        let encoded: Vec<u8> = Decode::decode(decoder)?;
        Self::decode(&encoded).map_err(|error| DecodeError::OtherString(error.to_string()))
    }
}

impl Encode for ElementType {
    fn encode<E: Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        Self::encode(*self).encode(encoder)
    }
}

impl<Context> Decode<Context> for ElementType {
    fn decode<D: Decoder<Context = Context>>(decoder: &mut D) -> Result<Self, DecodeError> {
        Self::decode(Decode::decode(decoder)?).ok_or(DecodeError::Other("no such element type"))
    }
}

bincode::impl_borrow_decode!(Layout);
bincode::impl_borrow_decode!(ElementType);
