//! A transport against a peer that writes bytes by hand, as `docs/formats/wire-protocol.md` gives
//! them.

mod golden;
mod hostile;
mod rings;
mod rma;

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use ferrow_core::{Address, ConnectionId, Secret};
use ferrow_socket::{Settings, SocketTransport};
use ferrow_testkit::{NodeId, RealTime, Stage};

const FRAME_HEADER: usize = 32;

/// The bytes of the line of the protocol page's example that starts with `name`.
fn documented(name: &str) -> Vec<u8> {
    let page = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../docs/formats/wire-protocol.md"
    ))
    .unwrap();
    let example = page.split_once("## Example").unwrap().1;
    let digits = example
        .lines()
        .find_map(|line| line.strip_prefix(&format!("{name}  ")))
        .unwrap()
        .replace(' ', "");
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

struct Server {
    stage: Stage,
    node: NodeId,
    address: Address,
    secret: Option<&'static str>,
}

struct RawPeer {
    socket: TcpStream,
    /// Every byte so far, both ways.
    transcript: Vec<u8>,
}

impl Server {
    fn start(settings: Settings, secret: Option<&'static str>) -> Self {
        let mut builder = SocketTransport::builder().settings(settings);
        if let Some(secret) = secret {
            builder = builder.secret(Secret::new(secret).unwrap());
        }
        let mut stage = Stage::new(RealTime);
        let node = stage.add(Box::new(builder.build().unwrap()));
        let address = stage[node].transport.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
        Self { stage, node, address, secret }
    }

    fn call(&self) -> RawPeer {
        let socket = TcpStream::connect(self.address.host_and_port().unwrap()).unwrap();
        socket.set_nonblocking(true).unwrap();
        RawPeer { socket, transcript: Vec::new() }
    }

    /// Reads `count` bytes, or fewer if the server hangs up first.
    fn hear(&mut self, peer: &mut RawPeer, count: usize) -> Vec<u8> {
        let heard = self.hear_on(&peer.socket, count);
        peer.transcript.extend(&heard);
        heard
    }

    fn hear_on(&mut self, mut socket: impl Read, count: usize) -> Vec<u8> {
        let mut heard = Vec::new();
        // The stage cannot sleep on the raw socket, so it runs in slices.
        for _ in 0..60_000 {
            match socket.by_ref().take((count - heard.len()) as u64).read_to_end(&mut heard) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.stage.run_for(Duration::from_millis(1))
                }
                _ => return heard,
            }
        }
        panic!("the server neither spoke nor hung up");
    }

    fn proof(&self, peer: &RawPeer) -> [u8; 32] {
        let key = |secret: &str| blake3::derive_key("ferrow handshake 1", secret.as_bytes());
        self.secret.map_or([0; 32], |secret| {
            *blake3::keyed_hash(&key(secret), &peer.transcript).as_bytes()
        })
    }

    fn greet(&mut self) -> RawPeer {
        let (mut peer, mut hello) = (self.call(), documented("hello"));
        hello[8] = self.secret.is_some().into();
        peer.say(&hello);
        assert_eq!(self.hear(&mut peer, 48)[..16], hello[..16]);
        peer
    }

    /// Makes `request` on a new stream, and checks that it is accepted and the listener proved.
    fn ask(&mut self, request: &[u8]) -> RawPeer {
        let mut peer = self.greet();
        peer.say(request);
        peer.say(&self.proof(&peer));
        assert_eq!(self.hear(&mut peer, 16), documented("verdict"));
        assert_eq!(self.proof(&peer)[..], self.hear(&mut peer, 32));
        peer
    }

    fn open(&mut self) -> (RawPeer, ConnectionId) {
        let mut peer = self.ask(&documented("request"));
        assert_eq!(self.hear(&mut peer, FRAME_HEADER), documented("first"));
        peer.say(&documented("first"));
        (peer, *self.stage[self.node].requests().last().unwrap())
    }
}

impl RawPeer {
    fn say(&mut self, bytes: &[u8]) {
        self.transcript.extend(bytes);
        self.socket.write_all(bytes).unwrap();
    }
}

/// The documented request, as a later attempt to resume.
fn resume_request(attempt: u8) -> Vec<u8> {
    let mut request = documented("request")[..44].to_vec();
    (request[0], request[2], request[20]) = (0, 3, attempt);
    request
}
