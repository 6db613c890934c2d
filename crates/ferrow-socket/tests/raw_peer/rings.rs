//! A peer on `shm://`, which writes its ring and its loans by hand.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use bytes::BytesMut;
use ferrow_core::EndReason;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::*;

const SLOTS: u64 = 1024;
const RING_BYTES: u64 = 4096;
const LOAN_BYTES: u64 = 1000;
/// The kinds of packet.
const WRITTEN: u64 = 1;
const LENT: u64 = 2;
const SIGNAL: u64 = 3;
const MESSAGE: u64 = 4;

struct RingPeer {
    server: Server,
    connection: ConnectionId,
    socket: UnixStream,
    ring: File,
    position: u64,
    _directory: tempfile::TempDir,
}

/// A memfd that starts with `content`, and can neither shrink nor grow.
fn sealed(content: &[u8], bytes: u64, further: SealFlag) -> File {
    let flags = MFdFlags::MFD_ALLOW_SEALING | MFdFlags::MFD_CLOEXEC;
    let file = File::from(memfd_create(c"raw", flags).unwrap());
    file.set_len(bytes).and_then(|()| file.write_all_at(content, 0)).unwrap();
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL | further;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).unwrap();
    file
}

/// A buffer with sevens from offset 64 on.
fn buffer(seal: SealFlag) -> File {
    let content = [&b"\x01\0FRWLON"[..], &[0; 56], &[7; LOAN_BYTES as usize]].concat();
    sealed(&content, 64 + LOAN_BYTES, seal)
}

fn pass(socket: &UnixStream, bytes: &[u8], file: &File) {
    let descriptor = OwnedFd::from(file.try_clone().unwrap());
    ferrow_os::send(socket.as_fd(), &[IoSlice::new(bytes)], &[descriptor]).unwrap();
}

impl RingPeer {
    /// `sign` says whether it exchanges loans.
    fn open(sign: char) -> Self {
        let (mut server, directory) =
            (Server::start(Settings::default(), None), tempfile::tempdir().unwrap());
        let (node, path) = (server.node, directory.path().join("rings"));
        let address = format!("shm://{}", path.display()).parse().unwrap();
        server.stage[node].transport.listen(&address).unwrap();
        let mut socket = UnixStream::connect(path).unwrap();
        let ring = sealed(b"\x02\0FRWRNG", SLOTS + RING_BYTES, SealFlag::empty());
        pass(&socket, format!("shm:// 2{sign}").as_bytes(), &ring);
        socket.write_all(&[documented("hello"), documented("request")].concat()).unwrap();
        server.stage.until("it opens", |stage| !stage[node].open().is_empty());
        let connection = server.stage[node].open()[0];
        server.stage[node].transport.set_in_place(connection, true).unwrap();
        Self { server, connection, socket, ring, position: 0, _directory: directory }
    }

    fn write_slot(&mut self, kind: u64, length: u64, packet: &[u8]) {
        let header = (self.position / 64 + 1) << 32 | kind << 24 | length;
        let slot = [&header.to_le_bytes(), packet].concat();
        self.ring.write_all_at(&slot, SLOTS + self.position).unwrap();
        self.position += slot.len().next_multiple_of(64) as u64;
    }

    fn write(&mut self, kind: u64, packet: &[u8]) {
        self.write_slot(kind, packet.len() as u64, packet);
    }

    /// Passes buffer 5, starts a message of `bytes`, and names `loan` as its payload.
    fn lend(&mut self, bytes: u64, loan: [u64; 5]) {
        pass(&self.socket, &[128 + 5], &buffer(SealFlag::F_SEAL_FUTURE_WRITE));
        self.ring.write_all_at(&1_u64.to_le_bytes(), 512 + 8 * loan[2]).unwrap();
        self.write(WRITTEN, &[9, bytes].map(u64::to_le_bytes).concat());
        self.write(LENT, &loan.map(u64::to_le_bytes).concat());
    }

    /// Has the server send a message, and puts `value` at `offset` of the ring that has it.
    fn answer_with(&mut self, offset: u64, value: u64) {
        let transport = &mut self.server.stage[self.server.node].transport;
        transport.send(self.connection, "row".into(), None).unwrap();
        let (mut offer, mut descriptors) = (BytesMut::with_capacity(9), Vec::new());
        let buffers = [(&mut BytesMut::new(), 0), (&mut offer, 9)];
        ferrow_os::receive(self.socket.as_fd(), buffers, Some(&mut descriptors)).unwrap();
        assert_eq!(offer, "shm:// 2+");
        File::from(descriptors.remove(0)).write_all_at(&value.to_le_bytes(), offset).unwrap();
    }

    fn word(&self, offset: u64) -> u64 {
        let mut word = [0; 8];
        self.ring.read_exact_at(&mut word, offset).unwrap();
        u64::from_le_bytes(word)
    }
}

#[test]
fn a_message_as_the_page_gives_it_arrives_and_is_acknowledged_with_its_header() {
    let mut peer = RingPeer::open('-');
    peer.write(MESSAGE, b"\x09\0\0\0\0\0\0\0row");
    let (node, connection) = (peer.server.node, peer.connection);
    peer.server.stage.until("it arrives", |stage| stage[node].received(connection).len() == 1);
    let server = &mut peer.server.stage[node];
    let message = &server.received(connection)[0];
    assert!(message.tag() == 9 && message.payload() == "row");
    server.transport.flush();
    assert_eq!([128, 136].map(|at| peer.word(at)), [64, 16 + 3]);
}

