//! `ferrow perf`.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use ferrow::runtime::{Connection, Error};
use ferrow::{ConnectOptions, Message, Transports};
use nix::sys::signal::Signal;

use crate::pipe::{ANY_PORT, gives_up, listening};
use crate::sandbox::{Run, Sandbox};

const APIS: [&str; 3] = ["polled", "blocking", "async"];

fn connect(sandbox: &Sandbox, address: &str, flags: &[&str]) -> Command {
    sandbox.ferrow(&[&["perf", "connect", address, "--duration", "20ms"], flags].concat())
}

/// Asks for a test as the program does, but with any `plan`.
fn ask(address: &str, plan: &str) -> Result<Connection, Error> {
    let options = ConnectOptions::default().with_payload(format!("ferrow perf 1\n{plan}"));
    Transports::new().endpoint()?.connect(&address.parse().unwrap(), &options)
}

fn plan(test: &str, size: u64, api: &str) -> String {
    serde_json::json!({ "test": test, "size_bytes": size, "api": api }).to_string()
}

#[test]
fn one_listener_answers_every_test_that_connectors_choose() {
    let sandbox = Sandbox::new();
    let (_listener, address) = listening(&mut sandbox.ferrow(&["perf", "listen", ANY_PORT]));
    for (api, test) in APIS.into_iter().flat_map(|api| [(api, "latency"), (api, "stream")]) {
        for (size, bytes) in [("0", 0.0), ("64", 64.0), ("9 MB", 9e6)] {
            let flags = ["--json", "--api", api, "--test", test, "--size", size];
            let report = connect(&sandbox, &address, &flags).json();
            let figure = |key: &str| report[key].as_f64();
            let rate = figure("messages_per_second").unwrap();
            assert!(rate > 0.0, "{report}");
            assert!((figure("bytes_per_second").unwrap() / rate - bytes).abs() < 0.01, "{report}");
            assert_eq!(figure("round_trip_us") > Some(0.0), test == "latency", "{report}");
        }
    }
}

#[test]
fn loans_are_written_and_read_through_every_api_with_and_without_shared_memory() {
    let sandbox = Sandbox::new();
    for address in [ANY_PORT, &format!("shm://{}", sandbox.path("socket").display())] {
        let (_listener, address) = listening(&mut sandbox.ferrow(&["perf", "listen", address]));
        for (api, test) in APIS.into_iter().flat_map(|api| [(api, "latency"), (api, "stream")]) {
            for size in ["0", "100001"] {
                let flags = ["--json", "--loan", "--api", api, "--test", test, "--size", size];
                let report = connect(&sandbox, &address, &flags).json();
                assert!(
                    report["loan"] == true && report["messages"].as_u64() > Some(0),
                    "{report}"
                );
            }
        }
    }
}

#[test]
fn the_listener_reads_a_timed_loan_to_its_last_byte() {
    let sandbox = Sandbox::new();
    let (mut listener, address) = listening(&mut sandbox.ferrow(&["perf", "listen", ANY_PORT]));
    let plan = r#"{"test": "latency", "size_bytes": 4, "api": "polled", "loan": true}"#;
    let connection = ask(&address, plan).unwrap();
    connection.send(&[0; 4][..]).unwrap();
    assert_eq!(connection.recv().unwrap().payload()[..], [0; 4]);
    connection.send(&[1, 1, 1, 0][..]).unwrap();
    listener.says("bytes have changed");
}

#[test]
fn a_listener_for_one_test_exits_and_removes_its_socket() {
    let sandbox = Sandbox::new();
    let address = format!("unix://{}", sandbox.path("socket").display());
    let (mut listener, _) = listening(&mut sandbox.ferrow(&["perf", "listen", &address, "--once"]));
    let report = String::from_utf8(connect(&sandbox, &address, &[]).succeeds()).unwrap();
    assert!(report.contains("latency, 64 bytes, polled") && report.contains("p99"), "{report}");
    assert!(listener.end().0.success());
    assert!(!sandbox.path("socket").exists());
}

