//! Async calls whose wake-ups come from the executor's own reactor.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{io, thread};

use async_io::Async;
use ferrow_core::{ConnectOptions, MessageRef, TransportFactory};
use ferrow_runtime::{Connection, Endpoint, Error, Route, Router};
use ferrow_socket::{Settings, SocketTransport};
use tokio::io::unix::AsyncFd;

const AMPLE: Duration = Duration::from_secs(100);
const ROUNDS: u64 = 2000;

/// Two endpoints, of which the second is behind a router, and connections between them.
fn connected(scheme: &str, connections: usize) -> ([Endpoint; 2], Vec<(Connection, Connection)>) {
    // Without heartbeats, nothing would rescue a task that missed its wake-up.
    let builder = SocketTransport::builder().settings(Settings::default().keepalive(None));
    let router = Router::new([Route::new("only", 1, builder.create().unwrap())]).unwrap();
    let client = Endpoint::new(builder.create().unwrap()).unwrap();
    let server = Endpoint::new(Box::new(router)).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let address = match scheme {
        "tcp" => "tcp://127.0.0.1:0".into(),
        _ => format!("{scheme}://{}/socket", directory.path().display()),
    };
    let address = server.listen(&address.parse().unwrap()).unwrap();
    let connect = |_| {
        thread::scope(|scope| {
            let accepted = scope.spawn(|| server.accept().unwrap());
            let near = client.connect(&address, &ConnectOptions::default()).unwrap();
            (near, accepted.join().unwrap())
        })
    };
    let pairs = (0..connections).map(connect).collect();
    ([client, server], pairs)
}

/// The endpoint's task for tokio, which counts the `signals` that the reactor gives it.
fn on_tokio(
    endpoint: &Endpoint,
    signals: Arc<AtomicU64>,
) -> impl Future<Output = Result<(), Error>> + use<> {
    // SAFETY: the descriptor is owned, so it stays open and the same.
    let register = |descriptor| Ok(unsafe { AsyncFd::register(descriptor) }?);
    endpoint.drive(register, move |descriptor, context| {
        descriptor.poll_read_ready(context).map_ok(|mut ready| {
            signals.fetch_add(1, SeqCst);
            ready.clear_ready();
        })
    })
}

async fn echo(connection: Connection) {
    while let Ok(message) = connection.recv_async().await {
        connection.send_async(&message).await.unwrap();
    }
}

/// Sends bursts of up to `burst` messages, and awaits the echo of each.
async fn ask(connection: Connection, rounds: u64, burst: u64) {
    for round in 0..rounds {
        let tags = round..=round + round % burst;
        for tag in tags.clone() {
            connection.send_async(MessageRef::default().with_tag(tag)).await.unwrap();
        }
        for tag in tags {
            assert_eq!(connection.recv_async().await.unwrap().tag(), tag);
        }
    }
}

#[tokio::test]
async fn tokio_wakes_its_own_tasks_and_the_task_ends_with_the_last_handle() {
    for scheme in ["shm", "unix", "tcp"] {
        let (endpoints, mut pairs) = connected(scheme, 1);
        let (signals, (near, far)) = (Arc::default(), pairs.remove(0));
        let tasks = endpoints.each_ref().map(|it| tokio::spawn(on_tokio(it, Arc::clone(&signals))));
        tokio::join!(echo(far), ask(near, ROUNDS, 1));
        assert!(signals.load(SeqCst) > ROUNDS / 2, "{signals:?} signals over {scheme}");
        drop(endpoints);
        for task in tasks {
            task.await.unwrap().unwrap();
        }
    }
}

#[tokio::test]
async fn the_reactor_of_smol_serves_as_well() {
    let ([client, _server], mut pairs) = connected("shm", 1);
    let (signals, (near, far)) = (Arc::new(AtomicU64::new(0)), pairs.remove(0));
    let counted = signals.clone();
    let task = client.drive(Async::new, move |descriptor, context| {
        descriptor.poll_readable(context).map_ok(|()| _ = counted.fetch_add(1, SeqCst))
    });
    let task = thread::spawn(|| async_io::block_on(task));
    tokio::join!(echo(far), ask(near, ROUNDS, 1));
    drop(client);
    task.join().unwrap().unwrap();
    assert!(signals.load(SeqCst) > 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tasks_and_blocking_threads_share_endpoints_without_losing_a_wake_up() {
    for (scheme, driven) in [("shm", 0), ("shm", 1), ("shm", 2), ("tcp", 0), ("tcp", 2)] {
        let (endpoints, mut pairs) = connected(scheme, 4);
        endpoints[..driven].iter().for_each(|it| _ = tokio::spawn(on_tokio(it, Arc::default())));
        let (blocking, far) = pairs.remove(0);
        let mut tasks = vec![tokio::spawn(echo(far))];
        for ((near, far), burst) in pairs.into_iter().zip([1, 3, 12]) {
            tasks.extend([tokio::spawn(echo(far)), tokio::spawn(ask(near, 500, burst))]);
        }
        tasks.push(tokio::task::spawn_blocking(move || {
            for _ in 0..200 {
                blocking.send("row").and_then(|()| blocking.flush_timeout(AMPLE)).unwrap();
                assert_eq!(blocking.recv_timeout(AMPLE).unwrap().payload(), "row");
            }
        }));
        for task in tasks {
            tokio::time::timeout(AMPLE, task).await.expect(scheme).unwrap();
        }
    }
}

#[tokio::test]
async fn the_network_thread_takes_over_from_an_executor_that_is_stalled_or_drops_the_task() {
    let ([client, _server], mut pairs) = connected("shm", 2);
    let ((near, far), (other, other_far)) = (pairs.remove(0), pairs.remove(0));
    let task = tokio::spawn(on_tokio(&client, Arc::default()));
    tokio::join!(echo(other_far), ask(other, 100, 1));

    // This executor has one thread, on which nothing else runs during these calls.
    let mut waiting = Box::pin(near.recv_async());
    assert!(waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    far.send("row").and_then(|()| far.flush_timeout(AMPLE)).unwrap();
    assert_eq!(waiting.await.unwrap().payload(), "row");

    task.abort();
    assert!(task.await.unwrap_err().is_cancelled());
    tokio::join!(echo(far), ask(near, 100, 1));
}

#[tokio::test]
async fn a_second_task_is_refused_and_one_that_fails_says_why_and_leaves_the_futures_working() {
    let ([client, _server], mut pairs) = connected("shm", 1);
    let (near, far) = pairs.remove(0);
    let no_room = |_| Err::<(), _>(io::Error::other("the reactor is full"));
    let mut first = pin!(client.drive(no_room, |(), _| Poll::Pending));
    assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    assert!(matches!(on_tokio(&client, Arc::default()).await, Err(Error::Limit(_))));

    let (failure, ..) = tokio::join!(first, echo(far), ask(near, 100, 1));
    let failure = failure.unwrap_err();
    assert!(format!("{failure:?}").contains("the reactor is full"), "{failure:?}");
}
