use std::ops::Range;
use std::time::Duration;

use ferrow_core::{
    Access, Bytes, ConnectOptions, ConnectionId, EndReason, Event, Message, Region, RegionHandle,
    Rma, RmaError, Token, Transfer,
};

use super::{Fixture, checks, numbered};

checks![
    what_is_written_at_an_offset_lands_there_and_reads_back,
    a_gathered_write_lands_end_to_end,
    transfers_of_a_local_region_move_exactly_its_range_and_then_let_go_of_it,
    read_only_memory_is_read_and_sent_but_never_written,
    a_local_region_is_untouched_by_a_refused_read_and_outlives_its_callers_clone,
    a_notice_arrives_after_its_data_and_after_earlier_messages,
    a_refused_transfer_touches_nothing_sends_no_notice_and_harms_no_other,
    a_fenced_transfer_waits_for_all_before_it,
    a_region_serves_any_connection_until_it_is_deregistered,
    deregistering_under_way_completes_every_transfer_and_frees_the_region,
    transfers_meet_back_pressure_and_all_complete,
    closing_waits_for_the_transfers_of_this_side,
    a_peer_that_goes_away_interrupts_transfers_and_frees_the_region,
    a_connection_that_is_not_open_takes_no_transfer,
];

const MIB: usize = 1 << 20;

fn pattern(number: u64, bytes: usize) -> Bytes {
    numbered(number, bytes).payload().clone()
}

fn contents(region: &Region) -> Bytes {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes.into()
}

/// Memory that starts within a word.
struct Shifted(Vec<u8>);

impl AsRef<[u8]> for Shifted {
    fn as_ref(&self) -> &[u8] {
        &self.0[3..]
    }
}

impl AsMut<[u8]> for Shifted {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0[3..]
    }
}

/// The server has the regions, and the client starts the transfers.
impl Fixture<'_> {
    fn initiator(&mut self) -> &mut dyn Rma {
        self.client().rma().expect("the transport offered RMA")
    }

    fn target(&mut self) -> &mut dyn Rma {
        self.server().rma().expect("the transport offered RMA")
    }

    fn region(&mut self, bytes: usize, access: Access) -> Region {
        let region = Region::new(bytes, access).unwrap();
        self.target().register(&region).unwrap();
        region
    }

    #[track_caller]
    fn start(&mut self, connection: ConnectionId, transfer: &Transfer) -> Token {
        self.tokens += 1;
        let token = Token(self.tokens);
        self.initiator().transfer(connection, transfer, token).unwrap();
        token
    }

    #[track_caller]
    fn result(&mut self, token: Token) -> Result<Bytes, RmaError> {
        let client = self.client;
        self.stage.until("the transfer is over", |stage| stage[client].result_of(token).is_some());
        self.stage[client].result_of(token).unwrap().clone()
    }

    #[track_caller]
    fn run(&mut self, connection: ConnectionId, transfer: &Transfer) -> Result<Bytes, RmaError> {
        let token = self.start(connection, transfer);
        self.result(token)
    }

    /// Deregisters `region`, and returns its memory.
    #[track_caller]
    fn take_back(&mut self, region: Region) -> Bytes {
        let (server, handle) = (self.server, region.handle());
        self.target().deregister(handle).unwrap();
        assert_eq!(self.target().register(&region), Err(RmaError::Deregistering));
        self.stage.until("it is deregistered", |stage| stage[server].has_deregistered(handle));
        region.into_bytes().expect("the transport has let go")
    }
}

fn what_is_written_at_an_offset_lands_there_and_reads_back(test: &mut Fixture<'_>) {
    let (outgoing, _) = test.connect();
    let region = test.region(6 * MIB, Access::ReadWrite);
    let mut expected = vec![0; region.size()];
    for (offset, bytes) in [(0, 0), (3, 1), (9, 4099), (MIB - 1, 5 * MIB + 1), (6 * MIB, 0)] {
        let data = pattern(bytes as u64, bytes);
        expected[offset..][..bytes].copy_from_slice(&data);
        let write = Transfer::write(region.handle(), offset as u64, data.clone());
        assert_eq!(test.run(outgoing, &write), Ok(Bytes::new()));
        assert!(contents(&region) == expected, "{bytes} bytes at {offset} landed wrongly");
        let read = test.run(outgoing, &Transfer::read(region.handle(), offset as u64, bytes));
        assert!(read.unwrap() == data, "{bytes} bytes at {offset} were read wrongly");
    }
    let counters = test.client().counters(outgoing).unwrap();
    assert_eq!((counters.messages_sent, counters.messages_received), (0, 0));
}

