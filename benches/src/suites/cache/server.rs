//! A cache server in a process of its own, and the process that loads it.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use ferrow::Transports;
use ferrow_cache::{Cache, Client, Server, ServerBuilder, Servers};
use ferrow_core::{Address, Secret, Transport, TransportFactory};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::rows::Rows;
use crate::{Child, hear, tell};

pub(super) const NAME: &str = "rows";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Settings {
    pub(super) memory_bytes: Option<u64>,
    pub(super) spill: Option<PathBuf>,
    pub(super) is_on_fabric: bool,
}

/// A server, which is killed when this is dropped.
pub(super) struct Running {
    pub(super) process: Child,
    pub(super) local: String,
    pub(super) network: String,
    _directory: TempDir,
}

impl Running {
    pub(super) fn start(settings: &Settings) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let local = Address::unix(directory.path().join("cache")).to_string();
        let mut process = Child::role("server", &(&local, settings))?;
        Ok(Self { network: process.hear()?, process, local, _directory: directory })
    }

    pub(super) fn loaded(rows: Rows) -> Result<Self> {
        let server = Self::start(&Settings::default())?;
        server.load(rows).map(|_| server)
    }

    /// Returns the seconds from the loader's array to a cache that can be opened.
    pub(super) fn load(&self, rows: Rows) -> Result<f64> {
        load_into(&self.local, rows)
    }
}

pub(super) fn load_into(servers: &str, rows: Rows) -> Result<f64> {
    Child::role("loader", &(servers, rows))?.result()
}

fn transport() -> Result<Box<dyn Transport>, ferrow_core::Error> {
    // The peers do not encrypt.
    Transports::new().secret(Secret::new("benchmark")?).plaintext(true).create()
}

pub(super) fn connect(address: &str) -> Result<Client> {
    Ok(Client::connect(transport, address.parse::<Servers>()?)?)
}

pub(super) fn open(address: &str) -> Result<Cache> {
    Ok(connect(address)?.open(NAME)?)
}

/// Has batches from `rma_bytes` on written by RMA.
pub(super) fn open_on_fabric(list: &str, rma_bytes: usize) -> Result<Cache> {
    Ok(Client::connect(transport, list.parse::<Servers>()?.rma_from(rma_bytes))?.open(NAME)?)
}

pub(super) fn serve() -> Result<()> {
    let (address, Settings { memory_bytes, spill, is_on_fabric }): (String, _) = hear()?;
    let builder =
        spill.into_iter().fold(Server::builder(transport()?), ServerBuilder::spill_directory);
    let mut server =
        memory_bytes.into_iter().fold(builder, ServerBuilder::memory_budget).build()?;
    server.listen(&address.parse()?)?;
    let network = if is_on_fabric { "ofi+tcp://127.0.0.1:0" } else { "tcp://127.0.0.1:0" };
    tell(&server.listen(&network.parse()?)?.to_string())?;
    Ok(server.run()?)
}

pub(super) fn load() -> Result<()> {
    let (address, rows): (String, Rows) = hear()?;
    let (array, layout, client) = (rows.array()?, rows.layout()?, connect(&address)?);
    rows.recycle_memory()?;
    let start = Instant::now();
    let mut loader = client.load(NAME)?;
    loader.push_rows(&layout, rows.count as u64, &array)?;
    let loaded = loader.finish()?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(loaded.data_bytes == rows.bytes() as u64, "the cache is short");
    tell(&seconds)
}
