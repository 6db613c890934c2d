use std::time::Duration;

use ferrow_core::{Address, ConnectOptions, ConnectionId, Message};

use super::{Scene, checks, numbered};
use crate::NodeId;

checks![
    asking_for_a_peer_again_gives_the_same_connection,
    when_both_sides_dial_at_once_one_connection_carries_everything,
    a_peer_with_two_addresses_has_one_connection,
    asking_for_a_peer_just_after_closing_gives_a_fresh_connection,
    what_a_transport_sends_to_itself_as_a_peer_comes_back,
];

/// Asks for the peer at `address`, and sends it `message`.
fn send_to(
    scene: &mut Scene<'_>,
    node: NodeId,
    address: &Address,
    message: &Message,
) -> ConnectionId {
    let transport = &mut scene.stage[node].transport;
    let connection = transport.peer(address, &ConnectOptions::default()).unwrap();
    transport.send_owned(connection, message, None).unwrap();
    connection
}

/// Waits until `node` has exactly one open connection, with `expected` on it.
fn expect_one_connection(
    scene: &mut Scene<'_>,
    node: NodeId,
    expected: &[Message],
) -> ConnectionId {
    scene.stage.until("one connection has everything", |stage| {
        matches!(stage[node].open()[..], [only] if stage[node].received(only).len() >= expected.len())
    });
    let connection = scene.stage[node].open()[0];
    scene.expect(node, connection, expected);
    connection
}

fn asking_for_a_peer_again_gives_the_same_connection(scene: &mut Scene<'_>) {
    let (address, sent) =
        (scene.listening.clone(), [numbered(1, 10), numbered(2, 10), numbered(3, 10)]);
    let first = send_to(scene, scene.client, &address, &sent[0]);
    assert_eq!(send_to(scene, scene.client, &address, &sent[1]), first);
    expect_one_connection(scene, scene.server, &sent[..2]);
    assert_eq!(send_to(scene, scene.client, &address, &sent[2]), first);
    expect_one_connection(scene, scene.server, &sent);
    assert_ne!(scene.connect().0, first);
}

fn when_both_sides_dial_at_once_one_connection_carries_everything(scene: &mut Scene<'_>) {
    let own = (scene.address)();
    let (to_client, to_server) = (scene.client().listen(&own).unwrap(), scene.listening.clone());
    scene.stage[scene.client].accepts = false;
    scene.stage[scene.server].accepts = false;
    let sent: Vec<_> = (0..5).map(|number| numbered(number, 3000)).collect();
    for message in &sent {
        send_to(scene, scene.client, &to_server, message);
        send_to(scene, scene.server, &to_client, message);
    }
    let at_client = expect_one_connection(scene, scene.client, &sent);
    let at_server = expect_one_connection(scene, scene.server, &sent);
    assert_eq!(send_to(scene, scene.client, &to_server, &sent[0]), at_client);
    assert!(scene.server().peer_info(at_server).unwrap().shared);
}

fn a_peer_with_two_addresses_has_one_connection(scene: &mut Scene<'_>) {
    let other = (scene.address)();
    let addresses = [scene.listening.clone(), scene.server().listen(&other).unwrap()];
    let sent = [numbered(1, 10), numbered(2, 10), numbered(3, 10)];
    send_to(scene, scene.client, &addresses[0], &sent[0]);
    expect_one_connection(scene, scene.server, &sent[..1]);
    let alias = send_to(scene, scene.client, &addresses[1], &sent[1]);
    expect_one_connection(scene, scene.server, &sent[..2]);
    scene.client().send_owned(alias, &sent[2], None).unwrap();
    expect_one_connection(scene, scene.server, &sent);
}

fn what_a_transport_sends_to_itself_as_a_peer_comes_back(scene: &mut Scene<'_>) {
    let (address, sent) = (scene.listening.clone(), [numbered(1, 10), numbered(2, 3 << 20)]);
    let own = send_to(scene, scene.server, &address, &sent[0]);
    send_to(scene, scene.server, &address, &sent[1]);
    assert_eq!(expect_one_connection(scene, scene.server, &sent), own);
}

fn asking_for_a_peer_just_after_closing_gives_a_fresh_connection(scene: &mut Scene<'_>) {
    let (address, sent) =
        (scene.listening.clone(), [numbered(1, 10), numbered(2, 10), numbered(3, 10)]);
    let closed = send_to(scene, scene.client, &address, &sent[0]);
    scene.client().close(closed, Duration::from_secs(100)).unwrap();
    let fresh = send_to(scene, scene.client, &address, &sent[1]);
    assert_eq!(scene.stage.end_of(scene.client, closed).1.acknowledged, 1);
    scene.client().send_owned(fresh, &sent[2], None).unwrap();
    expect_one_connection(scene, scene.server, &sent[1..]);
}
