//! `ferrow cache session`.

use anyhow::Result;
use ferrow::cache::SessionInfo;
use serde_json::{Value, json};

use super::location::{DropFlags, ServerFlags};
use crate::output;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Create a session, and print its name
    Create {
        /// Its name [default: a random one]
        name: Option<String>,
        #[command(flatten)]
        server: ServerFlags,
    },
    /// List the sessions
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        server: ServerFlags,
    },
    /// Remove a session with all its caches
    Drop {
        /// The session
        name: String,
        #[command(flatten)]
        server: DropFlags,
    },
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Create { name, server } => {
                let name = name.unwrap_or_else(|| format!("{:012x}", fastrand::u64(..1 << 48)));
                if !server.connect()?.create_session(&name)? {
                    output::note(format_args!("the session {name:?} was there already"));
                }
                output::table([[name]])
            }
            Self::List { json, server } => {
                let sessions = server.connect()?.sessions()?.into_iter();
                if json {
                    let describe =
                        |it: SessionInfo| json!({ "name": it.name, "caches": it.caches });
                    return output::print(sessions.map(describe).collect::<Value>());
                }
                let rows = sessions.map(|session| [session.name, session.caches.to_string()]);
                output::table([["NAME", "CACHES"].map(String::from)].into_iter().chain(rows))
            }
            Self::Drop { name, server } => {
                let caches = output::count(server.connect()?.drop_session(&name)?, "cache");
                output::note(format_args!("dropped the session {name:?}, with {caches}"));
                Ok(())
            }
        }
    }
}
