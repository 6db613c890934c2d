//! A client that writes its own requests, byte by byte. So these also keep the protocol's bytes.

use std::os::fd::{AsFd, BorrowedFd};

use ferrow_core::{Address, ConnectOptions, Message, TransportFactory};
use ferrow_runtime::{Connection, Endpoint};
use ferrow_shm::StagingWriter;

use crate::fixture::{PATIENCE, Running, SECRET, create, load, noise, transports};

const PING: &[u8] = &[0];
const STAGE: &[u8] = &[11];
const DONE: &str = "\x01";

const MAP: u8 = 4;
const FETCH: u8 = 5;
const PUT: u8 = 6;
const FINISH: u8 = 7;

/// One unnamed column that is one `uint64`.
const EIGHT_BYTES: &[u8] = b"\x0a\x01\0\0u\0\x08\0\0\0\0";
/// One of 2³¹ × 2³¹ × 2³¹ bytes.
const OVERFLOWING: &[u8] = b"\x16\x01\0\0u\0\x01\0\0\0\x03\0\0\0\x80\0\0\0\x80\0\0\0\x80";

struct RawClient {
    connection: Connection,
}

impl RawClient {
    fn greet(address: &Address, greeting: &'static [u8]) -> Result<Self, ferrow_runtime::Error> {
        let endpoint = Endpoint::new(transports(SECRET).create().unwrap())?;
        let connection =
            endpoint.connect(address, &ConnectOptions::default().with_payload(greeting))?;
        Ok(Self { connection })
    }

    /// With the cache "rows" as its handle 1, and created if need be.
    fn attached(address: &Address, assigns_ids: bool) -> Self {
        let raw = Self::greet(address, b"\x02\x00ferrow-cache").unwrap();
        let attach =
            [&b"\x0a\x01\x01\x07default\x04rows\0\0\0\0"[..], &[assigns_ids.into()]].concat();
        assert!(raw.ask(&attach, b"").starts_with('\x08'));
        raw
    }

    fn send(&self, request: &[u8], payload: &[u8]) {
        let message = Message::new(payload.to_vec()).with_metadata(request.to_vec());
        self.connection.send_owned(&message).unwrap();
    }

    /// The next reply, as far as it is text.
    fn reply(&self) -> String {
        String::from_utf8_lossy(self.connection.recv_timeout(PATIENCE).unwrap().metadata()).into()
    }

    fn ask(&self, request: &[u8], payload: &[u8]) -> String {
        self.send(request, payload);
        self.reply()
    }

    fn stage(&self, block: BorrowedFd<'_>) -> String {
        let offer = Message::default().with_metadata(STAGE);
        self.connection
            .send_owned(&offer.with_descriptors(vec![block.try_clone_to_owned().unwrap()]))
            .unwrap();
        self.reply()
    }
}

fn on_handle(operation: u8, rest: &[&[u8]]) -> Vec<u8> {
    [&[13, 1, operation][..], &rest.concat()].concat()
}

fn number(value: u64) -> Vec<u8> {
    [&[0xfd][..], &value.to_le_bytes()].concat()
}

/// A put of one whole row.
fn whole(layout: &[u8], staged: Option<(u64, u64)>) -> Vec<u8> {
    let staged =
        staged.map_or(vec![0], |(at, bytes)| [vec![1], number(at), number(bytes)].concat());
    on_handle(PUT, &[&[0, 1, 1, 1], layout, &staged])
}

fn piece(offset: u64) -> Vec<u8> {
    on_handle(PUT, &[&[1], EIGHT_BYTES, &number(offset), &[0]])
}

#[test]
fn another_protocol_version_is_told_which_one_the_server_speaks() {
    let server = Running::new();
    let error = RawClient::greet(&server.unix, b"\x01\x00ferrow-cache").err().unwrap();
    let both = "speaks version 2 of the cache protocol, and the client version 1";
    assert!(error.to_string().contains(both), "{error}");
}

#[test]
fn a_client_of_a_later_release_gets_in_and_hears_which_requests_are_unknown() {
    let server = Running::new();
    let raw = RawClient::greet(&server.unix, b"\x02\x00ferrow-cache and more").unwrap();
    for unknown in [&[200, 1, 2][..], &on_handle(200, &[]), &[10, 1, 200]] {
        assert_eq!(raw.ask(unknown, b"its payload"), "\0\x10");
    }
    assert_eq!(raw.ask(PING, b""), DONE);
}

#[test]
fn lengths_offsets_and_shapes_that_make_no_sense_are_refused_and_store_nothing() {
    let server = Running::new();
    let raw = RawClient::attached(&server.tcp, false);
    for (request, payload, problem) in [
        (b"\xff\xff".to_vec(), &[0; 0][..], "malformed"),
        (b"\x04\xfd\0\0\0\0\0\x01\0\0".to_vec(), &[], "malformed"),
        (vec![13, 2, FETCH], &[0; 8], "not attached"),
        (on_handle(MAP, &[&[0, 0]]), &[], "only a local client"),
        (on_handle(FETCH, &[]), &[0; 9], "whole ids"),
        (on_handle(FINISH, &[&[0]]), &[], "\0\x09"),
        (whole(EIGHT_BYTES, None), &[0; 7], "fewer ids"),
        (whole(EIGHT_BYTES, None), &[0; 15], "has 7 bytes, and its rows take 8"),
        (whole(OVERFLOWING, None), &[0; 8], "a row holds at most"),
        (whole(EIGHT_BYTES, Some((0, 8))), &[0; 8], "no staging block"),
        (piece(4), &[0; 12], "does not continue"),
        (piece(u64::MAX), &[0; 12], "more bytes"),
    ] {
        let reply = raw.ask(&request, payload);
        assert!(reply.starts_with('\0') && reply.contains(problem), "{problem:?}: {reply:?}");
    }
    assert_eq!(server.local().stat("rows").unwrap().rows, 0);
    assert_eq!(raw.ask(&whole(EIGHT_BYTES, None), b"\x05\0\0\0\0\0\0\0its data"), "\x0b\x01\0\0\0");
    assert_eq!(server.local().open("rows").unwrap().get(5).unwrap().bytes(), b"its data");
}