#[test]
fn a_test_runs_over_shared_memory_with_a_router_on_each_side() {
    let sandbox = Sandbox::new();
    let address = format!("shm://{}", sandbox.path("socket").display());
    let (_listener, _) = listening(&mut sandbox.ferrow(&["perf", "listen", &address, "--routed"]));
    for api in APIS {
        let report = connect(&sandbox, &address, &["--routed", "--json", "--api", api]).json();
        assert!(report["messages"].as_u64() > Some(0), "{report}");
    }
}

#[test]
fn a_request_beyond_the_limits_is_rejected_with_the_reason() {
    let sandbox = Sandbox::new();
    let (_listener, address) = listening(&mut sandbox.ferrow(&["perf", "listen", ANY_PORT]));
    for (plan, reason) in [
        (&*plan("stream", u64::MAX, "polled"), "largest size"),
        (&*plan("other", 1, "polled"), "not known"),
        (r#"{"test": "stream", "size_bytes": 1, "api": "blocking", "spin_us": 9000000}"#, "spin"),
        ("", "not known"),
    ] {
        assert!(ask(&address, plan).unwrap_err().to_string().contains(reason), "{plan}");
    }
    sandbox.ferrow(&["pipe", "connect", &address]).fails(&["a `ferrow perf` listener"]);
    connect(&sandbox, &address, &["--size", "2G"]).fails(&["the most is 1GiB"]);
    connect(&sandbox, &address, &["--spin", "0"]).fails(&["--api blocking"]);
    connect(&sandbox, &address, &["--api", "async", "--spin", "0"]).fails(&["--api blocking"]);
    connect(&sandbox, &address, &[]).succeeds();
}

#[test]
fn a_connector_that_breaks_its_word_is_dropped_and_the_next_is_served() {
    let sandbox = Sandbox::new();
    for api in APIS {
        let (mut listener, address) =
            listening(&mut sandbox.ferrow(&["perf", "listen", ANY_PORT, "--timeout", "1s"]));
        for (message, complaint) in [
            (Some(Message::new("too long")), "has 8 bytes, and not 4"),
            (Some(Message::new("four").with_tag(1)), "bytes have changed"),
            (None, "nothing moved"),
        ] {
            let connection = ask(&address, &plan("stream", 4, api)).unwrap();
            message.iter().for_each(|message| connection.send_owned(message).unwrap());
            listener.says(complaint);
        }
        connect(&sandbox, &address, &[]).succeeds();
    }
}

#[test]
fn a_connector_that_never_reads_its_echoes_cannot_fill_the_listener() {
    let sandbox = Sandbox::new();
    for api in APIS {
        let mut listen = sandbox.ferrow(&["perf", "listen", ANY_PORT, "--once", "--timeout", "1s"]);
        let (mut listener, address) = listening(&mut listen);
        let connection = ask(&address, &plan("latency", 1 << 20, api)).unwrap();
        let message = Message::new(vec![0; 1 << 20]);
        let taken = (0..200).take_while(|_| connection.send_owned(&message).is_ok()).count();
        assert!(taken < 100, "it took {taken} MiB");
        gives_up(&mut listener, &["nothing moved"]);
    }
}

#[test]
fn during_a_test_a_second_connector_is_turned_away_and_ctrl_c_works() {
    let sandbox = Sandbox::new();
    let address = format!("unix://{}", sandbox.path("socket").display());
    for api in APIS {
        let (mut listener, _) = listening(&mut sandbox.ferrow(&["perf", "listen", &address]));
        let first = ask(&address, &plan("latency", 1, api)).unwrap();
        connect(&sandbox, &address, &["--api", api]).fails(&["busy with another test"]);
        first.send("x").unwrap();
        assert_eq!(first.recv().unwrap().payload(), "x");

        listener.signal(Signal::SIGINT);
        assert_eq!(listener.end().0.signal(), Some(Signal::SIGINT as i32));
        assert!(!sandbox.path("socket").exists());
    }
}
