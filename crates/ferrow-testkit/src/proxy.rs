use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use ferrow_core::Address;
use parking_lot::Mutex;

/// Where a [`Proxy`] cuts one TCP connection. Whichever count is reached first cuts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    upstream_bytes: u64,
    downstream_bytes: u64,
    leaves_server_open: bool,
    only_flips: bool,
}

impl Cut {
    /// No cut.
    pub const NEVER: Self = Self::after(u64::MAX, u64::MAX);

    /// A cut once this many bytes have passed to the server, or to the client.
    pub const fn after(upstream_bytes: u64, downstream_bytes: u64) -> Self {
        Self { upstream_bytes, downstream_bytes, leaves_server_open: false, only_flips: false }
    }

    /// Tells only the client. To the server the connection looks open, and silent.
    pub const fn leaving_server_open(self) -> Self {
        Self { leaves_server_open: true, ..self }
    }

    /// Flips a bit of the last byte before each place, and lets the connection go on.
    pub const fn flipping_a_bit(self) -> Self {
        Self { only_flips: true, ..self }
    }
}

/// The bytes that have passed, once somebody has asked for them.
type Capture = Arc<Mutex<Option<Vec<u8>>>>;

/// A TCP proxy on loopback that cuts connections. It takes no more once it is dropped.
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    stopped: Arc<AtomicBool>,
    cuts: Arc<AtomicU64>,
    capture: Capture,
    relays: Arc<Mutex<Vec<Weak<Relay>>>>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    /// Starts a proxy to `server`. `plan` is asked for the cut of each new connection.
    ///
    /// # Errors
    /// When `server` is not an IP address and a port, or the proxy cannot listen.
    pub fn start(
        server: &Address,
        mut plan: impl FnMut() -> Cut + Send + 'static,
    ) -> io::Result<Self> {
        let server = server
            .host_and_port()
            .and_then(|(host, port)| Some(SocketAddr::new(host.parse().ok()?, port)))
            .ok_or_else(|| io::Error::other(format!("{server} is not an IP address and a port")))?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut proxy = Self {
            address: listener.local_addr()?,
            stopped: Arc::default(),
            cuts: Arc::default(),
            capture: Arc::default(),
            relays: Arc::default(),
            thread: None,
        };
        let (stopped, cuts) = (proxy.stopped.clone(), proxy.cuts.clone());
        let (relays, capture) = (proxy.relays.clone(), proxy.capture.clone());
        proxy.thread = Some(thread::Builder::new().name("proxy".into()).spawn(move || {
            for client in listener.incoming().take_while(|_| !stopped.load(SeqCst)).flatten() {
                // If the server is not there, the client is hung up on.
                let mut relays = relays.lock();
                relays.retain(|relay| relay.strong_count() > 0);
                relays.extend(relay(client, server, plan(), &cuts, &capture));
            }
        })?);
        Ok(proxy)
    }

    /// Where clients should connect.
    pub fn address(&self) -> Address {
        Address::tcp(self.address)
    }

    /// Cuts every connection now, and tells both sides.
    pub fn cut(&self) {
        for relay in self.relays.lock().drain(..).filter_map(|relay| relay.upgrade()) {
            relay.count_cut();
            _ = relay.client.shutdown(Shutdown::Both);
            _ = relay.server.shutdown(Shutdown::Both);
        }
    }

    /// What has passed in either direction since the last call. The first call starts the capture.
    pub fn capture(&self) -> Vec<u8> {
        self.capture.lock().replace(Vec::new()).unwrap_or_default()
    }

    /// How many connections have been cut, or had a bit flipped.
    pub fn cuts(&self) -> u64 {
        self.cuts.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stopped.store(true, SeqCst);
        if let (Ok(_), Some(thread)) = (TcpStream::connect(self.address), self.thread.take()) {
            _ = thread.join();
        }
    }
}

struct Relay {
    client: TcpStream,
    server: TcpStream,
    cut: Cut,
    was_cut: AtomicBool,
    cuts: Arc<AtomicU64>,
    capture: Capture,
}

fn relay(
    client: TcpStream,
    server: SocketAddr,
    cut: Cut,
    cuts: &Arc<AtomicU64>,
    capture: &Capture,
) -> io::Result<Weak<Relay>> {
    let server = TcpStream::connect(server)?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (was_cut, cuts) = (AtomicBool::new(false), cuts.clone());
    let up = Arc::new(Relay { client, server, cut, was_cut, cuts, capture: capture.clone() });
    let (down, relay) = (up.clone(), Arc::downgrade(&up));
    thread::Builder::new().spawn(move || up.copy(&up.client, &up.server, cut.upstream_bytes))?;
    thread::Builder::new().spawn(move || {
        down.copy(&down.server, &down.client, cut.downstream_bytes);
        _ = io::copy(&mut &down.server, &mut io::sink());
    })?;
    Ok(relay)
}

impl Relay {
    fn count_cut(&self) {
        if !self.was_cut.swap(true, SeqCst) {
            self.cuts.fetch_add(1, SeqCst);
        }
    }

    fn copy(&self, mut from: &TcpStream, mut to: &TcpStream, mut left: u64) {
        let mut buffer = vec![0; 64 << 10];
        while left > 0
            && let Ok(count @ 1..) = (&mut from).take(left).read(&mut buffer)
        {
            left -= count as u64;
            if left == 0 && self.cut.only_flips {
                self.count_cut();
                (buffer[count - 1], left) = (buffer[count - 1] ^ 1, u64::MAX);
            }
            self.capture.lock().iter_mut().for_each(|all| all.extend(&buffer[..count]));
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        if left == 0 {
            self.count_cut();
        }
        _ = self.client.shutdown(Shutdown::Both);
        if !(self.cut.leaves_server_open && self.was_cut.load(SeqCst)) {
            _ = self.server.shutdown(Shutdown::Both);
        }
    }
}
