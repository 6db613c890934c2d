//! Async calls, on tokio and on no executor at all.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ferrow_core::{ConnectOptions, MessageRef, TransportFactory};
use ferrow_runtime::{Connection, Endpoint};
use ferrow_socket::{Settings, SocketTransport};

async fn pair() -> (Connection, Connection) {
    // Without heartbeats, nothing would rescue a task that missed its wake-up.
    let builder = SocketTransport::builder()
        .settings(Settings::default().keepalive(None).send_queue_bytes(4096));
    let client = Endpoint::new(builder.create().unwrap()).unwrap();
    let server = Endpoint::builder().caller_driven().build(builder.create().unwrap()).unwrap();
    let (address, options) =
        (server.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap(), ConnectOptions::default());
    let (near, request) = tokio::join!(client.connect_async(&address, &options), async {
        server.request_async().await?.accept()
    });
    (near.unwrap(), request.unwrap())
}

async fn send_numbers(connection: Connection, count: u64) {
    for tag in 0..count {
        connection.send_async(MessageRef::new(&[0; 200]).with_tag(tag)).await.unwrap();
    }
    connection.flush_async().await.unwrap();
    connection.close_async(Duration::from_secs(100)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tasks_on_several_threads_exchange_round_trips() {
    let (near, far) = pair().await;
    let echo = tokio::spawn(async move {
        while let Ok(message) = far.recv_async().await {
            far.send_owned_async(&message).await.unwrap();
        }
    });
    for tag in 0..3000 {
        near.send_async(MessageRef::default().with_tag(tag)).await.unwrap();
        assert_eq!(near.recv_async().await.unwrap().tag(), tag);
    }
    drop(near);
    echo.await.unwrap();
}

#[tokio::test]
async fn a_receive_that_loses_a_race_again_and_again_loses_no_message() {
    let (near, far) = pair().await;
    let sender = tokio::spawn(send_numbers(near, 5000));
    let (mut tags, mut cancelled) = (Vec::new(), 0);
    loop {
        tokio::select! {
            biased;
            received = far.recv_async() => match received {
                Ok(message) => tags.push(message.tag()),
                Err(error) => break assert!(error.is_closed()),
            },
            () = tokio::task::yield_now() => cancelled += 1,
        }
    }
    sender.await.unwrap();
    assert!(tags.into_iter().eq(0..5000) && cancelled > 0);
}

#[tokio::test]
async fn a_future_that_is_forgotten_keeps_no_message() {
    let (near, far) = pair().await;
    let mut forgotten = Box::pin(far.recv_async());
    assert!(forgotten.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    std::mem::forget(forgotten);
    near.send("row").unwrap();
    near.flush_async().await.unwrap();
    let polled = pin!(far.recv_async()).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(polled, Poll::Ready(Ok(message)) if message.payload() == "row"));
}

#[tokio::test]
async fn dropping_an_endpoint_whose_peer_has_stalled_returns_and_its_messages_still_arrive() {
    let endpoint = |builder: ferrow_runtime::EndpointBuilder| {
        builder.build(SocketTransport::builder().create().unwrap()).unwrap()
    };
    let client = endpoint(Endpoint::builder().linger(Duration::from_secs(3600)));
    let server = endpoint(Endpoint::builder());
    let (address, options) =
        (server.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap(), ConnectOptions::default());
    let (near, far) = tokio::join!(client.connect_async(&address, &options), async {
        server.request_async().await?.accept()
    });
    let (near, far, payload) = (near.unwrap(), far.unwrap(), vec![7; 1 << 20]);
    // Nobody reads, so the peer's mailbox fills and then this side's queue.
    let send = |_: &u32| near.send_timeout(&payload[..], Duration::from_millis(200)).is_ok();
    let sent = (0..1000).take_while(send).count();
    assert!(near.counters().unwrap().queued_messages > 0);
    drop((near, client));
    for _ in 0..sent {
        assert!(far.recv_async().await.unwrap().payload() == &payload);
    }
    assert!(far.recv_async().await.unwrap_err().is_closed());
}
