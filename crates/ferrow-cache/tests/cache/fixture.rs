//! A private server, and rows to put in it.

use std::fs;
use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrow_cache::{
    Cache, CacheInfo, CacheOptions, Client, Column, ElementType, Error, Key, Layout, Missing, Row,
    Server, ServerBuilder, Servers, StopHandle, Stored,
};
use ferrow_core::{Address, Secret, Transport, TransportFactory};
use ferrow_socket::SocketTransport;
use tempfile::TempDir;

pub(crate) const SECRET: Option<&str> = Some(concat!(
    "ferrow-key-",
    "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
));
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn transports(secret: Option<&'static str>) -> impl TransportFactory {
    transports_with(secret, false)
}

fn transports_with(secret: Option<&'static str>, plaintext: bool) -> impl TransportFactory {
    move || {
        let transport = match secret {
            Some(secret) => SocketTransport::builder()
                .secret(Secret::new(secret)?)
                .plaintext(plaintext)
                .build()?,
            None => SocketTransport::new()?,
        };
        Ok(Box::new(transport) as Box<dyn Transport>)
    }
}

type Settings = Box<dyn Fn(ServerBuilder, &Path) -> ServerBuilder + Send + Sync>;

pub(crate) struct Running {
    pub(crate) unix: Address,
    pub(crate) tcp: Address,
    pub(crate) metrics: Option<SocketAddr>,
    secret: Option<&'static str>,
    plaintext: bool,
    settings: Settings,
    running: Option<(StopHandle, JoinHandle<Result<(), Error>>)>,
    directory: TempDir,
}

impl Running {
    pub(crate) fn new() -> Self {
        Self::with(2 << 30, SECRET)
    }

    pub(crate) fn with(budget_bytes: u64, secret: Option<&'static str>) -> Self {
        Self::launch(secret, Box::new(move |builder, _| builder.memory_budget(budget_bytes)))
    }

    pub(crate) fn in_plaintext() -> Self {
        let mut server = Self::new();
        server.plaintext = true;
        server.restart();
        server
    }

    pub(crate) fn spilling(budget_bytes: u64) -> Self {
        Self::set_up(move |builder, spill| {
            builder.memory_budget(budget_bytes).spill_directory(spill)
        })
    }

    /// `settings` is also given a path for a spill directory.
    pub(crate) fn set_up(
        settings: impl Fn(ServerBuilder, &Path) -> ServerBuilder + Send + Sync + 'static,
    ) -> Self {
        Self::launch(SECRET, Box::new(settings))
    }

    fn launch(secret: Option<&'static str>, settings: Settings) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let unix = Address::unix(directory.path().join("cache"));
        let tcp = "tcp://127.0.0.1:0".parse().unwrap();
        let mut server = Self {
            unix,
            tcp,
            metrics: None,
            secret,
            plaintext: false,
            settings,
            running: None,
            directory,
        };
        server.start();
        server
    }

    /// Starts it again, at the same addresses.
    pub(crate) fn start(&mut self) {
        let builder =
            Server::builder(transports_with(self.secret, self.plaintext).create().unwrap());
        let builder = builder.identity_from(self.directory.path());
        let mut server = (self.settings)(builder, &self.spill_directory()).build().unwrap();
        server.listen(&self.unix).unwrap();
        self.tcp = server.listen(&self.tcp).unwrap();
        self.metrics = Some(server.serve_metrics(([127, 0, 0, 1], 0).into()).unwrap());
        self.running = Some((server.stop_handle(), thread::spawn(|| server.run())));
    }

