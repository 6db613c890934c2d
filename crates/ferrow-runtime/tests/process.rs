//! Claims about a whole process: its allocations, forks, signals, users, memory and descriptors.
//!
//! Each runs alone, in a new process of this binary, so that no other test disturbs it.

#[path = "process/loans.rs"]
mod loans;

use std::fs::File;
use std::io::{Read, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use ferrow_core::{
    Address, ConnectOptions, EndReason, Event, Message, Transport, TransportFactory,
};
use ferrow_runtime::{Connection, Endpoint, Error};
use ferrow_socket::{Settings, SocketTransport};
use ferrow_testkit::{RealTime, Stage};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

fn alone(story: fn()) {
    alone_through(Command::new("env"), story);
}

fn alone_as_root(story: fn()) {
    alone_through(
        Command::new(if nix::unistd::geteuid().is_root() { "env" } else { "sudo" }),
        story,
    );
}

fn alone_through(mut runner: Command, story: fn()) {
    if std::env::var_os("FERROW_TEST_ALONE").is_some() {
        return story();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let output = runner
        .arg("FERROW_TEST_ALONE=1")
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", &name])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}", output.status);
}

/// Runs `child` in a forked process, which exits with 0 unless it panics.
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the child leaves by `_exit`, and the C library keeps its allocator usable in it.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err();
            // SAFETY: it only ends the process.
            unsafe { nix::libc::_exit(failed.into()) }
        }
    }
}

fn loopback() -> Address {
    "tcp://127.0.0.1:0".parse().unwrap()
}

fn endpoint() -> Endpoint {
    Endpoint::new(SocketTransport::builder().create().unwrap()).unwrap()
}

fn serve(address: &Address) -> (Endpoint, Address) {
    let server = endpoint();
    server.accept_all().unwrap();
    let bound = server.listen(address).unwrap();
    (server, bound)
}

fn connect(address: &Address) -> Connection {
    endpoint().connect(address, &ConnectOptions::default()).unwrap()
}

/// The fewest allocations in any of several runs. Buffers grow in the first, and a timer may be
/// set in any.
fn steady_allocations(mut run: impl FnMut()) -> usize {
    let count = |_| {
        let region = Region::new(ALLOCATOR);
        run();
        region.change().allocations + region.change().reallocations
    };
    (0..8).map(count).min().unwrap()
}

#[test]
fn a_polled_transport_allocates_nothing_per_message() {
    alone(|| {
        let mut transport = SocketTransport::new().unwrap();
        let address = transport.listen(&loopback()).unwrap();
        let outgoing = transport.connect(&address, &ConnectOptions::default()).unwrap();
        let mut events = Vec::new();
        for (bytes, burst) in [(64, 1), (64, 500), (5000, 20), (1 << 20, 1)] {
            let message = Message::new(vec![1; bytes]).with_metadata("metadata");
            let round = |transport: &mut SocketTransport, events: &mut Vec<Event>| {
                (0..burst).for_each(|_| transport.send_owned(outgoing, &message, None).unwrap());
                while transport.counters(outgoing).unwrap().queued_messages > 0 {
                    transport.wait(Some(Instant::now() + Duration::from_secs(60))).unwrap();
                    transport.poll(events);
                    for event in events.drain(..) {
                        if let Event::Requested { connection, .. } = event {
                            transport.accept(connection).unwrap();
                        }
                    }
                }
            };
            assert_eq!(
                steady_allocations(|| (0..50).for_each(|_| round(&mut transport, &mut events))),
                0,
                "{burst} of {bytes} bytes"
            );
        }
    });
}

#[test]
fn blocking_handles_allocate_nothing_per_message() {
    alone(|| {
        let (server, address) = serve(&loopback());
        let client = connect(&address);
        let round_trip = |_| {
            client.send(&[1; 64]).unwrap();
            let (caller, message) = server.recv().unwrap();
            caller.send_owned(&message).unwrap();
            assert_eq!(client.recv().unwrap().payload().len(), 64);
        };
        assert_eq!(steady_allocations(|| (0..500).for_each(round_trip)), 0);
    });
}

#[test]
fn a_forked_child_gets_errors_can_connect_afresh_and_leaves_the_parent_unharmed() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let (server, address) = serve(&Address::unix(directory.path().join("socket")));
        let mut inherited = Some((server, connect(&address), SocketTransport::new().unwrap()));
        let child = fork(|| {
            let (server, client, mut transport) = inherited.take().unwrap();
            assert!(matches!(client.send("from the child"), Err(Error::Forked)));
            assert!(matches!(server.recv(), Err(Error::Forked)));
            let mut events = Vec::new();
            transport.poll(&mut events);
            assert!(matches!(events[..], [Event::EndpointFailed { .. }]));
            drop((client.clone(), client, server, transport));
            connect(&address).send("afresh").unwrap();
        });
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));

        let (server, client, _) = inherited.unwrap();
        assert_eq!(server.recv().unwrap().1.payload(), "afresh");
        client.send("from the parent").unwrap();
        assert_eq!(server.recv().unwrap().1.payload(), "from the parent");
        connect(&address);
    });
}

