//! The reactor and its senders, with no transport on top.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrow_core::Address;
use ferrow_fabric::{ChannelId, Reactor, ReactorEvent};
use ferrow_testkit::{Clock, RealTime};

use crate::noise;

on_every_provider![
    both_senders_carry_every_size_in_order_and_each_key_comes_back_once,
    kept_buffers_hold_the_sender_back_until_they_are_let_go,
    closing_returns_the_buffers_of_cancelled_sends_and_is_no_fault,
];

/// A reactor with one channel, and what it has reported.
pub(crate) struct Side {
    pub(crate) reactor: Reactor,
    pub(crate) channel: Option<ChannelId>,
    keeps: bool,
    pub(crate) received: Vec<(Bytes, Option<u32>)>,
    sent: Vec<(u64, bool)>,
    is_writable: bool,
    pub(crate) closed: Option<Option<io::Error>>,
}

impl Side {
    pub(crate) fn new() -> Self {
        let (reactor, received, sent) = (Reactor::new().unwrap(), Vec::new(), Vec::new());
        Self {
            reactor,
            channel: None,
            keeps: false,
            received,
            sent,
            is_writable: true,
            closed: None,
        }
    }

    pub(crate) fn forget_channel(&mut self) {
        assert!(matches!(self.closed.take(), Some(None)), "it closed with a fault");
        (self.channel, self.is_writable) = (None, true);
        self.sent.clear();
    }

    fn poll(&mut self) {
        let handle = |channel, event: ReactorEvent<'_>| match event {
            ReactorEvent::Accepted { .. } | ReactorEvent::Connected => self.channel = Some(channel),
            ReactorEvent::Received { data, immediate, .. } => {
                let data = if self.keeps { data.keep() } else { Bytes::copy_from_slice(&data) };
                self.received.push((data, immediate));
            }
            ReactorEvent::Sent { key, completed, .. } => self.sent.push((key, completed)),
            ReactorEvent::Writable => self.is_writable = true,
            ReactorEvent::Closed { fault, .. } => self.closed = Some(fault),
            other => panic!("{other:?}"),
        };
        self.reactor.poll(handle).unwrap();
    }

    /// Sends, unless it has to wait for `Writable`. An odd key goes without a copy.
    pub(crate) fn try_send(&mut self, message: &Bytes, key: u64, immediate: Option<u32>) -> bool {
        let (reactor, channel) = (&mut self.reactor, self.channel.unwrap());
        self.is_writable = self.is_writable
            && match key % 2 {
                0 => reactor.send(channel, message, key, immediate),
                _ => reactor.send_zero_copy(channel, message, key, immediate),
            }
            .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::WouldBlock, "{error}"))
            .is_ok();
        self.is_writable
    }
}

/// Polls, and sleeps whenever the reactors allow it, so that a lost wake-up fails the test.
#[track_caller]
pub(crate) fn until(sides: &mut [Side], mut done: impl FnMut(&mut [Side]) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        sides.iter_mut().for_each(Side::poll);
        if done(sides) {
            return;
        }
        let waits: Vec<_> = sides.iter_mut().map(|side| side.reactor.prepare_wait()).collect();
        let timers = waits.iter().filter_map(|wait| match *wait {
            ferrow_core::Wait::PollAgain => Some(Instant::now()),
            ferrow_core::Wait::Sleep { deadline, .. }
            | ferrow_core::Wait::NoDescriptor { deadline } => deadline,
        });
        RealTime.pass(&waits, timers.fold(deadline, Instant::min));
        assert!(Instant::now() < deadline, "waited in vain");
    }
}

/// A sender and a receiver.
fn connected(address: &Address) -> [Side; 2] {
    let mut sides = [Side::new(), Side::new()];
    let bound = sides[1].reactor.listen(address).unwrap();
    sides[0].reactor.connect(&bound).unwrap();
    until(&mut sides, |sides| sides.iter().all(|side| side.channel.is_some()));
    sides
}

