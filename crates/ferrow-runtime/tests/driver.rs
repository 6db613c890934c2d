//! The driver under handles of another kind, beside an event loop.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferrow_core::{ConnectOptions, Error, Event, Transport, Wait};
use ferrow_runtime::driver::{Drive, Driver, EventLoop, Waiters};
use ferrow_runtime::{Connection, Endpoint};
use ferrow_socket::SocketTransport;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Counts the messages that arrive.
struct Counter {
    transport: SocketTransport,
    waiters: Waiters,
    messages: u32,
}

impl Drive for Counter {
    fn turn(&mut self) -> bool {
        let mut events = Vec::new();
        self.transport.poll(&mut events);
        for event in &events {
            self.messages += u32::from(matches!(event, Event::Message { .. }));
            self.waiters.wake(None);
        }
        !events.is_empty()
    }

    fn flush(&mut self) {
        self.transport.flush();
    }

    fn prepare_wait(&mut self) -> Wait {
        self.transport.prepare_wait()
    }

    fn waiters(&mut self) -> &mut Waiters {
        &mut self.waiters
    }
}

fn wait_for(driver: &Arc<Driver<Counter>>, messages: u32) {
    let attempt = |it: &mut Counter| (it.messages >= messages).then_some(Ok::<_, Error>(()));
    driver.block(None, TIMEOUT, attempt).unwrap();
}

/// A unix connection has no heartbeats, so no timer hides a lost wake-up.
fn connected() -> (Arc<Driver<Counter>>, Connection) {
    let (directory, server) = (tempfile::tempdir().unwrap(), SocketTransport::new().unwrap());
    let server = Endpoint::new(Box::new(server)).unwrap();
    let address = server.listen(&ferrow_core::Address::unix(directory.path().join("s"))).unwrap();
    let mut transport = SocketTransport::new().unwrap();
    transport.connect(&address, &ConnectOptions::default()).unwrap();
    let counter = Counter { transport, waiters: Waiters::default(), messages: 0 };
    let driver = Driver::new(counter, Duration::ZERO).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| wait_for(&driver, 1));
        let sender = server.accept().unwrap();
        sender.send("first").unwrap();
        (driver.clone(), sender)
    })
}

#[test]
fn an_event_loop_and_callers_all_see_each_message_whoever_reads_it() {
    let (driver, sender) = connected();
    let mut event_loop = EventLoop::new().unwrap();
    for messages in 2..600 {
        thread::scope(|scope| {
            // With two callers at once, the network thread starts too.
            for _ in 0..messages / 200 {
                scope.spawn(|| wait_for(&driver, messages));
            }
            scope.spawn(|| sender.send("next").unwrap());
            loop {
                let mut locked = driver.lock().unwrap();
                event_loop.poll(&mut locked);
                if locked.messages == messages {
                    break;
                }
                if let Wait::Sleep { descriptor, .. } = event_loop.prepare_wait(&mut locked) {
                    drop(locked);
                    let deadline = Some(Instant::now() + TIMEOUT);
                    assert_eq!(ferrow_os::wait_readable([descriptor], deadline).unwrap(), [true]);
                }
            }
        });
    }
    driver.stop();
}
