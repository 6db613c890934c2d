//! The router, over real sockets and shared memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use ferrow_core::{
    Address, ConnectOptions, EndReason, Error, Message, Outcome, Token, Transport, TransportFactory,
};
use ferrow_runtime::{Paths, Route, Router};
use ferrow_socket::{Settings, SocketTransport};
use ferrow_testkit::{Cut, NodeId, Proxy, RealTime, Simulator, Stage, check_conformance};

fn sockets() -> Box<dyn Transport> {
    SocketTransport::builder()
        .settings(Settings::default().reconnect_timeout(Duration::ZERO))
        .create()
        .unwrap()
}

fn at(text: &str) -> Address {
    text.parse().unwrap()
}

fn leading_to(name: &str, priority: u8, address: &Address) -> Route {
    let address = address.clone();
    Route::new(name, priority, sockets()).reaching(move |_| Ok(address.clone()))
}

fn add(stage: &mut Stage, router: Router) -> (NodeId, Paths) {
    let paths = router.paths();
    (stage.add(Box::new(router)), paths)
}

fn server(stage: &mut Stage) -> (NodeId, Address) {
    let node = stage.add(sockets());
    (node, stage[node].transport.listen(&at("tcp://127.0.0.1:0")).unwrap())
}

#[test]
fn a_router_conforms_on_its_best_route_and_after_falling_back() {
    for falls_back in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let factory = || -> Result<Box<dyn Transport>, Error> {
            let first = if falls_back {
                Route::new("dead", 9, Simulator::new(0).transport())
                    .reaching(|_| Ok(at("sim://nobody:1")))
            } else {
                Route::unavailable("dead", 9, "switched off")
            };
            Ok(Box::new(Router::new([Route::new("shm", 1, sockets()), first])?))
        };
        let mut addresses =
            (0..).map(|number| at(&format!("shm://{}/{number}", directory.path().display())));
        check_conformance(&factory, || addresses.next().unwrap(), RealTime);
    }
}

#[test]
fn messages_queued_during_the_search_go_by_the_route_that_wins_and_the_path_says_why() {
    let mut stage = Stage::new(RealTime);
    let (server, address) = server(&mut stage);
    let routes = [
        leading_to("last", 0, &address),
        leading_to("tcp", 1, &address),
        leading_to("shm", 2, &at("shm:///nowhere/at/all")),
        Route::new("fabric", 3, sockets()).reaching(|_| Err("another rack".into())),
        Route::unavailable("gpu", 4, "no card"),
    ];
    let (client, paths) = add(&mut stage, Router::new(routes).unwrap());
    let peer = at("rank://job:1");
    let outgoing = stage[client].transport.connect(&peer, &ConnectOptions::default()).unwrap();
    // More than the winning route's queue takes at once.
    let sent = (0..)
        .take_while(|tag| {
            stage[client]
                .transport
                .send_owned(outgoing, &Message::new(vec![0; 3 << 20]).with_tag(*tag), None)
                .is_ok()
        })
        .count();
    stage[client].transport.close(outgoing, Duration::from_secs(100)).unwrap();

    assert_eq!(stage.end_of(client, outgoing).1.acknowledged, sent as u64);
    let [incoming] = stage[server].requests()[..] else { panic!("it was asked twice") };
    assert!(stage[server].received(incoming).iter().map(Message::tag).eq(0..sent as u64));
    let why = paths.of(&peer).unwrap().to_string();
    assert!(
        why.starts_with("tcp (gpu: no card; fabric: another rack; shm: cannot connect"),
        "{why}"
    );
}

#[test]
fn a_route_that_never_answers_leaves_time_for_the_next() {
    let mut stage = Stage::new(RealTime);
    let ((frozen, silent), (server, address)) = (server(&mut stage), server(&mut stage));
    stage[frozen].frozen = true;
    let (client, paths) = add(
        &mut stage,
        Router::new([leading_to("silent", 2, &silent), leading_to("tcp", 1, &address)]).unwrap(),
    );
    stage.connect(
        client,
        server,
        &address,
        &ConnectOptions::default().with_timeout(Duration::from_secs(4)),
    );
    assert_eq!(paths.of(&address).unwrap().route, "tcp");
}

