use std::process::Command;

use serde_json::Value;

use crate::sandbox::{Run, Sandbox};

/// The state, detail and help of `subject`.
fn finding(report: &Value, subject: &str) -> [String; 3] {
    let found = report.as_array().unwrap().iter().find(|it| it["subject"] == subject).unwrap();
    ["state", "detail", "help"].map(|key| found[key].as_str().unwrap_or_default().into())
}

#[test]
fn the_doctor_tries_every_transport_and_has_help_for_whatever_is_missing() {
    let sandbox = Sandbox::new();
    let report = sandbox.ferrow(&["doctor", "--json"]).json();
    for subject in ["tcp", "unix", "shm", "ofi+tcp", "ofi+sockets", "ofi+shm", "FERROW_DIR"] {
        assert_eq!(finding(&report, subject)[0], "ok", "{subject} in {report}");
    }
    let all = report.as_array().unwrap();
    assert!(all.iter().all(|it| it["state"] == "ok" || it["help"].is_string()), "{report}");
    let text = String::from_utf8(sandbox.ferrow(&["doctor"]).succeeds()).unwrap();
    assert!(text.lines().any(|line| line.starts_with("ofi+verbs")), "{text}");
}

#[test]
fn the_doctor_notices_what_has_been_taken_away() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let report = Command::new("sh")
        .args(["-c", r#"ulimit -n 300; exec "$0" doctor --json"#, env!("CARGO_BIN_EXE_ferrow")])
        .envs([("TMPDIR", sandbox.path("nowhere")), ("FERROW_DIR", sandbox.path("file"))])
        .env("FI_PROVIDER", "tcp")
        .json();
    for (subject, state, hint) in [
        ("unix", "missing", "TMPDIR"),
        ("ofi+shm", "missing", "FI_PROVIDER"),
        ("open files", "low", "ulimit -n"),
        ("FERROW_DIR", "missing", "only you"),
    ] {
        let [found, _, help] = finding(&report, subject);
        assert!(found == state && help.contains(hint), "{subject} in {report}");
    }
}

#[test]
fn a_shell_completes_a_command_with_the_script_that_is_printed() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(ferrow cache se); COMP_CWORD=2
        _ferrow ferrow se cache; echo "${COMPREPLY[@]}""#;
    let words = Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_ferrow")]).succeeds();
    assert_eq!(words, b"serve session\n");
}
