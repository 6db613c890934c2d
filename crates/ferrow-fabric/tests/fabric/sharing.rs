//! Many connections on one queue, and who gets near it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use ferrow_core::{
    Access, Address, ConnectOptions, Event, Message, Region, Secret, Token, Transfer,
    TransportFactory,
};
use ferrow_fabric::{FabricBuilder, Settings};

use crate::process::{alone, holdings};
use crate::rma::run;
use crate::{noise, pair};

on_every_provider![
    a_peer_that_has_stopped_holds_up_no_other,
    a_stranger_has_nothing_of_the_providers_opened,
    a_close_in_the_middle_of_a_read_harms_no_other_connection
];

fn with_secret() -> FabricBuilder {
    FabricBuilder::new().secret(Secret::new("open sesame").unwrap())
}

fn a_peer_that_has_stopped_holds_up_no_other(address: &Address) {
    for plaintext in [false, true] {
        let builder =
            with_secret().plaintext(plaintext).settings(Settings::default().keepalive(None));
        let (mut stage, [client, server]) = pair(&builder);
        let bound = stage[server].transport.listen(address).unwrap();
        let sleepers = [(); 3].map(|()| {
            let sleeper = stage.add(builder.create().unwrap());
            (sleeper, stage.connect(sleeper, server, &bound, &ConnectOptions::default()))
        });
        let (outgoing, incoming) =
            stage.connect(client, server, &bound, &ConnectOptions::default());

        // Each stops in the middle of what it sends, and with the server's queue to it full.
        let large = Message::new(noise(1 << 20));
        let _stopped = sleepers.map(|(sleeper, (its_end, servers_end))| {
            let mut node = stage.remove(sleeper);
            while node.transport.send(its_end, large.borrowed(), None).is_ok() {}
            while stage[server].transport.send(servers_end, large.borrowed(), None).is_ok() {}
            node.transport.flush();
            node
        });
        for count in 1..=100 {
            let message = Message::new(noise(if count % 10 == 0 { 1 << 20 } else { 20_000 }));
            stage[client].transport.send_owned(outgoing, &message, None).unwrap();
            stage[server].transport.send_owned(incoming, &message, None).unwrap();
            stage.until("both arrive", |stage| {
                stage[server].received(incoming).len() == count
                    && stage[client].received(outgoing).len() == count
            });
            assert!(stage[client].received(outgoing)[count - 1].borrowed() == message.borrowed());
        }
    }
}

fn a_close_in_the_middle_of_a_read_harms_no_other_connection(address: &Address) {
    let (mut stage, [reader, owner]) = pair(&with_secret().plaintext(true));
    let bound = stage[owner].transport.listen(address).unwrap();
    let bytes = noise(8 << 20);
    let region = Region::read_only(bytes.clone()).unwrap();
    stage[owner].transport.rma().unwrap().register(&region).unwrap();
    let (kept, _) = stage.connect(reader, owner, &bound, &ConnectOptions::default());
    let read = Transfer::read(region.handle(), 0, bytes.len());
    for polls in 1..=4 {
        let (closed, _) = stage.connect(reader, owner, &bound, &ConnectOptions::default());
        run(&mut stage, (reader, closed), &Transfer::read(region.handle(), 0, 1)).unwrap();
        stage[reader].transport.rma().unwrap().transfer(closed, &read, Token(u64::MAX)).unwrap();
        for node in [reader, owner].repeat(polls).into_iter().chain([reader]) {
            stage[node].transport.poll(&mut Vec::new());
        }
        _ = stage[reader].transport.close(closed, Duration::ZERO);
        assert!(run(&mut stage, (reader, kept), &read).unwrap() == bytes);
    }
}

fn a_stranger_has_nothing_of_the_providers_opened(address: &Address) {
    alone(&[], || {
        let (mut stage, [client, server]) = pair(&with_secret());
        let bound = stage[server].transport.listen(address).unwrap();
        let spans = crate::counts::Spans::count();

        // It says all that a caller would, but for the proof.
        let mut stranger = TcpStream::connect(bound.host_and_port().unwrap()).unwrap();
        let stranger = std::thread::spawn(move || {
            let mut preamble = [0; 32];
            stranger.read_exact(&mut preamble).unwrap();
            stranger.write_all(&[&preamble[..], &[1; 272]].concat()).unwrap();
            stranger
        });
        let is_turned_away = |event: &Event| matches!(event, Event::TurnedAway { .. });
        stage.until("it is turned away", |stage| stage[server].events.iter().any(is_turned_away));
        stranger.join().unwrap();
        let guesser = FabricBuilder::new().secret(Secret::new("open barley").unwrap());
        let guesser = stage.add(guesser.create().unwrap());
        let dial = stage[guesser].transport.connect(&bound, &ConnectOptions::default()).unwrap();
        stage.end_of(guesser, dial);
        assert_eq!(spans.of("queue"), 0);

        stage.connect(client, server, &bound, &ConnectOptions::default());
        assert_eq!(spans.of("queue"), 2);
    });
}

