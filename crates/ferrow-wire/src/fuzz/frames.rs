//! Any bytes, as what the peer of an open connection sends: frames or packets, messages and RMA's
//! records.
//!
//! The input is a byte of options and then [`steps`].

use std::collections::BTreeSet;
use std::time::Duration;

use ferrow_core::{
    Access, Bytes, ConnectionId, EndReason, Event, Loan, Message, Region, RegionHandle, Rma, Token,
    Transfer, Transport,
};

use super::channel::{Channel, Queued};
use super::reading::{copies, messages, number, sequence};
use super::rig::{Harness, hello, request, step, steps};
use crate::network::{Origin, Receipt};
use crate::settings::Settings;

/// Options. With packets, a [`RAW`] step is a loan, a [`FRAMED`] one a packet, a plain [`MESSAGE`]
/// a packet of its own, and [`RESUME`] a signal of two bytes or a receipt of sixteen.
const PACKETS: u8 = 2;
const IN_PLACE: u8 = 4;

/// The peer sends the step's bytes as they are, or in a frame, or as a message whose first byte
/// says its kind and whose second the length of its metadata.
const RAW: u8 = 0;
const FRAMED: u8 = 1;
const MESSAGE: u8 = 2;
const RESUME: u8 = 3;
/// What the transport's owner does.
const SEND: u8 = 4;
const READ: u8 = 5;
const WRITE: u8 = 6;
const DEREGISTER: u8 = 7;
const CLOSE: u8 = 8;
const ACTIONS: u8 = 10;

/// The owner's regions are filled with this, so that it shows in a stream.
const PRIVATE: [u8; 16] = *b"\xf1\x9c\xe3\xb7\x8a\xd5\xc2\xab\x96\xee\x83\xf9\xbd\xa4\xcf\x91";
/// A hello and an accepting verdict.
const HANDSHAKE_BYTES: usize = 64;

/// Checks what is delivered against a second reading of the bytes, that regions keep their
/// permissions, and that each token comes back once. Says whether the peer kept the protocol.
pub fn check(input: &[u8]) -> bool {
    let (&options, input) = input.split_first().unwrap_or((&0, &[]));
    let mut peer = Peer::connect(options);
    steps(input).take(64).for_each(|(action, bytes)| peer.take_step(action % ACTIONS, bytes));
    let is_open = peer.rig.transport.counters(peer.connection).is_some();
    peer.rig.finish();

    let [sends, _, notices, urgent] = messages(&sequence(&peer.sent));
    let (copies, mut urgent_come) = (copies(&peer.sent), 0);
    // How many sends and notices have passed. A send and a notice may look alike, so this keeps
    // every reading that fits. Only notices may be left out.
    let mut readings = BTreeSet::from([(0, 0)]);
    let mut is_sound = true;
    for event in &peer.rig.events {
        match event {
            Event::Message { message, .. } if message.is_urgent() => {
                let copies = copies.iter().filter(|it| it.0 == urgent_come).map(|it| &it.1);
                let is_it = |it: &Message| it.borrowed().urgent() == message.borrowed();
                assert!(copies.chain(urgent.get(urgent_come)).any(is_it), "{message:?} is not due");
                urgent_come += 1;
            }
            Event::Message { message, .. } => {
                let (payload, may_lend) = (message.payload(), options & IN_PLACE != 0);
                assert!(payload.as_ptr().addr().is_multiple_of(Message::alignment(payload.len())));
                assert!(may_lend || !message.is_in_place());
                let is_it = |it: &Message| it.borrowed() == message.borrowed();
                let onward = |&(sent, noticed): &(usize, usize)| {
                    let as_send = sends.get(sent).is_some_and(is_it).then_some((sent + 1, noticed));
                    let skipped = notices[noticed..].iter().position(is_it);
                    as_send.into_iter().chain(skipped.map(|skipped| (sent, noticed + skipped + 1)))
                };
                readings = readings.iter().flat_map(onward).collect();
                assert!(!readings.is_empty(), "{message:?} was not sent, or not next");
            }
            Event::Completed { token, .. } => _ = peer.tokens[token.0 as usize].take().unwrap(),
            Event::Transferred { token, result, .. } => {
                let due = peer.tokens[token.0 as usize].take().unwrap();
                assert!(result.as_ref().map_or(true, |read| read.len() == due));
            }
            Event::Ended { reason, .. } => is_sound = !matches!(reason, EndReason::Protocol(_)),
            _ => {}
        }
    }
    let all_came = readings.iter().any(|(sent, _)| *sent == sends.len());
    assert!(!is_open || all_came, "some of {sends:?} never came");
    assert!(!is_open || urgent_come >= urgent.len(), "some of {urgent:?} never came");
    assert!(peer.tokens.iter().all(Option::is_none), "a token never came back");

    let mut read_only = [0; PRIVATE.len()];
    peer.regions[0].read(0, &mut read_only).unwrap();
    assert_eq!(read_only, PRIVATE.map(|byte| !byte), "a read-only region was written");
    let shows = |bytes: &[u8]| bytes.windows(4).any(|it| it == &PRIVATE[6..10]);
    let has_leaked = peer.rig.world().streams.iter().any(|stream| shows(&stream.written));
    assert!(!has_leaked || shows(&sequence(&peer.sent)), "a write-only region was read");
    is_sound
}