#[test]
fn a_local_death_is_known_at_once_though_a_forked_worker_lives_on() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let (server, address) = serve(&Address::unix(directory.path().join("socket")));
        let (mut test_is_over, writer) = std::io::pipe().unwrap();
        let mut writer = Some(writer);
        let trainer = fork(|| {
            writer.take();
            let connection = connect(&address);
            fork(|| _ = test_is_over.read(&mut [0]));
            connection.send("forked").unwrap();
            _ = test_is_over.read(&mut [0]);
        });
        let (connection, _) = server.recv().unwrap();
        kill(trainer, Signal::SIGKILL).unwrap();
        waitpid(trainer, None).unwrap();
        let error = connection.recv_timeout(Duration::from_secs(100)).unwrap_err();
        assert!(matches!(error, Error::Ended { reason: EndReason::PeerLost(_), .. }), "{error:?}");
    });
}

#[test]
fn writing_to_a_dead_peer_raises_no_sigpipe() {
    alone(|| {
        // SAFETY: the default action is no handler.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
        let directory = tempfile::tempdir().unwrap();
        for (address, bytes) in [
            (loopback(), 10),
            (loopback(), 1 << 20),
            (Address::unix(directory.path().join("socket")), 1 << 20),
        ] {
            let mut stage = Stage::new(RealTime);
            let builder = SocketTransport::builder()
                .settings(Settings::default().reconnect_timeout(Duration::ZERO));
            let [client, server] = [(); 2].map(|()| stage.add(builder.create().unwrap()));
            let (outgoing, _) = stage.join(client, server, &address);
            stage[client].transport.send(outgoing, "".into(), Some(ferrow_core::Token(0))).unwrap();
            stage.until("it has credit", |stage| !stage[client].completions().is_empty());
            stage.remove(server);
            for _ in 0..3 {
                stage[client]
                    .transport
                    .send_owned(outgoing, &Message::new(vec![0; bytes]), None)
                    .unwrap();
                stage[client].transport.flush();
            }
            assert_eq!(stage.end_of(client, outgoing).1.acknowledged, 1);
        }
    });
}

#[test]
fn running_out_of_descriptors_pauses_the_listener_and_fails_only_new_dials() {
    alone(|| {
        let mut stage = Stage::new(RealTime);
        let [client, server] =
            [(); 2].map(|()| stage.add(SocketTransport::builder().create().unwrap()));
        let address = stage[server].transport.listen(&loopback()).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 64, getrlimit(Resource::RLIMIT_NOFILE).unwrap().1)
            .unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.pop();
        let patient = ConnectOptions::default().with_timeout(Duration::MAX);
        let [waiting, failing] =
            [(); 2].map(|()| stage[client].transport.connect(&address, &patient).unwrap());
        let (reason, _) = stage.end_of(client, failing);
        assert!(reason.to_string().contains("Too many open files"), "{reason}");
        stage.run_for(Duration::from_millis(100));
        assert_eq!(stage[server].requests(), []);

        drop(hoard);
        stage.until("the listener recovers", |stage| stage[client].open() == [waiting]);
    });
}

#[test]
fn descriptors_that_nobody_reads_end_their_connection_before_the_process_runs_out() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let (server, address) = serve(&Address::unix(directory.path().join("socket")));
        let sender = connect(&address);
        setrlimit(Resource::RLIMIT_NOFILE, 200, 200).unwrap();
        let null = File::open("/dev/null").unwrap();
        let message = Message::default().with_descriptors(vec![null.into()]);
        let send = || sender.send_owned(&message).and_then(|()| sender.flush());
        for _ in 0..300 {
            send().unwrap();
            server.recv().unwrap();
        }
        assert_eq!((0..300).take_while(|_| send().is_ok()).count() / 10, 10);
        File::open("/dev/null").unwrap();

        let (connection, _) = server.recv().unwrap();
        (0..100).for_each(|_| assert_eq!(connection.recv().unwrap().descriptors().len(), 1));
        let end = connection.recv().unwrap_err().to_string();
        assert!(end.contains("unread messages hold"), "{end}");
    });
}

#[test]
fn a_payload_in_place_that_there_is_no_memory_to_copy_stays_the_next_message() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let (server, address) =
            serve(&format!("shm://{}/socket", directory.path().display()).parse().unwrap());
        assert!(matches!(server.recv_in_place_timeout(Duration::ZERO), Err(Error::TimedOut)));
        let sender = connect(&address);
        sender.send("first").unwrap();
        let (receiver, _) = server.recv().unwrap();
        sender.send(&Message::new(sender.loan(200 << 20).unwrap())).unwrap();
        sender.send("last").unwrap();
        setrlimit(Resource::RLIMIT_DATA, 100 << 20, 100 << 20).unwrap();
        assert!(matches!(receiver.recv(), Err(Error::Limit(_))));
        assert!(matches!(server.recv(), Err(Error::Limit(_))));
        assert_eq!(server.recv_in_place().unwrap().1.payload().len(), 200 << 20);
        assert_eq!(receiver.recv().unwrap().payload(), "last");
    });
}

