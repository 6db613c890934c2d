//! Blocking and timed calls, on real sockets.

use std::thread;
use std::time::Duration;

use ferrow_core::{Address, ConnectOptions, EndReason, Message, MessageRef, TransportFactory};
use ferrow_runtime::{Connection, Endpoint, EndpointBuilder, Error};
use ferrow_socket::{Settings, SocketTransport};
use ferrow_testkit::{Cut, Proxy};

const AMPLE: Duration = Duration::from_secs(100);

fn endpoint_with(builder: &EndpointBuilder, settings: Settings) -> Endpoint {
    builder.build(SocketTransport::builder().settings(settings).create().unwrap()).unwrap()
}

fn endpoint() -> Endpoint {
    endpoint_with(&Endpoint::builder(), Settings::default())
}

fn listen(endpoint: &Endpoint) -> Address {
    endpoint.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap()
}

fn connect(client: &Endpoint, server: &Endpoint, address: &Address) -> (Connection, Connection) {
    thread::scope(|scope| {
        let accepted = scope.spawn(|| server.accept().unwrap());
        (client.connect(address, &ConnectOptions::default()).unwrap(), accepted.join().unwrap())
    })
}

fn pair_with(builder: &EndpointBuilder, settings: Settings) -> (Connection, Connection) {
    let [client, server] = [(); 2].map(|()| endpoint_with(builder, settings.clone()));
    connect(&client, &server, &listen(&server))
}

fn pair() -> (Connection, Connection) {
    pair_with(&Endpoint::builder(), Settings::default())
}

fn tagged(tag: u64) -> MessageRef<'static> {
    MessageRef::new(&[0; 100]).with_tag(tag)
}

#[test]
fn the_tail_of_a_burst_leaves_without_another_call() {
    let (client, server) = pair();
    for round in 0..50 {
        (0..10).for_each(|tag| client.send(tagged(round * 10 + tag)).unwrap());
        (0..10).for_each(|tag| {
            assert_eq!(server.recv_timeout(AMPLE).unwrap().tag(), round * 10 + tag)
        });
    }
}

#[test]
fn what_is_sent_just_before_the_last_handle_drops_is_delivered() {
    let (client, server) = pair();
    let sender =
        thread::spawn(move || (0..200_000).for_each(|tag| client.send(tagged(tag)).unwrap()));
    assert!(std::iter::from_fn(|| server.recv().ok()).map(|message| message.tag()).eq(0..200_000));
    assert!(server.recv().unwrap_err().is_closed());
    sender.join().unwrap();
}

#[test]
fn threads_share_connections_in_every_mode_without_losing_a_wake_up() {
    let sleeping = Endpoint::builder().spin(Duration::ZERO);
    let modes = [Endpoint::builder(), sleeping.clone(), sleeping.caller_driven()];
    let directory = tempfile::tempdir().unwrap();
    let addresses =
        ["tcp://127.0.0.1:0".into(), format!("shm://{}/socket", directory.path().display())];
    for (builder, address) in
        modes.iter().flat_map(|mode| addresses.iter().map(move |address| (mode, address)))
    {
        // Without heartbeats, nothing would rescue a thread that missed its wake-up.
        let [client, server] =
            [(); 2].map(|()| endpoint_with(builder, Settings::default().keepalive(None)));
        let address = server.listen(&address.parse().unwrap()).unwrap();
        let pairs: Vec<_> = (0..4).map(|_| connect(&client, &server, &address)).collect();
        thread::scope(|scope| {
            for (near, far) in &pairs {
                scope.spawn(|| {
                    (0..1500)
                        .for_each(|_| far.send_owned(&far.recv_timeout(AMPLE).unwrap()).unwrap())
                });
                scope.spawn(|| {
                    for round in 0..500 {
                        (0..3).for_each(|tag| near.send(tagged(round + tag)).unwrap());
                        (0..3).for_each(|tag| {
                            assert_eq!(near.recv_timeout(AMPLE).unwrap().tag(), round + tag)
                        });
                    }
                });
            }
        });
    }
}

#[test]
fn a_client_that_stops_reading_stalls_only_its_own_sender_within_a_bound() {
    let server = endpoint();
    let address = listen(&server);
    let (stuck, to_stuck) = connect(&endpoint(), &server, &address);
    let (lively, to_lively) = connect(&endpoint(), &server, &address);
    let message = Message::new(vec![0; 1 << 20]);
    let sent = (0..100)
        .take_while(|_| to_stuck.send_owned_timeout(&message, Duration::from_millis(200)).is_ok())
        .count();
    assert!(sent < 40, "{sent} MiB were taken for a client that reads nothing");

    to_lively.send("news").unwrap();
    assert_eq!(lively.recv().unwrap().payload(), "news");
    (0..sent).for_each(|_| assert_eq!(stuck.recv().unwrap().payload().len(), 1 << 20));
    to_stuck.flush().unwrap();
    assert!(matches!(stuck.recv_timeout(Duration::ZERO), Err(Error::TimedOut)));
}

