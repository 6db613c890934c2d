//! The public types as they travel and are stored. Their order here is the format.

use std::time::{Duration, UNIX_EPOCH};

use bincode::de::Decoder;
use bincode::enc::Encoder;
use bincode::error::{DecodeError, EncodeError};

use super::codec::settings;
use super::{Decode, Encode, encode};
use crate::model::{
    CacheInfo, CacheOptions, CacheState, Cookie, Decline, DiskInfo, ElementType, Field, Key,
    Layout, Schema, ServerInfo, SessionInfo, Stored,
};

macro_rules! codec {
    ($type:ident, |$value:ident, $encoder:ident| $encode:expr, |$decoder:ident| $decode:expr) => {
        impl Encode for $type {
            fn encode<E: Encoder>(&self, $encoder: &mut E) -> Result<(), EncodeError> {
                let $value = self;
                $encode
            }
        }

        impl<C> Decode<C> for $type {
            fn decode<D: Decoder<Context = C>>($decoder: &mut D) -> Result<Self, DecodeError> {
                $decode
            }
        }

        impl<'de, C> bincode::BorrowDecode<'de, C> for $type {
            fn borrow_decode<D: Decoder<Context = C>>(
                decoder: &mut D,
            ) -> Result<Self, DecodeError> {
                Decode::decode(decoder)
            }
        }
    };
}

/// The fields in turn, and then any value of type `$rest`, which is written empty and passed over.
macro_rules! fields {
    ($type:ident { $($field:tt)* }) => {
        fields!($type { $($field)* } ());
    };
    ($type:ident { $($field:tt)* } $rest:ty) => {
        codec!(
            $type,
            |value, encoder| {
                $(Encode::encode(&value.$field, encoder)?;)*
                <$rest>::default().encode(encoder)
            },
            |decoder| {
                let value = Self { $($field: Decode::decode(decoder)?),* };
                <$rest>::decode(decoder).map(|_| value)
            }
        );
    };
}

/// The fields in turn, and then an [`Extension`] that starts with the usage.
macro_rules! cache_fields {
    ($($field:ident)*) => {
        codec!(
            CacheInfo,
            |info, encoder| {
                $(Encode::encode(&info.$field, encoder)?;)*
                encode(&info.usage).encode(encoder)
            },
            |decoder| {
                let info = Self {
                    $($field: Decode::decode(decoder)?,)*
                    usage: bincode::decode_from_slice(&Extension::decode(decoder)?, settings())?.0,
                    last_used: UNIX_EPOCH,
                    program: String::new(),
                    total_rows: None,
                    time_saved: Duration::ZERO,
                };
                Ok(info.with_usage_shown())
            }
        );
    };
}

/// The code, and then the variant's field if it has one.
macro_rules! variants {
    ($type:ident { $($code:literal $variant:ident $(($field:ident))?,)* }) => {
        codec!(
            $type,
            |value, encoder| match value {
                $(Self::$variant $(($field))? => ($code as u32, $($field)?).encode(encoder),)*
            },
            |decoder| match u32::decode(decoder)? {
                $($code => {
                    $(let $field = Decode::decode(decoder)?;)?
                    Ok(Self::$variant $(($field))?)
                })*
                _ => Err(DecodeError::Other("no such code")),
            }
        );
    };
}

/// Where a later release puts the fields that it adds to a report.
type Extension = Vec<u8>;

fields!(Key { session name fingerprint });
fields!(CacheOptions { memory_limit spill recomputable });
fields!(Cookie { 0 });
fields!(Field { name element shape });
fields!(Schema { fields });
fields!(Stored { added present declined reason });
fields!(SessionInfo { name caches } Extension);
fields!(DiskInfo { directory budget_bytes used_bytes failures } Extension);
fields!(ServerInfo {
    identity run pid version uptime memory_budget_bytes memory_used_bytes disk caches clients
    workers numa_nodes preferred_cpus user
} Extension);
cache_fields!(
    key generation state spills recomputable memory_limit_bytes rows rows_by_numa_node data_bytes
    memory_bytes disk_bytes id_bounds layout uniform clients hits misses declined_rows damaged_rows
    options share has_schema creator
);

variants!(CacheState {
    0 Loading,
    1 Ready,
    2 Writable,
    3 ReadOnly,
});
variants!(Decline {
    0 MemoryBudget(bytes),
    1 CacheLimit(bytes),
    2 LowHeadroom,
    3 DiskBudget(bytes),
    4 DiskFailed(cause),
    5 Descriptors(count),
    6 System(cause),
    7 WritingOff,
    8 OwnerAway,
});

codec!(Layout, |layout, encoder| layout.encoded().encode(encoder), |decoder| {
    let encoded: Vec<u8> = Decode::decode(decoder)?;
    Self::decode(&encoded).map_err(|error| DecodeError::OtherString(error.to_string()))
});
codec!(ElementType, |element, encoder| Self::encode(*element).encode(encoder), |decoder| {
    Self::decode(Decode::decode(decoder)?).ok_or(DecodeError::Other("no such element type"))
});
