use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use ferrow_core::{Address, ConnectOptions, ConnectionId, EndReason, Message, SendError};
use ferrow_oob::{Channel, Daemon, Error, Role, Session};
use ferrow_socket::SocketTransport;
use ferrow_testkit::{NodeId, Stage};

use crate::fixture::{AMPLE, TestDaemon, job, send, stage};

/// A caller that speaks the daemon's protocol by hand, as the application with `rank`.
fn raw_caller(host: &TestDaemon, stage: &mut Stage, rank: u8) -> (NodeId, ConnectionId) {
    let node = stage.add(Box::new(SocketTransport::new().unwrap()));
    let hello = [&b"\x01\x00ferrow-oob\x00\x01"[..], &[rank]].concat();
    let socket = Address::unix(host.session.path().join("daemon.sock"));
    let options = ConnectOptions::default().with_payload(hello);
    let connection = stage[node].transport.connect(&socket, &options).unwrap();
    stage.until("it is welcomed", |stage| !stage[node].received(connection).is_empty());
    (node, connection)
}

fn control(tag: u64, bytes: &[u8], payload: Vec<u8>) -> Message {
    Message::new(payload).with_tag(tag).with_metadata(bytes.to_vec())
}

#[test]
fn a_rank_that_is_held_or_out_of_range_is_refused() {
    let host = TestDaemon::serving(3, 0..2);
    let holder = host.channel(0);
    for (rank, reason) in [
        (0, "rank 0 is held by another process"),
        (2, "rank 2 is not served by this daemon"),
        (3, "rank 3 is out of range: the ranks are 0 to 2"),
    ] {
        let refusal = host.builder().rank(rank).open().err().unwrap();
        assert_eq!(refusal.to_string(), format!("cannot join the job: {reason}"));
    }
    assert!(holder.ping(3, AMPLE).unwrap_err().to_string().contains("out of range"));
    assert!(holder.ping(2, AMPLE).unwrap_err().to_string().ends_with("try the next transport"));
}

#[test]
fn a_tool_has_no_channel_and_an_application_with_no_daemon_fails() {
    let host = TestDaemon::new(1);
    assert!(matches!(host.builder().role(Role::Tool).open(), Err(Error::NotAvailable(_))));
    let nowhere = Session::new(host.session.path(), &job());
    let refusal = Channel::builder().session(nowhere).retries(0).open().err().unwrap();
    assert!(matches!(&refusal, Error::CannotJoin(why) if why.contains("daemon.sock")), "{refusal}");
}

#[test]
fn a_process_retries_until_its_daemon_listens() {
    let root = tempfile::tempdir().unwrap();
    let session = Session::new(root.path(), &job());
    fs::DirBuilder::new().create(session.path()).unwrap();
    drop(UnixListener::bind(session.path().join("daemon.sock")).unwrap());
    let builder = Channel::builder().session(session.clone()).rank(0).retries(600);
    let process = std::thread::spawn(move || builder.open().unwrap().0.fence());

    let daemon = Daemon::builder(job(), 1).bind(&session).unwrap();
    let handle = daemon.handle();
    let running = std::thread::spawn(|| daemon.run(|_| {}));
    process.join().unwrap().unwrap();
    handle.shut_down();
    running.join().unwrap().unwrap();
    assert_eq!(fs::read_dir(session.path()).unwrap().count(), 0, "it did not make the directory");
}

#[test]
fn a_session_that_others_can_write_to_or_that_has_a_daemon_is_refused() {
    let host = TestDaemon::new(1);
    let bind = || Daemon::builder(job(), 1).bind(&host.session).unwrap_err();
    assert!(bind().to_string().contains("already running"));
    host.channel(0).fence().unwrap();

    fs::set_permissions(host.session.path(), fs::Permissions::from_mode(0o777)).unwrap();
    assert!(matches!(bind(), Error::NotAvailable(why) if why.contains("other users can write")));
}

