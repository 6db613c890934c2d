//! Moving weights between two processes takes no second copy of them on either side.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use ferrow::{
    Access, Bytes, ConnectOptions, Connection, Endpoint, Region, RegionHandle, Transfer, Transports,
};
use memmap2::MmapMut;

const BYTES: usize = 96 << 20;
/// Where the test's next process connects, or nothing for the one that listens.
const PEER: &str = "FERROW_TEST_PEER";

/// Makes a test for each transport of each story, which is a module with a function for each side.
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
    let endpoint = Transports::new().endpoint().unwrap();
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
    let growth = peak_bytes() - before;
    assert!(growth < BYTES * 3 / 2, "{BYTES} bytes of weights took {growth} bytes");
    connection.close(Duration::from_secs(60)).unwrap();
}

fn peak_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status.split_whitespace().skip_while(|&word| word != "VmHWM:");
    words.nth(1).unwrap().parse::<usize>().unwrap() << 10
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

fn mapped_weights() -> Bytes {
    let mut mapping = MmapMut::map_anon(BYTES).unwrap();
    for (number, part) in mapping.chunks_mut(4 * BLOCK).enumerate() {
        part.copy_from_slice(&block(number, part.len()));
    }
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