    pub(crate) fn stop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            stop.stop();
            let outcome = thread.join();
            assert!(thread::panicking() || matches!(outcome, Ok(Ok(()))), "{outcome:?}");
        }
    }

    /// Whether it has stopped by itself.
    pub(crate) fn has_ended(&self) -> bool {
        self.running.as_ref().is_some_and(|(_, thread)| thread.is_finished())
    }

    pub(crate) fn restart(&mut self) {
        self.stop();
        self.start();
    }

    pub(crate) fn spill_directory(&self) -> PathBuf {
        self.directory.path().join("spill")
    }

    /// The files in the spill directory whose names have this ending.
    pub(crate) fn files(&self, ending: &str) -> Vec<PathBuf> {
        let all = fs::read_dir(self.spill_directory()).unwrap().map(|entry| entry.unwrap().path());
        all.filter(|path| path.to_string_lossy().ends_with(ending)).collect()
    }

    pub(crate) fn local(&self) -> Client {
        Client::connect(transports(None), &self.unix).unwrap()
    }

    pub(crate) fn remote(&self) -> Client {
        Client::connect(transports_with(SECRET, self.plaintext), &self.tcp).unwrap()
    }

    pub(crate) fn both(&self) -> [Client; 2] {
        [self.local(), self.remote()]
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A client of all `servers` over TCP, which reads from the first through shared memory.
pub(crate) fn pool<'a>(servers: impl IntoIterator<Item = &'a Running>) -> Client {
    let servers = Vec::from_iter(servers);
    let listed = Servers::new(servers.iter().map(|server| server.tcp.clone()));
    Client::connect(transports(SECRET), listed.with_local(servers[0].unix.clone())).unwrap()
}

pub(crate) fn on_a_server_and_in_a_pool(story: impl Fn(&Client)) {
    story(&Running::new().local());
    story(&pool(&[Running::new(), Running::new()]));
}

pub(crate) fn recomputable(client: &Client, key: impl Into<Key>) -> Cache {
    client.create(key, CacheOptions::new().recomputable()).unwrap().0
}

pub(crate) fn exists(client: &Client, key: impl Into<Key>) -> bool {
    match client.stat(key) {
        Err(Error::NotFound(Missing::Cache(_))) => false,
        found => found.map(|_| true).unwrap(),
    }
}

pub(crate) fn bytes_layout(row_bytes: usize) -> Layout {
    Layout::new([Column::new("data", ElementType::U8, [row_bytes as u64])]).unwrap()
}

pub(crate) fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut noise);
    noise
}

pub(crate) fn load(
    client: &Client,
    name: &str,
    row_bytes: usize,
    data: &[u8],
) -> Result<CacheInfo, Error> {
    let mut loader = client.load(name)?;
    loader.push_rows(&bytes_layout(row_bytes), (data.len() / row_bytes) as u64, data)?;
    loader.finish()
}

pub(crate) fn create(client: &Client, key: impl Into<Key>) -> Cache {
    client.create(key, CacheOptions::new()).unwrap().0
}

/// A row whose bytes follow from its id.
pub(crate) fn row_of(id: u64, bytes: usize) -> Row {
    let word = id.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    Row::new(&bytes_layout(bytes), &[&word.repeat(bytes / 8 + 1)[..bytes]]).unwrap()
}

pub(crate) fn put(cache: &Cache, ids: Range<u64>, row_bytes: usize) -> Stored {
    let rows: Vec<_> = ids.clone().map(|id| row_of(id, row_bytes)).collect();
    cache.put_batch(&ids.zip(rows.iter().map(Row::borrowed)).collect::<Vec<_>>()).unwrap()
}

/// The ids that are misses. Every other must have the bytes that `put` gave it.
#[track_caller]
pub(crate) fn misses(cache: &mut Cache, ids: Range<u64>, row_bytes: usize) -> Vec<u64> {
    let rows = ids.clone().zip(cache.get_many(&Vec::from_iter(ids)).unwrap());
    let checked =
        rows.inspect(|(id, row)| assert!(row.iter().all(|it| *it == row_of(*id, row_bytes))));
    checked.filter(|(_, row)| row.is_none()).map(|(id, _)| id).collect()
}

pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        thread::yield_now();
    }
}