#[test]
fn only_the_sessions_own_sockets_are_removed_with_it() {
    let mut host = TestDaemon::new(2);
    let (dead, precious) = (host.session.socket_of(0), host.session.socket_of(1));
    drop(UnixListener::bind(&dead).unwrap());
    fs::write(&precious, "not a socket").unwrap();
    host.daemon.shut_down();
    host.end();
    let left = fs::read_dir(host.session.path()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(Vec::from_iter(left), [precious]);
}

#[test]
fn a_sweep_removes_only_the_dead_sessions_with_its_prefix() {
    let root = tempfile::tempdir().unwrap();
    let sessions = ["here-live", "here-starting", "here-dead", "there-dead"]
        .map(|name| Session::new(root.path(), &name.parse().unwrap()));
    let _daemon = Daemon::builder(job(), 1).bind(&sessions[0]).unwrap();
    sessions[1..].iter().for_each(|session| fs::create_dir(session.path()).unwrap());
    for dead in &sessions[2..] {
        drop(UnixListener::bind(dead.path().join("daemon.sock")).unwrap());
        drop(UnixListener::bind(dead.socket_of(0)).unwrap());
    }
    // By this name their paths are too long for a socket address.
    let long = root.path().join("x".repeat(120));
    std::os::unix::fs::symlink(root.path(), &long).unwrap();
    Session::remove_dead(&long, "here");
    assert_eq!(sessions.map(|session| session.path().exists()), [true, true, false, true]);
}

#[test]
fn a_caller_that_breaks_the_protocol_is_cut_off() {
    let (host, mut stage) = (TestDaemon::new(8), stage());
    let breaches: [&[Message]; 5] = [
        &[control(0, b"\xff", vec![])],
        &[control(1, b"\x02\x00\x00\x00", vec![])],
        &[control(0, b"\x06\x07", vec![])],
        &[control(0, b"\x0a\x07\x05\x00", vec![])],
        &[control(2, b"\x02\x07\x00\x00", vec![]), control(2, b"\x02\x07\x00\x00", vec![])],
    ];
    for (rank, messages) in (0..).zip(breaches) {
        let (node, connection) = raw_caller(&host, &mut stage, rank);
        for message in messages {
            stage[node].transport.send_owned(connection, message, None).unwrap();
        }
        assert!(matches!(stage.end_of(node, connection).0, EndReason::PeerAborted(_)));
    }
    host.channel(7).ping_daemon(AMPLE).unwrap();
}

#[test]
fn a_flood_at_a_stopped_rank_is_cut_while_the_others_go_on() {
    let (host, mut stage) = (TestDaemon::new(4), stage());
    let _stopped = host.channel(1);
    let (flooder, connection) = raw_caller(&host, &mut stage, 0);
    let open = control(2, b"\x02\x01\x00\x00", vec![]);
    stage[flooder].transport.send_owned(connection, &open, None).unwrap();
    let (data, mut sent) = (control(2, b"\x04", vec![0; 64 << 10]), 0);
    stage.until("the stream is cut", |stage| {
        while stage[flooder].transport.send_owned(connection, &data, None) != Err(SendError::Full) {
            sent += data.payload().len();
            assert!(sent < 64 << 20, "the daemon takes any amount");
        }
        stage[flooder].received(connection).len() > 1
    });
    assert!(stage[flooder].received(connection)[1].metadata().ends_with(b"past the window"));

    let [(_, sender), _receiver] = [2, 3].map(|rank| host.join(&mut stage, rank));
    send(&mut stage, sender, 3, "still here");
    stage.until("it is acknowledged", |stage| !stage[sender].completions().is_empty());
}

#[test]
fn no_sequence_of_notes_stops_the_daemon() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..100 {
        let (mut host, mut stage) = (TestDaemon::serving(4, 0..3), stage());
        let callers = [0, 1].map(|rank| raw_caller(&host, &mut stage, rank));
        for _ in 0..30 {
            let (rank, flag) = (random.u8(..5), random.u8(..2));
            let notes: [&[u8]; 8] =
                [&[2, rank, 0, flag], &[3], &[4], &[5, 0], &[6, rank], &[11, rank], &[12], &[13]];
            let tag = random.u64(1..4) * 2 + u64::from(random.u8(..4) == 0);
            let message = control(tag, random.choice(notes).unwrap(), vec![rank; flag.into()]);
            let (node, connection) = random.choice(callers).unwrap();
            _ = stage[node].transport.send_owned(connection, &message, None);
            stage[node].transport.flush();
        }
        host.builder().open().unwrap().0.ping_daemon(AMPLE).unwrap();
        host.daemon.abort();
        host.end();
    }
}
