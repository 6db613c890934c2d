//! The spin of blocking calls, when it holds up the peer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use ferrow_core::{ConnectOptions, Event, Transport, forward_transport};
use ferrow_runtime::Endpoint;
use ferrow_socket::SocketTransport;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// Counts its polls.
struct Counted(SocketTransport, Arc<AtomicU64>);

impl Transport for Counted {
    forward_transport!(0: listen, connect, peer, accept, reject, send, send_owned, flush,
        set_paused, close, prepare_wait, peer_info, counters);

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.1.fetch_add(1, SeqCst);
        self.0.poll(events);
    }
}

#[test]
fn two_sides_that_share_a_core_give_up_spinning() {
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    // Threads that this one starts inherit that.
    sched_setaffinity(Pid::from_raw(0), &core).unwrap();
    let (directory, polls) = (tempfile::tempdir().unwrap(), Arc::new(AtomicU64::new(0)));
    let builder = Endpoint::builder().spin(Duration::from_micros(200)).caller_driven();
    let [client, server] = [(); 2].map(|()| {
        builder.build(Box::new(Counted(SocketTransport::new().unwrap(), polls.clone()))).unwrap()
    });
    let address = format!("shm://{}/socket", directory.path().display());
    let address = server.listen(&address.parse().unwrap()).unwrap();
    let echo = thread::spawn(move || {
        let connection = server.accept().unwrap();
        while let Ok(message) = connection.recv() {
            connection.send(&message).unwrap();
        }
    });
    let connection = client.connect(&address, &ConnectOptions::default()).unwrap();
    let spins = |_: &u32| {
        let before = polls.load(SeqCst);
        connection.send("ping").and_then(|()| connection.recv()).unwrap();
        polls.load(SeqCst) - before > 16
    };
    let spun = (0..4000).filter(spins).count();
    assert!((1..1000).contains(&spun), "{spun} of 4000 round trips had a spin");
    drop((connection, client));
    echo.join().unwrap();
}