#[test]
fn a_staging_block_is_not_trusted_to_be_sealed_or_large_enough() {
    let server = Running::new();
    let raw = RawClient::attached(&server.unix, false);
    assert!(raw.stage(tempfile::tempfile().unwrap().as_fd()).contains("sealed"));
    let block = StagingWriter::create(4096).unwrap();
    assert_eq!(raw.stage(block.descriptor()), DONE);
    for (staged, problem) in
        [((4090, 8), "outside"), ((u64::MAX, 8), "outside"), ((0, u64::MAX), "at most")]
    {
        let reply = raw.ask(&whole(EIGHT_BYTES, Some(staged)), &[0; 8]);
        assert!(reply.contains(problem), "{problem:?}: {reply:?}");
    }
    assert_eq!(server.local().stat("rows").unwrap().rows, 0);
}

#[test]
fn a_row_that_is_published_does_not_change_with_the_staging_block() {
    let server = Running::new();
    let raw = RawClient::attached(&server.unix, false);
    let mut block = StagingWriter::create(4096).unwrap();
    block.write(0, b"earliest");
    assert_eq!(raw.stage(block.descriptor()), DONE);
    let put = |staged, payload| raw.ask(&whole(EIGHT_BYTES, staged), payload);
    assert_eq!(put(Some((0, 8)), b"\0\0\0\0\0\0\0\0"), "\x0b\x01\0\0\0");
    block.write(0, b"the next");
    assert_eq!(put(Some((0, 8)), b"\0\0\0\0\0\0\0\0"), "\0\x0d\0", "a conflict");
    assert_eq!(put(Some((0, 8)), b"\x01\0\0\0\0\0\0\0"), "\x0b\x01\0\0\0");
    let mut out = [0; 16];
    server.local().open("rows").unwrap().gather(&[0, 1], &mut out).unwrap();
    assert_eq!(&out, b"earliestthe next");
}

#[test]
fn random_requests_get_answers_and_harm_no_row() {
    let server = Running::spilling(1 << 20);
    let mut cache = create(&server.local(), "rows");
    crate::fixture::put(&cache, 0..4, 8);
    let (raw, mut random) = (RawClient::attached(&server.unix, false), fastrand::Rng::with_seed(4));
    for _ in 0..3000 {
        let mut request =
            [whole(EIGHT_BYTES, None), piece(0), piece(4), on_handle(random.u8(1..20), &[])]
                [random.usize(..4)]
            .clone();
        let at = random.usize(3..=request.len());
        request
            .splice(at..request.len().min(at + 1), (0..random.usize(..3)).map(|_| random.u8(..9)));
        let payload: Vec<_> =
            (0..4 * random.usize(..5)).map(|at| if at == 0 { random.u8(..9) } else { 0 }).collect();
        raw.send(&request, &payload);
    }
    raw.send(&[4, 0], b"");
    while !raw.reply().contains("1 to 255") {}
    assert_eq!(crate::fixture::misses(&mut cache, 0..4, 8), []);
}

#[test]
fn a_row_that_arrives_in_pieces_is_compared_with_one_that_came_meanwhile() {
    for server in [Running::new(), Running::spilling(1 << 20), Running::spilling(0)] {
        let [slow, fast] = [(); 2].map(|()| RawClient::attached(&server.unix, false));
        let with_id = |id: u64, bytes: &[u8]| [&id.to_le_bytes(), bytes].concat();
        for (id, rest, outcome) in [(1, b"same", "\x0b\0\x01\0\0"), (2, b"diff", "\0\x0d\x02")] {
            assert_eq!(slow.ask(&piece(0), &with_id(id, b"the ")), "\x0b\0\0\0\0");
            let stored = fast.ask(&whole(EIGHT_BYTES, None), &with_id(id, b"the same"));
            assert_eq!(stored, "\x0b\x01\0\0\0");
            assert_eq!(slow.ask(&piece(4), &with_id(id, rest)), outcome);
        }
        let mut out = [0; 16];
        server.local().open("rows").unwrap().gather(&[1, 2], &mut out).unwrap();
        assert_eq!(&out, b"the samethe same");
    }
}

#[test]
fn a_load_that_stops_inside_a_row_cannot_be_finished() {
    let server = Running::new();
    let raw = RawClient::attached(&server.unix, true);
    assert_eq!(raw.ask(&piece(0), b"half"), "\x0b\0\0\0\0");
    assert!(raw.ask(&on_handle(FINISH, &[&[0]]), b"").contains("inside a row"));
    assert_eq!(server.local().list().unwrap(), []);
}

#[test]
fn a_client_that_asks_for_gigabytes_and_reads_nothing_stalls_nobody() {
    for server in [Running::new(), Running::spilling(8 << 10)] {
        let data = noise(20_000);
        load(&server.local(), "rows", data.len(), &data).unwrap();
        let stalled = RawClient::attached(&server.tcp, true);
        assert_eq!(stalled.ask(PING, b""), DONE);
        (0..2000).for_each(|_| stalled.send(&on_handle(FETCH, &[]), &[0; 2000]));
        let mut cache = server.remote().open("rows").unwrap();
        (0..200).for_each(|_| assert!(cache.get(0).unwrap().bytes() == data));
        // Every row that was made for it is counted, and half a million were asked for.
        assert!(cache.stat().unwrap().hits * 20_000 < 64 << 20);
    }
}
