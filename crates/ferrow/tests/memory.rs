//! Moving weights between two processes takes no second copy of them on either side.

use std::pin::pin;
use std::process::{Command, Stdio};
use std::task::{Context, Waker};
use std::time::Duration;
use std::{env, fs, thread};

use ferrow::{
    Access, Bytes, ConnectOptions, Connection, Endpoint, Message, Region, RegionHandle, Transfer,
    TransportFactory, Transports,
};
use memmap2::MmapMut;

const BYTES: usize = 96 << 20;
/// Where the test's next process connects, or nothing for the one that listens.
const PEER: &str = "FERROW_TEST_PEER";

/// Makes a test for each transport of each story, from a function for each side.
macro_rules! on_every_transport {
    ($($story:ident: $listener:ident, $caller:ident;)*) => {$(
        mod $story {
            on_every_transport!(@ $listener, $caller: tcp "tcp://127.0.0.1:0", shm "shm://DIRECTORY/s",
                fabric_tcp "ofi+tcp://127.0.0.1:0", fabric_shm "ofi+shm://127.0.0.1:0");
        }
    )*};
    (@ $listener:ident, $caller:ident: $($name:ident $address:literal),*) => {$(
        #[test]
        fn $name() {
            super::run($address, super::$listener, super::$caller);
        }
    )*};
}

on_every_transport! {
    a_read_only_mapping_is_read_into_a_vector_with_no_second_copy: offer_mapping, read_weights;
    a_vector_is_written_to_a_mapping_with_no_second_copy: await_weights, write_weights;
    a_loan_is_received_into_a_buffer_with_no_second_copy: lend_weights, receive_weights;
    a_future_receives_into_a_buffer_with_no_second_copy: send_weights, await_message;
}

type Side = fn(&Endpoint, &Connection);

/// This very test, in a new process.
fn again(peer: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(PEER, peer).args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.stdout(Stdio::piped());
    command
}

fn passes(process: std::process::Child) {
    assert!(
        String::from_utf8_lossy(&process.wait_with_output().unwrap().stdout).contains("1 passed")
    );
}

/// Runs each side in a process of its own, whose memory no other test disturbs.
fn run(address: &str, listener: Side, caller: Side) {
    let Ok(peer) = env::var(PEER) else { return passes(again("").spawn().unwrap()) };
    // With no thread to receive ahead of it, a call is always in time.
    let transport = Transports::new().create().unwrap();
    let endpoint = Endpoint::builder().caller_driven().build(transport).unwrap();
    if !peer.is_empty() {
        let connection = endpoint.connect(&peer.parse().unwrap(), &ConnectOptions::default());
        return play(caller, &endpoint, &connection.unwrap());
    }
    let directory = tempfile::tempdir().unwrap();
    let address = address.replace("DIRECTORY", directory.path().to_str().unwrap());
    let bound = endpoint.listen(&address.parse().unwrap()).unwrap();
    let process = again(&bound.to_string()).spawn().unwrap();
    play(
        listener,
        &endpoint,
        &endpoint.request_timeout(Duration::from_secs(60)).unwrap().accept().unwrap(),
    );
    passes(process);
}

fn play(side: Side, endpoint: &Endpoint, connection: &Connection) {
    let before = peak_bytes();
    side(endpoint, connection);
    let growth = peak_bytes().saturating_sub(before);
    assert!(growth < BYTES * 3 / 2, "{BYTES} bytes of weights took {growth} bytes");
    connection.close(Duration::from_secs(60)).unwrap();
}

/// A loan's pages exist once, however many processes map them, so they are left out.
fn peak_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let [peak, shared] = ["VmHWM:", "RssShmem:"].map(|name| {
        let mut words = status.split_whitespace().skip_while(|&word| word != name);
        words.nth(1).unwrap().parse::<usize>().unwrap() << 10
    });
    peak - shared
}

/// Weights are blocks of this many equal floats.
const BLOCK: usize = 1009;

fn weights() -> Vec<f32> {
    let mut weights = Vec::with_capacity(BYTES / 4 + BLOCK);
    (0..(BYTES / 4).div_ceil(BLOCK)).for_each(|n| weights.extend_from_slice(&[n as f32; BLOCK]));
    weights.truncate(BYTES / 4);
    weights
}

