//! A running daemon, and ways to be one of its processes.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferrow_core::{Address, ConnectOptions, ConnectionId, Secret, Transport};
use ferrow_oob::{Channel, ChannelBuilder, Daemon, DaemonEvent, DaemonHandle, JobId, Session};
use ferrow_socket::SocketTransport;
use ferrow_testkit::{NodeId, RealTime, Stage};
use tempfile::TempDir;

pub(crate) const AMPLE: Duration = Duration::from_secs(60);

pub(crate) fn job() -> JobId {
    "test".parse().unwrap()
}

pub(crate) fn address(rank: u32) -> Address {
    job().address(rank).unwrap()
}

pub(crate) fn stage() -> Stage {
    Stage::new(RealTime)
}

/// Has `node` connect to `rank`, and send it `text`.
pub(crate) fn send(stage: &mut Stage, node: NodeId, rank: u32, text: &str) -> ConnectionId {
    let transport = &mut stage[node].transport;
    let options = ConnectOptions::default().with_timeout(AMPLE);
    let connection = transport.connect(&address(rank), &options).unwrap();
    transport.send(connection, text.into(), Some(ferrow_core::Token(0))).unwrap();
    connection
}

/// A daemon that stops when this is dropped.
pub(crate) struct TestDaemon {
    pub(crate) daemon: DaemonHandle,
    pub(crate) session: Session,
    /// Where other daemons link to it.
    pub(crate) link_address: Address,
    events: Receiver<DaemonEvent>,
    thread: Option<JoinHandle<()>>,
    _root: TempDir,
}

impl TestDaemon {
    pub(crate) fn new(size: u32) -> Self {
        Self::serving(size, 0..size)
    }

    pub(crate) fn serving(size: u32, ranks: Range<u32>) -> Self {
        let root = TempDir::new().unwrap();
        let session = Session::new(root.path(), &job());
        let secret = Secret::new("open sesame").unwrap();
        let settings = ferrow_socket::Settings::default().reconnect_timeout(Duration::ZERO);
        let links = SocketTransport::builder().secret(secret.clone()).settings(settings);
        let mut links = links.build().unwrap();
        let link_address = links.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
        let builder = Daemon::builder(job(), size).serving(ranks).secret(secret);
        let daemon = builder.links(Box::new(links)).bind(&session).unwrap();
        let (handle, (sender, events)) = (daemon.handle(), mpsc::channel());
        let thread = thread::spawn(move || daemon.run(|events| _ = sender.send(events)).unwrap());
        Self { daemon: handle, session, link_address, events, thread: Some(thread), _root: root }
    }

    /// Two linked daemons, with the lower and the upper half of the ranks.
    pub(crate) fn pair(size: u32) -> [Self; 2] {
        let pair = [0..size / 2, size / 2..size].map(|ranks| Self::serving(size, ranks));
        pair[0].daemon.link(&pair[1].link_address).unwrap();
        pair.iter().for_each(Self::await_link);
        pair
    }

    pub(crate) fn await_link(&self) {
        self.wait_for_event(|events| matches!(events, DaemonEvent::Linked { .. }));
    }

    pub(crate) fn builder(&self) -> ChannelBuilder {
        Channel::builder().session(self.session.clone())
    }

    pub(crate) fn channel(&self, rank: u32) -> Channel {
        self.builder().rank(rank).open().unwrap().0
    }

    /// Joins as `rank`, with the transport on `stage`.
    pub(crate) fn join(&self, stage: &mut Stage, rank: u32) -> (Channel, NodeId) {
        let (channel, transport) = self.builder().rank(rank).open().unwrap();
        (channel, stage.add(transport))
    }

    /// Waits for the daemon to report something that is `wanted`.
    pub(crate) fn wait_for_event(&self, wanted: impl Fn(&DaemonEvent) -> bool) -> DaemonEvent {
        std::iter::repeat_with(|| self.events.recv_timeout(AMPLE).unwrap()).find(wanted).unwrap()
    }

    /// Waits for the daemon to stop, and returns the news that nobody has heard.
    pub(crate) fn end(&mut self) -> Vec<DaemonEvent> {
        self.thread.take().unwrap().join().unwrap();
        self.events.try_iter().collect()
    }
}

impl Drop for TestDaemon {
    fn drop(&mut self) {
        self.daemon.abort();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Drops `owner` as a panic does, which closes a channel's socket without a word.
pub(crate) fn crash(owner: impl Send + 'static) {
    let crashing = thread::spawn(move || {
        let _owner = owner;
        std::panic::resume_unwind(Box::new("a crash"));
    });
    assert!(crashing.join().is_err());
}