#[test]
fn a_path_that_dies_ends_its_connection_and_the_next_takes_the_next_path() {
    let mut stage = Stage::new(RealTime);
    let (server, address) = server(&mut stage);
    let proxy = Proxy::start(&address, || Cut::after(1000, u64::MAX)).unwrap();
    let (client, paths) = add(
        &mut stage,
        Router::new([leading_to("flaky", 2, &proxy.address()), leading_to("tcp", 1, &address)])
            .unwrap(),
    );
    let (first, _) = stage.connect(client, server, &address, &ConnectOptions::default());
    assert_eq!(paths.of(&address).unwrap().to_string(), "flaky (the best route)");
    stage[client].transport.send(first, (&[0; 5000]).into(), Some(Token(1))).unwrap();
    assert!(matches!(stage.end_of(client, first).0, EndReason::PeerLost(_)));
    assert_eq!(stage[client].completions(), [(Token(1), Outcome::Unknown)]);

    stage.connect(client, server, &address, &ConnectOptions::default());
    let why = paths.of(&address).unwrap().to_string();
    assert!(why.starts_with("tcp (flaky: its last connection died"), "{why}");
}

#[test]
fn when_every_route_fails_each_is_named_and_nothing_was_sent() {
    let mut stage = Stage::new(RealTime);
    let routes = [
        leading_to("shm", 2, &at("shm:///nowhere")),
        leading_to("unix", 1, &at("unix:///nowhere")),
    ];
    let (client, _) = add(&mut stage, Router::new(routes).unwrap());
    let outgoing =
        stage[client].transport.connect(&at("rank://job:1"), &ConnectOptions::default()).unwrap();
    stage[client].transport.send(outgoing, "row".into(), Some(Token(1))).unwrap();
    let (reason, outcomes) = stage.end_of(client, outgoing);
    assert!(
        ["shm: cannot", "unix: cannot"].iter().all(|part| reason.to_string().contains(part)),
        "{reason}"
    );
    assert_eq!(
        (outcomes.not_sent, stage[client].completions()),
        (1, vec![(Token(1), Outcome::NotSent)])
    );

    let error = Router::new([Route::unavailable("shm", 1, "switched off")]).unwrap_err();
    assert!(error.to_string().contains("shm: switched off"), "{error}");
}

#[test]
fn named_routers_keep_to_one_connection_whichever_routes_they_dial_on() {
    for (shm_reaches, head_start) in [[true, true], [true, false], [false, true]]
        .into_iter()
        .flat_map(|reach| (0..8).map(move |rounds| (reach, rounds)))
    {
        let directory = tempfile::tempdir().unwrap();
        let names = [at("rank://job:0"), at("rank://job:1")];
        let mut listening = [0, 1].map(|rank| {
            [at(&format!("shm://{}/{rank}", directory.path().display())), at("tcp://127.0.0.1:0")]
                .map(|address| {
                    let mut transport = sockets();
                    (transport.listen(&address).unwrap(), Some(transport))
                })
        });
        let mut stage = Stage::new(RealTime);
        let nodes = [0, 1].map(|rank| {
            let routes = [0, 1].map(|lane| {
                let address = if lane == 0 && !shm_reaches[rank] {
                    at("shm:///nowhere")
                } else {
                    listening[1 - rank][lane].0.clone()
                };
                Route::new(
                    ["shm", "tcp"][lane],
                    2 - lane as u8,
                    listening[rank][lane].1.take().unwrap(),
                )
                .reaching(move |_| Ok(address.clone()))
            });
            add(&mut stage, Router::new(routes).unwrap().named(names[rank].clone())).0
        });
        for (rank, node) in nodes.into_iter().enumerate() {
            stage[node].accepts = false;
            let connection =
                stage[node].transport.peer(&names[1 - rank], &ConnectOptions::default()).unwrap();
            (0..3).for_each(|tag| {
                stage[node]
                    .transport
                    .send_owned(connection, &Message::default().with_tag(tag), None)
                    .unwrap()
            });
            (0..head_start).for_each(|_| stage.run_for(Duration::from_micros(30)));
        }

        for (rank, node) in nodes.into_iter().enumerate() {
            stage.until("one connection has everything", |stage| {
                matches!(stage[node].open()[..], [only] if stage[node].received(only).iter().map(Message::tag).eq(0..3))
            });
            assert_eq!(
                stage[node].transport.peer_info(stage[node].open()[0]).unwrap().address,
                names[1 - rank]
            );
        }
    }
}

