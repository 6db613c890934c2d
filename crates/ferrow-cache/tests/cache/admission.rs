use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use ferrow_cache::{Client, Error, Server};
use ferrow_core::{Address, TransportFactory};

use crate::fixture::{PATIENCE, Running, load, noise, transports};

#[test]
fn without_a_server_the_error_names_the_address_and_the_way_out() {
    let directory = tempfile::tempdir().unwrap();
    let address = Address::unix(directory.path().join("nobody"));
    let error = Client::connect(transports(None), &address).unwrap_err();
    assert!(
        matches!(error, Error::Connect { .. }) && error.to_string().matches("nobody").count() == 1,
        "{error}"
    );
    assert!(error.help().unwrap().contains("start a cache server"));
}

#[test]
fn a_wrong_or_missing_secret_is_turned_away() {
    let server = Running::new();
    for secret in [None, Some("the wrong secret")] {
        let error = Client::connect(transports(secret), &server.tcp).unwrap_err();
        assert!(
            matches!(error, Error::Connect { .. }) && error.to_string().contains("secret"),
            "{error}"
        );
    }
    assert_eq!(server.remote().server_info().unwrap().clients, 1);
}

#[test]
fn even_loopback_needs_a_secret() {
    let server = Running::with(1 << 20, None);
    let error = Client::connect(transports(None), &server.tcp).unwrap_err();
    assert!(error.to_string().contains("needs a shared secret"), "{error}");
}

#[test]
fn an_address_in_use_is_refused_and_its_server_goes_on() {
    let server = Running::new();
    let mut second = Server::builder(transports(None).create().unwrap()).build().unwrap();
    for address in [&server.unix, &server.tcp] {
        assert!(second.listen(address).unwrap_err().to_string().contains("in use"));
    }
    load(&server.local(), "rows", 3, b"row").unwrap();
}

#[test]
fn garbage_on_the_socket_harms_no_row() {
    let server = Running::new();
    load(&server.local(), "rows", 3, b"row").unwrap();
    let mut socket = UnixStream::connect(server.unix.path().unwrap()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(&noise(4096)).unwrap();
    _ = socket.read_to_end(&mut Vec::new());
    assert_eq!(server.local().open("rows").unwrap().get(0).unwrap().bytes(), b"row");
}