/// Messages whole, cut and urgent, a resume, a close, loans, and RMA in both roles, with and without
/// windows.
pub fn samples() -> Vec<Vec<u8>> {
    let record = |kind, code, region: Option<u8>, numbers: [u64; 3], data: &[u8]| {
        let handle = region.map_or(vec![0; 32], stand_in);
        let numbers = numbers.map(u64::to_le_bytes).concat();
        step(
            MESSAGE,
            &[&[1, 64, kind, code, 0, 0, 0, 0, 0, 0], &handle[..], &numbers, data].concat(),
        )
    };
    let (answer, notice) =
        (|data| record(4, 0, None, [0; 3], data), step(MESSAGE, b"\x02\x01mnotice"));
    let message = b"\x07\0\0\0\0\0\0\0\x03\0\0\0\x01\0\0\0mrow";
    let sending = [
        step(SEND, b"own"),
        step(RAW, &[&frame_header(1, 20, 19)[..], message].concat()),
        step(FRAMED, &message[..18]),
        step(RESUME, b""),
        step(RAW, &frame_header(1, 0, 19)),
        step(FRAMED, &message[18..]),
        step(CLOSE, b""),
        step(RAW, &frame_header(2, 0, 19)),
    ];
    let copy = [&[0; 16][..], b"\x01\0\x03\0mnow"].concat();
    let urgent = [
        step(RAW, &[&frame_header(4, copy.len(), 0)[..], &copy].concat()),
        step(FRAMED, message),
        step(MESSAGE, b"\x03\x01mnow"),
        step(MESSAGE, b"\x03\0next"),
    ];
    let emulated = [
        record(1, 0, Some(0), [2, 8, 0], b""),
        record(2, 1, Some(1), [1, 3, 0], b"row"),
        notice,
        record(1, 0, Some(1), [0, 16, 0], b""),
        record(2, 0, Some(0), [0, 1, 0], b"x"),
        step(READ, b"abc"),
        step(WRITE, b"abcd"),
        answer(b"xyz"),
        answer(b""),
    ];
    let direct = [
        record(3, 0, Some(2), [0; 3], b""),
        step(DEREGISTER, b"ab"),
        record(7, 0, Some(2), [0; 3], b""),
        step(READ, b"abc"),
        record(5, 3, Some(9), [1, 2, 0], b""),
        step(WRITE, b"ab"),
        record(6, 0, Some(9), [0; 3], b""),
    ];
    let lending = [
        step(SEND, b"own"),
        step(RESUME, &[19, 4096].map(u64::to_le_bytes).concat()),
        step(FRAMED, &message[..17]),
        step(RAW, &message[17..]),
        step(RESUME, b"\0\0"),
        step(MESSAGE, b"\0\0one"),
        step(MESSAGE, b"\0\0two"),
        step(FRAMED, &message[..9]),
        step(FRAMED, &[&message[9..], message].concat()),
        step(RESUME, b"\x02\0"),
        step(MESSAGE, &[&[0, 0], &copy[..]].concat()),
        step(MESSAGE, b"\x03\x01mnow"),
        step(RESUME, b"\x01\0"),
    ];
    let framed =
        [(0, &sending[..]), (0xe0, &sending), (0x40, &emulated), (1, &direct), (0, &urgent)];
    let packed = [(PACKETS, &lending[..]), (PACKETS | IN_PLACE, &lending), (PACKETS, &emulated)];
    framed
        .iter()
        .chain(&packed)
        .map(|(options, steps)| [vec![*options], steps.concat()].concat())
        .collect()
}

