//! The delivery promise, under seeded faults. Even seeds encrypt, and every other one of those has
//! its bytes altered too.

use std::time::Duration;

use ferrow_core::{
    Class, ConnectOptions, ConnectionId, EndReason, Message, Outcome, SendError, Token,
};
use ferrow_testkit::{Clock, Faults, NodeId, Simulator, Stage};
use ferrow_wire::Settings;

const MESSAGES: u64 = 40;

fn message(number: u64) -> Message {
    let mut random = fastrand::Rng::with_seed(number);
    let longest = [1, 40, 40, 600, 20_000, 90_000][random.usize(..6)];
    let mut bytes = vec![0; random.usize(..longest)];
    random.fill(&mut bytes);
    let metadata = bytes[..bytes.len().min(random.usize(..3) * 10)].to_vec();
    Message::new(bytes).with_tag(number).with_metadata(metadata)
}

struct Run {
    simulator: Simulator,
    stage: Stage,
    random: fastrand::Rng,
    hosts: [ferrow_testkit::Host; 2],
    ends: [(NodeId, ConnectionId); 2],
    sent: [u64; 2],
}

impl Run {
    fn new(seed: u64, class: Class) -> Self {
        let (simulator, mut random) = (Simulator::new(seed), fastrand::Rng::with_seed(seed));
        let mut stage = Stage::new(simulator.clone());
        let mut hosts = [simulator.host(), simulator.host()];
        if seed % 2 == 1 {
            hosts = hosts.map(ferrow_testkit::Host::with_plaintext);
        }
        let secret = ferrow_core::Secret::from_key([7; 32]);
        let [client, server] = hosts.each_ref().map(|host| {
            let settings = Settings::default()
                .send_queue_bytes(random.usize(1..200_000))
                .receive_window_bytes(random.usize(2000..200_000))
                .keepalive(Some(Duration::from_millis(300)));
            stage.add(host.transport(settings, Some(&secret)).unwrap())
        });
        let faults = Faults::default()
            .delay(Duration::from_micros(random.u64(..2000)))
            .partial_io()
            .buffer_bytes(random.usize(500..100_000))
            .cut_every(1..random.u64(2000..200_000))
            .stall_every(1..300_000, Duration::from_millis(600));
        simulator.set_faults(faults.clone());
        let address = stage[server].transport.listen(&"sim://server:1".parse().unwrap()).unwrap();
        let (outgoing, incoming) =
            stage.connect(client, server, &address, &ConnectOptions::default().with_class(class));
        // An altered first handshake would look like a wrong secret.
        if seed.is_multiple_of(4) {
            simulator.set_faults(faults.alter_every(0..random.u64(3000..100_000)));
            simulator.cut();
        }
        Self {
            simulator,
            stage,
            random,
            hosts,
            ends: [(client, outgoing), (server, incoming)],
            sent: [0; 2],
        }
    }

    /// Has both sides send, and pause now and then, until each has sent `count`.
    fn exchange(&mut self, count: u64) {
        while self.sent != [count; 2] {
            let side = self.random.usize(..2);
            let ((node, connection), number) = (self.ends[side], self.sent[side]);
            let transport = &mut self.stage[node].transport;
            transport.set_paused(connection, self.random.u8(..8) == 0).unwrap();
            let result = match (number < count, self.random.bool()) {
                (false, _) => Err(SendError::Full),
                (true, true) => {
                    transport.send(connection, message(number).borrowed(), Some(Token(number)))
                }
                (true, false) => {
                    transport.send_owned(connection, &message(number), Some(Token(number)))
                }
            };
            match result {
                Ok(()) => self.sent[side] += 1,
                Err(error) => assert_eq!(error, SendError::Full),
            }
            if result.is_err() || self.random.bool() {
                self.stage.run_for(Duration::from_micros(self.random.u64(1..20_000)));
            }
        }
        for (node, connection) in self.ends {
            self.stage[node].transport.set_paused(connection, false).unwrap();
        }
    }

    /// Checks that what `side` sent arrived whole, in order and once, and that no outcome lies.
    /// Returns the numbers that arrived.
    fn audit(&mut self, side: usize) -> Vec<u64> {
        let ((sender, outgoing), (receiver, incoming)) = (self.ends[side], self.ends[1 - side]);
        let (_, totals) = self.stage.end_of(sender, outgoing);
        let received = self.stage[receiver].received(incoming);
        assert!(received.iter().all(|got| got.borrowed() == message(got.tag()).borrowed()));
        let arrived: Vec<_> = received.iter().map(Message::tag).collect();
        assert!(arrived.is_sorted_by(|a, b| a < b), "{arrived:?}");

        let mut completions = self.stage[sender].completions();
        completions.sort_by_key(|(token, _)| *token);
        assert!(completions.iter().map(|(token, _)| token.0).eq(0..self.sent[side]));
        for (Token(number), outcome) in &completions {
            assert_ne!(
                *outcome,
                if arrived.contains(number) { Outcome::NotSent } else { Outcome::Acknowledged }
            );
        }
        let count =
            |wanted| completions.iter().filter(|(_, outcome)| *outcome == wanted).count() as u64;
        let counted = [Outcome::Acknowledged, Outcome::Unknown, Outcome::NotSent].map(count);
        assert_eq!(counted, [totals.acknowledged, totals.unknown, totals.not_sent]);
        arrived
    }

