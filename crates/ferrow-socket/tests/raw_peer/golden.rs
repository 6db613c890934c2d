use std::net::TcpListener;
use std::time::Duration;

use ferrow_core::{ConnectOptions, EndReason, Event, MessageRef};

use super::*;

fn example_message() -> MessageRef<'static> {
    MessageRef::new(b"row").with_tag(7).with_metadata(b"m")
}

/// The next frame, passing over heartbeats, which repeat `last`.
fn hear_frame(server: &mut Server, peer: &mut RawPeer, last: &[u8]) -> Vec<u8> {
    std::iter::repeat_with(|| server.hear(peer, FRAME_HEADER))
        .take(100)
        .find(|frame| frame != last)
        .unwrap()
}

#[test]
fn a_listener_answers_the_documented_bytes_with_or_without_a_secret() {
    for secret in [None, Some("open sesame")] {
        let mut server = Server::start(Settings::default(), secret);
        let (mut peer, connection) = server.open();
        peer.say(&documented("data"));
        assert_eq!(hear_frame(&mut server, &mut peer, &documented("first")), documented("ack"));
        peer.say(&documented("end"));
        assert_eq!(hear_frame(&mut server, &mut peer, &documented("ack"))[0], 2);

        assert_eq!(server.stage.end_of(server.node, connection).0, EndReason::PeerClosed);
        let node = &server.stage[server.node];
        assert!(matches!(&node.events[0], Event::Requested { payload, .. } if payload == "hi"));
        assert_eq!(node.received(connection)[0].borrowed(), example_message());
    }
}

#[test]
fn a_dialler_writes_the_documented_bytes() {
    let mut side = Server::start(Settings::default(), None);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let transport = &mut side.stage[side.node].transport;
    let options = ConnectOptions::default().with_payload("hi");
    let connection =
        transport.connect(&Address::tcp(listener.local_addr().unwrap()), &options).unwrap();
    transport.send(connection, example_message(), None).unwrap();
    transport.close(connection, Duration::from_secs(60)).unwrap();
    let mut peer = RawPeer::new(listener.accept().unwrap().0);

    assert_eq!(side.hear(&mut peer, 48)[..16], documented("hello")[..16]);
    peer.say(&documented("hello"));
    let (mut request, expected) = (side.hear(&mut peer, 46), documented("request"));
    // The time left and the key differ from run to run.
    for varying in [16..20, 28..44] {
        request[varying.clone()].copy_from_slice(&expected[varying]);
    }
    assert_eq!(request, expected);
    peer.say(&documented("verdict"));
    assert_eq!(side.hear(&mut peer, FRAME_HEADER + 27), documented("data"));
    peer.say(&documented("ack"));
    assert_eq!(hear_frame(&mut side, &mut peer, &documented("first")), documented("end"));
}

#[test]
fn a_resumed_stream_goes_on_in_the_middle_of_a_message() {
    let mut server = Server::start(Settings::default(), Some("secret"));
    let (mut old, connection) = server.open();
    let data = documented("data");
    old.say(&data[..FRAME_HEADER + 9]);
    server.stage.until("they arrive", |stage| {
        stage[server.node].transport.counters(connection).unwrap().bytes_received == 9
    });

    let mut new = server.ask(&resume_request(2));
    assert_eq!(server.hear(&mut new, FRAME_HEADER)[8], 9);
    let mut header = data[..FRAME_HEADER].to_vec();
    header[4] = 18;
    new.say(&[&documented("first"), &header, &data[FRAME_HEADER + 9..]].concat());
    server.stage.until("it arrives", |stage| !stage[server.node].received(connection).is_empty());
    assert_eq!(server.stage[server.node].received(connection)[0].borrowed(), example_message());
}