struct Peer {
    rig: Harness,
    connection: ConnectionId,
    /// Read-only, write-only, and both.
    regions: [Region; 3],
    /// What it has sent on each stream after the handshake.
    sent: Vec<Vec<u8>>,
    /// For each token that has yet to come back, how many bytes it reads.
    tokens: Vec<Option<usize>>,
    /// Whether it has signalled that its next plain message is the copy of an urgent one.
    owes_copy: bool,
}

impl Peer {
    fn connect(options: u8) -> Self {
        let settings = Settings::default().max_payload_bytes(1 << 20).send_queue_bytes(512);
        let mut rig = Harness::new(settings.receive_window_bytes(2048), None);
        rig.world().has_direct_access = options & 1 != 0;
        if options & PACKETS != 0 {
            rig.world().origin = Origin::Local { passes_descriptors: false };
            rig.world().channel = Some(Channel::default());
        }
        let regions = [Access::Read, Access::Write, Access::ReadWrite].map(|access| {
            let region = Region::new(PRIVATE.len(), access).unwrap();
            region.write(0, &PRIVATE.map(|it| if access.reads() { !it } else { it })).unwrap();
            rig.transport.register(&region).map(|()| region).unwrap()
        });
        introduce(&mut rig, 1, 1);
        let [Event::Requested { connection, .. }] = rig.events[..] else { panic!("no request") };
        rig.transport.accept(connection).unwrap();
        rig.transport.set_in_place(connection, options & IN_PLACE != 0).unwrap();
        rig.settle();
        let first_frame = if options & PACKETS == 0 { 32 } else { 0 };
        assert_eq!(rig.world().streams[0].written.len(), HANDSHAKE_BYTES + first_frame);
        rig.world().read_bytes = 512 >> (options >> 5);
        Self {
            rig,
            connection,
            regions,
            sent: vec![Vec::new()],
            tokens: Vec::new(),
            owes_copy: false,
        }
    }

    fn take_step(&mut self, action: u8, bytes: &[u8]) {
        let has_channel = self.rig.world().channel.is_some();
        let (transport, token) = (&mut self.rig.transport, Token(self.tokens.len() as u64));
        let (connection, remote) =
            (self.connection, RegionHandle::from_bytes(&stand_in(9)).unwrap());
        match (action, bytes) {
            (RAW, _) if has_channel => self.send_packet(bytes, Queued::Lent),
            (RESUME, _) if has_channel => {
                let mut world = self.rig.world();
                let channel = world.channel.as_mut().unwrap();
                match bytes.split_at_checked(8).filter(|_| bytes.len() == 16) {
                    Some((first, second)) => {
                        let [acknowledged, credit] = [first, second].map(|it| number(it) as u64);
                        channel.receipt = Receipt { acknowledged, credit };
                    }
                    None => {
                        self.owes_copy |= number(bytes) as u16 == 2;
                        channel.unread.push_back(Queued::Signal(number(bytes) as u16));
                    }
                }
            }
            (MESSAGE, &[0, 0, ref payload @ ..]) if has_channel => {
                let (payload, sent) = (self.with_handles(payload), &mut self.sent[0]);
                let (kind, head) = match std::mem::take(&mut self.owes_copy) {
                    true => (4, Vec::new()),
                    false => (1, [7, payload.len() as u64].map(u64::to_le_bytes).concat()),
                };
                sent.extend(frame_header(kind, head.len() + payload.len(), 0));
                sent.extend(head.iter().chain(&payload));
                let packet = Queued::Message(7, payload.into());
                self.rig.world().channel.as_mut().unwrap().unread.push_back(packet);
            }
            (RAW, _) => self.send(bytes),
            (FRAMED, _) => self.send_frame(bytes),
            (MESSAGE, &[kind, metadata, ref body @ ..]) => {
                let metadata = body.len().min(metadata.into()) as u8;
                let sizes = [body.len() as u8 - metadata, 0, 0, 0, metadata, 0, 0, kind];
                self.send_frame(&[&[0; 8], &sizes, body].concat());
            }
            (RESUME, _) => {
                self.sent.push(Vec::new());
                introduce(&mut self.rig, 3, self.sent.len() as u64);
            }
            (SEND, _) => {
                let sent = transport.send(connection, bytes.into(), Some(token));
                self.tokens.extend(sent.map(|()| Some(0)));
            }
            (READ | WRITE, _) => {
                let (transfer, due) = match action {
                    READ => (Transfer::read(remote, 0, bytes.len()), bytes.len()),
                    _ => (Transfer::write(remote, 0, vec![0; bytes.len()]), 0),
                };
                let transfer = match bytes.first() {
                    Some(0) => transfer.fenced(),
                    Some(1) => transfer.with_notice(Message::new("done")),
                    _ => transfer,
                };
                let started = transport.transfer(connection, &transfer, token);
                self.tokens.extend(started.map(|()| Some(due)));
            }
            (DEREGISTER, _) => _ = transport.deregister(self.regions[bytes.len() % 3].handle()),
            (CLOSE, _) => _ = transport.close(connection, Duration::from_secs(5)),
            _ => self.rig.world().now += Duration::from_secs(bytes.len() as u64),
        }
        self.rig.settle();
    }