#[test]
fn on_tcp_many_connections_take_few_queues_and_little_more_than_a_descriptor_each() {
    many_connections_share("ofi+tcp://127.0.0.1:0", false, 200);
}

#[test]
fn on_tcp_encrypted_connectionless_peers_share_an_endpoint() {
    many_connections_share("ofi+tcp+rdm://127.0.0.1:0", true, 40);
}

#[test]
#[ignore = "cargo xtask verbs runs it"]
fn on_verbs_many_connections_share_a_queue_and_one_registration_of_a_region() {
    many_connections_share(crate::VERBS, false, 40);
}

fn many_connections_share(address: &str, encrypted: bool, count: usize) {
    alone(&[], || {
        let (mut stage, [client, server]) = pair(&with_secret().plaintext(!encrypted));
        let bound = stage[server].transport.listen(&address.parse().unwrap()).unwrap();
        let (before, spans) = (holdings()[0], crate::counts::Spans::count());
        let mut dial =
            |_| stage[client].transport.connect(&bound, &ConnectOptions::default()).unwrap();
        let connections = Vec::from_iter((0..count).map(&mut dial));
        stage.until("all are open", |stage| {
            [client, server].iter().all(|it| stage[*it].open().len() == count)
        });
        let descriptors = holdings()[0] - before;
        // The endpoint of libfabric 2's tcp has room for five peers, and descriptors of its own.
        let (each, seats) = if address.contains("+rdm") { (3, 5) } else { (2, 20) };
        assert!(descriptors <= 2 * each * count, "{descriptors} descriptors for {count} pairs");
        assert!(spans.of("queue") <= 2 * count.div_ceil(seats), "{} queues", spans.of("queue"));

        let region = Region::new(300_001, Access::ReadWrite).unwrap();
        stage[server].transport.rma().unwrap().register(&region).unwrap();
        for (number, &connection) in connections.iter().enumerate() {
            let write = Transfer::write(region.handle(), number as u64, vec![number as u8]);
            run(&mut stage, (client, connection), &write).unwrap();
        }
        if address == crate::VERBS {
            assert_eq!(spans.with_length("register", |length| length == region.size()), 1);
        }
        stage[server].transport.rma().unwrap().deregister(region.handle()).unwrap();
        stage.until("the region is free", |stage| stage[server].has_deregistered(region.handle()));
        assert!(
            region.into_bytes().unwrap()[..count].iter().copied().eq((0..count).map(|it| it as u8))
        );
    });
}

#[test]
#[ignore = "cargo xtask verbs runs it"]
fn on_a_shared_endpoint_of_verbs_a_transfer_leaves_the_local_region_to_its_owner_at_a_close() {
    alone(&[("FI_UNIVERSE_SIZE", "2")], || {
        let (mut stage, [client, server]) = pair(&with_secret().plaintext(true));
        let address = crate::VERBS.replace("://", "+rdm://").parse().unwrap();
        let (outgoing, _) = stage.join(client, server, &address);
        assert!(stage[client].transport.peer_info(outgoing).unwrap().direct_rma);
        let (bytes, size) = (noise(3 << 20), 3 << 20);
        let [remote, source, sink] =
            [(); 3].map(|()| Region::new(size, Access::ReadWrite).unwrap());
        source.write(0, &bytes).unwrap();
        stage[server].transport.rma().unwrap().register(&remote).unwrap();
        let write = Transfer::write_from(remote.handle(), 0, &source, 0..size);
        run(&mut stage, (client, outgoing), &write).unwrap();
        let read = Transfer::read_into(remote.handle(), 0, &sink, 0..size);
        run(&mut stage, (client, outgoing), &read).unwrap();

        stage[client].transport.rma().unwrap().transfer(outgoing, &read, Token(u64::MAX)).unwrap();
        stage[client].transport.flush();
        stage[client].transport.close(outgoing, Duration::ZERO).unwrap();
        stage.end_of(client, outgoing);
        drop(read);
        assert!(sink.into_bytes().unwrap() == bytes);
    });
}
