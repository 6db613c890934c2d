use ferrow_core::{ConnectOptions, EndReason};

use super::*;

/// Runs `mischief` while an honest client is connected, and checks that it noticed nothing.
fn beside_an_honest_client(settings: Settings, mischief: impl FnOnce(&mut Server)) {
    let mut server = Server::start(settings, Some("secret"));
    let builder = SocketTransport::builder().secret(Secret::new("secret").unwrap());
    let client = server.stage.add(Box::new(builder.build().unwrap()));
    let (outgoing, incoming) =
        server.stage.connect(client, server.node, &server.address, &ConnectOptions::default());
    mischief(&mut server);
    server.stage[client].transport.send(outgoing, "still here".into(), None).unwrap();
    server.stage.until("it arrives", |stage| stage[server.node].received(incoming).len() == 1);
    assert_eq!(server.stage[client].transport.counters(outgoing).unwrap().reconnects, 0);
}

impl Server {
    /// Waits until `peer` is hung up on, and returns the reason that the owner was given.
    fn dismissal(&mut self, peer: &mut RawPeer) -> String {
        self.hear(peer, 1 << 20);
        self.stage[self.node].turned_away().last().unwrap().to_string()
    }
}

#[test]
fn another_protocols_client_is_turned_away_with_what_it_said() {
    beside_an_honest_client(Settings::default(), |server| {
        for (opening, hint) in [
            (&b"GET / HTTP/1.1\r\n\r\n"[..], "it began with \"GET / HTTP/1.1\\r\\n\""),
            (b"\xff\0\0\0\0\0\0\0\x01\x7f", "does not speak Ferrow"),
            (b"\x1b", "\"\\x1b\""),
            (b"FERROW\x09\x00", "speaks version 9, and this side version 2"),
        ] {
            let mut peer = server.call();
            peer.say(opening);
            let reason = server.dismissal(&mut peer);
            assert!(reason.contains(hint), "{reason}");
        }
    });
}

#[test]
fn a_request_that_claims_a_huge_payload_is_refused_at_its_length() {
    beside_an_honest_client(Settings::default(), |server| {
        let mut peer = server.greet();
        peer.say(&[0xff, 0xff]);
        assert!(server.dismissal(&mut peer).contains("claims 65535 bytes"));
    });
}

#[test]
fn a_replayed_handshake_gets_nowhere() {
    beside_an_honest_client(Settings::default(), |server| {
        let (recorded, connection) = server.open();
        let mut peer = server.call();
        peer.say(&recorded.said);
        assert_eq!(server.hear(&mut peer, 1000).len(), 112, "it got more than a hello");
        assert_eq!(server.stage[server.node].requests().len(), 2);
        assert_eq!(server.stage[server.node].transport.counters(connection).unwrap().reconnects, 0);
    });
}

#[test]
fn a_stranger_is_shown_nothing_that_depends_on_the_secret() {
    beside_an_honest_client(Settings::default(), |server| {
        let mut peer = server.call();
        peer.say(&sealed_hello(&Secret::from_key([7; 32]), 1).1);
        let refusal = [&b"FERROW\x02\0\x05"[..], &[0; 39]].concat();
        assert_eq!(server.hear(&mut peer, 1000), refusal);
        assert!(server.dismissal(&mut peer).contains("secret is wrong"));
    });
}

#[test]
fn nobody_in_the_middle_can_change_what_a_hello_says_of_plaintext() {
    beside_an_honest_client(Settings::default(), |server| {
        for (sealed, shown, hint) in
            [(3, 1, "secret is wrong"), (1, 3, "plaintext"), (1, 0, "none")]
        {
            let (mut peer, mut hello) =
                (server.call(), sealed_hello(server.secret.as_ref().unwrap(), sealed).1);
            hello[8] = shown;
            peer.say(&hello);
            assert!(server.dismissal(&mut peer).contains(hint));
        }
    });
}

#[test]
fn a_resume_needs_a_later_attempt() {
    beside_an_honest_client(Settings::default(), |server| {
        let (_rightful, connection) = server.open();
        let mut delayed = server.greet();
        delayed.say(&resume_request(1));
        assert_eq!(server.hear(&mut delayed, 12)[2], 5);
        assert_eq!(server.stage[server.node].transport.counters(connection).unwrap().reconnects, 0);
    });
}

#[test]
fn a_frame_that_breaks_the_protocol_ends_that_connection_with_the_reason() {
    let changed = |at: usize, bytes: &[u8]| {
        let mut frame = documented("data");
        frame[at..at + bytes.len()].copy_from_slice(bytes);
        frame
    };
    beside_an_honest_client(Settings::default(), |server| {
        for (frame, hint) in [
            (changed(0, &[9]), "malformed"),
            (changed(4, &[0xff; 4]), "a frame claims 4294967295 bytes"),
            (changed(8, &[1]), "never sent"),
            (changed(FRAME_HEADER - 1, &[1]), "malformed"),
            (changed(FRAME_HEADER + 8, &[0xff; 4]), "a payload of 4294967295 bytes"),
            (changed(FRAME_HEADER + 14, &[1]), "descriptors"),
            (
                [changed(FRAME_HEADER + 8, &[4]), documented("end")].concat(),
                "does not follow its last message",
            ),
        ] {
            let (mut peer, connection) = server.open();
            peer.say(&frame);
            let (reason, _) = server.stage.end_of(server.node, connection);
            assert!(
                matches!(&reason, EndReason::Protocol(text) if text.contains(hint)),
                "{reason:?}"
            );
            assert_eq!(
                server.hear(&mut peer, 1000).chunks(FRAME_HEADER).last().unwrap()[0],
                3,
                "the peer is told"
            );
        }
    });
}

#[test]
fn silent_callers_are_displaced_by_newer_ones() {
    let settings = Settings::default().max_handshakes(4).handshake_timeout(Duration::MAX);
    beside_an_honest_client(settings, |server| {
        let mut silent: Vec<_> = (0..5).map(|_| server.call()).collect();
        assert!(server.dismissal(&mut silent[0]).contains("oldest of 4 unfinished handshakes"));
        server.open();
    });
}

#[test]
fn a_silent_caller_runs_out_of_time() {
    let mut server =
        Server::start(Settings::default().handshake_timeout(Duration::from_millis(20)), None);
    let mut peer = server.call();
    peer.say(b"FERR");
    server.dismissal(&mut peer);
    assert_eq!(server.stage[server.node].turned_away(), [&EndReason::TimedOut]);
}
