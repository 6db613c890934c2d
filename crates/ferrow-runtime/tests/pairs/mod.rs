//! Endpoints on real sockets.
#![allow(dead_code, reason = "each test file uses some")]

use std::time::{Duration, Instant};

use ferrow_core::{Address, ConnectOptions, TransportFactory};
use ferrow_runtime::{Connection, Endpoint};
use ferrow_socket::{Settings, SocketTransport};

pub(crate) const AMPLE: Duration = Duration::from_secs(100);

pub(crate) fn endpoint_with(settings: Settings) -> Endpoint {
    Endpoint::new(SocketTransport::builder().settings(settings).create().unwrap()).unwrap()
}

pub(crate) fn endpoint() -> Endpoint {
    endpoint_with(Settings::default())
}

pub(crate) fn serve(address: &str) -> (Endpoint, Address) {
    let server = endpoint();
    let address = server.listen(&address.parse().unwrap()).unwrap();
    server.accept_all().unwrap();
    (server, address)
}

pub(crate) fn connect(address: &Address) -> Connection {
    endpoint().connect(address, &ConnectOptions::default()).unwrap()
}

/// Gives `check` a server that accepts all, its address, and a connection to it.
pub(crate) fn for_each_scheme(check: impl Fn(Endpoint, Address, Connection)) {
    let directory = tempfile::tempdir().unwrap();
    let local = ["unix", "shm"].map(|it| format!("{it}://{}/{it}", directory.path().display()));
    for address in ["tcp://127.0.0.1:0", &local[0], &local[1]] {
        println!("on {address}");
        let (server, address) = serve(address);
        let connection = connect(&address);
        check(server, address, connection);
    }
}

pub(crate) fn wait_until(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + AMPLE;
    while !is_so() {
        assert!(Instant::now() < deadline, "it never came to be");
        std::thread::yield_now();
    }
}
