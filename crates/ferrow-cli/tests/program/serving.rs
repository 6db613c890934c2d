//! Starting, reaching and stopping the server.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;

use crate::samples::{idx, noise};
use crate::sandbox::{Run, Running, Sandbox};

fn over_tcp() -> (Sandbox, Running, String) {
    let sandbox = Sandbox::new();
    sandbox.write("secret", "open sesame\n");
    let mut server = sandbox.serve(&["--listen", "tcp://127.0.0.1:0", "--secret-file", "secret"]);
    let address = server.says("tcp://");
    (sandbox, server, address)
}

#[test]
fn without_a_server_each_command_says_how_to_start_one() {
    let sandbox = Sandbox::new();
    for command in
        [&["list"][..], &["stat", "a"], &["drop", "a"], &["cat", "a"], &["load", "a", "."]]
    {
        sandbox.cache(command).fails(&["cache.sock", "ferrow cache serve"]);
    }
}

#[test]
fn rows_loaded_over_tcp_are_read_both_ways() {
    let (sandbox, _server, address) = over_tcp();
    let data = noise(5_000_000);
    sandbox.write("rows", idx(&[5000, 1000], &data));
    sandbox
        .cache(&["load", "rows", "rows", "--server", &address, "--secret-file", "secret"])
        .succeeds();
    let remote = [("FERROW_SERVER", &*address), ("FERROW_SECRET", "open sesame")];
    assert!(sandbox.cache(&["cat", "rows"]).envs(remote).succeeds() == data);
    assert!(sandbox.cache(&["cat", "rows"]).succeeds() == data);
}

#[test]
fn tcp_needs_the_secret_even_on_loopback() {
    Sandbox::new().cache(&["serve", "--listen", "tcp://127.0.0.1:0"]).fails(&["FERROW_SECRET"]);

    let (sandbox, _server, address) = over_tcp();
    let list = || sandbox.cache(&["list", "--server", &address]);
    list().fails(&["without the server's secret"]);
    list().env("FERROW_SECRET", "open barley").fails(&["authentication", "--secret-file"]);
    list().args(["--secret-file", "absent"]).fails(&["\"absent\"", "No such file"]);
    list().args(["--secret-file", "/dev/null"]).fails(&["empty"]);
    list().args(["--secret-file", "/dev/zero"]).fails(&["64 KiB"]);

    let utf16 = "\u{feff}open sesame\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    sandbox.write("from windows", utf16.collect::<Vec<_>>());
    list().args(["--secret-file", "from windows"]).succeeds();
}

#[test]
fn garbage_on_a_socket_costs_only_that_connection() {
    fn pester(mut stream: impl Read + Write, garbage: &[u8]) {
        _ = stream.write_all(garbage);
        _ = stream.read_to_end(&mut Vec::new());
    }
    let (sandbox, _server, address) = over_tcp();
    sandbox.write("rows", idx(&[3], b"abc"));
    sandbox.cache(&["load", "rows", "rows"]).succeeds();
    for garbage in
        [&noise(100_000)[..], &[0xff; 4096], b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"]
    {
        pester(TcpStream::connect(address.trim_start_matches("tcp://")).unwrap(), garbage);
        pester(UnixStream::connect(sandbox.path("run/cache.sock")).unwrap(), garbage);
    }
    assert_eq!(sandbox.cache(&["cat", "rows"]).succeeds(), b"abc");
}

#[test]
fn an_address_in_use_is_refused_and_its_server_goes_on() {
    let (sandbox, _server, address) = over_tcp();
    sandbox.cache(&["serve"]).fails(&["cache.sock", "already running"]);
    let mut second = sandbox.cache(&["serve", "--listen", &address, "--secret-file", "secret"]);
    second.env("FERROW_DIR", "second").fails(&[&address, "in use"]);
    assert!(!sandbox.path("second/cache.sock").exists());
    sandbox.cache(&["list"]).succeeds();
}

#[test]
fn a_signal_stops_the_server_in_order_and_a_killed_one_needs_no_cleaning_up() {
    let (sandbox, killed) = Sandbox::serving();
    drop(killed);
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut server = sandbox.serve(&[]);
        server.signal(signal);
        assert!(server.end().0.success());
        assert_eq!(fs::read_dir(sandbox.path("run")).unwrap().count(), 0);
    }
}

#[test]
fn a_budget_without_its_unit_is_questioned() {
    Sandbox::new().cache(&["serve", "--memory", "16"]).fails(&["--memory", "unit"]);
}
