//! The shared secret, from a file or the environment. Never from an argument, which `ps` shows.

use std::env;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ferrow::socket::plaintext_from_environment;
use ferrow::{Secret, Transports};

const MAX_FILE_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
pub(crate) struct SecretFlags {
    /// A file that holds the shared secret [default: the secret in FERROW_SECRET]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Prove the secret but do not encrypt, on a trusted network. Both sides must say so
    /// [default: FERROW_PLAINTEXT]
    #[arg(long)]
    plaintext: bool,
}

impl SecretFlags {
    /// The secret, if one was given. Call it once: the file may be a pipe.
    pub(crate) fn read(&self) -> Result<Option<Secret>> {
        let secret = match (&self.secret_file, env::var_os("FERROW_SECRET")) {
            (Some(path), _) => {
                read_file(path).context(format!("cannot use the secret file {path:?}"))
            }
            (None, Some(text)) if !text.is_empty() => {
                Secret::new(text.as_bytes()).context("cannot use FERROW_SECRET")
            }
            (None, _) => return Ok(None),
        };
        secret.map(Some)
    }

    /// Transports that prove `secret`, if there is one.
    pub(crate) fn transports(&self, secret: Option<Secret>) -> Result<Transports> {
        let plain = Transports::new().plaintext(self.plaintext || plaintext_from_environment()?);
        Ok(secret.into_iter().fold(plain, Transports::secret))
    }
}

/// The text of one that nobody can guess.
pub(crate) fn random_text() -> Result<String> {
    Ok(String::from_utf8(Secret::random()?.expose().into())?)
}

fn read_file(path: &Path) -> Result<Secret> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is over 64 KiB, so it is probably not a secret"
    );
    // PowerShell and Notepad may save text as UTF-16. A secret that is not text stays as it is.
    let (text, _, is_binary) = encoding_rs::UTF_8.decode(&bytes);
    Ok(Secret::new(if is_binary { &bytes } else { text.as_bytes() })?)
}
