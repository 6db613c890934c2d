//! Receiving into a caller's buffer through the handles, over real sockets.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use ferrow_core::{ConnectOptions, Message, Transport, TransportFactory, forward_transport};
use ferrow_runtime::{Connection, Endpoint, Error, Route, Router};
use ferrow_socket::{Settings, SocketTransport};
use ferrow_testkit::{Cut, Proxy};

const MIB: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

fn sockets() -> Box<dyn Transport> {
    // Without heartbeats, nothing would rescue a caller that missed its wake-up.
    SocketTransport::builder().settings(Settings::default().keepalive(None)).create().unwrap()
}

/// A sender, and a receiver on `transport`.
fn pair(transport: Box<dyn Transport>) -> (Connection, Connection) {
    let receiver = Endpoint::new(transport).unwrap();
    let address = receiver.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    let accepting = std::thread::spawn(move || receiver.accept().unwrap());
    let sender = Endpoint::new(sockets()).unwrap().connect(&address, &ConnectOptions::default());
    (sender.unwrap(), accepting.join().unwrap())
}

/// A message with no zero byte, whose tag is its length.
fn message(bytes: usize) -> Message {
    let mut payload = (1..=251).collect::<Vec<u8>>().repeat(bytes.div_ceil(251));
    payload.truncate(bytes);
    Message::new(payload).with_tag(bytes as u64).with_metadata("abc")
}

#[track_caller]
fn check((bytes, head): (usize, Message), buffer: &[u8], sent: &Message) {
    assert!(head.payload().is_empty());
    assert!(head.with_payload(buffer[..bytes].to_vec()).borrowed() == sent.borrowed());
}

