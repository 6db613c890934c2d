//! The worker and the driver, as real processes.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use ferrow_testkit::scenario::{Driver, Processes, Script};

fn trials(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrow-trials"));
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn assert_passes(transport: &str, seeds: &str) {
    let arguments = ["scenarios", "--transport", transport, "--seeds", seeds];
    let output = trials(&arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report = String::from_utf8(output.stdout).unwrap();
    for kind in ["received", "noticed", "forward", "hold", "kill", "ended closed"] {
        assert!(report.contains(kind) && !report.contains(&format!(" 0 {kind}")), "{report}");
    }
    let shares_memory = matches!(transport, "shm" | "router");
    assert_eq!(!report.contains(" 0 arrived in place"), shares_memory, "{report}");
}

#[test]
fn routers_do_not_both_give_way_when_one_dials_again_behind_a_dial_that_it_has_closed() {
    let script = "seed 61
        a: peer 4 timeout=24h to=c
        c: stall
        c: peer 5 timeout=24h to=a
        a: disconnect 4 timeout=24h
        a: peer 2 timeout=24h to=c
        c: wait end 5";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    for _ in 0..5 {
        let mut replay = trials(&["scenarios", "--transport", "router", "--script"]);
        let output = replay.arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

macro_rules! pass_on {
    ($($test:ident: $transport:literal, $seeds:literal;)*) => {$(
        #[test]
        fn $test() {
            assert_passes($transport, $seeds);
        }
    )*};
}

pass_on! {
    scenarios_pass_on_tcp: "tcp", "75";
    scenarios_pass_on_unix: "unix", "50";
    scenarios_pass_on_shm: "shm", "50";
    scenarios_pass_on_the_out_of_band_channel: "oob", "50";
    scenarios_pass_on_the_router: "router", "75";
    scenarios_pass_on_libfabrics_tcp: "ofi+tcp", "15";
    scenarios_pass_on_libfabrics_sockets: "ofi+sockets", "15";
    scenarios_pass_on_libfabrics_shm: "ofi+shm", "15";
}

#[test]
fn a_routers_dial_that_gave_way_on_another_route_makes_no_second_connection() {
    let script = tempfile::NamedTempFile::new().unwrap();
    let steps = "b: stall
        b: accept 1
        a: accept 2
        a: peer 1 timeout=24h to=b
        a: disconnect 1 timeout=24h
        sleep 5ms
        b: peer 2 timeout=24h to=a
        b: resume";
    fs::write(&script, steps).unwrap();
    for _ in 0..10 {
        let mut replay = trials(&["scenarios", "--transport", "router", "--script"]);
        let output = replay.arg(script.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

struct Worker {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    address: String,
}

impl Worker {
    fn start() -> Self {
        let mut child = trials(&["worker", "tcp://127.0.0.1:0"]).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { address: output.next().unwrap().unwrap(), child, output }
    }

    /// The lines up to the command's `idle`.
    fn tell(&mut self, command: impl AsRef<[u8]>) -> Vec<String> {
        let input = self.child.stdin.as_mut().unwrap();
        input.write_all(&[command.as_ref(), b"\n"].concat()).unwrap();
        self.output.by_ref().map(Result::unwrap).take_while(|line| line != "idle").collect()
    }

    fn exits_in_order(mut self) -> bool {
        self.child.wait().unwrap().success()
    }
}

#[test]
fn two_workers_are_driven_by_hand() {
    let (mut client, mut server) = (Worker::start(), Worker::start());
    let mut said = server.tell("accept 1");
    said.extend(client.tell(format!("connect 1 timeout=1m to={}", server.address)));
    for command in ["wait connection 1", "send 1 id=5 bytes=70000", "wait completion 1 id=5"] {
        said.extend(client.tell(command));
    }
    assert_eq!(said, ["connected 1", "queued 1 id=5", "completed 1 id=5 acknowledged"]);
    assert_eq!(
        server.tell("wait message 1 id=5"),
        ["requested 1 accepted", "connected 1", "received 1 id=5 bytes=70000"]
    );
    client.tell("quit");
    assert!(client.exits_in_order());
    assert!(server.tell("wait end 1")[0].starts_with("ended 1 peer-aborted acknowledged=0"));
    assert!(server.exits_in_order(), "the end of its input ends it");
}

#[test]
fn a_bad_command_gets_an_error_line_and_the_worker_goes_on() {
    let mut worker = Worker::start();
    let endless = vec![b'x'; 1 << 20];
    for (command, cause) in [
        (&b"dance"[..], "\"dance\" is not a command"),
        (b"send", "id= is missing"),
        (b"send 9 id=1", "connection 9 is unknown"),
        (b"wait end 9", "connection 9 is unknown"),
        (b"drop id=4", "payload 4 is not held"),
        (b"disconnect -1", "the connection is \"-1\""),
        (b"send 9 id=1 bytes=99999999999", "where the limit is"),
        (b"connect 1 to=somewhere", "it has no scheme"),
        (b"connect 1 to=pigeon://loft:1", "the schemes served are"),
        (b"\xff\xfe", "not UTF-8"),
        (&endless, "longer than"),
    ] {
        let [line] = &worker.tell(command)[..] else { panic!("no single line says: {cause}") };
        assert!(line.starts_with("error ") && line.contains(cause), "{line}");
    }
    assert_eq!(worker.tell("\u{feff}  sync\r"), [""; 0]);
    assert!(worker.exits_in_order());
}

/// The failure of a run whose worker is this shell script.
fn failure_with(worker: &'static str, deadline: Duration) -> String {
    let processes = Processes::new(move |_| {
        let mut command = Command::new("sh");
        command.args(["-c", worker]);
        Ok(command)
    });
    let script: Script = "seed 77\na: sync".parse().unwrap();
    Driver::processes(processes.deadline(deadline)).run(&script).unwrap_err().to_string()
}

#[test]
fn a_worker_that_hangs_fails_the_run_at_the_deadline() {
    let failure = failure_with("echo any:///a; exec sleep 1000", Duration::from_millis(200));
    assert!(failure.starts_with("seed 77 breaks the promise that a worker answers"), "{failure}");
}

#[test]
fn a_worker_that_dies_fails_the_run_with_its_last_lines() {
    let worker = "echo any:///a; read command; echo out of luck >&2; exit 3";
    let failure = failure_with(worker, Duration::from_secs(60));
    for part in ["seed 77", "a died: exit status: 3", "a: sync", "a! out of luck"] {
        assert!(failure.contains(part), "{failure}");
    }
}

#[test]
fn no_worker_outlives_a_driver_that_is_killed() {
    let directory = tempfile::tempdir().unwrap();
    let script = directory.path().join("script");
    fs::write(&script, format!("b: stall\n{}", "sleep 1s\n".repeat(50_000))).unwrap();
    let mut driver = trials(&["scenarios", "--transport", "unix", "--script"]);
    let mut driver = driver.arg(script).env("TMPDIR", directory.path()).spawn().unwrap();

    let deadline = Instant::now() + Duration::from_secs(60);
    let until = |what: &str, holds: &dyn Fn() -> bool| {
        while !holds() {
            assert!(Instant::now() < deadline, "waited in vain until {what}");
            std::thread::sleep(Duration::from_millis(5));
        }
    };
    let children = format!("/proc/{0}/task/{0}/children", driver.id());
    let children = || fs::read_to_string(&children).unwrap();
    until("both workers run", &|| children().split_whitespace().count() == 2);
    let workers = children();
    driver.kill().unwrap();
    driver.wait().unwrap();
    // A process that has died has no arguments, even before it is reaped.
    let is_gone = |id| fs::read(format!("/proc/{id}/cmdline")).unwrap_or_default().is_empty();
    until("they have gone", &|| workers.split_whitespace().all(is_gone));
}
