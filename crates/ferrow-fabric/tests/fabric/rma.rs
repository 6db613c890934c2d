//! What the conformance suite cannot see: that RMA is the provider's own, and keeps its checks.

use std::time::{Duration, Instant};

use ferrow_core::{Access, Address, Bytes, ConnectionId, Region, RmaError, Token, Transfer};
use ferrow_fabric::FabricBuilder;
use ferrow_testkit::{NodeId, Stage};
use ferrow_wire::{DirectRequestId, Network, RemoteKey, StreamEvent};

use crate::{noise, pair};

on_every_provider![transfers_go_by_the_provider_and_not_through_the_link];

pub(crate) fn run(
    stage: &mut Stage,
    (node, connection): (NodeId, ConnectionId),
    transfer: &Transfer,
) -> Result<Bytes, RmaError> {
    let token = Token(stage[node].events.len() as u64);
    stage[node].transport.rma().unwrap().transfer(connection, transfer, token)?;
    stage.until("the transfer ends", |stage| stage[node].result_of(token).is_some());
    stage[node].result_of(token).unwrap().clone()
}

fn transfers_go_by_the_provider_and_not_through_the_link(address: &Address) {
    let (mut stage, [client, server]) = pair(&FabricBuilder::new().admit_anyone());
    let (outgoing, incoming) = stage.join(client, server, address);
    let data = noise((3 << 20) + 5);
    let region = Region::new(data.len() + 3, Access::ReadWrite).unwrap();
    stage[server].transport.rma().unwrap().register(&region).unwrap();

    let cuts = [0, 10, 10, 900, 2 << 20, (2 << 20) + 1, data.len()];
    let parts = cuts.windows(2).map(|cut| data.slice(cut[0]..cut[1]));
    run(&mut stage, (client, outgoing), &Transfer::gather(region.handle(), 3, parts)).unwrap();
    let read = run(&mut stage, (client, outgoing), &Transfer::read(region.handle(), 3, data.len()));

    assert!(read.unwrap() == data);

    let local = Region::new(data.len() + 1, Access::Read).unwrap();
    let into = Transfer::read_into(region.handle(), 3, &local, 1..local.size());
    run(&mut stage, (client, outgoing), &into).unwrap();
    let from = Transfer::write_from(region.handle(), 0, &local, 1..local.size());
    run(&mut stage, (client, outgoing), &from).unwrap();
    let mut moved = vec![0; data.len()];
    region.read(0, &mut moved).unwrap();
    assert!(moved == data);
    assert!(stage[client].transport.peer_info(outgoing).unwrap().direct_rma);
    let link = stage[server].transport.counters(incoming).unwrap();
    assert!(link.bytes_received + link.bytes_sent < 1000, "{link:?}");
}

#[test]
fn on_tcp_the_provider_itself_refuses_a_wrong_key_place_permission_or_old_window() {
    the_provider_refuses_what_is_wrong("ofi+tcp://127.0.0.1:0");
}

#[test]
#[ignore = "cargo xtask verbs runs it"]
fn on_verbs_the_card_refuses_a_wrong_key_place_permission_or_old_window() {
    the_provider_refuses_what_is_wrong(crate::VERBS);
}

/// The transport never asks for these, so this asks its network.
fn the_provider_refuses_what_is_wrong(address: &str) {
    let mut network = FabricBuilder::new().admit_anyone().network().unwrap();
    let bound = network.listen(&address.parse().unwrap()).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    let until = |network: &mut dyn Network, done: &mut dyn FnMut(StreamEvent) -> bool| loop {
        let mut events = Vec::new();
        network.poll(Instant::now(), &mut events).unwrap();
        if events.into_iter().fold(false, |was_done, event| done(event) | was_done) {
            return;
        }
        assert!(Instant::now() < deadline, "waited in vain");
        std::thread::yield_now();
    };
    let [writable, readable] = [Access::Write, Access::Read].map(|it| Region::new(64, it).unwrap());
    let mut earlier = None;
    for case in ["key", "place", "permission", "closed", "nothing"] {
        let (outgoing, mut incoming, mut is_open) = (network.dial(&bound).unwrap(), None, false);
        until(&mut network, &mut |event| {
            match event {
                StreamEvent::Accepted { stream, .. } => incoming = Some(stream),
                event => is_open |= matches!(event, StreamEvent::Connected { .. }),
            }
            is_open && incoming.is_some()
        });
        [outgoing, incoming.unwrap()].into_iter().for_each(|stream| network.admit(stream, false));
        let mut opened = 0;
        until(&mut network, &mut |event| {
            opened += usize::from(matches!(event, StreamEvent::Writable(_)));
            opened == 2
        });
        let region = if case == "permission" { &readable } else { &writable };
        let direct = network.direct_access().unwrap();
        let window = direct.expose(incoming.unwrap(), region, DirectRequestId(1)).unwrap();
        let (aim, offset) = match case {
            "key" => (RemoteKey { key: window.key ^ 1, ..window }, 0),
            "place" => (window, 60),
            "closed" => (earlier.unwrap(), 0),
            _ => (window, 0),
        };
        earlier.get_or_insert(window);
        direct.transfer(
            outgoing,
            aim,
            offset,
            ferrow_core::Direction::Write(vec![noise(8)]),
            DirectRequestId(2),
        );

        let mut has_landed = false;
        until(&mut network, &mut |event| {
            has_landed |= matches!(event, StreamEvent::Transferred { result: Ok(_), .. });
            has_landed || matches!(event, StreamEvent::Readable(ended) if ended == outgoing)
        });
        let mut content = [0; 64];
        region.read(0, &mut content).unwrap();
        assert_eq!([has_landed, content != [0; 64]], [case == "nothing"; 2], "wrong {case}");
        [outgoing, incoming.unwrap()].into_iter().for_each(|stream| network.close(stream));
    }
}
