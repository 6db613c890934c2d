//! Passing a secret through a channel that others can read.

use std::fmt;

use ferrow_core::{Error, Secret};
use snow::{Builder, Keypair};

use super::noise::{NOISE_OVERHEAD_BYTES, SUPPORTED, builder};

/// Noise's pattern of a single message, to a recipient whose public key is known.
const PATTERN: &str = "N";
const SEALED_BYTES: usize = 32 + NOISE_OVERHEAD_BYTES;

/// Receives secrets through a channel that others can read, such as a launcher's. It is no defence
/// against someone who can also alter that channel, and so put a key of their own in.
///
/// ```
/// use ferrow_core::Secret;
/// use ferrow_wire::KeyPair;
///
/// let (recipient, secret) = (KeyPair::of(&Secret::random()?), Secret::new("open sesame")?);
/// let sealed = KeyPair::seal(&secret, &recipient.public_key())?;
/// assert_eq!(recipient.open(&sealed)?.key(), secret.key());
/// assert!(KeyPair::of(&Secret::random()?).open(&sealed).is_err());
/// # Ok::<(), ferrow_core::Error>(())
/// ```
pub struct KeyPair(Keypair);

fn unusable(what: &str) -> Error {
    Error::io("pass a secret on", std::io::Error::other(format!("{what} is not valid")))
}

impl KeyPair {
    /// The pair that everyone who has `secret` has.
    pub fn of(secret: &Secret) -> Self {
        let seed = blake3::derive_key("ferrow key pair 1", secret.key());
        Self(builder(PATTERN, seed).generate_keypair().expect(SUPPORTED))
    }

    /// What senders need: 64 hexadecimal digits, which anyone may see.
    pub fn public_key(&self) -> String {
        hex::encode(&self.0.public)
    }

    /// 160 hexadecimal digits, from which only the owner of `public_key` gets `secret`.
    ///
    /// # Errors
    /// When that is no public key, or the system gives no random bytes.
    pub fn seal(secret: &Secret, public_key: &str) -> Result<String, Error> {
        let (mut key, mut sealed) = ([0; 32], [0; SEALED_BYTES]);
        hex::decode_to_slice(public_key, &mut key).map_err(|_| unusable("the public key"))?;
        builder(PATTERN, *Secret::random()?.key())
            .remote_public_key(&key)
            .and_then(Builder::build_initiator)
            .and_then(|mut sender| sender.write_message(secret.key(), &mut sealed))
            .map_err(|_| unusable("the public key"))?;
        Ok(hex::encode(sealed))
    }

    /// A secret with the key of the one that was sealed, and so as good as that one.
    ///
    /// # Errors
    /// When `sealed` is for another key, or was altered.
    pub fn open(&self, sealed: &str) -> Result<Secret, Error> {
        let (mut message, mut key) = ([0; SEALED_BYTES], [0; 32]);
        hex::decode_to_slice(sealed, &mut message).map_err(|_| unusable("the sealed secret"))?;
        // A recipient draws no key, so it needs no seed.
        builder(PATTERN, [0; 32])
            .local_private_key(&self.0.private)
            .and_then(Builder::build_responder)
            .and_then(|mut recipient| recipient.read_message(&message, &mut key))
            .map_err(|_| unusable("the sealed secret"))?;
        Ok(Secret::from_key(key))
    }
}

impl fmt::Debug for KeyPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeyPair").field(&self.public_key()).finish()
    }
}
