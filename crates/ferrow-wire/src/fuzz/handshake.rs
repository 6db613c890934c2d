//! Any bytes, as the start of streams that a transport accepts and dials, several at once.
//!
//! The input is a byte of options and then [`steps`]. An action's high bits pick a stream or a
//! connection, counted from the newest.

use std::time::Duration;

use ferrow_core::{ConnectOptions, Event, Secret, Transport};

use super::rig::{Harness, PARAMETERS, address, hello, request, step, steps};
use crate::network::Origin;
use crate::settings::Settings;

const HAS_SECRET: u8 = 1;
const IS_LOCAL: u8 = 2;
const IS_UNTRUSTED: u8 = 4;

const ARRIVES: u8 = 0;
const CALL: u8 = 1;
const CONNECT: u8 = 2;
const PEER: u8 = 3;
const ACCEPT: u8 = 4;
const REJECT: u8 = 5;
const HANG_UP: u8 = 6;
const ACTIONS: u8 = 8;

/// Checks that nobody gets in without a right to, and that every attempt ends and leaves nothing
/// behind. Says whether a connection opened.
pub fn check(input: &[u8]) -> bool {
    let (&options, input) = input.split_first().unwrap_or((&0, &[]));
    let secret =
        (options & HAS_SECRET != 0).then(|| Secret::from_key(*b"a key that no input knows, ever."));
    let mut rig =
        Harness::new(Settings::default().max_handshakes(3).max_connections(4), secret.as_ref());
    rig.world().read_bytes = 1 << (7 - (options >> 5));
    let origin = match options {
        _ if options & IS_LOCAL != 0 => Origin::Local { passes_descriptors: false },
        _ if options & IS_UNTRUSTED != 0 => Origin::Untrusted("another user".into()),
        _ => Origin::Remote,
    };
    let is_shut =
        matches!((&origin, secret), (Origin::Remote, Some(_)) | (Origin::Untrusted(_), _));
    rig.world().origin = origin;

    let (mut dialled, mut called) = (Vec::new(), Vec::new());
    for (action, bytes) in steps(input).take(64) {
        let (back, options) = (usize::from(action / ACTIONS), ConnectOptions::default());
        let mut requests = rig.events.iter().filter_map(|event| match event {
            Event::Requested { connection, .. } => Some(*connection),
            _ => None,
        });
        match (action % ACTIONS, requests.nth_back(back)) {
            (action @ (ARRIVES | HANG_UP), _) => {
                if let Some(stream) = rig.world().streams.iter_mut().nth_back(back) {
                    stream.unread.extend(bytes.iter().filter(|_| !stream.has_ended));
                    stream.has_ended |= action == HANG_UP;
                }
            }
            (CALL, _) => {
                called.push(rig.world().streams.len());
                rig.call();
            }
            (CONNECT, _) => dialled.extend(rig.transport.connect(&address(back as u8), &options)),
            (PEER, _) => dialled.extend(rig.transport.peer(&address(back as u8), &options)),
            (ACCEPT, Some(request)) => _ = rig.transport.accept(request),
            (REJECT, Some(request)) => _ = rig.transport.reject(request, "no"),
            _ => rig.world().now += Duration::from_millis(1 << (back / 2)),
        }
        rig.settle();
    }
    // Passing the listener's hello on to a dial is what a real path to itself does. That connection
    // has no peer to prove anything, or to die.
    let arrived: Vec<u8> = steps(input).flat_map(|(_, bytes)| bytes).copied().collect();
    let was_passed_on = |hello: &[u8]| arrived.windows(32).any(|bytes| bytes == hello);
    if called
        .iter()
        .any(|at| rig.world().streams[*at].written.get(16..48).is_some_and(was_passed_on))
    {
        return true;
    }
    rig.finish();

    let mut has_opened = false;
    for event in &rig.events {
        match event {
            Event::Requested { .. } | Event::Connected { .. } if is_shut => panic!("{event:?}"),
            Event::Connected { .. } => has_opened = true,
            Event::Ended { reason, .. } | Event::TurnedAway { reason, .. } => {
                assert!(!reason.to_string().contains(char::is_control), "{reason:?}");
            }
            _ => {}
        }
        if let Event::Ended { connection, .. } | Event::Merged { connection, .. } = event {
            dialled.retain(|it| it != connection);
        }
    }
    assert_eq!(dialled, [], "a dial had no end");
    has_opened
}

/// Each side of a handshake, a resume, and dials that cross.
pub fn samples() -> Vec<Vec<u8>> {
    let act = |action| step(action, b"");
    let ask = |incarnation, intent, attempt| {
        [act(CALL), step(ARRIVES, &hello(incarnation)), step(ARRIVES, &request(intent, attempt))]
            .concat()
    };
    let (greeted, verdict) = (step(ARRIVES, &hello(9)), [b"\0\0\x01\0", PARAMETERS].concat());
    let accepted = [greeted.clone(), step(ARRIVES, &verdict)].concat();
    vec![
        [vec![0], ask(9, 1, 1), act(ACCEPT), act(HANG_UP), ask(9, 3, 2)].concat(),
        [vec![0xe0 | IS_LOCAL | HAS_SECRET], ask(9, 2, 1), act(ACCEPT), ask(8, 1, 1), act(REJECT)]
            .concat(),
        [vec![0], act(CONNECT), accepted.clone(), act(HANG_UP), act(0x7f), accepted.clone()]
            .concat(),
        [vec![0], act(PEER), accepted, act(PEER + ACTIONS), greeted].concat(),
        [vec![0], act(PEER), step(ARRIVES, &hello(0)), ask(0, 2, 1)].concat(),
    ]
}

#[test]
fn every_handshake_ends_and_none_lets_a_stranger_in() {
    ferrow_testkit::check_mutants(&samples(), 2000, check);
}

#[test]
fn an_echo_of_a_dials_own_hello_is_not_taken_for_a_connection_to_itself() {
    let mut rig = Harness::new(Settings::default(), None);
    rig.transport.peer(&address(1), &ConnectOptions::default()).unwrap();
    rig.settle();
    let hello = rig.world().streams[0].written.clone();
    rig.world().streams[0].unread.extend(hello);
    rig.settle();
    rig.world().now += Duration::from_secs(60);
    rig.settle();
    let [Event::Ended { reason, .. }] = &rig.events[..] else { panic!("{:?}", rig.events) };
    assert!(reason.to_string().contains("echo"), "{reason}");
}
