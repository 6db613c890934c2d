//! Where the servers are, and which of its caches is meant.

use anyhow::Result;
use ferrow::cache::{Client, DEFAULT_SESSION, Error, Key, Missing, Servers};

use crate::failure::with_help;
use crate::output;
use crate::secret::SecretFlags;

#[derive(clap::Args)]
pub(crate) struct ServerFlags {
    /// The server, as in tcp://HOST:PORT or unix:///PATH, or a pool with commas between
    /// [default: FERROW_SERVER, or the local one]
    #[arg(long, value_name = "ADDR,...", value_parser = parse_servers)]
    server: Option<Servers>,
    #[command(flatten)]
    secret: SecretFlags,
}

impl ServerFlags {
    /// Warns of each member of a pool that is away.
    pub(super) fn connect(&self) -> Result<Client> {
        let client = self.connect_quietly()?;
        for error in client.members().into_iter().filter_map(|member| member.client.err()) {
            output::note(format_args!("warning: going on without a member of the pool: {error}"));
        }
        Ok(client)
    }

    pub(super) fn connect_quietly(&self) -> Result<Client> {
        let servers = self.server.clone().map_or_else(|| Servers::resolve(None), Ok)?;
        let secret = self.secret.read()?;
        if let Some(address) = servers.addresses().find(|address| address.path().is_none())
            && secret.is_none()
        {
            let problem = format!("cannot connect to {address} without the server's secret");
            return Err(with_help(problem, "give it with --secret-file, or in FERROW_SECRET"));
        }
        Ok(Client::connect(self.secret.transports(secret)?, servers)?)
    }
}

/// The servers from which something is to be dropped.
#[derive(clap::Args)]
pub(crate) struct DropFlags {
    /// Go on without the members of a pool that are away. Use it only if they are gone for good,
    /// since they keep their rows
    #[arg(long)]
    give_up_lost_members: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl DropFlags {
    pub(super) fn connect(&self) -> Result<Client> {
        match self.give_up_lost_members {
            true => Ok(self.server.connect()?.giving_up_lost_members()),
            false => self.server.connect_quietly(),
        }
    }
}

/// Fails unless the server has the session.
pub(super) fn check_session(client: &Client, session: &str) -> Result<(), Error> {
    let is_known = client.sessions()?.iter().any(|known| known.name == session);
    is_known.then_some(()).ok_or_else(|| Error::NotFound(Missing::Session(session.into())))
}

fn parse_servers(list: &str) -> Result<Servers, Error> {
    Servers::resolve(Some(list))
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