    fn send_frame(&mut self, body: &[u8]) {
        let counters = self.rig.transport.counters(self.connection).unwrap_or_default();
        let receipt = Receipt { acknowledged: counters.bytes_sent, credit: 1 << 20 };
        let has_channel =
            self.rig.world().channel.as_mut().map(|it| it.receipt = receipt).is_some();
        if !has_channel {
            self.send(&[&frame_header(1, body.len(), counters.bytes_sent), body].concat());
        } else if !body.is_empty() {
            self.send_packet(body, Queued::Written);
        }
    }

    /// It is recorded as a frame, so that one reading serves both.
    fn send_packet(&mut self, bytes: &[u8], kind: fn(Bytes) -> Queued) {
        let mut aligned = Loan::private(bytes.len()).unwrap();
        aligned.copy_from_slice(&self.with_handles(bytes));
        self.sent[0].extend(frame_header(1, bytes.len(), 0).iter().chain(&*aligned));
        self.rig.world().channel.as_mut().unwrap().unread.push_back(kind(aligned.into()));
    }

    /// Puts the real handles, whose keys are random, in place of their stand-ins.
    fn with_handles(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for (number, region) in (0..).zip(&self.regions) {
            let stand_in = stand_in(number);
            while let Some(at) = bytes.windows(stand_in.len()).position(|it| it == stand_in) {
                bytes[at..][..stand_in.len()].copy_from_slice(&region.handle().to_bytes());
            }
        }
        bytes
    }

    fn send(&mut self, bytes: &[u8]) {
        let (bytes, mut world) = (self.with_handles(bytes), self.rig.world());
        let stream = world.streams.last_mut().unwrap();
        if !stream.is_closed {
            stream.unread.extend(&bytes);
            self.sent.last_mut().unwrap().extend(bytes);
        }
    }
}

fn introduce(rig: &mut Harness, intent: u8, attempt: u64) {
    rig.call();
    rig.world().streams.last_mut().unwrap().unread =
        [hello(9), request(intent, attempt)].concat().into();
    rig.settle();
}

fn stand_in(region: u8) -> Vec<u8> {
    [&b"\x01\0FRWRMA"[..], &16u64.to_le_bytes(), &[0; 15], &[region]].concat()
}

fn frame_header(kind: u8, length: usize, acknowledged: u64) -> Vec<u8> {
    [u64::from(kind) | (length as u64) << 32, acknowledged, 1 << 20, 0]
        .map(u64::to_le_bytes)
        .concat()
}

#[test]
fn whatever_a_peer_sends_only_its_messages_arrive_and_regions_keep_their_access() {
    ferrow_testkit::check_mutants(&samples(), 3500, check);
}