fn a_gathered_write_lands_end_to_end(test: &mut Fixture<'_>) {
    let (outgoing, _) = test.connect();
    let sizes = [0, 5, 300_000, 0, 0, 1, 70_000, 0].into_iter().chain([100; 600]);
    let parts: Vec<_> = (0..).zip(sizes).map(|(number, bytes)| pattern(number, bytes)).collect();
    let region = test.region(7 + parts.concat().len(), Access::Write);
    test.run(outgoing, &Transfer::gather(region.handle(), 7, parts.clone())).unwrap();
    assert!(contents(&region)[7..] == parts.concat());
}

fn transfers_of_a_local_region_move_exactly_its_range_and_then_let_go_of_it(
    test: &mut Fixture<'_>,
) {
    let (outgoing, _) = test.connect();
    let theirs = Region::from_owner(Shifted(vec![0; 5 * MIB - 2]), Access::ReadWrite).unwrap();
    test.target().register(&theirs).unwrap();
    for (offset, start, bytes) in [(0, 0, 0), (0, 5, 1), (9, 2, 4099), (1, 6, 5 * MIB - 6)] {
        let (data, range) = (pattern(bytes as u64, start + bytes + 3), start..start + bytes);
        let source = Region::from_owner(data.to_vec(), Access::Write).unwrap();
        let write = Transfer::write_from(theirs.handle(), offset, &source, range.clone());
        assert_eq!(test.run(outgoing, &write), Ok(Bytes::new()));
        drop(write);
        assert!(source.into_owner::<Vec<u8>>().expect("the transport has let go") == data);

        let mut expected = vec![0xff; data.len()];
        let sink = Region::from_owner(expected.clone(), Access::Read).unwrap();
        expected[range.clone()].copy_from_slice(&data[range.clone()]);
        let read = Transfer::read_into(theirs.handle(), offset, &sink, range);
        assert_eq!(test.run(outgoing, &read), Ok(Bytes::new()));
        drop(read);
        let landed = sink.into_owner::<Vec<u8>>().expect("the transport has let go");
        assert!(landed == expected, "{bytes} bytes at {offset} came back wrongly");
    }
    assert!(test.take_back(theirs)[1..] == pattern(5 * MIB as u64 - 6, 5 * MIB + 3)[6..5 * MIB]);
}

fn read_only_memory_is_read_and_sent_but_never_written(test: &mut Fixture<'_>) {
    let (outgoing, _) = test.connect();
    let data = pattern(1, MIB + 7).slice(1..);
    let (fixed, other) =
        (Region::read_only(data.clone()).unwrap(), test.region(MIB, Access::Write));
    test.target().register(&fixed).unwrap();
    assert!(test.run(outgoing, &Transfer::read(fixed.handle(), 6, MIB)).unwrap() == data[6..]);
    assert_eq!(test.run(outgoing, &Transfer::write(fixed.handle(), 0, "x")), Err(RmaError::Denied));
    let into = Transfer::read_into(fixed.handle(), 1, &fixed, 0..8);
    assert_eq!(test.initiator().transfer(outgoing, &into, Token(0)), Err(RmaError::ReadOnly));
    test.run(outgoing, &Transfer::write_from(other.handle(), 0, &fixed, 6..MIB + 6)).unwrap();
    assert!(contents(&other) == data[6..] && data == pattern(1, MIB + 7)[1..]);
}

fn a_local_region_is_untouched_by_a_refused_read_and_outlives_its_callers_clone(
    test: &mut Fixture<'_>,
) {
    let (outgoing, _) = test.connect();
    let handle = test.region(2 * MIB, Access::ReadWrite).handle();
    let local = Region::from_owner(vec![1_u8; 2 * MIB], Access::Read).unwrap();
    for range in [1..2 * MIB + 1, Range { start: 2, end: 1 }, usize::MAX..usize::MAX] {
        for make in [Transfer::read_into, Transfer::write_from] {
            let transfer = make(handle, 0, &local, range.clone());
            let refused = test.initiator().transfer(outgoing, &transfer, Token(0));
            assert_eq!(refused, Err(RmaError::OutOfBounds));
        }
    }
    let refused = test.run(outgoing, &Transfer::read_into(handle, 1, &local, 0..2 * MIB));
    assert_eq!(refused, Err(RmaError::OutOfBounds));

    let tokens = [
        Transfer::write_from(handle, 0, &local, 0..2 * MIB),
        Transfer::read_into(handle, 0, &local, 0..2 * MIB).fenced(),
        Transfer::read(handle, 0, 2 * MIB).fenced(),
    ]
    .map(|transfer| test.start(outgoing, &transfer));
    drop(local);
    assert!(test.result(tokens[2]).unwrap() == vec![1; 2 * MIB]);
    assert_eq!(test.result(tokens[1]), Ok(Bytes::new()));
}