#[test]
fn the_network_thread_acknowledges_and_resumes_while_the_program_computes() {
    let (client, server) = (endpoint(), endpoint());
    let proxy = Proxy::start(&listen(&server), || Cut::after(5000, 5000)).unwrap();
    let (near, far) = connect(&client, &server, &proxy.address());
    near.send(&[0; 100_000]).unwrap();
    // Nobody calls the server's handles.
    near.flush_timeout(AMPLE).unwrap();
    let counters = near.counters().unwrap();
    assert!(counters.reconnects >= 20 && counters.messages_acknowledged == 1, "{counters:?}");
    assert_eq!(far.recv().unwrap().payload().len(), 100_000);
}

#[test]
fn sleeping_peers_are_woken_however_many_share_memory_with_one_endpoint() {
    let sleeping = || endpoint_with(&Endpoint::builder().spin(Duration::ZERO), Settings::default());
    let (directory, client, server) = (tempfile::tempdir().unwrap(), sleeping(), sleeping());
    let address = format!("shm://{}/socket", directory.path().display());
    let address = server.listen(&address.parse().unwrap()).unwrap();
    // More than have a doorbell.
    let pairs: Vec<_> = (0..70).map(|_| connect(&client, &server, &address)).collect();
    for (near, far) in &pairs {
        // Only the server's network thread, which has to be woken, can acknowledge this.
        near.send("row").and_then(|()| near.flush_timeout(AMPLE)).unwrap();
        assert_eq!(far.recv().unwrap().payload(), "row");
    }
}

#[test]
fn closing_wakes_every_blocked_caller_and_leaves_received_messages_readable() {
    let (client, server) = pair();
    thread::scope(|scope| {
        let blocked: Vec<_> = (0..3).map(|_| scope.spawn(|| client.recv().unwrap_err())).collect();
        client.send("last words").unwrap();
        client.close(AMPLE).unwrap();
        assert!(blocked.into_iter().all(|thread| thread.join().unwrap().is_closed()));
    });
    assert_eq!(server.recv().unwrap().payload(), "last words");
    assert!(matches!(
        server.send("too late"),
        Err(Error::Ended { reason: EndReason::PeerClosed, .. })
    ));
}

#[test]
fn closing_on_a_frozen_peer_reports_the_outcomes() {
    let (client, _never_polled) =
        pair_with(&Endpoint::builder().caller_driven().linger(Duration::ZERO), Settings::default());
    client.send("anybody?").unwrap();
    let Err(Error::Ended { reason, outcomes }) = client.close(Duration::from_millis(20)) else {
        panic!("it succeeded")
    };
    assert_eq!(
        (reason, outcomes.acknowledged, outcomes.unknown + outcomes.not_sent),
        (EndReason::Aborted, 0, 1)
    );
}

#[test]
fn a_request_shows_its_payload_and_is_rejected_when_dropped() {
    let (client, server) = (endpoint(), endpoint());
    let address = listen(&server);
    let ask = || {
        client
            .connect(&address, &ConnectOptions::default().with_payload("rank 3"))
            .unwrap_err()
            .to_string()
    };
    thread::scope(|scope| {
        let answers = scope.spawn(|| [ask(), ask()]);
        let request = server.request().unwrap();
        assert_eq!(request.payload(), "rank 3");
        request.reject("the job is full");
        drop(server.request().unwrap());
        let [first, second] = answers.join().unwrap();
        assert!(
            first.ends_with("the job is full") && second.contains("rejected"),
            "{first}; {second}"
        );
    });
}

#[test]
fn every_peer_asks_for_every_other_and_itself_at_once() {
    for _ in 0..10 {
        let endpoints: Vec<_> = (0..4).map(|_| endpoint()).collect();
        let addresses: Vec<_> = endpoints.iter().map(listen).collect();
        thread::scope(|scope| {
            for (rank, own) in (0..).zip(&endpoints) {
                let peer = |address| own.peer(address, &ConnectOptions::default()).unwrap();
                let addresses = &addresses;
                scope.spawn(move || {
                    addresses.iter().for_each(|address| peer(address).send(tagged(rank)).unwrap());
                    assert!(
                        addresses
                            .iter()
                            .map(|address| peer(address).recv().unwrap().tag())
                            .eq(0..4)
                    );
                });
            }
        });
    }
}

#[test]
fn one_receiver_gets_everything_from_senders_that_have_come_and_gone() {
    let server = endpoint();
    let address = listen(&server);
    server.accept_all().unwrap();
    for _ in 0..5 {
        let sender = endpoint().connect(&address, &ConnectOptions::default()).unwrap();
        (0..3).for_each(|tag| sender.send(tagged(tag)).unwrap());
    }
    let tags: Vec<_> = (0..15).map(|_| server.recv().unwrap().1.tag()).collect();
    assert_eq!(tags, [[0; 5], [1; 5], [2; 5]].concat(), "connections take turns");
}

