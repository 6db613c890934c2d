//! Two hosts between which packets vanish, in one direction or both, for a while or for good.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ferrow_trials::Hosts;

const DIALLER: usize = 0;
const LISTENER: usize = 1;
/// A scheme, and the hosts whose packets are dropped.
const OUTAGES: [(&str, &[usize]); 4] = [
    ("tcp", &[DIALLER]),
    ("tcp", &[LISTENER]),
    ("tcp", &[DIALLER, LISTENER]),
    ("ofi+tcp", &[DIALLER, LISTENER]),
];
const FOR_EVER_MS: u64 = 600_000;
/// How many messages each side sends before an outage, during it and after it.
const BATCH: u64 = 200;

#[test]
fn a_short_outage_costs_nothing_and_keeps_the_socket() {
    in_each_direction(FOR_EVER_MS, FOR_EVER_MS, |pair| {
        pair.until("a packet is sent again", |pair| {
            pair.has_socket(|fields| fields[6] != "00000000")
        });
        pair.hosts.heal().unwrap();
        pair.exchange();
        assert_eq!(pair.ask("reconnects"), [0, 0]);
    });
}

#[test]
fn an_outage_past_the_keepalive_resumes_on_a_new_socket_with_nothing_lost_or_repeated() {
    const SYN_SENT: &str = "02";
    in_each_direction(400, FOR_EVER_MS, |pair| {
        pair.until("the dialler tries again", |pair| {
            pair.has_socket(|fields| fields[3] == SYN_SENT)
        });
        pair.hosts.heal().unwrap();
        pair.exchange();
        assert!(!pair.ask("reconnects").contains(&0));
    });
}

#[test]
fn a_long_outage_ends_both_sides_with_true_outcomes_and_a_new_connection_works() {
    in_each_direction(400, 2500, |pair| {
        pair.until("both sides give up", |pair| pair.ask("ended") == [1, 1]);
        let [sent, received, acknowledged, unknown, not_sent] =
            ["sent", "received", "acknowledged", "unknown", "not_sent"].map(|name| pair.ask(name));
        for (side, other) in [(DIALLER, LISTENER), (LISTENER, DIALLER)] {
            assert_eq!(acknowledged[side] + unknown[side] + not_sent[side], sent[side]);
            assert!(
                (acknowledged[side]..=acknowledged[side] + unknown[side])
                    .contains(&received[other])
            );
        }
        assert_ne!(acknowledged, [2 * BATCH; 2], "messages were acknowledged through the outage");
        pair.hosts.heal().unwrap();
        pair.connect();
    });
}

/// Runs `story` on a pair that has exchanged messages, lost its path, and sent more.
fn in_each_direction(keepalive_ms: u64, reconnect_ms: u64, story: impl Fn(&mut Pair) + Sync) {
    thread::scope(|scope| {
        for (scheme, silenced) in OUTAGES {
            let run = || {
                let mut pair = Pair::start(scheme, keepalive_ms, reconnect_ms);
                pair.connect();
                silenced.iter().for_each(|&from| pair.hosts.drop_packets(from, 1 - from).unwrap());
                pair.tell([&format!("send {BATCH}"); 2]);
                story(&mut pair);
            };
            thread::Builder::new()
                .name(format!("{scheme}, silencing {silenced:?}"))
                .spawn_scoped(scope, run)
                .unwrap();
        }
    });
}

struct Pair {
    hosts: Hosts,
    sides: [(Child, BufReader<ChildStdout>); 2],
    address: String,
}

impl Pair {
    fn start(scheme: &str, keepalive_ms: u64, reconnect_ms: u64) -> Self {
        let hosts = Hosts::new(2).unwrap();
        let sides = [DIALLER, LISTENER].map(|host| {
            let mut command = hosts.command(host, env!("CARGO_BIN_EXE_ferrow-trials"));
            command.args(["streamer", &format!("{scheme}://{}:0", hosts.address(host))]);
            command.args([keepalive_ms, reconnect_ms].map(|it| it.to_string()));
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            let answers = BufReader::new(child.stdout.take().unwrap());
            (child, answers)
        });
        let mut pair = Self { hosts, sides, address: String::new() };
        [_, pair.address] = pair.answers();
        pair
    }

    fn connect(&mut self) {
        self.tell([&format!("connect {}", self.address), "accept"]);
        self.exchange();
    }

    /// Each side sends a batch, and then all that was ever sent must arrive.
    fn exchange(&mut self) {
        self.tell([&format!("send {BATCH}"); 2]);
        let sent = self.ask("sent");
        self.until("all is delivered", |pair| {
            assert_eq!(pair.ask("ended"), [0, 0]);
            pair.ask("acknowledged") == sent && pair.ask("received") == [sent[1], sent[0]]
        });
    }

    fn tell(&mut self, commands: [impl AsRef<str>; 2]) -> [String; 2] {
        for ((child, _), command) in self.sides.iter().zip(commands) {
            writeln!(child.stdin.as_ref().unwrap(), "{}", command.as_ref()).unwrap();
        }
        self.answers()
    }

    fn answers(&mut self) -> [String; 2] {
        self.sides
            .each_mut()
            .map(|(_, answers)| answers.lines().next().expect("it has died").unwrap())
    }

    /// Each side's count of this name, or zero.
    fn ask(&mut self, name: &str) -> [u64; 2] {
        self.tell([""; 2]).map(|answer| {
            let value = answer.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
            value.map_or(0, |value| value.parse().unwrap())
        })
    }

    /// Whether either host's table of TCP sockets has such a row.
    fn has_socket(&self, is_it: impl Fn(&[&str]) -> bool) -> bool {
        self.sides.iter().any(|(child, _)| {
            let table = fs::read_to_string(format!("/proc/{}/net/tcp", child.id())).unwrap();
            table.lines().skip(1).any(|row| is_it(&Vec::from_iter(row.split_whitespace())))
        })
    }

    fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !holds(self) {
            // Each answer takes a moment, so this does not spin.
            let answers = self.tell([""; 2]);
            assert!(Instant::now() < deadline, "waited in vain until {what}: {answers:?}");
        }
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.sides.iter_mut().for_each(|(child, _)| _ = child.kill().and_then(|()| child.wait()));
    }
}
