//! Loans across forks and users, and what they leave mapped.

use std::os::unix::fs::PermissionsExt;

use ferrow_testkit::pattern;
use nix::unistd::{setgid, setgroups, setuid};
use tempfile::TempDir;

use super::*;

const BYTES: usize = 100_000;
const GROUP: u32 = 4000;

fn place() -> (TempDir, Address) {
    let directory = tempfile::tempdir().unwrap();
    let address = format!("shm://{}/loans", directory.path().display()).parse().unwrap();
    (directory, address)
}

fn filled(connection: &Connection, number: u64) -> Message {
    let mut loan = connection.loan(BYTES).unwrap();
    loan.copy_from_slice(&pattern(number, BYTES));
    Message::new(loan)
}

/// Answers each message with the loan that its tag names, until the connection ends.
fn lend(connection: &Connection) {
    while let Ok(request) = connection.recv() {
        connection.send(&filled(connection, request.tag())).unwrap();
    }
}

/// Asks for the loan `number`, and reads it in place if that can be done.
fn borrow(connection: &Connection, number: u64) -> Message {
    connection.recv_in_place_timeout(Duration::ZERO).unwrap_err();
    connection.send(&Message::default().with_tag(number)).unwrap();
    let message = connection.recv_in_place().unwrap();
    assert!(*message.payload() == pattern(number, BYTES));
    message
}

#[track_caller]
fn assert_succeeds(child: Pid) {
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

/// Drops `held`, the loan 0, once a child has a copy of it. The child checks it after `churn`.
fn check_in_a_child(held: Message, churn: impl FnOnce()) {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    let child = fork(|| {
        reader.read_exact(&mut [0]).unwrap();
        assert!(*held.payload() == pattern(0, BYTES), "it has changed");
    });
    drop(held);
    churn();
    writer.write_all(&[0]).unwrap();
    assert_succeeds(child);
}

fn mapped_loans() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:ferrow-loan").count()
}

#[test]
fn a_held_payload_outlasts_its_holder_in_a_forked_child() {
    alone(|| {
        let ((_directory, address), server) = (place(), endpoint());
        server.listen(&address).unwrap();
        let lender = fork(|| lend(&connect(&address)));
        let connection = server.accept().unwrap();
        // Many at once, so that the lender has to use every buffer that it takes to be free.
        let churn = |count| {
            let all = Vec::from_iter((1..=count).map(|number| borrow(&connection, number)));
            assert!(all.iter().all(Message::is_in_place));
        };
        let mut held = Some(borrow(&connection, 0));
        assert!(held.as_ref().unwrap().is_in_place());
        // Nor does a child that lets go of it take it from its parent.
        assert_succeeds(fork(|| drop(held.take())));
        churn(10);
        check_in_a_child(held.unwrap(), || churn(20));
        connection.close(Duration::from_secs(60)).unwrap();
        assert_succeeds(lender);
    });
}

#[test]
fn a_sender_and_its_forked_child_never_write_each_others_loans() {
    alone(|| {
        let mut transport = SocketTransport::new().unwrap();
        let mut fill = |number| {
            let mut loan = transport.loan(BYTES).unwrap();
            loan.copy_from_slice(&pattern(number, BYTES));
            Message::new(loan)
        };
        check_in_a_child(fill(0), || (1..100).for_each(|number| drop(fill(number))));

        let mut kept = Some(fill(0));
        assert!(mapped_loans() > 0);
        assert_succeeds(fork(|| {
            drop(kept.take());
            (1..100).for_each(|number| drop(fill(number)));
        }));
        assert!(*kept.unwrap().payload() == pattern(0, BYTES));
    });
}

#[test]
fn no_loan_reaches_another_user_even_after_a_server_has_changed_its_own() {
    alone_as_root(|| {
        let become_user = |user: u32| setgid(GROUP.into()).and(setuid(user.into())).unwrap();
        setgroups(&[GROUP.into()]).unwrap();
        // The server listens as root, and that is what the kernel tells its clients ever after.
        for (server_user, client_user) in [(0, 1234), (1234, 0), (1234, 1234)] {
            for server_lends in [false, true] {
                let (directory, address) = place();
                std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)).unwrap();
                let play = |connection: Connection, lends: bool| {
                    if lends {
                        return lend(&connection);
                    }
                    assert!(!borrow(&connection, 1).is_in_place());
                    assert_eq!(mapped_loans(), 0);
                };
                let (mut reader, mut writer) = std::io::pipe().unwrap();
                let server = fork(|| {
                    let builder = SocketTransport::builder().share_with_group(GROUP);
                    let server = Endpoint::new(builder.create().unwrap()).unwrap();
                    server.listen(&address).unwrap();
                    become_user(server_user);
                    writer.write_all(&[0]).unwrap();
                    play(server.accept().unwrap(), server_lends);
                });
                drop(writer);
                reader.read_exact(&mut [0]).unwrap();
                assert_succeeds(fork(|| {
                    become_user(client_user);
                    play(connect(&address), !server_lends);
                }));
                assert_succeeds(server);
            }
        }
    });
}

#[test]
fn buffers_that_go_unused_are_unmapped_on_both_sides() {
    alone(|| {
        let ((_directory, address), mut stage) = (place(), Stage::new(RealTime));
        let [client, server] =
            [(); 2].map(|()| stage.add(SocketTransport::builder().create().unwrap()));
        let (outgoing, incoming) = stage.join(client, server, &address);
        for _ in 0..3 {
            let loan = Message::new(stage[client].transport.loan(BYTES).unwrap());
            stage[client].transport.send_owned(outgoing, &loan, None).unwrap();
        }
        stage.until("they arrive", |stage| stage[server].received(incoming).len() == 3);
        assert_eq!(mapped_loans(), 6);
        stage.until("they are unmapped", |_| mapped_loans() == 0);
        assert_eq!(stage[server].open(), [incoming]);
    });
}
