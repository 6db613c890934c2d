//! `ferrow demo`.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;

use crate::samples::{idx, noise};
use crate::sandbox::{Run, Sandbox};

#[track_caller]
fn assert_no_files_are_left(sandbox: &Sandbox) {
    assert_eq!(fs::read_dir(sandbox.path("tmp")).unwrap().count(), 0);
    assert!(!sandbox.path("run").exists());
}

#[test]
fn the_demo_reads_an_array_or_a_folder_and_reports_its_figures() {
    let sandbox = Sandbox::new();
    sandbox.write("array", idx(&[300, 10], &noise(3000)));
    (0..300).for_each(|size| sandbox.write(format!("folder/{size}"), noise(size)));
    for path in ["array", "folder"] {
        let figures = sandbox.ferrow(&["demo", path, "--json"]).json();
        assert_eq!(figures["rows"], 300);
        for key in ["plain_rows_per_second", "local_rows_per_second", "tcp_rows_per_second"] {
            assert!(figures[key].as_u64().unwrap() > 0);
        }
    }
    assert_no_files_are_left(&sandbox);
}

#[test]
fn a_demo_that_fails_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    sandbox.write("short", idx(&[300, 10], b"too few"));
    sandbox.write("hollow", idx(&[0, 10], b""));
    sandbox.ferrow(&["demo", "short"]).fails(&["truncated"]);
    sandbox.ferrow(&["demo", "hollow"]).fails(&["no rows"]);
    assert_no_files_are_left(&sandbox);
}

#[test]
fn a_demo_that_is_stopped_or_killed_leaves_nothing_behind() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        for moment in ["generated", "reading shuffled epochs"] {
            let sandbox = Sandbox::new();
            let mut demo = sandbox.ferrow(&["demo"]).start();
            demo.says(moment);
            demo.signal(signal);
            let (status, messages) = demo.end();
            assert_eq!(status.signal(), Some(signal as i32));
            assert!(signal == Signal::SIGKILL || !messages.contains("error"), "{messages}");
            assert_no_files_are_left(&sandbox);
        }
    }
}
