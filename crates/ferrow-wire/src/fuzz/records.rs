//! Two transports with a secret, and someone between them who does what the input says.
//!
//! The input is a byte of options and then [`steps`]. An action's low bit picks the side.

use std::time::Duration;

use ferrow_core::{ConnectOptions, ConnectionId, Event, MessageRef, Secret, Transport};

use super::rig::{Harness, address, step, steps};
use crate::settings::Settings;

const SEND: u8 = 0;
const PASS: u8 = 2;
const FLIP: u8 = 4;
const LOSE: u8 = 6;
const INSERT: u8 = 8;
const REPLAY: u8 = 10;
const REFLECT: u8 = 12;
const ACTIONS: u8 = 14;

struct Side {
    rig: Harness,
    /// How much of what it has written to its newest stream has been dealt with.
    taken: usize,
    sent: Vec<Vec<u8>>,
}

struct Pair([Side; 2]);

impl Pair {
    /// Takes up to `most` of the bytes that `side` has written since the last time.
    fn take(&mut self, side: usize, most: usize) -> Vec<u8> {
        let Side { rig, taken, .. } = &mut self.0[side];
        let world = rig.world();
        let written = world.streams.last().map_or(&[][..], |it| &it.written[*taken..]);
        *taken += written.len().min(most);
        written[..written.len().min(most)].to_vec()
    }

    fn give(&mut self, side: usize, bytes: &[u8]) {
        self.0[side]
            .rig
            .world()
            .streams
            .last_mut()
            .into_iter()
            .for_each(|it| it.unread.extend(bytes));
    }

    /// Lets both act. A stream that one has closed ends for the other, and a new dial arrives.
    fn settle(&mut self) {
        let [dialler, listener] = &mut self.0;
        dialler.rig.settle();
        while listener.rig.world().streams.len() < dialler.rig.world().streams.len() {
            listener.rig.call();
            (dialler.taken, listener.taken) = (0, 0);
        }
        listener.rig.settle();
        for (one, other) in
            dialler.rig.world().streams.iter_mut().zip(&mut listener.rig.world().streams)
        {
            (one.has_ended, other.has_ended) = (other.is_closed, one.is_closed);
        }
    }

    /// Carries everything faithfully, while `time` passes.
    fn carry(&mut self, time: Duration) {
        for _ in 0..8 {
            for side in 0..2 {
                self.0[side].rig.world().now += time / 8;
                self.settle();
                let bytes = self.take(side, usize::MAX);
                self.give(1 - side, &bytes);
            }
        }
    }

    fn has_delivered_all(&self) -> bool {
        (0..2).all(|side| {
            let received = self.0[1 - side].rig.events.iter().filter_map(|event| match event {
                Event::Message { message, .. } => Some(&message.payload()[..]),
                _ => None,
            });
            let (received, sent) = (Vec::from_iter(received), &self.0[side].sent);
            assert!(received.len() <= sent.len() && received.iter().zip(sent).all(|(a, b)| a == b));
            received.len() == sent.len()
        })
    }
}

fn connect(options: u8) -> (Pair, [ConnectionId; 2]) {
    let (secret, settings) = (Secret::from_key([7; 32]), Settings::default());
    let mut pair = Pair([1, 2].map(|seed| {
        let rig =
            Harness::seeded(settings.clone().reconnect_timeout(Duration::MAX), Some(&secret), seed);
        rig.world().read_bytes = 4096 >> (options % 8);
        Side { rig, taken: 0, sent: Vec::new() }
    }));
    let outgoing =
        pair.0[0].rig.transport.connect(&address(1), &ConnectOptions::default()).unwrap();
    pair.carry(Duration::ZERO);
    let [Event::Requested { connection, .. }] = pair.0[1].rig.events[..] else {
        panic!("no request")
    };
    pair.0[1].rig.transport.accept(connection).unwrap();
    pair.carry(Duration::ZERO);
    (pair, [outgoing, connection])
}

/// Checks that what is delivered is what was sent, and that all of it is once the meddling stops.
/// Says whether anything was sent.
pub fn check(input: &[u8]) -> bool {
    let (&options, input) = input.split_first().unwrap_or((&0, &[]));
    let (mut pair, connections) = connect(options);
    for (action, bytes) in steps(input).take(32) {
        let (side, number) =
            (usize::from(action % 2), bytes.first().map_or(0, |it| usize::from(*it)));
        let carried = match (action % ACTIONS) & !1 {
            SEND => {
                let Side { rig, sent, .. } = &mut pair.0[side];
                sent.push(bytes.repeat(number));
                let message = MessageRef::new(sent.last().unwrap());
                rig.transport.send(connections[side], message, None).unwrap();
                Vec::new()
            }
            PASS => pair.take(side, number * number),
            FLIP => pair.take(side, 1).iter().map(|byte| byte ^ number as u8).collect(),
            LOSE => {
                pair.take(side, number);
                Vec::new()
            }
            INSERT => bytes.to_vec(),
            REPLAY => pair.take(side, number).repeat(2),
            _ => pair.take(1 - side, number),
        };
        pair.give(1 - side, &carried);
        pair.0.iter().for_each(|side| side.rig.world().now += Duration::from_millis(1));
        pair.settle();
    }
    let is_delivered = (0..30).any(|_| {
        pair.carry(Duration::from_secs(2));
        pair.has_delivered_all()
    });
    assert!(is_delivered, "{:?}", pair.0.each_ref().map(|side| side.rig.events.last()));
    pair.0.iter().any(|side| !side.sent.is_empty())
}

/// A message each way, with each kind of meddling before it, in it and around it.
pub fn samples() -> Vec<Vec<u8>> {
    let send = [step(SEND, b"\x20row"), step(SEND + 1, b"\x02end")].concat();
    let sample = |(action, skipped, number)| {
        [vec![0], send.clone(), step(PASS, &[skipped]), step(action, &[number]), send.clone()]
            .concat()
    };
    let actions = [FLIP, LOSE, INSERT, REPLAY, REFLECT].into_iter();
    actions.flat_map(|action| [(action, 0, 196), (action, 5, 9)]).map(sample).collect()
}

#[test]
fn whatever_is_done_to_the_records_every_message_arrives_once_and_unchanged() {
    ferrow_testkit::check_mutants(&samples(), 400, check);
}