fn a_notice_arrives_after_its_data_and_after_earlier_messages(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let (region, server) = (test.region(3 * MIB, Access::ReadWrite), test.server);
    let mut expected = Vec::new();
    for round in 0..4 {
        let (data, earlier) = (pattern(round, 3 * MIB), numbered(round, 100_000));
        let notice = numbered(100 + round, 30).with_metadata("notice");
        test.send(outgoing, &earlier);
        let transfer = if round % 2 == 0 {
            Transfer::write(region.handle(), 0, data.clone())
        } else {
            region.write(0, &data).unwrap();
            Transfer::read(region.handle(), 0, data.len())
        };
        let token = test.start(outgoing, &transfer.with_notice(notice.clone()));
        expected.extend([earlier, notice]);
        test.expect(server, incoming, &expected);
        // The notice makes the region its owner's again.
        assert!(contents(&region) == data, "the notice came before the data");
        region.write(0, &vec![0; 3 * MIB]).unwrap();
        let read = test.result(token).unwrap();
        assert!(round % 2 == 0 || read == data, "the notice came before the data was read");
    }
}

fn a_refused_transfer_touches_nothing_sends_no_notice_and_harms_no_other(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let regions = [Access::Read, Access::Write].map(|access| test.region(MIB, access));
    let [readable, writable] = regions.each_ref().map(Region::handle);
    let altered = |at: usize| {
        let mut bytes = writable.to_bytes();
        bytes[at] ^= 1;
        RegionHandle::from_bytes(&bytes).unwrap()
    };
    // A transport may learn about a region from its first use.
    test.run(outgoing, &Transfer::read(readable, 0, 8)).unwrap();
    test.run(outgoing, &Transfer::write(writable, 0, vec![0; 8])).unwrap();
    for (transfer, error) in [
        (Transfer::write(writable, 1, vec![1; MIB]), RmaError::OutOfBounds),
        (Transfer::write(writable, u64::MAX, "wraps"), RmaError::OutOfBounds),
        (Transfer::read(readable, MIB as u64, 1), RmaError::OutOfBounds),
        (Transfer::read(readable, 0, Transfer::MAX_BYTES), RmaError::OutOfBounds),
        (Transfer::write(readable, 0, "denied"), RmaError::Denied),
        (Transfer::read(writable, 0, 1), RmaError::Denied),
        (Transfer::write(altered(31), 0, "another key"), RmaError::UnknownRegion),
        (Transfer::write(altered(12), 0, "another size"), RmaError::UnknownRegion),
    ] {
        assert_eq!(test.run(outgoing, &transfer.with_notice(Message::new("no"))), Err(error));
    }
    assert!(regions.iter().all(|region| contents(region) == vec![0; MIB]));

    let good = Transfer::write(writable, 0, "good").with_notice(numbered(1, 1));
    test.run(outgoing, &good).unwrap();
    test.expect(test.server, incoming, &[numbered(1, 1)]);
}

fn a_fenced_transfer_waits_for_all_before_it(test: &mut Fixture<'_>) {
    let (outgoing, _) = test.connect();
    let handle = test.region(2 * MIB, Access::ReadWrite).handle();
    let last = 2 * MIB as u64 - 4;
    let tokens = [
        Transfer::write(handle, 0, vec![b'a'; 2 * MIB]),
        Transfer::read(handle, last, 4).fenced(),
        Transfer::write(handle, last, "bb").fenced(),
        Transfer::read(handle, last, 4).fenced(),
    ]
    .map(|transfer| test.start(outgoing, &transfer));
    assert_eq!(test.result(tokens[3]).unwrap(), "bbaa");
    assert_eq!(test.stage[test.client].result_of(tokens[1]), Some(&Ok("aaaa".into())));
}

fn a_region_serves_any_connection_until_it_is_deregistered(test: &mut Fixture<'_>) {
    let region = test.region(8, Access::ReadWrite);
    let handle = region.handle();
    let [(first, _), (second, _)] = [(); 2].map(|()| test.connect());
    test.run(first, &Transfer::write(handle, 0, "one")).unwrap();
    test.run(second, &Transfer::write(handle, 3, "two")).unwrap();
    test.client().close(first, Duration::from_secs(100)).unwrap();
    test.stage.end_of(test.client, first);
    assert_eq!(test.run(second, &Transfer::read(handle, 0, 6)).unwrap(), "onetwo");

    assert_eq!(test.take_back(region), "onetwo\0\0");
    assert_eq!(test.run(second, &Transfer::write(handle, 0, "x")), Err(RmaError::UnknownRegion));
    assert_eq!(test.target().deregister(handle), Err(RmaError::UnknownRegion));
}