#[test]
fn a_loan_as_the_page_gives_it_arrives_in_place_and_its_ticket_is_cleared() {
    let mut peer = RingPeer::open('+');
    peer.lend(LOAN_BYTES, [1, 5, 3, 64, LOAN_BYTES]);
    let (node, connection) = (peer.server.node, peer.connection);
    peer.server.stage.until("it arrives", |stage| stage[node].received(connection).len() == 1);
    let mut server = peer.server.stage.remove(node);
    let message = &server.received(connection)[0];
    assert!(message.is_in_place() && message.tag() == 9 && message.payload() == &vec![7; 1000]);
    server.transport.flush();
    assert_eq!([128, 136, 512 + 8 * 3].map(|at| peer.word(at)), [128, 16 + LOAN_BYTES, 1]);
    drop(server);
    assert_eq!(peer.word(512 + 8 * 3), 0);
}

#[test]
fn a_connection_that_began_on_tcp_is_not_resumed_on_shared_memory() {
    let (mut server, directory) =
        (Server::start(Settings::default(), None), tempfile::tempdir().unwrap());
    let (_on_tcp, connection) = server.open();
    let (node, path) = (server.node, directory.path().join("rings"));
    let address = format!("shm://{}", path.display()).parse().unwrap();
    server.stage[node].transport.listen(&address).unwrap();

    let mut socket = UnixStream::connect(path).unwrap();
    pass(&socket, b"shm:// 2-", &sealed(b"\x02\0FRWRNG", SLOTS + RING_BYTES, SealFlag::empty()));
    socket.write_all(&[documented("hello"), resume_request(2)].concat()).unwrap();
    socket.set_nonblocking(true).unwrap();
    let answer = server.hear_on(&socket, 9 + 48 + 16);
    assert_eq!(answer[9 + 48 + 2], 4, "the verdict is not *forgotten*");
    assert_eq!(server.stage[node].transport.counters(connection).unwrap().reconnects, 0);
}

#[test]
fn a_corrupt_ring_or_a_bad_loan_ends_the_connection_as_a_protocol_error() {
    type Fault = (char, &'static str, fn(&mut RingPeer));
    let faults: [Fault; 23] = [
        ('+', "impossible slot", |it| it.write_slot(WRITTEN, RING_BYTES, &[])),
        ('+', "impossible slot", |it| it.write_slot(WRITTEN, 0xff_ffff, &[])),
        ('+', "malformed", |it| it.write(WRITTEN, &[])),
        ('+', "malformed", |it| it.write(MESSAGE, &[0; 7])),
        ('+', "malformed", |it| {
            [WRITTEN, MESSAGE].into_iter().for_each(|kind| it.write(kind, &[0; 8]))
        }),
        ('+', "malformed", |it| it.write(9, &[0; 16])),
        ('+', "malformed", |it| it.write(SIGNAL, &[0; 3])),
        ('+', "malformed", |it| it.write(SIGNAL, &[7, 7])),
        ('+', "malformed", |it| it.write(LENT, &[0; 39])),
        ('+', "malformed", |it| it.lend(100, [1, 5, 0, 64, 99])),
        ('+', "malformed", |it| it.lend(100, [1, 5, 0, 64, 0])),
        ('-', "malformed", |it| it.write(LENT, &[0; 40])),
        ('+', "does not have", |it| it.lend(100, [1, 6, 0, 64, 100])),
        ('+', "does not have", |it| it.lend(100, [2, 5, 0, 64, 100])),
        ('+', "does not have", |it| it.lend(100, [1, 5, 32, 64, 100])),
        ('+', "does not have", |it| it.lend(100, [1, 5, 0, 72, 100])),
        ('+', "does not have", |it| it.lend(1001, [1, 5, 0, 64, 1001])),
        ('+', "does not have", |it| it.lend(100, [1, 5, 0, u64::MAX - 63, 100])),
        ('+', "not of sealed", |it| pass(&it.socket, &[128], &buffer(SealFlag::empty()))),
        ('-', "may not", |it| pass(&it.socket, &[128], &buffer(SealFlag::F_SEAL_FUTURE_WRITE))),
        ('+', "may not", |it| it.socket.write_all(&[128]).unwrap()),
        ('+', "acknowledged", |it| it.answer_with(128, 1 << 40)),
        ('+', "acknowledged", |it| it.answer_with(136, 1 << 40)),
    ];
    for (number, (sign, cause, fault)) in faults.into_iter().enumerate() {
        let mut peer = RingPeer::open(sign);
        fault(&mut peer);
        let Server { mut stage, node, .. } = peer.server;
        let (reason, outcomes) = stage.end_of(node, peer.connection);
        let is_named = matches!(&reason, EndReason::Protocol(why) if why.contains(cause));
        assert!(is_named, "fault {number}: {reason:?}");
        assert!(stage[node].received(peer.connection).is_empty() && outcomes.acknowledged == 0);
    }
}