#[test]
fn a_message_of_a_gibibyte_arrives_whole_while_others_flow_back() {
    let (client, server) = pair();
    let mut payload = vec![0_u8; 1 << 30];
    payload
        .chunks_mut(1 << 16)
        .zip(1_u32..)
        .for_each(|(chunk, mark)| chunk[..4].copy_from_slice(&mark.to_le_bytes()));
    let message = Message::new(payload);
    client.send_owned(&message).unwrap();
    server.send("meanwhile").unwrap();
    server.flush().unwrap();
    assert_eq!(
        client.counters().unwrap().messages_acknowledged,
        0,
        "the acknowledgement waited behind the large message"
    );
    assert!(server.recv().unwrap().payload() == message.payload());
}

#[test]
fn without_a_network_thread_the_first_send_leaves_at_once() {
    let (client, server) =
        (endpoint_with(&Endpoint::builder().caller_driven(), Settings::default()), endpoint());
    let (near, far) = connect(&client, &server, &listen(&server));
    near.send("first").unwrap();
    assert_eq!(far.recv_timeout(AMPLE).unwrap().payload(), "first");
}

#[test]
fn a_connection_to_oneself_applies_back_pressure_and_lifts_it() {
    let own = endpoint();
    let connection = own.peer(&listen(&own), &ConnectOptions::default()).unwrap();
    let message = Message::new(vec![0; 256 << 10]);
    let sent = (0..400)
        .take_while(|_| connection.send_owned_timeout(&message, Duration::from_millis(50)).is_ok())
        .count();
    assert!(sent < 160, "{sent} messages were taken unread");
    thread::scope(|scope| {
        scope.spawn(|| (sent..1000).for_each(|_| connection.send_owned(&message).unwrap()));
        (0..1000).for_each(|_| _ = connection.recv_timeout(AMPLE).unwrap());
    });
}

#[test]
fn a_caller_cannot_make_the_endpoint_keep_a_connection_that_its_owner_dropped() {
    let (client, server) = (endpoint(), endpoint());
    let address = listen(&server);
    thread::scope(|scope| {
        scope.spawn(|| drop(server.accept().unwrap()));
        let shared = client.peer(&address, &ConnectOptions::default()).unwrap();
        assert!(shared.recv_timeout(AMPLE).unwrap_err().is_closed());
    });
}

#[test]
fn a_message_sent_by_reference_keeps_its_tag_metadata_and_descriptors() {
    let (directory, [client, server]) = (tempfile::tempdir().unwrap(), [endpoint(), endpoint()]);
    let address = server.listen(&Address::unix(directory.path().join("socket"))).unwrap();
    let (client, server) = connect(&client, &server, &address);
    let file = tempfile::tempfile().unwrap().into();
    let sent = Message::new("row").with_tag(7).with_metadata("id").with_descriptors(vec![file]);
    client.send(&sent).unwrap();
    let received = server.recv_timeout(AMPLE).unwrap();
    assert_eq!((received.borrowed(), received.descriptors().len()), (sent.borrowed(), 1));
}

#[test]
fn an_endpoint_that_serves_and_calls_takes_no_reply_from_its_callers() {
    let (middle, far) = (endpoint(), endpoint());
    let (client, accepted) = connect(&endpoint(), &middle, &listen(&middle));
    let (call, answerer) = connect(&middle, &far, &listen(&far));
    thread::scope(|scope| {
        let served = scope.spawn(|| middle.recv_timeout(AMPLE).unwrap().1.tag());
        for tag in 0..100 {
            // The reply is there before its caller waits.
            answerer.send(tagged(tag)).and_then(|()| answerer.flush()).unwrap();
            assert_eq!(call.recv_timeout(AMPLE).unwrap().tag(), tag);
        }
        client.send(tagged(1000)).unwrap();
        assert_eq!(served.join().unwrap(), 1000);
    });
    answerer.send(tagged(7)).and_then(|()| answerer.flush()).unwrap();
    assert!(matches!(middle.recv_timeout(Duration::ZERO), Err(Error::TimedOut)));
    call.deliver_to_endpoint().unwrap();
    assert_eq!(middle.recv_timeout(AMPLE).unwrap().1.tag(), 7);
    drop(accepted);
}

#[test]
fn an_endpoint_leaves_a_message_to_the_receive_that_waits_for_it() {
    use std::task::{Context, Waker};

    let (client, server) = [(); 2]
        .map(|()| {
            // Without heartbeats, nothing would rescue a caller that missed its wake-up.
            endpoint_with(
                &Endpoint::builder().spin(Duration::ZERO),
                Settings::default().keepalive(None),
            )
        })
        .into();
    let (near, far) = connect(&client, &server, &listen(&server));
    let mut waiting = Box::pin(far.recv_async());
    assert!(waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    thread::scope(|scope| {
        let served = scope.spawn(|| server.recv().unwrap().1.tag());
        near.send(tagged(7)).and_then(|()| near.flush()).unwrap();
        assert!(matches!(server.recv_timeout(Duration::from_millis(20)), Err(Error::TimedOut)));
        assert!(!served.is_finished());
        drop(waiting);
        assert_eq!(served.join().unwrap(), 7);
    });
}