fn both_senders_carry_every_size_in_order_and_each_key_comes_back_once(address: &Address) {
    let mut sides = connected(address);
    let sizes = [0, 1, 120, 4097, 81_880, 81_881, 7, 3 << 20, 20_000].into_iter().cycle();
    let messages: Vec<_> = (sizes.zip(0..54))
        .map(|(size, number)| (noise(size), (number % 5 < 2).then_some(u32::MAX - number)))
        .collect();
    for (key, (message, immediate)) in (0..).zip(&messages) {
        until(&mut sides, |sides| sides[0].try_send(message, key, *immediate));
    }
    until(&mut sides, |sides| sides[0].sent.len() >= 54 && sides[1].received.len() >= 54);

    assert!(sides[1].received == messages);
    sides[0].sent.sort();
    assert_eq!(sides[0].sent, (0..54).map(|key| (key, true)).collect::<Vec<_>>());
    assert!(
        messages.iter().all(|(it, _)| it.is_empty() || it.is_unique()),
        "a buffer is still held"
    );
}

fn kept_buffers_hold_the_sender_back_until_they_are_let_go(address: &Address) {
    let mut sides = connected(address);
    sides[1].keeps = true;
    let mut count = 0;
    let mut send_more = |sides: &mut [Side], wanted| {
        while count < 40 && sides[0].try_send(&noise(100 + count), 0, None) {
            count += 1;
        }
        sides[1].received.len() >= wanted
    };
    until(&mut sides, |sides| send_more(sides, 16));
    for _ in 0..1000 {
        until(&mut sides, |sides| send_more(sides, 0));
    }
    let kept = std::mem::take(&mut sides[1].received);
    assert!(kept.len() <= 16, "{} messages are in 16 buffers", kept.len());
    assert!((100..).zip(&kept).all(|(size, (data, _))| *data == noise(size)));

    let (rest, last) = (40 - kept.len(), noise(139));
    sides[1].keeps = false;
    std::thread::spawn(move || drop(kept));
    until(&mut sides, |sides| send_more(sides, rest));
    assert_eq!(sides[1].received[rest - 1].0, last);
}

fn closing_returns_the_buffers_of_cancelled_sends_and_is_no_fault(address: &Address) {
    let mut sides = connected(address);
    until(&mut sides, |sides| sides[0].try_send(&noise(1), 0, None));
    until(&mut sides, |sides| sides[0].sent.len() == 1);
    let channel = sides[1].channel.unwrap();
    let message = noise(1 << 20);
    assert!([1, 3, 5].iter().all(|key| sides[0].try_send(&message, *key, None)));
    sides[1].reactor.close(channel);
    until(&mut sides, |sides| sides.iter().all(|side| side.closed.is_some()));

    assert!(sides.iter().all(|side| matches!(side.closed, Some(None))), "{:?}", sides[0].closed);
    sides[0].sent.sort();
    assert_eq!(sides[0].sent, [(0, true), (1, false), (3, false), (5, false)]);
    assert!(message.is_unique());
    let late = sides[1].reactor.send(channel, b"late", 0, None);
    assert_eq!(late.unwrap_err().kind(), ErrorKind::NotConnected);
}

#[test]
fn on_tcp_a_message_over_the_limit_is_refused_and_an_idle_reactor_may_sleep() {
    let mut sides = connected(&"ofi+tcp://127.0.0.1:0".parse().unwrap());
    let (channel, huge) = (sides[0].channel.unwrap(), vec![0; Reactor::MAX_MESSAGE_BYTES + 1]);
    let refusal = sides[0].reactor.send(channel, &huge, 0, None).unwrap_err();
    assert!(refusal.to_string().contains("over the limit"), "{refusal}");

    until(&mut sides, |sides| match sides[0].reactor.prepare_wait() {
        ferrow_core::Wait::Sleep { descriptor, deadline: None } => {
            ferrow_os::wait_readable([descriptor], Some(Instant::now())).unwrap() == [false]
        }
        _ => false,
    });
}

#[test]
fn on_tcp_a_listener_of_another_version_is_named_as_that() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("ofi+tcp+rdm://{}", listener.local_addr().unwrap());
    let mut sides = [Side::new()];
    sides[0].reactor.connect(&address.parse().unwrap()).unwrap();
    let (mut socket, _) = listener.accept().unwrap();
    io::Write::write_all(&mut socket, b"\x01\x00FRWOFI").unwrap();
    until(&mut sides, |sides| sides[0].closed.is_some());
    let fault = sides[0].closed.take().flatten().unwrap();
    assert!(fault.to_string().contains("version 1"), "{fault}");
}
