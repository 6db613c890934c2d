//! A private server, and rows to put in it.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrow_cache::{CacheInfo, Client, Column, ElementType, Error, Layout, Server, StopHandle};
use ferrow_core::{Address, Secret, Transport, TransportFactory};
use ferrow_socket::SocketTransport;
use tempfile::TempDir;

pub(crate) const SECRET: Option<&str> = Some("the right secret");
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn transports(secret: Option<&'static str>) -> impl TransportFactory {
    move || {
        let transport = match secret {
            Some(secret) => SocketTransport::builder().secret(Secret::new(secret)?).build()?,
            None => SocketTransport::new()?,
        };
        Ok(Box::new(transport) as Box<dyn Transport>)
    }
}

pub(crate) struct Running {
    pub(crate) unix: Address,
    pub(crate) tcp: Address,
    stop: StopHandle,
    thread: Option<JoinHandle<Result<(), Error>>>,
    _directory: TempDir,
}

impl Running {
    pub(crate) fn new() -> Self {
        Self::with(2 << 30, SECRET)
    }

    pub(crate) fn with(budget_bytes: u64, secret: Option<&'static str>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let builder = Server::builder(transports(secret).create().unwrap());
        let mut server = builder.memory_budget(budget_bytes).build().unwrap();
        Self {
            unix: server.listen(&Address::unix(directory.path().join("cache"))).unwrap(),
            tcp: server.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap(),
            stop: server.stop_handle(),
            thread: Some(thread::spawn(|| server.run())),
            _directory: directory,
        }
    }

    pub(crate) fn local(&self) -> Client {
        Client::connect(transports(None), &self.unix).unwrap()
    }

    pub(crate) fn remote(&self) -> Client {
        Client::connect(transports(SECRET), &self.tcp).unwrap()
    }

    pub(crate) fn both(&self) -> [Client; 2] {
        [self.local(), self.remote()]
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop.stop();
        let outcome = self.thread.take().unwrap().join();
        assert!(thread::panicking() || matches!(outcome, Ok(Ok(()))), "{outcome:?}");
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

pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        thread::yield_now();
    }
}
