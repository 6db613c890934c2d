//! `start`, `stop` and `info`.

use std::fs;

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

#[test]
fn an_idle_server_ends_by_itself() {
    let sandbox = Sandbox::new();
    sandbox.cache(&["start", "--idle-timeout", "50ms"]).succeeds();
    eventually(|| !sandbox.path("run/cache.sock").exists());
}
