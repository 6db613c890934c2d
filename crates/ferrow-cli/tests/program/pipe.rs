//! `ferrow pipe`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use ferrow_testkit::{Cut, Proxy};
use nix::sys::signal::Signal;

use crate::sandbox::{Run, Running, Sandbox, eventually};

pub(crate) const ANY_PORT: &str = "tcp://127.0.0.1:0";

/// Starts a listener, and returns it with its address.
pub(crate) fn listening(command: &mut Command) -> (Running, String) {
    let mut listener = command.start();
    let address = listener.says("listening on ").replace("listening on ", "");
    (listener, address)
}

/// Waits for an orderly failure whose message has all of `phrases`.
#[track_caller]
pub(crate) fn gives_up(process: &mut Running, phrases: &[&str]) {
    let (status, said) = process.end();
    assert_eq!(status.code(), Some(1), "{said}");
    assert!(phrases.iter().all(|it| said.contains(it)), "{phrases:?} not in: {said}");
}

#[track_caller]
fn finishes(process: &mut Running) {
    let (status, said) = process.end();
    assert!(status.success(), "{said}");
}

/// A listener that writes to the file `out`.
fn listen(sandbox: &Sandbox, arguments: &[&str]) -> (Running, String) {
    let out = File::create(sandbox.path("out")).unwrap();
    listening(sandbox.ferrow(&["pipe", "listen"]).args(arguments).stdout(out))
}

/// A connector that reads `size` random bytes, from the file `in`.
fn connect(sandbox: &Sandbox, address: &str, size: usize) -> Command {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    sandbox.write("in", bytes);
    let mut command = sandbox.ferrow(&["pipe", "connect", address]);
    command.stdin(File::open(sandbox.path("in")).unwrap());
    command
}

#[track_caller]
fn assert_arrived(sandbox: &Sandbox) {
    let [sent, arrived] = ["in", "out"].map(|name| fs::read(sandbox.path(name)).unwrap());
    assert!(sent == arrived, "{} bytes differ from the {} sent", arrived.len(), sent.len());
}

/// Both sides of a pipe whose input is typed by the test.
struct Conversation {
    listener: Running,
    connector: Running,
    address: String,
}

impl Conversation {
    fn start(sandbox: &Sandbox, address: &str, timeout: &str) -> Self {
        let pipe = |side, address| sandbox.ferrow(&["pipe", side, address, "--timeout", timeout]);
        let (listener, address) = listening(pipe("listen", address).stdout(Stdio::piped()));
        let connector = pipe("connect", &address).stdin(Stdio::piped()).start();
        let mut conversation = Self { listener, connector, address: address.clone() };
        conversation.pass(b"hello");
        conversation
    }

    fn pass(&mut self, text: &[u8]) {
        let mut arrived = vec![0; text.len()];
        self.connector.child.stdin.as_mut().unwrap().write_all(text).unwrap();
        self.listener.child.stdout.as_mut().unwrap().read_exact(&mut arrived).unwrap();
        assert_eq!(arrived, text);
    }

    fn finish(mut self) {
        drop(self.connector.child.stdin.take());
        finishes(&mut self.connector);
        finishes(&mut self.listener);
    }
}

#[test]
fn all_of_the_input_is_written_by_the_time_the_connector_exits() {
    let sandbox = Sandbox::new();
    let unix = format!("unix://{}", sandbox.path("socket").display());
    for address in [ANY_PORT, &unix] {
        for size in [0, 1, 20 << 20] {
            let (mut listener, address) = listen(&sandbox, &[address]);
            connect(&sandbox, &address, size).succeeds();
            assert_arrived(&sandbox);
            finishes(&mut listener);
        }
    }
}

