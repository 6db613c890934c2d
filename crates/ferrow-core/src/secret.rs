use std::fmt;
use std::sync::Arc;

use crate::error::Error;

/// A secret that both sides of a connection prove to each other, without sending it.
#[derive(Clone)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    /// Takes `text` without the white space and byte-order mark that editors and shells put
    /// around it, so a file and a variable that show the same secret are the same secret.
    ///
    /// # Errors
    /// [`Error::Limit`] when nothing is left.
    pub fn new(text: impl AsRef<[u8]>) -> Result<Self, Error> {
        let text = text.as_ref();
        match text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii() {
            [] => Err(Error::Limit("the shared secret is empty".into())),
            bytes => Ok(Self(bytes.into())),
        }
    }

    /// The secret itself, for a transport to derive its key from.
    pub fn expose(&self) -> &[u8] {
        &self.0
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
        assert_eq!(Secret::new("\u{feff}open sesame\r\n").unwrap().expose(), b"open sesame");
        assert!(Secret::new(" \n").is_err());
    }
}
