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
use ferrow_socket::{Settings, SocketBuilder, SocketTransport};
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
    secret: Option<Secret>,
}

struct RawPeer {
    socket: TcpStream,
    /// With a secret, what it says and hears after the hellos goes through snow's own transport.
    keys: Option<snow::TransportState>,
    /// What it has opened, and not yet been asked for.
    opened: Vec<u8>,
    /// Every byte that it has written.
    said: Vec<u8>,
}

impl Server {
    fn start(settings: Settings, secret: Option<&str>) -> Self {
        let secret = secret.map(|text| Secret::new(text).unwrap());
        let builder = SocketTransport::builder().settings(settings);
        let builder = secret.iter().cloned().fold(builder, SocketBuilder::secret);
        let mut stage = Stage::new(RealTime);
        let node = stage.add(Box::new(builder.build().unwrap()));
        let address = stage[node].transport.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
        Self { stage, node, address, secret }
    }

    fn call(&self) -> RawPeer {
        RawPeer::new(TcpStream::connect(self.address.host_and_port().unwrap()).unwrap())
    }

    /// Reads `count` bytes, or fewer if the server hangs up first.
    fn hear(&mut self, peer: &mut RawPeer, count: usize) -> Vec<u8> {
        let Some(keys) = &mut peer.keys else { return self.hear_on(&peer.socket, count) };
        while peer.opened.len() < count
            && let [low, high, not_low, not_high] = self.hear_on(&peer.socket, 4)[..]
        {
            assert_eq!([low, high], [!not_low, !not_high]);
            let message = self.hear_on(&peer.socket, u16::from_le_bytes([low, high]).into());
            let mut opened = vec![0; message.len() - 16];
            keys.read_message(&message, &mut opened).unwrap();
            peer.opened.extend(opened);
        }
        peer.opened.drain(..count.min(peer.opened.len())).collect()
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

    fn greet(&mut self) -> RawPeer {
        let mut peer = self.call();
        let Some(secret) = &self.secret else {
            peer.say(&documented("hello"));
            assert_eq!(self.hear(&mut peer, 48)[..16], documented("hello")[..16]);
            return peer;
        };
        let (mut noise, hello) = sealed_hello(secret, 1);
        peer.say(&hello);
        let (answer, mut theirs) = (self.hear(&mut peer, 112), [0; 48]);
        noise.read_message(&answer[16..], &mut theirs).unwrap();
        assert!(answer[..16] == hello[..16] && theirs[..16] == hello[..16]);
        RawPeer { keys: Some(noise.into_transport_mode().unwrap()), ..peer }
    }

    /// Makes `request` on a new stream, and checks that it is accepted.
    fn ask(&mut self, request: &[u8]) -> RawPeer {
        let mut peer = self.greet();
        peer.say(request);
        assert_eq!(self.hear(&mut peer, 16), documented("verdict"));
        peer
    }

    fn open(&mut self) -> (RawPeer, ConnectionId) {
        let mut peer = self.ask(&documented("request"));
        assert_eq!(self.hear(&mut peer, FRAME_HEADER), documented("first"));
        peer.say(&documented("first"));
        (peer, *self.stage[self.node].requests().last().unwrap())
    }
}

/// The documented hello with `flags`, as a dialler with `secret` sends it.
fn sealed_hello(secret: &Secret, flags: u8) -> (snow::HandshakeState, Vec<u8>) {
    let (mut hello, mut message) = (documented("hello"), [0; 96]);
    hello[8] = flags;
    let builder = snow::Builder::new("Noise_NNpsk0_25519_AESGCM_SHA256".parse().unwrap());
    let builder = builder.psk(0, secret.key()).unwrap().prologue(&hello[..8]).unwrap();
    let mut noise = builder.build_initiator().unwrap();
    noise.write_message(&hello, &mut message).unwrap();
    (noise, [&hello[..16], &message].concat())
}

impl RawPeer {
    fn new(socket: TcpStream) -> Self {
        socket.set_nonblocking(true).unwrap();
        Self { socket, keys: None, opened: Vec::new(), said: Vec::new() }
    }

    fn say(&mut self, bytes: &[u8]) {
        let mut record = bytes.to_vec();
        if let Some(keys) = &mut self.keys {
            let length = bytes.len() as u16 + 16;
            record = [length, !length].map(u16::to_le_bytes).concat();
            record.resize(4 + usize::from(length), 0);
            keys.write_message(bytes, &mut record[4..]).unwrap();
        }
        self.socket.write_all(&record).unwrap();
        self.said.extend(record);
    }
}

/// The documented request, as a later attempt to resume.
fn resume_request(attempt: u8) -> Vec<u8> {
    let mut request = documented("request")[..44].to_vec();
    (request[0], request[2], request[20]) = (0, 3, attempt);
    request
}