fn survives_cuts(size: usize, distances: Range<u64>, least_cuts: u64) {
    let sandbox = Sandbox::new();
    let (mut listener, address) = listen(&sandbox, &[ANY_PORT]);
    let mut random = fastrand::Rng::with_seed(distances.end);
    // Only handshakes and acknowledgements flow back, so cuts on that side come sooner.
    let plan = move || Cut::after(random.u64(distances.clone()), random.u64(..1500));
    let proxy = Proxy::start(&address.parse().unwrap(), plan).unwrap();
    connect(&sandbox, &proxy.address().to_string(), size).succeeds();
    assert_arrived(&sandbox);
    assert!(proxy.cuts() >= least_cuts, "only {} cuts", proxy.cuts());
    finishes(&mut listener);
}

#[test]
fn a_pipe_survives_a_cut_every_few_hundred_bytes() {
    survives_cuts(64 << 10, 0..1000, 64);
}

#[test]
fn a_pipe_survives_cuts_with_megabytes_in_flight() {
    survives_cuts(32 << 20, 0..2 << 20, 16);
}

#[test]
fn input_that_trickles_is_passed_on_across_a_pause_longer_than_the_timeout() {
    let sandbox = Sandbox::new();
    let mut pipe = Conversation::start(&sandbox, ANY_PORT, "2s");
    // The pause lasts for as long as another connector takes to give up.
    let nowhere = format!("unix://{}", sandbox.path("nowhere").display());
    sandbox.ferrow(&["pipe", "connect", &nowhere, "--wait", "--timeout", "3s"]).fails(&["nowhere"]);
    b"no newline".chunks(1).for_each(|byte| pipe.pass(byte));
    pipe.finish();
}

#[test]
fn a_stalled_output_holds_the_input_back_and_loses_nothing() {
    let sandbox = Sandbox::new();
    let (mut reader, output) = UnixStream::pair().unwrap();
    output.set_nonblocking(true).unwrap();
    let (mut listener, address) =
        listening(sandbox.ferrow(&["pipe", "listen", ANY_PORT]).stdout(OwnedFd::from(output)));
    let size = 96 << 20;
    let mut connector = connect(&sandbox, &address, size).start();

    let taken = || {
        let info = fs::read_to_string(format!("/proc/{}/fdinfo/0", connector.child.id())).unwrap();
        info.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let mut readings = Vec::new();
    eventually(|| {
        readings.push(taken());
        readings.last_chunk().is_some_and(|[then, .., now]: &[_; 100]| then == now && *now > 0)
    });
    assert!(taken() < 32 << 20, "{} bytes are held", taken());

    std::io::copy(&mut reader, &mut File::create(sandbox.path("out")).unwrap()).unwrap();
    finishes(&mut connector);
    finishes(&mut listener);
    assert_arrived(&sandbox);
}

#[test]
fn both_sides_fail_when_the_output_is_closed_or_full() {
    let sandbox = Sandbox::new();
    for size in [1, 20 << 20] {
        let closed = Stdio::from(std::io::pipe().unwrap().1);
        let full = Stdio::from(File::create("/dev/full").unwrap());
        for (output, cause) in [(closed, "Broken pipe"), (full, "No space left")] {
            let (mut listener, address) =
                listening(sandbox.ferrow(&["pipe", "listen", ANY_PORT]).stdout(output));
            connect(&sandbox, &address, size).fails(&["the listener says", cause]);
            gives_up(&mut listener, &["standard output", cause]);
        }
    }
}

#[test]
fn input_that_cannot_be_read_is_not_taken_for_its_end() {
    let sandbox = Sandbox::new();
    let (mut listener, address) = listen(&sandbox, &[ANY_PORT]);
    let folder = File::open(sandbox.path("tmp")).unwrap();
    connect(&sandbox, &address, 0).stdin(folder).fails(&["cannot read standard input"]);
    gives_up(&mut listener, &["0 bytes written"]);
}

#[test]
fn a_connector_with_silent_input_notices_a_lost_listener_and_says_what_was_acknowledged() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let sandbox = Sandbox::new();
        let mut pipe = Conversation::start(&sandbox, ANY_PORT, "2s");
        // The listener logs this caller in a later turn than the one that acknowledged.
        send_garbage(&pipe.address);
        pipe.listener.says("turned away");
        pipe.listener.signal(signal);
        gives_up(&mut pipe.connector, &["5 bytes acknowledged"]);
    }
}

