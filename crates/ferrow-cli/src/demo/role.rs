//! The demo's other processes. Each receives lines of JSON on standard input, answers on standard
//! output, and ends when its input does.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::{io, thread};

use anyhow::{Context, Result};
use ferrow::cache::{Client, Server};
use ferrow::{Address, Secret, TransportFactory, Transports};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::epoch::Plan;
use crate::failure::Help;
use crate::{output, signals};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Role {
    Server,
    Reader,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ServerSettings {
    pub(super) secret: String,
    pub(super) budget: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Addresses {
    pub(super) local: String,
    pub(super) tcp: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ReaderSettings {
    pub(super) address: String,
    pub(super) secret: String,
    pub(super) plan: Plan,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Reader => "reader",
        }
    }

    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Server => receive()?.map_or(Ok(()), serve),
            Self::Reader => receive()?.map_or(Ok(()), read),
        }
    }
}

/// The server owns the demo's only files, so that it can remove them after the demo is killed.
fn serve(settings: ServerSettings) -> Result<()> {
    let transport = Transports::new().secret(Secret::new(settings.secret)?).create()?;
    let mut server = Server::builder(transport).memory_budget(settings.budget).build()?;
    let (on_signal, on_end) = (server.stop_handle(), server.stop_handle());
    signals::on_stop(move |_| on_signal.stop())?;
    thread::spawn(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        on_end.stop();
    });

    let directory = tempfile::Builder::new()
        .prefix("ferrow-demo-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .context("cannot make a directory for the demo's socket")
        .help("set TMPDIR to a directory that you can write to")?;
    let local = server.listen(&Address::unix(directory.path().join("cache.sock")))?;
    let tcp = server.listen(&Address::tcp(([127, 0, 0, 1], 0).into()))?;
    send(&Addresses { local: local.to_string(), tcp: tcp.to_string() })?;
    Ok(server.run()?)
}

/// Reads one epoch for each seed that it receives.
fn read(settings: ReaderSettings) -> Result<()> {
    let transports = Transports::new().secret(Secret::new(settings.secret)?);
    let mut cache = Client::connect(transports, &settings.address.parse()?)?.open(super::CACHE)?;
    while let Some(seed) = receive()? {
        send(&settings.plan.run(seed, |ids, out| Ok(cache.gather(ids, out)?))?)?;
    }
    Ok(())
}

fn receive<T: DeserializeOwned>() -> Result<Option<T>> {
    io::stdin().lines().next().map(|line| Ok(serde_json::from_str(&line?)?)).transpose()
}

fn send(value: &impl Serialize) -> Result<()> {
    output::print(serde_json::to_string(value)?)
}
