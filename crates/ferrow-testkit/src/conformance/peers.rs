use std::time::Duration;

use ferrow_core::{Address, ConnectOptions, ConnectionId, Message};

use super::{Fixture, checks, numbered};
use crate::stage::NodeId;

checks![
    asking_for_a_peer_again_gives_the_same_connection,
    when_both_sides_dial_at_once_one_connection_carries_everything,
    a_peer_with_two_addresses_has_one_connection,
    asking_for_a_peer_just_after_closing_gives_a_fresh_connection,
    what_a_transport_sends_to_itself_as_a_peer_comes_back,
];

/// Asks for the peer at `address`, and sends it `message`.
fn send_to(
    test: &mut Fixture<'_>,
    node: NodeId,
    address: &Address,
    message: &Message,
) -> ConnectionId {
    let transport = &mut test.stage[node].transport;
    let connection = transport.peer(address, &ConnectOptions::default()).unwrap();
    transport.send_owned(connection, message, None).unwrap();
    connection
}

/// Waits until `node` has exactly one open connection, with `expected` on it.
fn expect_one_connection(
    test: &mut Fixture<'_>,
    node: NodeId,
    expected: &[Message],
) -> ConnectionId {
    test.stage.until("one connection has everything", |stage| {
        matches!(stage[node].open()[..], [only] if stage[node].received(only).len() >= expected.len())
    });
    let connection = test.stage[node].open()[0];
    test.expect(node, connection, expected);
    connection
}

fn asking_for_a_peer_again_gives_the_same_connection(test: &mut Fixture<'_>) {
    let (address, sent) =
        (test.listening.clone(), [numbered(1, 10), numbered(2, 10), numbered(3, 10)]);
    let first = send_to(test, test.client, &address, &sent[0]);
    assert_eq!(send_to(test, test.client, &address, &sent[1]), first);
    expect_one_connection(test, test.server, &sent[..2]);
    assert_eq!(send_to(test, test.client, &address, &sent[2]), first);
    expect_one_connection(test, test.server, &sent);
    assert_ne!(test.connect().0, first);
}

fn when_both_sides_dial_at_once_one_connection_carries_everything(test: &mut Fixture<'_>) {
    let own = (test.address)();
    let (to_client, to_server) = (test.client().listen(&own).unwrap(), test.listening.clone());
    test.stage[test.client].accepts = false;
    test.stage[test.server].accepts = false;
    let sent: Vec<_> = (0..5).map(|number| numbered(number, 3000)).collect();
    for message in &sent {
        send_to(test, test.client, &to_server, message);
        send_to(test, test.server, &to_client, message);
    }
    let at_client = expect_one_connection(test, test.client, &sent);
    let at_server = expect_one_connection(test, test.server, &sent);
    assert_eq!(send_to(test, test.client, &to_server, &sent[0]), at_client);
    assert!(test.server().peer_info(at_server).unwrap().shared);
}

fn a_peer_with_two_addresses_has_one_connection(test: &mut Fixture<'_>) {
    let other = (test.address)();
    let addresses = [test.listening.clone(), test.server().listen(&other).unwrap()];
    let sent = [numbered(1, 10), numbered(2, 10), numbered(3, 10)];
    send_to(test, test.client, &addresses[0], &sent[0]);
    expect_one_connection(test, test.server, &sent[..1]);
    let alias = send_to(test, test.client, &addresses[1], &sent[1]);
    expect_one_connection(test, test.server, &sent[..2]);
    test.send(alias, &sent[2]);
    expect_one_connection(test, test.server, &sent);
}

fn what_a_transport_sends_to_itself_as_a_peer_comes_back(test: &mut Fixture<'_>) {
    let (address, sent) = (test.listening.clone(), [numbered(1, 10), numbered(2, 3 << 20)]);
    let own = send_to(test, test.server, &address, &sent[0]);
    send_to(test, test.server, &address, &sent[1]);
    assert_eq!(expect_one_connection(test, test.server, &sent), own);
}

fn asking_for_a_peer_just_after_closing_gives_a_fresh_connection(test: &mut Fixture<'_>) {
    let (address, sent) =
        (test.listening.clone(), [numbered(1, 10), numbered(2, 10), numbered(3, 10)]);
    let closed = send_to(test, test.client, &address, &sent[0]);
    test.client().close(closed, Duration::from_secs(100)).unwrap();
    let fresh = send_to(test, test.client, &address, &sent[1]);
    assert_eq!(test.stage.end_of(test.client, closed).1.acknowledged, 1);
    test.send(fresh, &sent[2]);
    expect_one_connection(test, test.server, &sent[1..]);
}