#[test]
fn a_listener_fails_when_its_connector_is_killed() {
    let sandbox = Sandbox::new();
    let mut pipe = Conversation::start(&sandbox, ANY_PORT, "2s");
    pipe.connector.signal(Signal::SIGKILL);
    gives_up(&mut pipe.listener, &["5 bytes written"]);
}

fn send_garbage(address: &str) {
    let mut caller = TcpStream::connect(address.strip_prefix("tcp://").unwrap()).unwrap();
    caller.write_all(&b"GET / HTTP/1.1\r\n".repeat(20)).unwrap();
    _ = caller.read_to_end(&mut Vec::new());
}

#[test]
fn other_callers_are_turned_away_and_the_pipe_goes_on() {
    let sandbox = Sandbox::new();
    let mut pipe = Conversation::start(&sandbox, ANY_PORT, "20s");
    send_garbage(&pipe.address);
    pipe.listener.says("protocol error");
    connect(&sandbox, &pipe.address, 1).fails(&["already has its connector"]);
    sandbox.ferrow(&["perf", "connect", &pipe.address]).fails(&["a `ferrow pipe` listener"]);
    pipe.pass(b"still here");
    pipe.finish();
}

#[test]
fn ctrl_c_removes_the_socket_and_fails_the_other_side() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("socket");
    let mut pipe = Conversation::start(&sandbox, &format!("unix://{}", path.display()), "20s");
    assert!(path.exists());
    pipe.listener.signal(Signal::SIGINT);
    assert_eq!(pipe.listener.end().0.signal(), Some(Signal::SIGINT as i32));
    assert!(!path.exists());
    gives_up(&mut pipe.connector, &["bytes acknowledged"]);
}

#[test]
fn ctrl_c_at_full_speed_reaches_the_other_side_without_a_timeout() {
    let sandbox = Sandbox::new();
    let pipe = |side, address: &str| sandbox.ferrow(&["pipe", side, address, "--timeout", "1h"]);
    for stopped in 0..2 {
        let (mut listener, address) = listening(pipe("listen", ANY_PORT).stdout(Stdio::piped()));
        let connector = pipe("connect", &address).stdin(File::open("/dev/zero").unwrap()).start();
        let mut output = listener.child.stdout.take().unwrap();
        output.read_exact(&mut vec![0; 20 << 20]).unwrap();
        let mut sides = [listener, connector];
        sides[stopped].signal(Signal::SIGINT);
        std::io::copy(&mut output, &mut std::io::sink()).unwrap();
        gives_up(&mut sides[1 - stopped], &["failed with"]);
    }
}

#[test]
fn only_a_connector_with_the_secret_gets_in() {
    let sandbox = Sandbox::new();
    sandbox.write("secret", "open sesame\r\n");
    let (mut listener, address) = listen(&sandbox, &[ANY_PORT, "--secret-file", "secret"]);
    connect(&sandbox, &address, 9).fails(&["authentication failed", "FERROW_SECRET"]);
    connect(&sandbox, &address, 9).env("FERROW_SECRET", "barley").fails(&["authentication"]);
    connect(&sandbox, &address, 9).env("FERROW_SECRET", "open sesame").succeeds();
    finishes(&mut listener);
    assert_arrived(&sandbox);
}

#[test]
fn listening_beyond_loopback_takes_a_secret_or_an_opt_in() {
    let sandbox = Sandbox::new();
    sandbox
        .ferrow(&["pipe", "listen", "tcp://0.0.0.0:0"])
        .fails(&["shared secret", "--admit-anyone"]);
}

#[test]
fn a_connector_waits_for_its_listener_only_when_asked() {
    let sandbox = Sandbox::new();
    let address = format!("unix://{}", sandbox.path("socket").display());
    connect(&sandbox, &address, 9).fails(&["cannot connect", "--wait"]);
    let mut connector = connect(&sandbox, &address, 9).arg("--wait").start();
    finishes(&mut listen(&sandbox, &[&address]).0);
    finishes(&mut connector);
    assert_arrived(&sandbox);
}