#[test]
fn a_message_for_which_there_is_no_memory_ends_only_its_connection() {
    alone(|| {
        let (mut address_in, mut address_out) = std::io::pipe().unwrap();
        let receiver = fork(|| {
            let (server, address) = serve(&loopback());
            // Data, unlike address space, leaves out what the allocator only reserves.
            setrlimit(Resource::RLIMIT_DATA, 200 << 20, 200 << 20).unwrap();
            write!(address_out, "{:64}", address.to_string()).unwrap();
            assert_eq!(server.recv().unwrap().1.payload(), "small");
        });
        let mut text = [0; 64];
        address_in.read_exact(&mut text).unwrap();
        let address = str::from_utf8(&text).unwrap().parse().unwrap();
        let greedy = connect(&address);
        greedy.send_owned(&Message::new(vec![0; 1 << 30])).unwrap();
        assert!(matches!(
            greedy.flush(),
            Err(Error::Ended { reason: EndReason::PeerAborted(_), .. })
        ));
        connect(&address).send("small").unwrap();
        assert_eq!(waitpid(receiver, None), Ok(WaitStatus::Exited(receiver, 0)));
    });
}

#[test]
fn another_user_is_refused_with_the_reason_unless_the_socket_is_shared_with_their_group() {
    alone_as_root(|| {
        use nix::unistd::{setgid, setgroups, setuid};
        use std::os::unix::fs::PermissionsExt;
        let directory = tempfile::tempdir().unwrap();
        let set_mode = |name: &str, mode| {
            std::fs::set_permissions(directory.path().join(name), PermissionsExt::from_mode(mode))
                .unwrap();
        };
        set_mode("", 0o755);
        setgroups(&[4000.into()]).unwrap();
        let address = |name: &str| Address::unix(directory.path().join(name));
        let _servers = [("private", None), ("opened by hand", None), ("shared", Some(4000))].map(
            |(name, group)| {
                let builder =
                    group.into_iter().fold(SocketTransport::builder(), |builder, group| {
                        builder.share_with_group(group)
                    });
                let server = Endpoint::new(builder.create().unwrap()).unwrap();
                server.listen(&address(name)).and_then(|_| server.accept_all()).unwrap();
                server
            },
        );
        std::os::unix::fs::chown(directory.path().join("opened by hand"), None, Some(4000))
            .unwrap();
        set_mode("opened by hand", 0o666);

        for (group, name, refusal) in [
            (4000, "private", Some("belongs to user 0")),
            (4000, "opened by hand", Some("user 1234 is another user than 0")),
            (4001, "opened by hand", Some("user 0 is another user than 1234")),
            (4001, "shared", Some("not shared with a group of yours")),
            (4000, "shared", None),
        ] {
            let child = fork(|| {
                setgroups(&[group.into()])
                    .and(setgid(1234.into()))
                    .and(setuid(1234.into()))
                    .unwrap();
                let error = endpoint().connect(&address(name), &ConnectOptions::default()).err();
                assert_eq!(
                    error.map(|error| error.to_string().contains(refusal.unwrap())),
                    refusal.map(|_| true)
                );
            });
            assert_eq!(
                waitpid(child, None),
                Ok(WaitStatus::Exited(child, 0)),
                "{name}, in group {group}"
            );
        }
    });
}

#[test]
fn a_sender_with_too_many_descriptors_in_flight_waits_for_its_reader() {
    alone_as_root(|| {
        // Root has no such limit.
        nix::unistd::setuid(61_003.into()).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 200, 200).unwrap();
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let directory = tempfile::tempdir().unwrap();
        let [client, server] = [(); 2].map(|()| {
            let settings = Settings::default().keepalive(None).send_queue_bytes(4096);
            Endpoint::new(SocketTransport::builder().settings(settings).create().unwrap()).unwrap()
        });
        let address = server.listen(&Address::unix(directory.path().join("socket"))).unwrap();
        server.accept_all().unwrap();
        let connection = client.connect(&address, &ConnectOptions::default()).unwrap();

        let file = || std::os::fd::OwnedFd::from(File::open("/dev/null").unwrap());
        let byte = [std::io::IoSlice::new(b"x")];
        while ferrow_os::send(std::os::fd::AsFd::as_fd(&ours), &byte, &[(); 20].map(|()| file()))
            .is_ok()
        {}
        let message = Message::new(vec![0; 3000]).with_descriptors(vec![file()]);
        let send = |_: &u32| match connection.send_timeout(&message, Duration::from_millis(20)) {
            Err(Error::TimedOut) => false,
            sent => sent.map(|()| true).unwrap(),
        };
        let sent = (0..50).take_while(send).count();
        assert!((1..50).contains(&sent));
        drop((ours, theirs));
        (0..sent).for_each(|_| assert_eq!(server.recv().unwrap().1.descriptors().len(), 1));
    });
}