fn block(number: usize, bytes: usize) -> Vec<u8> {
    (number as f32).to_ne_bytes().repeat(bytes / 4)
}

fn fill(weights: &mut [u8]) {
    for (number, part) in weights.chunks_mut(4 * BLOCK).enumerate() {
        part.copy_from_slice(&block(number, part.len()));
    }
}

fn mapped_weights() -> Bytes {
    let mut mapping = MmapMut::map_anon(BYTES).unwrap();
    fill(&mut mapping);
    Bytes::from_owner(mapping.make_read_only().unwrap())
}

#[track_caller]
fn check(weights: &[u8]) {
    assert_eq!(weights.len(), BYTES);
    let mut parts = weights.chunks(4 * BLOCK).enumerate();
    assert_eq!(parts.position(|(number, part)| part != block(number, part.len())), None);
}

/// Serves `region` until the peer says that it is done.
fn serve(endpoint: &Endpoint, connection: &Connection, region: &Region) {
    endpoint.register(region).unwrap();
    connection.send(&region.handle().to_bytes()).unwrap();
    assert_eq!(connection.recv().unwrap().payload(), "done");
    endpoint.deregister(region).unwrap();
}

fn handle(connection: &Connection) -> RegionHandle {
    RegionHandle::from_bytes(connection.recv().unwrap().payload()).unwrap()
}

fn offer_mapping(endpoint: &Endpoint, connection: &Connection) {
    serve(endpoint, connection, &Region::read_only(mapped_weights()).unwrap());
}

fn read_weights(_: &Endpoint, connection: &Connection) {
    let theirs = handle(connection);
    assert!(connection.transfer(&Transfer::write(theirs, 0, "no")).unwrap().wait().is_err());
    let local = Region::from_owner(vec![0_f32; BYTES / 4], Access::Read).unwrap();
    connection.transfer(&Transfer::read_into(theirs, 0, &local, 0..BYTES)).unwrap().wait().unwrap();
    connection.send("done").unwrap();
    check(&local.into_bytes().unwrap());
}

fn await_weights(endpoint: &Endpoint, connection: &Connection) {
    let region = Region::from_owner(MmapMut::map_anon(BYTES).unwrap(), Access::Write).unwrap();
    serve(endpoint, connection, &region);
    check(&region.into_owner::<MmapMut>().unwrap());
}

fn write_weights(_: &Endpoint, connection: &Connection) {
    let weights = weights();
    let place = weights.as_ptr();
    let local = Region::from_owner(weights, Access::Read).unwrap();
    let write = connection.transfer(&Transfer::write_from(handle(connection), 0, &local, 0..BYTES));
    write.unwrap().wait().unwrap();
    connection.send("done").unwrap();
    let weights: Vec<f32> = local.into_owner().unwrap();
    assert_eq!(weights.as_ptr(), place);
}

fn send_weights(_: &Endpoint, connection: &Connection) {
    send_when_asked(connection, mapped_weights());
}

fn lend_weights(_: &Endpoint, connection: &Connection) {
    let mut loan = connection.loan(BYTES).unwrap();
    fill(&mut loan);
    send_when_asked(connection, loan.into());
}

fn send_when_asked(connection: &Connection, weights: Bytes) {
    connection.recv().unwrap();
    connection.send(&Message::new(weights.clone())).unwrap();
    // A loan stays mapped by the peer for as long as it is held here.
    assert!(connection.recv().unwrap_err().is_closed());
}

fn receive_weights(_: &Endpoint, connection: &Connection) {
    // Every page is in use already, so a second buffer would show in full.
    let mut weights = vec![1; BYTES];
    connection.send("go").unwrap();
    assert_eq!(connection.recv_into(&mut weights).unwrap().0, BYTES);
    check(&weights);
}

fn await_message(_: &Endpoint, connection: &Connection) {
    let mut weights = vec![1; BYTES];
    {
        let mut receiving = pin!(connection.recv_into_async(&mut weights));
        let mut poll = || receiving.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll().is_pending());
        connection.send("go").unwrap();
        while poll().map(Result::unwrap).is_pending() {
            thread::yield_now();
        }
    }
    check(&weights);
}
