//! `start`, `stop` and `info`.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::{env, fs};

use ferrow::{Address, Event, TransportFactory, Transports};
use nix::sys::signal::Signal;

use crate::samples::{idx, noise};
use crate::sandbox::{Run, Sandbox, eventually};

/// The idle time ends a server that a failed test leaves behind.
const START: &[&str] =
    &["start", "--memory", "1MiB", "--spill-dir", "spill", "--idle-timeout", "1min"];

#[test]
fn start_returns_when_the_server_is_ready_and_stop_when_it_is_gone_with_its_rows_kept() {
    let (sandbox, data) = (Sandbox::new(), noise(3_000_000));
    sandbox.write("rows", idx(&[3000, 1000], &data));
    sandbox.cache(START).succeeds();
    sandbox.cache(&["load", "rows", "rows"]).succeeds();
    sandbox.cache(START).fails(&["already running"]);
    sandbox.cache(START).env("FERROW_DIR", "other").fails(&["spill", "already running"]);
    let server = || sandbox.cache(&["info", "--json"]).json()["members"][0].clone();
    let before = server();

    sandbox.cache(&["stop"]).succeeds();
    assert_eq!(fs::read(format!("/proc/{}/cmdline", before["pid"])).unwrap_or_default(), b"");
    sandbox.cache(&["stop"]).fails(&["cache.sock"]);
    assert!(fs::read_to_string(sandbox.path("run/cache.log")).unwrap().contains("loaded a cache"));

    sandbox.cache(START).succeeds();
    assert!(sandbox.cache(&["cat", "rows"]).succeeds() == data);
    assert_eq!(server()["identity"], before["identity"]);
    sandbox.cache(&["stop"]).succeeds();
}

#[test]
fn of_eight_starts_at_once_one_succeeds() {
    let sandbox = Sandbox::new();
    let starts = [(); 8].map(|()| sandbox.cache(START).start());
    let ends = starts.map(|mut start| start.end());
    let refusals =
        ends.iter().filter(|(status, said)| !status.success() && said.contains("already running"));
    assert_eq!(refusals.count(), 7, "{ends:?}");
    sandbox.cache(&["stop"]).succeeds();
}

/// The test runs itself again, as a server that turns every client away.
#[test]
fn a_server_of_another_release_is_named_as_such_and_can_be_stopped() {
    const SOCKET: &str = "FERROW_TEST_OLD_SERVER";
    if let Some(socket) = env::var_os(SOCKET) {
        let (mut transport, mut events) = (Transports::new().create().unwrap(), Vec::new());
        transport.listen(&Address::unix(socket)).unwrap();
        eprintln!("ready");
        loop {
            transport.poll(&mut events);
            std::thread::yield_now();
            for event in events.drain(..) {
                if let Event::Requested { connection, .. } = event {
                    let why = "this is a cache server, and speaks version 1 of the cache protocol";
                    transport.reject(connection, why).unwrap();
                }
            }
        }
    }
    let sandbox = Sandbox::new();
    let mut command = Command::new(env::current_exe().unwrap());
    // Its command line must have a server's words, which here select no other test.
    command.args(["--exact", "--nocapture", "cache", "serve"]);
    command.arg("daemon::a_server_of_another_release_is_named_as_such_and_can_be_stopped");
    ferrow_os::die_with_parent(&mut command);
    let mut server = command.env(SOCKET, sandbox.path("old.sock")).stdout(Stdio::null()).start();
    server.says("ready");

    let address = Address::unix(sandbox.path("old.sock")).to_string();
    sandbox.cache(&["list", "--server", &address]).fails(&["version 1", "`ferrow cache stop`"]);
    sandbox.cache(&["stop", "--server", &address]).succeeds();
    assert_eq!(server.end().0.signal(), Some(Signal::SIGTERM as i32));
}

#[test]
fn an_idle_server_ends_by_itself() {
    let sandbox = Sandbox::new();
    sandbox.cache(&["start", "--idle-timeout", "50ms"]).succeeds();
    eventually(|| !sandbox.path("run/cache.sock").exists());
}
