//! A client that writes its own requests, byte by byte.

use ferrow_core::{Address, ConnectOptions, Message, TransportFactory};
use ferrow_runtime::{Connection, Endpoint};

use crate::fixture::{PATIENCE, Running, SECRET, load, noise, transports};

const CREATE: u8 = 4;
const APPEND: u8 = 5;
const FINISH: u8 = 6;
const MAP: u8 = 8;
const FETCH: u8 = 9;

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

    fn new(address: &Address) -> Self {
        Self::greet(address, b"\x01\x00ferrow-cache").unwrap()
    }

    fn send(&self, request: &[u8], payload: &[u8]) {
        let message = Message::new(payload.to_vec()).with_metadata(request.to_vec());
        self.connection.send_owned(&message).unwrap();
    }

    /// The reply, as far as it is text.
    fn ask(&self, request: &[u8], payload: &[u8]) -> String {
        self.send(request, payload);
        String::from_utf8_lossy(self.connection.recv_timeout(PATIENCE).unwrap().metadata()).into()
    }
}

fn request(code: u8, generation: u64, rest: &[u8]) -> Vec<u8> {
    [&[code, 0xfd][..], &generation.to_le_bytes(), rest].concat()
}

#[test]
fn another_protocol_version_is_told_which_one_the_server_speaks() {
    let server = Running::new();
    let error = RawClient::greet(&server.unix, b"\x02\x00ferrow-cache").err().unwrap();
    assert!(error.to_string().contains("version 1"), "{error}");
}

#[test]
fn random_requests_get_answers_and_harm_no_row() {
    let server = Running::new();
    let generation = load(&server.local(), "rows", 3, b"row").unwrap().generation;
    let (raw, mut random) = (RawClient::new(&server.tcp), fastrand::Rng::with_seed(4));
    assert!(raw.ask(b"\xff\xff", b"").contains("malformed"));
    assert!(raw.ask(&request(MAP, generation, &[0]), b"").contains("open locally"));
    assert!(raw.ask(&request(APPEND, generation, &[0]), b"").contains("not loading"));
    assert!(raw.ask(&request(FETCH, generation, &[2]), &[0; 9]).contains("whole ids"));
    for _ in 0..2000 {
        let rest: Vec<_> = (0..random.usize(..4)).map(|_| random.u8(..4)).collect();
        raw.send(&request(random.u8(..14), generation, &rest), &noise(8 * random.usize(..3)));
    }
    while !raw.ask(&[CREATE, 0], b"").contains("1 to 255") {}
    assert_eq!(server.local().open("rows").unwrap().get(0).unwrap().bytes(), b"row");
}

#[test]
fn a_load_that_stops_inside_a_row_cannot_be_finished() {
    let server = Running::new();
    let (raw, client) = (RawClient::new(&server.unix), server.local());
    raw.ask(&[CREATE, 1, b'x'], b"");
    let generation = client.stat("x").unwrap().generation;
    let one_row_of_eight_bytes = b"\x01\x01\x01\x0a\x01\0\0u\0\x08\0\0\0\0";
    assert_eq!(raw.ask(&request(APPEND, generation, one_row_of_eight_bytes), b"half"), "\x01");
    assert!(raw.ask(&request(FINISH, generation, &[1]), b"").contains("whole rows"));
    assert_eq!(client.list().unwrap(), []);
}

#[test]
fn a_client_that_asks_for_gigabytes_and_reads_nothing_stalls_nobody() {
    let server = Running::new();
    let data = noise(20_000);
    let generation = load(&server.local(), "rows", data.len(), &data).unwrap().generation;
    let stalled = RawClient::new(&server.tcp);
    for _ in 0..2000 {
        stalled.send(&request(FETCH, generation, &[250]), &[0; 2000]);
    }
    let mut cache = server.remote().open("rows").unwrap();
    (0..200).for_each(|_| assert!(cache.get(0).unwrap().bytes() == data));
}
