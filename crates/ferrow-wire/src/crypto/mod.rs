//! All of the cryptography, which is that of the Noise Protocol Framework, revision 34, with X25519,
//! AES-256-GCM and SHA-256.

mod cipher;
mod key_pair;
mod noise;

pub(crate) use self::cipher::{
    Altered, Cipher, Ciphers, MAX_RECORD_BYTES, RECORD_HEADER_BYTES, RECORD_OVERHEAD_BYTES,
    sealed_bytes,
};
pub use self::key_pair::KeyPair;
pub(crate) use self::noise::{KeyExchange, NOISE_OVERHEAD_BYTES};
