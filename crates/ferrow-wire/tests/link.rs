//! Two links, joined by hand.

use std::time::Instant;

use ferrow_core::{Bytes, Class, ConnectionId, Event, Outcomes};
use ferrow_wire::{Context, Link, LinkError, Settings};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

struct Side {
    link: Link,
    context: Context,
}

impl Side {
    fn new(settings: &Settings) -> Self {
        let context = Context::new(Instant::now());
        let mut link = Link::new(ConnectionId::from_raw(1), Class::ReliableOrdered, settings);
        link.attach(&context);
        Self { link, context }
    }

    fn send(&mut self, payload: &str) {
        self.link.send(&mut self.context, payload.into(), None).unwrap();
    }

    fn output(&mut self) -> Vec<u8> {
        std::iter::from_fn(|| self.link.poll_output(&mut self.context)).flatten().collect()
    }

    fn input(&mut self, bytes: &[u8]) -> Result<(), LinkError> {
        self.link.handle_input(&mut self.context, Bytes::copy_from_slice(bytes))
    }

    fn received(&self) -> Vec<&[u8]> {
        let payloads = self.context.events.iter().filter_map(|event| match event {
            Event::Message { message, .. } => Some(&message.payload()[..]),
            _ => None,
        });
        payloads.collect()
    }
}

struct Pair {
    client: Side,
    server: Side,
}

impl Pair {
    fn connected(settings: &Settings) -> Self {
        let mut pair = Self { client: Side::new(settings), server: Side::new(settings) };
        pair.exchange();
        pair
    }

    fn exchange(&mut self) {
        for _ in 0..3 {
            self.server.input(&self.client.output()).unwrap();
            self.client.input(&self.server.output()).unwrap();
        }
    }

    fn cut_and_reconnect(&mut self) {
        for side in [&mut self.client, &mut self.server] {
            side.link.detach(&mut side.context);
            side.link.attach(&side.context);
        }
        self.exchange();
    }
}

#[test]
fn a_message_is_delivered_once_when_its_ack_is_lost() {
    let mut pair = Pair::connected(&Settings::default());
    pair.client.send("row");
    pair.server.input(&pair.client.output()).unwrap();
    pair.server.output();
    pair.cut_and_reconnect();
    assert_eq!(pair.server.received(), [b"row"]);
    assert_eq!(pair.client.link.counters().messages_acknowledged, 1);
}

#[test]
fn an_acknowledgement_rides_on_the_reply() {
    let mut pair = Pair::connected(&Settings::default());
    pair.client.send("ping");
    pair.server.input(&pair.client.output()).unwrap();
    pair.server.send("pong");
    let reply = pair.server.output();
    pair.client.input(&reply).unwrap();
    assert_eq!((reply.len(), pair.client.link.counters().messages_acknowledged), (32 + 16 + 4, 1));
}

#[test]
fn a_long_frame_ends_with_a_message_unless_that_would_halve_it() {
    let mut pair = Pair::connected(&Settings::default());
    pair.exchange();
    let sizes = [1 << 20, 1 << 20, 200 << 10, 2 << 20];
    sizes.iter().for_each(|size| pair.client.send(&"x".repeat(*size)));
    let Side { link, context } = &mut pair.client;
    let frames = Vec::from_iter(std::iter::from_fn(|| link.poll_output(context)));
    let lengths = Vec::from_iter(frames.iter().map(|frame| frame.len() - 32));
    // A payload is padded to 64 bytes, and an empty frame makes the number of headers even.
    assert_eq!(lengths[..3], [64 + (1 << 20), 32 + 64 + (1 << 20), 32 + 1_179_648]);
    pair.server.input(&frames.concat()).unwrap();
    assert!(pair.server.received().iter().map(|payload| payload.len()).eq(sizes));
}

#[test]
fn each_send_ends_as_acknowledged_unknown_or_not_sent() {
    let mut pair = Pair::connected(&Settings::default());
    pair.client.send("acknowledged");
    pair.exchange();
    pair.client.send("written");
    pair.client.output();
    pair.client.send("queued");
    assert_eq!(
        pair.client.link.end(&mut pair.client.context),
        Outcomes { acknowledged: 1, unknown: 1, not_sent: 1 }
    );
}

#[test]
fn a_peer_may_not_exceed_its_credit_or_take_back_an_acknowledgement() {
    let mut pair = Pair::connected(&Settings::default());
    let mut stingy = Side::new(&Settings::default().receive_window_bytes(10));
    stingy.output();
    pair.client.send("more than ten bytes");
    let data = pair.client.output();
    assert_eq!(stingy.input(&data), Err(LinkError::CreditExceeded));

    pair.server.input(&data).unwrap();
    pair.exchange();
    let stale = Side::new(&Settings::default()).output();
    assert_eq!(pair.client.input(&stale), Err(LinkError::AcknowledgementWithdrawn));
}

#[test]
fn a_header_that_claims_the_largest_message_allocates_only_for_what_arrives() {
    let mut pair = Pair::connected(&Settings::default());
    pair.client.send("row");
    let mut data = pair.client.output();
    data[32 + 8..][..4].copy_from_slice(&(2_u32 << 30).to_le_bytes());
    let region = Region::new(ALLOCATOR);
    pair.server.input(&data).unwrap();
    // Other tests allocate meanwhile, but nothing near this.
    assert!(region.change().bytes_allocated < 256 << 20);
}

#[test]
fn damaged_bytes_never_panic() {
    let mut errors = 0;
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pair = Pair::connected(&Settings::default().max_payload_bytes(1000));
        pair.server.send("outstanding");
        pair.server.output();
        let mut stream = Vec::new();
        for length in 0..6 {
            pair.client.send(&"x".repeat(length * 9));
            stream.extend(pair.client.output());
        }
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..stream.len());
            stream[at] = [0, 1, 2, 0xff, random.u8(..)][random.usize(..5)];
        }
        errors += stream.chunks(random.usize(1..100)).any(|chunk| {
            pair.server.output();
            pair.server.input(chunk).is_err()
        }) as u32;
        pair.server.link.end(&mut pair.server.context);
    }
    assert!((500..4500).contains(&errors), "{errors} of the damaged streams were refused");
}

#[test]
fn small_messages_among_empty_frames_do_not_keep_the_buffers_that_they_came_in() {
    let [mut client, mut server] = [(); 2].map(|()| Side::new(&Settings::default()));
    let padding = client.output().repeat(1000);
    let mut deliver = |payload: &str, padding: &[u8]| {
        client.send(payload);
        let read = Bytes::from([&client.output(), padding].concat());
        server.link.handle_input(&mut server.context, read.clone()).unwrap();
        !read.is_unique()
    };
    let pinned = (0..100).filter(|_| deliver("row", &padding)).count();
    assert_eq!(pinned, 1);

    deliver(&"x".repeat(600_000), &[]);
    assert!(deliver("row", &[]), "messages are still copied after the padding has stopped");
    assert_eq!(server.received().iter().filter(|it| **it == b"row").count(), 101);
}
