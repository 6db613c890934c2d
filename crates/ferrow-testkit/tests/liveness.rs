//! What silence, slowness and restarts lead to, in virtual time.

use std::time::Duration;

use ferrow_core::{
    Address, ConnectOptions, ConnectionId, EndReason, Event, Message, Outcomes, SendError,
};
use ferrow_testkit::{Faults, Host, NodeId, Simulator, Stage};
use ferrow_wire::Settings;

struct Pair {
    simulator: Simulator,
    stage: Stage,
    server_host: Host,
    client: NodeId,
    server: NodeId,
    outgoing: ConnectionId,
    incoming: ConnectionId,
}

fn address() -> Address {
    "sim://server:1".parse().unwrap()
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl Pair {
    fn with(server_settings: Settings) -> Self {
        let simulator = Simulator::new(1);
        let (mut stage, server_host) = (Stage::new(simulator.clone()), simulator.host());
        let client = stage.add(simulator.transport());
        let server = stage.add(server_host.transport(server_settings, None).unwrap());
        let (outgoing, incoming) = stage.join(client, server, &address());
        stage.run_for(Duration::from_millis(1));
        Self { simulator, stage, server_host, client, server, outgoing, incoming }
    }

    fn connected() -> Self {
        Self::with(Settings::default())
    }

    fn send(&mut self, bytes: usize) {
        self.stage[self.client]
            .transport
            .send_owned(self.outgoing, &Message::new(vec![1; bytes]), None)
            .unwrap();
    }

    fn await_messages(&mut self, count: usize) {
        self.stage.until("they arrive", |stage| {
            stage[self.server].received(self.incoming).len() == count
        });
    }

    fn reconnects(&self) -> u64 {
        self.stage[self.client]
            .transport
            .counters(self.outgoing)
            .expect("it is still open")
            .reconnects
    }

    fn client_end(&mut self) -> (EndReason, Outcomes) {
        self.stage.end_of(self.client, self.outgoing)
    }
}

#[test]
fn heartbeats_keep_an_idle_connection_open_at_the_pace_that_the_peer_asks_for() {
    let mut pair = Pair::with(Settings::default().keepalive(Some(Duration::from_millis(500))));
    pair.stage.run_for(seconds(600));
    assert_eq!(pair.reconnects(), 0);
}

#[test]
fn a_message_that_takes_longer_than_the_keepalive_counts_as_life() {
    let mut pair = Pair::connected();
    pair.simulator.set_faults(Faults::default().buffer_bytes(10_000).delay(seconds(1)));
    let started = pair.stage.now();
    pair.send(1_000_000);
    pair.await_messages(1);
    assert!(pair.stage.now() - started > seconds(30));
    assert_eq!(pair.reconnects(), 0);
}

#[test]
fn a_paused_receiver_keeps_the_connection_alive_and_can_still_send() {
    let mut pair = Pair::with(Settings::default().receive_window_bytes(1000));
    pair.stage[pair.server].transport.set_paused(pair.incoming, true).unwrap();
    pair.send(100_000);
    pair.stage[pair.server].transport.send(pair.incoming, "back".into(), None).unwrap();
    pair.stage.run_for(seconds(600));

    let counters = pair.stage[pair.server].transport.counters(pair.incoming).unwrap();
    assert_eq!(
        (counters.bytes_received, counters.messages_acknowledged, counters.reconnects),
        (1000, 1, 0)
    );
    pair.stage[pair.server].transport.set_paused(pair.incoming, false).unwrap();
    pair.await_messages(1);
}

#[test]
fn a_sender_on_a_channel_that_waits_for_credit_goes_on_with_its_heartbeats() {
    let simulator = Simulator::new(1);
    let mut stage = Stage::new(simulator.clone());
    let settings = Settings::default().local_keepalive(Some(seconds(1))).receive_window_bytes(1000);
    let [client, server] = [(); 2].map(|()| {
        stage.add(simulator.host().with_shared_memory().transport(settings.clone(), None).unwrap())
    });
    let (outgoing, incoming) = stage.join(client, server, &address());
    stage[server].transport.set_paused(incoming, true).unwrap();
    stage[client].transport.send(outgoing, [1; 5000][..].into(), None).unwrap();
    stage.run_for(seconds(60));
    stage[server].transport.set_paused(incoming, false).unwrap();
    stage.until("it arrives", |stage| stage[server].received(incoming).len() == 1);
}

#[test]
fn a_partition_that_heals_in_time_loses_nothing() {
    let mut pair = Pair::connected();
    pair.simulator.set_partitioned(true);
    pair.send(10);
    pair.stage.run_for(seconds(18));
    pair.simulator.set_partitioned(false);
    pair.await_messages(1);
    assert_eq!(pair.reconnects(), 1);
}

#[test]
fn a_lasting_partition_lapses_on_both_sides() {
    let mut pair = Pair::connected();
    pair.simulator.set_partitioned(true);
    let started = pair.stage.now();
    pair.send(10);
    assert_eq!(
        pair.client_end(),
        (EndReason::KeepaliveLapsed, Outcomes { unknown: 1, ..Outcomes::default() })
    );
    assert_eq!(pair.stage.end_of(pair.server, pair.incoming).0, EndReason::KeepaliveLapsed);
    assert_eq!((pair.stage.now() - started).as_secs_f32().round(), 25.0);
}

#[test]
fn an_owner_that_was_slow_to_poll_does_not_blame_its_peer() {
    let mut pair = Pair::with(Settings::default().keepalive(None));
    pair.stage[pair.client].frozen = true;
    pair.stage.run_for(seconds(60));
    pair.stage[pair.client].frozen = false;
    pair.send(10);
    pair.await_messages(1);
    assert_eq!(pair.reconnects(), 0);
}

#[test]
fn a_killed_listener_is_given_up_once_it_has_refused_for_a_second() {
    let mut pair = Pair::connected();
    pair.server_host.crash();
    let started = pair.stage.now();
    pair.stage.run_for(seconds(1) / 2);
    pair.send(10);
    let (reason, outcomes) = pair.client_end();
    assert!(
        matches!(&reason, EndReason::PeerLost(cause) if cause.contains("refused")),
        "{reason:?}"
    );
    assert_eq!(outcomes, Outcomes { not_sent: 1, ..Outcomes::default() });
    assert_eq!((pair.stage.now() - started).as_secs(), 1);
}

#[test]
fn a_restarted_listener_is_told_from_a_reconnect_and_gets_no_replay() {
    let mut pair = Pair::connected();
    pair.stage[pair.server].frozen = true;
    pair.send(10);
    pair.stage.run_for(seconds(1));
    pair.server_host.crash();
    let successor = pair.stage.add(pair.simulator.transport());
    pair.stage[successor].transport.listen(&address()).unwrap();

    assert_eq!(
        pair.client_end(),
        (EndReason::PeerRestarted, Outcomes { unknown: 1, ..Outcomes::default() })
    );
    assert_eq!(pair.stage[successor].requests(), []);
}

#[test]
fn a_path_that_connects_but_carries_nothing_is_given_up() {
    let mut pair = Pair::connected();
    // The dialler's handshake is 92 bytes and its first frame 32, so no data gets through.
    pair.simulator.set_faults(Faults::default().cut_every(126..127));
    pair.simulator.cut();
    pair.send(1000);
    let (_, outcomes) = pair.client_end();
    assert_eq!(outcomes.acknowledged, 0);
}

#[test]
fn a_failed_network_ends_every_connection_and_then_the_endpoint() {
    let mut pair = Pair::connected();
    pair.server_host.crash();
    let (reason, _) = pair.stage.end_of(pair.server, pair.incoming);
    assert!(matches!(reason, EndReason::EndpointFailed(_)), "{reason:?}");
    let server = &mut pair.stage[pair.server];
    assert!(matches!(server.events.last(), Some(Event::EndpointFailed { .. })));
    assert!(server.transport.connect(&address(), &ConnectOptions::default()).is_err());
}

#[test]
fn an_owner_that_takes_a_minute_to_decide_is_asked_once() {
    let mut pair = Pair::connected();
    pair.stage[pair.server].accepts = false;
    let patient = ConnectOptions::default().with_timeout(seconds(90));
    let second = pair.stage[pair.client].transport.connect(&address(), &patient).unwrap();
    pair.stage.run_for(seconds(60));

    let [_, request] = pair.stage[pair.server].requests()[..] else { panic!("asked again") };
    pair.stage[pair.server].transport.accept(request).unwrap();
    pair.stage.until("it opens", |stage| stage[pair.client].open().contains(&second));
}

#[test]
fn a_sender_learns_the_peers_size_limit() {
    let mut pair = Pair::with(Settings::default().max_payload_bytes(100));
    let refused = pair.stage[pair.client].transport.send(pair.outgoing, (&[0; 101]).into(), None);
    assert!(matches!(refused, Err(SendError::TooLarge { size: 101, limit: 100, .. })));
    pair.send(100);
    pair.await_messages(1);
}

#[test]
fn a_request_past_the_connection_limit_is_rejected_with_the_reason() {
    let mut pair = Pair::with(Settings::default().max_connections(1));
    let second =
        pair.stage[pair.client].transport.connect(&address(), &ConnectOptions::default()).unwrap();
    let (reason, _) = pair.stage.end_of(pair.client, second);
    assert_eq!(reason, EndReason::Rejected("the limit of 1 connections is reached".into()));
}

#[test]
fn the_round_trip_time_follows_the_network() {
    let mut pair = Pair::connected();
    pair.simulator.set_faults(Faults::default().delay(Duration::from_millis(100)));
    for _ in 0..50 {
        pair.send(10);
        pair.stage.run_for(seconds(1));
    }
    let measured =
        pair.stage[pair.client].transport.counters(pair.outgoing).unwrap().round_trip.unwrap();
    assert!((50..150).contains(&measured.as_millis()), "{measured:?}");
}

#[test]
fn asking_for_a_peer_that_dialled_first_and_then_restarted_reaches_its_successor() {
    let simulator = Simulator::new(1);
    let (mut stage, host) = (Stage::new(simulator.clone()), simulator.host());
    let (first, survivor) = (
        stage.add(host.transport(Settings::default(), None).unwrap()),
        stage.add(simulator.transport()),
    );
    let own = stage[survivor].transport.listen(&"sim://survivor:1".parse().unwrap()).unwrap();
    stage[first].transport.listen(&address()).unwrap();
    for (node, address) in [(first, &own), (survivor, &address())] {
        stage[node].transport.peer(address, &ConnectOptions::default()).unwrap();
        stage.run_for(seconds(1));
    }

    host.crash();
    let successor = stage.add(simulator.transport());
    stage[successor].transport.listen(&address()).unwrap();
    stage.run_for(seconds(1));
    stage[survivor].transport.peer(&address(), &ConnectOptions::default()).unwrap();
    stage.run_for(seconds(1));
    assert_eq!(stage[successor].open().len(), 1);
}

#[test]
fn a_listener_waits_for_a_dialler_that_is_slower_to_notice_but_not_for_ever() {
    for (keepalive, resumes) in [(60, true), (1_000_000, false)] {
        let mut pair = Pair::connected();
        let settings = Settings::default().keepalive(Some(seconds(keepalive)));
        let slow = pair.stage.add(pair.simulator.host().transport(settings, None).unwrap());
        let (_, incoming) =
            pair.stage.connect(slow, pair.server, &address(), &ConnectOptions::default());
        pair.simulator.set_partitioned(true);
        pair.simulator.set_partitioned(false);
        pair.stage.run_for(seconds(700));
        assert_eq!(pair.stage[pair.server].end_of(incoming).is_none(), resumes);
    }
}

#[test]
fn a_close_is_not_called_orderly_when_the_peer_gave_up_its_messages_unheard() {
    let mut pair = Pair::connected();
    pair.simulator.set_partitioned(true);
    let server = &mut pair.stage[pair.server].transport;
    server.send(pair.incoming, "lost".into(), None).unwrap();
    server.close(pair.incoming, Duration::ZERO).unwrap();
    pair.simulator.set_partitioned(false);
    pair.stage[pair.client].transport.close(pair.outgoing, seconds(100)).unwrap();
    assert!(matches!(pair.client_end().0, EndReason::PeerAborted(_)));
}

#[test]
fn a_stranger_on_the_port_cannot_end_a_connection() {
    let simulator = Simulator::new(1);
    let mut stage = Stage::new(simulator.clone());
    let hosts = [(); 3].map(|()| simulator.host());
    let [client, server, stranger] =
        [(0, "ours"), (1, "ours"), (2, "theirs")].map(|(host, secret)| {
            let secret = ferrow_core::Secret::new(secret).unwrap();
            stage.add(hosts[host].transport(Settings::default(), Some(&secret)).unwrap())
        });
    let (outgoing, _) = stage.join(client, server, &address());
    hosts[1].crash();
    stage[stranger].transport.listen(&address()).unwrap();
    stage.run_for(seconds(10));
    assert_eq!(stage[client].open(), [outgoing]);
    assert!(matches!(stage.end_of(client, outgoing).0, EndReason::Unauthorized(_)));
}

#[test]
fn an_owner_that_stalls_amid_a_backlog_does_not_blame_its_peers() {
    let mut pair = Pair::with(Settings::default().reconnect_timeout(Duration::ZERO));
    let patient = Settings::default().keepalive(None);
    let client = pair.stage.add(pair.simulator.host().transport(patient, None).unwrap());
    let ends: Vec<_> = (0..12)
        .map(|_| pair.stage.connect(client, pair.server, &address(), &ConnectOptions::default()))
        .collect();
    for (outgoing, _) in &ends {
        (0..250)
            .for_each(|_| pair.stage[client].transport.send(*outgoing, "".into(), None).unwrap());
    }
    pair.stage.until("some are read", |stage| {
        ends.iter().any(|(_, incoming)| !stage[pair.server].received(*incoming).is_empty())
    });
    for _ in 0..4 {
        pair.stage[pair.server].frozen = true;
        pair.stage.run_for(seconds(30));
        pair.stage[pair.server].frozen = false;
        pair.stage.run_for(Duration::from_nanos(1));
    }
    assert!(ends.iter().all(|(_, incoming)| pair.stage[pair.server].end_of(*incoming).is_none()));
}

#[test]
fn an_owner_that_was_slow_to_poll_many_busy_channels_blames_none_of_their_peers() {
    let simulator = Simulator::new(1);
    let mut stage = Stage::new(simulator.clone());
    let [client, server] = [None, Some(seconds(1))].map(|keepalive| {
        let settings = Settings::default().local_keepalive(keepalive);
        stage.add(simulator.host().with_shared_memory().transport(settings, None).unwrap())
    });
    stage[server].transport.listen(&address()).unwrap();
    let usual = ConnectOptions::default();
    let ends = [(); 16].map(|()| stage.connect(client, server, &address(), &usual));
    stage[server].frozen = true;
    for (outgoing, _) in ends.repeat(300) {
        stage[client].transport.send(outgoing, "row".into(), None).unwrap();
    }
    stage.run_for(seconds(5));
    stage[server].frozen = false;
    stage.run_for(seconds(5));
    assert_eq!(stage[server].open().len(), ends.len(), "{:?}", stage[server].events.last());
    assert!(ends.iter().all(|(_, incoming)| stage[server].received(*incoming).len() == 300));
}