/// Polls `future` once, which must not finish it.
#[track_caller]
fn poke(future: std::pin::Pin<&mut impl Future>) {
    assert!(future.poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

#[track_caller]
fn until(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::yield_now();
    }
}

fn has_received(connection: &Connection, bytes: usize) -> bool {
    connection.counters().unwrap().bytes_received >= bytes as u64
}

/// A sender, and a receiver that dials it with `slack` through a proxy that cuts as told.
fn slack_pair(slack: Duration, cut: Cut) -> (Proxy, Connection, Connection, Endpoint) {
    let (sender, receiver) = (Endpoint::new(sockets()).unwrap(), Endpoint::new(sockets()).unwrap());
    let address = sender.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    let proxy = Proxy::start(&address, move || cut).unwrap();
    let accepting = std::thread::spawn(move || sender.accept().unwrap());
    let receiving =
        receiver.connect(&proxy.address(), &ConnectOptions::default().with_slack(slack));
    (proxy, accepting.join().unwrap(), receiving.unwrap(), receiver)
}

#[test]
fn with_slack_a_payload_waits_in_the_socket_and_is_whole_through_cuts_timeouts_and_other_threads() {
    let sizes = Vec::from_iter((0..60).map(|at| [150_000, 3, 70_001, 3 * MIB, 0, 17_000][at % 6]));
    for (cut, has_leader) in
        [(Cut::NEVER, false), (Cut::NEVER, true), (Cut::after(u64::MAX, 1_234_567), false)]
    {
        // So long that only a buffer gets a payload out of the socket.
        let (_proxy, sender, receiver, endpoint) = slack_pair(10 * PATIENCE, cut);
        let mut buffer = vec![0; 3 * MIB];
        let (sender, all, accepter) = (sender.clone(), sizes.clone(), endpoint.clone());
        std::thread::spawn(move || all.iter().for_each(|&it| sender.send(&message(it)).unwrap()));
        if has_leader {
            std::thread::spawn(move || _ = accepter.accept());
        }
        for (at, &bytes) in sizes.iter().enumerate() {
            let brief = Duration::from_micros(at as u64 % 5 * 40);
            let got = match receiver.recv_into_timeout(&mut buffer, brief) {
                Err(Error::TimedOut) => receiver.recv_into_timeout(&mut buffer, PATIENCE),
                got => got,
            };
            check(got.unwrap(), &buffer, &message(bytes));
        }
        _ = endpoint.shutdown(Duration::ZERO);
    }
}

#[test]
fn what_slack_puts_off_is_done_when_it_ends_or_a_call_without_a_buffer_waits() {
    for slack in [Duration::from_millis(200), 10 * PATIENCE] {
        let (_proxy, sender, receiver, _endpoint) = slack_pair(slack, Cut::NEVER);
        let nothing = receiver.recv_into_timeout(&mut vec![0; MIB], Duration::ZERO);
        assert!(matches!(nothing, Err(Error::TimedOut)));
        sender.send(&message(100_000)).unwrap();
        if slack < PATIENCE {
            sender.flush_timeout(PATIENCE).unwrap();
        }
        assert!(receiver.recv_timeout(PATIENCE).unwrap().borrowed() == message(100_000).borrowed());
    }
}

#[test]
fn with_slack_a_payload_stays_unread_and_its_acknowledgement_rides_on_the_next_send() {
    let (_proxy, sender, receiver, _endpoint) = slack_pair(10 * PATIENCE, Cut::NEVER);
    let mut buffer = vec![0; MIB];
    assert!(matches!(
        receiver.recv_into_timeout(&mut buffer, Duration::ZERO),
        Err(Error::TimedOut)
    ));
    sender.send(&message(100_000)).unwrap();
    until("it waits for a buffer", || receiver.counters().unwrap().awaits_buffer);
    assert!(!has_received(&receiver, 10_000));
    check(receiver.recv_into_timeout(&mut buffer, PATIENCE).unwrap(), &buffer, &message(100_000));
    assert!(matches!(sender.flush_timeout(Duration::from_millis(50)), Err(Error::TimedOut)));
    receiver.send("thanks").unwrap();
    sender.flush_timeout(PATIENCE).unwrap();
}

#[test]
fn a_payload_that_waits_for_a_buffer_does_not_hold_up_a_close() {
    let (_proxy, sender, receiver, _endpoint) = slack_pair(10 * PATIENCE, Cut::NEVER);
    _ = receiver.recv_into_timeout(&mut vec![0; MIB], Duration::ZERO);
    sender.send(&message(100_000)).unwrap();
    until("it waits for a buffer", || receiver.counters().unwrap().awaits_buffer);
    receiver.close(PATIENCE).unwrap();
    assert!(sender.recv_timeout(PATIENCE).unwrap_err().is_closed());
}

/// A transport of a user's own, which knows nothing of buffers.
struct Plain(Box<dyn Transport>);

impl Transport for Plain {
    forward_transport!(0: listen, connect, peer, accept, reject, send, send_owned, flush,
        set_paused, close, poll, prepare_wait, peer_info, counters);
}

fn router() -> Box<dyn Transport> {
    Box::new(Router::new([Route::new("tcp", 1, sockets())]).unwrap())
}

#[tokio::test]
async fn messages_of_every_size_arrive_in_the_buffer_in_order_and_then_the_end() {
    for transport in [sockets(), router(), Box::new(Plain(sockets()))] {
        let (sender, receiver) = pair(transport);
        let sent = [24 * MIB, 0, 24 * MIB - 1, 9, MIB, 300_000].map(message);
        let to_send = sent.clone();
        let sending = std::thread::spawn(move || {
            to_send.iter().for_each(|message| sender.send(message).unwrap());
            sender.close(PATIENCE).unwrap();
        });
        let mut buffer = vec![0; 24 * MIB];
        for (index, sent) in sent.iter().enumerate() {
            buffer.fill(0);
            let received = match index % 4 < 2 {
                true => receiver.recv_into_async(&mut buffer).await,
                false => receiver.recv_into(&mut buffer),
            };
            check(received.unwrap(), &buffer, sent);
        }
        assert!(receiver.recv_into(&mut buffer).unwrap_err().is_closed());
        sending.join().unwrap();
    }
}

#[test]
fn a_buffer_that_is_too_small_says_what_is_needed_and_loses_nothing() {
    let (sender, receiver) = pair(sockets());
    for sent in [3, 24 * MIB].map(message) {
        sender.send(&sent).unwrap();
        let error = receiver.recv_into(&mut [0; 2]).unwrap_err();
        let Error::BufferTooSmall { needed, given: 2 } = error else { panic!("{error}") };
        let mut buffer = vec![0; needed];
        check(receiver.recv_into(&mut buffer).unwrap(), &buffer, &sent);
    }
}

#[test]
fn a_future_that_is_dropped_with_part_of_a_payload_loses_nothing() {
    for transport in [sockets(), router()] {
        let (sender, receiver) = pair(transport);
        let (sent, mut buffer) = (message(48 * MIB), vec![0; 48 * MIB]);
        {
            let mut receiving = pin!(receiver.recv_into_async(&mut buffer));
            poke(receiving.as_mut());
            sender.send(&sent).unwrap();
            until("a part has come", || has_received(&receiver, MIB));
            poke(receiving.as_mut());
        }
        assert!(buffer[..MIB / 2] == sent.payload()[..MIB / 2] && buffer.last() == Some(&0));
        buffer.fill(0);
        sender.send("next").unwrap();
        assert!(receiver.recv_timeout(PATIENCE).unwrap().borrowed() == sent.borrowed());
        assert_eq!(receiver.recv_timeout(PATIENCE).unwrap().payload(), "next");
    }
}

#[test]
fn a_future_that_is_dropped_once_all_has_come_leaves_its_message_first() {
    let narrow = Settings::default().keepalive(None).receive_window_bytes(64 << 10);
    let (sender, receiver) = pair(SocketTransport::builder().settings(narrow).create().unwrap());
    let (sent, mut buffer) = (message(7 * MIB), vec![0; 7 * MIB]);
    {
        let mut receiving = pin!(receiver.recv_into_async(&mut buffer));
        poke(receiving.as_mut());
        sender.send(&sent).unwrap();
        until("the connection is paused", || has_received(&receiver, 4 * MIB));
        poke(receiving.as_mut());
        sender.send("next").unwrap();
        sender.flush_timeout(PATIENCE).unwrap();
    }
    assert!(buffer[..3 * MIB] == sent.payload()[..3 * MIB] && buffer.last() == Some(&0));
    buffer.fill(0);
    check(receiver.recv_into(&mut buffer).unwrap(), &buffer, &sent);
    assert_eq!(receiver.recv_timeout(PATIENCE).unwrap().payload(), "next");
}

#[test]
fn calls_that_time_out_again_and_again_lose_nothing() {
    let (sender, receiver) = pair(sockets());
    let (sent, mut buffer) = (message(48 * MIB), vec![0; 48 * MIB]);
    assert!(matches!(
        receiver.recv_into_timeout(&mut buffer, Duration::ZERO),
        Err(Error::TimedOut)
    ));
    sender.send(&sent).unwrap();
    until("it has all come", || match receiver.recv_into_timeout(&mut buffer, Duration::ZERO) {
        Err(Error::TimedOut) => {
            buffer[0] = 0;
            false
        }
        received => {
            check(received.unwrap(), &buffer, &sent);
            true
        }
    });
}

#[test]
fn threads_that_receive_at_once_each_get_whole_messages() {
    let (sender, receiver) = pair(sockets());
    let receive = |has_buffer: bool| {
        let (mut buffer, mut count) = (vec![0; 4 * MIB], 0);
        loop {
            let received = match has_buffer {
                true => receiver
                    .recv_into_timeout(&mut buffer, Duration::from_millis(count % 3))
                    .map(|(bytes, head)| head.with_payload(buffer[..bytes].to_vec())),
                false => receiver.recv(),
            };
            match received {
                Ok(got) => assert!(got.borrowed() == message(got.tag() as usize).borrowed()),
                Err(Error::TimedOut) => continue,
                Err(error) => break (error.is_closed(), count),
            }
            count += 1;
        }
    };
    std::thread::scope(|scope| {
        let threads = [true, true, false].map(|it| scope.spawn(move || receive(it)));
        (0..60).for_each(|n| sender.send(&message(n % 5 * MIB)).unwrap());
        sender.close(PATIENCE).unwrap();
        let ends = threads.map(|thread| thread.join().unwrap());
        assert_eq!((ends.map(|end| end.0), ends.iter().map(|end| end.1).sum()), ([true; 3], 60));
    });
}

#[test]
fn a_sender_that_gives_up_in_the_middle_ends_the_call() {
    let (sender, receiver) = pair(sockets());
    let mut buffer = vec![0; 48 * MIB];
    let mut receiving = pin!(receiver.recv_into_async(&mut buffer));
    poke(receiving.as_mut());
    sender.send(&message(48 * MIB)).unwrap();
    until("a part has come", || has_received(&receiver, MIB));
    poke(receiving.as_mut());
    sender.close(Duration::ZERO).unwrap_err();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let error = runtime.block_on(receiving).unwrap_err();
    assert!(matches!(error, Error::Ended { .. }) && !error.is_closed(), "{error}");
}
