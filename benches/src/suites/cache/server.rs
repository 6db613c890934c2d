//! A cache server in a process of its own, and the process that loads it.

use std::time::Instant;

use anyhow::{Result, ensure};
use ferrow_cache::{Cache, Client, Column, ElementType, Layout, Server};
use ferrow_core::{Address, Secret, Transport};
use ferrow_socket::SocketTransport;
use tempfile::TempDir;

use super::rows::Rows;
use crate::{Child, hear, tell};

const NAME: &str = "rows";

/// A server that holds one cache.
pub(super) struct Loaded {
    pub(super) process: Child,
    pub(super) local: String,
    pub(super) tcp: String,
    /// How long the load took, from the loader's array to a cache that can be opened.
    pub(super) load_seconds: f64,
    _directory: TempDir,
}

impl Loaded {
    pub(super) fn start(rows: Rows) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let local = Address::unix(directory.path().join("cache")).to_string();
        let mut process = Child::role("server", &local)?;
        let tcp = process.hear()?;
        let load_seconds = Child::role("loader", &(&local, rows))?.result()?;
        Ok(Self { process, local, tcp, load_seconds, _directory: directory })
    }
}

fn transport() -> Result<Box<dyn Transport>, ferrow_core::Error> {
    Ok(Box::new(SocketTransport::builder().secret(Secret::new("benchmark")?).build()?))
}

pub(super) fn open(address: &str) -> Result<Cache> {
    Ok(Client::connect(transport, &address.parse()?)?.open(NAME)?)
}

pub(super) fn serve() -> Result<()> {
    let mut server = Server::builder(transport()?).build()?;
    server.listen(&hear::<String>()?.parse()?)?;
    tell(&server.listen(&"tcp://127.0.0.1:0".parse()?)?.to_string())?;
    Ok(server.run()?)
}

pub(super) fn load() -> Result<()> {
    let (address, rows): (String, Rows) = hear()?;
    let (array, client) = (rows.array()?, Client::connect(transport, &address.parse()?)?);
    let layout = Layout::new([Column::new("data", ElementType::U8, [rows.row_bytes as u64])])?;
    let start = Instant::now();
    let mut loader = client.load(NAME)?;
    loader.push_rows(&layout, rows.count as u64, &array)?;
    let loaded = loader.finish()?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(loaded.data_bytes == rows.bytes() as u64, "the cache is short");
    tell(&seconds)
}