#[test]
fn a_dial_that_was_turned_down_for_crossing_is_made_again_when_the_other_fails() {
    let mut stage = Stage::new(RealTime);
    let (frozen, silent) = server(&mut stage);
    stage[frozen].frozen = true;
    let mut listener = sockets();
    let address = listener.listen(&at("tcp://127.0.0.1:0")).unwrap();
    let routes = [leading_to("silent", 2, &silent), Route::new("tcp", 1, listener)];
    let names = [at("rank://job:0"), at("rank://job:1")];
    let (low, _) = add(&mut stage, Router::new(routes).unwrap().named(names[0].clone()));
    let proxy_dials = Arc::new(AtomicU64::new(0));
    let count = proxy_dials.clone();
    let proxy = Proxy::start(&address, move || {
        count.fetch_add(1, SeqCst);
        Cut::NEVER
    });
    let proxy = proxy.unwrap();
    let router = Router::new([leading_to("tcp", 1, &proxy.address())]).unwrap();
    let (high, _) = add(&mut stage, router.named(names[1].clone()));

    let patient = ConnectOptions::default().with_timeout(Duration::from_secs(600));
    let doomed = stage[low].transport.peer(&names[1], &patient).unwrap();
    let outgoing = stage[high].transport.peer(&names[0], &patient).unwrap();
    stage[high].transport.send(outgoing, "row".into(), Some(Token(1))).unwrap();
    stage.until("it has asked again and again", |_| proxy_dials.load(SeqCst) > 2);
    assert_eq!(stage[low].requests(), []);

    stage[low].transport.close(doomed, Duration::ZERO).unwrap();
    stage.until("the send has its outcome", |stage| !stage[high].completions().is_empty());
    assert_eq!(stage[high].completions(), [(Token(1), Outcome::Acknowledged)]);
}

#[test]
fn a_peer_that_closes_at_once_gets_the_backlog_or_the_end_is_not_called_orderly() {
    for (backlog_bytes, is_orderly) in [(1000, true), (1 << 20, false)] {
        let mut stage = Stage::new(RealTime);
        let (server, address) = server(&mut stage);
        stage[server].accepts = false;
        let small = SocketTransport::builder().settings(Settings::default().send_queue_bytes(1000));
        let router = Router::new([Route::new("tcp", 1, small.create().unwrap())]).unwrap();
        let (client, _) = add(&mut stage, router.backlog_bytes(backlog_bytes));
        let transport = &mut stage[client].transport;
        let outgoing = transport.connect(&address, &ConnectOptions::default()).unwrap();
        while transport.send(outgoing, (&[0; 300]).into(), None).is_ok() {}

        stage.until("the request arrives", |stage| !stage[server].requests().is_empty());
        let incoming = stage[server].requests()[0];
        stage[server].transport.accept(incoming).unwrap();
        stage[server].transport.close(incoming, Duration::from_secs(100)).unwrap();
        let (reason, outcomes) = stage.end_of(client, outgoing);
        assert_eq!(outcomes.all_acknowledged(), is_orderly, "{outcomes}");
        assert_eq!(reason == EndReason::PeerClosed, is_orderly, "{reason}");
    }
}
