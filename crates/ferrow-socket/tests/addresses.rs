//! Host names, socket files, and who may listen where.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex, mpsc};
use std::{fs, io};

use ferrow_core::{Address, ConnectOptions, EndReason, Error, Secret, Transport};
use ferrow_socket::{SocketBuilder, SocketTransport};
use ferrow_testkit::{Cut, NodeId, Proxy, RealTime, Stage};
use socket2::{Domain, Socket, Type};

fn at(text: &str) -> Address {
    text.parse().unwrap()
}

fn socket_address(address: &Address) -> SocketAddr {
    let (host, port) = address.host_and_port().unwrap();
    SocketAddr::new(host.parse().unwrap(), port)
}

fn stage_with(client: SocketBuilder, server: SocketBuilder) -> (Stage, NodeId, NodeId) {
    let mut stage = Stage::new(RealTime);
    let [client, server] =
        [client, server].map(|builder| stage.add(Box::new(builder.build().unwrap())));
    (stage, client, server)
}

#[test]
fn localhost_resolves_for_listener_and_dialler() {
    let (mut stage, client, server) =
        stage_with(SocketBuilder::default(), SocketBuilder::default());
    let bound = stage[server].transport.listen(&at("tcp://localhost:0")).unwrap();
    let named = at(&format!("tcp://localhost:{}", socket_address(&bound).port()));
    let (outgoing, _) = stage.connect(client, server, &named, &ConnectOptions::default());
    assert_eq!(stage[client].transport.peer_info(outgoing).unwrap().address, named);
}

#[test]
fn each_address_of_a_name_is_tried_and_it_is_resolved_afresh_on_reconnect() {
    let answers = Arc::new(Mutex::new(Vec::new()));
    let seen = answers.clone();
    let client = SocketBuilder::default().resolver(move |_, _| Ok(seen.lock().unwrap().clone()));
    let (mut stage, client, server) = stage_with(client, SocketBuilder::default());
    let direct = stage[server].transport.listen(&at("tcp://127.0.0.1:0")).unwrap();
    let proxy = Proxy::start(&direct, || Cut::after(1000, u64::MAX)).unwrap();
    let nobody = SocketAddr::new([127, 0, 0, 3].into(), socket_address(&direct).port());
    *answers.lock().unwrap() = vec![nobody, socket_address(&proxy.address())];
    let (outgoing, incoming) =
        stage.connect(client, server, &at("tcp://trainer.test:1"), &ConnectOptions::default());

    *answers.lock().unwrap() = vec![socket_address(&direct)];
    stage[client].transport.send(outgoing, (&[0; 50_000]).into(), None).unwrap();
    stage.until("it arrives", |stage| stage[server].received(incoming).len() == 1);
    assert_eq!(stage[client].transport.counters(outgoing).unwrap().reconnects, 1);
}

#[test]
fn an_address_that_swallows_the_dial_gives_way_to_the_next() {
    // The kernel ignores a dial to a listener whose backlog is full.
    let deaf = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    deaf.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    deaf.listen(0).unwrap();
    let swallows = deaf.local_addr().unwrap().as_socket().unwrap();
    let _fills_it = std::net::TcpStream::connect(swallows).unwrap();
    ferrow_os::wait_readable([deaf.as_raw_fd()], None).unwrap();

    let client = SocketBuilder::default()
        .resolver(move |_, port| Ok(vec![swallows, (swallows.ip(), port).into()]));
    let (mut stage, client, server) = stage_with(client, SocketBuilder::default());
    let bound = stage[server].transport.listen(&at("tcp://127.0.0.1:0")).unwrap();
    let named = at(&format!("tcp://trainer.test:{}", socket_address(&bound).port()));
    // The kernel's own timeout is over two minutes.
    let options = ConnectOptions::default().with_timeout(std::time::Duration::from_secs(60));
    stage.connect(client, server, &named, &options);
}

#[test]
fn a_slow_name_holds_up_no_other_and_its_failure_is_named() {
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let client = SocketBuilder::default().resolver(move |host, port| match host {
        "slow.test" => Err(io::Error::other(released.lock().unwrap().recv().unwrap_err())),
        _ => Ok(vec![([127, 0, 0, 1], port).into()]),
    });
    let (mut stage, client, server) = stage_with(client, SocketBuilder::default());
    let port =
        socket_address(&stage[server].transport.listen(&at("tcp://127.0.0.1:0")).unwrap()).port();
    let patient = ConnectOptions::default().with_timeout(std::time::Duration::MAX);
    let slow: Vec<_> = (0..200)
        .map(|_| stage[client].transport.connect(&at("tcp://slow.test:1"), &patient).unwrap())
        .collect();
    stage.connect(client, server, &at(&format!("tcp://quick.test:{port}")), &patient);

    drop(release);
    let (reason, _) = stage.end_of(client, slow[199]);
    assert!(
        matches!(&reason, EndReason::Refused(text) if text.contains("cannot resolve \"slow.test\"")),
        "{reason:?}"
    );
}