fn deregistering_under_way_completes_every_transfer_and_frees_the_region(test: &mut Fixture<'_>) {
    let (outgoing, _) = test.connect();
    let region = test.region(6 * MIB, Access::Write);
    let write = |part: usize| Transfer::write(region.handle(), (part * MIB) as u64, vec![7; MIB]);
    let tokens: Vec<_> = (0..6).map(|part| test.start(outgoing, &write(part))).collect();
    test.result(tokens[0]).unwrap();
    let memory = test.take_back(region);
    for (token, part) in tokens.into_iter().zip(memory.chunks(MIB)) {
        match test.result(token) {
            Ok(_) => assert!(part == vec![7; MIB], "a write that worked is not whole"),
            Err(error) => assert_eq!(error, RmaError::UnknownRegion),
        }
    }
}

fn transfers_meet_back_pressure_and_all_complete(test: &mut Fixture<'_>) {
    let (outgoing, _) = test.connect();
    let (handle, client) = (test.region(100_000, Access::Write).handle(), test.client);
    let write = Transfer::write(handle, 0, vec![1; 100_000]);
    let taken = (0..100_000)
        .take_while(|number| test.initiator().transfer(outgoing, &write, Token(*number)).is_ok())
        .count() as u64;
    assert_eq!(test.initiator().transfer(outgoing, &write, Token(taken)), Err(RmaError::Full));
    test.stage.until("there is room", |stage| {
        stage[client].events.iter().any(|event| matches!(event, Event::Writable { .. }))
    });
    test.initiator().transfer(outgoing, &write, Token(taken)).unwrap();
    (0..=taken).for_each(|number| _ = test.result(Token(number)).unwrap());
}

fn closing_waits_for_the_transfers_of_this_side(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let (region, data) = (test.region(5 * MIB, Access::Write), pattern(1, 5 * MIB));
    let write = Transfer::write(region.handle(), 0, data.clone()).with_notice(numbered(1, 1));
    let token = test.start(outgoing, &write);
    test.client().close(outgoing, Duration::from_secs(100)).unwrap();
    assert_eq!(test.initiator().transfer(outgoing, &write, Token(0)), Err(RmaError::NotOpen));

    assert_eq!(test.stage.end_of(test.client, outgoing).0, EndReason::Closed);
    assert_eq!(test.stage[test.client].result_of(token), Some(&Ok(Bytes::new())));
    test.expect(test.server, incoming, &[numbered(1, 1)]);
    assert!(test.take_back(region) == data);
}

fn a_peer_that_goes_away_interrupts_transfers_and_frees_the_region(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let theirs = Region::new(MIB, Access::Read).unwrap();
    test.initiator().register(&theirs).unwrap();
    let ours = test.region(MIB, Access::Write);
    test.run(outgoing, &Transfer::write(ours.handle(), 0, "used")).unwrap();

    test.stage[test.client].frozen = true;
    let read = Transfer::read(theirs.handle(), 0, MIB);
    test.target().transfer(incoming, &read, Token(1)).unwrap();
    let into = Transfer::read_into(theirs.handle(), 0, &ours, 4..MIB);
    test.target().transfer(incoming, &into, Token(2)).unwrap();
    drop(into);
    test.stage.remove(test.client);
    test.stage.end_of(test.server, incoming);
    for result in [1, 2].map(|token| test.stage[test.server].result_of(Token(token))) {
        assert!(matches!(result, Some(Err(RmaError::Interrupted(_)))), "{result:?}");
    }
    assert_eq!(test.take_back(ours)[..4], *b"used");
    assert!(theirs.into_bytes().is_ok(), "a transport that was dropped still has its region");
}

fn a_connection_that_is_not_open_takes_no_transfer(test: &mut Fixture<'_>) {
    let read = Transfer::read(test.region(1, Access::Read).handle(), 0, 1);
    let outgoing = test.dial(&ConnectOptions::default());
    assert_eq!(test.initiator().transfer(outgoing, &read, Token(1)), Err(RmaError::NotOpen));
    test.client().close(outgoing, Duration::ZERO).unwrap();
    test.stage.end_of(test.client, outgoing);
    assert_eq!(test.initiator().transfer(outgoing, &read, Token(1)), Err(RmaError::NotOpen));
}
