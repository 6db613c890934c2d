use std::fmt;
use std::sync::Arc;

use argon2::{Algorithm, Argon2, Params, Version};

use crate::error::Error;

/// A secret that is this and 64 hexadecimal digits is a key already.
const KEY_PREFIX: &str = "ferrow-key-";
/// The two sides have exchanged nothing yet when they need the key, so the salt cannot vary.
const SALT: &[u8] = b"ferrow secret 2";
/// 19 MiB and two passes. Every process that is given a typed secret pays this once.
const COST: Result<Params, argon2::Error> = Params::new(19 << 10, 2, 1, None);

/// A secret that both sides of a connection share. It decides who may connect, and the keys that
/// encrypt the connection depend on it.
#[derive(Clone)]
pub struct Secret {
    text: Arc<[u8]>,
    key: [u8; 32],
}

impl Secret {
    /// Takes `text` without the white space and byte-order mark that editors and shells put
    /// around it, so a file and a variable that show the same secret are the same secret.
    ///
    /// Unless [`random`](Self::random) made the text, this takes some tens of milliseconds, as each
    /// guess at it then does. Clone a secret rather than making it again.
    ///
    /// # Errors
    /// [`Error::Limit`] when nothing is left, or memory has run out.
    pub fn new(text: impl AsRef<[u8]>) -> Result<Self, Error> {
        let text = text.as_ref();
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        if text.is_empty() {
            return Err(Error::Limit("the shared secret is empty".into()));
        }
        let mut key = [0; 32];
        let digits = text.strip_prefix(KEY_PREFIX.as_bytes()).unwrap_or_default();
        if hex::decode_to_slice(digits, &mut key).is_err() {
            COST.map(|cost| Argon2::new(Algorithm::Argon2id, Version::V0x13, cost))
                .and_then(|argon2| argon2.hash_password_into(text, SALT, &mut key))
                .map_err(|why| Error::Limit(format!("cannot make a key of the secret: {why}")))?;
        }
        Ok(Self { text: text.into(), key })
    }

    /// A new secret that nobody can guess. Its [text](Self::expose) is one word of ASCII.
    ///
    /// # Errors
    /// When the system gives no random bytes.
    pub fn random() -> Result<Self, Error> {
        let mut key = [0; 32];
        getrandom::fill(&mut key).map_err(|cause| Error::io("get random bytes", cause.into()))?;
        Ok(Self::from_key(key))
    }

    /// The secret that has this [`key`](Self::key).
    pub fn from_key(key: [u8; 32]) -> Self {
        Self { text: format!("{KEY_PREFIX}{}", hex::encode(key)).into_bytes().into(), key }
    }

    /// The secret itself, from which [`new`](Self::new) makes it again.
    pub fn expose(&self) -> &[u8] {
        &self.text
    }

    /// The key that a transport uses in its place.
    pub fn key(&self) -> &[u8; 32] {
        &self.key
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_saved_by_an_editor_equals_the_typed_one() {
        let saved = Secret::new("\u{feff}open sesame\r\n").unwrap();
        assert_eq!(saved.expose(), b"open sesame");
        assert!(Secret::new(" \n").is_err());
        // As the reference implementation of Argon2 computes it.
        assert_eq!(
            hex::encode(saved.key()),
            "5fb0cc7945adb97ef75639cac8c2515deae1452cf86545e3d8e4a241cd1476fe"
        );
    }

    #[test]
    fn a_random_secret_is_its_own_key_and_one_that_only_looks_so_is_stretched() {
        let [secret, other] = [(); 2].map(|()| Secret::random().unwrap());
        assert_ne!(secret.key(), other.key());
        assert_eq!(Secret::new([secret.expose(), b"\n"].concat()).unwrap().key(), secret.key());
        let cut = Secret::new(&secret.expose()[..secret.expose().len() - 2]).unwrap();
        assert_ne!(cut.key()[..31], secret.key()[..31]);
    }
}
