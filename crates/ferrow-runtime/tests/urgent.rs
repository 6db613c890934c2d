//! Urgent messages, on every kind of socket.

use std::time::Duration;

use ferrow_core::{
    ConnectOptions, Error, Message, MessageRef, SendError, Transport, TransportFactory,
};
use ferrow_runtime::{Route, Router};
use ferrow_socket::{Settings, SocketBuilder};
use ferrow_testkit::{Cut, Proxy, RealTime, Stage};

mod pairs;
use pairs::{AMPLE, endpoint_with, for_each_scheme, serve};

fn urgent(tag: u64) -> MessageRef<'static> {
    MessageRef::from("stop").with_tag(tag).with_metadata(b"why").urgent()
}

#[test]
fn they_pass_a_full_queue_and_a_paused_peer_and_arrive_once() {
    for_each_scheme(|server, _, connection| {
        // The first fills the mailbox, and the second is longer than the window.
        let bulk = [4 << 20, 40 << 20].map(|bytes| Message::new(vec![7; bytes]));
        connection.send(MessageRef::default().with_tag(1000)).unwrap();
        let (accepted, _) = server.recv().unwrap();
        connection.send(&bulk[0]).unwrap();
        connection.flush().unwrap();
        connection.send(&bulk[1]).unwrap();
        assert!(matches!(connection.send_timeout("more", Duration::ZERO), Err(Error::TimedOut)));
        (1..=200).for_each(|tag| connection.send_timeout(urgent(tag), Duration::ZERO).unwrap());
        let mut tags = Vec::new();
        // Nothing else is taken, so the originals cannot come.
        pairs::wait_until(|| {
            accepted.recv_tagged(200, Duration::ZERO).is_ok_and(|it| it.is_urgent())
        });
        for _ in 0..202 {
            if tags.len() == 201 {
                connection.send(MessageRef::default().with_tag(999)).unwrap();
            }
            let message = accepted.recv_timeout(AMPLE).unwrap();
            assert!(
                message.is_urgent() == (message.payload() == "stop" && message.metadata() == "why")
            );
            tags.push(message.tag());
        }
        assert!(tags.into_iter().eq((1..200).chain([0, 0, 999])));
    });
}

#[test]
fn they_arrive_once_and_in_order_across_broken_streams() {
    let (server, address) = serve("tcp://127.0.0.1:0");
    let mut cuts = (1..).map(|it| 500 + it * 7919 % 300_000);
    let proxy = Proxy::start(&address, move || Cut::after(cuts.next().unwrap(), u64::MAX)).unwrap();
    let client = endpoint_with(Settings::default());
    let connection = client.connect(&proxy.address(), &ConnectOptions::default()).unwrap();
    let sender = std::thread::spawn(move || {
        for tag in 0..2000 {
            connection
                .send(MessageRef::new(&[0; 20_000][..tag as usize * 10]).with_tag(tag))
                .unwrap();
            connection.send(urgent(tag)).unwrap();
        }
        connection.close(AMPLE).unwrap();
    });
    let (accepted, first) = server.recv().unwrap();
    let all =
        Vec::from_iter([first].into_iter().chain(std::iter::from_fn(|| accepted.recv().ok())));
    sender.join().unwrap();
    for is_urgent in [false, true] {
        assert!(all.iter().filter(|it| it.is_urgent() == is_urgent).map(Message::tag).eq(0..2000));
    }
    assert!(
        proxy.cuts() > 20
            && all.windows(2).any(|it| it[0].is_urgent() && it[0].tag() > it[1].tag())
    );
}

#[test]
fn a_long_one_is_refused() {
    for_each_scheme(|_, _, connection| {
        let long = Message::new(vec![0; Message::MAX_URGENT_BYTES + 1]).urgent();
        assert!(matches!(connection.send(&long), Err(Error::Send(SendError::TooLarge { .. }))));
    });
}

#[test]
fn one_that_comes_while_a_buffer_is_filled_still_overtakes_the_rest() {
    let mut stage = Stage::new(RealTime);
    let [client, server] = [(); 2].map(|()| stage.add(SocketBuilder::default().create().unwrap()));
    let address = stage[server].transport.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    let (outgoing, incoming) = stage.connect(client, server, &address, &ConnectOptions::default());
    stage[client].transport.send(outgoing, urgent(0), None).unwrap();
    for (tag, bytes) in [(1, 7 << 20), (3, 32 << 20)] {
        let message = Message::new(vec![7; bytes]).with_tag(tag);
        stage[client].transport.send_owned(outgoing, &message, None).unwrap();
    }
    let mut buffer = vec![0; 7 << 20];
    stage.until("a part has been moved", |stage| {
        stage[server].transport.receive_into(incoming, &mut buffer).unwrap().start > 0
    });
    stage[client].transport.send(outgoing, urgent(2), None).unwrap();
    stage.until("all have come", |stage| stage[server].received(incoming).len() == 4);
    assert!(stage[server].received(incoming).iter().map(|it| it.tag()).eq(0..4));
}

#[test]
fn a_router_that_has_no_route_yet_refuses_one_that_is_too_large() {
    let mut router =
        Router::new([Route::new("tcp", 0, SocketBuilder::default().create().unwrap())]).unwrap();
    let address = router.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    let connection = router.connect(&address, &ConnectOptions::default()).unwrap();
    let large = Message::new(vec![0; Message::MAX_URGENT_BYTES + 1]).urgent();
    assert!(matches!(router.send_owned(connection, &large, None), Err(SendError::TooLarge { .. })));
}
