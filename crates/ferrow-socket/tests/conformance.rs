//! The conformance suite, on real sockets.

use ferrow_core::{Address, Secret};
use ferrow_socket::SocketTransport;
use ferrow_testkit::{RealTime, check_conformance};

#[test]
fn tcp_conforms() {
    // An address of its own, so that no other test takes a port that a check expects to be free.
    check_conformance(
        &SocketTransport::builder(),
        || "tcp://127.0.0.2:0".parse().unwrap(),
        RealTime,
    );
}

#[test]
fn tcp_on_ipv6_with_a_secret_conforms() {
    let builder = SocketTransport::builder().secret(Secret::new("open sesame").unwrap());
    check_conformance(&builder, || "tcp://[::1]:0".parse().unwrap(), RealTime);
}

#[test]
fn shm_conforms() {
    let directory = tempfile::tempdir().unwrap();
    let mut addresses =
        (0..).map(|number| format!("shm://{}/{number}", directory.path().display()));
    check_conformance(
        &SocketTransport::builder(),
        || addresses.next().unwrap().parse().unwrap(),
        RealTime,
    );
}

#[test]
fn unix_conforms() {
    let directory = tempfile::tempdir().unwrap();
    let mut paths = (0..).map(|number| directory.path().join(format!("{number}.sock")));
    check_conformance(
        &SocketTransport::builder(),
        || Address::unix(paths.next().unwrap()),
        RealTime,
    );
}
