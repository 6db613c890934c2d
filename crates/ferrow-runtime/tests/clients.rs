//! Clients and servers that come and go.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use ferrow_core::{ConnectOptions, EndReason, Error, Message};
use ferrow_runtime::Incoming;
use ferrow_socket::Settings;
use futures_util::{SinkExt, StreamExt};

mod pairs;
use pairs::{AMPLE, connect, endpoint, endpoint_with, for_each_scheme, serve};

#[test]
fn a_server_hears_of_a_client_before_its_messages_and_of_its_end_after_them() {
    for_each_scheme(|server, address, early| {
        let next = || match server.incoming_timeout(AMPLE).unwrap() {
            Incoming::Connected(it) => (it.id(), "came".into()),
            Incoming::Message(it, message) => (it.id(), format!("{:?}", message.payload())),
            Incoming::Call(call) => (call.connection().id(), "called".into()),
            Incoming::Ended(it, why) => (it.id(), why.to_string()),
            other => panic!("{other:?}"),
        };
        let (first, _) = next();
        let late = connect(&address);
        ["a", "b"].into_iter().for_each(|text| late.send(text).unwrap());
        late.close(AMPLE).unwrap();
        let heard = [(); 4].map(|()| next());
        assert!(heard.iter().all(|(id, _)| *id == heard[0].0 && *id != first));
        assert_eq!(
            heard.map(|it| it.1),
            ["came", "b\"a\"", "b\"b\"", "the peer closed the connection"]
        );
        let _pending = early.start_call("", AMPLE).unwrap();
        assert_eq!(next(), (first, "called".into()));
    });
}

/// The other process of the next test.
#[test]
fn a_peer_that_waits_to_be_killed() {
    if let Ok(address) = env::var("FERROW_TEST_PEER") {
        let (_server, own) = serve("tcp://127.0.0.1:0");
        let connection = connect(&address.parse().unwrap());
        connection.send(&own.to_string()).unwrap();
        assert!(connection.recv().is_err());
    }
}

#[test]
fn a_neighbour_that_is_killed_is_not_waited_for_on_either_side_of_tcp() {
    let patient = Settings::default().reconnect_timeout(10 * AMPLE).refusal_timeout(10 * AMPLE);
    let endpoint = endpoint_with(patient);
    let address = endpoint.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("a_peer_that_waits").env("FERROW_TEST_PEER", address.to_string());
    let mut peer = command.stdout(Stdio::null()).spawn().unwrap();
    let accepted = endpoint.accept().unwrap();
    let theirs = str::from_utf8(accepted.recv().unwrap().payload()).unwrap().parse().unwrap();
    let dialled = endpoint.connect(&theirs, &ConnectOptions::default()).unwrap();
    peer.kill().and(peer.wait()).unwrap();
    for connection in [accepted, dialled] {
        let error = connection.recv_timeout(AMPLE).unwrap_err();
        assert_eq!(error.to_string(), "the peer was lost: its process has ended");
    }
}

#[test]
fn a_redialling_client_is_told_once_what_became_of_its_sends_and_goes_on() {
    for_each_scheme(|server, address, _| {
        let client = endpoint().redial(&address, &ConnectOptions::default());
        client.send("first").and(client.flush()).unwrap();
        server.recv().unwrap().0.send("unread").unwrap();
        server.shutdown(AMPLE).unwrap();
        drop(server);

        let Err(Error::Ended { outcomes, .. }) = client.send("refused") else { panic!() };
        assert_eq!((outcomes.acknowledged, outcomes.all_acknowledged()), (1, true));
        thread::scope(|scope| {
            let reply = scope.spawn(|| client.call("again", AMPLE).unwrap());
            let (server, _) = serve(&address.to_string());
            server.recv_call().unwrap().reply("back").unwrap();
            assert_eq!(reply.join().unwrap().payload(), "back");
        });
        assert_eq!(client.recv_timeout(Duration::ZERO).unwrap().payload(), "unread");
    });
}

#[tokio::test]
async fn a_service_accepts_streams_and_shuts_down_without_blocking() {
    let server = endpoint();
    let address = server.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    let (client, options) = (endpoint(), ConnectOptions::default());
    let (dialled, accepted) =
        tokio::join!(client.connect_async(&address, &options), server.accept_async());
    let (dialled, accepted) = (dialled.unwrap(), accepted.unwrap());
    let echo = tokio::spawn(accepted.stream().forward(accepted.sink()));
    let mut sink = dialled.sink();
    for tag in 0..100 {
        sink.send(Message::default().with_tag(tag)).await.unwrap();
    }
    let tags: Vec<_> = dialled.stream().take(100).map(|it| it.unwrap().tag()).collect().await;
    assert!(tags.into_iter().eq(0..100));

    let (refused, done) = tokio::join!(server.accept_async(), server.shutdown_async(AMPLE));
    assert!(refused.unwrap_err().is_closed() && done.is_ok() && echo.await.unwrap().is_ok());
    assert!(dialled.stream().next().await.is_none());
    let late = client.connect_async(&address, &options).await;
    assert!(matches!(late, Err(Error::Ended { reason: EndReason::Rejected(_), .. })));
}

#[test]
fn errors_name_their_cause() {
    let directory = tempfile::tempdir().unwrap();
    let at = |scheme| format!("{scheme}://{}/socket", directory.path().display());
    let (_server, address) = serve(&at("shm"));
    let error = endpoint().connect(&at("unix").parse().unwrap(), &ConnectOptions::default());
    assert!(error.unwrap_err().to_string().contains("uses an shm:// address"));

    let options = ConnectOptions::default().with_class(ferrow_core::Class::Unreliable);
    let connection =
        endpoint_with(Settings::default().send_queue_bytes(1)).connect(&address, &options).unwrap();
    pairs::wait_until(|| {
        connection.send("sample").unwrap();
        let counters = connection.counters().unwrap();
        counters.messages_sent > counters.messages_acknowledged + counters.queued_messages
    });
    let error = connection.close(AMPLE).unwrap_err().to_string();
    assert!(error.contains("not every send arrived"), "{error}");
}
