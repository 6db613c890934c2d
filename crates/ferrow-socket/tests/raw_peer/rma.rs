use ferrow_core::{Access, EndReason, Region, RmaError, Token, Transfer};

use super::*;

/// Where the record's fields lie in the documented messages.
const KIND: usize = 16;
const HANDLE: usize = 24;
const OFFSET: usize = 56;
const LENGTH: usize = 64;
const POSITION: usize = 72;

fn framed(messages: &[u8]) -> Vec<u8> {
    let mut header = documented("first");
    header[4..8].copy_from_slice(&(messages.len() as u32).to_le_bytes());
    [&header, messages].concat()
}

fn changed(mut message: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    message[at..][..bytes.len()].copy_from_slice(bytes);
    message
}

impl Server {
    /// A registered region, and the documented write to it.
    fn region(&mut self, size: usize) -> (Region, Vec<u8>) {
        let region = Region::new(size, Access::ReadWrite).unwrap();
        self.stage[self.node].transport.rma().unwrap().register(&region).unwrap();
        let write = changed(documented("write"), HANDLE, &region.handle().to_bytes());
        (region, write)
    }

    /// The body of the next frame that has one.
    fn hear_data(&mut self, peer: &mut RawPeer) -> Vec<u8> {
        let length = |header: Vec<u8>| u32::from_le_bytes(header[4..8].try_into().unwrap());
        let mut lengths =
            std::iter::repeat_with(|| length(self.hear(peer, FRAME_HEADER))).take(100);
        let length = lengths.find(|length| *length > 0).unwrap();
        self.hear(peer, length as usize)
    }

    #[track_caller]
    fn expect_protocol_error(&mut self, connection: ConnectionId, hint: &str) {
        let (reason, _) = self.stage.end_of(self.node, connection);
        assert!(matches!(&reason, EndReason::Protocol(text) if text.contains(hint)), "{reason:?}");
    }
}

#[test]
fn the_documented_write_lands_and_gets_the_documented_answer() {
    let mut server = Server::start(Settings::default(), None);
    let ((region, write), (mut peer, _)) = (server.region(8), server.open());
    assert_eq!(write[..HANDLE + 16], documented("write")[..HANDLE + 16]);
    peer.say(&framed(&write));
    assert_eq!(server.hear_data(&mut peer), documented("answer"));
    let mut contents = [9; 8];
    region.read(0, &mut contents).unwrap();
    assert_eq!(&contents, b"\0\0row\0\0\0");
}

#[test]
fn a_record_that_breaks_the_protocol_ends_the_connection_and_touches_nothing() {
    let mut server = Server::start(Settings::default(), None);
    let (region, write) = server.region(8);
    let release = changed(documented("answer"), HANDLE, &region.handle().to_bytes());
    for (message, hint) in [
        (changed(write.clone(), KIND, &[9]), "malformed"),
        (changed(write.clone(), KIND + 2, &[1]), "malformed"),
        (changed(write.clone(), LENGTH, &[2]), "malformed"),
        (changed(write.clone(), POSITION, &[0xff; 8]), "malformed"),
        (changed(write.clone(), 8, &[1, 0, 4]), "a payload of 262145 bytes"),
        (documented("answer"), "does not fit"),
        (changed(release, KIND, &[7]), "does not fit"),
    ] {
        let (mut peer, connection) = server.open();
        peer.say(&framed(&message));
        server.expect_protocol_error(connection, hint);
    }
    drop(server);
    assert_eq!(region.into_bytes().unwrap(), [0; 8][..]);
}

#[test]
fn a_peer_that_asks_for_reads_and_takes_no_answers_is_cut_off() {
    let mut server = Server::start(Settings::default(), None);
    let ((_region, write), (mut peer, connection)) = (server.region(1 << 20), server.open());
    let read = changed(changed(write[..80].to_vec(), 8, &[0]), KIND, &[1]);
    let read = changed(changed(read, OFFSET, &[0]), LENGTH, &[0, 0, 4]);
    peer.say(&framed(&read.repeat(40)));
    server.expect_protocol_error(connection, "more than it had credit for");
}

#[test]
fn an_answer_that_is_short_or_does_not_acknowledge_its_request_is_refused() {
    for (bytes, acknowledged) in [(8, 80), (0, 0)] {
        let mut server = Server::start(Settings::default(), None);
        let ((region, _), (mut peer, connection)) = (server.region(8), server.open());
        let rma = server.stage[server.node].transport.rma().unwrap();
        rma.transfer(connection, &Transfer::read(region.handle(), 0, bytes), Token(1)).unwrap();
        assert_eq!(server.hear_data(&mut peer).len(), 80);
        peer.say(&changed(framed(&documented("answer")), 8, &[acknowledged]));
        server.expect_protocol_error(connection, "does not fit");
        let result = server.stage[server.node].result_of(Token(1));
        assert!(matches!(result, Some(Err(RmaError::Interrupted(_)))), "{result:?}");
    }
}