    fn close(&mut self) -> usize {
        let side = self.random.usize(..2);
        let (node, connection) = self.ends[side];
        self.stage[node].transport.close(connection, Duration::from_secs(100)).unwrap();
        for (node, connection) in self.ends {
            self.stage.end_of(node, connection);
        }
        side
    }
}

/// Runs `story` for each seed, and names the seed that fails. `FERROW_SEED_SCALE=100` tries a
/// hundred times as many.
fn for_seeds(count: u64, story: fn(u64)) {
    let scale = std::env::var("FERROW_SEED_SCALE").map_or(1, |scale| scale.parse().unwrap());
    for seed in 0..count * scale {
        assert!(std::panic::catch_unwind(|| story(seed)).is_ok(), "seed {seed} failed");
    }
}

#[test]
fn everything_arrives_once_and_in_order_across_cuts_and_stalls() {
    for_seeds(150, |seed| {
        let mut run = Run::new(seed, Class::ReliableOrdered);
        run.exchange(MESSAGES);
        let closer = run.close();
        for side in 0..2 {
            assert!(run.audit(side).into_iter().eq(0..MESSAGES));
            let (node, connection) = run.ends[side];
            assert!(run.stage.end_of(node, connection).1.all_acknowledged());
        }
        let (node, connection) = run.ends[1 - closer];
        assert_eq!(run.stage.end_of(node, connection).0, EndReason::PeerClosed);
    });
}

#[test]
fn no_outcome_lies_when_a_side_is_killed() {
    for_seeds(150, |seed| {
        let mut run = Run::new(seed, Class::ReliableOrdered);
        run.exchange(1 + seed % MESSAGES);
        run.hosts[run.random.usize(..2)].crash();
        for (node, connection) in run.ends {
            run.stage.end_of(node, connection);
        }
        for side in 0..2 {
            let arrived = run.audit(side);
            assert!(
                arrived.iter().copied().eq(0..arrived.len() as u64),
                "there is a gap: {arrived:?}"
            );
        }
    });
}

#[test]
fn an_unreliable_connection_outlives_cuts_and_owns_up_to_its_losses() {
    for_seeds(150, |seed| {
        let mut run = Run::new(seed, Class::Unreliable);
        run.exchange(MESSAGES);
        run.close();
        run.audit(0);
        run.audit(1);
    });
}

#[test]
fn one_seed_gives_one_run() {
    let trace = |seed| {
        let mut run = Run::new(seed, Class::ReliableOrdered);
        let started = run.simulator.now();
        run.exchange(MESSAGES);
        let counters = run
            .ends
            .map(|(node, connection)| run.stage[node].transport.counters(connection).unwrap());
        (run.simulator.now() - started, counters)
    };
    assert_eq!(trace(3), trace(3));
    assert_ne!(trace(3), trace(4));
    assert!(trace(3).1[0].reconnects > 0);
}

#[test]
fn peers_that_dial_each_other_at_any_moment_end_up_with_one_connection() {
    for_seeds(600, |seed| {
        let (simulator, mut random) = (Simulator::new(seed), fastrand::Rng::with_seed(seed));
        simulator.set_faults(
            Faults::default().delay(Duration::from_millis(1)).partial_io().cut_every(1..3000),
        );
        let mut stage = Stage::new(simulator.clone());
        let nodes = [(); 2].map(|()| stage.add(simulator.transport()));
        let addresses = nodes.map(|node| {
            stage[node].transport.listen(&"sim://one-host:0".parse().unwrap()).unwrap()
        });
        let options = ConnectOptions::default().with_timeout(Duration::from_secs(60));
        for side in 0..2 {
            stage[nodes[side]].accepts = random.bool();
            let transport = &mut stage[nodes[side]].transport;
            let connection = transport.peer(&addresses[1 - side], &options).unwrap();
            (0..5).for_each(|tag| {
                transport.send_owned(connection, &Message::new("row").with_tag(tag), None).unwrap()
            });
            stage.run_for(Duration::from_micros(random.u64(..3000)));
        }
        let is_settled = |stage: &Stage, node: NodeId| matches!(stage[node].open()[..], [only] if stage[node].received(only).iter().map(Message::tag).eq(0..5));
        stage.until("one connection has everything", |stage| {
            nodes.iter().all(|node| is_settled(stage, *node))
        });
        simulator.set_faults(Faults::default());
        stage.run_for(Duration::from_secs(60));
        assert!(nodes.iter().all(|node| is_settled(&stage, *node)));
    });
}
