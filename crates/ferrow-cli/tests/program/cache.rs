//! Reading and managing caches.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use ferrow::cache::{CacheOptions, Column, ElementType, Field, Layout, Schema};

use crate::samples::{idx, noise};
use crate::sandbox::{Run, Running, Sandbox, eventually};

fn with_letters() -> (Sandbox, Running) {
    let (sandbox, server) = Sandbox::serving();
    sandbox.write("letters", idx(&[5], b"abcde"));
    sandbox.cache(&["load", "letters", "letters"]).succeeds();
    (sandbox, server)
}

#[test]
fn cat_writes_the_rows_asked_for_in_the_order_asked() {
    let (sandbox, _server) = with_letters();
    let rows =
        sandbox.cache(&["cat", "letters", "4", "1..3", "2..2", "3..", "..1", "4"]).succeeds();
    assert_eq!(rows, b"ebcdeae");
}

#[test]
fn a_missing_cache_or_row_is_an_error_and_nothing_is_written() {
    let (sandbox, _server) = with_letters();
    for command in ["cat", "stat", "drop"] {
        sandbox.cache(&[command, "digits"]).fails(&["\"digits\"", "ferrow cache list"]);
    }
    for (rows, cause) in [
        ("5", "no row 5"),
        ("3..99999999999999", "no row 5"),
        ("18446744073709551615", "no row 18446744073709551615"),
        ("3..1", "ends before it starts"),
        ("1-3", "such as 0..10"),
        ("-1", "such as 7"),
    ] {
        sandbox.cache(&["cat", "letters", "0", rows]).fails(&[cause]);
    }
}

#[test]
fn a_name_is_taken_until_it_is_dropped() {
    let (sandbox, _server) = with_letters();
    sandbox.write("other", idx(&[1], b"z"));
    sandbox.cache(&["load", "letters", "other"]).fails(&["\"letters\"", "ferrow cache drop"]);
    assert_eq!(sandbox.cache(&["cat", "letters"]).succeeds(), b"abcde");
    sandbox.cache(&["drop", "letters"]).succeeds();
    sandbox.cache(&["load", "letters", "other"]).succeeds();
    assert_eq!(sandbox.cache(&["cat", "letters"]).succeeds(), b"z");
}

#[test]
fn any_text_is_only_a_name() {
    let (sandbox, _server) = with_letters();
    for name in ["train set", "训练", "../x", "\x1b[2J\n"] {
        sandbox.cache(&["load", name, "letters"]).succeeds();
        assert_eq!(sandbox.cache(&["stat", name, "--json"]).json()["name"], name);
    }
    let list = String::from_utf8(sandbox.cache(&["list"]).succeeds()).unwrap();
    assert!(list.contains("训练") && !list.contains('\x1b') && list.lines().count() == 6, "{list}");
}

#[test]
fn cat_ends_quietly_when_its_reader_leaves_and_loudly_when_the_disk_is_full() {
    let (sandbox, _server) = Sandbox::serving();
    sandbox.write("rows", idx(&[2000, 1000], &noise(2_000_000)));
    sandbox.cache(&["load", "rows", "rows"]).succeeds();

    let mut cat = sandbox.cache(&["cat", "rows"]).stdout(Stdio::piped()).start();
    cat.child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    assert_eq!(cat.end(), (Default::default(), String::new()));

    let full = File::options().write(true).open("/dev/full").unwrap();
    sandbox.cache(&["cat", "rows", "0"]).stdout(full).fails(&["No space left"]);
}

#[test]
fn a_load_past_the_budget_gives_its_memory_back() {
    let sandbox = Sandbox::new();
    let _server = sandbox.serve(&["--memory", "8 MiB"]);
    sandbox.write("large", idx(&[10_000, 1000], &noise(10_000_000)));
    sandbox.write("small", idx(&[4000, 1000], &noise(4_000_000)));
    sandbox.cache(&["load", "rows", "large"]).fails(&["budget", "--memory"]);
    assert!(sandbox.caches().is_empty());
    sandbox.cache(&["load", "rows", "small"]).succeeds();
}

#[test]
fn an_unfinished_load_cannot_be_read_and_goes_with_its_loader() {
    let (sandbox, _server) = Sandbox::serving();
    let mut load = sandbox.cache(&["load", "rows", "-"]).stdin(Stdio::piped()).start();
    let half = idx(&[4000, 1000], &noise(2_000_000));
    load.child.stdin.as_ref().unwrap().write_all(&half).unwrap();
    assert_eq!(sandbox.cache(&["stat", "rows", "--json"]).json()["state"], "loading");
    sandbox.cache(&["cat", "rows"]).fails(&["still"]);
    sandbox.cache(&["wait", "rows", "--timeout", "0"]).fails(&["still"]);
    load.child.kill().unwrap();
    sandbox.cache(&["wait", "rows"]).fails(&["\"rows\""]);
    eventually(|| sandbox.caches().is_empty());
}

#[test]
fn sessions_and_fingerprints_keep_namesakes_apart() {
    let (sandbox, _server) = with_letters();
    let session = String::from_utf8(sandbox.cache(&["session", "create"]).succeeds()).unwrap();
    let within =
        |command: &[&str]| sandbox.cache(&[command, &["--session", session.trim()]].concat());
    for fingerprint in ["v1", "v2"] {
        sandbox.write("rows", idx(&[2], fingerprint.as_bytes()));
        within(&["load", "letters", "rows", "--fingerprint", fingerprint]).succeeds();
    }
    for command in ["stat", "drop", "cat"] {
        within(&[command, "letters"]).fails(&["\"v1\", \"v2\"", "--fingerprint"]);
    }
    within(&["drop", "letters", "--fingerprint", "v1"]).succeeds();
    assert_eq!(within(&["cat", "letters"]).succeeds(), b"v2");
    assert_eq!(within(&["list", "--json"]).json()[0]["fingerprint"], "v2");

    sandbox.cache(&["session", "drop", session.trim()]).succeeds();
    within(&["list"]).fails(&["no session", "session list"]);
    let sessions = sandbox.cache(&["session", "list", "--json"]).json();
    assert_eq!(sessions, serde_json::json!([{ "name": "default", "caches": 1 }]));
}

#[test]
fn an_operator_sees_the_gaps_and_schema_of_a_cache_that_programs_fill_and_can_freeze_it() {
    let (sandbox, _server) = Sandbox::serving();
    let (cache, _) = sandbox.client().create("rows", CacheOptions::new()).unwrap();
    let layout = Layout::new([Column::new("data", ElementType::U8, [1])]).unwrap();
    cache.set_schema(&Schema::new([Field::new("data", ElementType::U8)])).unwrap();
    cache.put_rows(&[1, 5, 6], &layout, b"abc").unwrap();

    assert_eq!(sandbox.cache(&["missing", "rows"]).succeeds(), b"0\n2..5\n");
    assert_eq!(sandbox.cache(&["schema", "rows"]).succeeds(), b"data: uint8[..]\n");
    assert_eq!(sandbox.cache(&["cat", "rows", "1", "5.."]).succeeds(), b"abc");
    sandbox.cache(&["cat", "rows"]).fails(&["no row 0"]);
    sandbox.cache(&["writing", "rows", "off"]).succeeds();
    assert_eq!(cache.put_rows(&[0], &layout, b"z").unwrap().declined, 1);
    let stat = sandbox.cache(&["stat", "rows", "--json"]).json();
    assert_eq!([&stat["lowest_id"], &stat["hits"], &stat["declined_rows"]], [1, 3, 1]);
}
