//! Where the server is.

use std::env;

use anyhow::{Context, Result};
use ferrow::Address;
use ferrow::cache::Client;

use crate::failure::with_help;
use crate::secret::{self, SecretFlags};

#[derive(clap::Args)]
pub(super) struct ServerFlags {
    /// The server, as tcp://HOST:PORT or unix:///PATH [default: FERROW_SERVER, or the local one]
    #[arg(long, value_name = "ADDR")]
    server: Option<Address>,
    #[command(flatten)]
    secret: SecretFlags,
}

impl ServerFlags {
    pub(super) fn connect(&self) -> Result<Client> {
        let address = match (&self.server, env::var_os("FERROW_SERVER")) {
            (Some(address), _) => address.clone(),
            (None, Some(text)) if !text.is_empty() => {
                text.to_string_lossy().parse().context("cannot use FERROW_SERVER")?
            }
            (None, _) => local_address()?,
        };
        let secret = self.secret.read()?;
        if address.path().is_none() && secret.is_none() {
            let problem = format!("cannot connect to {address} without the server's secret");
            return Err(with_help(problem, "give it with --secret-file, or in FERROW_SECRET"));
        }
        Ok(Client::connect(secret::transports(secret), &address)?)
    }
}

/// The local server's socket, in a directory where no other user can put one.
pub(super) fn local_address() -> Result<Address> {
    Ok(Address::unix(crate::directory::private()?.join("cache.sock")))
}
