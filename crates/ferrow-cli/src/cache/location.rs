//! Where the server is, and which of its caches is meant.

use std::env;

use anyhow::{Context, Result};
use ferrow::Address;
use ferrow::cache::{Client, DEFAULT_SESSION, Key, local_address};

use crate::failure::with_help;
use crate::secret::{self, SecretFlags};

#[derive(clap::Args)]
pub(crate) struct ServerFlags {
    /// The server, as tcp://HOST:PORT or unix:///PATH [default: FERROW_SERVER, or the local one]
    #[arg(long, value_name = "ADDR")]
    server: Option<Address>,
    #[command(flatten)]
    secret: SecretFlags,
}

impl ServerFlags {
    pub(super) fn address(&self) -> Result<Address> {
        Ok(match (&self.server, env::var_os("FERROW_SERVER")) {
            (Some(address), _) => address.clone(),
            (None, Some(text)) if !text.is_empty() => {
                text.to_string_lossy().parse().context("cannot use FERROW_SERVER")?
            }
            (None, _) => local_address()?,
        })
    }

    pub(super) fn connect(&self) -> Result<Client> {
        let (address, secret) = (self.address()?, self.secret.read()?);
        if address.path().is_none() && secret.is_none() {
            let problem = format!("cannot connect to {address} without the server's secret");
            return Err(with_help(problem, "give it with --secret-file, or in FERROW_SECRET"));
        }
        Ok(Client::connect(secret::transports(secret), &address)?)
    }
}

#[derive(clap::Args)]
pub(super) struct KeyFlags {
    /// The cache
    name: String,
    /// The session that it is in
    #[arg(long, value_name = "NAME", default_value = DEFAULT_SESSION)]
    session: String,
    /// Which pipeline's rows, of the caches with this name
    #[arg(long, value_name = "TEXT")]
    fingerprint: Option<String>,
}

impl KeyFlags {
    pub(super) fn key(&self) -> Key {
        let key = Key::new(&self.name).in_session(&self.session);
        self.fingerprint.iter().fold(key, Key::with_fingerprint)
    }
}