#[test]
fn listening_beyond_loopback_takes_a_secret() {
    for address in ["tcp://0.0.0.0:0", "tcp://[::]:0"] {
        assert!(matches!(
            SocketTransport::new().unwrap().listen(&at(address)),
            Err(Error::SecretRequired(_))
        ));
    }
}

#[test]
fn a_wrong_or_missing_secret_is_named_on_both_sides() {
    let with = |secret: Option<&str>| {
        secret.into_iter().fold(SocketBuilder::default(), |builder, text| {
            builder.secret(Secret::new(text).unwrap())
        })
    };
    for (client, server, hint) in [
        (Some("a"), Some("b"), "is wrong"),
        (None, Some("b"), "none was given"),
        (Some("a"), None, "the peer has none"),
    ] {
        let (mut stage, client, server) = stage_with(with(client), with(server));
        let address = stage[server].transport.listen(&at("tcp://127.0.0.1:0")).unwrap();
        let outgoing =
            stage[client].transport.connect(&address, &ConnectOptions::default()).unwrap();
        let (reason, _) = stage.end_of(client, outgoing);
        assert!(
            matches!(&reason, EndReason::Unauthorized(text) if text.contains(hint)),
            "{reason:?}"
        );
        assert!(matches!(stage[server].turned_away()[..], [EndReason::Unauthorized(_)]));
        assert_eq!(stage[server].requests(), []);
    }
}

#[test]
fn an_unknown_scheme_lists_those_served() {
    let error = SocketTransport::new()
        .unwrap()
        .connect(&at("udp://127.0.0.1:1"), &ConnectOptions::default())
        .unwrap_err();
    assert!(error.to_string().contains("tcp, unix and shm"), "{error}");
}

#[test]
fn socket_paths_that_differ_only_past_the_kernels_limit_work_and_stay_apart() {
    let root = tempfile::tempdir().unwrap();
    let (mut stage, client, first) = stage_with(SocketBuilder::default(), SocketBuilder::default());
    let second = stage.add(Box::new(SocketTransport::new().unwrap()));
    let directories = ["a", "b"].map(|end| root.path().join("long ".repeat(40) + end));
    for (server, directory) in [first, second].into_iter().zip(&directories) {
        fs::create_dir(directory).unwrap();
        stage.join(client, server, &Address::unix(directory.join("имя".repeat(30))));
        assert_eq!(
            (stage[server].requests().len(), fs::read_dir(directory).unwrap().count()),
            (1, 1)
        );
    }
    stage.remove(first);
    assert_eq!(directories.map(|directory| fs::read_dir(directory).unwrap().count()), [0, 1]);
}

#[test]
fn a_dead_socket_is_taken_over_and_is_private() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("dead");
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let (mut stage, client, server) =
        stage_with(SocketBuilder::default(), SocketBuilder::default());
    stage.join(client, server, &Address::unix(&path));
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_file_that_is_not_ours_is_never_removed() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("name");
    let mut transport = SocketTransport::new().unwrap();
    transport.listen(&Address::unix(&path)).unwrap();
    fs::remove_file(&path).unwrap();
    fs::write(&path, "precious").unwrap();

    let error = transport.listen(&Address::unix(&path)).unwrap_err();
    assert!(error.to_string().contains("not a socket"), "{error}");
    drop(transport);
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
}

#[test]
fn a_deleted_socket_file_and_its_directory_are_made_again_on_request() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("run/socket");
    fs::create_dir(root.path().join("run")).unwrap();
    let (mut stage, client, server) =
        stage_with(SocketBuilder::default(), SocketBuilder::default().restore_socket_files());
    let address = stage[server].transport.listen(&Address::unix(&path)).unwrap();
    fs::remove_dir_all(root.path().join("run")).unwrap();
    stage.connect(client, server, &address, &ConnectOptions::default().waiting_for_listener());
    stage.remove(server);
    assert!(!path.exists());
}

#[test]
fn mixing_up_shm_and_unix_is_named_on_both_sides() {
    for (listens, dials) in [("shm", "unix"), ("unix", "shm")] {
        let root = tempfile::tempdir().unwrap();
        let address = |scheme| at(&format!("{scheme}://{}/socket", root.path().display()));
        let (mut stage, client, server) =
            stage_with(SocketBuilder::default(), SocketBuilder::default());
        stage[server].transport.listen(&address(listens)).unwrap();
        let outgoing =
            stage[client].transport.connect(&address(dials), &ConnectOptions::default()).unwrap();
        let (reason, _) = stage.end_of(client, outgoing);
        stage.until("the listener has seen it", |stage| !stage[server].turned_away().is_empty());
        for reason in [&reason, stage[server].turned_away()[0]] {
            assert!(reason.to_string().contains("shm://"), "{reason}");
        }
    }
}
