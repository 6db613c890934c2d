//! Calls, and receiving by tag.

use std::thread;
use std::time::Duration;

use ferrow_core::{ConnectOptions, Error, Message, MessageRef};
use ferrow_socket::Settings;

mod pairs;
use pairs::{AMPLE, connect, endpoint_with, for_each_scheme, serve, wait_until};

#[test]
fn each_of_many_calls_gets_its_own_reply_and_messages_are_left_alone() {
    for_each_scheme(|server, _, connection| {
        let request = |tag: u64| {
            Message::new(vec![tag as u8; tag as usize * 500]).with_tag(tag).with_metadata("m")
        };
        connection.send("plain").unwrap();
        let pending =
            Vec::from_iter((0..64).map(|tag| connection.start_call(&request(tag), AMPLE).unwrap()));
        let calls = Vec::from_iter((0..64).map(|_| server.recv_call().unwrap()));
        for call in calls.into_iter().rev() {
            assert!(call.time_left() <= AMPLE && !call.is_cancelled());
            let echo = call.request().clone();
            call.reply(&echo).unwrap();
        }
        for (tag, pending) in (0..).zip(pending) {
            assert_eq!(pending.wait().unwrap().borrowed(), request(tag).borrowed());
        }
        assert_eq!(server.recv().unwrap().1.payload(), "plain");
        assert!(matches!(server.recv_timeout(Duration::ZERO), Err(Error::TimedOut)));
    });
}

#[test]
fn threads_share_a_connection_with_more_than_the_mailbox_holds() {
    for_each_scheme(|server, _, connection| {
        thread::scope(|scope| {
            scope.spawn(|| {
                while let Ok(call) = server.recv_call() {
                    let echo = call.request().clone();
                    call.reply(&echo).unwrap();
                }
            });
            let caller = |byte: u8| {
                for round in 0..200 {
                    let request = vec![byte; if round % 50 == 0 { 5 << 20 } else { round }];
                    assert!(connection.call(&request, AMPLE).unwrap().payload() == &request);
                }
            };
            thread::scope(|callers| {
                (0..4).for_each(|byte| _ = callers.spawn(move || caller(byte)))
            });
            server.shutdown(AMPLE).unwrap();
        });
    });
}

#[test]
fn the_server_sees_a_cancellation_a_deadline_and_a_caller_that_has_gone() {
    for_each_scheme(|server, _, connection| {
        let dropped = connection.start_call("dropped", AMPLE).unwrap();
        let call = server.recv_call().unwrap();
        drop(dropped);
        async_io::block_on(call.cancelled());
        call.reply("too late").unwrap();

        let error = connection.call("never taken", Duration::from_millis(5)).unwrap_err();
        assert!(matches!(error.cause(), Error::TimedOut) && error.may_have_run());
        // The cancellation has arrived once it is acknowledged.
        connection.flush().unwrap();
        let pending = connection.start_call("orphaned", AMPLE).unwrap();
        let call = server.recv_call().unwrap();
        assert_eq!(call.request().payload(), "orphaned");
        connection.close(AMPLE).unwrap();
        wait_until(|| call.is_cancelled());
        assert!(pending.wait().unwrap_err().may_have_run());
    });
}

#[test]
fn a_cancellation_that_overtakes_its_call_keeps_it_from_running() {
    for_each_scheme(|server, _, connection| {
        let bulk = [4 << 20, 12 << 20].map(|bytes| Message::new(vec![7; bytes]));
        connection.send(&bulk[0]).unwrap();
        connection.flush().unwrap();
        drop(connection.start_call(&bulk[1], AMPLE).unwrap());
        server.recv().unwrap();
        let _next = connection.start_call("next", AMPLE).unwrap();
        assert!(server.recv_call().unwrap().request().payload() == "next");
    });
}

#[test]
fn a_failure_has_the_servers_reason() {
    let (server, address) = serve("tcp://127.0.0.1:0");
    let client = endpoint_with(Settings::default().max_payload_bytes(5000));
    let connection = client.connect(&address, &ConnectOptions::default()).unwrap();
    let pending = [(); 3].map(|()| connection.start_call("", AMPLE).unwrap());
    server.recv_call().unwrap().fail("no such\nkey");
    drop(server.recv_call());
    assert!(server.recv_call().unwrap().reply(&[0; 5001]).is_err());
    for (pending, said) in
        pending.into_iter().zip(["no such\\nkey", "without a reply", "too large"])
    {
        let error = pending.wait().unwrap_err();
        assert!(error.to_string().contains(said) && error.may_have_run(), "{error}");
    }
}

#[test]
fn a_call_that_never_left_says_so() {
    let (server, address) = serve("tcp://127.0.0.1:0");
    let client = endpoint_with(Settings::default().send_queue_bytes(64 << 20));
    let connection = client.connect(&address, &ConnectOptions::default()).unwrap();
    let arrived = connection.start_call(&vec![0; 4 << 20], AMPLE).unwrap();
    connection.flush().unwrap();
    // The server has paused, so this is as far as the sequence gets.
    connection.send(&vec![0; 20 << 20]).unwrap();
    let stuck = connection.start_call("", AMPLE).unwrap();
    _ = connection.close(Duration::ZERO);
    assert!(
        arrived.wait().unwrap_err().may_have_run() && !stuck.wait().unwrap_err().may_have_run()
    );
    assert!(!connection.call("", AMPLE).unwrap_err().may_have_run());
    drop(server);
}

#[tokio::test]
async fn futures_call_at_once_and_time_out_with_no_timer_of_the_executors() {
    let (server, address) = serve("tcp://127.0.0.1:0");
    let connection = connect(&address);
    tokio::spawn(async move {
        let mut kept = Vec::new();
        while let Ok(call) = server.recv_call_async().await {
            match call.request().tag() {
                0 => kept.push(call),
                tag => call.reply_async(MessageRef::default().with_tag(2 * tag)).await.unwrap(),
            }
        }
    });
    let call = |tag, timeout| {
        let connection = connection.clone();
        tokio::spawn(async move {
            connection.call_async(MessageRef::default().with_tag(tag), timeout).await
        })
    };
    for (tag, reply) in (1..).zip(Vec::from_iter((1..100).map(|tag| call(tag, AMPLE)))) {
        assert_eq!(reply.await.unwrap().unwrap().tag(), 2 * tag);
    }
    let _long = call(0, 10 * AMPLE);
    for millis in [30, 0, 5] {
        let error = call(0, Duration::from_millis(millis)).await.unwrap().unwrap_err();
        assert!(matches!(error.cause(), Error::TimedOut));
    }
}

#[test]
fn a_receive_by_tag_leaves_the_others_in_order_and_does_not_wait_behind_a_full_mailbox() {
    for_each_scheme(|server, _, connection| {
        [0, 1, 2, 7, 3]
            .into_iter()
            .for_each(|tag| connection.send(MessageRef::default().with_tag(tag)).unwrap());
        let (accepted, _) = server.recv().unwrap();
        assert_eq!(accepted.recv_tagged(7, AMPLE).unwrap().tag(), 7);
        assert_eq!([(); 3].map(|()| accepted.recv().unwrap().tag()), [1, 2, 3]);
        connection.send(&vec![0; 5 << 20]).unwrap();
        assert!(matches!(accepted.recv_tagged(7, AMPLE), Err(Error::Limit(_))));
    });
}
